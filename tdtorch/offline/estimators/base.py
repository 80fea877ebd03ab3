"""What the two models of the environment have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.offline.intervals import Estimate

UNSUPPORTED_CODES = "unsupported_actions", "unsupported_states", "unlogged_steps"


class ValueFunction(Protocol):
    """A policy's values."""

    def __call__(self, obs: Tensor, action: Tensor | None, steps: Tensor) -> Tensor:
        """Return q(obs, action), or v(obs) if `action` is None, after `steps` of an episode."""


@dataclass
class ModelResult:
    """What a model says about one policy.

    Attributes:
        estimate: the policy's value in the model.
        lstd: the least-squares TD estimate, on the model's features.
        correction: what the model's errors on held-out rows are worth, by `lstd`'s values.
        value_function: that of `lstd`, which is fast enough to call on every row.
        critic: the model's values, for `Report.critic`.
        absolute_return: the expected Σ γ^t |R_{t+1}|.
    """

    estimate: Estimate
    lstd: Estimate
    correction: Estimate
    value_function: ValueFunction
    critic: nn.Module
    absolute_return: float


class Model(Protocol):
    """A model of the environment. It is fitted once, and then evaluates any number of policies."""

    def evaluate(self, policy: LoggedPolicy) -> ModelResult:
        """Return the policy's value, with the checks of its support in the logs."""


class Critic(nn.Module):
    """Gives v(obs), or q(obs, action), for a batch in the form that the logs were given in."""

    def __init__(self, predict: ValueFunction, policy: LoggedPolicy) -> None:
        super().__init__()
        self._predict, self._policy = predict, policy

    def forward(self, obs: Any, action: Any = None) -> Tensor:
        obs, action = self._policy.convert_batch(obs, action)
        return self._predict(obs, action, torch.zeros(len(obs), dtype=torch.int64))
