"""Actor-critic control on a Gymnasium task."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import nn

from tdtorch._utils import runtime, validation
from tdtorch._utils.methods import FOLLOW_ON
from tdtorch._utils.spaces import serialize_space
from tdtorch.algorithms import EmphaticActorCritic, NormalizedActorCritic, SoftActorCritic
from tdtorch.algorithms.base import Metrics
from tdtorch.data import Batch
from tdtorch.envs import ReturnEvaluator
from tdtorch.envs.tasks import Task, make_env, resolve_task_id
from tdtorch.lightning.population import PopulationModule
from tdtorch.lightning.settings import ControlSettings, OnlineSettings
from tdtorch.nn import NetworkFactories, Policy, extract_member, load_policy
from tdtorch.training.host_actor import HostActor
from tdtorch.training.online_source import OnlineSource
from tdtorch.training.replay_source import ReplaySource

_ALGORITHMS = EmphaticActorCritic, SoftActorCritic, NormalizedActorCritic
_SETTING_NAMES = {*ControlSettings.get_names(), *OnlineSettings.get_names()}


class ActorCritic(PopulationModule):
    """Learn a policy from a replay, with each state weighted by an emphasis.

    Under a fixed behaviour it runs `algorithms.EmphaticActorCritic`, and under `"policy"`
    `algorithms.NormalizedActorCritic`. The metric `return` is the undiscounted episode return from
    a reset, and `excursion` the discounted return from the states of uniformly random behaviour.

    A setting left at None has the default shown here, with the online one in brackets. On resuming
    it has the checkpoint's value.

    Args:
        task: a Gymnasium id, or a function that builds the environment.
        behaviour: "uniform" for random actions; a fixed policy, or the path of its checkpoint;
            "task" for the environment's `behaviour_policy`; or "policy" to act with the policy
            being learned, which takes one method.
        methods: "off-pac", "ace", "semi-gradient", "gem", "tdec", "tderc" or emphasis optimizer
            classes. "tderc" ["off-pac"].
        seeds: a count, or a list of seeds. 1.
        steps: transitions per seed, summed over its environments. 100,000.
        gamma: the discount, below 1. 0.99.
        envs: environments per seed. 10 [5].
        batch_size: replayed transitions per update, besides the new ones. 100 [127].
        replay_size: the maximum number of transitions stored per seed. 1,000,000.
        hidden: the widths of the built-in hidden layers. [64, 64] [[128, 128, 128]].
        actor_hidden: those of the actor. `hidden` [[128, 128]].
        emphasis_hidden: those of a learned emphasis. `hidden` [[128, 128]].
        critic_inputs: the indices of the flattened observation that a critic reads. All.
        actor_inputs: those that the actor reads. All.
        max_kl: the actor first imitates the behaviour, and then keeps KL(μ‖π) near this. No limit.
        critic: "action" or "state" values. "action".
        critic_optimizer: "td", "gtd2", "tdc", "tdrc" or a value optimizer class. "td".
        critic_lr: Adam's learning rate, or a mapping from methods to theirs. 2e-3 [1e-3].
        actor_lr: likewise. 3e-3 [1e-3].
        emphasis_lr: Adam's learning rate for a learned emphasis. 5e-5.
        secondary_decay: β of TDRC and ξ of TDERC. 1.
        target_rate: how far TD's target network moves per update; 1 for none. 0.05 [0.01].
        actor_period: critic updates per update of the policy and the emphasis. 2.
        entropy: the entropy's coefficient; online, its initial value. 0.003 [0.01].
        max_grad_norm: clips each member's gradient, per network. No limit.
        schedule: "constant", "exponential", "regularized" or "cosine". "exponential" ["cosine"].
        decay_share: the last fraction of the run, over which the schedule decays. 0.3 [1].
        evaluations: measurements after step 0. 10.
        episodes: episodes per measurement. 10 [5].
        excursions: states per seed for the metric `excursion`. 3 [0].
        rollout_share: limits a member's measurements to this many simulator steps per training
            step. No limit.
        deterministic: measure the most probable action or the squashed mean. False.
        architecture: online, "normalized", or "mlp" for a cheaper agent with defaults of its
            own. "normalized".
        size: of the normalized agent: "small", or "large" for a GPU. "small".
        atoms: the size of its critics' distributions; 0 for scalar critics. 101.
        warm_up: online, transitions of uniformly random behaviour first. 2,000.
        lookahead: online, the rewards that a target sums before it bootstraps. 2.
        pessimism: online, from the mean of two critics (0) to their minimum (1). 1.
        target_entropy: online, per component of an action in [−1, 1]. −0.5.
        encoder: with the three factories, a user's networks; see `nn.NetworkFactories`.

    Raises:
        ValueError: a setting is invalid, or the run cannot fit in memory.
        FloatingPointError: from `fit`, if a seed diverges online.

    >>> agent = ActorCritic("CartPole-v1", methods=["off-pac", "tderc"], seeds=2)
    >>> agent.policy("tderc", seed=1).predict([0.0, 0.0, 0.1, 0.0]) in (0, 1)
    True
    """

    algorithm: EmphaticActorCritic

    def __init__(
        self,
        task: str | Callable[[], gymnasium.Env],
        behaviour: Any = "uniform",
        *,
        methods: Any = None,
        seeds: int | list[int] | None = None,
        steps: int | float | None = None,
        gamma: float | None = None,
        envs: int | None = None,
        batch_size: int | None = None,
        replay_size: int | None = None,
        hidden: int | list[int] | None = None,
        actor_hidden: int | list[int] | None = None,
        emphasis_hidden: int | list[int] | None = None,
        critic_inputs: list[int] | None = None,
        actor_inputs: list[int] | None = None,
        max_kl: float | None = None,
        critic: str | None = None,
        critic_optimizer: Any = None,
        critic_lr: float | dict[str, float] | None = None,
        actor_lr: float | dict[str, float] | None = None,
        emphasis_lr: float | None = None,
        secondary_decay: float | None = None,
        target_rate: float | None = None,
        actor_period: int | None = None,
        entropy: float | None = None,
        max_grad_norm: float | None = None,
        schedule: str | None = None,
        decay_share: float | None = None,
        evaluations: int | None = None,
        episodes: int | None = None,
        excursions: int | None = None,
        rollout_share: float | None = None,
        deterministic: bool | None = None,
        architecture: str | None = None,
        size: str | None = None,
        atoms: int | None = None,
        warm_up: int | None = None,
        lookahead: int | None = None,
        pessimism: float | None = None,
        target_entropy: float | None = None,
        encoder: Callable[..., nn.Module] | None = None,
        actor_factory: Callable[..., nn.Module] | None = None,
        critic_factory: Callable[..., nn.Module] | None = None,
        emphasis_factory: Callable[..., nn.Module] | None = None,
    ) -> None:
        arguments = {name: x for name, x in locals().items() if name in _SETTING_NAMES}
        task = resolve_task_id(task) if isinstance(task, str) else task
        identity = {"task": task} if isinstance(task, str) else {}
        name, fixed_policy = _resolve_behaviour(behaviour, task)
        if name != "uniform":
            identity["behaviour"] = name
        settings_class = OnlineSettings if name == "policy" else ControlSettings
        networks = NetworkFactories(encoder, actor_factory, critic_factory, emphasis_factory)
        super().__init__(task, identity, networks, arguments)
        self._behaviour = [fixed_policy]  # in a list, so that it does not become a submodule
        self._configure(settings_class.from_dict(self._given))

    def _build(self) -> None:
        settings, config = self.settings, self.settings.algorithm
        arguments = self.task, self.seeds, settings.replay, settings.gamma, settings.steps
        if not isinstance(settings, OnlineSettings):
            self.data_source = ReplaySource(*arguments, *self._behaviour)
        elif len(settings.methods) > 1:
            raise ValueError(
                f'behaviour="policy" requires exactly one method, got methods={settings.methods}; '
                "create one ActorCritic per method"
            )
        else:  # a state value's target stays one step, as its ratio is
            lookahead = 1 if settings.critic == "state" else settings.lookahead
            self.data_source = OnlineSource(
                *arguments, settings.online.replace(lookahead=lookahead)
            )
        collector = self.data_source.collector
        spaces = collector.observation_space, collector.action_space
        algorithm_class: Any = next(x for x in _ALGORITHMS if x.config_class is type(config))
        self.algorithm = algorithm_class(*spaces, config, self.networks, collector.time_limit)
        if FOLLOW_ON in config.weightings:
            self.data_source.compute_trace_ratios = self._compute_trace_ratios
        fraction = settings.rollout_share
        self._evaluator = ReturnEvaluator(
            self.task,
            self.seeds,
            method_count=len(settings.methods),
            episodes=settings.episodes,
            excursions=settings.excursions,
            gamma=settings.gamma,
            step_budget=fraction and fraction * settings.steps / (settings.evaluations + 1),
        )

    def _compute_trace_ratios(self, batch: Batch) -> torch.Tensor:
        with runtime.use_eval_mode(self.algorithm.actor):
            rho = self.algorithm.compute_ratios(batch)
        return rho[self.algorithm.config.weightings.index(FOLLOW_ON)]

    def policy(self, method: str | None = None, seed: int | None = None) -> Policy:
        """Return a copy of one member's policy; by default, of the first method and seed."""
        method_index, seed_index = self.algorithm.get_member_index(method, seed)
        return Policy(
            extract_member(self.data_source.obs_normalizer, seed_index),
            extract_member(self.algorithm.actor, method_index * len(self.seeds) + seed_index),
            self._describe_policy(),
        )

    def _describe_policy(self) -> dict[str, Any]:
        collector = self.data_source.collector
        return {
            "observation_space": serialize_space(collector.observation_space),
            "action_space": serialize_space(collector.action_space),
            "architecture": self.algorithm.architecture._asdict(),
            "networks": self.networks.get_names(),
        }

    def _create_host_actor(self) -> HostActor:
        return HostActor(self.data_source.obs_normalizer, self.algorithm.actor)

    def prepare_training(self) -> None:
        if isinstance(self.data_source, OnlineSource):
            self.data_source.host_actor = self._create_host_actor()
        super().prepare_training()

    def train_block(self, count: int) -> Metrics:
        metrics = super().train_block(count)
        if isinstance(self.data_source, OnlineSource):  # its data would be corrupted too
            self.data_source.check_finite(self.algorithm.find_finite_members()[0].cpu())
        return metrics

    def _measure_task(self) -> Metrics:
        collector = self.data_source.collector
        self._evaluator.reset_seed_bits = collector.reset_seed_bits
        act = partial(self._create_host_actor().act, deterministic=self.settings.deterministic)
        returns = self._evaluator.evaluate(act, collector.get_normalization())
        return {name: torch.from_numpy(values) for name, values in returns.items()}

    def _measure_baselines(self) -> Metrics:
        baselines = self._evaluator.compute_baseline_returns()
        return {name: torch.from_numpy(values) for name, values in baselines.items()}

    def _close(self) -> None:
        super()._close()
        self._evaluator.close()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what `load_policy` needs to rebuild a policy without the task."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["tdtorch"]["policy"] = self._describe_policy()


def _resolve_behaviour(behaviour: Any, task: Task) -> tuple[str, Any]:
    """Return the behaviour's name in a checkpoint, and its policy if that is a user's."""
    if not isinstance(behaviour, str | os.PathLike):
        return "user policy", behaviour
    if behaviour == "user policy":
        raise ValueError("the run had a user's policy as its behaviour; pass it again")
    if Path(behaviour).suffix:
        return str(behaviour), load_policy(behaviour)
    name = validation.resolve_choice("behaviour", behaviour, ("uniform", "policy", "task"))
    if name != "task":
        return name, None
    with make_env(task) as env:
        if not env.has_wrapper_attr("behaviour_policy"):
            raise ValueError(
                f'behaviour="task" needs a method behaviour_policy in the task {task!r}'
            )
        policy = env.get_wrapper_attr("behaviour_policy")
    return name, policy
