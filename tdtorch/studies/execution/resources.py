"""The memory that shards need, and how many of them this machine can run at once."""

from collections.abc import Sequence

import joblib
import psutil
import torch

from tdtorch.studies.experiments import gym_settings, user_code
from tdtorch.studies.study import GYM_KINDS, Job
from tdtorch.training import memory

_MAX_WORKERS_PER_GPU = 4  # their simulators step on the host while they take turns on the GPU


def estimate_memory(job: Job) -> memory.MemoryEstimate:
    """Return the memory estimate of one shard's job. This builds its task."""
    if job.kind not in GYM_KINDS:
        return memory.MemoryEstimate(0, 0, 0)
    settings = gym_settings.build_module_settings(job.kind, job.settings)
    task = user_code.import_task(job.task)
    try:
        return memory.estimate_memory(task, settings)
    except TypeError as error:  # a factory that needs arguments, or returns another type
        raise ValueError(f"cannot build task {job.task!r}: {error}") from error


def count_workers(jobs: Sequence[Job], device: torch.device) -> int:
    """Return how many of the largest of `jobs` there are cores and free memory for. It may be 0."""
    estimates = [estimate_memory(job) for job in jobs]
    free_bytes = min(psutil.virtual_memory().available, memory.get_total_host_bytes())
    limits = [
        joblib.cpu_count(),
        *(free_bytes // x.get_host_bytes(device) for x in estimates),
    ]
    if device.type == "cuda":
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory
        limits += [_MAX_WORKERS_PER_GPU, *(gpu_bytes // x.gpu_bytes for x in estimates)]
    return min(limits)
