"""A report, or a ranking, on one page."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tdtorch._utils.files import atomic_write
from tdtorch.offline.intervals import Estimate

_BLUE, _RED, _GREY = "#0072B2", "#D55E00", "#888888"
_MAX_LIMIT_MULTIPLE = 2.0


def save_report(
    text: str, result: Estimate, estimates: Mapping[str, Estimate], path: str | os.PathLike[str]
) -> None:
    """Draw the text, each estimator, the sources of error and the diagnostics."""
    figure = Figure(figsize=(9, 8), layout="constrained")
    axes = figure.subplot_mosaic(
        [["text", "text"], ["estimates", "checks"], ["errors", "checks"]],
        height_ratios=[0.07 * len(text.splitlines()), 1, 1],
    )
    verdict, colour = ("trusted", _BLUE) if result.passed else ("not trusted", _RED)
    figure.suptitle(f"The policy's value from its logs: {verdict}", color=colour, weight="bold")
    axes["text"].text(0, 1, text, family="monospace", size=8.5, va="top", in_layout=False)
    axes["text"].axis("off")

    _draw_intervals(axes["estimates"], {"reported": result, **estimates})
    if 0 < (half_width := result.half_width) < math.inf:
        axes["estimates"].set_xlim(result.value - 5 * half_width, result.value + 5 * half_width)
    axes["estimates"].set(title="Estimators", xlabel="value and 95% interval")

    errors = {name: x if math.isfinite(x) else 0.0 for name, x in reversed(result.errors.items())}
    axes["errors"].barh(list(errors), list(errors.values()), color=_GREY)
    axes["errors"].set(title="Sources of error", xlabel="half-width of the interval, each alone")

    checks = result.diagnostics[::-1]
    multiples = [x.value / x.limit if x.limit else 0.0 if x.passed else math.inf for x in checks]
    lengths = [x if x < _MAX_LIMIT_MULTIPLE else _MAX_LIMIT_MULTIPLE for x in multiples]
    colours = [_BLUE if x.passed else _RED for x in checks]
    axes["checks"].barh([x.code for x in checks], lengths, color=colours)
    axes["checks"].axvline(1, color=_RED, linestyle="--")
    axes["checks"].set(title="Coverage and other checks", xlabel="value / limit")
    axes["checks"].set_xlim(0, _MAX_LIMIT_MULTIPLE)
    _save(figure, path)


def save_ranking(
    values: Mapping[str, Estimate],
    differences: Mapping[str, Estimate],
    path: str | os.PathLike[str],
) -> None:
    """Draw each policy's value, and its paired difference from the best."""
    figure = Figure(figsize=(9, 1.6 + 0.35 * len(values)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    _draw_intervals(left, values)
    _draw_intervals(right, differences)
    left.set_xlabel("value and 95% interval")
    right.set_xlabel("paired difference from the best")
    right.axvline(0, color=_GREY, linewidth=1)
    entries = {"trusted": _BLUE, "not trusted": _RED}
    handles = [Line2D([], [], color=x, marker="o", label=label) for label, x in entries.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    _save(figure, path)


def _draw_intervals(axes: Axes, estimates: Mapping[str, Estimate]) -> None:
    for row, estimate in enumerate(estimates.values()):
        colour = _BLUE if estimate.passed else _RED
        axes.plot(estimate.interval, [row, row], color=colour)
        axes.plot(estimate.value, row, "o", color=colour)
    axes.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
    axes.set_ylim(len(estimates) - 0.5, -0.5)


def _save(figure: Figure, path: str | os.PathLike[str]) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=130)
