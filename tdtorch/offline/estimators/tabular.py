"""The empirical model of logs with few distinct states and actions, solved exactly."""

import math
from functools import partial
from typing import Self

import torch
from scipy.special import ndtri
from torch import Tensor

from tdtorch.data import Transitions
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.offline import intervals
from tdtorch.offline.dataset import Dataset, get_safe_next_obs
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.estimators.base import UNSUPPORTED_CODES, Critic, ModelResult

_MAX_STATES, _MAX_TABLE_SIZE = 2_000, 2**25
_MIN_ROWS_PER_STATE = 4  # below this, observations that are not integers count as continuous
_MAX_UNROLLED_STEPS = 1_000
_ROW_GROUP_COUNT = 1_024
_HASH_PURPOSE = "state hash"


class _StateIndex:
    """Numbers the distinct observations, by a hash of their bits."""

    def __init__(self, dataset: Dataset) -> None:
        size, generator = dataset.logs.obs[0].numel(), dataset.create_generator(_HASH_PURPOSE)
        self._multipliers = 2 * torch.randint(2**62, (size,), generator=generator) + 1
        self.keys, self.obs = torch.zeros(0, dtype=torch.int64), dataset.logs.obs[:0]

    def _hash(self, obs: Tensor) -> Tensor:
        bits = (obs.reshape(len(obs), -1).double() + 0.0).view(torch.int64)  # −0.0 becomes 0.0
        mixed = (bits ^ (bits >> 32)) * self._multipliers
        return (mixed ^ (mixed >> 29)).sum(1)

    def add(self, obs: Tensor) -> None:
        """Include the observations that are new."""
        self.keys, inverse = torch.cat([self.keys, self._hash(obs)]).unique(return_inverse=True)
        rows = torch.empty_like(self.keys).scatter_(0, inverse, torch.arange(len(inverse)))
        self.obs = torch.cat([self.obs, obs])[rows]

    def find(self, obs: Tensor) -> Tensor:
        """Return each observation's number, or the number of states for one that is unknown."""
        keys = self._hash(obs.to(self.obs.dtype))
        indices = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return indices.where(self.keys[indices] == keys, len(self.keys))


