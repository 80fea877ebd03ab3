"""Stand-ins for sbatch, srun and squeue, which run a one-task script in another directory."""

import os
import sys
from pathlib import Path

SCRIPTS = {
    "sbatch": """
cp "$1" {directory}/script.sh
[ -e {directory}/refuse ] && echo "sbatch: error: invalid partition" >&2 && exit 1
echo 7 > {directory}/queue
export SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_PROCID=0
export SLURM_LOCALID=0 SLURM_JOB_NODELIST=node
(cd {directory}; sh script.sh; : > queue) > {directory}/log 2>&1 &
echo "Submitted batch job 7"
""",
    "srun": 'while [ "$1" != {python} ]; do shift; done\nexec "$@"\n',
    "squeue": "cat {directory}/queue\n",
}


def install_commands(directory, monkeypatch):
    directory = Path(directory).absolute()
    directory.mkdir()
    (directory / "queue").touch()
    for name, text in SCRIPTS.items():
        script = directory / name
        script.write_text("#!/bin/sh\n" + text.format(directory=directory, python=sys.executable))
        script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
