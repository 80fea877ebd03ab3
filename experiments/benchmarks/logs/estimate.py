"""Run `evaluate`, or `rank_policies` for the split "ranking": estimate.py DIRECTORY SPLIT."""

import itertools
import json
import sys
from pathlib import Path

import cases

import tdtorch


def write_report(directory, case, report):
    low, high = report.interval
    row = {"value": report.value, "low": low, "high": high, "trusted": report.trusted}
    row["method"] = report.method
    row["first_failed_check"] = next((x.code for x in report.diagnostics if not x.passed), "")
    row |= {name: estimate.value for name, estimate in report.estimates.items()}
    Path(directory, f"{case.name}.estimate.json").write_text(json.dumps(row))


def main(directory, split):
    for logs_name, items in itertools.groupby(cases.list_cases(split), lambda x: x.logs_name):
        group, logs = list(items), Path(directory, f"{logs_name}.npz")
        if not Path(directory, f"{group[-1].name}.estimate.json").exists():
            # The ranking of one policy holds the same report as `evaluate` returns.
            policies = {case.name: cases.create_policy(case) for case in group}
            ranking = tdtorch.rank_policies(logs, policies, cases.GAMMA, progress=False)
            for case in group:
                write_report(directory, case, ranking.reports[case.name])


if __name__ == "__main__":
    main(*sys.argv[1:])
