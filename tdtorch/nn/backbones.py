"""A batch-normalized residual backbone, whose weights stay on the unit sphere."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from tdtorch._utils import seeding, validation
from tdtorch.nn.ensemble import copy_with_tensors

_MOMENTUM = 0.05


class NormalizedLayer(nn.Module):
    """relu(batch_norm(W x)), for inputs [members, features, rows].

    In that layout every member's features are channels of one call of `batch_norm`.

    Attributes:
        fused: whether the CPU runs a compiled kernel, which supports plain backward passes only.
    """

    fused = False
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, inputs: int, outputs: int, seeds: Sequence[int], name: str) -> None:
        super().__init__()
        shape = (
            validation.validate_int("a width", outputs),
            validation.validate_int("inputs", inputs),
        )
        draws = [seeding.create_generator(seed, name).standard_normal(shape) for seed in seeds]
        weight = torch.stack(list(map(torch.from_numpy, draws))).to(torch.get_default_dtype())
        self.weight = nn.Parameter(functional.normalize(weight, dim=-1))
        self.scale = nn.Parameter(torch.ones(len(seeds), outputs))
        self.shift = nn.Parameter(torch.zeros(len(seeds), outputs))
        self.register_buffer("running_mean", torch.zeros(len(seeds), outputs))
        self.register_buffer("running_var", torch.ones(len(seeds), outputs))

    def forward(self, x: Tensor) -> Tensor:
        products = torch.bmm(self.weight, x)
        if self.fused and x.is_cpu:
            from tdtorch.nn.fused_batch_norm import BatchNormReLU  # deferred: it imports numba

            statistics = self.running_mean, self.running_var, _MOMENTUM * self.training
            return BatchNormReLU.apply(products, self.scale, self.shift, *statistics)
        mean, variance = self.running_mean.view(-1), self.running_var.view(-1)
        channels, scale, shift = (
            products.flatten(0, 1)[None],
            self.scale.view(-1),
            self.shift.view(-1),
        )
        normalized = functional.batch_norm(
            channels, mean, variance, scale, shift, self.training, _MOMENTUM
        )
        return normalized.relu_().view_as(products)


class NormalizedBackbone(nn.Module):
    """Layers of relu(batch_norm(W x)), with a skip connection over each pair that keeps the width.

    `hidden=[128, 512, 128]` is an embedding and one residual block. Batch normalization makes the
    output independent of the length of each row of W, which would grow and so lower the effective
    learning rate. Call `project_weights` after each optimizer step to prevent that.

    Args:
        inputs: the size of the last axis.
        hidden: the width of each layer.
        seeds: makes this a population with one member per entry, for inputs [members, batch, n].
        name: with a member's seed, it determines that member's initial weights.

    >>> NormalizedBackbone(3, [8, 32, 8])(torch.randn(5, 3)).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        *,
        seeds: Sequence[int] | None = None,
        name: str = "backbone",
    ) -> None:
        super().__init__()
        self.is_population, self.output_size = seeds is not None, [inputs, *hidden][-1]
        seeds = [int(torch.randint(2**62, ()))] if seeds is None else seeds
        self.layers = nn.ModuleList(
            NormalizedLayer(*sizes, seeds, f"{name} {depth}")
            for depth, sizes in enumerate(pairwise([inputs, *hidden]))
        )
        self._ends_block = [
            i > 0 and i % 2 == 0 and x == hidden[i - 2] for i, x in enumerate(hidden)
        ]

    def forward(self, x: Tensor) -> Tensor:
        if self.is_population and x.shape[1] == 1 and not self.training:
            # MKL's matrix-vector product rounds differently in populations of different sizes.
            return self(x.expand(-1, 2, -1))[:, :1]
        outputs = [(x if self.is_population else x.reshape(1, -1, x.shape[-1])).mT]
        for layer, ends_block in zip(self.layers, self._ends_block, strict=True):
            output = layer(outputs[-1])
            outputs.append(output + outputs[-2] if ends_block else output)
        features = outputs[-1].mT
        return features if self.is_population else features.reshape(*x.shape[:-1], self.output_size)

    def extract_member(self, index: int) -> "NormalizedBackbone":
        """Return a copy of one member."""
        single = copy_with_tensors(self, lambda _, x: x[index : index + 1].detach().clone())
        single.is_population = False
        for layer in single.layers:
            layer.fused = False  # type: ignore[assignment]
        return single


@torch.no_grad()
def project_weights(module: nn.Module) -> None:
    """Scale each unit's incoming weights to length 1, in every `NormalizedBackbone` of `module`."""
    for layer in module.modules():
        if isinstance(layer, NormalizedLayer):
            layer.weight.div_(torch.linalg.vector_norm(layer.weight, dim=-1, keepdim=True))
