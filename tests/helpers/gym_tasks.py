"""Environments with the properties that users' own environments have."""

import collections
import itertools
import random

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit, TransformReward


class Series(gymnasium.Env):
    """Pays 1 for each of 4 steps and truncates by itself. A further step raises IndexError."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # which takes 32 bits
        self.index = 0
        return np.zeros(1), {}

    def step(self, action):
        self.index += 1
        return np.arange(5.0)[[self.index]], 1.0, False, self.index == 4, {}


class Sampler(gymnasium.Env):
    """Observes samples of any space, checks its actions, and pays their sum."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert action in self.action_space
        return self._observe(), np.sum(action), self.np_random.random() < 0.2, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Noisy(gymnasium.Env):
    """Depends on state outside the environment, so that no replay repeats an episode."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)
    clock = itertools.count()

    def reset(self, *, seed=None, options=None):
        return np.array([next(self.clock)]), {}

    def step(self, action):
        return np.array([next(self.clock)]), 1.0, False, False, {}


def create_noisy():
    return TimeLimit(Noisy(), 5)


class Curriculum(gymnasium.Env):
    """Keeps many kinds of state across episodes, and each kind affects only the reward."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, scale=1.0, shared_log=None):
        self.scale, self.shared_log = scale, [] if shared_log is None else shared_log
        self.episode_count = 0
        self.buffer = np.zeros(2)
        self.view = self.buffer[1:]
        self.table = np.arange(6.0).reshape(3, 2)
        self.row = self.table[0]
        self.visits = collections.Counter()
        self.recent = collections.deque(maxlen=3)
        self.generators = np.random.default_rng(), np.random.RandomState(), random.Random()
        self.statistics = {"reward": gymnasium.wrappers.utils.RunningMeanStd()}

    def reset(self, *, seed=None, options=None):
        self.episode_count += 1
        self.row, self.index = self.table[self.episode_count % 3], 0
        return np.zeros(1), {}

    def step(self, action):
        self.index += 1
        self.shared_log.append(action)
        self.buffer += 1
        self.visits[self.index, action] += 1
        self.recent.append(action)
        terms = [self.view[0], self.row[0], self.table.sum(), self.visits[self.index, action]]
        terms += [*self.recent, *(generator.random() for generator in self.generators)]
        self.statistics["reward"].update(np.array(terms))
        reward = self.scale * self.statistics["reward"].mean
        return np.array([self.index]), reward, self.index == 3, False, {}


def create_normalized(task_id="Pendulum-v1"):
    """The wrappers of a typical PPO script."""
    env = NormalizeReward(NormalizeObservation(gymnasium.make(task_id, max_episode_steps=20)))
    return TransformReward(env, lambda reward: np.clip(reward, -1, 1))


class CloseCounter:
    """A task that counts its open environments."""

    def __init__(self, task):
        self.task, self.open_count = task, 0

    def __call__(self):
        def close():
            self.open_count -= 1

        env = self.task()
        env.close = close
        self.open_count += 1
        return env
