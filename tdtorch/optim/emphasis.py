"""Learners of the emphasis m, which are the value learners run backward in time.

Throughout, δ̄ = i_{t+1} + γ_{t+1} ρ_t m(S_t) − m(S_{t+1}) and h = h(S_{t+1}), and right-hand sides
use the weights from before the step.

Each learner needs the transition INTO every start state, with discount 0: after termination and
truncation alike, and for a stream's first state. `Transitions.for_emphasis` builds those rows.
"""

from typing import Any

from torch import Tensor

from tdtorch import rules
from tdtorch._utils.rows import PerRow
from tdtorch.optim.base import GradientOptimizer, Loss, TDOptimizer


class EmphasisTD(TDOptimizer):
    """Learn the emphasis by semi-gradient TD. Pass arguments in forward time.

    w += α δ̄ ∇m(S_{t+1})
    """

    backward_in_time = True

    def loss(
        self,
        emphasis: PerRow,
        next_emphasis: Tensor,
        next_interest: PerRow,
        discount: PerRow,
        *,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute a scalar whose gradient is minus the batch's mean update.

        Every argument has the shape of `next_emphasis`, or is a single number. `TD.loss` describes
        the other arguments and the result, with δ̄ as the TD error.

        Args:
            emphasis: m(S_t).
            next_emphasis: m(S_{t+1}).
            next_interest: i_{t+1}.
            discount: γ_{t+1}, which is 0 where S_{t+1} starts an episode.
        """
        arguments = _name_arguments(next_emphasis, emphasis, next_interest, discount, rho, weight)
        return self._compute_loss(arguments, huber_delta, return_td_error)

    def sequence_loss(
        self,
        emphasis: PerRow,
        next_emphasis: Tensor,
        next_interest: PerRow,
        discount: PerRow,
        lam: PerRow = 0.95,
        truncated: Tensor | bool = False,
        *,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute `loss` on a rollout in forward order, with λ-returns that extend to earlier rows.

        A row's error is δ̄_t + γ_{t+1} ρ_t λ · (the previous row's error). See `TD.sequence_loss`
        for the layout, `lam` and `truncated`.
        """
        arguments = _name_arguments(next_emphasis, emphasis, next_interest, discount, rho, weight)
        return self._compute_loss(arguments, huber_delta, return_td_error, (lam, truncated))


class GradientEmphasis(GradientOptimizer):
    """Learn the emphasis by a gradient rule, which a subclass sets as `rule`."""

    backward_in_time = True

    def loss(
        self,
        emphasis: PerRow,
        next_emphasis: Tensor,
        next_interest: PerRow,
        discount: PerRow,
        *,
        next_secondary: Tensor,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute the loss as `EmphasisTD.loss` does, from an `emphasis` that carries its gradient.

        Args:
            next_secondary: h(S_{t+1}). Its gradient reaches `secondary_params` only.

        Raises:
            ValueError: if a prediction is detached, or comes from another network.
        """
        arguments = _name_arguments(
            next_emphasis, emphasis, next_interest, discount, rho, weight
        ) | {"next_secondary": next_secondary}
        return self._compute_loss(arguments, huber_delta, return_td_error)

    def sequence_loss(
        self,
        emphasis: PerRow,
        next_emphasis: Tensor,
        next_interest: PerRow,
        discount: PerRow,
        lam: PerRow = 0.95,
        truncated: Tensor | bool = False,
        *,
        next_secondary: Tensor,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute the loss as `EmphasisTD.sequence_loss` does, and differentiate the λ-return."""
        arguments = _name_arguments(
            next_emphasis, emphasis, next_interest, discount, rho, weight
        ) | {"next_secondary": next_secondary}
        return self._compute_loss(arguments, huber_delta, return_td_error, (lam, truncated))


class GEM(GradientEmphasis):
    """Learn the emphasis by GTD2 (Zhang et al. 2020). Do not detach `emphasis`.

        w += α [h (∇m(S_{t+1}) − γρ ∇m(S_t)) − η w]
        κ += α₂ (δ̄ − h) ∇h

    The ridge η is `weight_decay`, 0 by default.
    """

    rule = staticmethod(rules.compute_gtd2_update)


class TDEC(GradientEmphasis):
    """Learn the emphasis with gradient correction (Cao et al.). Do not detach `emphasis`.

    w += α (δ̄ ∇m(S_{t+1}) − γρ h ∇m(S_t))
    κ += α₂ (δ̄ − h) ∇h
    """

    rule = staticmethod(rules.compute_tdc_update)


class TDERC(TDEC):
    """Learn the emphasis with regularized correction (Cao et al.). Do not detach `emphasis`.

    It is `TDEC` with κ += α₂ [(δ̄ − h) ∇h − ξ κ], where ξ is `secondary_decay`, 1 by default.
    """

    default_secondary_decay = 1.0


def _name_arguments(*arguments: Any) -> dict[str, Any]:
    names = ("next_emphasis", "emphasis", "next_interest", "discount", "rho", "weight")
    return dict(zip(names, arguments, strict=True))
