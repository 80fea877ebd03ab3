"""Adam for a population: each member takes the step that it would take alone, at its own rate."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_SIMD_WIDTH = 16  # floats in the widest register


def create_adam(params: Any, **options: Any) -> torch.optim.Adam:
    """Return torch's Adam, fused by default."""
    optimizer = torch.optim.Adam(params, **{"fused": True, **options})
    # Without a GPU, this check probes for one at every step, which is a tenth of a small update.
    vars(optimizer)["_accelerator_graph_capture_health_check"] = _skip_check
    return optimizer


def _skip_check() -> None:
    pass


def create_param_groups(params: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    """Group the trainable parameters for `create_adam`.

    Its fused CPU kernel rounds the elements after the last full register differently, and which
    those are depends on the population's size. Such parameters use the unfused path.
    """
    params = [x for x in params if x.requires_grad]
    by_path = {
        fused: [x for x in params if (x[0].numel() % _SIMD_WIDTH == 0) == fused]
        for fused in (True, False)
    }
    return [{"params": group, "fused": fused} for fused, group in by_path.items() if group]


class PopulationOptimizer(nn.Module):
    """Steps `optimizer`, with gradient clipping and a learning rate per member.

    Args:
        lr_factors: each member's factor on the learning rate; torch has one rate per tensor.
        max_grad_norm: the limit on the norm of each member's gradient, or None.
    """

    rate_deficit: Tensor

    def __init__(
        self, optimizer: Optimizer, lr_factors: Sequence[float], max_grad_norm: float | None
    ) -> None:
        super().__init__()
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.register_buffer("rate_deficit", 1 - torch.tensor(lr_factors), persistent=False)
        self._has_member_rates = any(factor != 1 for factor in lr_factors)
        self._params = [x for group in optimizer.param_groups for x in group["params"]]
        self._placement: Any = None

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and clear them. Without any it does nothing."""
        if not (params := [x for x in self._params if x.grad is not None]):
            return
        if self._placement != (placement := (params[0].device, id(self.optimizer.state))):
            self._placement = placement  # the parameters were moved, or the state was loaded
            self._move_optimizer_state_to_device(params[0].device)
        if self.max_grad_norm is not None:
            _clip_gradients([x.grad for x in params], self.max_grad_norm)
        previous = [x.clone() for x in params] if self._has_member_rates else []
        self.optimizer.step()
        for param, before in zip(params, previous, strict=False):
            param.addcmul_(before.sub_(param), _per_member(self.rate_deficit, param))
        for param in params:
            param.grad = None

    def _move_optimizer_state_to_device(self, device: torch.device) -> None:
        for group in self.optimizer.param_groups:
            group["fused"] |= device.type != "cpu"  # the unfused path counts steps on the host
        for param in self._params:
            state = self.optimizer.state.get(param, {})
            for name, value in state.items():
                state[name] = value.to(device, torch.float32 if name == "step" else param.dtype)


def _clip_gradients(gradients: list[Tensor], max_norm: float) -> None:
    squares = sum(x.reshape(len(x), -1).square().sum(1) for x in gradients)
    factors = (max_norm / torch.sqrt(squares)).clamp(max=1)  # type: ignore[arg-type]
    for gradient in gradients:
        gradient.mul_(_per_member(factors, gradient))


def _per_member(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
