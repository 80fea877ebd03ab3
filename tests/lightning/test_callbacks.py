"""Lightning's own callbacks, loggers and command line, and settings on resuming."""

import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from toy_tasks import counter

from tdtorch.lightning import ActorCritic

SMALL = {"hidden": [8], "envs": 100, "batch_size": 10, "episodes": 2, "excursions": 0}


def get_returns(agent):
    return agent.results.query("metric == 'return'").set_index("step")["value"]


def test_checkpoint_and_early_stopping_act_on_each_measurement(fit):
    settings = SMALL | {"steps": 12_000, "evaluations": 6, "actor_lr": 0.01, "critic_lr": 0.01}
    fit(complete := ActorCritic(counter, **settings))
    threshold = get_returns(complete)[6000] - 1e-4
    stop_step = (get_returns(complete) > threshold).idxmax()
    assert 0 < stop_step < 12_000
    best = ModelCheckpoint(".", monitor="return/tderc", mode="min")
    stopping = EarlyStopping("return/tderc", mode="max", stopping_threshold=threshold)
    trainer = fit(
        agent := ActorCritic(counter, **settings),
        callbacks=[best, stopping],
        enable_checkpointing=True,
    )
    assert agent.transitions == stop_step
    assert best.best_model_score == pytest.approx(get_returns(agent)[2000])
    assert trainer.check_val_every_n_epoch == 1  # restored
    fit(resumed := ActorCritic(counter, **settings), best.best_model_path)
    pd.testing.assert_frame_equal(resumed.results, complete.results, check_exact=True)


def test_patience_counts_measurements(fit):
    agent = ActorCritic(counter, **SMALL, steps=20_000, evaluations=10, actor_lr=0)
    fit(agent, callbacks=EarlyStopping("return/tderc", min_delta=1, patience=2, mode="max"))
    assert agent.transitions == 6000


def test_loggers_and_progress_bar_receive_metrics_and_rates(fit):
    agent = ActorCritic(counter, **SMALL, steps=4000, evaluations=2, decay_share=0.5)
    trainer = fit(
        agent, logger=CSVLogger("."), callbacks=LearningRateMonitor(), log_every_n_steps=1
    )
    logged = pd.read_csv(next(Path().rglob("metrics.csv")))
    for name in ("critic_loss", "td_error", "actor_loss", "entropy", "emphasis"):
        assert logged.dropna(subset=f"train/{name}/tderc")["step"].tolist() == [
            1000,
            2000,
            3000,
            4000,
        ]
    rates = logged.filter(like="lr-Adam").iloc[:, 0].dropna()
    assert rates.tolist()[-3:] == pytest.approx([3e-3, 3e-3, 3e-3 * 20**-0.5])
    assert trainer.progress_bar_metrics == {"return/tderc": pytest.approx(get_returns(agent)[4000])}
    (validated,) = trainer.validate(agent, verbose=False)
    assert validated["return/tderc"] == pytest.approx(get_returns(agent)[4000])


def test_lightning_cli_trains_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    Path("run.yaml").write_text(
        "model: {task: CartPole-v1, methods: [ace, gem], actor_lr: {ace: 1e-2}, steps: 2e3, "
        "envs: 100, hidden: [4], episodes: 1, excursions: 0, evaluations: 2}\n"
        "trainer: {accelerator: cpu, max_epochs: 1, enable_progress_bar: false}"
    )
    arguments = ["fit", "--config=run.yaml", "--model.gamma=0.5"]
    LightningCLI(ActorCritic, args=[*arguments, "--trainer.max_steps=1"])
    path = next(Path().rglob("*.ckpt"))
    agent = LightningCLI(ActorCritic, args=[*arguments, f"--ckpt_path={path}"]).model
    assert (agent.transitions, agent.settings.gamma, agent.settings.actor_lr) == (
        2000,
        0.5,
        {"ace": 0.01},
    )
    assert ActorCritic.load_from_checkpoint(path).transitions == 1000


def test_trainer_gradient_clip_val_sets_max_grad_norm(fit):
    by_trainer, by_setting, unclipped = (
        ActorCritic(counter, **SMALL, steps=1000, max_grad_norm=x) for x in (None, 1e-3, None)
    )
    fit(by_trainer, gradient_clip_val=1e-3)
    fit(by_setting)
    fit(unclipped)
    assert by_trainer.results.equals(by_setting.results)
    assert not by_trainer.results.equals(unclipped.results)


def test_settings_not_given_take_their_stored_values(fit):
    fit(
        original := ActorCritic(counter, **SMALL, steps=2000, gamma=0.5, seeds=2), max_steps=1
    ).save_checkpoint("half.ckpt")
    fit(original)
    assert fit(resumed := ActorCritic(counter), "half.ckpt").global_step == 2
    assert resumed.settings == original.settings
    assert resumed.results.equals(original.results)
    with pytest.raises(ValueError, match=r"gamma=0\.5 in the checkpoint, but 0\.9 requested"):
        fit(ActorCritic(counter, gamma=0.9), "half.ckpt")
    with pytest.raises(ValueError, match="behaviour=None in the checkpoint, but policy requested"):
        fit(ActorCritic(counter, "policy"), "half.ckpt")


def test_double_precision_resumes_exactly(fit):
    complete, resumed = (ActorCritic(counter, **SMALL, steps=2000) for _ in range(2))
    fit(complete, precision="64-true", max_steps=1).save_checkpoint("half.ckpt")
    fit(complete, precision="64-true")
    fit(resumed, "half.ckpt", precision="64-true")
    assert resumed.results.equals(complete.results)


def test_finished_run_extends_where_its_schedule_allows(fit):
    settings = SMALL | {"schedule": "constant"}
    fit(longer := ActorCritic(counter, **settings, steps=3000))
    fit(ActorCritic(counter, **settings, steps=1000)).save_checkpoint("short.ckpt")
    fit(extended := ActorCritic(counter, steps=3000), "short.ckpt")
    torch.testing.assert_close(
        extended.algorithm.state_dict(), longer.algorithm.state_dict(), atol=0, rtol=0
    )
    fit(ActorCritic(counter, **SMALL, steps=1000)).save_checkpoint("decayed.ckpt")
    with pytest.raises(ValueError, match="extended from steps=1000 to steps=3000: schedule="):
        fit(ActorCritic(counter, steps=3000), "decayed.ckpt")


@pytest.mark.parametrize("options", [{}, {"max_epochs": 1}, {"barebones": True}])
def test_default_trainers_run_to_the_end(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Trainer(accelerator="cpu", **options).fit(agent := ActorCritic(counter, **SMALL, steps=2345))
    assert get_returns(agent).index.tolist() == [0, 1000, 2000, 2345]


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 2}, {"limit_train_batches": 2}, {"max_steps": 2, "limit_val_batches": 0}],
)
def test_stop_between_measurements_is_checkpointed(options, fit):
    agent = ActorCritic(counter, **SMALL, steps=9000, evaluations=1)
    path = fit(agent, enable_checkpointing=True, **options).checkpoint_callback.best_model_path
    assert ActorCritic.load_from_checkpoint(path, task=counter).transitions == 2000
