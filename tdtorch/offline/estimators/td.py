"""Neural TD estimates: an ensemble of critics, each on its own bootstrap of the logs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tdtorch._utils import seeding
from tdtorch._utils.methods import EVALUATION_METHODS, FOLLOW_ON
from tdtorch.algorithms import PolicyEvaluation
from tdtorch.algorithms.config import PolicyEvaluationConfig
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.nn import NetworkFactories
from tdtorch.nn.normalization import Affine
from tdtorch.offline import intervals
from tdtorch.offline.dataset import Dataset
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.estimators.importance import check_ratios
from tdtorch.training.config import LoggedConfig, RunConfig
from tdtorch.training.logged_inputs import LoggedCritic
from tdtorch.training.logged_source import LoggedSource
from tdtorch.training.schedule import Schedule
from tdtorch.training.update_runner import UpdateRunner

_MEMBER_COUNT, _LEARNING_RATE, _ENCODER_LEARNING_RATE, _DECAY_FRACTION = 5, 5e-3, 2e-3, 0.6
_MIN_STEPS, _MAX_STEPS, _STEPS_PER_HORIZON, _TARGET_LAGS = 2_000, 30_000, 100, 10
_BLOCK_COUNT, _MAX_BLOCK_STEPS = 20, 1_000
_MEMBER_PURPOSE = "member"


class TDResult(NamedTuple):
    """The estimate, the mean critic, and the first critic's trained encoder if it has one."""

    estimate: intervals.Estimate
    critic: nn.Module
    encode: Callable[[Tensor], Tensor] | None


def get_default_steps(dataset: Dataset) -> int:
    """Return enough updates for values to propagate over the horizon several times."""
    steps = max(_MIN_STEPS, _STEPS_PER_HORIZON * dataset.objective.sum_weights())
    return round(min(_MAX_STEPS, steps * dataset.size_factor))


def evaluate(
    dataset: Dataset,
    policy: LoggedPolicy,
    method: str,
    networks: NetworkFactories,
    device: torch.device,
    progress: tqdm,
) -> TDResult:
    """Fit the critics for `progress.total` updates, and return their values of the start states."""
    objective, steps, weighting = dataset.objective, int(progress.total), EVALUATION_METHODS[method]
    seeds = [seeding.derive_seed(dataset.seed, _MEMBER_PURPOSE, i) for i in range(_MEMBER_COUNT)]
    source = LoggedSource(
        dataset.logs,
        policy,
        seeds,
        LoggedConfig(critic="state" if weighting else "action"),
        objective.gamma,
        weighting == FOLLOW_ON,
        encoder=networks.encoder,
        horizon=objective.horizon,
    )
    config = PolicyEvaluationConfig(
        methods=[method],
        seeds=seeds,
        gamma=source.mean_discount,
        critic_lr=_ENCODER_LEARNING_RATE if networks.encoder else _LEARNING_RATE,
        target_rate=min(1.0, max(0.1, _TARGET_LAGS * objective.sum_weights() / steps)),
    )
    algorithm = PolicyEvaluation(
        source.observation_space,
        config,
        source.inputs.adapt_networks(networks),
        source.time_limit,
        scale_decay=True,
    )
    source.to(device), algorithm.to(device)
    run_config = RunConfig(steps=steps, decay_share=_DECAY_FRACTION)
    runner = UpdateRunner(
        algorithm, source, Schedule(algorithm.get_optimizers(), run_config, steps, 2)
    )
    units, history = Affine(source.value_offset, source.value_scale), []
    block_steps = min(max(1, steps // _BLOCK_COUNT), _MAX_BLOCK_STEPS)
    start_inputs = source.start_inputs.to(device)
    while source.step_count < steps:
        with torch.enable_grad():
            source.advance(count := min(block_steps, steps - source.step_count), runner.run)
        inputs = start_inputs.flatten(0, 1).expand(_MEMBER_COUNT, -1, -1)
        values = units(algorithm.predict(inputs)[0].cpu().double())
        history.append(values.unflatten(1, start_inputs.shape[:2]).mean(1))
        progress.update(count)
    source.cpu(), algorithm.cpu()

    members = history[-1].mean(1)
    drift = float(members.mean() - history[2 * (len(history) - 1) // 3].mean())
    deviations = {
        intervals.START_STATES: intervals.compute_deviations(history[-1].mean(0)),
        # The members' bootstrap weights are balanced, which shrinks their variance by this factor.
        intervals.DATA_AND_FIT: intervals.compute_deviations(members, 1 + 1 / _MEMBER_COUNT),
    }
    diagnostics = [Diagnostic("diverged", float((~members.isfinite()).float().mean()))]
    diagnostics += check_ratios(source.rho) if weighting else []
    bounds = {intervals.CONVERGENCE: abs(drift)}
    critics = [algorithm.extract_critic(method, seed) for seed in seeds]
    critic = LoggedCritic(source.inputs, [nn.Sequential(x, units) for x in critics])
    encode = getattr(critics[0].encoder, "encode", None)
    return TDResult(
        intervals.Estimate(float(members.mean()), deviations, bounds, diagnostics), critic, encode
    )
