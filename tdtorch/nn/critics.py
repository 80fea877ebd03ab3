"""Critics of values or of emphasis, with the secondary head that gradient rules need."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from tdtorch._utils.trees import Tree
from tdtorch.nn.layers import create_hidden_layers, create_linear


class Critic(nn.Module):
    """A linear head on the features from `body`, and a secondary head on the same features.

    Both heads start at zero. The secondary one sees detached features: a second network would
    collapse to a constant under TDRC's decay.

    Args:
        body: maps inputs [..., n] to features [..., features].
        bias: whether the heads have an intercept.
        secondary: whether to have the secondary head. Leave it out for semi-gradient rules under
            DDP, which refuses unused parameters.
        seeds: makes this a population with one member per entry, for inputs [members, batch, n].
        encoder: maps observations to vectors, before any action is appended.
    """

    def __init__(
        self,
        body: nn.Module,
        features: int,
        *,
        bias: bool = True,
        secondary: bool = True,
        seeds: Sequence[int] | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.body = encoder, body
        self.head = create_linear(features, 1, seeds, "head", bias=bias, gain=0.0)
        self.secondary_head = (
            create_linear(features, 1, seeds, "head", bias=bias, gain=0.0) if secondary else None
        )

    def forward(
        self, obs: Tree, action: Tensor | None = None, *, with_secondary: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The prediction [...] for `obs` [..., n], and the secondary estimate too if asked.

        For action values, `action` [..., k] is appended to `obs`; give discrete ones one-hot.
        """
        return self.evaluate(self.encode(obs), action, with_secondary=with_secondary)

    def encode(self, obs: Tree) -> Tree:
        """Apply the encoder, whose output serves any number of calls of `evaluate`."""
        return obs if self.encoder is None else self.encoder(obs)

    def evaluate(
        self, encoded: Tree, action: Tensor | None = None, *, with_secondary: bool = False
    ) -> Any:
        """Complete `forward` from the output of `encode`."""
        prediction, features = self._predict(encoded, action)
        if not with_secondary:
            return prediction
        return prediction, self._get_secondary_head()(features.detach()).squeeze(-1)

    def _predict(self, encoded: Tree, action: Tensor | None) -> tuple[Tensor, Tensor]:
        features = self._compute_features(encoded, action)
        return self.head(features).squeeze(-1), features

    def _compute_features(self, encoded: Tree, action: Tensor | None) -> Tensor:
        inputs = encoded if action is None else torch.cat([encoded, action], dim=-1)
        if inputs.is_floating_point():  # simulators give float64
            inputs = inputs.to(self.head.weight.dtype)
        return self.body(inputs)

    def primary_parameters(self) -> Iterator[nn.Parameter]:
        """The weights of the prediction: an optimizer's `params`."""
        for module in self.children():
            if module is not self.secondary_head:
                yield from module.parameters()

    def secondary_parameters(self) -> Iterator[nn.Parameter]:
        """The weights of the secondary estimate: an optimizer's `secondary_params`."""
        return self._get_secondary_head().parameters()

    def _get_secondary_head(self) -> nn.Module:
        if self.secondary_head is None:
            raise ValueError("this critic was built with secondary=False")
        return self.secondary_head


class LinearCritic(Critic):
    """v = φ·θ and h = φ·u, both from zero, with no intercept unless `bias` is set.

    >>> LinearCritic(3)(torch.ones(5, 3)).shape
    torch.Size([5])
    """

    def __init__(
        self,
        features: int,
        *,
        bias: bool = False,
        secondary: bool = True,
        seeds: Sequence[int] | None = None,
    ) -> None:
        super().__init__(nn.Identity(), features, bias=bias, secondary=secondary, seeds=seeds)


class MLPCritic(Critic):
    """A ReLU network. `layer_norm` bounds its features, which helps without a target network."""

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int] = (64, 64),
        *,
        layer_norm: bool = True,
        secondary: bool = True,
        seeds: Sequence[int] | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        widths = [inputs, *hidden]
        body = create_hidden_layers(widths, seeds, "critic", layer_norm)
        super().__init__(body, widths[-1], secondary=secondary, seeds=seeds, encoder=encoder)


def expected_action_value(
    critic: nn.Module, obs: Tensor, policy: Distribution, action: Tensor | None = None
) -> Tensor:
    """E[q(obs, A)] for A drawn from `policy`, the distribution at that same `obs`.

    Discrete actions are summed exactly. Continuous ones use one reparameterized sample, which is
    `action` if given. Gradients reach both the critic and the policy.
    """
    if not isinstance(policy, Categorical):
        return critic(obs, policy.rsample() if action is None else action)
    return sum_over_actions(lambda one_hot: critic(obs, one_hot), policy.probs)


def sum_over_actions(action_value: Callable[[Tensor], Tensor], probs: Tensor) -> Tensor:
    """Return Σ_a probs[..., a] · action_value(one-hot a)."""
    one_hots = torch.eye(probs.shape[-1], dtype=probs.dtype, device=probs.device)
    values = [action_value(one_hot.expand_as(probs)) for one_hot in one_hots]
    return (probs * torch.stack(values, dim=-1)).sum(-1)
