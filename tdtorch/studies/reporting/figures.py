"""Drawing panels of curves or of paired differences, in a grid with one legend."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from tdtorch._utils.files import atomic_write
from tdtorch.studies.reporting.comparison import RETURN_METRICS
from tdtorch.studies.reporting.curves import Curve
from tdtorch.studies.reporting.panels import ALL_TASKS, Panel
from tdtorch.studies.reporting.styles import REFERENCES, Style

_AXIS_LABELS = {
    "step": "transitions per seed",
    "horizon": "horizon T",
    "lr": "step size",
    "return": "episode return",
    "excursion": "excursion value",
    "relative_error": "squared error / best constant's",
    "emphasis": "mean emphasis",
    "effective_sample_share": "effective sample size / rows",
    "emphasis_error": "emphasis error",
    "value_error": "RMS value error",
    "bellman_error": "RMS projected Bellman error",
    "squared_error": "squared distance to fixed point",
}
_SETTING_LABELS = {"secondary_decay": "decay = {:g}", "lam": "λ = {:g}", "best_of": "best of {:g}"}
_VARIANT_LINES: list[Any] = [":", "-.", (0, (1, 3)), (0, (5, 5)), (0, (6, 2, 1, 2, 1, 2))]
_MAX_ERROR_FACTOR = 30  # an error axis ends at this multiple of the worst method's lowest error
_MAX_TICK_LABELS = 12
# Sizes in inches. A fixed layout takes half the time of a constrained one, which draws twice.
_AXES_WIDTH, _AXES_HEIGHT, _LEFT, _RIGHT, _BOTTOM = 2.6, 2.0, 0.75, 0.2, 0.5
_LINE_HEIGHT, _CHARACTER_WIDTH = 0.17, 0.07
_RC_PARAMS: Any = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "text.parse_math": False,  # a user's "$x" stays text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "tdtorch",
    "savefig.dpi": 120,
}
_METADATA = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}  # for reproducible files


def draw_curves(
    panels: Sequence[Panel], metric: str, styles: Mapping[str, Style], path: Path, note: str = ""
) -> None:
    """Write the curves of `metric`. The suffix of `path` gives the format."""
    is_sensitivity = panels[0].x_name == "lr"
    keys = [_get_curve_key(x, is_sensitivity) for p in panels for x in p.curves + p.references]
    curve_styles = _assign_curve_styles(
        sorted(dict.fromkeys(keys), key=lambda x: x[0] in REFERENCES), styles
    )
    caption = _format_caption(panels, "95% bootstrap intervals", note)
    labels = [style.label for style in curve_styles.values()]
    with _create_grid(panels, path, caption, labels) as (all_axes, handles):
        for axes, panel in zip(all_axes, panels, strict=True):
            curves, notes = panel.curves + panel.references, []
            for curve in curves:
                key = _get_curve_key(curve, is_sensitivity)
                style = curve_styles[key]
                handles[list(curve_styles).index(key)] = _draw_curve(axes, curve, style, panel)
                if curve.diverged_count and not is_sensitivity:
                    notes.append(f"{style.label}: {_describe_divergence(curve, panel)}")
            if notes:
                corner: Any = {"transform": axes.transAxes, "ha": "right", "va": "top", "size": 7}
                axes.text(0.98, 0.98, "\n".join(notes), **corner)
            _format_x_axis(axes, panel)
            _format_y_axis(axes, curves, metric)
            if panel.task == ALL_TASKS:
                axes.set_ylabel(_format_aggregate_label(metric))
        for task in {panel.task for panel in panels} if metric in RETURN_METRICS else ():
            task_axes = [x for x, panel in zip(all_axes, panels, strict=True) if panel.task == task]
            limits = [axes.get_ylim() for axes in task_axes]
            for axes in task_axes:  # so that a task's variants can be compared by eye
                axes.set_ylim(np.min(limits), np.max(limits))


def draw_differences(
    panels: Sequence[Panel], metric: str, styles: Mapping[str, Style], path: Path
) -> None:
    """Write each method's paired difference from the first method, at the last step."""
    is_return = metric in RETURN_METRICS
    methods = list(dict.fromkeys(curve.method for panel in panels for curve in panel.curves[1:]))
    labels = [textwrap.shorten(styles[method].label, 40) for method in methods]
    caption = _format_caption(panels, "paired 95% t intervals", "final values")
    left = 0.25 + _CHARACTER_WIDTH * max(map(len, labels))
    height = max(0.7, 0.2 * (len(methods) + 1))
    with _create_grid(panels, path, caption, [], left, height) as (all_axes, _):
        for axes, panel in zip(all_axes, panels, strict=True):
            axes.axvline(0 if is_return else 1, color="black", linewidth=0.8)
            for method, mean, low, high in panel.compute_differences(metric):
                y, colour = methods.index(method), styles[method].colour
                axes.plot([low, mean, high], [y] * 3, "o-", color=colour, markevery=[1], ms=4)
            for curve in (curve for curve in panel.curves[1:] if np.isnan(curve.mean[-1])):
                position = 0.98, methods.index(curve.method), "diverged"
                axes.text(*position, transform=axes.get_yaxis_transform(), ha="right", va="center")
            first = styles[panel.curves[0].method].label
            name = "score" if panel.task == ALL_TASKS else metric
            axes.set_xlabel(f"{name} − {first}'s" if is_return else f"error / {first}'s")
            axes.set_yticks(range(len(methods)), labels)
            axes.set_ylim(len(methods) - 0.3, -0.7)
            if is_return:
                axes.xaxis.set_major_locator(MaxNLocator(5))
            else:
                axes.set_xscale("log")
                _format_log_axis(axes.xaxis)


