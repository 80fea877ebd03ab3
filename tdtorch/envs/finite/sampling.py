"""Transitions of a finite problem's behaviour policy: Markovian, i.i.d., or their exact mean."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdtorch._utils import seeding, validation
from tdtorch._utils.jit import kernel
from tdtorch.data import Transitions
from tdtorch.envs.finite.problem import FiniteProblem

SAMPLINGS = ("markov", "iid")
_STREAM_PURPOSE = "walk"


class Steps(NamedTuple):
    """Transitions as arrays [seeds, steps], in the order that `Sweep.update` takes them."""

    state: NDArray[np.int64]
    next_state: NDArray[np.int64]
    reward: NDArray[np.float64]
    discount: NDArray[np.float64]
    rho: NDArray[np.float64]

    def transitions(self, features: Tensor, seed: int = 0) -> Transitions:
        """Convert row `seed` to `Transitions` of `features`. A discount of 0 is a termination."""
        return Transitions(
            obs=features[self.state[seed]],
            next_obs=features[self.next_state[seed]],
            reward=self.reward[seed],
            rho=self.rho[seed],
            terminated=self.discount[seed] == 0,
            truncated=np.zeros(self.state.shape[1], bool),
        )


class FiniteStream:
    """Sample transitions per seed, independently of the other seeds and of the calls' sizes.

    Args:
        seeds: a count, or a list of seeds.
        sampling: "markov" for one trajectory, or "iid" to draw every S_t independently from d_μ.

    >>> from tdtorch.envs import boyan
    >>> FiniteStream(boyan(), seeds=2).take(5).state.shape
    (2, 5)
    """

    def __init__(
        self, problem: FiniteProblem, seeds: int | Sequence[int] = 1, sampling: str = "markov"
    ) -> None:
        self._generators = [
            seeding.create_generator(seed, _STREAM_PURPOSE) for seed in seeding.resolve_seeds(seeds)
        ]
        self._transitions, probability = _enumerate_transitions(problem)
        state_count = len(problem.features)
        start = problem.stationary.numpy() if problem.start is None else problem.start.numpy()
        self._state = np.array([rng.choice(state_count, p=start) for rng in self._generators])
        # Each state owns a range of the transitions. With i.i.d. sampling, that is all of them.
        self._first = np.searchsorted(self._transitions.state, np.arange(state_count))
        self._last = np.append(self._first[1:], len(probability)) - 1
        if validation.resolve_choice("sampling", sampling, SAMPLINGS) == "iid":
            probability = probability * problem.stationary.numpy()[self._transitions.state]
            self._first[:], self._last[:] = 0, len(probability) - 1
        self._cumulative = np.append(0.0, probability.cumsum())

    def take(self, steps: int) -> Steps:
        """Return the next `steps` transitions of every seed."""
        indices = np.empty((len(self._state), validation.validate_int("steps", steps)), np.int64)
        tables = self._cumulative, self._first, self._last, self._transitions.next_state
        for row, generator in enumerate(self._generators):
            draws = generator.random(indices.shape[1])
            self._state[row] = _sample_trajectory(*tables, self._state[row], draws, indices[row])
        return Steps(*(column.take(indices) for column in self._transitions))  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        """Return each seed's current state and the state of its generator."""
        generators = [rng.bit_generator.state for rng in self._generators]
        return {"state": self._state.tolist(), "generators": generators}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for generator, generator_state in zip(self._generators, state["generators"], strict=True):
            generator.bit_generator.state = generator_state
        self._state[:] = state["state"]


def mean_path(problem: FiniteProblem) -> tuple[Steps, Tensor]:
    """Return every possible transition once, as tensors [transitions], and a `weight` for each.

    As one batch with that weight, they give any one-step optimizer its exact expected update.
    """
    steps, probability = _enumerate_transitions(problem)
    weight = len(probability) * problem.stationary[steps.state] * torch.from_numpy(probability)
    return Steps(*map(torch.from_numpy, steps)), weight  # type: ignore[arg-type]


def _enumerate_transitions(problem: FiniteProblem) -> tuple[Steps, NDArray[np.float64]]:
    """Return the transitions sorted by state, and the probability of each given its state."""
    probability = (problem.behaviour.unsqueeze(-1) * problem.transition).numpy()
    state, action, next_state = index = probability.nonzero()
    reward, discount = problem.reward.numpy()[index], problem.discount.numpy()[index]
    rho = problem.rho.numpy()[state, action]
    return Steps(state.copy(), next_state.copy(), reward, discount, rho), probability[index]


@kernel
def _sample_trajectory(
    cumulative: NDArray[np.float64],
    first: NDArray[np.int64],
    last: NDArray[np.int64],
    next_state: NDArray[np.int64],
    state: int,
    draws: NDArray[np.float64],
    indices: NDArray[np.int64],
) -> int:
    for t, draw in enumerate(draws):
        index, count = first[state], last[state] - first[state] + 1
        threshold = cumulative[index] + draw
        while count > 1:  # a binary search with no branch to mispredict
            half = count // 2
            index += half * (cumulative[index + half] <= threshold)
            count -= half
        indices[t], state = index, next_state[index]
    return state
