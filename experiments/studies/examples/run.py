"""Train each example on five seeds, under TDRC and under the usual TD update.

Each run appends one row to the CSV file, and a rerun skips the rows that are there. A row has the
mean return of the training episodes that end in each tenth of the run.
Usage: run.py results.csv [--processes N] [--match TEXT]
"""

import argparse
import multiprocessing
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import torch

EXAMPLES = Path(__file__).parents[3] / "examples"
COMMANDS = [  # the longest come first
    "streaming_actor_critic --steps 250000",
    *(f"ppo --steps 100000 --critic {critic}" for critic in ("tdrc", "td")),
    *(
        f"dqn --env {env} --critic {critic}"
        for env in ("Acrobot-v1", "CartPole-v1")
        for critic in ("tdrc", "td")
    ),
    *(f"ddpg --critic {critic}" for critic in ("tdrc", "td")),
    *(f"ddpg --critic tdrc --reward-scale {scale}" for scale in (0.01, 100)),
]
SEEDS = range(21, 26)  # hyperparameters were chosen on other seeds


def run_example(job):
    command, seed = job
    name, *options = command.split()
    torch.set_num_threads(1)
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    args = example["parser"].parse_args([*options, "--seed", str(seed)])
    steps, returns = np.array(list(example["train_agent"](args))).T
    tenths = np.ceil(10 * steps / args.steps).clip(max=10)
    means = pd.Series(returns).groupby(tenths).mean().reindex(range(1, 11)).round(1)
    row = {"command": command, "seed": seed, "steps": args.steps}
    return row | {f"return_{tenth}": mean for tenth, mean in means.items()}


def run_jobs(jobs, path, process_count):
    if path.exists():
        finished = set(pd.read_csv(path)[["command", "seed"]].itertuples(index=False, name=None))
        jobs = [job for job in jobs if job not in finished]
    with multiprocessing.get_context("spawn").Pool(process_count) as pool:
        for row in pool.imap_unordered(run_example, jobs):
            pd.DataFrame([row]).to_csv(path, mode="a", header=not path.exists(), index=False)


def print_summary(path):
    """Print the mean and its standard error over seeds, for the last fifth and the whole run."""
    table = pd.read_csv(path)
    returns = table.filter(like="return_")
    table = table.assign(final=returns.iloc[:, -2:].mean(axis=1), overall=returns.mean(axis=1))
    summary = table.groupby("command")[["final", "overall"]].agg(["mean", "sem", "min", "count"])
    print(summary.round().astype("Int64").to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--match", default="", help="run only the commands that contain this")
    args = parser.parse_args()
    jobs = [(command, seed) for command in COMMANDS if args.match in command for seed in SEEDS]
    run_jobs(jobs, args.path, args.processes)
    print_summary(args.path)
