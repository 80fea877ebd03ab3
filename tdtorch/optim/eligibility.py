"""Eligibility traces under autograd: one per stream, and a loss that applies their weighted sum."""

from typing import Any

import torch
from torch import Tensor

from tdtorch._utils.rows import PerRow, get_compute_dtype
from tdtorch.optim.stream_gradients import compute_stream_gradients
from tdtorch.optim.surrogate import count_member_rows


class StreamLayout:
    """Operations on the traces of the streams in `output`.

    A trace is [streams, *parameter], or has the parameter's shape for a single stream. A *column*
    has one entry per stream and member, in the order of a trace's leading axes.
    """

    def __init__(self, output: Tensor, population: bool) -> None:
        self.stream_count = count_member_rows(output, population)
        self._population = population
        self._member_shape = (output.shape[0],) if population else ()
        self._stream_shape = (self.stream_count,) if self.stream_count > 1 else ()

    def advance_traces(
        self,
        traces: list[Tensor] | None,
        output: Tensor,
        params: list[Tensor],
        decay: PerRow,
        gain: PerRow,
    ) -> list[Tensor]:
        """Compute decay · e + gain · ∇output, in place if there are `traces` already."""
        # Not an expanded view: a sparse gradient built from one loses its values in `to_dense`.
        fill: Any = Tensor.copy_ if isinstance(gain, Tensor) else Tensor.fill_
        gain = fill(torch.empty_like(output), gain)
        gradients = compute_stream_gradients(
            output, gain, params, self.stream_count, self._population
        )
        if traces is None:
            layout = torch.contiguous_format
            return [x.to(get_compute_dtype(x), copy=True, memory_format=layout) for x in gradients]
        if [x.shape for x in traces] != [x.shape for x in gradients]:
            raise ValueError("the traces belong to other parameters; call reset() after a change")
        if not isinstance(decay, Tensor):
            for trace, gradient in zip(traces, gradients, strict=True):
                torch.add(gradient, trace, alpha=decay, out=trace)
            return traces
        column = self.to_column(decay)
        for trace, gradient in zip(traces, gradients, strict=True):
            torch.addcmul(gradient, trace, align_column(column, trace), out=trace)
        return traces

    def sum_traces(self, traces: list[Tensor], column: Tensor) -> list[Tensor]:
        """Compute Σ column · e over the streams, per parameter."""
        if not self._stream_shape:
            return [trace * align_column(column, trace) for trace in traces]
        rows = column.reshape(self.stream_count, 1, -1).permute(2, 1, 0)
        sums = []
        for trace in traces:
            total = trace.new_empty(trace.shape[1:])
            per_member = trace.reshape(self.stream_count, len(rows), -1).transpose(0, 1)
            # With `out`, autocast leaves the product in full precision.
            torch.bmm(rows.to(trace.dtype), per_member, out=total.view(len(rows), 1, -1))
            sums.append(total)
        return sums

    def compute_norms(self, traces: list[Tensor]) -> Tensor:
        """Compute the column of L1 norms, over all the given traces."""
        shape = (*self._stream_shape, *self._member_shape, -1)
        # `abs` and `sum` are vectorized on the CPU, unlike the norm's own kernel.
        return torch.cat([trace.view(shape) for trace in traces], -1).abs_().sum(-1)

    def average_streams(self, column: Tensor) -> Tensor:
        """Return the mean over streams, which has one entry per member."""
        return column.mean(0) if self._stream_shape else column

    def to_column(self, rows: Tensor) -> Tensor:
        """Return one entry per prediction as a column."""
        if rows.ndim and rows.shape != (shape := (*self._member_shape, *self._stream_shape)):
            rows = rows.reshape(shape)
        return rows.T if rows.ndim == 2 else rows


def align_column(column: Tensor, tensor: Tensor) -> Tensor:
    """Append axes to `column`, so that it broadcasts over the trailing axes of `tensor`."""
    return column.view(*column.shape, *[1] * (tensor.ndim - column.ndim)) if column.ndim else column


class AttachGradients(torch.autograd.Function):
    """`apply(loss, gradients, *params)` is `loss`, with those gradients added for those params."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return scale, None, *torch._foreach_mul(ctx.gradients, scale)
