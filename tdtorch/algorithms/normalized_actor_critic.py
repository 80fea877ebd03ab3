"""The default agent for online control: soft actor-critic on normalized, categorical critics."""

from typing import Any

import torch
from torch import Tensor

from tdtorch._utils.runtime import use_eval_mode
from tdtorch._utils.trees import Tree, map_leaves
from tdtorch.algorithms.base import LazyMetrics, Metrics
from tdtorch.algorithms.config import NormalizedActorCriticConfig
from tdtorch.algorithms.soft_actor_critic import SoftActorCritic
from tdtorch.data import Batch
from tdtorch.nn import CategoricalCritic, Critic, project_weights
from tdtorch.nn.ensemble import repeat_members
from tdtorch.nn.factories import Architecture
from tdtorch.nn.policies import ActionValue


class NormalizedActorCritic(SoftActorCritic):
    """`SoftActorCritic` on `NormalizedBackbone`s, with `CategoricalCritic`s.

    Scale `batch.reward` with a `ReturnNormalizer`, since the critics' range is ±5. A target is

        r + γ (Z(s′, a′) + c (−log π(a′|s′) − target entropy)),

    where Z mixes the two target critics, with the weight (1 + pessimism) / 2 on the lower mean. The
    critics normalize (s, a) and (s′, a′) in one joint batch. Everything else reads a network with
    its running statistics. There is no saturation penalty.

    A gradient rule, a user's rule or `critic_factory` makes the critics scalar, as `atoms=0` does.
    It takes the arguments of `EmphaticActorCritic`, with a `NormalizedActorCriticConfig`.
    """

    config: NormalizedActorCriticConfig
    config_class = NormalizedActorCriticConfig
    saturation_penalty = 0.0

    def _get_architecture(self) -> Architecture:
        atoms = self.config.atoms if self.config.critic_optimizer == "td" else 0
        return super()._get_architecture()._replace(normalized=True, atoms=atoms)

    def update(
        self, batch: Batch, noise: Tensor | None = None, with_metrics: bool = True
    ) -> Metrics:
        updates_actor = self.update_count % self.update_period == 0
        metrics = super().update(batch, noise, with_metrics)
        project_weights(self.critic.network)
        if updates_actor:
            project_weights(self.actor)
        return metrics

    def _backward_action_critic(self, batch: Batch, obs: Tree, noise: Tensor) -> LazyMetrics:
        reward, discount, next_obs = self._get_target_transition(batch)
        with torch.no_grad(), use_eval_mode(self.actor):
            next_policy = self.actor(next_obs)
            next_action = self.actor.encode_action(next_policy.from_noise(noise))
            bonus = self.actor.compute_entropy(next_policy, noise) - self._entropy_target
            reward = torch.addcmul(reward, discount, self.entropy_coefficient * bonus)
        action = self._per_member(self.actor.encode_action(batch.action))
        # One batch, with (s, a) in its first half and (s′, a′) in its second.
        joint = map_leaves(lambda *x: torch.cat(x, dim=1), (obs, action), (next_obs, next_action))
        inputs: tuple[Tree, Tensor] = repeat_members(joint, 2)
        row_count = reward.shape[1]
        critic = self.critic.network
        target_critic: Any = self.critic.update_target()
        if not isinstance(critic, CategoricalCritic):
            return self._backward_scalar_critic(inputs, target_critic, reward, discount)

        if target_critic is critic:
            logits, next_logits = critic.compute_logits(*inputs).split(row_count, dim=1)
        else:
            logits = critic.compute_logits(*inputs, slice(row_count))
            with torch.no_grad():
                next_logits = target_critic.compute_logits(*inputs, slice(row_count, None))
        with torch.no_grad():
            first, second = next_probs = next_logits.softmax(-1).unflatten(0, (2, -1))
            first_mean, second_mean = critic.compute_mean(next_probs)
            second_weight = 0.5 + self.config.pessimism / 2 * (first_mean - second_mean).sign()
            target = critic.project(
                first.lerp(second, second_weight.unsqueeze(-1)), reward, discount
            )
        logits = logits.unflatten(0, (2, -1))
        losses = critic.compute_loss(logits, target)
        losses.mean(-1).sum().backward()

        def compute_td_error() -> Tensor:
            return critic.compute_mean(target - logits.softmax(-1).mean(0))

        return {"critic_loss": lambda: losses.mean(0), "td_error": compute_td_error}

    def _backward_scalar_critic(
        self, inputs: Any, target_critic: Critic, reward: Tensor, discount: Tensor
    ) -> LazyMetrics:
        row_count = reward.shape[1]
        values, secondary = self.critic.predict(*inputs)
        with self.critic.use_bootstrap_grad_mode():
            next_values = values if target_critic is self.critic.network else target_critic(*inputs)
            next_value = self._combine_twins(next_values[:, row_count:])
        operands = values[:, :row_count], *repeat_members((next_value, reward, discount), 2)
        secondary = {name: x[:, :row_count] for name, x in secondary.items()}
        self.critic.optimizer.loss(*operands, **secondary).backward()
        return self._describe_td_error(*operands)

    def _bind_state(self, critic: Critic, obs: Tree) -> ActionValue:
        # Batch statistics would hide from the actor what a shift of all its actions gains.
        with use_eval_mode(critic):
            action_value = super()._bind_state(critic, obs)
        return use_eval_mode(critic)(action_value)
