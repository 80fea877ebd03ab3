"""Comparing methods with each other, with reference levels, and across tasks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tdtorch.studies.reporting.curves import Array, Curve, build_curve, find_common

Curves = Mapping[str, list[Curve]]  # by metric, each method's curve

RETURN_METRICS = ("return", "excursion")  # higher is better; every other score is an error
BASELINES = ("random", "zero_action")
BEST, TIED, WORSE = "best", "no clear difference", "worse"


class Difference(NamedTuple):
    """A method's final return minus another's, or its final error divided by another's."""

    method: str
    mean: float
    low: float
    high: float


def build_references(curves: Curves, metric: str) -> list[Curve]:
    """Return the levels that `metric` is read against in one panel, as curves."""
    x = np.unique([0, *(curve.x[-1] for curve in curves.get(metric, ()))])

    def build_level(name: str, source: str) -> list[Curve]:
        """Every method records the same level for a seed, once."""
        by_seed = {
            seed: value
            for curve in reversed(curves.get(source, ()))
            for seed, value in zip(curve.seeds, curve.values[:, 0], strict=True)
        }
        seeds, values = np.repeat([*by_seed], len(x)), np.repeat([*by_seed.values()], len(x))
        return [build_curve(name, seeds, np.tile(x, len(by_seed)), values)] if by_seed else []

    if metric in RETURN_METRICS:
        return [curve for name in BASELINES for curve in build_level(name, f"{name}_{metric}")]
    references = []
    if metric == "relative_error":
        for constant in build_level("best_constant", "constant_error"):
            references.append(Curve(constant.method, constant.seeds, x, 0 * constant.values + 1))
            for noise in build_level("monte_carlo", "monte_carlo_error"):
                seeds = find_common([noise, constant], "seeds")
                if len(seeds) and constant.values.all():
                    ratio = noise.select_values(seeds, x) / constant.select_values(seeds, x)
                    references.append(Curve(noise.method, seeds, x, ratio**2))
    elif metric == "emphasis":
        for exact in curves.get("exact_emphasis", ()):
            if not exact.diverged_count and exact.x[-1] == x[-1]:
                return [Curve("exact", exact.seeds, exact.x, exact.values)]
    return references


def compute_score_scale(variants: Sequence[Curves], metric: str) -> tuple[float, float]:
    """Return one task's higher baseline, and the distance from it to the best final mean."""
    baseline = max((x.mean[0] for x in build_references(variants[0], metric)), default=0.0)
    finals = [curve.values[:, -1] for curves in variants for curve in curves.get(metric, ())]
    best = max((np.nanmean(x) for x in finals if not np.isnan(x).all()), default=baseline)
    return baseline, abs(best - baseline) or 1.0


def aggregate_tasks(
    tasks: Sequence[list[Curve]], scales: Sequence[tuple[float, float]] | None
) -> list[Curve]:
    """Return each seed's mean score over the tasks, or with no `scales` its geometric mean error.

    Only methods and seeds with results on every task count. A seed that diverged on one task has
    diverged here too.
    """
    aggregates = []
    for method in (curve.method for curve in tasks[0]):
        curves = [curve for task in tasks for curve in task if curve.method == method]
        seeds, x = find_common(curves, "seeds"), find_common(curves, "x")
        if len(curves) == len(tasks) and len(seeds) and len(x):
            values = np.stack([curve.select_values(seeds, x) for curve in curves])
            if scales is None:
                mean = np.exp(_compute_log(values).mean(0))
            else:
                baseline, span = np.array(scales).T[..., None, None]
                mean = ((values - baseline) / span).mean(0)
            aggregates.append(Curve(method, seeds, x, mean))
    return aggregates


def _compute_log(errors: Array) -> Array:
    return np.log(np.maximum(errors, 1e-300))


def compute_difference(
    curve: Curve, other: Curve, metric: str, level: float = 0.05
) -> Difference | None:
    """Return the paired Student interval over common seeds, if there are two and none diverged.

    Errors are compared as logarithms, so their result is a ratio of geometric means.
    """
    seeds = find_common([curve, other], "seeds")
    if len(seeds) < 2 or np.isnan([curve.mean[-1], other.mean[-1]]).any():
        return None
    finals = np.array([curve.select_final(seeds), other.select_final(seeds)])
    gaps = np.subtract(*(finals if metric in RETURN_METRICS else _compute_log(finals)))
    margin = special.stdtrit(len(gaps) - 1, 1 - level / 2) * gaps.std(ddof=1) / len(gaps) ** 0.5
    values = gaps.mean() + np.array([0, -margin, margin])
    with np.errstate(over="ignore"):
        return Difference(curve.method, *(values if metric in RETURN_METRICS else np.exp(values)))


def compute_standings(curves: Sequence[Curve], metric: str) -> dict[str, str]:
    """Return whether each method ends clearly behind the best, by a paired t-test over seeds.

    The best is chosen from the same numbers, so the 5% level is divided among all pairs.
    """
    finite = [curve for curve in curves if not np.isnan(curve.mean[-1])]
    if len(curves) < 2 or not finite:
        return {}
    is_return = metric in RETURN_METRICS
    best = (max if is_return else min)(finite, key=lambda curve: curve.mean[-1])
    level = 0.05 / (len(curves) * (len(curves) - 1) / 2)
    standings = {}
    for curve in finite:
        if difference := compute_difference(curve, best, metric, level):
            is_worse = difference.high < 0 if is_return else difference.low > 1
            standings[curve.method] = BEST if curve is best else WORSE if is_worse else TIED
    return standings


def exceeds_baselines(curve: Curve, baselines: Sequence[Curve]) -> bool:
    """Return whether a method's final interval lies entirely above that of every baseline."""
    return all(curve.interval[0, -1] > baseline.interval[1, -1] for baseline in baselines)
