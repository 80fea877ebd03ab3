"""The wall time of complete `tdtorch run` commands on one core and on two, on Linux."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STUDIES = [
    "mujoco-control --tasks Reacher HalfCheetah Hopper Swimmer --seeds 3 --steps 2e4",
    "mujoco-online --tasks Hopper --seeds 2 --steps 2e4 --set architecture=mlp",  # cut by seeds
    "baird-evaluation",
]


def time_study(study, core_count):
    """Return the seconds and the results of a command that may use only `core_count` cores."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "tdtorch", "run", *study.split(), "--device", "cpu"]
        start = time.perf_counter()
        subprocess.run(
            [*command, "--out", directory],
            check=True,
            capture_output=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        return time.perf_counter() - start, Path(directory, "results.csv").read_bytes()


if __name__ == "__main__":
    time_study("baird-evaluation --seeds 2 --steps 1e3", 2)  # so that neither side compiles
    print("study,one_core_seconds,two_core_seconds,speedup,identical_results")
    for study in sys.argv[1:] or STUDIES:
        (one, expected), (two, actual) = time_study(study, 1), time_study(study, 2)
        print(f"{study},{one:.1f},{two:.1f},{one / two:.2f},{actual == expected}", flush=True)
