"""The value of a policy in a neural dynamics model, by Monte Carlo rollouts."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tdtorch._utils import seeding
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.offline import intervals
from tdtorch.offline.dataset import Dataset
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.estimators.base import UNSUPPORTED_CODES, Critic, ModelResult
from tdtorch.offline.estimators.coverage import check_action_gaps
from tdtorch.offline.estimators.encoding import Actor, InputEncoder, StateCodec
from tdtorch.offline.estimators.ensemble import MEMBER_COUNT, DynamicsEnsemble, Prediction
from tdtorch.offline.estimators.lstd import LeastSquaresTD

_STEP_BUDGET = 40_000  # discounted steps per member
_MIN_ROLLOUTS, _MAX_ROLLOUTS, _MAX_STEPS = 32, 2_048, 10_000
_MAX_LEVERAGE = 3.0  # above this, a state and action has a third of one logged row's support
_MAX_CLIPPED_DEVIATIONS = 3.0  # a stochastic policy's tails may leave the logged range this far
_PREDICTION_STEPS, _MAX_SEGMENTS = 8, 512
_MAX_OUTLIER_RANGES, _MAX_OUTLIER_FRACTION = 3.0, 0.06
_BIAS_PER_PREDICTION_ERROR = 0.2
# Each member omits a fifth of the logs, so this is the jackknife's. Where outcomes are
# deterministic the members differ only by their errors, of which they share about as much again.
_JACKKNIFE_FACTOR, _DETERMINISTIC_FACTOR = (MEMBER_COUNT - 1) ** 2 / MEMBER_COUNT, 1.0
_HELD_OUT_PURPOSE = "held-out successors"
_ROLLOUT_PURPOSE, _SEGMENT_PURPOSE = "rollouts", "held-out segments"


class _Rollouts(NamedTuple):
    """Results of a simulation. The totals are discounted sums per rollout.

    Attributes:
        returns: [members, rollouts].
        occupancy: γ^t times the fraction of rollouts that reach step t.
        exits: [steps, causes] γ^t times the fraction whose first unsupported decision is at t.
    """

    returns: Tensor
    occupancy: Tensor
    exits: Tensor
    absolute_return: float
    total_log_leverage: float
    total_clipped: float


class NeuralModel:
    """Evaluates policies in a `DynamicsEnsemble`, with one set of rollouts per member.

    Args:
        updates: yields 0 to `update_count` − 1, and may show progress.
    """

    def __init__(
        self,
        dataset: Dataset,
        codec: StateCodec,
        choices: Tensor | None,
        updates: Iterable[int],
        update_count: int,
        device: torch.device,
    ) -> None:
        self._dataset, self._codec = dataset, codec
        self._encoder = InputEncoder(dataset, codec, choices)
        self._ensemble = DynamicsEnsemble(
            dataset, codec, self._encoder, updates, update_count, device
        )
        self._prediction_error = self._measure_prediction_error()
        held_out, generator = self._ensemble.held_out, dataset.create_generator(_HELD_OUT_PURPOSE)
        self._reward_residuals = dataset.sample.reward - held_out.compute_expected_reward()
        uniform = torch.rand(2, len(codec.states), generator=generator)
        continuing = held_out._replace(logits=held_out.logits.clone())
        continuing.logits[:, -1] = -math.inf
        successors = self._advance(codec.states, self._encoder.inputs, continuing, uniform)[0]
        self._lstd = LeastSquaresTD(dataset, codec, self._encoder, self._ensemble, successors)
        episode_rows = len(dataset) / max(dataset.termination_count, 1)
        count = _STEP_BUDGET / min(dataset.objective.sum_weights(), episode_rows)
        count = round(min(max(count, _MIN_ROLLOUTS), _MAX_ROLLOUTS))
        self._starts = codec.encode(dataset.logs.obs[dataset.select_starts(max(count, 1_024))])
        self._repeats = max(1, round(count / len(self._starts)))

    def _advance(
        self, states: Tensor, inputs: Tensor, prediction: Prediction, uniform: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return sampled successors, and whether each is terminal and out of range."""
        cumulative = prediction.logits.softmax(-1).cumsum(-1)[..., :-1]
        events, mode_count = (uniform[0, ..., None] >= cumulative).sum(-1), cumulative.shape[-1]
        changed = states + self._ensemble.sample_changes(inputs, prediction, uniform[1]).nan_to_num(
            0
        )
        states, is_outside = self._codec.project(changed, events.clamp(max=mode_count - 1))
        return states, events == mode_count, is_outside

    def _measure_prediction_error(self) -> float:
        """Replay held-out actions, and return the error beyond the model's own noise, in σ."""
        sample, ensemble, rows = self._dataset.sample, self._ensemble, self._dataset.rows
        assert sample.action is not None
        actions, done = sample.action.reshape(len(sample), -1).float(), sample.done
        first_rows = torch.arange(0, len(sample), ensemble.block_rows)
        by_member = [first_rows[ensemble.folds[first_rows] == m] for m in range(MEMBER_COUNT)]
        if (count := min(_MAX_SEGMENTS, *map(len, by_member))) < 2:
            return math.inf
        generator = self._dataset.create_generator(_SEGMENT_PURPOSE)
        rows = torch.stack(
            [x[torch.randperm(len(x), generator=generator)[:count]] for x in by_member]
        )
        rows = rows.repeat(1, 2)  # two independent simulations of each segment
        states = final = self._codec.states[rows]
        expected, is_running = states, torch.ones_like(rows, dtype=torch.bool)
        for _ in range(min(_PREDICTION_STEPS, ensemble.block_rows)):
            prediction = ensemble.predict(inputs := self._encoder(states, actions[rows]))
            prediction.logits[..., -1] = -math.inf
            uniform = torch.rand(2, *rows.shape, generator=generator)
            states = self._advance(states, inputs, prediction, uniform)[0]
            is_compared = (is_running & ~sample.terminated[rows])[..., None]
            final = states.where(is_compared, final)
            expected = self._codec.next_states[rows].where(is_compared, expected)
            is_running &= ~done[rows] & (rows < len(sample) - 1)
            rows = rows + is_running
        first, second = (final - expected).chunk(2, dim=1)
        # Its mean is the squared bias, plus the true variance less the simulated one.
        excess = (first * second - (first - second).square() / 2).mean(-1).flatten()
        significant = excess.mean().abs() - 2 * excess.std() / math.sqrt(len(excess))
        return float(significant.clamp(min=0).sqrt())

    def _simulate(
        self, actor: Actor, starts: Tensor, first_actions: Tensor | None, thin: bool
    ) -> _Rollouts:
        """Roll out from `starts` [N, n]. If `thin`, drop rollouts as their discount falls."""
        objective, ensemble, total_count = self._dataset.objective, self._ensemble, len(starts)
        generator = self._dataset.create_generator(_ROLLOUT_PURPOSE)
        seed = seeding.derive_seed(self._dataset.seed, _ROLLOUT_PURPOSE)
        tolerance = _MAX_CLIPPED_DEVIATIONS * _measure_action_std(actor, starts)
        step_count, longest = min(objective.step_count, _MAX_STEPS), self._dataset.lengths.max()
        states, columns = starts.expand(MEMBER_COUNT, -1, -1), torch.arange(total_count)
        is_running = torch.ones(states.shape[:2], dtype=torch.bool)
        is_supported, is_outside = is_running.clone(), ~is_running
        returns = torch.zeros(is_running.shape, dtype=torch.float64)
        records = []
        for step in range(step_count):
            discount = objective.gamma**step
            count = round(total_count * min(1, 2 * discount)) if thin else total_count
            count = min(total_count, max(_MIN_ROLLOUTS, count))
            if not (keep := (columns < count) & is_running.any(0)).all():
                states, is_running, is_supported, is_outside = (
                    x[:, keep] for x in (states, is_running, is_supported, is_outside)
                )
                if not len(columns := columns[keep]):
                    break
            actions = actor(states.flatten(0, 1), seed + step).unflatten(0, is_running.shape)
            if step == 0 and first_actions is not None:
                actions = first_actions.expand_as(actions)
            prediction = ensemble.predict(inputs := self._encoder(states, actions))
            weight = objective.sum_weights(step) if step == step_count - 1 else discount
            rewards = (prediction.compute_expected_reward() * is_running).double()
            # Dropped rollouts get the mean, and the others' deviations from it count more.
            mean, inflation = rewards.sum(1, keepdim=True) / count, total_count / count
            returns += weight * mean
            returns[:, :count] -= weight * inflation * mean
            returns.index_add_(1, columns, rewards, alpha=weight * inflation)

            leverage, excess = (
                ensemble.compute_leverage(inputs, prediction),
                self._encoder.measure_excess(actions),
            )
            is_unsupported = (leverage > _MAX_LEVERAGE) | (excess > tolerance).any(-1) | is_outside
            exits = is_unsupported & is_supported & is_running
            is_supported &= ~is_unsupported
            terms = [is_running, rewards.abs(), leverage.log(), (excess > 0).any(-1)]
            terms += [exits & ~is_outside, exits & is_outside]
            sums = (torch.stack(terms) * is_running).sum((1, 2)) / (MEMBER_COUNT * count)
            records.append(sums * sums.new_tensor([weight] * 4 + [discount] * 2))

            uniform = torch.rand(2, MEMBER_COUNT, count, generator=generator)[..., columns]
            successors, terminated, is_outside = self._advance(states, inputs, prediction, uniform)
            is_running &= ~terminated
            states = successors.where(is_running[..., None], states)
        table = torch.stack(records)
        is_late = (torch.arange(len(table)) >= longest)[:, None]
        exits = torch.cat([table[:, 4:] * ~is_late, table[:, 4:].sum(1, keepdim=True) * is_late], 1)
        return _Rollouts(returns, table[:, 0], exits, *table[:, 1:4].sum(0).tolist())

    def evaluate(self, policy: LoggedPolicy) -> ModelResult:
        """Return the trimmed mean of the members' values, and checks of the policy's support."""
        dataset, objective = self._dataset, self._dataset.objective
        actor = self._codec.create_actor(policy)
        rollouts = self._simulate(actor, self._starts.repeat(self._repeats, 1), None, thin=True)
        returns, total_weight = rollouts.returns, float(rollouts.occupancy.sum())
        members = returns.mean(1)
        is_finite = members.isfinite()
        inner = members.sort().values[1:-1]
        value = float(inner.mean()) if is_finite.all() else math.nan
        # One member can fall into a region that it mispredicts. The trimmed mean ignores it.
        limit = max(
            _MAX_OUTLIER_RANGES * float(inner[-1] - inner[0]), _MAX_OUTLIER_FRACTION * abs(value)
        )

        # The rollouts' own noise is part of the start states' error, so it leaves the members'.
        interactions = returns - returns.mean(0) - members[:, None] + members.mean()
        rollout_variance = interactions.square().mean() / returns.shape[1]
        members = members.clamp(value - limit, value + limit)
        fit_fraction = float((1 - rollout_variance / (members.var() + 1e-300)).clamp(min=1 / 3))
        factor = _JACKKNIFE_FACTOR if self._ensemble.is_noisy else _DETERMINISTIC_FACTOR
        by_start = returns.mean(0).view(self._repeats, -1).mean(0)
        deviations = {
            intervals.START_STATES: intervals.compute_deviations(by_start),
            intervals.DATA_AND_FIT: intervals.compute_deviations(members, factor * fit_fraction),
        }
        remaining = [
            objective.sum_weights(t) / objective.gamma**t for t in range(len(rollouts.exits))
        ]
        unsupported_weight = float(rollouts.exits.sum(1) @ rollouts.exits.new_tensor(remaining))
        trend = intervals.bound_time_trend(dataset, self._reward_residuals, rollouts.occupancy)
        bias = _BIAS_PER_PREDICTION_ERROR * self._prediction_error * rollouts.absolute_return
        bounds = {
            intervals.SHARED_BIAS: bias,
            intervals.EXTRAPOLATION: intervals.bound_unsupported(dataset, unsupported_weight)
            + trend,
            intervals.UNSEEN_EVENTS: intervals.bound_unseen_events(dataset, value, total_weight),
        }
        typical_leverage = math.exp(rollouts.total_log_leverage / total_weight)
        diagnostics = [
            Diagnostic("diverged", float((~is_finite).float().mean())),
            *map(Diagnostic, UNSUPPORTED_CODES, rollouts.exits.sum(0).tolist()),
            Diagnostic("clipped_actions", rollouts.total_clipped / total_weight),
            Diagnostic("novelty", typical_leverage / float(self._ensemble.mean_leverage)),
            Diagnostic("prediction_error", self._prediction_error),
        ]
        if policy.choices is None:
            diagnostics.append(check_action_gaps(dataset, self._codec, policy))
        lstd, correction, value_function = self._lstd.evaluate(
            actor, policy.stochastic, self._starts
        )
        critic = Critic(partial(self._predict, actor, policy.stochastic), policy)
        estimate = intervals.Estimate(value, deviations, bounds, diagnostics)
        return ModelResult(
            estimate, lstd, correction, value_function, critic, rollouts.absolute_return
        )

    def _predict(
        self, actor: Actor, stochastic: bool, obs: Tensor, action: Tensor | None, _: Tensor
    ) -> Tensor:
        """Return each state's mean return over new rollouts."""
        repeats = max(4, 128 // len(obs)) if stochastic or self._ensemble.is_noisy else 1
        states, values = self._codec.encode(obs), []
        for rows in torch.arange(len(obs)).split(_MAX_ROLLOUTS // repeats):
            repeated = rows.repeat(repeats)
            actions = None if action is None else action.reshape(len(obs), -1).float()[repeated]
            returns = self._simulate(actor, states[repeated], actions, thin=False).returns
            values.append(returns.view(-1, len(rows)).mean(0))
        return torch.cat(values)


def _measure_action_std(actor: Actor, states: Tensor) -> Tensor:
    first, second = (actor(states.repeat(max(1, 256 // len(states)), 1), seed) for seed in (0, 1))
    return ((first - second).square().mean(0) / 2).sqrt().nan_to_num(0, 0)
