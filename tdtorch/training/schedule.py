"""Learning rates as a function of the update index, so that no state needs saving."""

import math
from collections.abc import Sequence

from torch.optim import Optimizer

from tdtorch import rules
from tdtorch.optim import TDOptimizer
from tdtorch.training.config import RunConfig


class Schedule:
    """Constant rates, and then a decay: a cosine, or that of one of the two public schedulers.

    Args:
        optimizers: their present rates are the initial ones.
        update_count: the updates of the whole run.
        horizon_factor: the schedule's horizon, as a multiple of the updates that it covers. At 2,
            rates end near 1/√T of their start.

    Attributes:
        decay_start: the first update that a decay would reach; infinite under "constant".
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        config: RunConfig,
        update_count: int,
        horizon_factor: int = 1,
    ) -> None:
        self._optimizers = optimizers
        self._initial_rates = [[group["lr"] for group in x.param_groups] for x in optimizers]
        is_constant = config.schedule == "constant" or config.decay_share == 0
        decay_length = max(1, round(config.decay_share * update_count))
        self.decay_start = math.inf if is_constant else update_count - decay_length
        self._is_cosine = config.schedule == "cosine"
        self._horizon = decay_length * (1 if self._is_cosine else horizon_factor)
        self._has_ridge = config.schedule == "regularized"

    def apply(self, update_index: int) -> None:
        """Write that update's learning rates, and any ridge, into the optimizers."""
        if update_index < self.decay_start:
            return
        clock = min(update_index - self.decay_start, self._horizon)
        decay = rules.compute_exponential_decay(clock, self._horizon)
        if self._is_cosine:
            decay = 0.55 + 0.45 * math.cos(math.pi * clock / self._horizon)
        for optimizer, initial_rates in zip(self._optimizers, self._initial_rates, strict=True):
            learns_values = isinstance(optimizer, TDOptimizer) and not optimizer.backward_in_time
            for group, initial_rate in zip(optimizer.param_groups, initial_rates, strict=True):
                group["lr"] = initial_rate * decay
                if self._has_ridge and learns_values and not group.get("secondary"):
                    group["weight_decay"] = 1 / math.sqrt(self._horizon)
