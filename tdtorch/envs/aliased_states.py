"""Imani, Graves and White's (2018) problem, on which an actor fails without an emphasis.

From state 0 the action leads to state 1 or state 2, where the next action ends the episode. An
actor with `actor_inputs=[0]` cannot tell those two apart. Weighted by the behaviour's visits it
converges to a return of 1, and weighted by the emphasis to 2.
"""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch.distributions import Categorical


class AliasedStates(gymnasium.Env):
    """In state 0, action a leads to state 1 + a. State 1 pays 2 (1 − a), and state 2 pays a."""

    def __init__(self) -> None:
        self.observation_space, self.action_space, self.state = Box(0, 1, (3,)), Discrete(2), 0

    def behaviour_policy(self, obs: torch.Tensor) -> Categorical:
        """Return the published behaviour."""
        return Categorical(torch.tensor([0.25, 0.75]).expand(len(obs), 2))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return np.eye(3, dtype=np.float32)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated = float((0, 2 * (1 - action), action)[self.state]), self.state > 0
        self.state = self.state or 1 + int(action)
        return np.eye(3, dtype=np.float32)[self.state], reward, terminated, False, {}
