"""Learners of values, from single transitions or from rollouts.

Throughout, δ = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t), ρ = ρ_t and h = h(S_t), and right-hand
sides use the weights from before the step. For action values, pass q(S_t, A_t) as `value` and the
target policy's expected or sampled q(S_{t+1}, ·) as `next_value`, with no ratio.
"""

from typing import Any

from torch import Tensor

from tdtorch import rules
from tdtorch._utils.rows import PerRow
from tdtorch.optim.base import GradientOptimizer, Loss, TDOptimizer


class TD(TDOptimizer):
    """Learn by semi-gradient TD. Get the loss from `loss`; the rest of the loop is as usual.

        θ += α ρ δ ∇v(S_t)

    >>> import torch
    >>> w = torch.zeros(2, requires_grad=True)
    >>> optimizer = TD([w], lr=0.5)
    >>> optimizer.loss(w[0], w[1], reward=1.0, discount=0.9).backward()
    >>> optimizer.step()
    >>> w.tolist()
    [0.5, 0.0]
    """

    def loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        *,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute a scalar whose gradient is minus the batch's mean update.

        Every argument has the shape of `value`, or is a single number.

        Args:
            value: v(S_t).
            next_value: v(S_{t+1}), from the true final observation if the episode was truncated.
            reward: R_{t+1}.
            discount: γ_{t+1}, which is 0 on termination only.
            rho: the importance ratio π(A_t|S_t) / μ(A_t|S_t).
            weight: a factor on each row's whole update, such as a learned emphasis.
            huber_delta: clip δ to this magnitude in the update, which gives the Huber loss.
            return_td_error: also return each row's δ, unclipped, unweighted and detached.

        Returns:
            The loss, whose value is half the mean of `weight` · δ², or the mean weighted Huber
            loss. With `return_td_error`, the pair (loss, δ).

        Raises:
            ValueError: if a shape differs from that of `value`, or a number is out of range.
        """
        arguments = _name_arguments(value, next_value, reward, discount, rho, weight)
        return self._compute_loss(arguments, huber_delta, return_td_error)

    def sequence_loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        lam: PerRow = 0.95,
        truncated: Tensor | bool = False,
        *,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute `loss` on a rollout, with the λ-return as each row's target.

        Tensors are [T, ...], or [members, T, ...] with `population=True`. The error of a row is its
        λ-return minus its value, δ_t + γ_{t+1} λ ρ_{t+1} · (the next row's error). At `lam=0` this
        equals `loss`, which describes the other arguments and the result.

        Args:
            lam: λ, between 0 and 1.
            truncated: true where the next row does not continue this one. The row still bootstraps
                from its own `next_value`. The last row always counts as truncated.

        >>> import torch
        >>> w = torch.zeros(2, requires_grad=True)
        >>> TD([w]).sequence_loss(w, 0.0, [0.0, 2.0], 1.0, lam=0.5).backward()
        >>> w.grad.tolist()
        [-0.5, -1.0]
        """
        arguments = _name_arguments(value, next_value, reward, discount, rho, weight)
        return self._compute_loss(arguments, huber_delta, return_td_error, (lam, truncated))


class GradientTD(GradientOptimizer):
    """Learn values by a gradient rule, which a subclass sets as `rule`."""

    def loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        *,
        secondary: Tensor,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute the loss as `TD.loss` does, from a `next_value` that carries its gradient.

        Args:
            secondary: h(S_t). Its gradient reaches `secondary_params` only, even if it shares
                layers with the critic.

        Raises:
            ValueError: if a prediction is detached, or comes from another network.
        """
        arguments = _name_arguments(value, next_value, reward, discount, rho, weight) | {
            "secondary": secondary
        }
        return self._compute_loss(arguments, huber_delta, return_td_error)

    def sequence_loss(
        self,
        value: Tensor,
        next_value: PerRow,
        reward: PerRow,
        discount: PerRow,
        lam: PerRow = 0.95,
        truncated: Tensor | bool = False,
        *,
        secondary: Tensor,
        rho: PerRow = 1.0,
        weight: PerRow = 1.0,
        huber_delta: float | None = None,
        return_td_error: bool = False,
    ) -> Loss:
        """Compute `loss` on a rollout, differentiating the λ-return (Elelimy et al. 2025).

        See `TD.sequence_loss` for the layout, `lam` and `truncated`.
        """
        arguments = _name_arguments(value, next_value, reward, discount, rho, weight) | {
            "secondary": secondary
        }
        return self._compute_loss(arguments, huber_delta, return_td_error, (lam, truncated))


class GTD2(GradientTD):
    """Learn by GTD2 (Sutton et al. 2009). Do not detach `next_value`.

    θ += α ρ h (∇v(S_t) − γ ∇v(S_{t+1}))
    u += α₂ (ρδ − h) ∇h
    """

    rule = staticmethod(rules.compute_gtd2_update)


class TDC(GradientTD):
    """Learn by TD with gradient correction (Sutton et al. 2009). Do not detach `next_value`.

    θ += α ρ (δ ∇v(S_t) − γ h ∇v(S_{t+1}))
    u += α₂ (ρδ − h) ∇h
    """

    rule = staticmethod(rules.compute_tdc_update)


class TDRC(TDC):
    """Learn by TD with regularized corrections (Ghiassian et al. 2020).

    It is `TDC` with u += α₂ [(ρδ − h) ∇h − β u], where β is `secondary_decay`, 1 by default.
    """

    default_secondary_decay = 1.0


def _name_arguments(*arguments: Any) -> dict[str, Any]:
    names = ("value", "next_value", "reward", "discount", "rho", "weight")
    return dict(zip(names, arguments, strict=True))
