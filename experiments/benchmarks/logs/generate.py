"""Write each case's logs and its Monte Carlo reference value: generate.py DIRECTORY SPLIT."""

import json
import sys
from pathlib import Path

import cases
import numpy as np
import torch

from tdtorch import Transitions
from tdtorch._utils import seeding
from tdtorch.envs import Collector, Simulators, returns

ENV_COUNT, SIMULATOR_COUNT = 10, 100
MIN_ROLLOUTS = {"development": 60, "reported": 200, "ranking": 100}


def compute_reference(case, seed, reset_seeds):
    """Return the mean return from `reset_seeds`, used equally often, and its standard error."""
    policy = cases.create_policy(case)
    if case.split == "development" and case.task.startswith(("Hopper-v5+", "Swimmer")):
        reset_seeds = reset_seeds[:40]  # their start states barely differ
    if case.split == "ranking":
        reset_seeds = reset_seeds[:100]  # the same for all policies
    simulators = Simulators(cases.create_task(case, seed + 1), SIMULATOR_COUNT)

    def select_action(obs):
        output = policy(torch.from_numpy(obs))
        return (output if isinstance(output, torch.Tensor) else output.sample()).numpy()

    is_random = case.policy != "deterministic" or case.task.endswith("noisy")
    repeats = max(2, -(-MIN_ROLLOUTS[case.split] // len(reset_seeds))) if is_random else 1
    starts = reset_seeds * repeats
    batches = [starts[i : i + SIMULATOR_COUNT] for i in range(0, len(starts), SIMULATOR_COUNT)]
    values = np.concatenate([returns(simulators, select_action, x, cases.GAMMA) for x in batches])
    values = values.reshape(repeats, -1)
    variance = values.var(0, ddof=1).mean() if repeats > 1 else 0.0
    return {"reference": values.mean(), "reference_error": np.sqrt(variance / values.size)}


def write_logs(case, path):
    """Write the logs, and beside them the reset seed of each episode."""
    seed = seeding.derive_seed(0, case.name)
    task, behaviour = cases.create_task(case, seed), cases.create_behaviour(case)
    with Collector(task, [seed], ENV_COUNT, behaviour, reset_seed_bits=63) as collector:
        fields = collector.rollout(cases.ROW_COUNT // ENV_COUNT)._asdict()
    del fields["elapsed"]
    streams = [Transitions(**{k: x[:, 0, i] for k, x in fields.items()}) for i in range(ENV_COUNT)]
    logs = Transitions.join(streams)
    episodes = enumerate(logs.done.view(ENV_COUNT, -1).sum(1).tolist())
    seeds = [seeding.derive_seed(seed, "episode", i, n) for i, k in episodes for n in range(k)]
    path.with_suffix(".starts").write_text(json.dumps(seeds))
    logs.save(path)


def main(directory, split):
    for case in cases.list_cases(split):
        if not (logs_path := Path(directory, f"{case.logs_name}.npz")).exists():
            assert split != "ranking", "generate the reported split first"
            write_logs(case, logs_path)
        if not (path := Path(directory, f"{case.name}.reference.json")).exists():
            seed = seeding.derive_seed(0, case.name)
            torch.manual_seed(seed)
            reset_seeds = json.loads(logs_path.with_suffix(".starts").read_text())
            path.write_text(json.dumps(compute_reference(case, seed, reset_seeds)))
            print(case.name, len(reset_seeds), path.read_text(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
