"""Overshooting-bounded gradient descent, the base optimizer of streaming agents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from tdtorch._utils import validation


class ObGD(Optimizer):
    """Bound each stream's trace update, so that it does not overshoot (Elsayed et al. 2024).

        θ += α δ e / max(1, α κ max(|δ|, 1) ‖e‖₁)

    Pass the class as the `base` of `TDLambda`, `ETD` or `TDRCLambda`. Their `loss` divides each
    stream's whole update, weight decay included, by its bound, and `step` applies the mean.

    Args:
        lr: the largest step size α. It is 1 by default, also as a `base`.
        kappa: the safety factor κ.

    Raises:
        ValueError: if `lr` or `kappa` is negative or not finite.

    >>> from tdtorch import TDLambda
    >>> w = torch.zeros(1, requires_grad=True)
    >>> optimizer = TDLambda([w], base=ObGD)
    >>> optimizer.loss(w, 0.0, reward=100.0, discount=0.0).backward()
    >>> optimizer.step()
    >>> w.item()
    0.5
    """

    def __init__(self, params: ParamsT, lr: float | Tensor = 1.0, kappa: float = 2.0) -> None:
        validation.validate_float("lr", lr)
        super().__init__(params, {"lr": lr, "kappa": validation.validate_float("kappa", kappa)})

    @staticmethod
    def compute_step_factor(
        td_error: Tensor, trace_norms: Sequence[tuple[dict[str, Any], Tensor]]
    ) -> Tensor:
        """Compute 1 / max(1, α κ max(|δ|, 1) ‖e‖₁) from each param group and its share of ‖e‖₁."""
        bounds = [norm * (group["lr"] * group["kappa"]) for group, norm in trace_norms]
        bound = sum(bounds[1:], bounds[0]) * td_error.abs().clamp_min_(1.0)
        return bound.clamp_min_(1.0).reciprocal_()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Subtract `lr` times the gradients, which the trace optimizer has already bounded."""
        if "lam" not in self.defaults:
            raise RuntimeError("ObGD needs eligibility traces; use TDLambda(params, base=ObGD)")
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                torch._foreach_add_(params, [p.grad for p in params], alpha=-float(group["lr"]))
