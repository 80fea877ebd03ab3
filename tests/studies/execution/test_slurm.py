"""The options sent to sbatch. tests/slurm runs studies on a real Slurm."""

import re
from pathlib import Path

import fake_slurm
import pytest
from study_commands import run_study


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("partition=a", {"mem": "1G", "gres": "gpu:1"}),
        ("mem=3G gres=gpu:h100:1", {"mem": "3G", "gres": "gpu:h100:1"}),
        ("mem-per-cpu=2G", {"mem-per-cpu": "2G", "gres": "gpu:1"}),
        ("mem_per_gpu=2G gpus-per-node=1", {"mem-per-gpu": "2G", "gpus-per-node": "1"}),
    ],
)
def test_defaults_yield_to_conflicting_options(options, expected, monkeypatch, capsys):
    fake_slurm.install_commands("bin", monkeypatch)
    Path("bin/refuse").touch()
    flags = ["--device", "cuda", "--launcher", "slurm", "--slurm", *options.split()]
    assert run_study("values: {tasks: boyan}", "out", *flags) == 1
    assert "Slurm refused the jobs" in capsys.readouterr().err
    script = Path("bin/script.sh").read_text()
    assert dict(re.findall(r"#SBATCH --((?:mem|gres|gpus)[\w-]*)=(.*)", script)) == expected
