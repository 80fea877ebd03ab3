"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _SECOND_MOMENT_DECAY, _COVARIANCE_DECAY = 0.9, 0.97, 0.95
_STEPS_PER_COVARIANCE_UPDATE, _STEPS_PER_BASIS_UPDATE = 2, 64


class SOAP(torch.optim.Optimizer):
    """Optimizes stacks of matrices [members, inputs, outputs], each member independently.

    On small regression networks it reaches a lower error than Adam in the same time.
    """

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update each parameter from its gradient."""
        for group in self.param_groups:
            for parameter in group["params"]:
                self._update(parameter, parameter.grad, self.state[parameter], group["lr"])

    @staticmethod
    def _update(parameter: Tensor, gradient: Tensor, state: dict[str, Any], lr: float) -> None:
        if not state:
            state.update(step=0, left=gradient @ gradient.mT, right=gradient.mT @ gradient)
            state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        step = state["step"]
        state["step"] += 1
        if step % _STEPS_PER_COVARIANCE_UPDATE == 0:
            state["left"].baddbmm_(gradient, gradient.mT, beta=_COVARIANCE_DECAY)
            state["right"].baddbmm_(gradient.mT, gradient, beta=_COVARIANCE_DECAY)
        if step % _STEPS_PER_BASIS_UPDATE == 0 or step.bit_count() == 1:
            # Double precision, since `eigh` fails to converge on some singular float32 matrices.
            covariances = (state[side].double().nan_to_num(0, 0, 0) for side in ("left", "right"))
            left, right = (torch.linalg.eigh(x)[1].to(gradient.dtype) for x in covariances)
            if step:
                to_left, to_right = left.mT @ state["bases"][0], state["bases"][1].mT @ right
                state["mean"] = to_left @ state["mean"] @ to_right
                square = to_left.square() @ state["square"] @ to_right.square()
                state["square"] = square.maximum(state["mean"].square())  # which bounds the step
            state["bases"] = left, right
        left, right = state["bases"]
        rotated = left.mT @ gradient @ right
        state["mean"].lerp_(rotated, 1 - _MOMENTUM)
        state["square"].lerp_(rotated.square_(), 1 - _SECOND_MOMENT_DECAY)
        direction = state["mean"] / state["square"].sqrt().add_(1e-12)
        correction = (1 - _SECOND_MOMENT_DECAY ** (step + 1)) ** 0.5
        parameter.baddbmm_(left @ direction, right.mT, alpha=-lr * correction)
