"""Grouping an experiment's rows into curves, and its curves into panels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from tdtorch.studies.reporting import comparison
from tdtorch.studies.reporting.comparison import RETURN_METRICS, Curves, Difference
from tdtorch.studies.reporting.curves import Curve, build_curve, find_common
from tdtorch.studies.storage.results import FACET_COLUMNS, Results
from tdtorch.studies.study import Experiment, format_label

ALL_TASKS = "all tasks"
_MAX_CURVES_PER_METHOD = 5  # in a sensitivity panel


@dataclass
class Group:
    """The curves of one task at one variant, which is a swept setting or a schedule's facet."""

    task: str
    variant: dict[str, Any]
    curves: dict[str, list[Curve]] = field(default_factory=dict)


@dataclass
class Panel:
    """One metric on one task, or on all of them, at one variant.

    Attributes:
        metrics: every metric's curves on that task.
        ticks: the labels of the points of an axis that is not numeric.
    """

    task: str
    variant: dict[str, Any]
    curves: list[Curve]
    references: list[Curve] = field(default_factory=list)
    metrics: Curves = field(default_factory=dict)
    x_name: str = "step"
    ticks: list[str] | None = None

    def format_variant(self) -> str:
        """Return the variant as text."""
        if "sampling" in self.variant:
            return "{sampling} sampling, {step_sizes} steps".format(**self.variant)
        return ", ".join(f"{key} = {format_label(x)}" for key, x in self.variant.items())

    def compute_differences(self, metric: str) -> list[Difference]:
        """Return each other method's paired difference from the first."""
        first, *others = self.curves
        differences = (comparison.compute_difference(curve, first, metric) for curve in others)
        return [difference for difference in differences if difference]


def group_rows(results: Results) -> dict[str, list[Group]]:
    """Return each experiment's groups, ordered by variant and then by task."""
    rows = results.rows[results.rows["job"] >= 0]
    is_sensitivity = rows["metric"].isin([f"mean_{x.metric}" for x in results.study])
    rows = rows[~is_sensitivity | rows["lr"].notna()]
    rows = rows.assign(
        x=rows["step"].where(~is_sensitivity, rows["lr"]),
        curve_decay=rows["secondary_decay"].where(is_sensitivity).fillna(-1),
        curve_lam=rows["lam"].where(is_sensitivity).fillna(-1),
    )
    keys = ["job", *FACET_COLUMNS, "metric", "method", "curve_decay", "curve_lam"]
    codes = rows.groupby(keys, sort=False, observed=True).ngroup().to_numpy()
    order = codes.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    labels = rows[keys].iloc[order[starts]].itertuples(index=False)
    names = "seed", "x", "value", "lr", "lam", "mixing_time"
    seed, x, value, *tuned = (rows[name].to_numpy() for name in names)
    groups: dict[tuple[Any, ...], Group] = {}
    facet_ranks: dict[tuple[str, ...], int] = {}
    for label, indices in zip(labels, np.split(order, starts[1:]), strict=False):
        index, sampling, step_sizes, metric, method, decay, lam = label
        job = results.jobs[index]
        try:
            curve = build_curve(method, seed[indices], x[indices], value[indices])
        except ValueError as error:
            raise ValueError(f"results.csv, {metric} on {job.task}: {error}") from None
        last = indices[x[indices].argmax()]
        settings = {name: column[last] for name, column in zip(names[3:], tuned, strict=True)}
        if metric == f"mean_{job.experiment.metric}":
            settings = {"secondary_decay": decay, "lam": lam}
        is_main = metric == job.experiment.metric and method in job.methods
        if is_main and curve.x[-1] < job.settings["steps"]:  # its last rows were deleted
            continue
        curve.settings = {name: number for name, number in settings.items() if number >= 0}
        is_faceted = job.kind == "schedules"
        facets = {"sampling": sampling, "step_sizes": step_sizes} if is_faceted else {}
        key = (
            facet_ranks.setdefault((job.experiment.name, *facets.values()), len(facet_ranks)),
            index,
        )
        group = groups.setdefault(key, Group(job.task, job.variant | facets))
        group.curves.setdefault(metric, []).append(curve)
    by_experiment = defaultdict(list)
    for (_, index), group in sorted(groups.items(), key=lambda item: item[0]):
        job = results.jobs[index]
        ranks = {method: rank for rank, method in enumerate(job.methods)}
        for curves in group.curves.values():
            curves.sort(key=lambda curve, ranks=ranks: ranks.get(curve.method, len(ranks)))  # type: ignore[misc]
        by_experiment[job.experiment.name].append(group)
    return by_experiment


