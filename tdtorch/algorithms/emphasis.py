"""The weight that each method puts on a state: 1, the follow-on trace, or a learned emphasis."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdtorch._utils.methods import FOLLOW_ON
from tdtorch._utils.trees import Tree, map_leaves
from tdtorch.algorithms.config import AlgorithmConfig, LearningRates, get_name
from tdtorch.algorithms.critic_learner import CriticLearner
from tdtorch.data import Batch
from tdtorch.nn.ensemble import find_finite_members
from tdtorch.nn.factories import NetworkBuilder

# Larger ratios are rare spikes that would stall Adam. The clipped mass stays in its state, so a
# limit within the usual range would slow the emphasis's growth in time and raise its mean.
_MAX_RATIO = 1_000.0


class _EmphasisInputs(NamedTuple):
    """Inputs for one pass: S_{t+1} in the first half of the rows, and S_t in the second."""

    obs: Tree
    time: Tensor
    is_start: Tensor
    row_weight: Tensor


class StateWeighting(nn.Module):
    """The state weights of each method, for an interest of 1 everywhere.

    A network takes the observation and the elapsed time. Start states then have an emphasis of
    exactly 1, which is imposed: the transitions into them, with discount 0, would teach the same.

    Args:
        time_limit: the task's, or None. It sets the scale of the time input.
    """

    def __init__(
        self, config: AlgorithmConfig, builder: NetworkBuilder, time_limit: int | None
    ) -> None:
        super().__init__()
        self.weightings = [x and get_name(x) for x in config.weightings]
        self.gamma = config.gamma
        # Networks learn (1 − γ) m, which is near 1, since Adam moves a fixed distance per step.
        self.interest = 1 - config.gamma
        self.time_scale = min(time_limit or math.inf, 1 / self.interest)
        learned = [x for x in config.weightings if x not in (None, FOLLOW_ON)]
        # Checkpoints store optimizers in this order: the method table's, then a user's classes.
        learned.sort(key=lambda x: [*config.METHODS, x].index(x))
        build_network, rates = (
            partial(builder.build_emphasis, config.seeds),
            LearningRates(config.emphasis_lr),
        )
        self.learners = nn.ModuleDict(
            {get_name(x): CriticLearner(x, build_network, config, rates) for x in learned}
        )

    @property
    def is_uniform(self) -> bool:
        """Whether every method weights every state by 1."""
        return not any(self.weightings)

    def forward(self, batch: Batch, rho: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the weights [methods, seeds, rows] and the learners' losses, for such a `rho`."""
        inputs = self._prepare_inputs(batch) if self.learners else None
        weights, losses = [], []
        for name, method_rho in zip(self.weightings, rho.clamp(max=_MAX_RATIO), strict=True):
            if name is None:
                weights.append(torch.ones_like(method_rho))
            elif name == FOLLOW_ON:
                batch.require("follow_on", reason="weighting by the follow-on trace")
                weights.append(batch.follow_on)
            else:
                weight, loss = self._compute_loss(self.learners[name], method_rho, inputs)  # type: ignore[arg-type]
                weights.append(weight)
                losses.append(loss)
        return torch.stack(weights), losses

    def _prepare_inputs(self, batch: Batch) -> _EmphasisInputs:
        batch.require("elapsed", "not_done", reason="a learned emphasis")
        elapsed = torch.cat([batch.elapsed + 1, batch.elapsed], dim=1).to(batch.reward.dtype)
        return _EmphasisInputs(
            obs=map_leaves(lambda *halves: torch.cat(halves, dim=1), batch.next_obs, batch.obs),
            time=3 - 6 * (elapsed / -self.time_scale).exp().unsqueeze(-1),  # in [−3, 3)
            is_start=batch.elapsed == 0,
            row_weight=torch.cat([2 * batch.not_done] * 2, dim=1),
        )

    def _compute_loss(
        self, learner: CriticLearner, rho: Tensor, inputs: _EmphasisInputs
    ) -> tuple[Tensor, Tensor]:
        row_count, zeros = rho.shape[-1], torch.zeros_like(rho)
        excess, secondary = learner.predict(inputs.obs, inputs.time)
        # The emphasis is at least the interest. The clamp passes gradients straight through.
        both = excess + (self.interest - excess.detach().clamp(max=0))
        emphasis = both[:, row_count:].masked_fill(inputs.is_start, self.interest)
        weight = emphasis.detach()
        # A sample's mean ratio deviates from 1 by far more than the 1 − γ that bounds the emphasis.
        # So the second half is a control variate: it gives S_t an error of γ (1 − ρ) m(S_t), which
        # has mean 0 in every state, and cancels the ratios' noise in the emphasis's overall level.
        variate_target = torch.addcmul(
            both.detach()[:, row_count:], weight, 1 - rho, value=self.gamma
        )
        for name, h in secondary.items():  # that half trains h, and is not corrected by it
            secondary[name] = h - torch.cat([zeros, h.detach()[:, row_count:]], dim=1)
        loss = learner.optimizer.loss(
            torch.cat([emphasis, zeros], dim=1),
            both,
            torch.cat([zeros + self.interest, variate_target], dim=1),
            self.gamma,
            rho=torch.cat([rho, zeros], dim=1),
            weight=inputs.row_weight,
            **secondary,
        )
        return weight / self.interest, loss

    def compute_exact_mean(self, elapsed: Tensor) -> Tensor:
        """Return the mean of (1 − γ^(t+1)) / (1 − γ): the true one, if only time ends episodes."""
        decay = (elapsed + 1).double().mul(math.log(self.gamma or 1e-300)).exp()
        return (1 - decay).mean(-1) / self.interest

    def mask_diverged(self, finite: Tensor) -> Tensor:
        """Clear the entries of `finite` [methods, seeds] whose emphasis network is not finite."""
        for index, name in enumerate(self.weightings):
            if name in self.learners:
                finite[index] &= find_finite_members(self.learners[name])
        return finite
