"""The follow-on trace of parallel streams, over blocks of time steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdtorch import rules


class FollowOnTrace(nn.Module):
    """Compute F_t = i_t + γ_t ρ_{t−1} F_{t−1} for each stream, continuing from call to call.

    Args:
        shape: the shape of one time step, with one entry per stream.
        dtype: that of the state and the result; float32 or float64 on the CPU.

    Attributes:
        trace_state: [3, *shape]: F, the discount and ρ of each stream's previous step. Zeros start
            a new episode.

    >>> FollowOnTrace()(discount=torch.tensor([0.5, 0.5]), rho=torch.tensor([2.0, 0.0])).tolist()
    [1.0, 2.0]
    """

    trace_state: Tensor

    def __init__(self, shape: Sequence[int] = (), dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("trace_state", torch.zeros(3, *shape, dtype=dtype))

    @torch.no_grad()
    def forward(
        self, discount: Tensor, rho: Tensor | float = 1.0, interest: Tensor | float = 1.0
    ) -> Tensor:
        """Advance every stream by a block of steps.

        Args:
            discount: [steps, *shape]: that of the transition out of S_t, and 0 wherever an episode
                ends, by termination or truncation.
            rho, interest: numbers, or tensors of the same shape.

        Returns:
            F_t as [steps, *shape], with no gradient.

        Raises:
            ValueError: if a shape does not match.
        """
        state = self.trace_state
        shape = (*discount.shape[:1], *state.shape[1:])
        inputs = []
        for name, value in {"discount": discount, "rho": rho, "interest": interest}.items():
            if not isinstance(value, Tensor):
                value = state.new_full((), value).expand(shape)
            if value.shape != shape or not value.ndim:
                raise ValueError(
                    f"{name} has shape {list(value.shape)}, expected "
                    f"{[len(discount) if discount.ndim else 1, *state.shape[1:]]}"
                )
            inputs.append(value.to(state.dtype))
        discount, rho, interest = inputs
        if not len(discount):
            return state.new_empty(shape)
        trace = (_scan_sequentially if state.is_cpu else _scan_in_parallel)(state, *inputs)
        torch.stack([trace[-1], discount[-1], rho[-1]], out=state)
        return trace


def _scan_in_parallel(state: Tensor, discount: Tensor, rho: Tensor, interest: Tensor) -> Tensor:
    """Compute the trace in log2(steps) passes, each of which doubles the span summed so far."""
    trace = torch.cat([state[:1], interest])
    decay = torch.cat([torch.zeros_like(state[:1]), state[1:2] * state[2:], (discount * rho)[:-1]])
    span = 1
    while span < len(trace):
        trace[span:] = rules.compute_follow_on(trace[:-span], trace[span:], decay[span:], 1.0)
        decay[span:] = decay[span:] * decay[:-span]
        span *= 2
    return trace[1:]


def _scan_sequentially(state: Tensor, *inputs: Tensor) -> Tensor:
    """Compute the trace step by step, so that it does not depend on the block size."""
    trace = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)
    stream_count = math.prod(state.shape[1:])
    arrays = [x.detach().reshape(len(x), stream_count).numpy() for x in (state, *inputs, trace)]
    _compile_scan(arrays[0].dtype)(*arrays)
    return trace


def _scan(state: Any, discount: Any, rho: Any, interest: Any, trace: Any) -> None:
    for i in range(trace.shape[1]):
        trace[0, i] = rules.compute_follow_on(state[0, i], interest[0, i], state[1, i], state[2, i])
    for t in range(1, len(trace)):
        for i in range(trace.shape[1]):
            trace[t, i] = rules.compute_follow_on(
                trace[t - 1, i], interest[t, i], discount[t - 1, i], rho[t - 1, i]
            )


@functools.cache
def _compile_scan(dtype: Any) -> Callable[..., None]:
    import numba  # deferred, so that importing tdtorch.nn does not load it

    from tdtorch._utils import jit

    jit.register_callee(rules.compute_follow_on)
    array = numba.types.Array(numba.from_dtype(dtype), 2, "A")
    # Without fast math, a stream's rounding is the same in vectorized and scalar iterations.
    return jit.kernel(_scan, (array,) * 5, dependencies=[rules], fast_math=False)
