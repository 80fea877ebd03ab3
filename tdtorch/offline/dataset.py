"""The episodes of a set of logs, and the return that is estimated from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils import seeding, validation
from tdtorch.data import Transitions

MAX_HORIZON = 100_000
_TAIL_WEIGHT = 1e-3  # a simulated return ends when γ^t falls to this
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES, _VALUES_PER_CHUNK = 2**17, 2**24, 2**21
_BLOCK_ROWS, _TYPICAL_ROW_COUNT = 64, 20_000
_MAX_OVERSAMPLING_FACTOR = 10.0
_SAMPLE_PURPOSE = "log sample"


@dataclass(frozen=True)
class Objective:
    """The return Σ γ^t R_{t+1}, over t < `horizon` if that is given."""

    gamma: float
    horizon: int | None = None

    @classmethod
    def validate(cls, gamma: float, horizon: int | None) -> "Objective":
        """Return the objective, or raise `ValueError` if its return can be unbounded."""
        gamma = validation.validate_float("gamma", gamma, maximum=1)
        if horizon is not None:
            return cls(gamma, validation.validate_int("horizon", horizon, maximum=MAX_HORIZON))
        if gamma == 1:
            raise ValueError("gamma must be below 1, unless horizon limits the number of steps")
        return cls(gamma)

    @property
    def step_count(self) -> int:
        """The number of steps that hold all but a negligible part of the weight."""
        if self.gamma in (0, 1):
            return (self.horizon or 1) if self.gamma else 1
        count = math.ceil(math.log(_TAIL_WEIGHT, self.gamma))
        return min(count, self.horizon or count)

    def sum_weights(self, first_step: int = 0) -> float:
        """Return Σ γ^t from `first_step` to the horizon."""
        last_step = math.inf if self.horizon is None else max(self.horizon, first_step)
        if self.gamma == 1:
            return float(last_step - first_step)
        return (self.gamma**first_step - self.gamma**last_step) / (1 - self.gamma)

    def compute_weights(self, steps: Tensor) -> Tensor:
        """Return γ^t for each step, and 0 from the horizon on."""
        return self.gamma ** steps.double() * (steps < (self.horizon or math.inf))


class Dataset:
    """Logs, their episodes, and a sample of their rows that bounds the memory of a fit.

    Attributes:
        starts: the first row of each episode.
        lengths: the number of rows in each episode.
        size_factor: how many times longer than usual to train, for large logs.
        rows: the rows of `sample`: all of them, or blocks of consecutive ones.
        row_weights: how often to train on each row of `sample`. Early rows of an episode, on
            which the value of its start state depends most, get more.
    """

    def __init__(self, logs: Transitions, objective: Objective, seed: int) -> None:
        self.logs, self.objective, self.seed = logs.to("cpu"), objective, seed
        ends = self.logs.done[:-1].nonzero().flatten()
        self.starts = torch.cat([ends.new_zeros(1), ends + 1])
        self.lengths = self.starts.diff(append=torch.tensor([len(logs)]))
        self.reward_range = float(logs.reward.min()), float(logs.reward.max())
        self.termination_count = int(logs.terminated.count_nonzero())
        self.size_factor = min(max(1.0, len(logs) / _TYPICAL_ROW_COUNT) ** 0.25, 3.0)
        self.rows, self.row_weights = self._sample_rows()
        self.sample = self.logs if len(self.rows) == len(logs) else self.logs[self.rows]

    def __len__(self) -> int:
        return len(self.logs)

    def _sample_rows(self) -> tuple[Tensor, Tensor]:
        max_rows = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // self.logs.obs[0].numel())
        block_rows = 1 if len(self) <= max_rows else _BLOCK_ROWS
        first_rows = torch.arange(0, len(self), block_rows)
        last_rows = (first_rows + block_rows - 1).clamp(max=len(self) - 1)
        steps = torch.minimum(self.get_steps(first_rows), self.get_steps(last_rows))
        weights = self.objective.compute_weights(steps)
        weights = 1 + weights * min(1 / float(weights.mean()), _MAX_OVERSAMPLING_FACTOR)
        if block_rows == 1:
            return first_rows, weights
        generator = seeding.create_generator(self.seed, _SAMPLE_PURPOSE)
        probabilities = (weights / weights.sum()).numpy()
        blocks = generator.choice(
            len(weights), max(1, max_rows // block_rows), False, probabilities
        )
        rows = (first_rows[np.sort(blocks), None] + torch.arange(block_rows)).flatten()
        rows = rows[rows < len(self)]
        return rows, torch.ones(len(rows), dtype=torch.float64)

    def get_steps(self, rows: Tensor) -> Tensor:
        """Return the number of steps that each row's episode took before it."""
        return rows - self.starts[torch.searchsorted(self.starts, rows, right=True) - 1]

    def iterate_chunks(self) -> Iterator[tuple[Tensor, Transitions]]:
        """Yield all rows and their transitions, in chunks of bounded memory."""
        size = max(1, min(2**17, _VALUES_PER_CHUNK // self.logs.obs[0].numel()))
        for first in range(0, len(self), size):
            last = min(first + size, len(self))
            yield torch.arange(first, last), self.logs[first:last]

    def select_starts(self, max_count: int) -> Tensor:
        """Return the first rows of at most `max_count` episodes, in a seeded random order."""
        generator = seeding.create_generator(self.seed, _SAMPLE_PURPOSE, 1)
        count = min(max_count, len(self.starts))
        return self.starts[generator.choice(len(self.starts), count, replace=False)]

    def create_generator(self, purpose: str) -> torch.Generator:
        """Return a CPU generator that depends on the seed and `purpose` alone."""
        return torch.Generator().manual_seed(seeding.derive_seed(self.seed, purpose))


def get_safe_next_obs(data: Transitions) -> Tensor:
    """Return `next_obs`, with `obs` in terminal rows, where `next_obs` may hold anything."""
    terminated = data.terminated.view(-1, *[1] * (data.obs.ndim - 1))
    return torch.where(terminated, data.obs, data.next_obs.to(data.obs.dtype))
