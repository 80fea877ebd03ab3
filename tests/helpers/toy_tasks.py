"""Tasks small enough to solve by hand."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TimeLimit

from tdtorch.envs import FiniteProblem


class Counter(gymnasium.Env):
    """Observes its step count, and pays the action that it received."""

    observation_space = Box(0, np.inf, (1,), np.float64)
    action_space = Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1)
        return self.count, {}

    def step(self, action):
        self.count += 1  # the same buffer every time, as some tasks do
        return self.count, float(action[0]), False, False, {}


def counter(limit=2):
    return TimeLimit(Counter(), limit)


class Corridor(gymnasium.Env):
    """Three one-hot states in a row. Action 6 pays 1, action 5 pays 0, and the end is garbage."""

    observation_space = Box(0, 1, (3,), np.float64)
    action_space = Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.eye(3)[0], {}

    def step(self, action):
        self.position += 1
        ended = self.position == 3
        obs = np.full(3, np.nan) if ended else np.eye(3)[self.position]
        return obs, action - 5, ended, False, {}


def two_states():
    """The case in which TDEC and TDERC diverge with one step size."""
    return FiniteProblem(
        transition=[np.eye(2)] * 2,
        reward=[[[0, 0], [0, 0]], [[1, 1], [1, 1]]],
        discount=0.99,
        behaviour=[[0.99, 0.01]] * 2,
        target=[[0, 1]] * 2,
        features=[[1], [10]],
    )


class Fork(gymnasium.Env):
    """From state 0 the action picks state 1 or 2, which then lasts until the time limit."""

    observation_space = Box(0, 1, (3,), np.float64)
    action_space = Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.eye(3)[0], {}

    def step(self, action):
        self.position = self.position or 1 + action
        return np.eye(3)[self.position], float(self.position == 2), False, False, {}

    def render(self):
        return np.full((8, 8, 3), 100 * self.position, np.uint8)


gymnasium.register("Fork-v0", Fork, max_episode_steps=3)
gymnasium.register("Counter-v0", Counter, max_episode_steps=3)
