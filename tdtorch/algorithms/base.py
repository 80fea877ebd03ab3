"""What every algorithm shares: its interface, and stepping its optimizers."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tdtorch._utils import validation
from tdtorch.algorithms.config import AlgorithmConfig, get_name
from tdtorch.algorithms.population_optimizer import PopulationOptimizer
from tdtorch.data import Batch

type Metrics = dict[str, Tensor]  # each [methods, seeds]
type LazyMetrics = dict[str, Callable[[], Tensor]]  # each gives [members, rows]


class Algorithm(nn.Module):
    """Every method of `config` on every seed, as one population of stacked weights.

    Attributes:
        update_count: the updates made so far.
        noise_size: the standard normal numbers per row in one noise draw.
        update_period: the number of updates after which their pattern repeats.
    """

    noise_size = 0
    update_period = 1

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__()
        self.config, self.update_count = config, 0
        self.method_count, self.seed_count = len(config.methods), len(config.seeds)

    def update(
        self, batch: Batch, noise: Tensor | None = None, with_metrics: bool = True
    ) -> Metrics:
        """Make one update of every member. It reads no value on the host.

        Args:
            batch: [seeds, rows], or [rows] for a single seed. A seed's methods share its rows.
            noise: standard normal [count_noise_draws(), seeds, rows, noise_size], which a seed's
                methods share too. By default it comes from torch's global generator.
            with_metrics: False saves their cost, and returns none.

        Returns:
            Losses and other means over the batch, each [methods, seeds].

        Raises:
            ValueError: `batch` has other leading axes, or lacks a field that a method needs.
        """
        metrics = self.compute_gradients(batch, noise, with_metrics)
        for stepper in self._steppers:
            stepper.step()
        self.update_count += 1
        return metrics

    def compute_gradients(
        self, batch: Batch, noise: Tensor | None = None, with_metrics: bool = True
    ) -> Metrics:
        """Do the part of `update` before the optimizers step."""
        if batch.reward.ndim == 1:
            batch = batch.add_seed_axis(next(self.parameters()).dtype)
        if batch.reward.ndim != 2 or len(batch.reward) != self.seed_count:
            raise ValueError(
                f"batch.reward has shape {list(batch.reward.shape)}; expected [{self.seed_count}, "
                f"rows] for seeds={self.config.seeds}"
            )
        if noise is None:
            shape = self.count_noise_draws(self.update_count), *batch.reward.shape, self.noise_size
            noise = batch.reward.new_empty(shape).normal_()
        per_row = self._backward(batch, noise)
        if not with_metrics:
            return {}
        with torch.no_grad():
            return {name: self._by_method(x()).mean(-1) for name, x in per_row.items()}

    def _backward(self, batch: Batch, noise: Tensor) -> LazyMetrics:
        """Compute the gradients, and return a function for each metric."""
        raise NotImplementedError

    def count_noise_draws(self, update_index: int) -> int:
        """Return how many batches of noise that update takes."""
        return 0

    def compute_ratios(self, batch: Batch) -> Tensor:
        """Return the importance ratios, as [methods, seeds, rows]."""
        raise NotImplementedError

    def find_finite_members(self) -> Tensor:
        """Return whether each member's weights are finite, as [methods, seeds]."""
        raise NotImplementedError

    def get_optimizers(self) -> list[Optimizer]:
        """Return the optimizers. A checkpoint needs their states, and `update_count`."""
        return [stepper.optimizer for stepper in self._steppers]

    def set_max_grad_norm(self, max_grad_norm: float | None) -> None:
        """Change the limit on each member's gradient norm."""
        for stepper in self._steppers:
            stepper.max_grad_norm = max_grad_norm

    @cached_property
    def _steppers(self) -> list[PopulationOptimizer]:
        return [x for x in self.modules() if isinstance(x, PopulationOptimizer)]

    def get_member_index(self, method: str | type | None, seed: int | None) -> tuple[int, int]:
        """Return the indices of a method and a seed. None selects the first."""
        names = list(map(get_name, self.config.methods))
        name = None if method is None else get_name(method)
        return validation.get_member_index(name, seed, names, self.config.seeds)

    def _by_method(self, per_member: Tensor) -> Tensor:
        return per_member.unflatten(0, (-1, self.seed_count))