class TabularModel:
    """Counts the logged transitions. Its value is also the TD fixed point of the logs.

    A state and action that was never logged is followed by the mean logged reward.
    """

    def __init__(self, dataset: Dataset, index: _StateIndex, choices: Tensor) -> None:
        self._dataset, self._index, self._choices = dataset, index, choices
        state_count, action_count = len(index.keys), len(choices)
        # Two more successors: the state after an unlogged action, and termination.
        table = torch.zeros(state_count * action_count, state_count + 2, dtype=torch.float64)
        rewards = torch.zeros(len(table), dtype=torch.float64)
        for _, chunk in dataset.iterate_chunks():
            pairs, successors = self._encode(chunk)
            table.index_put_((pairs, successors), table.new_ones(()), accumulate=True)
            rewards.index_add_(0, pairs, chunk.reward.double())
        counts, self._mean_reward = table.sum(1), float(rewards.sum()) / len(dataset)
        table[counts == 0, state_count], rewards[counts == 0] = 1, self._mean_reward
        table, rewards = table / counts.clamp(min=1)[:, None], rewards / counts.clamp(min=1)
        shape = state_count, action_count
        self._counts, self._rewards = counts.view(shape), rewards.view(shape)
        self._transitions = table[:, :-1].unflatten(0, shape)
        starts = dataset.starts.split(4_096)
        self._start_states = torch.cat([index.find(dataset.logs.obs[x]) for x in starts])

    @classmethod
    def create(cls, dataset: Dataset, choices: Tensor | None) -> Self | None:
        """Return the model, or None unless both the states and the actions are few."""
        if choices is None:
            return None
        index, obs = _StateIndex(dataset), dataset.logs.obs
        max_count = min(_MAX_STATES, math.isqrt(_MAX_TABLE_SIZE // len(choices)))
        if obs.is_floating_point() or obs.ndim > 1:
            max_count = min(max_count, len(dataset) // _MIN_ROWS_PER_STATE)
        for _, chunk in dataset.iterate_chunks():
            index.add(torch.cat([chunk.obs, get_safe_next_obs(chunk)]))
            if len(index.keys) > max_count:
                return None
        return cls(dataset, index, choices)

    def _find_actions(self, action: Tensor) -> Tensor:
        return torch.searchsorted(self._choices, action.flatten().float().contiguous())

    def _encode(self, chunk: Transitions) -> tuple[Tensor, Tensor]:
        """Return each row's index of its state and action, and of its successor."""
        assert chunk.action is not None
        pairs = self._index.find(chunk.obs) * len(self._choices) + self._find_actions(chunk.action)
        successors = self._index.find(get_safe_next_obs(chunk))
        return pairs, successors.masked_fill(chunk.terminated, len(self._index.keys) + 1)

    def evaluate(self, policy: LoggedPolicy) -> ModelResult:
        """Return the policy's exact value in the model, with delta-method errors."""
        dataset, gamma = self._dataset, self._dataset.objective.gamma
        probabilities = policy.compute_probabilities(self._index.obs, dataset.seed)
        unlogged = (1 - (probabilities * (self._counts > 0)).sum(1)).clamp(min=0)
        unlogged = unlogged.where(unlogged > 1e-6, 0)  # float32 probabilities do not sum to 1
        probabilities = probabilities * (self._counts > 0)
        chain = torch.eye(len(unlogged) + 1, dtype=torch.float64)
        chain[:-1] = torch.einsum("sa,sat->st", probabilities, self._transitions)
        chain[:-1, -1] = unlogged
        rewards = (probabilities * self._rewards).sum(1) + unlogged * self._mean_reward
        rewards = torch.cat([rewards, rewards.new_tensor([self._mean_reward])])
        values, occupancy = self._solve(gamma * chain, rewards)
        start_values, total = values[0, self._start_states], occupancy.sum(0)

        # Each step's probability of a first unsupported decision, by its cause.
        exits, is_visited = occupancy[:, :-1] * unlogged, self._counts.sum(1) > 0
        logged_exits, late_exits = exits.tensor_split([int(dataset.lengths.max())])
        masses = logged_exits[:, is_visited], logged_exits[:, ~is_visited], late_exits
        diagnostics = [
            Diagnostic(code, float(x.sum()))
            for code, x in zip(UNSUPPORTED_CODES, masses, strict=True)
        ]
        unsupported = intervals.bound_unsupported(dataset, float(total[-1] + exits.sum()))
        deviations, trend = self._compute_data_errors(probabilities, values, occupancy)
        # The effect of one more row of each state and action, with the most surprising outcome.
        weights = total[:-1, None] * probabilities / (self._counts + 1)
        can_terminate = [0.0] * bool(dataset.termination_count)
        extremes = [float(values[0, :-1].min()), float(values[0, :-1].max()), *can_terminate]
        surprise = max(extremes) - min(extremes) + dataset.reward_range[1] - dataset.reward_range[0]
        value = float(start_values.mean())
        unseen = math.hypot(
            float(weights.norm()) * surprise,
            intervals.bound_unseen_events(dataset, value, float(total.sum())),
        )
        estimate = intervals.Estimate(
            value,
            {
                intervals.START_STATES: intervals.compute_deviations(start_values),
                intervals.DATA_AND_FIT: deviations,
            },
            {intervals.EXTRAPOLATION: unsupported + trend, intervals.UNSEEN_EVENTS: unseen},
            diagnostics,
        )
        value_function = partial(self._predict, values)
        critic = Critic(value_function, policy)
        correction, absolute_return = intervals.Estimate(0.0), float(total @ rewards.abs())
        return ModelResult(estimate, estimate, correction, value_function, critic, absolute_return)

    def _solve(self, chain: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values [T + 1, states] and the discounted occupancy [T, states] by step.

        With no horizon, the occupancy's last row stands for all later steps.
        """
        horizon, longest = self._dataset.objective.horizon, int(self._dataset.lengths.max())
        start = self._start_states.bincount(minlength=len(chain)).double()
        occupancy = [start / start.sum()]
        for _ in range(min(longest, _MAX_UNROLLED_STEPS) if horizon is None else horizon - 1):
            occupancy.append(occupancy[-1] @ chain)
        if horizon is None:
            inverse = torch.linalg.inv(torch.eye(len(chain)) - chain)
            occupancy[-1] = occupancy[-1] @ inverse
            return (inverse @ rewards).expand(len(occupancy) + 1, -1), torch.stack(occupancy)
        values = [0 * rewards]
        for _ in range(horizon):
            values.append(rewards + chain @ values[-1])
        return torch.stack(values[::-1]), torch.stack(occupancy)

    def _compute_data_errors(
        self, probabilities: Tensor, values: Tensor, occupancy: Tensor
    ) -> tuple[Tensor, float]:
        """Return the rows' influence on the value, summed in groups, and the time trend's bound."""
        dataset, action_count = self._dataset, len(self._choices)
        total = occupancy.sum(0)[:-1]
        # Entry (s, s′) is the sum over t of the occupancy of s at t times the value of s′ at t + 1.
        products = dataset.objective.gamma * occupancy[:, :-1].T @ values[1:]
        expected = total[:, None] * self._rewards
        expected = (expected + torch.einsum("sat,st->sa", self._transitions, products)).flatten()
        products = torch.nn.functional.pad(products, (0, 1))
        weights = (
            probabilities / (self._counts * (self._counts - 1)).sqrt().clamp(min=1)
        ).flatten()
        influence = torch.zeros(_ROW_GROUP_COUNT, dtype=torch.float64)
        for rows, chunk in dataset.iterate_chunks():
            pairs, successors = self._encode(chunk)
            states = pairs // action_count
            errors = total[states] * chunk.reward + products[states, successors] - expected[pairs]
            influence.index_add_(0, rows % _ROW_GROUP_COUNT, weights[pairs] * errors)
        residuals = dataset.sample.reward - self._rewards.flatten()[self._encode(dataset.sample)[0]]
        trend = intervals.bound_time_trend(dataset, residuals, occupancy.sum(1))
        return float(ndtri(0.975)) * influence, trend

    def _predict(self, values: Tensor, obs: Tensor, action: Tensor | None, steps: Tensor) -> Tensor:
        """Look up v(obs) or q(obs, action) in `values`. They are NaN for what was never logged."""
        states, is_finite = self._index.find(obs), self._dataset.objective.horizon is not None
        is_known, steps = states < len(self._counts), steps * is_finite
        states = states.clamp(max=len(self._counts) - 1)
        if action is None:
            return values[steps, states].where(is_known, math.nan)
        actions = self._find_actions(action).clamp(max=len(self._choices) - 1)
        is_known &= self._choices[actions] == action.flatten()
        chunks = zip(*(x.split(1_024) for x in (states, actions, steps + 1)), strict=True)
        expected = torch.cat([(self._transitions[s, a] * values[t]).sum(1) for s, a, t in chunks])
        action_values = self._rewards[states, actions] + self._dataset.objective.gamma * expected
        return action_values.where(is_known, math.nan)
