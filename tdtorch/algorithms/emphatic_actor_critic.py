"""Off-policy actor-critic, with each state weighted by an emphasis."""

from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from tdtorch import rules
from tdtorch._utils import seeding
from tdtorch._utils.trees import Tree
from tdtorch.algorithms.base import Algorithm, LazyMetrics
from tdtorch.algorithms.config import ActorCriticConfig
from tdtorch.algorithms.critic_learner import CriticLearner
from tdtorch.algorithms.emphasis import StateWeighting
from tdtorch.algorithms.kl_constraint import KLConstraint
from tdtorch.algorithms.population_optimizer import (
    PopulationOptimizer,
    create_adam,
    create_param_groups,
)
from tdtorch.data import Batch
from tdtorch.nn import Critic
from tdtorch.nn.ensemble import find_finite_members, repeat_members
from tdtorch.nn.factories import Architecture, NetworkBuilder, NetworkFactories
from tdtorch.nn.policies import ActionValue

# The limits on ρ under a state-value critic, from COF-PAC's protocol.
_MAX_CRITIC_RATIO, _MAX_ACTOR_RATIO = 1.0, 2.0
_TWIN_PURPOSE = "twin"


class EmphaticActorCritic(Algorithm):
    """Learn a policy from off-policy transitions, with each state weighted by an emphasis M.

        critic="action":  ψ += α M ∇ (E_π[q(S_t, A)] + c H)
        critic="state":   ψ += α M (ρ δ ∇log π(A_t|S_t) + c ∇H)

    H is the entropy less a saturation penalty. M is 1 for "off-pac", the follow-on trace for "ace",
    and learned for "semi-gradient", "gem" (COF-PAC), "tdec" and "tderc". Every gradient uses the
    weights from before the update.

    Args:
        observation_space: the environment's.
        action_space: the environment's.
        config: by default, `ActorCriticConfig()`.
        networks: a user's networks, in place of the built-in ones.
        time_limit: the environment's, which scales the time input of a learned emphasis.

    Attributes:
        actor: the policies, for inputs [members, rows, ...].
    """

    config: ActorCriticConfig
    config_class = ActorCriticConfig
    scales_secondary_decay = False
    saturation_penalty = 0.3  # on the squared mean before the tanh, relative to the entropy

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        config: ActorCriticConfig | None = None,
        networks: NetworkFactories | None = None,
        time_limit: int | None = None,
    ) -> None:
        super().__init__(config := config or self.config_class())
        self.architecture, vectorize = self._get_architecture(), config.member_count > 1
        builder = NetworkBuilder(observation_space, self.architecture, networks, vectorize)
        seeds = config.seeds * self.method_count
        self.actor = builder.build_actor(action_space, seeds)
        rates = config.get_learning_rates("actor_lr", config.methods)
        optimizer = create_adam(create_param_groups(self.actor.parameters()), lr=rates.lr)
        self.actor_stepper = PopulationOptimizer(optimizer, rates.factors, config.max_grad_norm)
        self.state_weighting = StateWeighting(config, builder, time_limit)
        twin_seeds = [seeding.derive_seed(seed, _TWIN_PURPOSE) for seed in seeds]
        action = (action_space, self.actor.action_size) if config.critic == "action" else ()
        self.critic = CriticLearner(
            config.critic_optimizer,
            lambda secondary: builder.build_critic(
                seeds + twin_seeds * (self.critic_count - 1), secondary, *action
            ),
            config,
            config.get_learning_rates("critic_lr", config.methods * self.critic_count),
            config.target_rate,
            self.scales_secondary_decay,
        )
        self.kl_constraint = (
            KLConstraint(config.member_count, config.max_kl) if config.max_kl else None
        )
        self.noise_size, self.update_period = self.actor.noise_size, config.actor_period
        self._actor_params = [x for x in self.actor.parameters() if x.requires_grad]

    def _get_architecture(self) -> Architecture:
        return Architecture.from_config(self.config)

    @property
    def critic_count(self) -> int:
        """Critics per member."""
        return 1

    def count_noise_draws(self, update_index: int) -> int:
        return (self.config.critic == "action") + (update_index % self.update_period == 0)

    def _backward(self, batch: Batch, noise: Tensor) -> LazyMetrics:
        obs = self._per_member(batch.obs)
        updates_actor = self.update_count % self.update_period == 0
        if self.config.critic == "action":
            metrics = self._backward_action_critic(batch, obs, self._per_member(noise[0]))
            if not updates_actor:
                return metrics
            policy, actor_noise = self.actor(obs), self._per_member(noise[-1])
            action_value = self._bind_state(self.critic.network, obs)
            objective = self.actor.estimate_value(action_value, policy, actor_noise)
            if self.kl_constraint or not self.state_weighting.is_uniform:
                with torch.set_grad_enabled(self.kl_constraint is not None):
                    rho, log_prob = self._compute_rho(batch, policy)
        else:
            with torch.set_grad_enabled(updates_actor):
                policy = self.actor(obs)
                rho, log_prob = self._compute_rho(batch, policy)
            metrics = self._backward_state_critic(batch, obs, rho)
            if not updates_actor:
                return metrics
            actor_noise = self._per_member(noise[-1])
            objective = rho.clamp(max=_MAX_ACTOR_RATIO) * metrics["td_error"]() * log_prob

        bonus = entropy = self.actor.compute_entropy(policy, actor_noise)
        if self.saturation_penalty:
            bonus = entropy - self.saturation_penalty * self.actor.compute_saturation(policy)
        objective = objective + self._update_entropy_coefficient(entropy) * bonus
        if not self.state_weighting.is_uniform:
            weights, emphasis_losses = self.state_weighting(batch, self._by_method(rho))
            torch.autograd.backward(emphasis_losses)
            objective = weights.flatten(0, 1) * objective
            metrics["emphasis"] = lambda: weights.flatten(0, 1)
        if self.kl_constraint:
            objective, kl = self.kl_constraint(
                objective, log_prob - self._per_member(batch.log_prob)
            )
            metrics["kl"] = lambda: kl
        # `inputs` keeps this gradient out of the critic that scores the actions.
        (-objective.mean(-1).sum()).backward(inputs=self._actor_params)
        return metrics | {"actor_loss": objective.neg, "entropy": entropy.detach}

    def _backward_action_critic(self, batch: Batch, obs: Tree, noise: Tensor) -> LazyMetrics:
        """Compute the gradients of q(S_t, A_t), which need no ratio."""
        reward, discount, next_obs = self._get_target_transition(batch)
        with torch.no_grad():
            next_policy = self.actor(next_obs)
        with self.critic.use_bootstrap_grad_mode():
            action_value = self._bind_state(self.critic.update_target(), next_obs)
            next_value = self.actor.estimate_value(action_value, next_policy, noise)
        per_critic = partial(repeat_members, count=self.critic_count)
        action = self._per_member(self.actor.encode_action(batch.action))
        value, secondary = self.critic.predict(per_critic(obs), per_critic(action))
        operands = value, *map(per_critic, (next_value, reward, discount))
        self.critic.optimizer.loss(*operands, **secondary).backward()
        return self._describe_td_error(*operands)

    def _get_target_transition(self, batch: Batch) -> list[Tree]:
        """Return each member's reward, discount and next observation, over n steps if given."""
        transition = batch.n_step_reward, batch.n_step_discount, batch.n_step_next_obs
        if batch.n_step_reward is None:
            transition = batch.reward, batch.discount, batch.next_obs
        return list(map(self._per_member, transition))

    def _backward_state_critic(self, batch: Batch, obs: Tree, rho: Tensor) -> LazyMetrics:
        """Compute the gradients of v(S_t)."""
        value, secondary = self.critic.predict(obs)
        with self.critic.use_bootstrap_grad_mode():
            next_value = self.critic.update_target()(self._per_member(batch.next_obs))
        operands = value, next_value, *map(self._per_member, (batch.reward, batch.discount))
        clipped_rho = rho.clamp(max=_MAX_CRITIC_RATIO)
        self.critic.optimizer.loss(*operands, rho=clipped_rho, **secondary).backward()
        return self._describe_td_error(*operands)

    def _describe_td_error(self, *operands: Tensor) -> LazyMetrics:
        def compute_td_error() -> Tensor:
            error = rules.compute_td_error(*operands).detach()
            return error if self.critic_count == 1 else torch.cat(error.chunk(self.critic_count), 1)

        return {
            "critic_loss": lambda: compute_td_error().square() / 2,
            "td_error": compute_td_error,
        }

    def _bind_state(self, critic: Critic, obs: Tree) -> ActionValue:
        """Return q(obs, ·). The encoder runs once, for any number of actions."""
        return partial(critic.evaluate, critic.encode(obs))

    def _update_entropy_coefficient(self, entropy: Tensor) -> Tensor | float:
        return self.config.entropy

    def _compute_rho(self, batch: Batch, policy: Any) -> tuple[Tensor, Tensor]:
        """Return ρ and log π(A_t|S_t), each [members, rows]."""
        batch.require("log_prob", reason="an importance ratio")
        log_prob = policy.log_prob(self._per_member(batch.action))
        return (log_prob.detach() - self._per_member(batch.log_prob)).exp(), log_prob

    def compute_ratios(self, batch: Batch) -> Tensor:
        return self._by_method(self._compute_rho(batch, self.actor(self._per_member(batch.obs)))[0])

    def find_finite_members(self) -> Tensor:
        critics = find_finite_members(self.critic).view(self.critic_count, -1).all(0)
        finite = self._by_method(find_finite_members(self.actor) & critics)
        return self.state_weighting.mask_diverged(finite)

    def _per_member(self, per_seed: Tree) -> Tree:
        return repeat_members(per_seed, self.method_count)
