"""Scaling rewards by the running discounted return, for a critic with a bounded output."""

import torch
from torch import Tensor, nn

from tdtorch.nn.follow_on import FollowOnTrace
from tdtorch.nn.normalization import Standardize


class ReturnNormalizer(nn.Module):
    """Divide rewards by max(std G, max |G| / `max_return`), for G_t = R_t + γ_t G_{t−1}.

    Values then lie within about ±`max_return`. G continues through a truncation, as a value does.

    Args:
        members: each has its own statistics.
        envs: the parallel streams of one member.
        max_return: the limit on the scaled G.

    >>> normalizer = ReturnNormalizer(members=1, envs=1)
    >>> normalizer.update(reward=torch.full((1, 2), 10.0), discount=torch.full((1, 2), 0.5))
    >>> normalizer(torch.tensor([[6.0]]))  # max G is 15, and std G is 2.5
    tensor([[2.]])
    """

    max_abs_return: Tensor

    def __init__(self, members: int, envs: int, max_return: float = 5.0) -> None:
        super().__init__()
        self.envs, self.max_return = envs, max_return
        self.running_return = FollowOnTrace((members, envs))  # with the reward as its interest
        self.moments = Standardize(1, members)
        self.register_buffer("max_abs_return", torch.zeros(members, 1))

    @torch.no_grad()
    def update(self, reward: Tensor, discount: Tensor) -> None:
        """Add the next rows [members, rows] in time order. Row r is from stream r % envs."""
        row_count = reward.shape[1]
        reward, discount = (
            nn.functional.pad(x, (0, -row_count % self.envs))
            .unflatten(1, (-1, self.envs))
            .transpose(0, 1)
            for x in (reward, discount)
        )
        returns = self.running_return(discount, interest=reward).transpose(0, 1)
        returns = returns.flatten(1)[:, :row_count]
        self.moments.update(returns.unsqueeze(-1))
        self.max_abs_return.clamp_(min=returns.abs().amax(1, keepdim=True))

    @property
    def scale(self) -> Tensor:
        """The divisor [members, 1], which is 1 until a reward differs from 0."""
        scale = self.moments.variance[..., 0].sqrt().maximum(self.max_abs_return / self.max_return)
        return scale.where(self.max_abs_return > 0, 1.0)

    def forward(self, reward: Tensor, discount: Tensor | None = None) -> Tensor:
        """Scale rewards [members, rows]. `discount` is unused, since there is no offset."""
        return reward / self.scale
