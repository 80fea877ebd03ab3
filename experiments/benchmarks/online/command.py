"""The CPU time of the whole command for 40,000 steps of the "mlp" agent, as CSV."""

import os
import resource
import subprocess
import sys
import tempfile


def get_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    print("task,cpu_seconds")
    for task in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"):
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (
                f"-m tdtorch run mujoco-online --tasks {task} --seeds 1 --steps 4e4 --device cpu"
            )
            before, variables = (
                get_cpu_seconds(),
                {"OMP_NUM_THREADS": "1", "NUMBA_CACHE_DIR": scratch},
            )
            command = [
                sys.executable,
                *arguments.split(),
                "--set",
                "architecture=mlp",
                "--out",
                f"{scratch}/out",
            ]
            subprocess.run(command, check=True, env=os.environ | variables, stdout=sys.stderr)
            print(f"{task},{get_cpu_seconds() - before:.0f}", flush=True)
