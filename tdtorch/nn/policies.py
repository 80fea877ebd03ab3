"""Policies: modules from observations to a distribution over actions that stay in bounds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tdtorch._utils import validation
from tdtorch._utils.trees import Tree
from tdtorch.nn.critics import sum_over_actions
from tdtorch.nn.distributions import MultiCategorical, OffsetCategorical, SquashedNormal
from tdtorch.nn.layers import create_hidden_layers, create_linear

type ActionValue = Callable[[Tensor], Tensor]  # from encoded actions to q, at fixed states

_DISCRETE_ENTROPY_FRACTION = 0.3  # of the uniform distribution's, as a target


def create_policy_network(
    inputs: int, hidden: Sequence[int], outputs: int, seeds: Sequence[int] | None
) -> nn.Sequential:
    """Return ReLU layers whose outputs start near 0, where importance ratios are moderate."""
    widths = [inputs, *hidden]
    head = create_linear(widths[-1], outputs, seeds, "policy head", gain=0.01)
    return create_hidden_layers(widths, seeds, "policy").append(head)


class Actor(nn.Module):
    """A policy, with the operations in which an actor-critic depends on the action space.

    Args:
        inputs: the size of an observation, or a network that outputs the distribution's parameters.

    Attributes:
        action_size: the size of an encoded action.
        noise_size: the standard normal numbers that one sample needs.
    """

    network: nn.Module
    action_size: int
    noise_size: int

    def __init__(
        self,
        inputs: int | nn.Module,
        hidden: Sequence[int],
        outputs: int,
        seeds: Sequence[int] | None,
    ) -> None:
        super().__init__()
        if not isinstance(inputs, nn.Module):
            inputs = create_policy_network(inputs, hidden, outputs, seeds)
        self.network = inputs

    def encode_action(self, action: Tensor) -> Tensor:
        """Convert an action to a critic's input."""
        raise NotImplementedError

    def estimate_value(self, action_value: ActionValue, policy: Any, noise: Tensor) -> Tensor:
        """Estimate E_π[q] without bias, and its gradient if `policy` has one."""
        raise NotImplementedError

    def compute_entropy(self, policy: Any, noise: Tensor) -> Tensor:
        """Return the entropy, or a reparameterized estimate of it."""
        return policy.entropy()

    def compute_saturation(self, policy: Any) -> Tensor | float:
        """Return a measure of how far the policy is pressed against the bounds of its actions."""
        return 0.0

    def get_entropy_target(self, per_component: float) -> tuple[float, int]:
        """Return the entropy to aim for, and the number of components in an action."""
        raise NotImplementedError


