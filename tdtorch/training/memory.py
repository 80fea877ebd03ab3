"""A run's memory requirement, estimated before any of it is allocated."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from tdtorch._utils.methods import FOLLOW_ON
from tdtorch._utils.runtime import get_total_host_bytes
from tdtorch._utils.spaces import get_subspaces
from tdtorch.algorithms.config import ActorCriticConfig, SoftActorCriticConfig
from tdtorch.envs import tasks

_LIBRARY_BYTES = 2**29
_SCALAR_FIELD_BYTES = 28  # per row of the replay


class MemoryEstimate(NamedTuple):
    """Bytes, in single precision. A user's own networks are not counted."""

    replay: int
    networks: int
    simulators: int

    @property
    def gpu_bytes(self) -> int:
        """What a GPU would hold."""
        return _LIBRARY_BYTES + self.replay + self.networks

    def get_host_bytes(self, device: torch.device) -> int:
        """Return what the host holds in a run on `device`. Saving copies the replay there."""
        resident = self.replay + self.networks if device.type == "cpu" else 0
        return _LIBRARY_BYTES + self.simulators + self.replay + resident

    def check_available(self, device: torch.device) -> None:
        """Raise `ValueError` for a run that cannot fit."""
        limits = [("this machine", self.get_host_bytes(device), get_total_host_bytes())]
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            limits.append(("the GPU", self.gpu_bytes, total))
        for location, required, total in limits:
            if required > total:
                parts = ", ".join(f"{k} {x / 1e9:,.1f}" for k, x in self._asdict().items())
                raise ValueError(
                    f"these settings need about {required / 1e9:,.1f} GB ({parts}), and {location} "
                    f"has {total / 1e9:,.1f} GB; lower seeds, replay_size, hidden, batch_size "
                    "or envs"
                )


def _count_row_bytes(space: spaces.Space) -> int:
    if subspaces := get_subspaces(space):
        return sum(map(_count_row_bytes, subspaces.values()))
    assert space.dtype is not None
    return math.prod(space.shape or ()) * (4 if space.dtype.kind == "f" else space.dtype.itemsize)


def estimate_memory(task: tasks.Task, settings: Any) -> MemoryEstimate:
    """Estimate the memory of one Lightning module with these settings, on a simulator."""
    observation_space, action_space = tasks.get_spaces(task)
    config, seed_count = settings.algorithm, len(settings.seeds)
    row_bytes = 2 * _count_row_bytes(observation_space) + _count_row_bytes(action_space)
    row_count = seed_count * min(settings.steps, settings.replay_size)
    input_size = spaces.flatdim(observation_space) + spaces.flatdim(action_space)
    features = getattr(settings, "features", 0)
    widths = [features, 1] if features else [input_size, *config.hidden, 1]
    # Weights, gradients, Adam's two moments and a target; a batch's activations and gradients.
    weights = 5 * sum(inputs * outputs for inputs, outputs in pairwise(widths))
    activations = 3 * (settings.batch_size + settings.envs) * sum(widths)
    has_actor = isinstance(config, ActorCriticConfig)
    network_count = config.member_count * (
        1 + has_actor + isinstance(config, SoftActorCriticConfig)
    )
    network_count += seed_count * sum(x not in (None, FOLLOW_ON) for x in config.weightings)
    env_count = seed_count * settings.envs + has_actor * config.member_count * min(
        5, settings.episodes
    )
    return MemoryEstimate(
        replay=row_count * (row_bytes + _SCALAR_FIELD_BYTES),
        networks=4 * network_count * (weights + activations),
        simulators=env_count * tasks.estimate_simulator_bytes(task),
    )
