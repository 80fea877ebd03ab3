import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from study_commands import assert_same_results, run_study

from tdtorch import cli

STUDY = """
control: {tasks: CartPole-v1, steps: 4000, envs: 200, hidden: 4, episodes: 1, evaluations: 1,
          excursions: 0, sweep: {critic: [action, STATE], gamma: [0.8, 0.9]}}
"""


@pytest.mark.usefixtures("no_figures")
def test_workers_exclude_a_second_command_and_resume_after_sigterm(capsys):
    assert run_study(STUDY, "expected", "--workers", "1") == 0
    command = [sys.executable, "-m", "tdtorch", "run", "study.yaml", "--out", "out", "--workers"]
    with subprocess.Popen([*command, "2"], stderr=subprocess.PIPE, text=True) as process:
        while not Path("out/results.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)  # so that it still holds the lock below
        try:
            assert run_study(STUDY, "out", "--seeds", "2") == 1
            assert "another tdtorch command is running" in capsys.readouterr().err
            assert cli.main(["plot", "out"]) == 0
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        assert "stopped; repeat the command" in process.communicate()[1]
    assert process.returncode == 130
    assert run_study(STUDY, "out", "--workers", "1") == 0
    assert_same_results("out", "expected")