class TanhGaussianPolicy(Actor):
    """Continuous actions between `low` and `high`, as a `SquashedNormal`.

    Args:
        min_scale: the minimum standard deviation before squashing; the maximum is 1. It bounds the
            policy's density, and with that the importance ratios.
        seeds: makes this a population with one member per entry, for inputs [members, batch, n].
    """

    action_bias: Tensor
    action_scale: Tensor

    def __init__(
        self,
        inputs: int | nn.Module,
        low: Any,
        high: Any,
        hidden: Sequence[int] = (64, 64),
        *,
        min_scale: float = 0.05,
        seeds: Sequence[int] | None = None,
    ) -> None:
        dtype = torch.get_default_dtype()
        low, high = (torch.atleast_1d(torch.as_tensor(x, dtype=dtype)) for x in (low, high))
        if low.shape != high.shape or low.ndim > 1:
            raise ValueError(
                f"low and high must be vectors of one length, got shapes {list(low.shape)} and "
                f"{list(high.shape)}"
            )
        if not ((high - low).isfinite() & (low < high)).all():
            raise ValueError(
                f"the action bounds must be finite, with low < high; got {low.tolist()} and "
                f"{high.tolist()}"
            )
        super().__init__(inputs, hidden, 2 * len(low), seeds)
        self.action_size = self.noise_size = len(low)
        self.min_scale = validation.validate_float("min_scale", min_scale, maximum=1)
        self.register_buffer("action_bias", (high + low) / 2)
        self.register_buffer("action_scale", (high - low) / 2)

    def forward(self, obs: Tree) -> SquashedNormal:
        # Contiguous, since every later operation would otherwise loop over short strided rows.
        loc, raw_scale = self.network(obs).unflatten(-1, (2, -1)).movedim(-2, 0).contiguous()
        # It starts near 0.75, where the squashed normal is close to uniform. This is a sigmoid;
        # torch's rounds by an element's index, which depends on the population.
        unit_scale = (0.5 * raw_scale + 0.5).tanh()
        scale = (1 + self.min_scale) / 2 + (1 - self.min_scale) / 2 * unit_scale
        return SquashedNormal(loc, scale, self.action_bias, self.action_scale)

    def encode_action(self, action: Tensor) -> Tensor:
        return (action - self.action_bias) / self.action_scale

    def estimate_value(self, action_value: ActionValue, policy: Any, noise: Tensor) -> Tensor:
        return action_value(torch.addcmul(policy.loc, policy.scale, noise).tanh())

    def compute_entropy(self, policy: Any, noise: Tensor) -> Tensor:
        return -policy.raw_log_prob(torch.addcmul(policy.loc, policy.scale, noise))

    def compute_saturation(self, policy: Any) -> Tensor | float:
        return policy.loc.square().sum(-1)

    def get_entropy_target(self, per_component: float) -> tuple[float, int]:
        log_volume = float(self.action_scale.log().sum())
        return self.action_size * per_component + log_volume, self.action_size

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        for format_1_key, key in (("centre", "action_bias"), ("radius", "action_scale")):
            if prefix + format_1_key in state_dict:
                state_dict[prefix + key] = state_dict.pop(prefix + format_1_key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class CategoricalPolicy(Actor):
    """One of `actions` discrete actions, counted from `start`. `seeds` makes it a population."""

    def __init__(
        self,
        inputs: int | nn.Module,
        actions: int,
        hidden: Sequence[int] = (64, 64),
        *,
        start: int = 0,
        seeds: Sequence[int] | None = None,
    ) -> None:
        super().__init__(inputs, hidden, actions, seeds)
        self.action_size = self.noise_size = actions
        self.start = start

    def forward(self, obs: Tree) -> torch.distributions.Categorical:
        return OffsetCategorical(self.network(obs), self.start)

    def encode_action(self, action: Tensor) -> Tensor:
        categories = torch.arange(self.start, self.start + self.action_size, device=action.device)
        return (action.unsqueeze(-1) == categories).to(next(self.parameters()).dtype)

    def estimate_value(self, action_value: ActionValue, policy: Any, noise: Tensor) -> Tensor:
        return sum_over_actions(action_value, policy.probs)

    def get_entropy_target(self, per_component: float) -> tuple[float, int]:
        return _DISCRETE_ENTROPY_FRACTION * math.log(self.action_size), 1


class MultiCategoricalPolicy(Actor):
    """Independent discrete components, with `counts[i]` categories from `starts[i]`."""

    start: Tensor
    logit_indices: Tensor

    def __init__(
        self,
        inputs: int | nn.Module,
        counts: Sequence[int],
        starts: Sequence[int],
        hidden: Sequence[int] = (64, 64),
        *,
        seeds: Sequence[int] | None = None,
    ) -> None:
        super().__init__(inputs, hidden, sum(counts), seeds)
        self.counts = list(counts)
        self.action_size, self.noise_size = sum(counts), len(counts) * max(counts)
        # Row i indexes component i's logits, and is padded with the index of an appended −∞.
        rows = torch.arange(sum(counts)).split(self.counts)
        indices = nn.utils.rnn.pad_sequence(list(rows), True, sum(counts))
        self.register_buffer("logit_indices", indices, persistent=False)
        self.register_buffer("start", torch.tensor(starts), persistent=False)

    def forward(self, obs: Tree) -> MultiCategorical:
        logits = functional.pad(self.network(obs), (0, 1), value=-math.inf)
        logits = logits.index_select(-1, self.logit_indices.flatten())
        return MultiCategorical(logits.unflatten(-1, self.logit_indices.shape), self.start)

    def encode_action(self, action: Tensor) -> Tensor:
        indices = action.long() - self.start + self.logit_indices[:, 0]
        one_hots = next(self.parameters()).new_zeros(*action.shape[:-1], self.action_size)
        return one_hots.scatter_(-1, indices, 1.0)

    def estimate_value(self, action_value: ActionValue, policy: Any, noise: Tensor) -> Tensor:
        sample = self.encode_action(policy.from_noise(noise))
        probs = policy.base_dist.probs
        if not probs.requires_grad:
            return action_value(sample)
        # A sum over joint actions would be exponential. Each component's gradient sums over its
        # own categories, with the other components sampled.
        parts, terms = sample.split(self.counts, -1), []
        for index, count in enumerate(self.counts):

            def replace_component(one_hot: Tensor, index: int = index) -> Tensor:
                return action_value(torch.cat([*parts[:index], one_hot, *parts[index + 1 :]], -1))

            terms.append(sum_over_actions(replace_component, probs[..., index, :count]))
        total = torch.stack(terms).sum(0)
        return total - (1 - 1 / len(terms)) * total.detach()

    def get_entropy_target(self, per_component: float) -> tuple[float, int]:
        return _DISCRETE_ENTROPY_FRACTION * sum(map(math.log, self.counts)), len(self.counts)
