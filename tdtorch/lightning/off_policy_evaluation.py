"""Off-policy evaluation of a fixed policy, on a Gymnasium task or on logs."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from tdtorch._utils import seeding
from tdtorch._utils.methods import FOLLOW_ON
from tdtorch._utils.spaces import flatten_batch
from tdtorch._utils.trees import map_leaves
from tdtorch.algorithms import PolicyEvaluation
from tdtorch.algorithms.base import Metrics
from tdtorch.data import Transitions
from tdtorch.envs import Collector, MonteCarloReference, compute_reference, get_spaces
from tdtorch.envs.policy_adapters import MixturePolicy
from tdtorch.envs.tasks import resolve_task_id
from tdtorch.lightning.population import PopulationModule
from tdtorch.lightning.settings import EvaluationSettings, LogSettings
from tdtorch.nn import NetworkFactories, RandomFeatures, extract_member
from tdtorch.nn.factories import FlattenEncoder
from tdtorch.nn.normalization import Affine
from tdtorch.training.evaluation_source import EvaluationSource
from tdtorch.training.logged_inputs import LoggedCritic
from tdtorch.training.logged_source import LoggedSource

_FEATURE_SAMPLE_ENVS, _FEATURE_SAMPLE_PURPOSE = 5, "survey"
_SETTING_NAMES = {*EvaluationSettings.get_names(), *LogSettings.get_names()}


class OffPolicyEvaluation(PopulationModule):
    """Learn the values of `policy` from another policy's data, by `algorithms.PolicyEvaluation`.

    Ratios are not clipped, and a time limit does not end the return. The metric `value` is the mean
    prediction over the measured states, or over the logs' start states. `monte_carlo_value` is the
    simulator's answer, and `value_error` the root mean square of the differences.
    `tdtorch.evaluate` adds an interval and a verdict on logs.

    A setting left at None has the default shown here, with the one on logs in brackets. On
    resuming it has the checkpoint's value.

    Args:
        task: a Gymnasium id, a function that builds the environment, or logs as `Transitions`.
        policy: maps a batch of observations, on the CPU, to a torch distribution over actions. On
            logs it may return the actions themselves.
        behaviour: likewise; by default, the mixture that `distance` defines.
        methods: "td", "gtd2", "tdc", "tdrc", "etd", "semi-gradient", "gem", "tdec", "tderc" or
            optimizer classes. "tderc" ["td"].
        seeds: a count, or a list of seeds; on logs, bootstrap replicates. 1 [5].
        steps: transitions per seed; on logs, updates. 100,000 [10,000].
        gamma: the discount, below 1. 0.99.
        envs: environments per seed. 10.
        batch_size: replayed transitions per update, besides the new ones. 100 [128].
        replay_size: the maximum number of transitions stored per seed. 1,000,000.
        hidden: the widths of the built-in hidden layers. [64, 64].
        emphasis_hidden: those of a learned emphasis. `hidden`.
        critic_inputs: the indices of the flattened observation that a critic reads. All.
        critic: on logs, "action" or "state" values. "action", unless a method has an emphasis.
        critic_lr: Adam's learning rate, or a mapping from methods to theirs. 2e-3 [5e-3].
        emphasis_lr: Adam's learning rate for a learned emphasis. 5e-5.
        secondary_decay: β of TDRC and ξ of TDERC. 1.
        target_rate: how far TD's target network moves per update; 1 for none. 1 [0.1].
        max_grad_norm: clips each member's gradient, per network. No limit.
        schedule: "constant", "exponential", "regularized" or "cosine". "exponential".
        decay_share: the last fraction of the run, over which the schedule decays. 0.3 [0.6].
        distance: the probability that the behaviour takes a uniformly random action, and not the
            policy's. 1.
        features: if not 0, values are linear in this many random features. 0.
        evaluations: measurements after step 0. 10 [20].
        states: how many of the behaviour's states to measure at; 0 for start states. 0.
        episodes: how many start states that is. 10.
        rollouts: Monte Carlo returns per state; 0 for none. 4.
        rollout_share: limits the Monte Carlo returns to this many simulator steps per training
            step. No limit.
        encoder: with the two factories, a user's networks; see `nn.NetworkFactories`.

    Raises:
        ValueError: a setting is invalid, or the behaviour does not cover the policy's actions.

    >>> policy = lambda obs: torch.distributions.Categorical(logits=obs[:, :2])
    >>> OffPolicyEvaluation("CartPole-v1", policy).critic()(torch.zeros(5, 4)).shape
    torch.Size([5])
    """

    algorithm: PolicyEvaluation

    def __init__(
        self,
        task: str | Callable[[], gymnasium.Env] | Transitions,
        policy: Any,
        behaviour: Any = None,
        *,
        methods: Any = None,
        seeds: int | list[int] | None = None,
        steps: int | float | None = None,
        gamma: float | None = None,
        envs: int | None = None,
        batch_size: int | None = None,
        replay_size: int | None = None,
        hidden: int | list[int] | None = None,
        emphasis_hidden: int | list[int] | None = None,
        critic_inputs: list[int] | None = None,
        critic: str | None = None,
        critic_lr: float | dict[str, float] | None = None,
        emphasis_lr: float | None = None,
        secondary_decay: float | None = None,
        target_rate: float | None = None,
        max_grad_norm: float | None = None,
        schedule: str | None = None,
        decay_share: float | None = None,
        distance: float | None = None,
        features: int | None = None,
        evaluations: int | None = None,
        states: int | None = None,
        episodes: int | None = None,
        rollouts: int | None = None,
        rollout_share: float | None = None,
        encoder: Callable[..., nn.Module] | None = None,
        critic_factory: Callable[..., nn.Module] | None = None,
        emphasis_factory: Callable[..., nn.Module] | None = None,
    ) -> None:
        arguments = {name: x for name, x in locals().items() if name in _SETTING_NAMES}
        networks = NetworkFactories(encoder, None, critic_factory, emphasis_factory)
        if isinstance(task, Transitions):
            if behaviour is not None:
                raise ValueError("logs take no behaviour; put its log_prob in them")
            super().__init__(None, {"rows": len(task)}, networks, arguments)
        else:
            task = resolve_task_id(task) if isinstance(task, str) else task
            super().__init__(
                task, {"task": task} if isinstance(task, str) else {}, networks, arguments
            )
        self._inputs = task, policy, behaviour  # in a tuple, so that they do not become submodules
        self._configure(
            (LogSettings if self.task is None else EvaluationSettings).from_dict(self._given)
        )

    def _build(self) -> None:
        settings, config = self.settings, self.settings.algorithm
        task, policy, behaviour = self._inputs
        has_trace, features = FOLLOW_ON in config.weightings, None
        self._reference: MonteCarloReference | None = None
        networks = self.networks
        if isinstance(task, Transitions):
            source = LoggedSource(
                task,
                policy,
                self.seeds,
                settings.logged,
                config.gamma,
                has_trace,
                encoder=networks.encoder,
            )
            self.data_source, time_limit = source, source.time_limit
            networks = source.inputs.adapt_networks(networks)
        else:
            if settings.distance < 1:
                if behaviour is not None:
                    raise ValueError("give a behaviour or a distance, which defines one, not both")
                behaviour = MixturePolicy(policy, *get_spaces(task), settings.distance)
            self.data_source = EvaluationSource(
                policy, task, self.seeds, settings.replay, config.gamma, settings.steps, behaviour
            )
            self.data_source.compute_trace_ratios = attrgetter("rho") if has_trace else None
            time_limit = self.data_source.collector.time_limit
            if settings.features:
                sample = torch.stack([self._sample_observations(seed) for seed in self.seeds])
                features = RandomFeatures(sample, settings.features, seeds=self.seeds)
        self.algorithm = PolicyEvaluation(
            self.data_source.observation_space,
            config,
            networks,
            time_limit,
            features=features,
            scale_decay=self.task is None,
        )

    def _sample_observations(self, seed: int) -> Tensor:
        """Return observations for fitting a seed's features, from episodes that are not learned."""
        seeds = [seeding.derive_seed(seed, _FEATURE_SAMPLE_PURPOSE)]
        behaviour = self.data_source.collector.behaviour
        with Collector(self.task, seeds, _FEATURE_SAMPLE_ENVS, behaviour) as collector:
            obs = collector.rollout(collector.state_sampling_steps).obs
            return flatten_batch(collector.observation_space, obs, torch.float64).flatten(0, 2)

    def critic(self, method: str | None = None, seed: int | None = None) -> nn.Module:
        """Return a copy of one member's critic, from raw observations to values."""
        seed_index, source = self.algorithm.get_member_index(method, seed)[1], self.data_source
        units = (float(unit[seed_index]) for unit in self._get_value_units())
        critic = nn.Sequential(self.algorithm.extract_critic(method, seed), Affine(*units))
        if isinstance(source, LoggedSource):
            return LoggedCritic(source.inputs, [critic])
        return nn.Sequential(extract_member(self._get_preprocessor(), seed_index), critic).eval()

    def _get_preprocessor(self) -> nn.Module:
        if self.algorithm.features is None:
            return self.data_source.obs_normalizer
        flatten = FlattenEncoder(self.data_source.observation_space, normalized=False)
        return nn.Sequential(
            flatten.to(self.algorithm.features.units.weight), self.algorithm.features
        )

    def _get_value_units(self) -> tuple[Tensor, Tensor]:
        source = self.data_source
        if not isinstance(source, LoggedSource):
            return source.value_normalizer.get_units()
        ones = torch.ones(len(self.seeds), 1, dtype=torch.float64, device=self.device)
        return source.value_offset * ones, source.value_scale * ones

    def _get_reference(self) -> MonteCarloReference:
        if self._reference is None:
            settings, collector = self.settings, self.data_source.collector
            self._reference = compute_reference(
                collector.task,
                self.data_source.policy,
                collector.behaviour,
                gamma=settings.gamma,
                states=settings.states,
                episodes=settings.episodes,
                rollouts=settings.rollouts,
                step_budget=settings.rollout_share and settings.rollout_share * settings.steps,
                reset_seed_bits=collector.reset_seed_bits,
            )
        return self._reference

    def _measure_task(self) -> Metrics:
        def to_seeds(x: Tensor) -> Tensor:
            return x.to(self.device).expand(len(self.seeds), *x.shape)

        if self.task is None:
            inputs = to_seeds(self.data_source.start_inputs.flatten(0, 1))
        else:
            inputs = self._get_preprocessor()(map_leaves(to_seeds, self._get_reference().obs))
        offset, scale = self._get_value_units()
        values = (offset + scale * self.algorithm.predict(inputs)).cpu()
        metrics = {"value": values.mean(-1)}
        if self.task is not None and len(self._get_reference().returns):
            expected = self._get_reference().values
            metrics["value_error"] = (values - expected).square().mean(-1).sqrt()
            metrics["monte_carlo_value"] = expected.mean().expand(values.shape[:2])
            if self.settings.states:
                metrics["relative_error"] = metrics["value_error"] ** 2 / expected.var(correction=0)
        return metrics

    def _measure_baselines(self) -> Metrics:
        return {} if self.task is None else self._get_reference().compute_baselines()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the Monte Carlo returns too, which can take minutes to repeat."""
        super().on_save_checkpoint(checkpoint)
        if self._reference is not None:
            checkpoint["tdtorch"]["monte_carlo_reference"] = tuple(self._reference)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore them."""
        super().on_load_checkpoint(checkpoint)
        if reference := checkpoint["tdtorch"].get("monte_carlo_reference"):
            self._reference = MonteCarloReference(*map_leaves(Tensor.cpu, reference))
