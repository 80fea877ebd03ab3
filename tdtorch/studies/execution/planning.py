"""Cutting jobs into shards: some of a job's methods, on some of its seeds."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from tdtorch.studies.study import GYM_KINDS, Job, JobKey, Member, Members, Shard

_MIN_SHARD_SECONDS = 10.0  # a job is not cut into smaller pieces to fill idle cores
_MAX_IMBALANCE = 1.25  # a job is cut if it exceeds this multiple of one worker's part of the study


def estimate_seconds(job: Job) -> float:
    """Return a rough estimate of a job's time, for distributing the work."""
    steps, method_count, seed_count = job.settings["steps"], len(job.methods), len(job.seeds)
    if job.kind not in GYM_KINDS:
        return 1e-7 * steps * method_count * (seed_count + len(job.settings["lr"]))
    update_count = steps if job.kind == "online" else steps / job.settings.get("envs", 10)
    return update_count * (1.5e-3 + 5e-4 * method_count * seed_count) + 1e-4 * steps * seed_count


def estimate_parallel_saving(shards: Sequence[Shard]) -> float:
    """Return the seconds saved if all of `shards` run at once."""
    seconds = [estimate_seconds(shard.job) for shard in shards]
    return sum(seconds) - max(seconds, default=0)


def split_by_members(job: Job, excluded: set[Member]) -> list[Job]:
    """Return the fewest parts that cover the other members. Online methods share no data."""
    groups: dict[tuple[str | None, tuple[int, ...]], list[str]] = defaultdict(list)
    for method in job.methods:
        if seeds := tuple(seed for seed in job.seeds if (method, seed) not in excluded):
            groups[method if job.kind == "online" else None, seeds].append(method)
    return [job.select_members(methods, seeds) for (_, seeds), methods in groups.items()]


def list_unplanned_jobs(jobs: Sequence[Job], plan: Sequence[Shard], complete: Members) -> list[Job]:
    """Return the parts of `jobs` that have neither results nor a shard."""
    covered = defaultdict(set, {key: set(members) for key, members in complete.items()})
    for shard in plan:
        covered[shard.job.key] |= shard.job.members
    return [part for job in jobs for part in split_by_members(job, covered[job.key])]


def split_to_fit(job: Job, fits: Callable[[Job], bool]) -> list[Job]:
    """Return the fewest parts, by seeds, that each satisfy `fits`, or else one part per seed."""
    if fits(job):
        return [job]
    max_seed_count = bisect.bisect(
        range(1, len(job.seeds)),
        False,
        key=lambda seed_count: not fits(job.select_members(job.methods, job.seeds[:seed_count])),
    )
    return _split_by_seeds(job, math.ceil(len(job.seeds) / max(1, max_seed_count)))


def split_for_workers(jobs: Sequence[Job], worker_count: int) -> list[Job]:
    """Return `jobs` from the longest, with those cut that would leave cores idle at the end.

    A population costs less than its seeds apart, so no others are cut. Nor are finite jobs, since
    each part would repeat the tuning.
    """
    jobs = sorted(jobs, key=estimate_seconds, reverse=True)
    remainder, parts = len(jobs) % worker_count, []
    seconds_per_worker = sum(map(estimate_seconds, jobs)) / worker_count
    for index, job in enumerate(jobs):
        seconds = estimate_seconds(job)
        part_count = math.ceil(seconds / (_MAX_IMBALANCE * seconds_per_worker))
        if index >= len(jobs) - remainder:  # it would run in the last, incomplete round
            part_count = max(part_count, worker_count // remainder)
        max_count = int(seconds / _MIN_SHARD_SECONDS) if job.kind in GYM_KINDS else 1
        parts += _split_by_seeds(job, min(part_count, len(job.seeds), max_count))
    return sorted(parts, key=estimate_seconds, reverse=True)


def _split_by_seeds(job: Job, part_count: int) -> list[Job]:
    groups = np.array_split(np.array(job.seeds, object), max(1, part_count))
    return [job.select_members(job.methods, seeds.tolist()) for seeds in groups]


def name_shards(
    jobs: Sequence[Job],
    plan: Sequence[Shard],
    with_experiment: bool,
    is_reserved: Callable[[Shard], bool] = lambda _: False,
) -> list[Shard]:
    """Return a shard for each of `jobs`, with file names that `plan` does not use.

    A job keeps its first stem when the study grows, so that `load_policy` finds every part.
    """

    def get_group(job: Job) -> tuple[JobKey, str | None]:
        return job.key, job.methods[0] if job.kind == "online" else None

    stems = {get_group(shard.job): shard.stem for shard in plan}
    planned_keys, names = {key for key, _ in stems}, {shard.name for shard in plan}
    shards = []
    for job in jobs:
        stem = job.format_name(with_experiment)
        has_other_methods = len(job.experiment.settings["methods"]) > 1 or job.key in planned_keys
        if job.kind == "online" and has_other_methods:
            stem += f",method={job.methods[0]}"
        first = Shard(job, stems.get(get_group(job), stem))
        candidates = (replace(first, part=part) for part in count(1))
        shards.append(next(x for x in candidates if x.name not in names and not is_reserved(x)))
        names.add(shards[-1].name)
    return shards
