"""The cases of the logs benchmark: a task, a policy and a behaviour each.

The development and the reported split share no policy and no data. The estimators were chosen on
the development split alone. The checks `action_gap` and `fit_error` followed the reported one.
"""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch.distributions import Categorical

import tdtorch
from tdtorch.nn import SquashedNormal

GAMMA, ROW_COUNT = 0.99, 20_000
STOCK_TASKS = [
    *("Pendulum-v1", "CartPole-v1"),
    *("Reacher-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"),
]
# "noisy" adds unlogged noise to actions, "sparse" rewards only a goal, and "short" truncates early.
VARIANT_TASKS = [
    *("Pendulum-v1+noisy", "Hopper-v5+noisy"),
    *("Pendulum-v1+sparse", "MountainCarContinuous-v0+sparse"),
    *("CartPole-v1+short", "Swimmer-v5+short"),
]
ACTION_NOISE, SHORT_TIME_LIMIT = 0.3, 50
# The gain on the controller's output, and the policy's noise before squashing.
POLICIES = {
    "development": {"stochastic": (1.0, 0.3), "deterministic": (0.8, 0.0)},
    "reported": {"stochastic": (0.9, 0.2), "deterministic": (1.1, 0.0)},
}
RANKED_TASKS = STOCK_TASKS[:5]
RANKED_POLICIES = {
    f"gain {gain} noise {noise}": (gain, noise)
    for gain, noise in itertools.product((0.4, 0.6, 0.8, 1.0, 1.3), (0.1, 0.5))
}
# The behaviour's gain on the policy's mean, its added noise, and CartPole's random fraction.
WELL_COVERED = {"near": (1.0, 0.3, 0.2), "moderate": (0.8, 0.6, 0.5)}
VARIANT_PAIRS = [("deterministic", "near"), ("stochastic", "moderate"), ("stochastic", "uniform")]
STOCK_PAIRS = [*VARIANT_PAIRS, ("deterministic", "opposite")]
STOCK_PAIRS += [("stochastic", "near"), ("deterministic", "moderate")]


class Case(NamedTuple):
    split: str
    task: str
    policy: str
    behaviour: str

    @property
    def name(self):
        return "_".join(self)

    @property
    def logs_name(self):
        """The case whose logs are used. The ranked policies of a task share theirs."""
        is_ranked = self.policy in RANKED_POLICIES
        return self._replace(split="reported", policy="stochastic").name if is_ranked else self.name


def list_cases(split):
    """Return the cases of "development", "reported" or "ranking"."""
    if split == "ranking":
        pairs = itertools.product(RANKED_TASKS, RANKED_POLICIES)
        return [Case(split, task, policy, "moderate") for task, policy in pairs]
    stock_pairs = STOCK_PAIRS if split == "reported" else STOCK_PAIRS[:4]
    stock = [Case(split, task, *pair) for task in STOCK_TASKS for pair in stock_pairs]
    return stock + [Case(split, task, *pair) for task in VARIANT_TASKS for pair in VARIANT_PAIRS]


class UprightReward(gymnasium.Wrapper):
    """Rewards Pendulum with 1 within 0.1 radians of upright, and with 0 elsewhere."""

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, float(obs[0] > math.cos(0.1)), *rest


def create_task(case, seed):
    """Return the Gymnasium id, or a function that creates the environment."""
    env_id, _, variant = case.task.partition("+")
    env_indices = itertools.count()

    def create_env():
        time_limit = SHORT_TIME_LIMIT if variant == "short" else None
        env = gymnasium.make(env_id, max_episode_steps=time_limit)
        if variant == "noisy":  # not seeded by `reset`, so that the reference has its own noise
            generator, high = (
                np.random.default_rng([seed, next(env_indices)]),
                env.action_space.high,
            )

            def add_noise(action):
                return np.clip(generator.normal(action, ACTION_NOISE * high), -high, high)

            return gymnasium.wrappers.TransformAction(env, add_noise, env.action_space)
        return UprightReward(env) if case.task == "Pendulum-v1+sparse" else env

    return create_env if variant else env_id


def _swing_up(obs):
    cos, sin, speed = obs.unbind(-1)
    pump = speed * (1 - cos - speed**2 / 30)
    torque = torch.where(cos > 0.85, -10 * torch.atan2(sin, cos) - 2 * speed, 2 * pump)
    return (torque / 2).clamp(-0.97, 0.97).atanh().unsqueeze(-1)


def _load_controller(case):
    """Return a map from observations to mean actions before squashing, and the actions' bound."""
    env_id = case.task.partition("+")[0]
    if env_id == "Pendulum-v1":
        return _swing_up, 2.0
    if env_id == "MountainCarContinuous-v0":
        return lambda obs: 1.5 * (300 * obs[:, 1:]).tanh(), 1.0
    trained = tdtorch.load_policy(Path(tdtorch.__file__).parent / f"studies/policies/{env_id}.pt")
    return lambda obs: trained(obs).loc, 1.0


def _get_gain_and_noise(case):
    return RANKED_POLICIES.get(case.policy) or POLICIES[case.split][case.policy]


def _compute_right_probability(case, obs):
    """CartPole's controller is poor, so that episodes terminate."""
    gain, noise = _get_gain_and_noise(case)
    lean = obs[:, 2] + 0.03 * gain * obs[:, 3] + 0.02 * gain
    return (lean / (0.1 * noise)).sigmoid() if noise else (lean > 0).float()


def _create_categorical(right_probability):
    return Categorical(torch.stack([1 - right_probability, right_probability], dim=-1))


def create_policy(case):
    """Return a map from observations to a distribution, or to actions if it is deterministic."""
    gain, noise = _get_gain_and_noise(case)
    if case.task.startswith("CartPole"):
        convert = _create_categorical if noise else torch.Tensor.long
        return lambda obs: convert(_compute_right_probability(case, obs.float()))
    controller, bound = _load_controller(case)

    @torch.no_grad()
    def select_action(obs):
        loc = gain * controller(obs.float())
        if not noise:
            return bound * loc.tanh()
        return SquashedNormal(loc, torch.full_like(loc, noise), 0.0, bound)

    return select_action


def create_behaviour(case):
    """Return a map from observations to a distribution, or None for uniformly random actions."""
    if case.behaviour == "uniform":
        return None
    gain, noise = _get_gain_and_noise(case)
    if case.task.startswith("CartPole"):
        if case.behaviour == "opposite":
            return lambda obs: _create_categorical(1 - _compute_right_probability(case, obs))
        epsilon = WELL_COVERED[case.behaviour][2]
        return lambda obs: _create_categorical(
            (1 - epsilon) * _compute_right_probability(case, obs) + epsilon / 2
        )
    controller, bound = _load_controller(case)

    def select_action(obs):
        loc = gain * controller(obs)
        if case.behaviour == "opposite":  # the outer quarter of the box, on the other side
            bias = torch.where(loc > 0, -0.75, 0.75) * bound
            return SquashedNormal(0 * loc, torch.ones_like(loc), bias, bound / 4)
        behaviour_gain, added_noise, _ = WELL_COVERED[case.behaviour]
        scale = torch.full_like(loc, math.hypot(noise, added_noise))
        return SquashedNormal(behaviour_gain * loc, scale, 0.0, bound)

    return select_action
