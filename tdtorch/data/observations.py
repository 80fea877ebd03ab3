"""Nested observations: inferring their space, and storing them as one flat tensor."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from tdtorch._utils.spaces import flatten_batch, get_category_ranges, get_subspaces
from tdtorch.data.validation import to_tensor


def is_nested(obs: Any, space: spaces.Space | None) -> bool:
    """Return whether `obs` is a container of arrays. Without a Tuple space, a tuple holds rows."""
    return isinstance(obs, Mapping) or (isinstance(obs, tuple) and isinstance(space, spaces.Tuple))


def infer_space(name: str, batch: Any) -> spaces.Space:
    """Return a space for nested [N, ...] arrays, with an unbounded Box for each and sorted keys."""
    if isinstance(batch, Mapping):
        if not batch:
            raise ValueError(f"{name} is an empty dict")
        keys = sorted(batch, key=str)
        return spaces.Dict([(key, infer_space(f"{name}[{key!r}]", batch[key])) for key in keys])
    if isinstance(batch, tuple):
        return spaces.Tuple(infer_space(f"{name}[{i}]", x) for i, x in enumerate(batch))
    tensor = to_tensor(name, batch)
    if tensor.is_floating_point():
        dtype = np.float64 if tensor.dtype == torch.float64 else np.float32
        return spaces.Box(-np.inf, np.inf, tuple(tensor.shape[1:]), dtype)
    empty = torch.empty(0, dtype=tensor.dtype).numpy()
    low, high = (
        (0, 1) if empty.dtype == bool else (np.iinfo(empty.dtype).min, np.iinfo(empty.dtype).max)
    )
    return spaces.Box(low, high, tuple(tensor.shape[1:]), empty.dtype.type)


def flatten_observations(name: str, batch: Any, space: spaces.Space) -> Tensor:
    """Flatten nested [N, ...] arrays into the narrowest dtype that holds every value exactly."""
    leaves = list(_iterate_leaves(name, batch, space))
    row_count = len(leaves[0][2])
    for leaf_name, _, tensor in leaves:
        if len(tensor) != row_count:
            raise ValueError(
                f"{leaf_name} has {len(tensor):,} rows, but {leaves[0][0]} has {row_count:,}"
            )
    dtype = _select_dtype(leaves)
    flat = leaves[0][2].new_empty((row_count, spaces.flatdim(space)), dtype=dtype)
    parts = flat.split([spaces.flatdim(leaf_space) for _, leaf_space, _ in leaves], -1)
    for part, (_, leaf_space, tensor) in zip(parts, leaves if row_count else (), strict=False):
        part.copy_(flatten_batch(leaf_space, tensor, tensor.dtype))
    return flat


def check_observation_shape(obs: Tensor, space: spaces.Space) -> None:
    """Raise `ValueError` unless `obs` has the shape in which `Transitions` stores `space`."""
    expected = [spaces.flatdim(space)] if get_subspaces(space) else list(space.shape or ())
    if list(obs.shape[1:]) != expected:
        raise ValueError(
            f"obs has rows of shape {list(obs.shape[1:])}, but observation_space={space} requires "
            f"{expected}"
        )


def _iterate_leaves(
    name: str, batch: Any, space: spaces.Space
) -> Iterator[tuple[str, spaces.Space, Tensor]]:
    if subspaces := get_subspaces(space):
        children = dict(enumerate(batch)) if isinstance(batch, tuple | list) else batch
        keys = list(children) if isinstance(children, Mapping) else []
        if set(keys) != set(subspaces):
            raise ValueError(f"{name} has the keys {keys}, expected {list(subspaces)}")
        for key, subspace in subspaces.items():
            yield from _iterate_leaves(f"{name}[{key!r}]", children[key], subspace)
        return
    tensor = to_tensor(name, batch)
    if not tensor.ndim or tuple(tensor.shape[1:]) != space.shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, expected rows of shape {space.shape}"
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = (torch.tensor(x, device=tensor.device) for x in get_category_ranges(space))
        indices = tensor.reshape(len(tensor), len(counts)) - starts
        if (invalid := (indices < 0) | (indices >= counts) | (indices != indices.long())).any():
            raise ValueError(f"{name} is outside {space} in row {int(invalid.nonzero()[0, 0])}")
    yield name, space, tensor


def _select_dtype(leaves: list[tuple[str, spaces.Space, Tensor]]) -> torch.dtype:
    """Integer arrays count by their values, so that a counter does not widen uint8 images."""
    dtypes, low, high = [], 0, 0
    for _, space, tensor in leaves:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) or not tensor.numel():
            continue  # one-hot vectors fit every dtype
        if tensor.is_floating_point():
            dtypes.append(tensor.dtype)
        elif tensor.dtype not in (torch.uint8, torch.bool):
            low, high = min(low, int(tensor.min())), max(high, int(tensor.max()))
    if not dtypes and low >= 0 and high <= 255:
        return torch.uint8
    narrowest = torch.float32 if max(-low, high) <= 2**24 else torch.float64
    return functools.reduce(torch.promote_types, dtypes, narrowest)
