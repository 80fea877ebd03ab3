"""The actor-critic for online control: twin critics, and an entropy coefficient that adapts."""

import torch
from gymnasium import spaces
from torch import Tensor

from tdtorch._utils.trees import Tree
from tdtorch.algorithms.config import SoftActorCriticConfig
from tdtorch.algorithms.emphatic_actor_critic import EmphaticActorCritic
from tdtorch.nn import Critic
from tdtorch.nn.ensemble import repeat_members
from tdtorch.nn.factories import NetworkFactories
from tdtorch.nn.policies import ActionValue

_ENTROPY_COEFFICIENT_RATE = 2e-3


class SoftActorCritic(EmphaticActorCritic):
    """`EmphaticActorCritic` with two action-value critics, and an entropy target.

        q = mean(q₁, q₂) + pessimism · (min(q₁, q₂) − mean(q₁, q₂))
        c ← c (1 + 0.002 clip((target − entropy) / components, −1, 1))

    It takes the same arguments, with a `SoftActorCriticConfig`.
    """

    config: SoftActorCriticConfig
    config_class = SoftActorCriticConfig
    scales_secondary_decay = True
    entropy_coefficient: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        config: SoftActorCriticConfig | None = None,
        networks: NetworkFactories | None = None,
        time_limit: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config, networks, time_limit)
        target = self.actor.get_entropy_target(self.config.target_entropy)
        self._entropy_target, self._component_count = target
        coefficient = torch.full((self.config.member_count, 1), self.config.entropy)
        self.register_buffer("entropy_coefficient", coefficient)

    @property
    def critic_count(self) -> int:
        return 2 if self.config.critic == "action" else 1

    def _bind_state(self, critic: Critic, obs: Tree) -> ActionValue:
        encoded = critic.encode(repeat_members(obs, 2))
        return lambda action: self._combine_twins(
            critic.evaluate(encoded, repeat_members(action, 2))
        )

    def _combine_twins(self, values: Tensor) -> Tensor:
        both = values.unflatten(0, (2, -1))
        return both.mean(0).lerp(both.amin(0), self.config.pessimism)

    @torch.no_grad()
    def _update_entropy_coefficient(self, entropy: Tensor) -> Tensor:
        deficit = (self._entropy_target - entropy.mean(1, keepdim=True)) / self._component_count
        coefficient = self.entropy_coefficient
        return coefficient.addcmul_(
            coefficient, deficit.clamp(-1, 1), value=_ENTROPY_COEFFICIENT_RATE
        )
