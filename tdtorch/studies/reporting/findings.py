"""What a panel of a Gymnasium experiment shows, in numbers and in sentences."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS
from tdtorch.studies.reporting import comparison
from tdtorch.studies.reporting.panels import Panel

DIAGNOSTICS = ["ratio", "effective_sample_share", "emphasis", "exact_emphasis"]
_MIN_SAMPLE_FRACTION = 0.01  # about one effective row in a batch
_MAX_RATIO_FACTOR = 1.5
_MAX_EMPHASIS_ERROR = 0.25


def compute_diagnostics(panel: Panel) -> dict[str, dict[str, float]]:
    """Return each method's final ratios and emphasis, as means over seeds, unless one diverged."""
    last_steps = {curve.method: curve.x[-1] for curve in panel.curves}
    diagnostics: dict[str, dict[str, float]] = defaultdict(dict)
    for name in DIAGNOSTICS:
        for curve in panel.metrics.get(name, ()):
            if curve.x[-1] == last_steps.get(curve.method) and not np.isnan(curve.mean[-1]):
                diagnostics[curve.method][name] = curve.mean[-1]
    return diagnostics


def format_findings(panel: Panel, metric: str) -> list[str]:
    """Return the panel's findings, one sentence each."""
    return _describe_methods(panel, metric) + _describe_emphasis(compute_diagnostics(panel))


def _describe_methods(panel: Panel, metric: str) -> list[str]:
    """Say which methods diverged, which differ, and which do not beat the reference levels."""
    lines = [
        f"{curve.method} diverged on {curve.diverged_count} of {len(curve.seeds)} seeds."
        for curve in panel.curves
        if curve.diverged_count
    ]
    if standings := comparison.compute_standings(panel.curves, metric):
        best, worse = (
            _join(method for method in standings if standings[method] == standing)
            for standing in (comparison.BEST, comparison.WORSE)
        )
        lines.append(
            f"{best} ends best; clearly behind it: {worse}."
            if worse
            else f"The methods do not clearly differ ({best} has the best mean)."
        )
    finite = [curve for curve in panel.curves if not curve.diverged_count]
    if metric not in comparison.RETURN_METRICS:
        if failing := _join(curve.method for curve in finite if curve.mean[-1] >= 1):
            lines.append(f"No better than the best constant: {failing}.")
    elif failing := _join(
        curve.method
        for curve in finite
        if not comparison.exceeds_baselines(curve, panel.references)
    ):
        lines.append(f"Not clearly above the baselines: {failing}.")
    return lines


def _describe_emphasis(diagnostics: dict[str, dict[str, float]]) -> list[str]:
    """Say where a learned emphasis is unreliable."""
    unsupported, inaccurate = {}, {}
    for method, values in diagnostics.items():
        ratio, fraction, emphasis, exact = (values.get(name, np.nan) for name in DIAGNOSTICS)
        if method not in EMPHASIS_OPTIMIZERS or np.isnan(emphasis):
            continue
        if (
            not 1 / _MAX_RATIO_FACTOR <= ratio <= _MAX_RATIO_FACTOR
            or fraction < _MIN_SAMPLE_FRACTION
        ):
            unsupported[method] = ratio, fraction
        elif abs(emphasis - exact) > _MAX_EMPHASIS_ERROR * exact:
            inaccurate[f"{method} ({emphasis:.3g})"] = exact
    lines = []
    if unsupported:
        ratio, fraction = np.mean(list(unsupported.values()), axis=0)
        lines.append(
            f"The ratios cannot support an emphasis for {_join(unsupported)}: their mean is "
            f"{ratio:.2g}, and their effective sample size {fraction:.2%} of the rows."
        )
    if inaccurate:
        lines.append(
            f"The mean emphasis is over {_MAX_EMPHASIS_ERROR:.0%} from the exact "
            f"{np.mean(list(inaccurate.values())):.3g} for {_join(inaccurate)}."
        )
    return lines


def _join(names: Iterable[str]) -> str:
    return ", ".join(names)
