"""Keeping an actor near a fixed behaviour, so that importance ratios stay usable."""

import torch
from torch import Tensor, nn

_INITIAL_LOGIT, _MAX_LOGIT, _LOGIT_RATE = 5.0, 10.0, 0.05


class KLConstraint(nn.Module):
    """Mixes an actor's objective with the likelihood of the behaviour's actions.

        (1 − w) objective + w log π(A_t|S_t)

    Each member's w starts near 1, so that its actor first imitates the behaviour. It then falls
    while the batch's estimate of KL(μ‖π) is below `max_kl`, and rises while that is above.
    """

    logit: Tensor

    def __init__(self, member_count: int, max_kl: float) -> None:
        super().__init__()
        self.max_kl = max_kl
        self.register_buffer("logit", torch.full((member_count, 1), _INITIAL_LOGIT))

    def forward(self, objective: Tensor, log_rho: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixed objective and each row's term of the KL; all are [members, rows]."""
        log_rho = log_rho.nan_to_num(torch.nan, neginf=0.0)  # an action outside the bounds
        kl = -log_rho.detach()
        excess = (kl.mean(1, keepdim=True) / self.max_kl - 1).clamp(-1, 1)
        self.logit.add_(excess, alpha=_LOGIT_RATE).clamp_(-_MAX_LOGIT, _MAX_LOGIT)
        return objective.lerp(log_rho, 0.5 + 0.5 * (self.logit / 2).tanh()), kl
