"""An estimate, and the sources of error that make up its 95% interval."""

import math
from dataclasses import dataclass, field

import torch
from scipy.special import stdtrit
from torch import Tensor

from tdtorch.offline.dataset import Dataset
from tdtorch.offline.diagnostics import Diagnostic

START_STATES, DATA_AND_FIT, SHARED_BIAS = "start states", "data and fit", "shared bias"
CONVERGENCE, EXTRAPOLATION, UNSEEN_EVENTS = "convergence", "extrapolation", "unseen events"
_SOURCES = START_STATES, DATA_AND_FIT, SHARED_BIAS, CONVERGENCE, EXTRAPOLATION, UNSEEN_EVENTS
_MIN_TREND_Z_SCORE = 4.0
_RULE_OF_THREE = 3.0  # no event in n rows bounds its probability by 3 / n, at 95%


@dataclass
class Estimate:
    """One estimator's result.

    Attributes:
        deviations: for a source of error, a vector whose norm is its half-width. Its entries
            belong to episodes or to ensemble members, so two policies' vectors can be subtracted.
        bounds: for a source of error that cannot be paired, its half-width.
        diagnostics: the checks of this estimator.
    """

    value: float
    deviations: dict[str, Tensor] = field(default_factory=dict, repr=False)
    bounds: dict[str, float] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def errors(self) -> dict[str, float]:
        """The half-width that each source would give the interval alone."""
        norms = {source: float(x.norm()) for source, x in self.deviations.items()}
        return {x: math.hypot(norms.get(x, 0.0), self.bounds.get(x, 0.0)) for x in _SOURCES}

    @property
    def half_width(self) -> float:
        """The sources of error, added in squares."""
        return math.hypot(*self.errors.values())

    @property
    def fit_error(self) -> float:
        """The half-width without the start states, which all estimators share."""
        return math.hypot(*(x for source, x in self.errors.items() if source != START_STATES))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval (low, high)."""
        return self.value - self.half_width, self.value + self.half_width

    @property
    def passed(self) -> bool:
        """Whether every diagnostic passed."""
        return all(diagnostic.passed for diagnostic in self.diagnostics)

    def subtract(self, other: "Estimate", paired: bool) -> "Estimate":
        """Return the difference. If `paired`, errors that both estimates share cancel."""
        shared = self.deviations.keys() & other.deviations.keys() if paired else set()
        deviations = {x: self.deviations[x] - other.deviations[x] for x in shared}
        unpaired = [
            x.bounds | {source: y for source, y in x.errors.items() if source not in shared}
            for x in (self, other)
        ]
        bounds = {x: math.hypot(*(errors.get(x, 0.0) for errors in unpaired)) for x in _SOURCES}
        return Estimate(self.value - other.value, deviations, bounds)


def compute_deviations(samples: Tensor, variance_factor: float | None = None) -> Tensor:
    """Return deviations whose norm is a Student's t half-width for the mean of `samples`.

    Args:
        variance_factor: the estimate's variance as a multiple of the samples'; by default 1 / n.
    """
    count = len(samples)
    if count < 2:
        return 0 * samples
    factor = 1 / count if variance_factor is None else variance_factor
    quantile = float(stdtrit(count - 1, 0.975))
    return (samples - samples.mean()) * quantile * math.sqrt(factor / (count - 1))


def bound_unsupported(dataset: Dataset, remaining_weight: float) -> float:
    """Bound the error of rewards with a total discount of `remaining_weight` by their range."""
    low, high = dataset.reward_range
    return remaining_weight * (max(high, 0.0) - min(low, 0.0))  # an episode may also terminate


def bound_unseen_events(dataset: Dataset, value: float, total_weight: float) -> float:
    """Return the effect of a termination, and of an extreme reward, just too rare to be logged."""
    low, high = dataset.reward_range
    return (abs(value) + _RULE_OF_THREE * (high - low)) * total_weight / len(dataset)


def bound_time_trend(dataset: Dataset, residuals: Tensor, occupancy: Tensor) -> float:
    """Extrapolate a significant trend of the rewards in time that observations do not explain.

    Args:
        residuals: each reward of `dataset.sample`, less its prediction.
        occupancy: γ^t times the probability that the policy's episode reaches step t. With no
            horizon, its last entry stands for all later steps.
    """
    steps, objective = dataset.get_steps(dataset.rows).double(), dataset.objective
    centered = steps - steps.mean()
    products = centered * residuals
    if not products.sum().abs() > _MIN_TREND_Z_SCORE * products.norm():
        return 0.0
    offsets = torch.arange(len(occupancy)) - steps.mean()
    offsets[-1] += 0 if objective.horizon else objective.sum_weights(1)
    return abs(float(products.sum() / centered.square().sum() * (occupancy @ offsets)))
