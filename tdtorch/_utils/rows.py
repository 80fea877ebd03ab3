"""Validation and arithmetic of per-row arguments, which are tensors of one shape or numbers.

Tensors' values are never read, since that would synchronize a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

PerRow = Tensor | float  # one entry per prediction, or one number for all
_RANGES = {"discount": (0.0, 1.0), "lam": (0.0, 1.0), "rho": (0.0, math.inf)}


def validate_rows(**arguments: Any) -> list[Any]:
    """Return the arguments, after checking that each is a scalar or has the first one's shape.

    Tensors are promoted to at least the first one's compute dtype.
    """
    first_name, first = next(iter(arguments.items()))
    if not isinstance(first, Tensor):
        raise TypeError(f"{first_name} must be a tensor, got {type(first).__name__}")
    shape, dtype = first.shape, get_compute_dtype(first)
    if 0 in shape:
        raise ValueError(f"{first_name} has shape {list(shape)}: the batch is empty")
    result = []
    for name, argument in arguments.items():
        if isinstance(argument, (float, int)):
            if name in _RANGES and not _RANGES[name][0] <= argument <= _RANGES[name][1]:
                raise ValueError(f"{name} must lie in {list(_RANGES[name])}, got {argument}")
            argument = float(argument)  # a NumPy scalar in a trace would not load as weights only
        else:
            if argument is None:
                raise TypeError(f"{name} must be a tensor or a number, got None")
            if not isinstance(argument, Tensor):
                argument = torch.as_tensor(argument, dtype=dtype, device=first.device)
            # A prediction with no axes beside a batch is a mistaken reduction, not a constant.
            if argument.shape != shape and (
                argument.ndim or (argument.requires_grad and name not in _RANGES)
            ):
                raise _build_shape_error(name, argument, first_name, first)
            if argument.dtype != dtype or not argument.ndim:
                argument = argument.to(first.device, torch.promote_types(argument.dtype, dtype))
        result.append(argument)
    return result


def validate_flags(name: str, flags: Any, reference_name: str, reference: Tensor) -> Tensor | bool:
    """Return `flags` as a bool, or as a boolean tensor with the shape of `reference`."""
    if isinstance(flags, (bool, int, float)):
        return bool(flags)
    if flags is None:
        raise TypeError(f"{name} must be a tensor or a bool, got None")
    flags = torch.as_tensor(flags, dtype=torch.bool, device=reference.device)
    if flags.ndim and flags.shape != reference.shape:
        raise _build_shape_error(name, flags, reference_name, reference)
    return flags if flags.ndim else flags.expand_as(reference)


def _build_shape_error(
    name: str, argument: Tensor, reference_name: str, reference: Tensor
) -> ValueError:
    return ValueError(
        f"{name} has shape {list(argument.shape)}, but {reference_name} has shape "
        f"{list(reference.shape)}; they must match, since nothing is broadcast"
    )


def get_compute_dtype(prediction: Tensor) -> torch.dtype:
    """Return float64 or float32: a TD error is a small difference of large values."""
    return torch.float64 if prediction.dtype == torch.float64 else torch.float32


def expand_rows(argument: PerRow, reference: Tensor) -> Tensor:
    """Return `argument` as a tensor with the shape of `reference`, with no copy from the host."""
    if not isinstance(argument, Tensor):
        argument = reference.new_full((), argument)
    return argument if argument.shape == reference.shape else argument.expand_as(reference)


def mask_terminal_values(next_value: PerRow, discount: PerRow) -> PerRow:
    """Return `next_value` with 0 where `discount` is 0: it may be NaN there, and 0 · NaN is NaN."""
    if isinstance(discount, Tensor):
        if not isinstance(next_value, Tensor):
            next_value = torch.full_like(discount, next_value)
        return next_value.masked_fill(discount.logical_not(), 0.0)
    if discount:
        return next_value
    # Masked, not replaced: DDP and weight decay skip a parameter that leaves the graph.
    return next_value.clone().zero_() if isinstance(next_value, Tensor) else 0.0


def apply_weight(term: Any, weight: PerRow) -> Any:
    """Return `term` · `weight`, with no tensor operation for the default weight of 1."""
    return term * weight if isinstance(weight, Tensor) or weight != 1 else term
