"""Coverage on 200 random problems with exact values: exact.py DIRECTORY. It resumes from there.

Half are finite and half linear-Gaussian, and a half of each has a horizon and gamma = 1. The exact
value is over the start distribution, and not over the logged start states.
"""

import json
import sys
from pathlib import Path

import tdtorch

sys.path.insert(0, str(Path(__file__).parents[3] / "tests/helpers"))
from logged_problems import FiniteProblem, LinearGaussianProblem

# The tests, and the development, used lower seeds.
SEEDS = {"finite": range(1_000, 1_100), "linear-Gaussian": range(1_100, 1_200)}


def evaluate_problem(kind, seed):
    if kind == "finite":
        problem = FiniteProblem(seed, state_count=3 + seed % 13, action_count=2 + seed % 3)
    else:
        problem = LinearGaussianProblem(seed, size=1 + seed % 3)
    gamma, horizon = (1.0, 15) if seed % 2 else (0.9, None)
    logs = problem.collect(episode_count=200, time_limit=15, seed=seed + 1_000)
    report = tdtorch.evaluate(logs, problem.policy, gamma, horizon=horizon, progress=False)
    reference = float(problem.compute_value(gamma, horizon))
    low, high = report.interval
    result = {"value": report.value, "low": low, "high": high, "trusted": report.trusted}
    return {"kind": kind, "seed": seed, "reference": reference, **result}


def main(directory):
    for kind, seeds in SEEDS.items():
        for seed in seeds:
            if not (path := Path(directory, f"exact_{kind}_{seed}.json")).exists():
                path.write_text(json.dumps(evaluate_problem(kind, seed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
