"""The benchmark of evaluation from logs: run.py DIRECTORY [FQE_PYTHON]. It resumes from DIRECTORY.

FQE_PYTHON is the interpreter of an environment with d3rlpy and tdtorch. The tables and the figure
are written beside this file.
"""

import json
import subprocess
import sys
from pathlib import Path

import cases
import estimate
import exact
import generate
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

OUTPUT_DIRECTORY = Path(__file__).parent
METHODS = ["value", "corrected", "lstd"]


def read_results(directory, split):
    rows = []
    for case in cases.list_cases(split):
        rows.append(case._asdict())
        for kind in ("reference", "estimate", "fqe"):
            if (path := directory / f"{case.name}.{kind}.json").exists():
                rows[-1] |= json.loads(path.read_text())
    return pd.DataFrame(rows).drop(columns="split")


def compute_errors(results, column="value"):
    return (results[column] / results["reference"] - 1).abs().fillna(np.inf)


def summarize_intervals(results):
    trusted = results[results["trusted"]]
    widths = (trusted["high"] - trusted["low"]) / trusted["reference"].abs()
    return {
        "cases": len(results),
        "trusted": len(trusted),
        "trusted and holding the reference": sum(
            trusted["reference"].between(trusted["low"], trusted["high"])
        ),
        "median width when trusted": widths.median(),
        "largest error when trusted": compute_errors(trusted).max(),
    }


def summarize_estimates(results):
    is_compared = results["behaviour"] != "opposite"
    compared, covered = results[is_compared], results[results["behaviour"].isin(cases.WELL_COVERED)]
    figures = summarize_intervals(results) | {
        "well covered": len(covered),
        "well covered and trusted": covered["trusted"].sum(),
        "opposite and trusted": results["trusted"][~is_compared].sum(),
    }
    for method in METHODS:
        figures[f"median error: {method}"] = compute_errors(compared, method).median()
    figures["median error when well covered: value"] = compute_errors(covered).median()
    with_fqe = compared[compared["fqe"].notna()]
    figures["cases with FQE"] = len(with_fqe)
    for method in ("value", "fqe"):
        figures[f"median error on those: {method}"] = compute_errors(with_fqe, method).median()
    return figures


def summarize_ranking(results):
    """Regret is the top choice's shortfall from the best, as a fraction of the values' range."""
    figures = {}
    for method in ("value", "fqe"):
        for task, rows in results.groupby("task", sort=False):
            if method in rows and rows[method].notna().all():
                values = rows["reference"]
                shortfall = values.max() - values[rows[method].idxmax()]
                figures[f"Spearman on {task}: {method}"] = values.corr(rows[method], "spearman")
                figures[f"regret on {task}: {method}"] = shortfall / np.ptp(values)
    return figures


def draw_errors(results):
    results = results[results["behaviour"] != "opposite"].reset_index()
    errors = results[["value", "low", "high", "fqe"]].sub(results["reference"], axis=0)
    errors = 100 * errors.div(results["reference"].abs(), axis=0)
    figure = Figure(figsize=(9, 10), layout="constrained")
    axes = figure.subplots()
    for trusted, colour, label in ((True, "#0072B2", "trusted"), (False, "#D55E00", "not trusted")):
        rows = errors[results["trusted"] == trusted]
        axes.hlines(rows.index, rows["low"], rows["high"], colour)
        axes.plot(rows["value"], rows.index, "o", color=colour, label=f"tdtorch, {label}")
    axes.plot(errors["fqe"], errors.index, "kx", label="FQE")
    axes.axvline(0, color="#888888", linewidth=1)
    axes.set_xscale("symlog", linthresh=10)
    axes.xaxis.set_major_formatter("{x:g}%")
    axes.set_yticks(results.index, results[["task", "policy", "behaviour"]].agg(", ".join, axis=1))
    axes.set(xlabel="error and 95% interval", xlim=(-1_000, 1_000), ylim=(len(results), -1))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(OUTPUT_DIRECTORY / "errors.png", dpi=100)


def main(directory, fqe_python=None):
    (directory := Path(directory)).mkdir(parents=True, exist_ok=True)
    for split in ("reported", "ranking"):
        generate.main(directory, split)
        estimate.main(directory, split)
        if fqe_python:
            subprocess.run([fqe_python, OUTPUT_DIRECTORY / "fqe.py", directory, split], check=True)
    exact.main(directory)
    write_tables(directory)


def write_tables(directory):
    problems = pd.DataFrame(json.loads(x.read_text()) for x in sorted(directory.glob("exact_*")))
    reported, ranking = read_results(directory, "reported"), read_results(directory, "ranking")
    for name, table in (("results", reported), ("ranking", ranking), ("exact", problems)):
        table.to_csv(OUTPUT_DIRECTORY / f"{name}.csv", index=False, float_format="%.5g")
    summaries = {"reported": summarize_estimates(reported), "ranking": summarize_ranking(ranking)}
    summaries |= {kind: summarize_intervals(rows) for kind, rows in problems.groupby("kind")}
    summary = pd.concat({name: pd.Series(x, name="value") for name, x in summaries.items()})
    summary.rename_axis(["set", "figure"]).to_csv(
        OUTPUT_DIRECTORY / "summary.csv", float_format="%.3g"
    )
    draw_errors(reported)


if __name__ == "__main__":
    main(*sys.argv[1:])
