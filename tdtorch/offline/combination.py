"""From several estimates to one, whose errors and diagnostics include the others' evidence."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tdtorch.offline import intervals
from tdtorch.offline.dataset import Dataset
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.estimators import importance
from tdtorch.offline.estimators.base import ModelResult
from tdtorch.offline.intervals import Estimate

# A critic's own errors omit its bias, and plain "pdis" understates its variance.
_CHECKING_METHODS = "model", "corrected", "wpdis", "dr"


def apply_correction(result: ModelResult) -> Estimate:
    """Return the model's estimate, plus the worth of its held-out errors."""
    starts = {intervals.START_STATES: result.estimate.deviations[intervals.START_STATES]}
    value = result.estimate.value + result.correction.value
    return Estimate(value, starts | result.correction.deviations)


def check_value(estimate: Estimate, dataset: Dataset) -> Estimate:
    """Add the checks that the value is finite, and a possible sum of the logged rewards."""
    value, total_weight = estimate.value, dataset.objective.sum_weights()
    low, high = min(dataset.reward_range[0], 0.0), max(dataset.reward_range[1], 0.0)
    excess = max(0.0, low - value / total_weight, value / total_weight - high)
    checks = [
        Diagnostic("diverged", float(not math.isfinite(value))),
        Diagnostic("out_of_range", excess / (high - low or 1.0)),
    ]
    return replace(estimate, diagnostics=_merge_diagnostics([*estimate.diagnostics, *checks]))


def select_method(estimates: Mapping[str, Estimate], default: str) -> str:
    """Prefer doubly robust estimation where its weights are sound and its interval narrower."""
    robust, reference = estimates.get("dr"), estimates["model"]
    half_width = abs(estimates[default].value - reference.value) + reference.half_width
    return "dr" if robust and robust.passed and robust.half_width < half_width else default


def cross_check(
    method: str, estimates: Mapping[str, Estimate], absolute_return: float, dataset: Dataset
) -> Estimate:
    """Return the estimate of `method`, with the evidence of the others."""
    estimate, reference = estimates[method], estimates["model"]
    bounds, inherited = dict(estimate.bounds), reference.diagnostics
    if method in importance.METHODS:  # they need the logs' support, but no accurate model
        inherited = [x for x in inherited if x.code != "prediction_error"]
        bounds[intervals.EXTRAPOLATION] = reference.bounds[intervals.EXTRAPOLATION]
    elif estimate.deviations is not reference.deviations:  # a table's "lstd" is its "model"
        # Critics share a bias that only another estimator can see.
        bounds[intervals.SHARED_BIAS] = abs(estimate.value - reference.value) + reference.fit_error
    own_error = replace(estimate, bounds=bounds).fit_error
    others = [x for name, x in estimates.items() if name in _CHECKING_METHODS and x.passed]
    gaps = [abs(x.value - estimate.value) - math.hypot(x.fit_error, own_error) for x in others]
    excess = max([0.0, *gaps])
    bounds[intervals.SHARED_BIAS] = math.hypot(bounds.get(intervals.SHARED_BIAS, 0.0), excess)
    combined = replace(estimate, bounds=bounds)
    # Where rewards of both signs cancel, an error relative to the value means little.
    scale = max(abs(reference.value), absolute_return / 2, sys.float_info.min)
    checks = [
        Diagnostic("no_reward", float(dataset.reward_range == (0, 0))),
        Diagnostic("convergence", combined.errors[intervals.CONVERGENCE] / scale),
        Diagnostic("disagreement", excess / scale),
        Diagnostic("interval_width", combined.half_width / scale),
        Diagnostic("fit_error", combined.fit_error / scale),
    ]
    diagnostics = _merge_diagnostics([*inherited, *estimate.diagnostics, *checks])
    return replace(combined, diagnostics=diagnostics)


def _merge_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Keep one diagnostic per code: the first that failed, if any did."""
    by_code: dict[str, Diagnostic] = {}
    for diagnostic in diagnostics:
        if diagnostic.code not in by_code or by_code[diagnostic.code].passed:
            by_code[diagnostic.code] = diagnostic
    return list(by_code.values())
