"""A run directory: the paths of its files, its locks, and the order of its writes."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import filelock
import pandas as pd

from tdtorch._utils.files import atomic_write, remove_partial_files
from tdtorch.data.readers.csv_text import read_csv_table
from tdtorch.studies.storage import config_file, plan_file
from tdtorch.studies.storage.results import COLUMNS, Results, count_rows
from tdtorch.studies.study import Shard, Study

_WORK_PER_MERGE = 20  # seconds of work for each second of rewriting the results
_LOCK_TIMEOUT = 1.0  # seconds; the workers of a killed command exit within it
_REPORT_LOCK_TIMEOUT = 600.0
_TIMING_COLUMNS = ["task", "seconds", "measuring_seconds", "cpu_seconds"]


class Outcome(NamedTuple):
    """What a finished shard returns."""

    rows: pd.DataFrame
    timing: dict[str, float]


Recorder = Callable[[Shard, Outcome], None]


class RunDirectory:
    """The files of one study. Each is replaced atomically, so a kill never leaves part of one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path, self.plan_path = path / "config.yaml", path / "shards.json"
        self.results_path, self.timing_path = path / "results.csv", path / "timing.csv"
        self.summary_path, self.findings_path = path / "summary.csv", path / "findings.txt"
        self.figures_path, self.videos_path = path / "figures", path / "videos"
        self.checkpoints_path, self.loggers_path = path / "checkpoints", path / "loggers"
        self._run_files = self.config_path, self.plan_path, self.results_path, self.timing_path

    def get_checkpoint_path(self, shard: Shard, suffix: str = ".ckpt") -> Path:
        """Return where a shard's state is saved."""
        return self.checkpoints_path / (quote(shard.name, safe=",=") + suffix)

    def get_log_paths(self, shard: Shard) -> dict[int, Path]:
        """Return where each seed's transitions are saved."""
        stem = quote(shard.stem, safe=",=")
        return {seed: self.path / "logs" / f"{stem},seed={seed}.npz" for seed in shard.job.seeds}

    def acquire_run_lock(self) -> AbstractContextManager[None]:
        """Exclude other `run` commands."""
        return self._acquire_lock(self.path / ".lock", _LOCK_TIMEOUT, self._run_files)

    def acquire_shard_lock(self, shard: Shard) -> AbstractContextManager[None]:
        """Exclude other writers of a shard's files: a Slurm job can outlive its command."""
        files = [self.get_checkpoint_path(shard, suffix) for suffix in (".ckpt", ".policy.ckpt")]
        lock_path = self.path / ".locks" / files[0].stem
        files += self.get_log_paths(shard).values()
        return self._acquire_lock(lock_path, _LOCK_TIMEOUT, files)

    def acquire_report_lock(self) -> AbstractContextManager[None]:
        """Wait until no other command writes the summary, figures or videos."""
        files = self.summary_path, self.findings_path, self.figures_path, self.videos_path
        return self._acquire_lock(self.path / ".report.lock", _REPORT_LOCK_TIMEOUT, files)

    @contextmanager
    def _acquire_lock(self, path: Path, timeout: float, files: Iterable[Path]) -> Iterator[None]:
        """Hold the lock of `files`, and remove the temporary files of a killed holder."""
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path).acquire(timeout)
        except filelock.Timeout:
            raise ValueError(f"another tdtorch command is running in {self.path}") from None
        with lock:
            for file in files:
                remove_partial_files(file)
            yield

    def check_unused(self) -> None:
        """Raise `ValueError` if a new study would overwrite files here."""
        report_files = self.summary_path, self.findings_path, self.figures_path
        for path in (*self._run_files, *report_files, self.checkpoints_path):
            if path.exists():
                raise ValueError(f"{path} is not from a known run; choose another --out")

    def read_study(self) -> Study:
        """Return the stored study."""
        if not self.config_path.is_file():
            raise ValueError(f"{self.path} is not a run directory: it has no config.yaml")
        return config_file.read_study(self.config_path)[0]

    def read_results(self, study: Study) -> Results:
        """Return the rows of the shards that have finished."""
        return Results.read(self.results_path, study)

    def read_plan(self, study: Study) -> list[Shard]:
        """Return the shards that earlier commands cut."""
        return plan_file.read_plan(self.plan_path, study)

    def write_study(self, study: Study, plan: Sequence[Shard], results: Results | None) -> None:
        """Store a new or larger study in the current format, with `results` if they changed.

        Both other files are valid under the earlier config.yaml, so it is replaced last.
        """
        config = config_file.format_config(study, self.config_path)
        if not self.config_path.exists():
            write_file(self.config_path, config)
        if results is not None:
            self._write_results(results)
        write_file(self.plan_path, plan_file.format_plan(plan))
        write_file(self.config_path, config)

    @contextmanager
    def record_outcomes(self, study: Study, plan: Sequence[Shard]) -> Iterator[Recorder]:
        """Yield a function that records a finished shard of `plan`, at the latest on exit.

        Until then a kill loses nothing, since a Gymnasium shard's last checkpoint holds its rows.
        """
        waiting: list[tuple[Shard, Outcome]] = []
        next_merge_time = 0.0

        def record_outcome(shard: Shard, outcome: Outcome) -> None:
            nonlocal next_merge_time
            waiting.append((shard, outcome))
            if (start := time.monotonic()) >= next_merge_time or not shard.uses_gym:
                self._merge_outcomes(waiting, study, plan)
                waiting.clear()
                next_merge_time = start + _WORK_PER_MERGE * (time.monotonic() - start)

        try:
            yield record_outcome
        finally:
            if waiting:
                self._merge_outcomes(waiting, study, plan)

    def _merge_outcomes(
        self, outcomes: Sequence[tuple[Shard, Outcome]], study: Study, plan: Sequence[Shard]
    ) -> None:
        """This is idempotent, since a signal can cause it to be repeated."""
        for shard, outcome in outcomes:
            shard.row_counts = count_rows(outcome.rows)
        write_file(self.plan_path, plan_file.format_plan(plan))
        self._write_timing(outcomes)
        additions = [(shard.job, outcome.rows) for shard, outcome in outcomes]
        self._write_results(self.read_results(study).add_rows(additions))
        for shard, _ in outcomes:
            if not shard.uses_gym:  # its checkpoint holds nothing that the results do not
                self.get_checkpoint_path(shard).unlink(missing_ok=True)

    def _write_timing(self, outcomes: Sequence[tuple[Shard, Outcome]]) -> None:
        """Times have their own file, so that results.csv is reproducible."""
        table = pd.DataFrame({"task": shard.name, **x.timing} for shard, x in outcomes).round(2)
        if self.timing_path.exists():
            stored = read_csv_table(self.timing_path, _TIMING_COLUMNS[:2], _TIMING_COLUMNS[1:])
            table = pd.concat([stored, table[~table["task"].isin(stored["task"])]])
        write_file(self.timing_path, table.to_csv(index=False, lineterminator="\n").encode())

    def _write_results(self, results: Results) -> None:
        """A file in another layout can hold text outside the table, so a copy of it is kept."""
        stored = self.results_path.read_bytes() if self.results_path.exists() else b""
        if stored and not stored.startswith(",".join(COLUMNS).encode()):
            write_file(self.path / f"results-edited-{zlib.crc32(stored):08x}.csv", stored)
        write_file(self.results_path, results.format_csv())


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically, unless it holds `content` already."""
    if not (path.exists() and path.stat().st_size == len(content) and path.read_bytes() == content):
        with atomic_write(path) as file:
            file.write(content)
