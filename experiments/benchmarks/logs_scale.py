"""The time and memory of `tdtorch evaluate`, as a whole command. `--all` adds sizes and formats.

The logs are of a linear system with HalfCheetah's sizes, or Pendulum's, in float32 (CSV reads as
float64). Memory is the process's peak, libraries included. `read_seconds` times `read_logs` alone,
beside the format's own library reading the same file with no checks.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

EPISODE = 1_000
CASES = [(10_000_000, 17, 6, "npz")]
if "--all" in sys.argv:
    CASES += [(20_000, 17, 6, "npz"), (1_000_000, 17, 6, "csv"), (10_000_000, 3, 1, "npz")]
    CASES += [(10_000_000, 17, 6, kind) for kind in ("h5", "parquet")]


def write_and_read(path, rows, width, actions):
    """Write the logs. Return their megabytes, and the seconds that we and the library take."""
    import h5py
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv, parquet

    from tdtorch.data import read_logs

    rng = np.random.default_rng(0)
    action = rng.standard_normal((rows // EPISODE, EPISODE, actions), np.float32)
    obs = rng.standard_normal((len(action), EPISODE + 1, width), np.float32)
    for t in range(EPISODE):
        obs[:, t + 1] = 0.9 * obs[:, t] + 0.1 * obs[:, t + 1] + 0.1 * action[:, t, :1]
    arrays = {
        "obs": obs[:, :-1].reshape(rows, -1),
        "action": action.reshape(rows, -1),
        "reward": 1 + obs[:, 1:, 0].flatten(),
        "next_obs": obs[:, 1:].reshape(rows, -1),
        "terminated": np.zeros(rows, bool),
        "truncated": np.arange(rows) % EPISODE == EPISODE - 1,
    }
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        columns = {name: x for name, x in arrays.items() if x.ndim == 1}
        for name in ("obs", "action", "next_obs"):
            columns |= {f"{name}_{i}": x for i, x in enumerate(arrays[name].T)}
        (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(pa.table(columns), path)
    del arrays, obs, action
    peer = {
        ".npz": lambda: dict(np.load(path)),
        ".h5": lambda: [x[()] for x in h5py.File(path).values()],
        ".csv": lambda: pd.read_csv(path),
        ".parquet": lambda: pd.read_parquet(path),
    }[path.suffix]
    began = time.perf_counter()
    size = sum(x.nbytes for x in vars(read_logs(path)).values()) / 1e6
    middle = time.perf_counter()
    peer()
    return size, middle - began, time.perf_counter() - middle


def main():
    print("format,rows,obs,data_mb,peak_mb,seconds,read_seconds,library_read_seconds")
    for rows, width, actions, kind in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"logs.{kind}")
            # Apart, since a child's peak memory counts from its parent's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                size, *reads = pool.submit(write_and_read, path, rows, width, actions).result()
            Path(scratch, "own.py").write_text(f"policy = lambda obs: -0.2 * obs[:, :{actions}]")
            command = [sys.executable, "-m", "tdtorch", "evaluate", path, "--policy", "own:policy"]
            began = time.perf_counter()
            process = subprocess.Popen(command, cwd=scratch, stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("tdtorch evaluate failed")
            peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
            figures = f"{size:.0f},{peak:.0f},{time.perf_counter() - began:.1f}"
            print(f"{kind},{rows},{width},{figures},{reads[0]:.2f},{reads[1]:.2f}", flush=True)


if __name__ == "__main__":
    main()
