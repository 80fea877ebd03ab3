"""Conversion of fields to tensors, and checks of their shapes and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FLAGS = ("terminated", "truncated")


class RowError(ValueError):
    """An invalid value. A reader uses the attributes to name the file's own column and line."""

    def __init__(self, field: str, row: int, cause: str, component: int | None = None) -> None:
        super().__init__(field, row, cause, component)
        self.field, self.row, self.cause, self.component = field, row, cause, component

    def __str__(self) -> str:
        column = "" if self.component is None else f", column {self.component}"
        return f"{self.field} is {self.cause} in row {self.row}{column}"


def to_tensor(name: str, value: Any) -> Tensor:
    """Convert `value` to a tensor, which shares its memory where it can."""
    if isinstance(value, Tensor):
        return value
    try:
        array = np.asarray(value)
        # torch rejects negative strides and other byte orders, and warns about read-only arrays.
        dtype = array.dtype.newbyteorder("=")
        wide_unsigned = dtype.kind == "u" and dtype.itemsize > 1  # few torch operations support it
        if dtype.kind == "c" or (dtype == np.uint64 and (array >= 2**63).any()):
            raise ValueError(f"its {dtype} values fit neither float64 nor int64")
        return torch.from_numpy(np.require(array, np.int64 if wide_unsigned else dtype, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Convert `tensor` to NumPy without rounding. NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def check_shapes(fields: Mapping[str, Tensor]) -> None:
    """Raise `ValueError` for a field whose shape does not match that of `obs`."""
    shape = list(fields["obs"].shape)
    if not shape:
        raise ValueError("obs must have one row per transition, got a single number")
    for name, field in fields.items():
        shapes = {"obs": shape, "next_obs": shape, "action": [shape[0], *field.shape[1:]]}
        if list(field.shape) != (expected := shapes.get(name, shape[:1])):
            raise ValueError(
                f"{name} has shape {list(field.shape)}, but obs of shape {shape} needs {expected}"
            )


def check_values(fields: Mapping[str, Tensor]) -> None:
    """Raise `RowError` for the first value that is invalid for its field."""
    for name, field in fields.items():
        if name in FLAGS:
            if field.dtype != torch.bool:
                check_rows(name, (field != 0) & (field != 1), "neither true nor false")
        elif not has_finite_sum(field):
            check_rows(name, ~field.isfinite(), "not finite")
        if name == "rho":
            check_rows(name, field < 0, "negative")
        if name == "prob":
            check_rows(name, field <= 0, "not above 0")


def has_finite_sum(field: Tensor) -> bool:
    """Return True only if every value is finite. Unlike `isfinite`, this allocates no mask."""
    return not field.is_floating_point() or bool(field.sum().isfinite())


def check_rows(name: str, invalid: Any, cause: str) -> None:
    """Raise `RowError` for the first true entry of the array or tensor `invalid`."""
    if invalid.any():
        invalid = torch.as_tensor(invalid)
        row, component = divmod(int(invalid.flatten().byte().argmax()), invalid[0].numel())
        raise RowError(name, row, cause, component if invalid.ndim > 1 else None)