def build_panels(groups: Sequence[Group], metric: str, aggregate: bool) -> list[Panel]:
    """Return the panels of `metric`, with one for all tasks after each variant's if `aggregate`."""
    by_variant, by_task = defaultdict(list), defaultdict(list)
    for group in groups:
        if curves := group.curves.get(metric):
            references = comparison.build_references(group.curves, metric)
            panel = Panel(group.task, group.variant, curves, references, group.curves)
            by_variant[tuple(group.variant.items())].append(panel)
            by_task[group.task].append(group.curves)
    scales = {}
    if aggregate and metric in RETURN_METRICS:
        scales = {task: comparison.compute_score_scale(x, metric) for task, x in by_task.items()}
    panels = []
    for tasks in by_variant.values():
        panels += tasks
        if aggregate and len(tasks) == len(by_task) > 1:
            task_scales = [scales[panel.task] for panel in tasks] if scales else None
            if curves := comparison.aggregate_tasks([x.curves for x in tasks], task_scales):
                panels.append(Panel(ALL_TASKS, tasks[0].variant, curves))
    return panels


def build_sensitivity_panels(groups: Sequence[Group], experiment: Experiment) -> list[Panel]:
    """Return the mean error against the step size, with a curve for each other setting.

    A method with too many of those has one curve: the best of them at each step size.
    """
    panels = []
    for group in groups:
        by_method = defaultdict(list)
        for curve in group.curves.get(f"mean_{experiment.metric}", ()):
            settings, default = dict(curve.settings), experiment.settings.get("secondary_decay")
            if np.isclose(settings.get("secondary_decay", np.nan), default or 0):
                del settings["secondary_decay"]
            by_method[curve.method].append(replace(curve, settings=settings))
        curves = []
        for variants in by_method.values():
            is_crowded = len(variants) > _MAX_CURVES_PER_METHOD
            curves += _select_lowest(variants) if is_crowded else variants
        if curves:
            panels.append(Panel(group.task, {}, curves, x_name="lr"))
    return panels


def _select_lowest(curves: Sequence[Curve]) -> list[Curve]:
    seeds, x = find_common(curves, "seeds"), find_common(curves, "x")
    if not (len(seeds) and len(x)):
        return []
    values = np.stack([curve.select_values(seeds, x) for curve in curves])
    best = np.nan_to_num(values.mean(1), nan=np.inf).argmin(0)
    lowest = values[best, :, np.arange(len(x))].T
    return [Curve(curves[0].method, seeds, x, lowest, {"best_of": len(curves)})]


def build_sweep_panels(
    panels: Sequence[Panel], scores: Sequence[Panel], experiment: Experiment
) -> list[Panel]:
    """Return the final values of `panels` against each swept setting.

    Where several are swept, the others take the values with each method's best final `scores`.
    """
    sign = -1 if experiment.metric in RETURN_METRICS else 1
    losses = {
        (panel.task, curve.method, *panel.variant.values()): sign * curve.mean[-1]
        for panel in scores
        for curve in panel.curves
    }
    sweep_panels = []
    for name, values in experiment.sweep.items():
        is_numeric = all(type(value) in (int, float) for value in values)
        positions = {value: value if is_numeric else index for index, value in enumerate(values)}
        for task in dict.fromkeys(panel.task for panel in panels):
            records = [
                (curve.method, positions[panel.variant[name]], curve, losses.get(key, np.nan))
                for panel in panels
                if panel.task == task
                for curve in panel.curves + panel.references
                for key in [(task, curve.method, *panel.variant.values())]
            ]
            table = pd.DataFrame(records, columns=["method", "x", "curve", "loss"])
            best = table.sort_values("loss", kind="stable").drop_duplicates(["method", "x"])
            curves = [
                _join_finals(method, rows.sort_values("x"))
                for method, rows in best.sort_index().groupby("method", sort=False)
            ]
            ticks = None if is_numeric else [format_label(value) for value in values]
            curves = [curve for curve in curves if len(curve.seeds)]
            sweep_panels.append(Panel(task, {}, curves, x_name=name, ticks=ticks))
    return sweep_panels


def _join_finals(method: str, rows: pd.DataFrame) -> Curve:
    seeds = find_common(rows["curve"], "seeds")
    finals = np.stack([curve.select_final(seeds) for curve in rows["curve"]], axis=1)
    return Curve(method, seeds, rows["x"].to_numpy(float), finals)
