"""Running the parts of a study that its run directory does not hold yet."""

from collections.abc import Sequence
from functools import partial

import torch

from tdtorch.studies import config, process
from tdtorch.studies.execution import planning, resources, workers
from tdtorch.studies.execution.options import Options
from tdtorch.studies.execution.shard_runner import execute
from tdtorch.studies.storage.run_directory import Recorder, RunDirectory
from tdtorch.studies.study import (
    Job,
    Members,
    Shard,
    Study,
    has_shared_task,
    list_jobs,
    list_references,
    merge_studies,
)

_WORKER_START_SECONDS = {"fork": 2.0, "spawn": 10.0}


def run_study(study: Study, directory: RunDirectory, options: Options) -> None:
    """Compute the missing rows of `study`. The directory then stores its union with any other.

    Raises:
        ValueError: before anything is written, if the study conflicts with the stored one, or if
            one seed of a job does not fit in memory.
    """
    jobs, cluster = list_jobs(study), None
    options.import_logger()
    if options.slurm is not None:
        from tdtorch.studies.execution.slurm import Cluster

        cluster = Cluster(directory, options)
    device = None if cluster else options.resolve_device()
    for job in jobs:  # this builds every task, so that a bad one fails before any work
        smallest = planning.split_by_members(job.select_members(job.methods, job.seeds[:1]), set())
        estimate = resources.estimate_memory(smallest[0])
        if device:
            estimate.check_available(device)
    _load_studies(study, directory)  # a refusal here leaves no lock file behind

    with directory.acquire_run_lock():
        stored, merged = _load_studies(study, directory)
        stored_results, plan = directory.read_results(stored), directory.read_plan(stored)
        complete = stored_results.find_complete_members(plan)
        plan = _extend_plan(plan, jobs, complete, merged, directory, device, options.workers)
        missing = {job.key: job.members - complete.get(job.key, set()) for job in jobs}
        pending = [shard for shard in plan if shard.job.members & missing.get(shard.job.key, set())]
        references = list_references([experiment.to_dict() for experiment in study])
        config.check_references([shard.job.settings["methods"] for shard in pending], references)
        if options.save_logs:
            for shard in (x for x in plan if x.uses_gym and x.job.key in missing):
                is_saved = shard.row_counts and directory.get_checkpoint_path(shard).exists()
                if is_saved or shard.job.members <= complete.get(shard.job.key, set()):
                    _check_logs_exist(shard, directory)
        if pending or merged != stored:
            results = stored_results.extend_study(merged)
            is_relabelled = results.table is not stored_results.table
            directory.write_study(merged, plan, results if is_relabelled else None)
        if not pending:
            return
        execute_shard = partial(execute, directory=directory, options=options)
        with directory.record_outcomes(merged, plan) as record:
            if cluster:
                cluster.run_shards(execute_shard, pending, record)
            else:
                _run_locally(execute_shard, pending, record, options, bool(references))


def _load_studies(study: Study, directory: RunDirectory) -> tuple[Study, Study]:
    """Return the stored study, and its union with `study`."""
    if not (stored := config.load_stored_study(directory.config_path)):
        directory.check_unused()
    try:
        return stored, merge_studies(stored, study)
    except ValueError as error:
        raise ValueError(
            f"{directory.path} holds results for other settings ({error}); only seeds, methods, "
            "tasks, swept values and experiments can be added, so choose another --out"
        ) from None


def _extend_plan(
    plan: Sequence[Shard],
    jobs: Sequence[Job],
    complete: Members,
    merged: Study,
    directory: RunDirectory,
    device: torch.device | None,
    worker_count: int | None,
) -> list[Shard]:
    """Return a plan that covers `jobs`. `device` is None on Slurm, which sizes each task."""

    def fits(job: Job) -> bool:
        return device is None or resources.count_workers([job], device) > 0

    def has_checkpoint(shard: Shard) -> bool:
        return directory.get_checkpoint_path(shard).exists()

    requested = {job.key: job for job in jobs}

    def is_oversized(shard: Shard) -> bool:  # cut on a larger machine, and not started
        job = requested.get(shard.job.key)
        if job is None or not shard.uses_gym or not shard.job.members <= job.members:
            return False
        return not has_checkpoint(shard) and not fits(shard.job)

    def is_reserved(shard: Shard) -> bool:  # a file of other members, whose plan was deleted
        return has_checkpoint(shard) and bool(plan or complete.get(shard.job.key))

    plan = [shard for shard in plan if not is_oversized(shard)]
    unplanned = planning.list_unplanned_jobs(jobs, plan, complete)
    parts = [part for job in unplanned for part in planning.split_to_fit(job, fits)]
    if device:
        worker_count = worker_count or max(1, resources.count_workers(parts, device))
        parts = planning.split_for_workers(parts, worker_count)
    return plan + planning.name_shards(parts, plan, has_shared_task(merged), is_reserved)


def _check_logs_exist(shard: Shard, directory: RunDirectory) -> None:
    if not all(path.exists() for path in directory.get_log_paths(shard).values()):
        raise ValueError(
            f"{shard.name} finished without --save-logs, and its transitions were not kept; "
            "choose another --out"
        )


def _run_locally(
    execute_shard: workers.Executor,
    shards: Sequence[Shard],
    record: Recorder,
    options: Options,
    has_user_code: bool,
) -> None:
    device, jobs = options.resolve_device(), [shard.job for shard in shards]
    worker_count = min(len(shards), options.workers or resources.count_workers(jobs, device))
    # A fork reuses this process's imports, but CUDA and a user's threads do not survive it.
    can_fork = process.is_fork_safe() and device.type == "cpu"
    start_method = "fork" if can_fork and not (has_user_code or options.logger) else "spawn"
    is_faster = planning.estimate_parallel_saving(shards) > _WORKER_START_SECONDS[start_method]
    if worker_count > 1 and (options.workers or is_faster):
        workers.run_in_parallel(execute_shard, shards, record, worker_count, start_method)
    else:
        workers.run_sequentially(execute_shard, shards, record)
