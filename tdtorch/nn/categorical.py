"""A critic that predicts a distribution over returns, and its TD loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdtorch._utils import validation
from tdtorch._utils.trees import Tree
from tdtorch.nn.critics import Critic
from tdtorch.nn.layers import create_linear


class CategoricalCritic(Critic):
    """A softmax head over `atoms` equally spaced values in ±`max_value` (Bellemare et al. 2017).

    Calling it gives the distribution's mean. Its loss has bounded gradients at any TD error. Scale
    the rewards so that values fit the range, as `ReturnNormalizer` does.

    Args:
        body: maps inputs [..., n] to features [..., features].
        seeds: makes this a population with one member per entry, for inputs [members, batch, n].
        encoder: maps observations to vectors, before any action is appended.

    >>> critic = CategoricalCritic(nn.Identity(), 3)
    >>> logits = critic.compute_logits(torch.ones(4, 3))
    >>> target = critic.project(logits.softmax(-1), torch.ones(4), torch.full((4,), 0.9))
    >>> critic.compute_loss(logits, target).shape
    torch.Size([4])
    """

    support: Tensor

    def __init__(
        self,
        body: nn.Module,
        features: int,
        atoms: int = 101,
        max_value: float = 5.0,
        *,
        seeds: Sequence[int] | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__(body, features, secondary=False, seeds=seeds, encoder=encoder)
        self.atoms = validation.validate_int("atoms", atoms, minimum=2)
        self.max_value = validation.validate_float("max_value", max_value, minimum=1e-12)
        self.head = create_linear(features, self.atoms, seeds, "head", gain=0.0)
        support = torch.linspace(-self.max_value, self.max_value, self.atoms)
        self.register_buffer("support", support, persistent=False)

    def compute_logits(
        self, obs: Tree, action: Tensor | None = None, rows: slice = slice(None)
    ) -> Tensor:
        """Return the logits [..., rows, atoms]. The other rows only enter batch statistics."""
        return self.head(self._compute_features(self.encode(obs), action)[..., rows, :])

    def compute_mean(self, probs: Tensor) -> Tensor:
        """Return the value [...] of distributions [..., atoms]."""
        return (probs * self.support).sum(-1)

    def _predict(self, encoded: Tree, action: Tensor | None) -> tuple[Tensor, Tensor]:
        features = self._compute_features(encoded, action)
        return self.compute_mean(self.head(features).softmax(-1)), features

    @torch.no_grad()
    def project(self, next_probs: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Return the TD target: the distribution of reward + discount · Z, on the atoms.

        Each shifted atom's mass is split between its two neighbors, which keeps the mean. Mass
        beyond the range goes to its end.

        Args:
            next_probs: Z, as [..., atoms].
            reward: [...].
            discount: [...], 0 on termination.
        """
        spacing = 2 * self.max_value / (self.atoms - 1)
        offset = ((reward + self.max_value) / spacing).unsqueeze(-1)
        position = torch.addcmul(offset, discount.unsqueeze(-1), self.support, value=1 / spacing)
        position = position.clamp_(0, self.atoms - 1)
        lower = position.long().clamp_(0, self.atoms - 2)  # the clamp also keeps a NaN in bounds
        upper_mass = next_probs * (position - lower)
        target = torch.zeros_like(upper_mass).scatter_add_(-1, lower, next_probs - upper_mass)
        target[..., 1:].scatter_add_(-1, lower, upper_mass)
        return target

    @staticmethod
    def compute_loss(logits: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy [...], whose gradient is the categorical TD update."""
        return -(target * logits.log_softmax(-1)).sum(-1)
