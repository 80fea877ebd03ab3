"""Logs that are stored as named arrays: mappings, .npz files and flat HDF5 files."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from tdtorch._utils.spaces import deserialize_space
from tdtorch.data.observations import flatten_observations, infer_space, is_nested
from tdtorch.data.readers.columns import LABEL_FIELDS, VECTOR_FIELDS, assign_columns, parse_name
from tdtorch.data.readers.raw_log import Array, RawLog, check_available_memory, combine_columns
from tdtorch.data.validation import to_array, to_tensor

_MAX_DEPTH = 8  # HDF5 links can form a cycle
_TIME_LIMIT_KEY = "TimeLimit.truncated"


def read_mapping(mapping: Any, log_prob: str | None) -> RawLog:
    """Read nested arrays, tensors or HDF5 datasets. Those in memory are not copied."""
    values = flatten_names(mapping)
    columns = assign_columns(values, log_prob)
    log = RawLog({}, columns, observation_space=values.get("observation_space"))
    read_arrays(log, values)
    if {"pos", "full"} <= values.keys() and not values["full"]:  # a Stable-Baselines3 buffer
        log.arrays = {
            field: x[: int(values["pos"])] if x.ndim else x for field, x in log.arrays.items()
        }
    return log


def flatten_names(mapping: Any, prefix: str = "") -> dict[str, Any]:
    """Return the values by path, as `next/reward`. A nested observation stays one value."""
    values = {}
    for key in mapping.keys():  # noqa: SIM118 (Tianshou's Batch iterates over rows)
        name = prefix + ("/".join(map(str, key)) if isinstance(key, tuple) else str(key))
        value, meaning = mapping[key], parse_name(name)
        is_vector = meaning.field in VECTOR_FIELDS and meaning.component is None
        if hasattr(value, "keys") and not hasattr(value, "dtypes") and name != "observation_space":
            if is_vector:
                values[name] = _to_dict(value)
            elif name.count("/") < _MAX_DEPTH:
                values |= flatten_names(value, f"{name}/")
        elif name in ("info", "infos") and isinstance(value, list | tuple | np.ndarray):
            infos = [x if isinstance(x, Mapping) else {} for x in np.atleast_1d(value)]
            if any(_TIME_LIMIT_KEY in x for x in infos):
                values[f"{name}/{_TIME_LIMIT_KEY}"] = [x.get(_TIME_LIMIT_KEY, False) for x in infos]
        else:
            values[name] = value
    return values


def _to_dict(value: Any, depth: int = 0) -> Any:
    if not hasattr(value, "keys") or hasattr(value, "dtypes") or depth == _MAX_DEPTH:
        return value
    return {key: _to_dict(value[key], depth + 1) for key in value.keys()}  # noqa: SIM118


def read_arrays(log: RawLog, values: Mapping[str, Any]) -> None:
    """Fill `log.arrays` from the `values` that `log.columns` names."""
    used = [values[name] for names in log.columns.values() for name in names]
    if byte_count := _count_unread_bytes(used):
        check_available_memory(byte_count)
    for field, names in log.columns.items():
        parts = [_convert_value(log, field, name, values[name]) for name in names]
        log.arrays[field] = combine_columns(field, names, parts)


def _count_unread_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_count_unread_bytes, value.values()))
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return sum(map(_count_unread_bytes, value))
    return value.nbytes if hasattr(value, "read_direct") else 0  # an h5py dataset


def _convert_value(log: RawLog, field: str, name: str, value: Any) -> Array:
    if field in ("obs", "next_obs") and is_nested(value, log.observation_space):
        if log.observation_space is None:
            log.observation_space = infer_space(name, value)
        value = flatten_observations(name, value, log.observation_space)
    elif isinstance(value, Mapping):
        raise ValueError(f"{name} holds several arrays; join them into one vector per row")
    elif field in (*LABEL_FIELDS, "counter") and not torch.is_tensor(value):
        value = np.asarray(value)
        if field == "counter":  # it is ignored unless it counts steps
            value = value if value.dtype.kind in "iuf" else np.zeros(value.shape)
        elif value.dtype.kind not in "if":
            value = np.unique(value.astype(str), return_inverse=True)[1].reshape(value.shape)
    return to_array(to_tensor(name, value))


def read_npz(path: Path, log_prob: str | None) -> RawLog:
    """Read an .npz file. The headers come first, since a small file can declare a huge array."""
    with report_damage("an .npz file"):
        archive = zipfile.ZipFile(path)
    values = {}
    with archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        names = [name for group in assign_columns(members, log_prob).values() for name in group]
        names += members.keys() & {"observation_space", "pos", "full"}
        with report_damage("an .npz file"):
            byte_count = sum(_get_declared_bytes(archive, members[name]) for name in names)
        check_available_memory(byte_count)
        for name in names:
            try:
                with archive.open(members[name]) as file:
                    values[name] = npy.read_array(file, allow_pickle=False)
                if name == "observation_space":
                    values[name] = _parse_space(values[name].item())
            except Exception as error:  # zipfile and NumPy raise many types for damaged data
                raise ValueError(f"{name} cannot be read: {error}") from None
    return read_mapping(values, log_prob)


def _parse_space(text: str) -> Any:
    def check_shape(description: dict[str, Any]) -> dict[str, Any]:
        if description.get("type") == "Box":  # its bounds are allocated at full size
            check_available_memory(16 * math.prod(description["shape"]))
        return description

    return deserialize_space(json.loads(text, object_hook=check_shape))


def _get_declared_bytes(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return abs(math.prod(shape)) * dtype.itemsize


@contextmanager
def report_damage(description: str, passed: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Convert a library's errors, except those of the types `passed`, to one `ValueError`."""
    try:
        yield
    except Exception as error:  # parsers raise many types for damaged data
        if isinstance(error, (MemoryError, PermissionError, *passed)):
            raise
        cause = str(error)[:200] or type(error).__name__
        raise ValueError(f"it is truncated, damaged or not {description} ({cause})") from None


def import_h5py() -> Any:
    """Return the h5py module, or raise `ValueError` with the reason that it is missing."""
    try:
        import h5py
    except ImportError:
        raise ValueError(
            "reading HDF5 requires h5py, which is not installed. It has no wheel for Python 3.15: "
            "use Python 3.14, or save the logs as .npz or .parquet"
        ) from None
    return h5py
