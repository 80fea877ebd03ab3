"""One run of the "mlp" online agent, on one thread: mlp_agent.py TASK SEED STEPS FILE.

The columns, and what CPU time includes, are those of sac.py.
"""

import csv
import os
import sys
import tempfile
import time

PERIOD = 10_000


def main(task, seed, steps, file):
    from tdtorch.studies import process

    process.configure()
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    from tdtorch.lightning import ActorCritic

    class TimedActorCritic(ActorCritic):
        measuring_cpu_seconds = 0.0

        def _record_measurement(self):
            start = time.process_time()
            super()._record_measurement()
            self.measuring_cpu_seconds += time.process_time() - start

    def write_row(*_):
        if agent.transitions % PERIOD == 0:
            latest = agent.results.query("metric == 'return'")["value"].iloc[-1]
            seconds = round(time.process_time() - agent.measuring_cpu_seconds, 1)
            table.writerow(["tdtorch", task, seed, agent.transitions, seconds, round(latest, 1)])

    steps = int(steps)
    agent = TimedActorCritic(
        task,
        "policy",
        architecture="mlp",
        seeds=[int(seed)],
        steps=steps,
        evaluations=steps // PERIOD,
    )
    with open(file, "w", buffering=1) as out:
        table = csv.writer(out, lineterminator="\n")
        table.writerow(["method", "task", "seed", "step", "cpu_seconds", "return"])
        callback = LambdaCallback(on_train_batch_end=write_row)
        Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=[callback]).fit(agent)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # empty, so that compilation is counted
        os.environ |= {
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "NUMBA_CACHE_DIR": cache,
        }
        main(*sys.argv[1:])
