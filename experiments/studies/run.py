"""Run the studies named, or all, and store their settings, tables and figures in experiments/.

Each runs from scratch as a user's command, with nothing compiled beforehand. timing.csv records its
time and the peak memory of its largest process. `baird-emphasis` is repeated at a tenth of its
shorter length, to show that memory does not depend on the length.

With --figures, a study whose results.csv is committed is only redrawn, and no time is recorded.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STUDIES = Path(__file__).parent
TDTORCH = [sys.executable, "-m", "tdtorch"]
# These take at most minutes, so their results are not committed.
SHORT = ["quickstart", "walks", "collision", "kolter", "schedules"]
SHORT += ["baird-evaluation", "baird-emphasis", "baird-divergence", "aliased-states"]


def list_directories():
    """Return the committed run directory of each study, by name."""
    paths = [*STUDIES.parent.glob("*/config.yaml"), *STUDIES.glob("*/config.yaml")]
    return {path.parent.name: path.parent for path in sorted(paths)}


def run_study(arguments, scratch, record_time):
    """Run `tdtorch run` into `scratch`/out, and optionally replace its row of timing.csv."""
    environment = os.environ | ({"NUMBA_CACHE_DIR": str(scratch)} if record_time else {})
    start = time.perf_counter()
    command = [*TDTORCH, "run", *arguments, "--out", scratch / "out"]
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed")
    if record_time:
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        path = STUDIES / "timing.csv"
        rows = {name: cells for name, *cells in csv.reader(path.read_text().splitlines())}
        rows[" ".join(arguments)] = [f"{time.perf_counter() - start:.0f}", f"{megabytes:.0f}"]
        path.write_text("".join(",".join([name, *cells]) + "\n" for name, cells in rows.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(list_directories()))
    parser.add_argument("--figures", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.names:
        directory = list_directories().get(name, STUDIES / name)
        if arguments.figures and (directory / "results.csv").exists():
            subprocess.run([*TDTORCH, "plot", directory], check=True)
            continue
        uncommitted = ["results.csv", "timing.csv"] if name in SHORT else []
        ignore = shutil.ignore_patterns("checkpoints", "shards.json", ".*", *uncommitted)
        with tempfile.TemporaryDirectory() as scratch:
            run_study([name], Path(scratch), not arguments.figures)
            shutil.rmtree(directory, ignore_errors=True)
            shutil.copytree(Path(scratch, "out"), directory, ignore=ignore)
        if name == "baird-emphasis" and not arguments.figures:
            with tempfile.TemporaryDirectory() as scratch:
                run_study([name, "--steps", "1e5"], Path(scratch), True)


if __name__ == "__main__":
    main()
