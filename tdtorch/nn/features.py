"""Fixed feature maps for linear critics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdtorch._utils import seeding, validation
from tdtorch.nn.ensemble import extract_member
from tdtorch.nn.layers import StackedLinear
from tdtorch.nn.normalization import Standardize, decompose_covariance

# Each unit reads this many inputs, all of them for None, with this gain.
_UNITS = [(2, 6.0), (3, 6.0), (None, 2.0)]
_RIDGE = 0.05  # of the mean variance; weaker directions are not amplified to unit variance


class RandomFeatures(nn.Module):
    """`count` fixed random sigmoid features, decorrelated on `sample` and of about unit length.

    A third of the units are smooth functions of all inputs. The others are sharp in two or three,
    as tiles are. Decorrelated, they let a critic learn in every direction at the same rate.

    Args:
        sample: typical inputs [N, n]; with `seeds`, [members, N, n].
        seeds: makes this a population with one map per entry, for inputs [members, batch, n].

    >>> RandomFeatures(torch.randn(100, 3), 8)(torch.ones(5, 3)).shape
    torch.Size([5, 8])
    """

    def __init__(self, sample: Tensor, count: int, *, seeds: Sequence[int] | None = None) -> None:
        super().__init__()
        count, stacked = validation.validate_int("count", count), seeds is not None
        if sample.ndim != 2 + stacked or sample.shape[-2] < 2 or not sample.isfinite().all():
            raise ValueError(
                f"the sample must be finite, with {2 + stacked} axes and at least 2 rows; got "
                f"shape {list(sample.shape)}"
            )
        if seeds is None:
            seeds, sample = [int(torch.randint(2**62, ()))], sample[None]
        units = StackedLinear(sample.shape[-1], count, seeds, "features").requires_grad_(False)
        whitening = StackedLinear(count, count, seeds, "whitening").requires_grad_(False)
        for index, (seed, rows) in enumerate(zip(seeds, sample.cpu().double(), strict=True)):
            weight, bias = _sample_units(rows, count, seeding.create_generator(seed, "features"))
            _set_member(units, index, weight, bias)
            _set_member(
                whitening, index, *_fit_whitening(torch.addmm(bias, rows, weight).sigmoid())
            )
        self.units = units if stacked else extract_member(units, 0).requires_grad_(False)
        self.whitening = (
            whitening if stacked else extract_member(whitening, 0).requires_grad_(False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.whitening(self._compute_units(x))

    def compute_weighted_sums(self, x: Tensor, weights: Tensor) -> Tensor:
        """`weights` [members, k, count] times a population's features, as [members, k, batch].

        It whitens the k weights instead of the whole batch, which is far cheaper.
        """
        layer: Any = self.whitening
        offsets = (weights * layer.bias).sum(-1, keepdim=True)
        return (weights @ layer.weight.mT) @ self._compute_units(x).mT + offsets

    def _compute_units(self, x: Tensor) -> Tensor:
        return self.units(x.to(self.units.weight.dtype)).sigmoid_()


def _sample_units(
    sample: Tensor, count: int, generator: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The units' weights and biases, with the standardization of `sample` folded in."""
    inputs = sample.shape[1]
    kinds = np.resize(
        [(min(fan_in or inputs, inputs), gain) for fan_in, gain in _UNITS], (count, 2)
    )
    fan_in, gain = kinds.T
    mask = generator.random((inputs, count)).argsort(0) < fan_in
    weight = torch.from_numpy(generator.standard_normal(mask.shape) * mask * gain / fan_in**0.5)
    bias = torch.from_numpy(gain * generator.uniform(-1.5, 1.5, count))
    moments = Standardize(inputs).double()
    moments.update(sample)
    weight /= moments.scale[:, None]
    return weight, bias - moments.mean @ weight


def _fit_whitening(raw: Tensor) -> tuple[Tensor, Tensor]:
    variances, directions = decompose_covariance(torch.atleast_2d(raw.T.cov()))
    weight = directions / (len(variances) * (variances + _RIDGE * variances.mean() + 1e-12)).sqrt()
    return weight, -raw.mean(0) @ weight


def _set_member(layer: StackedLinear, index: int, weight: Tensor, bias: Tensor) -> None:
    assert layer.bias is not None
    layer.weight[index], layer.bias[index] = weight, bias
