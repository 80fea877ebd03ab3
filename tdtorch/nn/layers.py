"""Layers that hold a whole population: member m maps row m of an input [members, batch, width]."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tdtorch._utils import seeding, validation


class StackedLinear(nn.Module):
    """One `nn.Linear` per seed, applied in one batched product.

    A member's initial weights depend on its seed and on `name` alone.

    Attributes:
        fused: whether the CPU runs compiled kernels, which support plain backward passes only.
    """

    fused = False

    def __init__(
        self, inputs: int, outputs: int, seeds: Sequence[int], name: str, bias: bool = True
    ) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        draws = [
            seeding.create_generator(seed, name).uniform(-bound, bound, (inputs + 1, outputs))
            for seed in seeds
        ]
        values = torch.stack([torch.from_numpy(draw) for draw in draws])
        values = values.to(torch.get_default_dtype())
        self.weight = nn.Parameter(values[:, :-1].clone())
        self.bias = nn.Parameter(values[:, -1:].clone()) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return torch.bmm(x, self.weight)
        if self.fused and x.is_cpu and self.weight.shape[-1] == 1:
            return _load_kernels().Projection.apply(x, self.weight, self.bias)
        row_count = x.shape[1] if self.fused and x.is_cpu else 0
        if row_count == 1 or row_count * self.weight.shape[-1] % 4:
            # MKL's rounding depends on a member's index for one row, or for unaligned outputs.
            padded = nn.functional.pad(x, (0, 0, 0, -row_count % 4))
            return torch.baddbmm(self.bias, padded, self.weight)[:, :row_count]
        return torch.baddbmm(self.bias, x, self.weight)

    def extract_member(self, index: int) -> nn.Linear:
        """Return a copy of one member."""
        weight = self.weight[index].detach()
        layer = nn.Linear(*weight.shape, bias=self.bias is not None, device="meta")  # type: ignore[misc]
        layer.weight = nn.Parameter(weight.T.clone(memory_format=torch.contiguous_format))
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias[index, 0].detach().clone())
        return layer


class Layers(nn.Sequential):
    """Linear layers, each with an optional LayerNorm and a ReLU. The last may have neither."""

    def forward(self, x: Tensor) -> Tensor:
        layers = list(self)
        if not (layers and getattr(layers[0], "fused", False) and x.is_cpu):
            return super().forward(x)
        for layer, next_layer in pairwise(layers):
            if isinstance(layer, StackedLinear):
                normalize = isinstance(next_layer, nn.LayerNorm)
                x = _load_kernels().activate(torch.bmm(x, layer.weight), layer.bias, normalize)
        return layers[-1](x) if isinstance(layers[-1], StackedLinear) else x


@cache
def _load_kernels() -> Any:
    from tdtorch.nn import fused  # deferred, since it imports numba

    return fused


def enable_fused_kernels[ModuleT: nn.Module](population: ModuleT) -> ModuleT:
    """Enable the compiled kernels of every stacked layer in `population`."""
    for layer in population.modules():
        if hasattr(layer, "fused"):
            layer.fused = True  # type: ignore[assignment]
    return population


def create_linear(
    inputs: int,
    outputs: int,
    seeds: Sequence[int] | None,
    name: str,
    *,
    bias: bool = True,
    gain: float = 1.0,
) -> nn.Linear | StackedLinear:
    """Return a linear layer, stacked if there are `seeds`, with initial weights times `gain`."""
    inputs, outputs = (
        validation.validate_int("a layer's inputs", inputs),
        validation.validate_int("a width", outputs),
    )
    layer = (
        nn.Linear(inputs, outputs, bias)
        if seeds is None
        else StackedLinear(inputs, outputs, seeds, name, bias)
    )
    with torch.no_grad():
        for param in layer.parameters():
            param.mul_(gain)
    return layer


def create_hidden_layers(
    widths: Sequence[int], seeds: Sequence[int] | None, name: str, layer_norm: bool = False
) -> nn.Sequential:
    """Return ReLU layers from `widths[0]` inputs to `widths[-1]` features."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(widths)):
        layers.append(create_linear(inputs, outputs, seeds, f"{name} {depth}"))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
        layers.append(nn.ReLU(inplace=True))
    return Layers(*layers)
