import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from toy_tasks import Corridor, counter

from tdtorch.lightning import ActorCritic, AtomicCheckpointIO, ControlSettings

METHODS = list(ControlSettings.METHODS)
SMALL = {"hidden": [16], "envs": 50, "batch_size": 30, "episodes": 2}


def get_final(module, metric):
    rows = module.results.query("metric == @metric and step == @module.settings.steps")
    return rows.groupby("method", sort=False)["value"].mean(skipna=False)


@pytest.mark.parametrize("critic", ["action", "state"])
@pytest.mark.parametrize(("task", "best"), [(Corridor, 3), (counter, 2)])
def test_every_method_learns_the_rewarded_action(task, best, critic, fit):
    settings = {"hidden": [16], "actor_lr": 0.01, "critic_lr": 0.01, "gamma": 0.5}
    module = ActorCritic(task, methods=METHODS, steps=2000, critic=critic, **settings)
    fit(module)
    assert (get_final(module, "return") > 0.9 * best).all()
    start = module.results.query("metric == 'return' and step == 0")["value"]
    assert (start < 0.75 * best).all()


def test_checkpoint_restores_results_and_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ActorCritic(
        "Pendulum-v1", methods=["ace", "tderc"], seeds=[3, 8], steps=1234, excursions=0, **SMALL
    )
    Trainer(accelerator="cpu", logger=CSVLogger(".")).fit(module)
    assert module.results.query("metric == 'return'")["step"].unique().tolist() == [0, 1000, 1234]
    logged = pd.read_csv(next(Path().rglob("metrics.csv")))
    assert logged["return/tderc"].dropna().iloc[-1] == pytest.approx(
        get_final(module, "return")["tderc"]
    )

    loaded = ActorCritic.load_from_checkpoint(next(Path().rglob("*.ckpt")), weights_only=True)
    pd.testing.assert_frame_equal(loaded.results, module.results)
    obs = torch.randn(2, 5, 3)
    stacked = module.algorithm.actor(module.data_source.obs_normalizer(obs).repeat(2, 1, 1))
    torch.testing.assert_close(loaded.policy("tderc", seed=8)(obs[1]).loc, stacked.loc[3])


def test_resumed_run_equals_uninterrupted_run(fit):
    def build():
        settings = {"schedule": "regularized", "decay_share": 0.7, "replay_size": 1500, **SMALL}
        settings |= {"envs": 20, "episodes": 1, "excursions": 0, "evaluations": 1}
        return ActorCritic("Ant-v5", methods=["ace", "tderc"], steps=3000, **settings)

    complete, resumed, continued = build(), build(), build()
    fit(complete)
    fit(continued, max_steps=2, plugins=AtomicCheckpointIO()).save_checkpoint("part.ckpt")
    fit(resumed, "part.ckpt")
    fit(continued)
    for module in (resumed, continued):
        pd.testing.assert_frame_equal(module.results, complete.results, check_exact=True)
    with pytest.raises(ValueError, match=r"gamma=0\.99 in the checkpoint, but 0\.9"):
        fit(ActorCritic("Ant-v5", **complete.settings.to_dict() | {"gamma": 0.9}), "part.ckpt")


@pytest.mark.parametrize("block", [2, 3])
def test_sigint_saves_checkpoint_at_block_boundary(block, fit):
    complete, stopped, resumed = (ActorCritic(counter, steps=3000, **SMALL) for _ in range(3))
    fit(complete)

    def interrupt(*_):
        if stopped.transitions == 1000 * block:
            hook.remove()
            signal.raise_signal(signal.SIGINT)

    hook = stopped.algorithm.critic.optimizer.register_step_post_hook(interrupt)
    saver = ModelCheckpoint(".", "last", save_on_exception=True)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit, match="1"):
        fit(stopped, callbacks=saver, enable_checkpointing=True)
    signal.signal(signal.SIGINT, previous)
    fit(resumed, "last.ckpt")
    pd.testing.assert_frame_equal(resumed.results, complete.results, check_exact=True)


def test_incomplete_block_is_never_saved(fit):
    module = ActorCritic(counter, steps=3000, evaluations=1, **SMALL)
    module.algorithm.critic.optimizer.register_step_post_hook(
        lambda *_: 1 / (module.transitions - 2000)
    )
    saver = ModelCheckpoint(".", save_on_exception=True)
    with pytest.raises(RuntimeError, match="middle of a block"):
        fit(module, callbacks=saver, enable_checkpointing=True)
    assert not list(Path().glob("*.ckpt"))


def test_oversized_run_is_rejected_with_its_estimate(fit):
    with pytest.raises(ValueError, match=r"need about [\d,.]+ GB .*networks"):
        ActorCritic(counter, seeds=2000, hidden=[16_384] * 3)
    with pytest.raises(ValueError, match=r"replay 4,000\.0"):
        fit(ActorCritic(counter, seeds=100, steps=10**9, replay_size=10**9, envs=1, hidden=1))


@pytest.mark.parametrize(
    ("task", "critic"),
    [("Reacher-v5", "action"), ("Hopper-v5", "state"), ("CartPole-v1", "action")],
)
def test_member_results_are_independent_of_population_composition(task, critic, fit):
    settings = SMALL | {"steps": 2000, "critic": critic, "actor_lr": {"ace": 0.01}, "gamma": 0.9}
    population = ActorCritic(task, methods=METHODS, seeds=3, **settings)
    fit(population)
    for method in ("ace", "tderc"):
        alone = ActorCritic(task, methods=method, seeds=[1], **settings)
        fit(alone)
        in_population = population.results.query("method == @method and seed == 1")
        assert alone.results["value"].notna().all()
        np.testing.assert_array_equal(alone.results["value"], in_population["value"])


