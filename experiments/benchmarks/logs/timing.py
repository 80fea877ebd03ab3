"""CPU time on 20,000 rows of Hopper: timing.py > timing.csv. FQE needs d3rlpy."""

import contextlib
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import cases
import generate
import numpy as np
import torch

import tdtorch


def print_cpu_seconds(name, function):
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):  # d3rlpy logs to stdout
        function()
    print(f"{name},{time.process_time() - start:.1f}", flush=True)


def main():
    torch.set_num_threads(1)
    case = cases.Case("reported", "Hopper-v5", "stochastic", "moderate")
    with tempfile.TemporaryDirectory() as directory:
        generate.write_logs(case, path := Path(directory, "logs.npz"))
        logs = dict(np.load(path))
    policy = cases.create_policy(case)
    ranked = [x for x in cases.list_cases("ranking") if x.task == case.task]
    policies = {x.policy: cases.create_policy(x) for x in ranked}
    tdtorch.evaluate(logs, policy, gamma=0.5, steps=1)  # loads the libraries
    print("run,cpu_seconds")
    print_cpu_seconds("evaluate", lambda: tdtorch.evaluate(logs, policy))
    print_cpu_seconds("rank ten policies", lambda: tdtorch.rank_policies(logs, policies))
    if importlib.util.find_spec("d3rlpy"):
        import fqe

        print_cpu_seconds("FQE", lambda: fqe.estimate_value(case, logs, is_timed=True))


if __name__ == "__main__":
    main()
