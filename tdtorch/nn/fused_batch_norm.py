"""relu(batch_norm(x)) on the CPU, for x [channels, rows], in one pass over each channel.

torch's kernel takes seven times as long, which is a quarter of a narrow network's update.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils.jit import kernel

_EPSILON = 1e-5  # as in nn.BatchNorm1d


@kernel
def _forward(
    x: Any, scale: Any, shift: Any, running_mean: Any, running_var: Any, momentum: float
) -> Any:
    """Return the output, and each channel's mean and 1 / std. `momentum` is 0 in evaluation."""
    channel_count, row_count = x.shape
    cast = x.dtype.type
    output, statistics = np.empty_like(x), np.empty((2, channel_count), x.dtype)
    for c in range(channel_count):
        mean, variance = running_mean[c], running_var[c]
        if momentum:
            mean, variance = cast(0), cast(0)
            for r in range(row_count):
                mean += x[c, r]
            mean /= cast(row_count)
            for r in range(row_count):
                variance += (x[c, r] - mean) * (x[c, r] - mean)
            running_mean[c] += momentum * (mean - running_mean[c])
            running_var[c] += momentum * (variance / (row_count - 1) - running_var[c])
            variance /= cast(row_count)
        inverse_std = cast(1) / np.sqrt(variance + cast(_EPSILON))
        statistics[0, c], statistics[1, c] = mean, inverse_std
        factor, offset = scale[c] * inverse_std, shift[c]
        for r in range(row_count):
            value = (x[c, r] - mean) * factor + offset
            output[c, r] = cast(0) if value < 0 else value  # NaN passes, as in torch
    return output, statistics


@kernel
def _backward(grad: Any, x: Any, output: Any, scale: Any, statistics: Any, training: bool) -> Any:
    channel_count, row_count = x.shape
    cast = x.dtype.type
    input_grad, scale_grad, shift_grad = (
        np.empty_like(x),
        np.empty_like(scale),
        np.empty_like(scale),
    )
    for c in range(channel_count):
        mean, inverse_std = statistics[0, c], statistics[1, c]
        total, projection = cast(0), cast(0)
        for r in range(row_count):
            masked_grad = grad[c, r] * cast(output[c, r] > 0)
            total += masked_grad
            projection += masked_grad * (x[c, r] - mean)
        scale_grad[c], shift_grad[c] = projection * inverse_std, total
        weight = cast(training) / cast(row_count)  # of the gradient through the batch's statistics
        offset, slope = weight * total, weight * projection * inverse_std * inverse_std
        factor = scale[c] * inverse_std
        for r in range(row_count):
            masked_grad = grad[c, r] * cast(output[c, r] > 0)
            input_grad[c, r] = (masked_grad - offset - slope * (x[c, r] - mean)) * factor
    return input_grad, scale_grad, shift_grad


class BatchNormReLU(torch.autograd.Function):
    """`apply(x, scale, shift, running_mean, running_var, momentum)`; x is [members, n, rows]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        *channels, momentum = arguments
        inputs = x.numpy().reshape(-1, x.shape[-1])
        scale, *others = (channel.numpy().reshape(-1) for channel in channels)
        output, statistics = _forward(inputs, scale, *others, momentum)
        ctx.arguments = inputs, output, scale, statistics, momentum > 0
        return torch.from_numpy(output.reshape(x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = grad.contiguous().numpy().reshape(-1, grad.shape[-1])
        shapes = grad.shape, grad.shape[:2], grad.shape[:2]
        gradients = map(np.reshape, _backward(rows, *ctx.arguments), shapes)
        return *map(torch.from_numpy, gradients), None, None, None
