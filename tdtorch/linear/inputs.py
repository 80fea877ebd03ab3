"""Validation of a caller's feature tables, settings and streams, and their conversion to arrays."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdtorch import optim
from tdtorch._utils import validation

Array = NDArray[Any]

_UNBOUNDED = (-math.inf, math.inf)
_RANGES = {
    **dict.fromkeys(("discount", "truncated"), (0.0, 1.0)),
    **dict.fromkeys(("rho", "interest", "next_interest", "schedule"), (0.0, math.inf)),
}


def to_array(name: str, value: Any) -> Array:
    """Return `value` as a numeric array on the host, without a copy where possible."""
    result = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    if result.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, got {result.dtype}")
    return result


def validate_table(features: Any) -> Array:
    """Return a copy of `features` [states, d], in float64 unless it is float32."""
    table = to_array("features", features)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"features must be a table [states, d], got shape {list(table.shape)}")
    _check_range("features", table, *_UNBOUNDED)
    # torch aligns its memory to cache lines and NumPy does not, which slows long rows.
    dtype = torch.float32 if table.dtype == np.float32 else torch.float64
    copy = torch.empty(table.shape, dtype=dtype, device="cpu").numpy()
    copy[:] = table
    return copy


def resolve_settings(optimizer: type[optim.TDOptimizer], **given: Any) -> dict[str, list[float]]:
    """Return a list of values for each setting that `optimizer` has, with its defaults."""
    defaults = {"lr": given["lr"], "weight_decay": 0.0, "radius": None}
    if issubclass(optimizer, optim.GradientOptimizer):
        defaults["secondary_lr"] = given["lr"]
        defaults["secondary_decay"] = optimizer.default_secondary_decay
    if issubclass(optimizer, optim.TDLambda):
        defaults["lam"] = optimizer.default_lam
    columns = {}
    for name, value in given.items():
        if value is not None and name not in defaults:
            raise ValueError(f"{optimizer.__name__} has no setting {name}")
        if (value := defaults.get(name) if value is None else value) is None and name != "lr":
            continue
        column = to_array(name, value)
        if column.ndim > 1 or not column.size:
            raise ValueError(f"{name} must be a number or a list, got shape {list(column.shape)}")
        maximum = 1 if name == "lam" else math.inf
        columns[name] = [validation.validate_float(name, x, maximum=maximum) for x in column.flat]
    lengths = {name: len(column) for name, column in columns.items() if len(column) > 1}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the lists of settings must have one length, got {lengths}")
    return columns


def get_stream_shape(name: str, stream: Any, seed_count: int) -> tuple[int, ...]:
    """Return the shape [seeds, steps] of `stream`, which the other streams must match."""
    shape = to_array(name, stream).shape
    if len(shape) != 2 or shape[0] != seed_count:
        raise ValueError(f"{name} has shape {list(shape)}, but must be [{seed_count} seeds, steps]")
    return shape


def validate_indices(shape: tuple[int, ...], row_count: int, **streams: Any) -> list[Array]:
    """Return each stream as indices into a table with `row_count` rows."""
    arrays = []
    for name, stream in streams.items():
        indices = _validate_shape(name, stream, shape)
        if indices.dtype.kind not in "iu" and indices.size:
            raise ValueError(f"{name} must hold integer row indices, got {indices.dtype}")
        _check_range(name, indices, 0, row_count - 1)
        arrays.append(indices)
    return arrays


def validate_features(seed_count: int, d: int, dtype: Any, **streams: Any) -> list[Array]:
    """Return each stream as features [seeds, steps, d]."""
    shapes = {name: to_array(name, stream).shape for name, stream in streams.items()}
    first_shape = next(iter(shapes.values()))
    for name, shape in shapes.items():
        if shape != (seed_count, *first_shape[1:2], d) or len(shape) != 3:
            raise ValueError(
                f"{name} has shape {list(shape)}, but must be "
                f"[{seed_count} seeds, steps, {d} features]"
            )
    return validate_streams(first_shape, dtype, **streams)


def validate_streams(shape: tuple[int, ...], dtype: Any, **streams: Any) -> list[Array]:
    """Return each stream in `dtype`, if it is finite and within the range for its name."""
    arrays = []
    for name, stream in streams.items():
        arrays.append(_validate_shape(name, stream, shape).astype(dtype, copy=False))
        _check_range(name, arrays[-1], *_RANGES.get(name, _UNBOUNDED))
    return arrays


def _validate_shape(name: str, stream: Any, shape: tuple[int, ...]) -> Array:
    values = to_array(name, stream)
    if values.ndim and values.shape != shape:
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but the streams have shape {list(shape)}; "
            "they must match, since nothing is broadcast"
        )
    return values


def _check_range(name: str, values: Array, low: float, high: float) -> None:
    """Raise `ValueError` for the first entry that is not finite or lies outside [low, high]."""
    if not values.size:
        return
    if low == 0 and values.itemsize >= 4 and values.dtype.isnative:
        # As unsigned integers, negative numbers and NaN come after all others: one pass finds them.
        unsigned = np.dtype(f"u{values.itemsize}")
        limit = high if high < math.inf else np.finfo(values.dtype).max
        if values.view(unsigned).max() <= np.array(limit, values.dtype).view(unsigned):
            return
    # Two fast reductions cover valid input, since a NaN propagates to both.
    minimum, maximum = float(values.min()), float(values.max())
    if not (low <= minimum <= maximum <= high and math.isfinite(minimum) and maximum < math.inf):
        is_valid = np.isfinite(values) & (low <= values) & (values <= high)
        index = np.argwhere(~np.atleast_1d(is_valid))[0].tolist()[: values.ndim]
        expected = "finite" if low == -math.inf else f"finite and within [{low:g}, {high:g}]"
        raise ValueError(f"{name}{index or ''} is {values[tuple(index)]}, but must be {expected}")
