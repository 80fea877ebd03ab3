"""Running shards on this machine: sequentially, or in parallel worker processes."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from functools import partial
from typing import Any

import joblib
import torch
from tqdm import tqdm

from tdtorch._utils import runtime
from tdtorch.studies import process
from tdtorch.studies.storage.run_directory import Outcome, Recorder
from tdtorch.studies.study import Shard

Executor = Callable[..., Outcome]  # takes a shard, and `progress` by keyword
# Loaded before a fork, once for all workers. Building an optimizer imports the second.
_SHARED_IMPORTS = "tdtorch.studies.experiments.training", "torch._dynamo"
_shared: dict[str, Any] = {}  # in a worker: the memory that it shares with its parent


def create_progress_bar(name: str, total: int, unit: str = "step") -> tqdm:
    """Return a bar on the standard error."""
    interval = 0.2 if sys.stderr.isatty() else 10  # seconds; a log file keeps every refresh
    return tqdm(total=total, desc=name, unit=unit, unit_scale=total > 999, mininterval=interval)


def run_sequentially(execute: Executor, shards: Sequence[Shard], record: Recorder) -> None:
    """Run each shard in this process. After a signal it saves and stops."""

    def report_progress(bar: tqdm, step: float) -> bool:
        bar.update(step - bar.n)
        return bool(signals)

    for shard in shards:
        with (
            runtime.defer_signals(signal.SIGINT, signal.SIGTERM) as signals,
            create_progress_bar(shard.name, shard.job.settings["steps"]) as bar,
        ):
            record(shard, execute(shard, progress=partial(report_progress, bar)))


def run_in_parallel(
    execute: Executor,
    shards: Sequence[Shard],
    record: Recorder,
    worker_count: int,
    start_method: str,
) -> None:
    """Run the shards in worker processes, which all save and stop after a signal or an error."""
    if start_method == "fork" and any(shard.uses_gym for shard in shards):
        for name in _SHARED_IMPORTS:
            importlib.import_module(name)
    context = multiprocessing.get_context(start_method)
    steps, should_stop = context.RawArray("d", len(shards)), context.RawValue("b")
    thread_count = max(1, joblib.cpu_count() // worker_count)
    pool = ProcessPoolExecutor(
        worker_count, context, _initialize_worker, (steps, should_stop, thread_count)
    )
    total = sum(shard.job.settings["steps"] for shard in shards)
    try:
        # A signal inside `submit` would leave workers that the pool does not know of.
        with runtime.defer_signals(signal.SIGINT, signal.SIGTERM):
            pending = {pool.submit(_run_shard, execute, x, i): x for i, x in enumerate(shards)}
        with create_progress_bar(f"{len(shards)} shards", total) as bar:
            while pending:
                for future in wait(pending, timeout=0.2).done:
                    record(pending.pop(future), future.result())
                bar.update(sum(steps) - bar.n)
    except BrokenExecutor:
        raise OSError(
            "a worker was killed, perhaps for lack of memory; repeat the command with fewer "
            "--workers to resume"
        ) from None
    finally:
        should_stop.value = True
        pool.shutdown(cancel_futures=True)


def _initialize_worker(steps: Any, should_stop: Any, thread_count: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _shared.update(steps=steps, should_stop=should_stop)
    process.configure()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent receives it too, and requests a save
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a broken pool ends its idle workers with it
    torch.set_num_threads(thread_count)
    os.environ.setdefault("TDTORCH_SIMULATOR_THREADS", str(thread_count))


def _exit_with_parent() -> None:
    """An orphan would continue to write to a directory whose lock has been released."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run_shard(execute: Executor, shard: Shard, index: int) -> Outcome:
    def report_progress(step: float) -> bool:
        _shared["steps"][index] = step
        return bool(_shared["should_stop"].value or signals)

    with runtime.defer_signals(signal.SIGTERM) as signals:
        if report_progress(0):
            raise KeyboardInterrupt
        return execute(shard, progress=report_progress)
