"""A user's networks and spaces, through training, checkpoints, `predict` and `export`."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical

import tdtorch
from tdtorch.lightning import ActorCritic, OffPolicyEvaluation

SMALL = {"hidden": [16], "envs": 20, "batch_size": 20, "evaluations": 1, "excursions": 0}
FAST = SMALL | {"steps": 2000, "actor_lr": 0.02, "critic_lr": 0.02, "gamma": 0.5, "episodes": 10}
IMAGE = spaces.Box(0, 255, (1, 4, 4), np.uint8)
OBSERVATIONS = {  # a space, and the observation that shows a cue of 0 or 1
    "vector": (spaces.Box(0, 1, (1,)), lambda cue: np.float32([cue])),
    "matrix": (spaces.Box(0, 1e3, (2, 2)), lambda cue: np.float32([[500 + cue, 0], [0, 7]])),
    "image": (IMAGE, lambda cue: np.uint8(255 * (np.arange(16) % 2 == cue)).reshape(1, 4, 4)),
    "discrete": (spaces.Discrete(2, start=3), lambda cue: 3 + cue),
    "tuple": (
        spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
        lambda cue: (np.int8([1, 0]), np.array([1, 2 * cue])),
    ),
    "dict": (
        spaces.Dict(image=IMAGE, level=spaces.Discrete(2), speed=spaces.Box(0, 1, (1,))),
        lambda cue: {"image": OBSERVATIONS["image"][1](cue), "level": 1, "speed": np.float32([1])},
    ),
}
ACTIONS = {  # a space, and the best action for each cue
    "box": (spaces.Box(0, 4, (1,)), [[0], [4]]),
    "discrete": (spaces.Discrete(3, start=-1), [1, -1]),
    "multi-discrete": (spaces.MultiDiscrete([2, 3], start=[1, -1]), [[1, 1], [2, -1]]),
    "multi-binary": (spaces.MultiBinary(2), [[0, 1], [1, 1]]),
}


class Cue(gymnasium.Env):
    """One step, whose reward is minus the distance from the best action for a random cue."""

    open_count = 0

    def __init__(self, obs_name="vector", action_name="discrete"):
        self.observation_space, self.observe = OBSERVATIONS[obs_name]
        self.action_space, self.best_actions = ACTIONS[action_name]
        Cue.open_count += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.observe(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -np.abs(action - np.array(self.best_actions[self.cue])).sum()
        return self.observe(self.cue), float(reward), True, False, {}

    def close(self):
        Cue.open_count -= 1


class DictEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.LazyLinear(8)
        )
        self.level = nn.Embedding(space["level"].n, 2)

    def forward(self, obs):
        return torch.cat([self.image(obs["image"]), self.level(obs["level"]), obs["speed"]], 1)


class Network(nn.Module):
    def __init__(self, output_size, *middle):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LazyLinear(16), nn.Tanh(), *middle, nn.Linear(16, output_size)
        )

    def forward(self, *inputs):
        return self.layers(torch.cat(inputs, 1))


FACTORIES = {
    "actor_factory": lambda observation_space, action_space: Network(3),
    "critic_factory": lambda observation_space, action_space: Network(1),
    "emphasis_factory": lambda observation_space: Network(1),
}


def assert_selects_best_actions(policy, env):
    for cue in (0, 1):
        action = policy.predict(env.observe(cue))
        assert env.action_space.contains(action)
        np.testing.assert_allclose(action, env.best_actions[cue], atol=0.6)


@pytest.mark.parametrize(
    ("obs_name", "action_name"),
    [
        ("matrix", "box"),
        ("image", "multi-binary"),
        ("discrete", "multi-discrete"),
        ("tuple", "discrete"),
    ],
)
def test_built_in_networks_learn_on_any_space(obs_name, action_name, fit):
    open_count = Cue.open_count
    agent = ActorCritic(lambda: Cue(obs_name, action_name), **FAST)
    fit(agent).save_checkpoint("agent.ckpt")
    assert Cue.open_count == open_count
    policy, env = tdtorch.load_policy("agent.ckpt"), Cue(obs_name, action_name)
    assert_selects_best_actions(policy, env)
    assert all(
        env.action_space.contains(x)
        for x in agent.logs().action[:20].numpy().astype(env.action_space.dtype)
    )


def test_encoder_learns_from_images_and_exports_without_tdtorch(fit):
    agent = ActorCritic(lambda: Cue("dict"), encoder=DictEncoder, methods=["ace", "tderc"], **FAST)
    fit(agent).save_checkpoint("agent.ckpt")
    stored = agent.state_dict()["data_source._extra_state"]["replay"]["fields"]
    assert stored["obs"]["image"].dtype == stored["next_obs"]["image"].dtype == torch.uint8
    with pytest.raises(ValueError, match=r"user's networks \['encoder'\], but \[\] were given"):
        tdtorch.load_policy("agent.ckpt")
    policy, env = tdtorch.load_policy("agent.ckpt", "ace", encoder=DictEncoder), Cue("dict")
    assert_selects_best_actions(policy, env)
    torch.save(policy.state_dict(), "policy.pt")
    assert_selects_best_actions(tdtorch.load_policy("policy.pt", encoder=DictEncoder), env)

    policy.export("policy.pt2")
    torch.save(torch.utils.data.default_collate([env.observe(x) for x in (0, 1, 1)]), "obs.pt")
    script = (
        "import sys, torch; sys.modules['tdtorch'] = None; "
        "print(torch.export.load('policy.pt2').module()(torch.load('obs.pt')).tolist())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[1, -1, -1]"
    )


@pytest.mark.parametrize("settings", [{}, {"critic": "state", "critic_optimizer": "tdrc"}])
def test_factories_learn_resume_exactly_and_ignore_the_population(settings, fit):
    def build(**population):
        return ActorCritic(Cue, **FACTORIES, **FAST | settings | population)

    population = {"methods": ["off-pac", "tderc"], "seeds": [4, 1]}
    fit(complete := build(**population))
    assert_selects_best_actions(complete.policy("tderc", 1), Cue())
    fit(build(**population), max_steps=1).save_checkpoint("half.ckpt")
    fit(resumed := build(**population), "half.ckpt")
    torch.testing.assert_close(
        resumed.algorithm.state_dict(), complete.algorithm.state_dict(), atol=0, rtol=0
    )
    fit(alone := build(seeds=[1]), max_steps=1)
    beside = tdtorch.load_policy("half.ckpt", "tderc", 1, actor_factory=FACTORIES["actor_factory"])
    torch.testing.assert_close(alone.policy().state_dict(), beside.state_dict(), atol=1e-3, rtol=0)


def test_single_online_agent_takes_dropout_and_resumes_exactly(fit):
    def build():
        settings = {"steps": 1050, "warm_up": 500, "batch_size": 4, "actor_period": 20, "hidden": 4}
        return ActorCritic(
            Cue,
            "policy",
            critic_factory=lambda *_: Network(1, nn.Dropout()),
            evaluations=1,
            **settings,
        )

    fit(continued := build(), max_steps=1).save_checkpoint("half.ckpt")
    fit(continued)
    fit(resumed := build(), "half.ckpt")
    torch.testing.assert_close(
        resumed.algorithm.state_dict(), continued.algorithm.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("networks", [{"encoder": DictEncoder}, {"features": 8}])
def test_evaluation_takes_nested_observations(networks, fit):
    def policy(obs):  # the best action with probability 0.8, and else the other extreme
        first = torch.where(obs["image"][:, 0, 0, 0] > 0, 0.2, 0.8)
        return Categorical(torch.stack([first, 0 * first, 1 - first], 1))

    settings = {"methods": ["td", "tdrc"], "steps": 2000, "critic_lr": 0.03, "hidden": [8]}
    fit(
        module := OffPolicyEvaluation(
            lambda: Cue("dict"), policy, **networks, **settings, evaluations=1
        )
    )
    obs = torch.utils.data.default_collate([Cue("dict").observe(x) for x in (0, 1)])
    np.testing.assert_allclose(module.critic("tdrc")(obs).detach(), -0.4, atol=0.15)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        (
            {"encoder": lambda _: Network(2, Branching())},
            r"layer 'layers\.2' \(Branching\) of the actor's encoder cannot run in a population",
        ),
        ({"critic_factory": lambda *_: Network(1, nn.Dropout())}, r"layer 'layers\.2' \(Dropout\)"),
        (
            {"encoder": lambda _: nn.Sequential(nn.Linear(9, 2))},
            r"layer '0' \(Linear\) .* failed on",
        ),
        ({"actor_factory": lambda *_: Network(2)}, r"shape \[N, 3\]; for N=7 it returned \[7, 2\]"),
        ({"encoder": nn.Linear(1, 2)}, "encoder must be a function or a class"),
    ],
)
def test_unusable_network_is_named(networks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ActorCritic(Cue, seeds=2, **networks)


def test_predict_takes_batches_and_rejects_other_shapes():
    policy = ActorCritic(lambda: Cue("matrix", "box")).policy()
    obs = np.random.default_rng(0).random((5, 2, 2))
    actions = policy.predict(obs)
    assert (actions.shape, actions.dtype) == ((5, 1), np.float32)
    np.testing.assert_allclose(actions[3], policy.predict(obs[3]), rtol=1e-6)
    assert len(np.unique(policy.predict(obs[[0] * 9], deterministic=False))) == 9
    with pytest.raises(
        ValueError, match=r"obs has shape \[4\], but the observation space has \[2, 2\]"
    ):
        policy.predict(np.zeros(4))