@contextmanager
def _create_grid(
    panels: Sequence[Panel],
    path: Path,
    caption: str,
    labels: Sequence[str],
    left: float = _LEFT,
    axes_height: float = _AXES_HEIGHT,
) -> Iterator[tuple[list[Axes], list[Any]]]:
    """Yield the axes and a list for the lines of `labels`; then add the legend and save."""
    task_count = len({panel.task for panel in panels})
    column_count = 3 if task_count in (5, 6) else min(task_count, 4)
    if task_count == 1 and len(panels) <= 4:
        column_count = 2 if len(panels) == 4 else len(panels)
    # Each variant starts a row, unless there is only one task.
    rows: list[list[Panel]] = []
    for panel in panels:
        previous = rows[-1][-1] if rows else panel
        is_new = (panel.variant, panel.x_name) != (previous.variant, previous.x_name)
        if not rows or len(rows[-1]) == column_count or (is_new and task_count > 1):
            rows.append([])
        rows[-1].append(panel)
    titles = [_format_title(panel) for panel in panels]
    top = 0.12 + _LINE_HEIGHT * max(title.count("\n") + 1 for title in titles)
    bottom = _BOTTOM + 0.6 * any(panel.ticks for panel in panels)
    cell_width, cell_height = left + _AXES_WIDTH + _RIGHT, top + axes_height + bottom
    width = column_count * cell_width
    entry_width = 0.55 + _CHARACTER_WIDTH * max(map(len, labels), default=0)
    legend_rows = math.ceil(len(labels) / max(1, int(width / entry_width)))
    caption = textwrap.fill(caption, int(width / _CHARACTER_WIDTH))
    caption_height = 0.1 + _LINE_HEIGHT * (caption.count("\n") + 1)
    height = len(rows) * cell_height + 0.19 * legend_rows + caption_height + 0.05
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(figsize=(width, height))
        all_axes: list[Axes] = []
        size = _AXES_WIDTH / width, axes_height / height
        for row, row_panels in enumerate(rows, 1):
            for column, panel in enumerate(row_panels):
                x, y = column * cell_width + left, height - row * cell_height + bottom
                axes = figure.add_axes((x / width, y / height, *size), title=titles[len(all_axes)])
                # Fixed label positions save matplotlib from measuring every tick label.
                axes.xaxis.set_label_coords(
                    0.5, (0.22 - (bottom if panel.ticks else _BOTTOM)) / axes_height
                )
                axes.yaxis.set_label_coords((0.2 - left) / _AXES_WIDTH, 0.5)
                all_axes.append(axes)
        handles: list[Any] = [None] * len(labels)
        yield all_axes, handles
        figure.text(0.5, 0.08 / height, caption, ha="center", va="bottom", size=8, color="0.3")
        if labels:
            figure.legend(
                handles,
                labels,
                loc="lower center",
                bbox_to_anchor=(0.5, caption_height / height),
                borderaxespad=0,
                borderpad=0,
                ncols=math.ceil(len(labels) / legend_rows),
                columnspacing=1.2,
            )
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:], metadata=_METADATA.get(path.suffix))


def _format_title(panel: Panel) -> str:
    mixing_time = panel.curves[0].settings.get("mixing_time") if panel.curves else None
    task = panel.task if mixing_time is None else f"{panel.task} (mixing time {mixing_time:g})"
    return "\n".join(textwrap.wrap(task, 40) + textwrap.wrap(panel.format_variant(), 40))