@pytest.mark.parametrize("name", ["actor_lr", "critic_lr"])
def test_per_method_learning_rate_equals_global_rate(name, fit, float64):
    mixed = ActorCritic(
        counter, methods=["ace", "gem"], steps=1000, **{name: {"gem": 0.02}}, **SMALL
    )
    plain = ActorCritic(counter, methods="gem", steps=1000, **{name: 0.02}, **SMALL)
    for module in (mixed, plain):
        fit(module)
    np.testing.assert_allclose(
        mixed.results.query("method == 'gem'")["value"], plain.results["value"], equal_nan=False
    )


@pytest.mark.parametrize("critic_optimizer", ["td", "gtd2", "tdc", "tdrc"])
def test_every_critic_optimizer_reaches_the_optimal_excursion_value(critic_optimizer, fit):
    settings = {"hidden": [16], "actor_lr": 0.01, "critic_lr": 0.01, "gamma": 0.5, "episodes": 50}
    module = ActorCritic(counter, steps=2000, critic_optimizer=critic_optimizer, **settings)
    fit(module)
    assert get_final(module, "excursion").item() == pytest.approx(1 / (1 - 0.5), rel=0.1)
    baselines = module.results.query("step == 0").set_index("metric")["value"]
    assert baselines["zero_action_return"] == baselines["zero_action_excursion"] == 0
    assert 0 < abs(baselines["random_return"]) < 0.4


def test_rollout_share_bounds_measurement_steps():
    settings = {"steps": 200_000, "evaluations": 8, "episodes": 40, "excursions": 20}
    evaluator = ActorCritic("Swimmer-v5", rollout_share=0.15, envs=1, **settings)._evaluator
    assert 0.1 < 9 * (1000 * evaluator.episodes + 459 * evaluator.excursions) / 200_000 <= 0.15


@pytest.mark.parametrize("network", ["actor", "critic"])
@pytest.mark.parametrize("task", [Corridor, counter])
def test_diverged_member_is_reported_and_isolated(task, network, fit):
    healthy, diverged = (ActorCritic(task, seeds=2, steps=1000, **SMALL) for _ in range(2))
    next(getattr(diverged.algorithm, network).parameters()).data[0] = torch.nan
    for module in (healthy, diverged):
        fit(module)
    diverged_rows = diverged.results.query("seed == 0")
    assert (diverged_rows.query("metric == 'diverged'")["value"] == 1).all()
    assert (
        diverged_rows[~diverged_rows["metric"].str.match("diverged|random|zero_action")]["value"]
        .isna()
        .all()
    )
    others = (m.results.query("seed == 1").reset_index(drop=True) for m in (healthy, diverged))
    pd.testing.assert_frame_equal(*others)


def test_schedule_spans_decay_share(fit):
    module = ActorCritic(counter, steps=2000, schedule="regularized", decay_share=0.5, **SMALL)
    actor, emphasis, critic = (each.param_groups[0] for each in fit(module).optimizers)
    assert actor["lr"] == pytest.approx(module.settings.actor_lr / 20)
    assert [group["weight_decay"] for group in (actor, emphasis, critic)] == [0, 0, 20**-0.5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": ["tdrec"]}, "the nearest is 'tdec'|the nearest is 'tderc'"),
        ({"methods": ["gem", "GEM"]}, "given twice"),
        ({"critic_lr": float("nan")}, "critic_lr must"),
        ({"target_rate": 0}, "would freeze the target network"),
        ({"gamma": 1}, "gamma must be below 1"),
        ({"steps": 0}, "steps must"),
        ({"seeds": 10_000}, "at most 2,000"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        ActorCritic("Reacher-v5", **settings)


def test_ddp_and_mixed_precision_are_rejected(fit):
    module = ActorCritic(counter, **SMALL)
    with pytest.raises(ValueError, match="precision='bf16-mixed'"):
        fit(module, precision="bf16-mixed")
    module.trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    with pytest.raises(ValueError, match="one process"):
        module.setup("fit")


def test_fixed_behaviour_may_be_a_policy_or_its_checkpoint(fit):
    settings = SMALL | {"steps": 1000, "excursions": 0, "critic_lr": 0.02, "actor_lr": 0.02}
    fit(teacher := ActorCritic(Corridor, **settings)).save_checkpoint("teacher.ckpt")
    for behaviour in (teacher.policy(), "teacher.ckpt"):
        fit(student := ActorCritic(Corridor, behaviour, **settings))
        logs = student.logs()
        torch.testing.assert_close(logs.log_prob, teacher.policy()(logs.obs).log_prob(logs.action))
        assert (logs.action == 6).float().mean() > 0.8


def test_run_extended_before_its_short_last_block_collects_every_transition(fit):
    def build(steps):
        settings = {"hidden": [4], "episodes": 1, "excursions": 0, "evaluations": 1}
        return ActorCritic("CartPole-v1", **settings, steps=steps, schedule="constant")

    fit(build(1_500), max_steps=1).save_checkpoint("first-block.ckpt")
    fit(extended := build(2_500), "first-block.ckpt")
    fit(longer := build(2_500))
    assert extended.transitions == len(extended.logs()) == 2_500
    torch.testing.assert_close(
        extended.policy().state_dict(), longer.policy().state_dict(), rtol=0, atol=0
    )
