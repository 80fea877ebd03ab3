"""Running one shard, in any process and on any machine."""

import gc
import time
from typing import Any

from tdtorch.studies.execution.options import Options
from tdtorch.studies.experiments.checkpointing import (
    CheckpointStore,
    CheckpointTimer,
    ProgressCallback,
)
from tdtorch.studies.experiments.finite_settings import FINITE_SETTINGS
from tdtorch.studies.storage.run_directory import Outcome, RunDirectory
from tdtorch.studies.study import Shard

_MIN_SECONDS_FOR_COLLECTION = 5.0  # a shorter shard holds little memory


def execute(
    shard: Shard, directory: RunDirectory, options: Options, progress: ProgressCallback
) -> Outcome:
    """Run `shard` to its end, from its checkpoint if it has one."""
    start, cpu_start = time.perf_counter(), time.process_time()
    job, timing = shard.job, {}
    timer = CheckpointTimer(directory.get_checkpoint_path(shard), options.save_every, progress)
    # The imports are deferred, so that each kind of experiment loads only its own libraries.
    with directory.acquire_shard_lock(shard):
        if shard.uses_gym:
            from tdtorch.studies.experiments import training

            log_paths = directory.get_log_paths(shard) if options.save_logs else {}
            logger: Any = False
            if logger_class := options.import_logger():
                logger = logger_class(save_dir=directory.loggers_path, name=timer.path.stem)
            rows, timing["measuring_seconds"] = training.compute_rows(
                job, timer, options.resolve_device(), log_paths, logger
            )
            if time.perf_counter() - start > _MIN_SECONDS_FOR_COLLECTION:
                gc.collect()  # a module and its Trainer form a reference cycle
        else:
            from tdtorch.studies.experiments import schedules, sweeps

            experiment = schedules if job.kind == "schedules" else sweeps
            settings = FINITE_SETTINGS[job.kind].from_dict(job.settings)
            rows = experiment.compute_rows(job.task, settings, CheckpointStore(timer))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Outcome(rows, {"seconds": seconds, **timing, "cpu_seconds": cpu_seconds})
