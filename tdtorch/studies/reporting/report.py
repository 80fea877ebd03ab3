"""The summary, findings and figures of a run directory, from its config.yaml and results.csv."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tdtorch.studies import process
from tdtorch.studies.reporting import figures, findings, styles, summary
from tdtorch.studies.reporting.panels import (
    Group,
    Panel,
    build_panels,
    build_sensitivity_panels,
    build_sweep_panels,
    group_rows,
)
from tdtorch.studies.storage.run_directory import RunDirectory, write_file
from tdtorch.studies.study import GYM_KINDS, Experiment, has_shared_task

_DIAGNOSTIC_METRICS = ["emphasis", "effective_sample_share"]
_MAX_CURVE_VARIANTS = 4  # a larger sweep is drawn as final values against each swept setting
_MAX_PRINTED_FINDINGS = 30


def write_report(directory: RunDirectory, figure_format: str = "png") -> str:
    """Write the figures, summary.csv and findings.txt, and return the text to print.

    Raises:
        ValueError: if the directory is not a run directory, or has no results.
    """
    directory.read_study()  # a refusal here leaves no lock file behind
    with directory.acquire_report_lock():
        results = directory.read_results(study := directory.read_study())
        groups, is_labelled = group_rows(results), has_shared_task(study)
        rows, lines = [], []
        drawings: dict[str, Callable[[Path], None]] = {}
        for experiment in study:
            scores = [experiment.metric, *["excursion"] * (experiment.kind == "control")]
            aggregate, own_groups = experiment.kind != "schedules", groups[experiment.name]
            panels = {metric: build_panels(own_groups, metric, aggregate) for metric in scores}
            label = {"experiment": experiment.name} if is_labelled else {}
            for metric in scores:
                for panel in panels[metric]:
                    rows += [label | row for row in summary.build_rows(panel, experiment, metric)]
            lines += _list_findings(experiment, panels[experiment.metric], is_labelled)
            for name, draw in _list_figures(experiment, own_groups, panels):
                while name.lower() in map(str.lower, drawings) or _is_taken(
                    name, experiment, study
                ):
                    name += "_"
                drawings[name] = draw
        if not rows:
            raise ValueError(f"{directory.path} has no results yet; repeat its run command")
        table = summary.build_table(rows)
        write_file(directory.summary_path, summary.format_csv(table))
        if lines:
            write_file(directory.findings_path, "".join(f"{line}\n" for line in lines).encode())
        else:
            directory.findings_path.unlink(missing_ok=True)
        paths = [directory.figures_path / f"{name}.{figure_format}" for name in drawings]
        process.call_in_parallel(list(map(partial, drawings.values(), paths)))
    if len(lines) > _MAX_PRINTED_FINDINGS:
        lines = [*lines[:_MAX_PRINTED_FINDINGS], f"{directory.findings_path} has the rest."]
    written = [f"wrote {path}" for path in (directory.summary_path, *paths)]
    return "\n\n".join(map("\n".join, filter(None, [[summary.format_text(table)], lines, written])))


def _is_taken(name: str, experiment: Experiment, study: Sequence[Experiment]) -> bool:
    return any(name.lower() == other.name.lower() for other in study if other is not experiment)


def _list_findings(experiment: Experiment, panels: Sequence[Panel], is_labelled: bool) -> list[str]:
    lines = []
    if count := _count_incomplete_runs(experiment, panels):
        lines.append(
            f"{experiment.name}: {count} of its runs (a task, method and seed) lack rows, and only "
            "the rows present are shown; repeat the run command to compute the rest."
        )
    for panel in panels if experiment.kind in GYM_KINDS else ():
        if sentences := findings.format_findings(panel, experiment.metric):
            location = [experiment.name * is_labelled, panel.task, panel.format_variant()]
            lines.append(f"{', '.join(filter(None, location))}: {' '.join(sentences)}")
    return lines


def _count_incomplete_runs(experiment: Experiment, panels: Sequence[Panel]) -> int:
    methods, seeds = experiment.methods, set(map(float, experiment.settings["seeds"]))
    curves = [
        ((panel.task, *(panel.variant[key] for key in experiment.sweep), curve.method), curve)
        for panel in panels
        for curve in panel.curves
        if panel.task in experiment.tasks and curve.method in methods
    ]
    point_count = max((curve.row_counts.max() for _, curve in curves), default=0)
    complete: dict[tuple[object, ...], set[float]] = {}
    for key, curve in curves:  # a job of a schedules experiment has several panels
        complete[key] = complete.get(key, seeds) & set(curve.seeds[curve.row_counts == point_count])
    run_count = len(experiment.tasks) * len(experiment.variants) * len(methods) * len(seeds)
    return run_count - sum(map(len, complete.values()))


def _list_figures(
    experiment: Experiment, groups: Sequence[Group], score_panels: dict[str, list[Panel]]
) -> Iterator[tuple[str, Callable[[Path], None]]]:
    """Yield each figure's name, and a function that writes it to a path."""
    name, main_metric = experiment.name, experiment.metric
    methods = [x.method for group in groups for curves in group.curves.values() for x in curves]
    method_styles = styles.assign_styles([*methods, *styles.REFERENCES], experiment)
    is_large_sweep = len(experiment.variants) > _MAX_CURVE_VARIANTS
    diagnostics = _DIAGNOSTIC_METRICS if experiment.kind in GYM_KINDS else []
    all_panels = score_panels | {
        metric: build_panels(groups, metric, False) for metric in diagnostics
    }
    for metric, panels in all_panels.items():
        note = ""
        if is_large_sweep:
            panels = build_sweep_panels(panels, score_panels[main_metric], experiment)
            note = "final values" + ", at the best of the other swept settings" * (
                len(experiment.sweep) > 1
            )
        elif experiment.kind == "schedules":
            panels = [replace(panel, x_name="horizon") for panel in panels]
        if panels:
            suffix = "" if metric == main_metric else f"-{metric.replace('_', '-')}"
            yield (
                name + suffix,
                partial(figures.draw_curves, panels, metric, method_styles, note=note),
            )
    panels = [
        panel for panel in score_panels[main_metric] if panel.compute_differences(main_metric)
    ]
    if panels and not is_large_sweep:
        yield (
            f"{name}-differences",
            partial(figures.draw_differences, panels, main_metric, method_styles),
        )
    if panels := build_sensitivity_panels(groups, experiment):
        note = "mean over the run; × is the last step size before divergence"
        yield (
            f"{name}-sensitivity",
            partial(figures.draw_curves, panels, main_metric, method_styles, note=note),
        )
