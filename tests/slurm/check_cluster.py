"""`--launcher slurm` against the real Slurm that run.sh starts. `make test` leaves it out."""

import json
import signal
import subprocess
import sys
import time

import pytest

from tdtorch._utils import serialization

STUDY = """
emphasis: {tasks: baird-original, seeds: 2, steps: 20000}
control: {tasks: Ant-v5, steps: 96000, hidden: [16], envs: 20, episodes: 1, evaluations: 2,
          excursions: 0}
"""
# No periodic checkpoint falls due, so any that appears was saved on a signal.
RUN = [sys.executable, "-m", "tdtorch", "run", "study.yaml", "--save-every", "999", "--out"]
SLURM = ["--launcher", "slurm", "--logger", "csv", "--slurm", "partition=usual", "time=20"]
SLURM += ["mem-per-cpu=2G"]


def run_slurm(*arguments):
    return subprocess.check_output(arguments, text=True).strip()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    path = tmp_path_factory.mktemp("it's a directory")
    (path / "study.yaml").write_text(STUDY)
    subprocess.run([*RUN, "local"], cwd=path, check=True)
    return path


class Study:
    def __init__(self, workspace, name):
        self.workspace, self.out, self.launch_count = workspace, workspace / name, 0

    def launch(self):
        command = [*RUN, self.out.name, *SLURM]
        return subprocess.Popen(command, cwd=self.workspace, stderr=subprocess.PIPE, text=True)

    def wait_until_training(self):
        """Wait until Ant's job is under way once more, and return its id."""
        self.launch_count += 1
        wait_until(
            lambda: len(list(self.out.glob("loggers/Ant-v5/version_*"))) >= self.launch_count
        )
        time.sleep(2)
        return json.loads((self.out / "slurm/submitted.json").read_text())["Ant-v5"]

    def count_saved_blocks(self):
        path = self.out / "checkpoints/Ant-v5.ckpt"
        if not path.exists():
            return 0
        state = serialization.load_checkpoint(path)["state_dict"]
        return state["data_source._extra_state"]["replay"]["insert_count"] // 1000

    def assert_results_match_local_run(self, launcher):
        errors = launcher.communicate(timeout=300)[1]
        assert launcher.returncode == 0, errors
        local = self.workspace / "local/results.csv"
        assert (self.out / "results.csv").read_bytes() == local.read_bytes()


def test_cancelled_job_saves_and_resumes(workspace):
    study = Study(workspace, "cancelled")
    launcher = study.launch()
    run_slurm("scancel", job := study.wait_until_training())
    assert "_" in job  # one of an array
    assert "ended early, among them Ant-v5" in launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 1
    assert 0 < (saved := study.count_saved_blocks()) < 96

    launcher = study.launch()
    study.wait_until_training()
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(30) == 130
    wait_until(lambda: not run_slurm("squeue", "--noheader"))
    assert study.count_saved_blocks() > saved

    launcher = study.launch()
    job = study.wait_until_training()
    launcher.kill()  # its job runs on, and the next command waits for that one
    launcher.wait()
    study.assert_results_match_local_run(study.launch())
    assert json.loads((study.out / "slurm/submitted.json").read_text())["Ant-v5"] == job


def test_job_is_requeued_on_preemption_and_near_time_limit(workspace):
    study, saved = Study(workspace, "requeued"), 0
    launcher = study.launch()
    urgent = ["srun", "--partition=urgent", "--cpus-per-task=2", "true"]
    for interrupt in (
        lambda _: run_slurm(*urgent),
        lambda job: run_slurm("scancel", "-s", "USR2", job),
    ):
        interrupt(job := study.wait_until_training())
        wait_until(lambda job=job: run_slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
        assert saved < (saved := study.count_saved_blocks()) < 96
        run_slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm waits two minutes
    study.assert_results_match_local_run(launcher)


def test_cuda_requests_a_gpu_and_reports_refusal(workspace):
    command = [*RUN, "gpu", "--launcher", "slurm", "--device", "cuda"]
    result = subprocess.run(command, cwd=workspace, capture_output=True, text=True)
    assert "Slurm refused the jobs" in result.stderr.splitlines()[-1]  # this node has none
    assert "--gres=gpu:1" in next((workspace / "gpu/slurm").glob("*.sh")).read_text()
