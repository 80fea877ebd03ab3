"""The transitions of one update."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdtorch._utils.trees import Tree, map_leaves


class Batch(NamedTuple):
    """Transitions with the leading axes [seeds, rows], or [rows] for a single seed.

    Attributes:
        obs: S_t, as a network's input.
        action: A_t, as the environment takes it.
        reward: R_{t+1}.
        next_obs: S_{t+1}, the true final observation after a truncation.
        discount: γ, or 0 on termination.
        log_prob: log μ(A_t|S_t), for an actor's importance ratios.
        rho: π(A_t|S_t) / μ(A_t|S_t), for the evaluation of a fixed policy.
        not_done: 0 where the episode ends for either reason, else 1; for a learned emphasis.
        elapsed: the steps that the episode had taken before S_t; for a learned emphasis.
        follow_on: F_t, for the methods "ace" and "etd".
        n_step_reward: with the next two, a multi-step transition for an action value's target.
        raw_obs: `obs` before normalization, for fixed features.
    """

    obs: Tree
    action: Any
    reward: Tensor
    next_obs: Tree
    discount: Tensor
    log_prob: Any = None
    rho: Any = None
    not_done: Any = None
    elapsed: Any = None
    follow_on: Any = None
    n_step_reward: Any = None
    n_step_discount: Any = None
    n_step_next_obs: Tree = None
    raw_obs: Tree = None
    raw_next_obs: Tree = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply `function` to every tensor."""
        return Batch._make(None if x is None else map_leaves(function, x) for x in self)

    def split(self, row_count: int) -> Iterator["Batch"]:
        """Split [seeds, rows] into consecutive batches of `row_count` rows."""
        starts = range(0, self.reward.shape[1], row_count)

        def split_field(field: Tree) -> Any:
            if field is None or isinstance(field, Tensor):
                return repeat(None) if field is None else field.split(row_count, dim=1)
            return [map_leaves(lambda x, i=i: x[:, i : i + row_count], field) for i in starts]

        return map(Batch, *map(split_field, self))

    def require(self, *names: str, reason: str) -> None:
        """Raise `ValueError` if one of these fields is None."""
        for name in names:
            if getattr(self, name) is None:
                raise ValueError(f"batch.{name} is None, but {reason} needs it")

    def add_seed_axis(self, dtype: torch.dtype) -> "Batch":
        """Return a batch of [rows] as [1, rows], with floats in `dtype`."""
        return self.map(lambda x: x.to(dtype)[None] if x.is_floating_point() else x[None])