def _format_caption(panels: Sequence[Panel], intervals: str, note: str) -> str:
    counts = [len(curve.seeds) for panel in panels for curve in panel.curves] or [0]
    seeds = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
    summary = "one seed" if seeds == "1" else f"mean of {seeds} seeds, with {intervals}"
    return "; ".join(filter(None, [note, summary]))


def _describe_divergence(curve: Curve, panel: Panel) -> str:
    if panel.x_name == "step":
        return f"{curve.diverged_count} of {len(curve.seeds)} diverged"
    return f"diverged at {np.isnan(curve.mean).sum()} of {len(curve.x)} points"


def _format_aggregate_label(metric: str) -> str:
    return "score (0: baseline, 1: best)" if metric in RETURN_METRICS else "geometric mean"


def _get_curve_key(curve: Curve, has_settings: bool) -> tuple[str, tuple[tuple[str, float], ...]]:
    return curve.method, tuple(curve.settings.items()) if has_settings else ()


def _assign_curve_styles(keys: Sequence[Any], styles: Mapping[str, Style]) -> dict[Any, Style]:
    """A method's curves at its further settings have its colour, and other lines."""
    counts: Counter[str] = Counter()
    curve_styles = {}
    for method, settings in keys:
        label, colour, line = styles[method]
        if counts[method]:
            line = _VARIANT_LINES[(counts[method] - 1) % len(_VARIANT_LINES)]
        counts[method] += 1
        label = ", ".join([label, *(_SETTING_LABELS[name].format(x) for name, x in settings)])
        curve_styles[method, settings] = Style(label, colour, line)
    return curve_styles


def _draw_curve(axes: Axes, curve: Curve, style: Style, panel: Panel) -> Any:
    x, mean, colour = curve.x, curve.mean, style.colour
    has_markers = (len(x) == 1 or panel.ticks) and curve.method not in REFERENCES
    marker = "o" if has_markers else None
    (line,) = axes.plot(x, mean, color=colour, linestyle=style.line, marker=marker, ms=4)
    if len(curve.seeds) > 1:
        axes.fill_between(x, *curve.interval, color=colour, alpha=0.12, linewidth=0)
    if curve.diverged_count and panel.x_name == "lr":
        last = np.flatnonzero(np.isfinite(mean))[-1:]
        axes.plot(x[last], mean[last], "x", color=colour)
    return line


def _format_x_axis(axes: Axes, panel: Panel) -> None:
    axes.set_xlabel(_AXIS_LABELS.get(panel.x_name, panel.x_name))
    x = np.unique(np.concatenate([[], *(curve.x for curve in panel.curves)]))
    if panel.ticks:
        positions = range(0, len(panel.ticks), math.ceil(len(panel.ticks) / _MAX_TICK_LABELS))
        labels = [panel.ticks[position][-14:] for position in positions]
        axes.set_xticks(positions, labels, rotation=45, ha="right", rotation_mode="anchor")
    elif panel.x_name == "step":
        axes.xaxis.set(
            major_formatter=EngFormatter(sep=""),
            major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]),
        )
    elif len(positive := x[x > 0]):
        is_geometric = x[0] > 0 and np.median(x) < (2 * x[0] + x[-1]) / 3
        if is_geometric or panel.x_name in ("lr", "horizon"):
            # The limits are set first, since curves that have all diverged give none.
            axes.set(xlim=(positive[0] / 1.3, positive[-1] * 1.3), xscale="log")
            _format_log_axis(axes.xaxis)


def _format_y_axis(axes: Axes, curves: Sequence[Curve], metric: str) -> None:
    axes.set_ylabel(_AXIS_LABELS.get(metric, metric))
    minima = [np.nanmin(curve.mean) for curve in curves if np.isfinite(curve.mean).any()]
    if metric in RETURN_METRICS or not minima or min(minima) <= 0:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        return
    starts = [curve.mean[0] for curve in curves if np.isfinite(curve.mean[0])]
    maximum = max(np.nanmax(curve.interval[1], initial=0) for curve in curves)
    top = min(maximum, _MAX_ERROR_FACTOR * max(minima + starts))
    axes.set_yscale("log")
    axes.set_ylim(0.7 * min(minima), 1.3 * top)
    _format_log_axis(axes.yaxis)


def _format_log_axis(axis: Any) -> None:
    low, high = axis.get_view_interval()
    if high < 4 * low:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    else:
        is_narrow = high < (300 if axis.axis_name == "y" else 40) * low
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if is_narrow else LogLocator(numticks=6))
    axis.set_major_formatter(
        lambda value, _: f"{value:.4g}".replace("e-0", "e-").replace("e+0", "e")
    )
    axis.set_minor_locator(NullLocator())
