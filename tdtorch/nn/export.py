"""A trained policy outside the library: on NumPy observations, or as an exported program."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from tdtorch._utils.files import atomic_write
from tdtorch._utils.spaces import deserialize_space, get_subspaces
from tdtorch._utils.trees import Tree, map_leaves
from tdtorch.nn.factories import create_example_obs
from tdtorch.nn.normalization import ObservationNormalizer
from tdtorch.nn.policies import Actor


class Policy(nn.Module):
    """One trained policy, from raw observations to a distribution over the environment's actions.

    Attributes:
        observation_space: the environment's.
        action_space: the environment's.
        description: the spaces and the architecture as plain values, saved in `state_dict`.
    """

    def __init__(
        self, obs_normalizer: ObservationNormalizer, actor: Actor, description: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.obs_normalizer, self.actor, self.description = obs_normalizer, actor, description
        self.observation_space = obs_normalizer.space
        self.action_space = deserialize_space(description["action_space"])
        self.eval()

    def forward(self, obs: Tree) -> Distribution:
        """Return the distribution for a batch of observations, or for one, as tensors."""
        return self.actor(self.obs_normalizer(obs))

    @torch.no_grad()
    def predict(self, obs: Any, deterministic: bool = True) -> Any:
        """Select an action for an observation as the environment gives it, or for a batch of them.

        Args:
            obs: an array or a number, or a dict or tuple of them.
            deterministic: take the most probable discrete action or the squashed mean, or else
                sample with torch's global generator.

        Returns:
            NumPy actions in the action space's dtype, with a batch axis if `obs` has one.

        Raises:
            ValueError: `obs` does not have the observation space's keys and shapes.
        """
        device = next(self.parameters()).device
        batch, batch_shapes = _convert_obs(self.observation_space, obs, "obs", device)
        if len(batch_shapes) > 1:
            raise ValueError(f"the parts of obs have different batch shapes: {batch_shapes}")
        distribution = self(batch)
        action = (distribution.mode if deterministic else distribution.sample()).numpy(force=True)
        space = self.action_space
        action = action.astype(space.dtype).reshape((*batch_shapes.pop(), *(space.shape or ())))
        if isinstance(space, spaces.Box):  # rounding can exceed a bound
            return action.clip(space.low, space.high)
        return action[()]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a `torch.export` program from a batch of observations to deterministic actions.

        `torch.export.load(path).module()` runs it without tdtorch. It takes any batch size, with
        float observations in float32.
        """
        module = _DeterministicPolicy(copy.deepcopy(self).cpu().float().requires_grad_(False))
        example = create_example_obs(self.observation_space)
        example = map_leaves(lambda x: x.float() if x.is_floating_point() else x, example)
        batch_axis = torch.export.Dim("batch")
        shapes = map_leaves(lambda _: {0: batch_axis}, example)
        program = torch.export.export(module.eval(), (example,), dynamic_shapes=(shapes,))
        with atomic_write(path) as file:
            torch.export.save(program, file)

    def get_extra_state(self) -> Tensor:
        """Return `description` as JSON bytes, so that `state_dict` holds tensors only."""
        return torch.tensor(list(json.dumps(self.description).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing: the description belongs to the architecture, which loading cannot change."""


class _DeterministicPolicy(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Tree) -> Tensor:
        return self.policy(obs).mode


def _convert_obs(
    space: spaces.Space, obs: Any, name: str, device: torch.device
) -> tuple[Tree, set[tuple[int, ...]]]:
    """Return `obs` as tensors with one batch axis, and the batch shapes that its parts had."""
    if subspaces := get_subspaces(space):
        try:
            values = {key: obs[key] for key in subspaces}
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{name} must have the entries {list(subspaces)}") from None
        parts = [_convert_obs(x, values[k], f"{name}[{k!r}]", device) for k, x in subspaces.items()]
        batch = {key: part[0] for key, part in zip(subspaces, parts, strict=True)}
        return batch, set().union(*(part[1] for part in parts))
    shape = space.shape or ()
    tensor = obs if isinstance(obs, Tensor) else torch.from_numpy(np.array(obs))
    axis_count = tensor.ndim - len(shape)
    if axis_count < 0 or tensor.shape[axis_count:] != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but the observation space has {list(shape)}"
        )
    return tensor.reshape((-1, *shape)).to(device), {tuple(tensor.shape[:axis_count])}
