"""Run d3rlpy's FQE at its defaults: fqe.py DIRECTORY SPLIT [SHARD_INDEX SHARD_COUNT].

FQE has no default number of steps. Its median error on the stock tasks is lowest at 20,000, among
10,000 to 50,000. It would evaluate a policy greedily; here it is given samples, so that it
estimates the same value as `evaluate`.
"""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import cases
import d3rlpy
import numpy as np
import torch

STEPS, SAMPLES_PER_START = 20_000, 16


def vectorize_sampling(dataset):
    """Draw the same uniform batches from arrays, which halves the time of a run."""
    indices = map(dataset.buffer.__getitem__, range(dataset.transition_count))
    table = d3rlpy.dataset.TransitionMiniBatch.from_transitions(
        [dataset.transition_picker(*index) for index in indices]
    )
    fields = {name: x for name, x in vars(table).items() if name != "transitions"}
    generator = np.random.default_rng(0)

    def sample_batch(batch_size):
        rows = generator.integers(len(table), size=batch_size)
        return type(table)(**{name: x[rows] for name, x in fields.items()}, transitions=[])

    dataset.sample_transition_batch = sample_batch


def estimate_value(case, logs, is_timed=False):
    policy, is_discrete = cases.create_policy(case), logs["action"].ndim == 1

    def select_action(obs):
        output = policy(obs)
        return output if isinstance(output, torch.Tensor) else output.sample()

    obs, terminated = logs["obs"].astype(np.float32), logs["terminated"]
    dataset = d3rlpy.dataset.MDPDataset(
        obs,
        logs["action"] if is_discrete else logs["action"].astype(np.float32),
        logs["reward"].astype(np.float32),
        terminated,
        logs["truncated"] & ~terminated,
        action_space=d3rlpy.ActionSpace.DISCRETE if is_discrete else d3rlpy.ActionSpace.CONTINUOUS,
    )
    if not is_timed:
        vectorize_sampling(dataset)
    starts = np.tile(obs[np.roll(terminated | logs["truncated"], 1)], (SAMPLES_PER_START, 1))
    algorithm = SimpleNamespace(impl=SimpleNamespace(predict_best_action=select_action))
    fqe_class = d3rlpy.ope.DiscreteFQE if is_discrete else d3rlpy.ope.FQE
    fqe = fqe_class(algorithm, d3rlpy.ope.FQEConfig(gamma=cases.GAMMA))
    logger = d3rlpy.logging.NoopAdapterFactory()
    with contextlib.redirect_stdout(sys.stderr):
        fqe.fit(dataset, STEPS, STEPS, logger_adapter=logger, show_progress=False)
    value = fqe.predict_value(starts, select_action(torch.from_numpy(starts)).numpy()).mean()
    return {"fqe": float(value)}


def main(directory, split, shard_index=0, shard_count=1):
    torch.set_num_threads(1)
    for case in cases.list_cases(split)[int(shard_index) :: int(shard_count)]:
        path = Path(directory, f"{case.name}.fqe.json")
        if case.behaviour != "opposite" and not path.exists():
            d3rlpy.seed(0)
            logs = dict(np.load(Path(directory, f"{case.logs_name}.npz")))
            path.write_text(json.dumps(estimate_value(case, logs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
