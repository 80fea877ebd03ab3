"""A copy of a population's policies on the host, which acts beside the simulators."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tdtorch._utils.trees import Tree, get_leaves, map_leaves
from tdtorch.nn.ensemble import repeat_members
from tdtorch.nn.normalization import ObservationNormalizer
from tdtorch.nn.policies import Actor
from tdtorch.training.update_runner import upload


class HostActor:
    """Acts with the weights of the last `snapshot`, while the originals are being updated.

    Create a new one after the originals move to another device.
    """

    def __init__(self, obs_normalizer: ObservationNormalizer, actor: Actor) -> None:
        source = nn.ModuleList([obs_normalizer, actor])
        replica = copy.deepcopy(source).cpu().eval().requires_grad_(False)
        self._obs_normalizer, self._actor = replica
        self._event = torch.cuda.Event() if next(actor.parameters()).is_cuda else None
        if self._event is not None:
            replica._apply(lambda x: x.pin_memory())
        self._pairs = [list(module.state_dict().values()) for module in (replica, source)]
        self._like, self.noise_size = next(replica.parameters()), actor.noise_size

    def snapshot(self) -> None:
        """Copy the weights. From a GPU this is enqueued, so later updates need not wait."""
        for target, source in zip(*self._pairs, strict=True):
            target.copy_(source, non_blocking=True)
        if self._event is not None:
            self._event.record()

    @torch.no_grad()
    def compute_distribution(self, obs: Tree, method_count: int = 1) -> Any:
        """Return the policies' distributions [members, rows] for arrays [members, rows, ...]."""
        if self._event is not None:
            self._event.synchronize()

        def to_seeds(array: NDArray[Any]) -> torch.Tensor:
            x = upload(array, self._like)
            return x if method_count == 1 else torch.cat(x.chunk(method_count), dim=1)

        obs = self._obs_normalizer(map_leaves(to_seeds, obs))
        if method_count > 1:
            obs = map_leaves(lambda x: torch.cat(x.chunk(method_count, dim=1)), obs)
        return self._actor(obs)

    def sample_noise(self, generators: Sequence[np.random.Generator], *shape: int) -> torch.Tensor:
        """Return standard normal noise [seeds, *shape, noise_size], from each seed's generator."""
        draws = [x.standard_normal((*shape, self.noise_size), np.float32) for x in generators]
        return upload(np.stack(draws), self._like)

    def act(
        self, obs: Tree, generators: Sequence[np.random.Generator], deterministic: bool = False
    ) -> NDArray[Any]:
        """Return actions [members · rows, ...] for arrays [methods, seeds, rows, ...]."""
        method_count, _, row_count = get_leaves(obs)[0].shape[:3]
        obs = map_leaves(lambda x: x.reshape(-1, *x.shape[2:]), obs)
        policy = self.compute_distribution(obs, method_count)
        if deterministic:
            return policy.mode.flatten(0, 1).numpy()
        noise = repeat_members(self.sample_noise(generators, row_count), method_count)
        return policy.from_noise(noise).flatten(0, 1).numpy()

    def compute_log_prob(self, obs: Tree, action: NDArray[Any]) -> NDArray[Any]:
        """Return the log-probabilities [members, rows] of one method's actions."""
        return self.compute_distribution(obs).log_prob(upload(action, self._like)).numpy()
