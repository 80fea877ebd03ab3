"""Running statistics that make one step size suit any scale of observations and rewards."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tdtorch._utils.runtime import use_single_thread
from tdtorch._utils.spaces import get_category_ranges, get_subspaces
from tdtorch._utils.trees import Tree


class Standardize(nn.Module):
    """Shift and scale each feature by the mean and deviation of all rows given to `update`.

    Args:
        features: the size of the last axis.
        members: if given, inputs are [members, batch, features], with moments per member.
        output_std: the outputs' standard deviation. `variance` is stored divided by its square.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, features: int, members: int | None = None, output_std: float = 1.0) -> None:
        super().__init__()
        self.output_std = output_std
        shape = (features,) if members is None else (members, 1, features)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @property
    def scale(self) -> Tensor:
        """The standard deviation, or 1 for a feature that has been constant up to rounding."""
        deviation = self.variance.sqrt()
        return deviation.where(deviation > 1e-6 * self.mean.abs() + 1e-30, 1.0)

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Merge a batch into the moments (Chan, Golub and LeVeque)."""
        variance, mean = torch.var_mean(x, dim=-2, correction=0, keepdim=self.mean.ndim > 1)
        self.count += x.shape[-2]
        fraction = x.shape[-2] / self.count.to(mean.dtype)
        shift = mean - self.mean
        self.variance.lerp_((variance + (1 - fraction) * shift**2) / self.output_std**2, fraction)
        self.mean.add_(fraction * shift)

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.mean.dtype) - self.mean) / self.scale

    def extract_member(self, index: int) -> "Standardize":
        """Return a copy of one member."""
        single = Standardize(self.mean.shape[-1], output_std=self.output_std)
        single.count = self.count.clone()
        single.mean, single.variance = self.mean[index, 0].clone(), self.variance[index, 0].clone()
        return single


class ObservationNormalizer(nn.Module):
    """Convert raw observations of `space` to a network's inputs, of the same structure and shapes.

    A uint8 Box is divided by its upper bound, and any other Box is standardized: per element, or
    as a whole if it has three or more axes. Discrete values become int64 indices from 0, and
    MultiBinary ones floats.

    Args:
        members: if given, inputs are [members, batch, ...], with moments per member.
        output_std: the standard deviation of standardized outputs.
    """

    offset: Tensor

    def __init__(
        self, space: spaces.Space, members: int | None = None, output_std: float = 1.0
    ) -> None:
        super().__init__()
        self.space, self.moments = space, None
        self._subspaces = get_subspaces(space) or {}
        self.parts = nn.ModuleList(
            ObservationNormalizer(x, members, output_std) for x in self._subspaces.values()
        )
        offset = torch.zeros(())  # for other spaces it only records the float dtype
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            offset = torch.tensor(get_category_ranges(space)[1]).view(space.shape or ())
        elif isinstance(space, spaces.Box) and space.dtype != np.uint8:
            feature_count = math.prod(space.shape) if len(space.shape) < 3 else 1
            self.moments = Standardize(feature_count, members, output_std)
        self._divisor = max(1.0, float(space.high.max())) if isinstance(space, spaces.Box) else 1.0
        self.register_buffer("offset", offset, persistent=False)

    def update(self, obs: Tree) -> None:
        """Merge a batch into the moments."""
        for key, part in zip(self._subspaces, self.parts, strict=True):
            part.update(obs[key])  # type: ignore[operator]
        if self.moments is not None:
            self.moments.update(self._to_rows(obs).to(self.offset.dtype))

    def forward(self, obs: Tree) -> Tree:
        if self._subspaces:
            parts = {key: x(obs[key]) for key, x in zip(self._subspaces, self.parts, strict=True)}
            return parts if isinstance(self.space, spaces.Dict) else tuple(parts.values())
        if self.moments is not None:
            return self.moments(self._to_rows(obs)).view(obs.shape)
        if self.offset.is_floating_point():
            return obs.to(self.offset.dtype) / self._divisor
        return obs.long() - self.offset

    def _to_rows(self, obs: Tensor) -> Tensor:
        assert self.moments is not None
        *member_axes, feature_count = self.moments.mean.shape
        return obs.reshape(*member_axes[:1], -1, feature_count)


class ValueNormalizer(nn.Module):
    """The units in which a critic learns: value = offset + scale · prediction.

    The offset is the best constant value. Without it a critic spends its first thousands of updates
    on that constant, while an actor follows its errors. The scale is a multiple of the standard
    deviation of that constant's TD errors.

    Args:
        members: if given, inputs are [members, batch], with moments per member; else [batch].
        scale_factor: that multiple.
    """

    def __init__(self, members: int | None = None, scale_factor: float = 10.0) -> None:
        super().__init__()
        self.scale_factor = scale_factor
        self.moments = Standardize(2, members)  # of the reward and of 1 − discount

    def update(self, reward: Tensor, discount: Tensor) -> None:
        """Merge a batch into the moments."""
        self.moments.update(torch.stack([reward, 1 - discount], dim=-1))

    def get_units(self) -> tuple[Tensor, Tensor]:
        """Return the offset and the scale, each [members, 1]."""
        reward, one_minus_discount = self.moments.mean.unbind(-1)
        reward_variance, discount_variance = self.moments.variance.unbind(-1)
        offset = (reward / one_minus_discount).nan_to_num(0.0)  # 0 / 0 before the first update
        std = (reward_variance + offset**2 * discount_variance).sqrt()
        std = std.where(std > 1e-4 * reward.abs(), reward.abs() + (reward == 0))
        return offset, self.scale_factor * std

    def forward(self, reward: Tensor, discount: Tensor) -> Tensor:
        """Return the rewards under which every value becomes (value − offset) / scale."""
        offset, scale = self.get_units()
        return (reward - (1 - discount) * offset) / scale


class Affine(nn.Module):
    """offset + scale · x, which converts a critic's predictions to values."""

    def __init__(self, offset: float, scale: float) -> None:
        super().__init__()
        self.offset, self.scale = offset, scale

    def forward(self, x: Tensor) -> Tensor:
        return self.offset + self.scale * x


def decompose_covariance(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances and principal axes, for whitening."""
    with use_single_thread():  # LAPACK's result depends on the thread count
        return torch.linalg.eigh(covariance)
