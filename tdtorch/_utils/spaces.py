"""Gymnasium spaces as plain data, and batched conversion between nested and flat observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional


def serialize_space(space: spaces.Space) -> dict[str, Any]:
    """Describe `space` with values that JSON and `weights_only=True` accept."""

    def compress(array: Any) -> Any:
        return array.flat[0].item() if (array == array.flat[0]).all() else array.tolist()

    match space:
        case spaces.Box():
            bounds = {"low": compress(space.low), "high": compress(space.high)}
            return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": space.dtype.name}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            counts, start = space.nvec.tolist(), space.start.tolist()
            return {"type": "MultiDiscrete", "nvec": counts, "start": start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": list(space.shape)}
        case spaces.Dict():
            return {"type": "Dict", "spaces": {k: serialize_space(x) for k, x in space.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [serialize_space(x) for x in space]}
    raise ValueError(
        f"unsupported space {space}; use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
    )


def deserialize_space(description: Mapping[str, Any]) -> spaces.Space:
    """Invert `serialize_space`."""
    match description["type"]:
        case "Box":
            shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
            low, high = (np.full(shape, description[key], dtype) for key in ("low", "high"))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(description["nvec"], start=description["start"])
        case "MultiBinary":
            return spaces.MultiBinary(description["n"])
        case "Dict":  # a list of pairs, since Gymnasium sorts a mapping's keys
            items = description["spaces"].items()
            return spaces.Dict([(key, deserialize_space(value)) for key, value in items])
        case "Tuple":
            return spaces.Tuple(map(deserialize_space, description["spaces"]))
    raise ValueError(f"unknown space type {description['type']!r}")


def get_subspaces(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    """Return a Dict's or a Tuple's subspaces by key or index, or None for any other space."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return dict(space) if isinstance(space, spaces.Dict) else None


def flatten_batch(space: spaces.Space, batch: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """Apply `gymnasium.spaces.flatten` to arrays or tensors with any leading axes."""
    if subspaces := get_subspaces(space):
        return torch.cat([flatten_batch(x, batch[key], dtype) for key, x in subspaces.items()], -1)
    values = torch.as_tensor(batch)
    values = values.reshape(*values.shape[: values.ndim - len(space.shape or ())], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = get_category_ranges(space)
        indices = (x.long() - start for x, start in zip(values.unbind(-1), starts, strict=True))
        values = torch.cat(list(map(functional.one_hot, indices, counts)), -1)
    return values.to(dtype)


def unflatten_batch(space: spaces.Space, flat: Tensor) -> Any:
    """Invert `flatten_batch`. Each tensor gets the dtype of its space."""
    if subspaces := get_subspaces(space):
        parts = flat.split([spaces.flatdim(x) for x in subspaces.values()], -1)
        values = map(unflatten_batch, subspaces.values(), parts)
        is_tuple = isinstance(space, spaces.Tuple)
        return tuple(values) if is_tuple else dict(zip(subspaces, values, strict=True))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = get_category_ranges(space)
        pairs = zip(flat.split(counts, -1), starts, strict=True)
        flat = torch.stack([one_hot.argmax(-1) + start for one_hot, start in pairs], -1)
    dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
    return flat.reshape((*flat.shape[:-1], *(space.shape or ()))).to(dtype)


def get_category_ranges(space: spaces.Space) -> tuple[list[int], list[int]]:
    """Return the category count and the first value of each component of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        size = spaces.flatdim(space)
        return [2] * size, [0] * size
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(counts).tolist(), np.ravel(space.start).tolist()
