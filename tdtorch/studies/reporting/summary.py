"""The summary table: one row for each method in each panel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tdtorch.studies.reporting import comparison, findings
from tdtorch.studies.reporting.curves import Curve
from tdtorch.studies.reporting.panels import Panel
from tdtorch.studies.study import GYM_KINDS, Experiment, format_label

Row = dict[str, Any]

_MAX_PRINTED_ROWS = 60
_DIFFERENCE_COLUMNS = ["compared with", "paired difference", "paired ratio", "paired 95% interval"]
_RESULT_COLUMNS = [
    *("method", "metric", "seeds", "final", "95% interval", "mean of run", "lr", "lam", "standing"),
    *findings.DIAGNOSTICS,
    *_DIFFERENCE_COLUMNS,
]
_UNPRINTED_COLUMNS = ["ratio", "effective_sample_share", "exact_emphasis", *_DIFFERENCE_COLUMNS]


def build_rows(panel: Panel, experiment: Experiment, metric: str) -> list[Row]:
    """Return the rows of the panel's methods and references."""
    labels = {"task": panel.task} | {key: format_label(x) for key, x in panel.variant.items()}
    rows = {
        curve.method: labels | _summarize_curve(curve, metric, experiment.kind)
        for curve in panel.references + panel.curves
    }
    column = "paired difference" if metric in comparison.RETURN_METRICS else "paired ratio"
    for method, mean, low, high in panel.compute_differences(metric):
        rows[method] |= {"compared with": panel.curves[0].method, column: f"{mean:.3g}"}
        rows[method]["paired 95% interval"] = f"[{low:.3g}, {high:.3g}]"
    if experiment.kind in GYM_KINDS:
        for method, standing in comparison.compute_standings(panel.curves, metric).items():
            rows[method]["standing"] = standing
    if metric == experiment.metric:
        for method, diagnostics in findings.compute_diagnostics(panel).items():
            rows[method] |= {name: f"{value:.3g}" for name, value in diagnostics.items()}
    return [rows[name] for name in dict.fromkeys(x.method for x in panel.curves + panel.references)]


def _summarize_curve(curve: Curve, metric: str, kind: str) -> Row:
    row = {"method": curve.method, "metric": metric, "seeds": len(curve.seeds)}
    if diverged_count := int(np.isnan(curve.values[:, -1]).sum()):
        row["final"] = f"{diverged_count} diverged"
    else:
        row["final"] = f"{curve.mean[-1]:.3g}"
        if len(curve.seeds) > 1:
            row["95% interval"] = "[{:.3g}, {:.3g}]".format(*curve.interval[:, -1])
        if kind != "schedules" and curve.x[-1] > 0:  # there, each point is a run of its own
            row["mean of run"] = f"{curve.mean[curve.x > 0].mean():.3g}"
    return row | {
        key: f"{curve.settings[key]:.3g}" for key in ("lr", "lam") if key in curve.settings
    }


def build_table(rows: Sequence[Row]) -> pd.DataFrame:
    """Return the table, with the columns that label a panel first."""
    table = pd.DataFrame(rows, dtype=object).fillna("")
    table["95% interval"] = table.get("95% interval", "")
    labels = table.columns.difference(_RESULT_COLUMNS, sort=False)
    return table[[*labels, *(name for name in _RESULT_COLUMNS if name in table)]]


def format_csv(table: pd.DataFrame) -> bytes:
    """Return summary.csv. A name that a spreadsheet would evaluate gets a leading apostrophe."""
    names = table.columns.intersection(["experiment", "task", "method", "compared with"])
    escaped = {x: table[x].str.replace(r"^(?=[-=+@\t\r])", "'", regex=True) for x in names}
    return table.assign(**escaped).to_csv(index=False, lineterminator="\n").encode()


def format_text(table: pd.DataFrame) -> str:
    """Return the part of the table that the commands print."""
    table = table[table["metric"] != "excursion"].drop(columns=_UNPRINTED_COLUMNS, errors="ignore")
    return table.to_string(index=False, max_rows=_MAX_PRINTED_ROWS, min_rows=_MAX_PRINTED_ROWS)
