"""Least-squares TD for action values, on features that a dynamics ensemble has learned."""

from functools import partial

import torch
from torch import Tensor

from tdtorch.offline import intervals
from tdtorch.offline.dataset import Dataset
from tdtorch.offline.estimators.base import ValueFunction
from tdtorch.offline.estimators.encoding import Actor, InputEncoder, StateCodec
from tdtorch.offline.estimators.ensemble import DynamicsEnsemble

_MAX_ROWS, _ROWS_PER_CALL, _START_SAMPLES = 2**15, 2_048, 1_024
_RIDGE = 1e-6  # per row
_ERROR_QUANTILE = 3.0  # wider than the normal's, since errors of approximation are not independent
_ROWS_PURPOSE = "lstd rows"


class LeastSquaresTD:
    """Bootstraps from logged transitions, and never from the model's predictions.

    Its error comes from its features, and not from compounding predictions. The features of the
    logged actions are whitened once, for all policies.

    Args:
        successors: for each row, a next state that its held-out member simulated.
    """

    def __init__(
        self,
        dataset: Dataset,
        codec: StateCodec,
        encoder: InputEncoder,
        ensemble: DynamicsEnsemble,
        successors: Tensor,
    ) -> None:
        self._dataset, self._codec, self._encoder, self._ensemble = (
            dataset,
            codec,
            encoder,
            ensemble,
        )
        generator = dataset.create_generator(_ROWS_PURPOSE)
        self._rows = torch.randperm(len(dataset.sample), generator=generator)[:_MAX_ROWS]
        features = self._compute_features(encoder.inputs[self._rows]).nan_to_num(0, 0, 0)
        weights = dataset.row_weights[self._rows, None] / dataset.row_weights[self._rows].sum()
        variances, axes = torch.linalg.eigh((weights * features).T @ features.double())
        self._whitening = (axes * (variances.clamp(min=0) + _RIDGE).rsqrt()).float()
        self._features = features @ self._whitening
        self._weights, self._successors = weights.float(), successors[self._rows]

    def _compute_features(self, inputs: Tensor) -> Tensor:
        return torch.cat([self._ensemble.compute_features(x) for x in inputs.split(_ROWS_PER_CALL)])

    def _compute_policy_features(self, actor: Actor, states: Tensor) -> Tensor:
        return self._compute_features(self._encoder(states, actor(states, self._dataset.seed)))

    def evaluate(
        self, actor: Actor, stochastic: bool, starts: Tensor
    ) -> tuple[intervals.Estimate, intervals.Estimate, ValueFunction]:
        """Solve for the TD fixed point; with a horizon, for each number of remaining steps.

        Returns:
            The estimate; how much it would fall if the model's held-out predictions replaced the
            logged outcomes, which measures the model's error in units of value; and the values.
        """
        objective, sample, rows = self._dataset.objective, self._dataset.sample, self._rows
        next_features = self._compute_policy_features(actor, self._codec.next_states[rows])
        next_features *= objective.gamma * ~sample.terminated[rows, None]
        weighted, rewards = (self._weights * self._features).T, sample.reward[rows].float()
        transition = (weighted @ next_features).double() @ self._whitening.double()
        projected_rewards = (weighted @ rewards).double()
        start_count = max(1, _START_SAMPLES // len(starts)) if stochastic else 1
        start_features = self._compute_policy_features(actor, starts.repeat(start_count, 1))
        start_features = start_features.view(start_count, len(starts), -1).mean(0) @ self._whitening
        occupancy = mean_start = start_features.mean(0).double()
        if objective.horizon is None:
            inverse = torch.linalg.inv_ex(torch.eye(len(transition)) - transition).inverse
            solutions, occupancy = [inverse @ projected_rewards], mean_start @ inverse
        else:
            solutions = [projected_rewards]
            for _ in range(objective.horizon - 1):
                solutions.append(projected_rewards + transition @ solutions[-1])
                occupancy = mean_start + occupancy @ transition
        by_step = torch.stack(solutions[::-1]).float()
        coefficients = by_step @ self._whitening.T

        # The value's sensitivity to each row's TD error, as in the delta method.
        following = coefficients[min(1, len(coefficients) - 1)] * (objective.horizon != 1)
        td_errors = rewards + next_features @ following - self._features @ by_step[0]
        row_occupancy = occupancy.float() @ weighted
        influence = row_occupancy * td_errors
        start_values = (start_features @ by_step[0]).double()
        deviations = {
            intervals.START_STATES: intervals.compute_deviations(start_values),
            intervals.DATA_AND_FIT: _ERROR_QUANTILE * influence.double(),
        }
        estimate = intervals.Estimate(float(start_values.mean()), deviations)

        held_out = self._ensemble.held_out
        simulated = self._compute_policy_features(actor, self._successors) @ following
        simulated *= objective.gamma * (1 - held_out.logits[rows].softmax(1)[:, -1])
        simulated += held_out.compute_expected_reward()[rows]
        terms = (row_occupancy * (rewards + next_features @ following - simulated)).double()
        correction = intervals.Estimate(
            float(terms.sum()), {intervals.DATA_AND_FIT: _ERROR_QUANTILE * terms}
        )
        return estimate, correction, partial(self._predict, actor, coefficients)

    def _predict(
        self, actor: Actor, coefficients: Tensor, obs: Tensor, action: Tensor | None, steps: Tensor
    ) -> Tensor:
        """For a stochastic policy v(obs) is that of one sampled action, which is unbiased."""
        states = self._codec.encode(obs)
        action = actor(states, self._dataset.seed) if action is None else action
        features = self._compute_features(
            self._encoder(states, action.reshape(len(obs), -1).float())
        )
        return (features * coefficients[steps.clamp(max=len(coefficients) - 1)]).sum(1).double()
