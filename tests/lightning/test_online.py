import gymnasium
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from toy_tasks import Corridor, counter

import tdtorch
from tdtorch.lightning import ActorCritic, OnlineSettings

SMALL = {"behaviour": "policy", "hidden": [16], "warm_up": 50, "evaluations": 1, "episodes": 2}
SMALL |= {"batch_size": 31}
MLP, NORMALIZED = {"architecture": "mlp"}, {"actor_hidden": [16], "atoms": 21}


@pytest.mark.parametrize(
    ("task", "best", "settings"),
    [
        (counter, 2, MLP),
        (counter, 2, {"methods": ["ace"], "critic": "state", "target_rate": 1}),
        (counter, 2, NORMALIZED | {"methods": ["ace"]}),
        (counter, 2, NORMALIZED | {"methods": ["tderc"], "critic_optimizer": "tdrc"}),
        (Corridor, 3, NORMALIZED | {"methods": ["gem"]}),
    ],
)
def test_agent_learns_and_acts_with_its_policy(task, best, settings, fit):
    rates = {"actor_lr": 0.01, "critic_lr": 0.01}
    fit(agent := ActorCritic(task, **SMALL, steps=500, gamma=0.5, **rates, **settings))
    rewards = agent.logs().reward.view(5, -1)
    assert rewards[:, -20:].mean() > 0.65 > rewards[:, :10].mean()
    assert agent.measure()["return"] > 0.6 * best


def test_replay_stores_the_probabilities_of_the_policy_that_acted(fit):
    fit(agent := ActorCritic(counter, **SMALL | MLP | {"warm_up": 0}, steps=200, actor_lr=0))
    logs = agent.logs()
    assert logs.log_prob.std() > 0.05
    log_prob = agent.policy()(logs.obs).log_prob(logs.action)
    torch.testing.assert_close(log_prob, logs.log_prob, atol=0.03, rtol=0)


@pytest.mark.parametrize("settings", [MLP, NORMALIZED | {"schedule": "constant"}])
def test_extended_run_equals_longer_run_in_another_population(settings, fit):
    def build(seeds, steps):
        return ActorCritic("Hopper-v5", **SMALL, **settings, steps=steps, seeds=seeds)

    fit(longer := build([3, 1], 250))
    fit(build([1], 150)).save_checkpoint("last.ckpt")
    fit(resumed := build([1], 250), "last.ckpt").save_checkpoint("last.ckpt")
    expected = longer.policy(seed=1).state_dict()
    torch.testing.assert_close(
        tdtorch.load_policy("last.ckpt").state_dict(), expected, rtol=0, atol=0
    )
    assert ActorCritic.load_from_checkpoint("last.ckpt").settings == resumed.settings


def test_default_agent_ignores_scale_and_offset(fit, float64):
    def transform(obs_scale, obs_offset, reward_scale):
        env = gymnasium.wrappers.TransformReward(counter(7), lambda x: reward_scale * x)
        space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        return gymnasium.wrappers.TransformObservation(
            env, lambda x: obs_scale * x + obs_offset, space
        )

    actions = []
    for units in ((1, 0, 1), (1e-3, 40, 1e4)):
        fit(agent := ActorCritic(lambda x=units: transform(*x), **SMALL | NORMALIZED, steps=150))
        actions.append(agent.policy().predict(units[0] * np.arange(7.0)[:, None] + units[1]))
    assert np.abs(actions[0]).max() > 0.05
    np.testing.assert_allclose(*actions, atol=1e-4)


@pytest.mark.parametrize("settings", [MLP, NORMALIZED])
def test_divergence_stops_the_run_before_the_next_checkpoint(settings, fit, tmp_path):
    class InjectNaN(ModelCheckpoint):
        def on_train_batch_start(self, trainer, agent, *_):
            if agent.transitions:
                agent.algorithm.critic.network.head.bias.data[1] = torch.nan

    callback = InjectNaN(tmp_path, "good", every_n_train_steps=1)
    options = SMALL | settings | {"batch_size": 3, "actor_period": 10, "hidden": 2}
    agent = ActorCritic(counter, **options, steps=3_000, seeds=[4, 7])
    with pytest.raises(FloatingPointError, match="seed 7 diverged by step 1,100"):
        fit(agent, callbacks=[callback], enable_checkpointing=True)
    policy = tdtorch.load_policy(callback.best_model_path, seed=7)
    assert all(x.isfinite().all() for x in policy.parameters())


def test_online_settings_follow_architecture_and_size():
    mlp, large = (
        OnlineSettings.from_dict(MLP),
        OnlineSettings.from_dict({"size": "Large", "envs": 2}),
    )
    assert (mlp.hidden, mlp.schedule, mlp.pessimism) == ([128, 128], "constant", 0.4)
    assert (max(large.hidden), large.batch_size, large.envs) == (1024, 511, 2)
    assert OnlineSettings.from_dict(large.to_dict()) == large
    with pytest.raises(ValueError, match="atoms is a setting of architecture='normalized'"):
        OnlineSettings.from_dict(MLP | {"atoms": 5})
    with pytest.raises(ValueError, match="requires exactly one method"):
        ActorCritic(counter, **SMALL, methods=["off-pac", "tderc"])
