"""The recursion behind the multi-step targets, x_t = a_t + c_t x_{t+1}.

Ordinary CPU tensors take one pass of a compiled loop. On other devices, and under `torch.compile`
or `torch.func`, a parallel scan takes O(log T) operations. Both use O(T) memory. Where c_t is 0,
x_t does not depend on later rows, even if those are NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from tdtorch import rules
from tdtorch._utils.rows import PerRow, apply_weight, expand_rows, mask_terminal_values


def accumulate_td_errors(
    transition: Sequence[Any], error_weight: PerRow, trace_weight: PerRow, truncated: Tensor | bool
) -> Tensor:
    """Compute D_t = error_weight_t δ_t + trace_weight_t γ_t D_{t+1}, cut at truncated rows.

    Args:
        transition: the validated value, next value, reward and discount.
    """
    inputs = *transition, error_weight, trace_weight, truncated
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if not needs_gradient and _is_host_data(tensors):
        return _run_kernel(tensors[0].shape, *inputs)
    value, next_value, reward, discount = transition
    next_value = mask_terminal_values(next_value, discount)
    error = apply_weight(rules.compute_td_error(value, next_value, reward, discount), error_weight)
    decay = expand_rows(discount * trace_weight, error)
    if truncated is not False:
        decay = decay * 0.0 if truncated is True else torch.where(truncated, 0.0, decay)
    return scan_backward(error, decay)


def scan_backward(offset: Tensor, decay: Tensor) -> Tensor:
    """Compute x_t = offset_t + decay_t x_{t+1}, with 0 after the last row."""
    if not _is_host_data([offset, decay]):
        return _scan_in_parallel(offset, decay)
    if torch.is_grad_enabled() and (offset.requires_grad or decay.requires_grad):
        return _SequentialScan.apply(offset, decay)
    return _run_kernel(offset.shape, 0.0, 0.0, offset, decay, 1.0, 1.0, False)


def scan_forward(offset: Tensor, decay: Tensor) -> Tensor:
    """Compute y_t = offset_t + decay_{t−1} y_{t−1}, which is the transpose of `scan_backward`."""
    return scan_backward(offset.flip(0), decay.flip(0).roll(-1, 0)).flip(0)


class _SequentialScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offset: Tensor, decay: Tensor) -> Tensor:
        result = scan_backward(offset, decay)
        # The result is saved only if needed, so that callers may modify it in place otherwise.
        ctx.save_for_backward(decay, result if ctx.needs_input_grad[1] else None)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        decay, result = ctx.saved_tensors
        gradient = scan_forward(gradient, decay)
        if result is None:
            return gradient, None
        return gradient, _multiply_unless_zero(gradient, _shift_backward(result))


def _scan_in_parallel(offset: Tensor, decay: Tensor) -> Tensor:
    """Merge pairs of rows, solve that half-length problem for the even rows, then the odd ones."""
    length = len(offset)
    if length == 1:
        return offset
    if length % 2:
        offset, decay = (torch.cat([x, torch.zeros_like(x[:1])]) for x in (offset, decay))
    even_offset, odd_offset = offset[::2], offset[1::2]
    even_decay, odd_decay = decay[::2], decay[1::2]
    even = _scan_in_parallel(
        even_offset + _multiply_unless_zero(even_decay, odd_offset),
        _multiply_unless_zero(even_decay, odd_decay),
    )
    odd = odd_offset + _multiply_unless_zero(odd_decay, _shift_backward(even))
    result = torch.stack([even, odd], 1).reshape(offset.shape)
    return result[:-1] if length % 2 else result


def _shift_backward(rows: Tensor) -> Tensor:
    return torch.cat([rows[1:], torch.zeros_like(rows[:1])])


def _multiply_unless_zero(factor: Tensor, other: Tensor) -> Tensor:
    """Multiply with 0 · NaN = 0, keeping the derivative in `factor` wherever `other` is finite."""
    return factor * torch.where(factor == 0, other.nan_to_num(0.0, 0.0, 0.0), other)


def _is_host_data(tensors: list[Tensor]) -> bool:
    """Check that NumPy can view the tensors, and that no tracer or transform must see the work."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    ) and all(
        x.is_cpu and type(x) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(x)
        for x in tensors
    )


def _run_kernel(shape: torch.Size, *inputs: Any) -> Tensor:
    arrays = [x.numpy(force=True) if isinstance(x, Tensor) else x for x in inputs]
    is_double = any(type(x) is np.ndarray and x.ndim and x.itemsize == 8 for x in arrays)
    dtype = np.float64 if is_double else np.float32
    # NumPy, unlike torch, asks for huge pages, whose first write is several times faster.
    result = np.empty(shape, dtype)
    table = result.reshape(shape[0], -1)
    _compile_kernel()(
        *(_to_table(x, dtype, table.shape) for x in arrays[:-1]),
        _to_table(arrays[-1], np.bool_, table.shape).view(np.uint8),
        table,
    )
    return torch.from_numpy(result)


def _to_table(array: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Return [T, N], or a single row for a scalar, so that one compiled loop serves both."""
    if type(array) is np.ndarray and array.ndim:
        return np.ascontiguousarray(array, dtype).reshape(shape)
    return _create_constant_row(float(array), shape[1], dtype)


@functools.lru_cache(maxsize=16)
def _create_constant_row(value: float, length: int, dtype: Any) -> Any:
    return np.full((1, length), value, dtype)


def _accumulate(
    value: Any,
    next_value: Any,
    reward: Any,
    discount: Any,
    error_weight: Any,
    trace_weight: Any,
    truncated: Any,
    result: Any,
) -> None:
    zero = result.dtype.type(0)
    total = np.zeros(result.shape[1], result.dtype)
    for t in range(len(result) - 1, -1, -1):
        values, next_values = _get_row(value, t), _get_row(next_value, t)
        rewards, discounts = _get_row(reward, t), _get_row(discount, t)
        error_weights, trace_weights = _get_row(error_weight, t), _get_row(trace_weight, t)
        is_truncated, output = _get_row(truncated, t), result[t]
        for i in range(len(total)):
            bootstrap, decay = next_values[i], discounts[i] * trace_weights[i]
            bootstrap = zero if discounts[i] == 0 else bootstrap
            error = rules.compute_td_error(values[i], bootstrap, rewards[i], discounts[i])
            later = decay * total[i]
            is_cut = (decay == 0) | (is_truncated[i] != 0)
            total[i] = error_weights[i] * error + (zero if is_cut else later)
        for i in range(len(total)):  # a loop with two outputs would not be vectorized
            output[i] = total[i]


def _get_row(table: Any, index: int) -> Any:
    return table[min(index, len(table) - 1)]


@functools.cache
def _compile_kernel() -> Callable[..., None]:
    from tdtorch._utils import jit  # deferred, so that importing the optimizers loads no numba

    jit.register_callee(rules.compute_td_error)
    jit.register_callee(_get_row)
    # Without fast math, a column's rounding is the same in vectorized and scalar iterations.
    return jit.kernel(_accumulate, dependencies=[rules], fast_math=False)
