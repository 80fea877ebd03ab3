"""Measuring a population's policies in the simulator: episode returns and excursion values."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tdtorch._utils import seeding
from tdtorch._utils.trees import get_leaves
from tdtorch.envs import rollouts
from tdtorch.envs.collector import RESET_SEED_BITS
from tdtorch.envs.factory import Simulators
from tdtorch.envs.gym_stream import visited_states
from tdtorch.envs.normalization import Normalization
from tdtorch.envs.policy_adapters import UniformPolicy
from tdtorch.envs.tasks import Task, get_time_limit
from tdtorch.envs.vector_simulator import (
    Array,
    Observation,
    RestoreError,
    State,
    VectorSimulator,
    reshape_batch,
)

# Maps observations [methods, seeds, copies, ...] and one generator per seed to actions
# [methods * seeds * copies, ...].
Act = Callable[[Observation, list[np.random.Generator]], Any]

MAX_COPIES_PER_MEMBER = 5  # further episodes run afterwards
_EXCURSION_FRACTION = 0.31  # of `step_budget`


class ReturnEvaluator:
    """Uses the same starts and noise in every measurement, so that curves show only the learning.

    Returns are in the reward that enters the task's `NormalizeReward`, if it has one.

    Args:
        episodes: the maximum number per member, for the metric "return".
        excursions: the maximum number of discounted returns per member from the states of the
            uniformly random behaviour, for the metric "excursion".
        step_budget: the simulator steps per member and measurement, which may lower both counts.
        reset_seed_bits: that of the run's `Collector`.
    """

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        *,
        method_count: int,
        episodes: int,
        excursions: int,
        gamma: float,
        step_budget: float | None,
        reset_seed_bits: int = RESET_SEED_BITS,
    ) -> None:
        self.task, self.seeds, self.method_count = task, list(seeds), method_count
        self.gamma, self.reset_seed_bits = gamma, reset_seed_bits
        if step_budget is not None:
            episode_steps = get_time_limit(task) or rollouts.MAX_EPISODE_STEPS
            max_episodes = (1 - _EXCURSION_FRACTION) * step_budget // episode_steps
            max_excursions = _EXCURSION_FRACTION * step_budget // rollouts.compute_horizon(gamma)
            episodes = min(episodes, max(1, int(max_episodes)))
            excursions = min(excursions, max(1, int(max_excursions)))
        self.episodes, self.excursions = episodes, excursions

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_simulator"}

    @cached_property
    def _simulator(self) -> VectorSimulator:
        copies = min(MAX_COPIES_PER_MEMBER, max(self.episodes, self.excursions))
        return Simulators(self.task, self.method_count * len(self.seeds) * copies, raw_rewards=True)

    @cached_property
    def _excursion_states(self) -> list[list[State]]:
        bits = self.reset_seed_bits
        return [
            visited_states(self.task, self.excursions, seed=seed, reset_seed_bits=bits)
            for seed in self.seeds
        ]

    def close(self) -> None:
        """Close the environments. A later measurement reopens them."""
        if (simulator := vars(self).pop("_simulator", None)) is not None:
            simulator.close()

    def evaluate(
        self, act: Act, normalization: Sequence[Normalization] | None = None
    ) -> dict[str, Array]:
        """Return each metric as [methods, seeds], with NaN for a member with a non-finite action.

        If the task cannot be restored, "excursion" is absent, after one `RuntimeWarning`.

        Args:
            normalization: `Collector.get_normalization()`, so that each policy receives
                observations on the scale that it was trained on.
        """
        return self._compute_metrics(act, self.method_count, normalization)

    def compute_baseline_returns(self) -> dict[str, Array]:
        """Return the metrics [1, seeds] of random actions and, if continuous, of zero actions."""
        space = self._simulator.action_space
        uniform = UniformPolicy(space)

        def act_randomly(obs: Observation, generators: list[np.random.Generator]) -> Array:
            return np.concatenate(list(map(uniform.sample, get_leaves(obs)[0][0], generators)))

        def act_with_zeros(obs: Observation, generators: list[np.random.Generator]) -> Array:
            return np.zeros((len(generators) * get_leaves(obs)[0].shape[2], *(space.shape or ())))

        baselines: dict[str, Act] = {"random": act_randomly}
        if isinstance(space, Box):
            baselines["zero_action"] = act_with_zeros
        return {
            f"{baseline}_{metric}": values
            for baseline, act in baselines.items()
            for metric, values in self._compute_metrics(act, 1, None).items()
        }

    def _compute_metrics(
        self, act: Act, method_count: int, normalization: Sequence[Normalization] | None
    ) -> dict[str, Array]:
        def compute_mean(starts: Sequence[Sequence[int | State]], gamma: float | None) -> Array:
            chunks = []
            for first in range(0, len(starts[0]), MAX_COPIES_PER_MEMBER):
                chunk = [x for row in starts for x in row[first : first + MAX_COPIES_PER_MEMBER]]
                shape = method_count, len(self.seeds), len(chunk) // len(self.seeds)
                by_seed = normalization or [{}] * len(self.seeds)
                by_copy = [statistics for statistics in by_seed for _ in range(shape[2])]
                self._simulator.freeze_normalization(by_copy * method_count)
                chunks.append(self._simulate_chunk(act, chunk * method_count, shape, first, gamma))
            return np.concatenate(chunks, axis=-1).mean(-1)

        bits = self.reset_seed_bits
        resets = [rollouts.derive_reset_seeds(seed, self.episodes, bits) for seed in self.seeds]
        metrics = {"return": compute_mean(resets, None)}
        if self.excursions:
            try:
                metrics["excursion"] = compute_mean(self._excursion_states, self.gamma)
            except RestoreError as error:
                self.excursions = 0
                message = f'the metric "excursion" is omitted, since it restores states ({error})'
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        return metrics

    def _simulate_chunk(
        self,
        act: Act,
        starts: Sequence[int | State],
        shape: tuple[int, ...],
        first_index: int,
        gamma: float | None,
    ) -> Array:
        purpose = rollouts.NOISE_PURPOSE
        generators = [seeding.create_generator(seed, purpose, first_index) for seed in self.seeds]
        return rollouts.returns(
            self._simulator,
            lambda obs: act(reshape_batch(obs, 1, shape), generators),
            starts,
            gamma,
        ).reshape(shape)
