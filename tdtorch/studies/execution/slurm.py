"""Running shards as a Slurm job array, on nodes that see the run directory."""

import json
import math
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import submitit
import torch

from tdtorch._utils import runtime
from tdtorch._utils.files import remove_partial_files
from tdtorch.studies import process
from tdtorch.studies.execution import resources
from tdtorch.studies.execution.options import Options
from tdtorch.studies.execution.workers import Executor, create_progress_bar
from tdtorch.studies.storage.run_directory import Outcome, Recorder, RunDirectory, write_file
from tdtorch.studies.study import Shard

_TIME_LIMIT_MINUTES, _MAX_REQUEUES, _MAX_RUNNING_TASKS = 240, 1_000, 256
_MAX_POLL_SECONDS = 30.0
_MEMORY_MARGIN = 2


class Cluster:
    """Submits the shards that are not queued already, and records each when it ends."""

    def __init__(self, directory: RunDirectory, options: Options) -> None:
        if not shutil.which("sbatch"):
            raise ValueError("--launcher slurm needs sbatch, which is not on the PATH")
        self._directory, self._options = directory, options
        self._path, self._sbatch_options = directory.path.absolute() / "slurm", options.slurm or {}
        for text in [str(self._path), *self._sbatch_options.values()]:
            if re.search(r"[%\\\n\r]", text):  # Slurm would read these as patterns or new lines
                raise ValueError(f"Slurm cannot take {text!r}, which has % or \\ or a line break")
        for name in self._sbatch_options:
            if not re.fullmatch(r"[a-z][a-z-]*", name):
                raise ValueError(f"{name!r} is not the name of an sbatch option, such as partition")

    def run_shards(self, execute: Executor, shards: Sequence[Shard], record: Recorder) -> None:
        """Wait for every shard. A signal cancels them, and they save; a kill does not."""
        ids_path = self._path / "submitted.json"
        remove_partial_files(ids_path)
        ids = json.loads(ids_path.read_bytes()) if ids_path.exists() else {}
        queued = _list_queued_ids()
        with runtime.defer_signals(signal.SIGINT, signal.SIGTERM) as signals:
            idle = [shard for shard in shards if ids.get(shard.name) not in queued]
            if unfinished := [x for x in idle if not self._get_outcome_path(x).exists()]:
                ids |= self._submit_shards(execute, unfinished)
                write_file(ids_path, json.dumps(ids).encode())
            pending, failed, poll_seconds = list(shards), [], 1.0
            with create_progress_bar("Slurm", len(shards), "shard") as bar:
                while pending and not signals:
                    queued = _list_queued_ids()  # first, as a job writes its outcome, then leaves
                    for shard in list(pending):
                        if self._get_outcome_path(shard).exists():
                            self._record_outcome(shard, record)
                            bar.update()
                        elif ids[shard.name] in queued:
                            continue
                        else:
                            failed.append(shard)
                        pending.remove(shard)
                    wake_time = time.monotonic() + poll_seconds
                    poll_seconds = min(1.1 * poll_seconds, _MAX_POLL_SECONDS)
                    while pending and not signals and time.monotonic() < wake_time:
                        time.sleep(0.1)
            if cancelled := [ids[shard.name] for shard in pending if shard.name in ids]:
                _run_command("scancel", *cancelled)
        if failed:
            log_path = self._path / f"{ids[failed[0].name]}_0_log.err"
            raise OSError(
                f"{len(failed)} of the shards ended early, among them {failed[0].name} (see "
                f"{log_path}); repeat the command to resume"
            )

    def _build_parameters(self, shards: Sequence[Shard]) -> dict[str, Any]:
        """A default is left out where one of the user's options conflicts with it in Slurm."""
        given = {name.replace("-", "_"): value for name, value in self._sbatch_options.items()}
        parameters: dict[str, Any] = {
            "job_name": "tdtorch",
            "time": _TIME_LIMIT_MINUTES,
            "array_parallelism": self._options.workers or _MAX_RUNNING_TASKS,
            "additional_parameters": {"requeue": True} | given,
        }
        if not given.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"}:
            estimates = (resources.estimate_memory(shard.job) for shard in shards)
            size = max(estimate.get_host_bytes(torch.device("cpu")) for estimate in estimates)
            parameters["mem"] = f"{math.ceil(_MEMORY_MARGIN * size / 2**30)}G"
        if self._options.device.startswith("cuda") and not any(x.startswith("gpus") for x in given):
            parameters["gres"] = "gpu:1"
        return parameters

    def _submit_shards(self, execute: Executor, shards: Sequence[Shard]) -> dict[str, str]:
        executor = submitit.SlurmExecutor(self._path, max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(**self._build_parameters(shards))
        try:
            with executor.batch():
                jobs = [
                    executor.submit(
                        _Task(), execute, shard, self._get_outcome_path(shard), sys.path
                    )
                    for shard in shards
                ]
        except submitit.core.utils.FailedJobError as error:
            raise OSError(f"Slurm refused the jobs: {error}") from None
        return {shard.name: job.job_id for shard, job in zip(shards, jobs, strict=True)}

    def _get_outcome_path(self, shard: Shard) -> Path:
        return self._path / self._directory.get_checkpoint_path(shard, ".json").name

    def _record_outcome(self, shard: Shard, record: Recorder) -> None:
        path = self._get_outcome_path(shard)
        outcome = json.loads(path.read_bytes())
        record(shard, Outcome(pd.DataFrame(outcome["columns"]), outcome["timing"]))
        path.unlink()


class _Task(submitit.helpers.Checkpointable):
    """Near the time limit Slurm sends USR2, on which submitit requeues: after the shard saves."""

    def __call__(
        self, execute: Executor, shard: Shard, outcome_path: Path, import_paths: list[str]
    ) -> None:
        process.configure()
        sys.path[:0] = [path for path in import_paths if path not in sys.path]
        torch.set_num_threads(joblib.cpu_count())
        with runtime.defer_signals(signal.SIGUSR2, signal.SIGTERM) as signals:
            rows, timing = execute(shard, progress=lambda _: bool(signals))
            outcome = {"columns": rows.to_dict("list"), "timing": timing}
            remove_partial_files(outcome_path)
            write_file(outcome_path, json.dumps(outcome).encode())


def _list_queued_ids() -> set[str]:
    """Ask squeue: submitit asks sacct, which clusters without accounting do not answer."""
    return set(_run_command("squeue", "--me", "--noheader", "--array", "--format=%i").split())


def _run_command(*arguments: str) -> str:
    result = subprocess.run(arguments, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"{arguments[0]} failed: {result.stderr}; repeat the command to resume")
    return result.stdout
