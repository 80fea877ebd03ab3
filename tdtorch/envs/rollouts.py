"""Monte Carlo returns, from resets or from exactly restored states."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from tdtorch._utils import seeding, validation
from tdtorch._utils.trees import map_leaves
from tdtorch.envs.vector_simulator import (
    Array,
    Observation,
    State,
    VectorSimulator,
    write_observations,
)

MAX_EPISODE_STEPS = 10_000  # for a task without a time limit
NOISE_PURPOSE = "evaluation noise"
_RESET_PURPOSE = "evaluation"
_MIN_WEIGHT = 0.01  # a discounted return is simulated until γ^t falls to this


class Outcomes(NamedTuple):
    """The return from each start, and whether it ended in a truncation."""

    returns: Array
    truncated: Array


def compute_horizon(gamma: float) -> int:
    """Return the number of steps for which a discounted return is simulated."""
    return math.ceil(math.log(_MIN_WEIGHT, gamma)) if gamma else 1


def derive_reset_seeds(seed: int, count: int, bits: int) -> list[int]:
    """Return the reset seeds of a seed's evaluation episodes."""
    return [seeding.derive_seed(seed, _RESET_PURPOSE, index) % 2**bits for index in range(count)]


def returns(
    simulators: VectorSimulator,
    act: Callable[[Observation], Any],
    starts: Sequence[int | State],
    gamma: float | None = None,
) -> Array:
    """Simulate the return from each start.

    Args:
        simulators: from `Simulators`, with at least one copy per start.
        act: maps the observations of all the starts to their actions.
        starts: reset seeds, or states from `visited_states`.
        gamma: None for an episode's undiscounted return. A discounted return continues past a
            `TimeLimit` until γ^t is 0.01, and its last reward stands for all later ones. It ends
            where the environment truncates by itself.

    Returns:
        One return per start, or NaN where `act` gave a non-finite action.

    Raises:
        ValueError: there are more starts than copies, or a state cannot be restored.

    >>> from tdtorch.envs import Simulators
    >>> with Simulators("MountainCar-v0", 2) as simulators:
    ...     returns(simulators, lambda obs: [1, 1], starts=[0, 1]).tolist()
    [-200.0, -200.0]
    """
    if not 0 < len(starts) <= len(simulators):
        raise ValueError(
            f"give from 1 to {len(simulators)} starts, one per copy; got {len(starts)}"
        )
    if gamma is not None and validation.validate_float("gamma", gamma, maximum=1) == 1:
        raise ValueError("gamma must be below 1; use gamma=None for an undiscounted return")
    simulators.restore(np.arange(len(starts)), starts)
    return simulate_returns(simulators, act, len(starts), gamma).returns


def simulate_returns(
    simulator: VectorSimulator, act: Callable[[Observation], Any], count: int, gamma: float | None
) -> Outcomes:
    """Run the first `count` copies from their current states, as `returns` describes."""
    if gamma is None:
        weights = continuing_weights = np.ones(simulator.time_limit or MAX_EPISODE_STEPS)
    else:
        weights = gamma ** np.arange(compute_horizon(gamma), dtype=float)
        continuing_weights = np.append(weights[:-1], weights[-1] / (1 - gamma))
    # A finished copy keeps its last non-terminal observation, which is valid input for `act`.
    obs = map_leaves(lambda leaf: leaf[:count].copy(), simulator.obs)
    total, was_truncated, running = np.zeros(count), np.zeros(count, bool), np.arange(count)
    with nullcontext() if gamma is None else simulator.disable_time_limit():
        for step, weight in enumerate(weights):
            actions = np.asarray(act(obs))
            if actions.shape[:1] != (count,):
                raise ValueError(f"act returned shape {list(actions.shape)} for {count} starts")
            is_finite = np.isfinite(actions[running]).reshape(len(running), -1).all(1)
            if not is_finite.all():
                total[running[~is_finite]], running = np.nan, running[is_finite]
                if not len(running):
                    break
            reward, terminated, truncated = simulator.step(actions[running], running)
            ended = terminated | truncated
            total[running] += reward * np.where(ended, weight, continuing_weights[step])
            was_truncated[running] = truncated & ~terminated
            if not len(running := running[~ended]):
                break
            current = map_leaves(lambda leaf, rows=running: leaf[rows], simulator.obs)
            write_observations(obs, running, current)
    return Outcomes(total, was_truncated)
