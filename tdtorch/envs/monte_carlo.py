"""Monte Carlo values of a policy, to measure critics against."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils import seeding
from tdtorch._utils.trees import map_leaves
from tdtorch.envs.collector import RESET_SEED_BITS, Collector
from tdtorch.envs.factory import Simulators
from tdtorch.envs.gym_stream import visited_states
from tdtorch.envs.rollouts import (
    NOISE_PURPOSE,
    compute_horizon,
    derive_reset_seeds,
    simulate_returns,
)
from tdtorch.envs.tasks import Task
from tdtorch.envs.vector_simulator import (
    Array,
    Observation,
    RestoreError,
    State,
    VectorSimulator,
    write_observations,
)

_MAX_COPIES = 128  # further states run afterwards
_MIN_STATE_COUNT = 8
_NORMALIZATION_ENVS, _NORMALIZATION_PURPOSE = 8, "normalization"


class MonteCarloReference(NamedTuple):
    """The observations [states, ...] of the measured states, and returns [rollouts, states].

    `returns` has no rows if none was requested, or if the task does not allow them.
    """

    obs: Any
    returns: Tensor

    @property
    def values(self) -> Tensor:
        """The mean return from each state."""
        return self.returns.mean(0)

    def compute_baselines(self) -> dict[str, Tensor]:
        """Return the best constant prediction's error, and the RMS standard error of `values`."""
        baselines = {}
        if len(self.returns):
            baselines["constant_error"] = self.values.std(correction=0)
        if len(self.returns) > 1:
            baselines["monte_carlo_error"] = (self.returns.var(0).mean() / len(self.returns)).sqrt()
        return baselines


class _TruncationError(Exception):
    """The environment truncated a rollout, so the rest of its return is unknown."""


def compute_reference(
    task: Task,
    policy: Any,
    behaviour: Any,
    *,
    gamma: float,
    states: int | None,
    episodes: int,
    rollouts: int,
    step_budget: float | None,
    reset_seed_bits: int = RESET_SEED_BITS,
) -> MonteCarloReference:
    """Simulate `policy` from states that are the same for every seed and method.

    Normalization wrappers are frozen at the behaviour's statistics, which training approaches too.
    If the task cannot be restored or truncates by itself, the result has no returns, and a
    `RuntimeWarning` gives the reason.

    Args:
        policy: a policy adapter, as is `behaviour`.
        states: the number of the behaviour's states, or 0 for the starts of `episodes` episodes.
        rollouts: the returns per state.
        step_budget: the total of simulator steps, which may lower the number of states.
        reset_seed_bits: that of the run's `Collector`.
    """
    count = states or episodes
    if step_budget is not None and rollouts:
        max_count = int(step_budget / (rollouts * compute_horizon(gamma)))
        count = min(count, max(_MIN_STATE_COUNT, max_count))
    with Simulators(task, min(count, _MAX_COPIES)) as simulator:
        if states:
            starts = visited_states(
                task, count, behaviour=behaviour, reset_seed_bits=reset_seed_bits
            )
        else:
            starts = []
            for seed in derive_reset_seeds(0, count, reset_seed_bits):
                simulator.restore(np.array([0]), [seed])
                starts.append(simulator.get_state(0))
        obs = map_leaves(lambda *rows: np.stack(rows), *(start.obs for start in starts))
        _freeze_at_behaviour_statistics(simulator, task, behaviour)
        try:
            returns = _simulate_rollouts(simulator, policy, starts, obs, rollouts, gamma)
        except (RestoreError, _TruncationError) as error:
            returns = np.empty((0, count))
            if rollouts:
                message = f"the errors against Monte Carlo returns are omitted ({error})"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return MonteCarloReference(map_leaves(torch.from_numpy, obs), torch.from_numpy(returns))


def _freeze_at_behaviour_statistics(simulator: VectorSimulator, task: Task, behaviour: Any) -> None:
    if simulator.get_normalization()[0]:
        seeds = [seeding.derive_seed(0, _NORMALIZATION_PURPOSE)]
        with Collector(task, seeds, _NORMALIZATION_ENVS, behaviour) as collector:
            collector.advance(collector.state_sampling_steps)
            simulator.freeze_normalization(collector.get_normalization() * len(simulator))


def _simulate_rollouts(
    simulator: VectorSimulator,
    policy: Any,
    starts: list[State],
    obs: Observation,
    rollouts: int,
    gamma: float,
) -> Array:
    """Return [rollouts, states], and overwrite `obs` with the observations after each restore."""
    generator = seeding.create_generator(0, NOISE_PURPOSE)
    returns = np.empty((rollouts, len(starts)))
    for rollout in range(max(1, rollouts)):
        for first in range(0, len(starts), _MAX_COPIES):
            chunk = slice(first, first + _MAX_COPIES)
            rows = np.arange(len(starts[chunk]))
            simulator.restore(rows, starts[chunk])
            write_observations(obs, chunk, map_leaves(lambda x, rows=rows: x[rows], simulator.obs))
            if rollouts:
                returns[rollout, chunk], truncated = simulate_returns(
                    simulator, lambda x: policy.sample(x, generator), len(rows), gamma
                )
                if truncated.any():
                    raise _TruncationError(
                        "the environment truncates episodes by itself and cannot be stepped "
                        "further, while a critic's value includes the rewards after a truncation"
                    )
    return returns
