"""Action distributions whose samples are valid actions of a Gymnasium space."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints
from torch.nn import functional


class SquashedNormal(Distribution):
    """The distribution of action_bias + action_scale · tanh(X), for X ~ N(loc, scale²).

    All of its mass lies inside the box, so importance ratios against it have mean 1.

    Near a bound, rounding loses X. Keep the raw sample X and use `raw_log_prob` where you can;
    `log_prob` does so by itself for the latest sample.

    >>> policy = SquashedNormal(torch.zeros(1), torch.ones(1))
    >>> round(policy.raw_log_prob(torch.tensor([10.0])).item(), 3)
    -32.305
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        action_bias: Tensor | float = 0.0,
        action_scale: Tensor | float = 1.0,
    ) -> None:
        self.loc, self.scale, self.action_bias = loc, scale, action_bias
        self.action_scale = torch.as_tensor(action_scale, dtype=loc.dtype, device=loc.device)
        self._last_sample: tuple[Tensor, Tensor] | None = None
        # Validation reads values, which stalls a GPU and lets one diverged member stop the rest.
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        box = constraints.interval(
            self.action_bias - self.action_scale, self.action_bias + self.action_scale
        )
        return constraints.independent(box, 1)

    @property
    def mode(self) -> Tensor:
        """The deterministic action: the squashed mean, which is the median of each component."""
        return self.squash(self.loc)

    def squash(self, raw: Tensor) -> Tensor:
        """The action of the raw sample X."""
        return self.action_bias + self.action_scale * raw.tanh()

    def from_noise(self, noise: Tensor) -> Tensor:
        """The action that standard normal `noise` gives, differentiably."""
        raw = torch.addcmul(self.loc, self.scale, noise)
        self._last_sample = self.squash(raw), raw
        return self._last_sample[0]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.loc.new_empty(self._extended_shape(sample_shape)).normal_()
        return self.from_noise(noise)

    def raw_log_prob(self, raw: Tensor) -> Tensor:
        """The log-density of the action `squash(raw)`, exact however far X is from 0."""
        return self._compute_log_density(raw, self.loc)

    def _compute_log_density(self, raw: Tensor, loc: Tensor) -> Tensor:
        normal = ((raw - loc) / self.scale).square() / -2 - self.scale.log()
        # log(1 − tanh²x), in a form that does not round to log 0.
        half_log_slope = functional.logsigmoid(2 * raw) - raw  # less log 2, which is in `constant`
        constant = self.action_scale.log() + math.log(4 * math.sqrt(2 * math.pi))
        return (normal.sub(half_log_slope, alpha=2) - constant).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density of an action.

        An action on a bound counts as the nearest number inside, and so does a mean beyond that.
        """
        if self._last_sample is not None and value is self._last_sample[0]:
            return self.raw_log_prob(self._last_sample[1])
        unit = (value - self.action_bias) / self.action_scale
        epsilon = torch.finfo(unit.dtype).eps
        clamped = unit.clamp(epsilon - 1, 1 - epsilon)
        # Not torch's atanh, whose rounding depends on an element's index.
        raw, max_raw = 0.5 * (clamped.log1p() - (-clamped).log1p()), math.atanh(1 - epsilon)
        inside = self._compute_log_density(raw, self.loc.clamp(-max_raw, max_raw))
        # The tolerance covers the rounding of bounds that were stored in float32.
        return inside.masked_fill(unit.abs().amax(-1) > 1 + 1e-4, -math.inf)


class OffsetCategorical(Categorical):
    """A `Categorical` over start, start + 1, ..., as `gymnasium.spaces.Discrete(n, start=)`.

    >>> OffsetCategorical(torch.tensor([0.0, -torch.inf]), start=-1).sample()
    tensor(-1)
    """

    def __init__(self, logits: Tensor, start: Tensor | int = 0) -> None:
        super().__init__(logits=logits, validate_args=False)
        self.start = start

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.start, self.start + self.logits.shape[-1] - 1)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1) + self.start

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return super().sample(torch.Size(sample_shape)) + self.start

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value - self.start)

    def from_noise(self, noise: Tensor) -> Tensor:
        """Return the action that standard normal `noise` selects, by the Gumbel-max trick."""
        return (self.logits - (-torch.special.log_ndtr(noise)).log()).argmax(-1) + self.start


class MultiCategorical(torch.distributions.Independent):
    """Independent categorical components, for `MultiDiscrete` and `MultiBinary` actions.

    Args:
        logits: [..., components, categories], −∞ beyond a component's own category count.
        start: the first value of each component.
    """

    base_dist: OffsetCategorical

    def __init__(self, logits: Tensor, start: Tensor) -> None:
        super().__init__(OffsetCategorical(logits, start), 1, validate_args=False)
        self.start = start

    def from_noise(self, noise: Tensor) -> Tensor:
        """Return the action that standard normal `noise` [..., components · categories] selects."""
        return self.base_dist.from_noise(noise.unflatten(-1, self.base_dist.logits.shape[-2:]))
