"""torchmetrics metrics for critics. They sum in float64, and a NaN stays a NaN.

Each takes `population=True` to keep every referenceing axis and average over the last one only.
`weight` is optional: give d_μ for a table of states, or leave it out for sampled states.
In a process group, `compute` sums over all ranks unless `sync_on_compute=False`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from tdtorch._utils.rows import validate_rows


class _WeightedMetric(Metric):
    higher_is_better = False
    is_differentiable = False
    full_state_update = False
    total: Tensor
    mass: Tensor

    def __init__(self, *, population: bool = False, **options: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather_sums, **options})
        self.population = population
        self._add_sum_state("total")
        self._add_sum_state("mass")
        # MetricCollection merges metrics with the same state names if their first values agree.
        self.add_state(f"is_{type(self).__name__}_{population}", torch.zeros(()), "sum")

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        """Follow a change of device, but keep float64, and so stay on the CPU for MPS."""
        device = fn(torch.empty(0, device=self.device)).device
        device = torch.device("cpu") if device.type == "mps" else device
        return super()._apply(lambda state: state.to(device), exclude_state)

    def _add_sum_state(self, name: str) -> None:
        self.add_state(name, torch.zeros((), dtype=torch.float64), "sum", persistent=True)

    def _validate_columns(self, weight: Tensor | float, **columns: Any) -> list[Tensor]:
        """Return the columns and the weight, in float64, with the rows along the last axis."""
        reference = next(iter(columns.values()))
        if self.population:  # a column with one entry per row is shared by all members
            columns = {name: _expand_shared(column, reference) for name, column in columns.items()}
            weight = _expand_shared(weight, reference)
        rows = [
            _to_float64(column, reference.device).expand_as(reference)
            for column in validate_rows(**columns, weight=weight)
        ]
        return [row.detach() if self.population else row.detach().flatten() for row in rows]

    def _accumulate(self, terms: Tensor, weight: Tensor) -> None:
        self.total = self.total + (weight * terms).sum(-1)
        self.mass = self.mass + weight.sum(-1)


def _to_float64(column: Tensor | float, device: torch.device) -> Tensor:
    if device.type == "mps":  # which has no float64
        column, device = column.cpu() if isinstance(column, Tensor) else column, torch.device("cpu")
    return torch.as_tensor(column, dtype=torch.float64, device=device)


def _gather_sums(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather a state from all ranks. It is a scalar on a rank that has had no update."""
    states: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(states, state.cpu(), group)
    return [x.to(state.device) for x in torch.broadcast_tensors(*states)]


def _expand_shared(column: Any, reference: Tensor) -> Any:
    is_per_row = isinstance(column, Tensor) and column.shape == reference.shape[-1:]
    return column.expand_as(reference) if is_per_row else column


class RMSValueError(_WeightedMetric):
    """Measure the root of the weighted mean of (v̂ − v)².

    >>> RMSValueError()(torch.tensor([1.0, 7.0]), torch.zeros(2)).item()
    5.0
    """

    def update(self, prediction: Tensor, target: Tensor, weight: Tensor | float = 1.0) -> None:
        """Add predicted and true values."""
        prediction, target, weight = self._validate_columns(
            weight, prediction=prediction, target=target
        )
        self._accumulate((prediction - target) ** 2, weight)

    def compute(self) -> Tensor:
        """Compute the error over all rows so far."""
        return (self.total / self.mass).sqrt()


class EmphasisError(_WeightedMetric):
    """Measure the weighted mean of |m̂ − m|."""

    def update(self, prediction: Tensor, target: Tensor, weight: Tensor | float = 1.0) -> None:
        """Add predicted and true emphases."""
        prediction, target, weight = self._validate_columns(
            weight, prediction=prediction, target=target
        )
        self._accumulate((prediction - target).abs(), weight)

    def compute(self) -> Tensor:
        """Compute the error over all rows so far."""
        return self.total / self.mass


class RMSProjectedBellmanError(_WeightedMetric):
    """Measure √(E[ρδφ]ᵀ E[φφᵀ]⁺ E[ρδφ]), for a linear critic. The features may be dependent."""

    covariance: Tensor

    def __init__(self, *, population: bool = False, **options: Any) -> None:
        super().__init__(population=population, **options)
        self._add_sum_state("covariance")

    def update(
        self,
        td_error: Tensor,
        features: Tensor,
        weight: Tensor | float = 1.0,
        rho: Tensor | float = 1.0,
    ) -> None:
        """Add sampled TD errors with their ratios, or each state's expected TD error.

        `features` has one row φ(S_t) per TD error, and is broadcast over a population.
        """
        is_weight_shared = torch.as_tensor(weight).ndim <= 1
        td_error, rho, weight = self._validate_columns(weight, td_error=td_error, rho=rho)
        if is_weight_shared:  # members with the same features share one covariance
            weight = weight[(0,) * (weight.ndim - 1)]
        if features.shape[-2:-1] != td_error.shape[-1:] or features.ndim > td_error.ndim + 1:
            raise ValueError(
                f"features has shape {list(features.shape)}, but td_error of shape "
                f"{list(td_error.shape)} needs one row per entry"
            )
        features = _to_float64(features, td_error.device).detach()
        weighted = weight.unsqueeze(-1) * features
        self.total = self.total + ((rho * td_error).unsqueeze(-2) @ weighted).squeeze(-2)
        self.covariance = self.covariance + weighted.mT @ features
        self.mass = self.mass + weight.sum(-1)

    def compute(self) -> Tensor:
        """Compute the error over all rows so far."""
        inverse = torch.linalg.pinv(self.covariance, hermitian=True)
        quadratic_form = torch.einsum("...i,...ij,...j->...", self.total, inverse, self.total)
        return (quadratic_form.clamp(min=0) / self.mass).sqrt()
