"""Fused CPU kernels for the operations between a population's matrix products.

For narrow layers, torch's bias copy, LayerNorm, ReLU and one-column products cost more than the
matrix products. Each row executes the same instructions at any index, so a member's results do not
depend on the other members.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils.jit import kernel

_EPSILON = 1e-5  # as in nn.LayerNorm


@kernel
def _activate(x: Any, bias: Any, normalize: bool, save_outputs: bool) -> Any:
    """Overwrite `x`, and return LayerNorm's outputs (if `save_outputs`) and its scale factors."""
    members, rows, width = x.shape
    cast = x.dtype.type
    normalized = np.empty((members * (save_outputs and normalize), rows, width), x.dtype)
    factors = np.ones((members, rows), x.dtype)
    means = np.zeros(rows, x.dtype)
    for m in range(members):
        if normalize:  # a loop for each stage, so that rows are pipelined
            for r in range(rows):
                total = cast(0)
                for i in range(width):
                    total += x[m, r, i] + bias[m, 0, i]
                means[r] = total / cast(width)
            for r in range(rows):
                total = cast(0)
                for i in range(width):
                    centered = x[m, r, i] + bias[m, 0, i] - means[r]
                    total += centered * centered
                factors[m, r] = total
            for r in range(rows):
                factors[m, r] = cast(1) / np.sqrt(factors[m, r] / cast(width) + cast(_EPSILON))
        for r in range(rows):
            mean, factor = means[r], factors[m, r]
            if len(normalized):
                for i in range(width):
                    normalized[m, r, i] = (x[m, r, i] + bias[m, 0, i] - mean) * factor
            for i in range(width):
                value = (x[m, r, i] + bias[m, 0, i] - mean) * factor
                x[m, r, i] = cast(0) if value < 0 else value  # NaN passes, as in torch
    return normalized, factors


@kernel
def _activate_backward(grad: Any, values: Any, normalize: bool, factors: Any) -> Any:
    """Overwrite `grad`, and return the bias's gradient."""
    members, rows, width = grad.shape
    cast = grad.dtype.type
    bias_grad = np.zeros((members, 1, width), grad.dtype)
    mean_grads, projections = np.zeros(rows, grad.dtype), np.zeros(rows, grad.dtype)
    for m in range(members):
        for r in range(rows * normalize):
            mean_grad, projection = cast(0), cast(0)
            for i in range(width):
                masked_grad = grad[m, r, i] * cast(values[m, r, i] > 0)
                mean_grad += masked_grad
                projection += masked_grad * values[m, r, i]
            mean_grads[r], projections[r] = mean_grad / cast(width), projection / cast(width)
        for r in range(rows):
            mean_grad, projection, factor = mean_grads[r], projections[r], factors[m, r]
            for i in range(width):
                value = values[m, r, i]
                grad[m, r, i] = (
                    grad[m, r, i] * cast(value > 0) - mean_grad - projection * value
                ) * factor
                bias_grad[m, 0, i] += grad[m, r, i]
    return bias_grad


@kernel
def _project(x: Any, weight: Any, bias: Any) -> Any:
    members, rows, width = x.shape
    out = np.empty((members, rows, 1), x.dtype)
    for m in range(members):
        for r in range(rows):
            total = bias[m, 0, 0]
            for i in range(width):
                total += x[m, r, i] * weight[m, i]
            out[m, r, 0] = total
    return out


@kernel
def _project_backward(grad: Any, x: Any, weight: Any, needs_input_grad: bool) -> Any:
    members, rows, width = x.shape
    out = np.empty((members * needs_input_grad, rows, width), x.dtype)
    weight_grad, bias_grad = np.zeros_like(weight), np.zeros((members, 1, 1), x.dtype)
    for m in range(members):
        for r in range(rows):
            factor = grad[m, r, 0]
            bias_grad[m, 0, 0] += factor
            for i in range(width):
                weight_grad[m, i] += factor * x[m, r, i]
            if needs_input_grad:
                for i in range(width):
                    out[m, r, i] = factor * weight[m, i]
    return out, weight_grad.reshape(members, width, 1), bias_grad


def _to_numpy(tensor: Tensor) -> Any:
    return tensor.contiguous().numpy()  # no gradient is being recorded in either direction


def activate(products: Tensor, bias: Tensor, normalize: bool) -> Tensor:
    """relu(products + bias), with LayerNorm before the ReLU if `normalize`.

    It overwrites `products`, and its own gradient, so its result must feed one linear layer only.
    """
    if products.requires_grad:
        return _Activation.apply(products, bias, normalize)
    _activate(products.numpy(), bias.detach().numpy(), normalize, False)
    return products


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Tensor, bias: Tensor, normalize: bool) -> Tensor:
        x = _to_numpy(products)
        normalized, factors = _activate(x, _to_numpy(bias), normalize, True)
        ctx.arguments = normalized if normalize else x, normalize, factors
        return torch.from_numpy(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = grad.contiguous()
        return grad, torch.from_numpy(_activate_backward(_to_numpy(grad), *ctx.arguments)), None


class Projection(torch.autograd.Function):
    """x @ weight + bias, for weights with one column."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.arguments = _to_numpy(x), _to_numpy(weight)[..., 0]
        return torch.from_numpy(_project(*ctx.arguments, _to_numpy(bias)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_grad = ctx.needs_input_grad[0]
        out, *others = _project_backward(_to_numpy(grad), *ctx.arguments, needs_input_grad)
        return torch.from_numpy(out) if needs_input_grad else None, *map(torch.from_numpy, others)
