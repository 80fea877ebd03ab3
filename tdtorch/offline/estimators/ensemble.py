"""An ensemble of neural dynamics models, each fitted without its own fold of the logs."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tdtorch.offline.dataset import Dataset
from tdtorch.offline.estimators.encoding import InputEncoder, StateCodec, find_nearest
from tdtorch.offline.estimators.soap import SOAP

MEMBER_COUNT = 5
_LAYER_COUNT, _BATCH_SIZE, _LEARNING_RATE = 3, 256, 1e-2
_WARM_UP_STEPS, _DECAY_FRACTION, _STEPS_PER_DRAW = 20, 0.7, 256
_MAX_BLOCK_ROWS, _MIN_BLOCK_COUNT, _ROWS_PER_CALL = 16, 100, 2_048
_LOGIT_GAIN, _REWARD_WEIGHT, _EVENT_WEIGHT = 4.0, 3.0, 3.0
_LEVERAGE_RIDGE, _MAX_RESIDUAL = 1e-2, 4.0
# The members' disagreement over the held-out residual: all noise at the first, none at the second.
_NOISE_RATIOS = 0.35, 0.5
_MIN_CROSSINGS, _MIN_CROSSING_FRACTION, _LIMIT_DEVIATIONS = 3, 0.05, 3.0
_MAX_NOISE_GROUPS, _ROWS_PER_NOISE_GROUP = 256, 64
_FIT_PURPOSE = "dynamics model"


class Prediction(NamedTuple):
    """Each member's distribution of a transition's outcome, as [members, N, ...].

    Attributes:
        mean: the state's change and the reward if the episode continues, then a terminal reward.
        std: the scale of their residuals.
        logits: of each next mode, and last of termination.
        features: the last hidden layer.
    """

    mean: Tensor
    std: Tensor
    logits: Tensor
    features: Tensor

    def compute_expected_reward(self) -> Tensor:
        """Return the reward's mean over continuing and terminating."""
        return torch.lerp(self.mean[..., -2], self.mean[..., -1], self.logits.softmax(-1)[..., -1])


class _Network(nn.Module):
    """Residual perceptrons with stacked weights. A weight's last row is the bias."""

    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(MEMBER_COUNT, m + 1, n, generator=generator) / math.sqrt(m)
            for m, n in itertools.pairwise(sizes)
        )
        self.weights[-1].data *= 0.01

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        first, *middle, last = self.weights
        hidden = functional.silu(apply_affine(first, inputs))
        for weight in middle:
            hidden = hidden + functional.silu(apply_affine(weight, hidden))
        return apply_affine(last, hidden), hidden


def apply_affine(weight: Tensor, inputs: Tensor) -> Tensor:
    """Multiply inputs [members, N, m] by weights [members, m + 1, n], whose last row is a bias."""
    matrix, bias = weight.split([inputs.shape[-1], 1], 1)
    return torch.baddbmm(bias, inputs, matrix)


class _NoiseTable:
    """Held-out residuals, grouped by the nearest of some logged inputs.

    Reusing a nearby row's residual keeps the noise's shape and its correlations, which depend on
    the state: a foot on the ground responds to a torque differently from one in the air.
    """

    def __init__(self, inputs: Tensor, noise: Tensor) -> None:
        count = max(1, min(_MAX_NOISE_GROUPS, len(inputs) // _ROWS_PER_NOISE_GROUP))
        self._centres = inputs[
            np.random.default_rng(0).choice(len(inputs), count, replace=False)
        ].unique(dim=0)
        self._groups, self._order = find_nearest(inputs, self._centres).sort()
        self._noise, self._counts = (
            noise[self._order],
            self._groups.bincount(minlength=len(self._centres)),
        )
        self._offsets = self._counts.cumsum(0) - self._counts

    def limit_variance(self, std: Tensor, is_limited: Tensor) -> None:
        """Scale columns down to their rows' own variance.

        A residual over its own row's overfitted `std`, times another row's, would be too large.
        """
        squares, variance = self._noise.square(), std[self._order].square()
        sums = squares.new_zeros(len(self._counts), squares.shape[1]).index_add_(
            0, self._groups, squares
        )
        simulated = (variance * (sums / self._counts[:, None])[self._groups]).sum(0)
        factors = ((variance * squares).sum(0) / (simulated + 1e-30)).sqrt().clamp(max=1)
        self._noise *= factors.where(is_limited, 1.0)

    def sample(self, inputs: Tensor, uniform: Tensor) -> Tensor:
        groups = find_nearest(inputs, self._centres)
        rows = self._offsets[groups] + (uniform.double() * self._counts[groups]).long()
        return self._noise[rows.clamp(max=len(self._noise) - 1)]


class DynamicsEnsemble:
    """Each member is a least-squares fit plus a network for what that leaves.

    Every row is held out from one member. Those predictions calibrate the networks' outputs, and
    supply the noise of simulated transitions.

    Attributes:
        folds: the member that each row of `dataset.sample` is held out from.
        block_rows: the number of consecutive rows that share a fold.
        held_out: the prediction for each row by that member.
        is_noisy: whether the outcomes are random, so that other logs would give another fit.
    """

    def __init__(
        self,
        dataset: Dataset,
        codec: StateCodec,
        encoder: InputEncoder,
        updates: Iterable[int],
        update_count: int,
        device: torch.device,
    ) -> None:
        sample, generator = dataset.sample, dataset.create_generator(_FIT_PURPOSE)
        self._inputs, row_count = encoder.inputs, len(sample)
        self.block_rows = max(1, min(_MAX_BLOCK_ROWS, row_count // _MIN_BLOCK_COUNT))
        blocks = torch.randperm(math.ceil(row_count / self.block_rows), generator=generator)
        self.folds = (blocks % MEMBER_COUNT).repeat_interleave(self.block_rows)[:row_count]
        is_training = self.folds != torch.arange(MEMBER_COUNT)[:, None]
        is_training |= ~is_training.any(1, keepdim=True)  # logs of one row

        changes = (codec.next_states - codec.states) * ~codec.is_categorical
        targets = torch.cat([changes, sample.reward.float()[:, None].expand(-1, 2)], 1)
        terminated = sample.terminated[:, None]
        mask = torch.cat([~terminated.expand(-1, targets.shape[1] - 1), terminated], 1)
        events = codec.find_modes(codec.next_states).masked_fill(
            sample.terminated, len(codec.modes)
        )
        counts = is_training.float() @ functional.one_hot(events, len(codec.modes) + 1).float()
        self._prior_logits = (counts + 0.1).log().masked_fill(counts.sum(0) == 0, -1e4)[:, None]
        self._fit_baseline(targets, sample.terminated, is_training)
        residuals = torch.cat([self._predict_baseline(x) for x in self._split_inputs()], 1)
        residuals = residuals.neg_().add_(targets).mul_(mask)
        self._scale = (residuals.square().mean(0).sum(0) / mask.sum(0).clamp(min=1)).sqrt()
        residuals /= self._scale + 1e-12

        self._sizes = [targets.shape[1], targets.shape[1], len(codec.modes) + 1]
        hidden = [64 if codec.states.shape[1] <= 32 else 128] * _LAYER_COUNT
        self._network = _Network([self._inputs.shape[1], *hidden, sum(self._sizes)], generator)
        weights = mask * (self._scale > 1e-6 * targets.abs().amax(0)).float()
        weights[:, -2] *= _REWARD_WEIGHT
        table = torch.cat([self._inputs, weights, events[:, None]], 1)
        probabilities = dataset.row_weights * is_training
        self._train(table, residuals, probabilities, updates, update_count, generator, device)
        self._calibrate(residuals, mask, events)
        self._limits: Tensor | None = None
        self.held_out = self._select_held_out(map(self.predict, self._split_inputs()))
        self._limits = _find_limits(codec, self.held_out, sample.terminated)

    def _split_inputs(self) -> list[Tensor]:
        return [x.expand(MEMBER_COUNT, -1, -1) for x in self._inputs.split(_ROWS_PER_CALL)]

    def _select_held_out(self, predictions: Iterable[Prediction]) -> Prediction:
        pairs = zip(predictions, self.folds.split(_ROWS_PER_CALL), strict=True)
        chunks = ([x[folds, torch.arange(len(folds))] for x in fields] for fields, folds in pairs)
        return Prediction(*map(torch.cat, zip(*chunks, strict=True)))

    def _fit_baseline(self, targets: Tensor, terminated: Tensor, is_training: Tensor) -> None:
        """Fit linear changes, rewards with squares (as in costs), and a mean terminal reward."""
        size = self._inputs.shape[1]
        design = functional.pad(torch.cat([self._inputs, self._inputs**2], 1), (0, 1), value=1.0)
        self._baseline = torch.zeros(MEMBER_COUNT, 2 * size + 1, targets.shape[1])
        linear = torch.tensor([*range(size), 2 * size])
        for weight, rows in zip(self._baseline, is_training, strict=True):
            x, y = design[rows & ~terminated].double(), targets[rows & ~terminated].double()
            gram, products = x.T @ x, x.T @ y
            gram.diagonal().add_(1e-8 * len(x) + 1e-9)
            weight[linear] = torch.linalg.solve(gram[linear][:, linear], products[linear]).float()
            weight[:, -2] = torch.linalg.solve(gram, products[:, -2])
            weight[:, -1] = 0
            terminal_rows = rows & terminated if (rows & terminated).any() else terminated
            weight[-1, -1] = targets[terminal_rows, -1].mean().nan_to_num(0)

    def _predict_baseline(self, inputs: Tensor) -> Tensor:
        return apply_affine(self._baseline, torch.cat([inputs, inputs**2], -1))

    def _predict_residuals(self, inputs: Tensor) -> Prediction:
        """Return the networks' outputs, in units of `_scale` and without the prior logits."""
        outputs, features = self._network(inputs)
        mean, log_std, logits = outputs.split(self._sizes, -1)
        return Prediction(mean, log_std.clamp(-7, 3).exp(), _LOGIT_GAIN * logits, features)

    def _train(
        self,
        table: Tensor,
        residuals: Tensor,
        probabilities: Tensor,
        updates: Iterable[int],
        update_count: int,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        """Minimize the β-NLL (Seitzer et al. 2022) with β = 1/2, and the events' cross-entropy."""
        table, residuals, prior = (x.to(device) for x in (table, residuals, self._prior_logits))
        optimizer = SOAP(self._network.to(device).parameters(), _LEARNING_RATE)
        offsets = len(table) * torch.arange(MEMBER_COUNT, device=device)[:, None]
        has_events = bool((prior[0] > -1e4).sum() > 1)
        for update in updates:
            if update % _STEPS_PER_DRAW == 0:
                count = _STEPS_PER_DRAW * _BATCH_SIZE
                drawn = torch.multinomial(probabilities, count, True, generator=generator).to(
                    device
                )
            rows = drawn.view(MEMBER_COUNT, _STEPS_PER_DRAW, -1)[:, update % _STEPS_PER_DRAW]
            batch = functional.embedding(rows, table)
            targets = functional.embedding(rows + offsets, residuals.flatten(0, 1))
            inputs, weights, events = batch.split([self._inputs.shape[1], self._sizes[0], 1], -1)
            with torch.enable_grad():
                mean, std, logits, _ = self._predict_residuals(inputs)
                terms = ((mean - targets) / std).square() / 2 + std.log()
                loss = (terms * (std.detach() * weights)).sum()
                if has_events:
                    entropy = functional.cross_entropy(
                        (prior + logits).mT, events[..., 0].long(), reduction="sum"
                    )
                    loss = loss + _EVENT_WEIGHT * math.sqrt(self._sizes[0]) * entropy
                optimizer.zero_grad()
                loss.backward()
            remaining = (1 - update / update_count) / _DECAY_FRACTION
            factor = min((update + 1) / _WARM_UP_STEPS, 1, remaining)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * factor
            optimizer.step()
        self._network.cpu().requires_grad_(False)

    def _calibrate(self, residuals: Tensor, mask: Tensor, events: Tensor) -> None:
        """Shrink outputs that overfit, and measure the noise and the support of the logs."""
        chunks = self._split_inputs()
        mean, std, logits, _ = self._select_held_out(map(self._predict_residuals, chunks))
        targets, mean = residuals[self.folds, torch.arange(len(mask))], mean * mask
        weights = 1 / std  # as in the loss
        slopes = (weights * mean * targets).sum(0) / ((weights * mean**2).sum(0) + 1e-12)
        self._shrinkage = slopes.clamp(0, 1)

        prior = self._prior_logits[self.folds, 0]
        self._logit_scale, self._logit_bias, entropy = _calibrate_logits(prior, logits, events)
        has_random_events = entropy > min(0.05, float(functional.cross_entropy(prior, events)) / 2)

        # A residual of a deterministic environment is the models' own error, and comparable to
        # their disagreement. Simulating it as noise would bias the value.
        is_continuing = mask[:, 0] | ~mask[:, 0].any()
        errors = ((targets - self._shrinkage * mean) / std)[is_continuing]
        means = torch.cat([self._predict_residuals(x).mean for x in chunks], 1)
        spread = means.mul_(self._shrinkage).sub_(residuals).std(0) / std
        typical_error = errors.abs().median(0).values / 0.6745
        ratios = spread[is_continuing].median(0).values / (typical_error + 1e-12)
        low, high = _NOISE_RATIOS
        noise_fraction = ((high - ratios) / (high - low)).clamp(0, 1) * (self._scale > 1e-5)
        limit = _MAX_RESIDUAL * errors.std(0, correction=0)
        noise = errors.clamp(-limit, limit)
        noise = ((noise - noise.mean(0)) * noise_fraction)[:, :-2]
        self._noise = None
        if noise.any():
            self._noise = _NoiseTable(self._inputs[is_continuing], noise)
            self._noise.limit_variance(std[is_continuing, :-2], noise_fraction[:-2] == 1)
        self.is_noisy = bool((noise_fraction[:-1] > 0.5).any() or has_random_events)

        features = (self._extend(x, self._network(x)[1]).double() for x in chunks)
        gram = sum(x.mT @ x for x in features).nan_to_num(0, 0, 0)  # type: ignore[union-attr]
        variances, axes = torch.linalg.eigh(gram)
        self._whitening = (axes * (variances + _LEVERAGE_RIDGE).rsqrt()[:, None]).float()
        self.mean_leverage = (variances / (variances + _LEVERAGE_RIDGE)).sum(1).mean() / len(mask)

    @staticmethod
    def _extend(inputs: Tensor, features: Tensor) -> Tensor:
        return torch.cat([inputs, features, torch.ones_like(inputs[..., :1])], -1)

    def predict(self, inputs: Tensor) -> Prediction:
        """Return each member's prediction for its own inputs [members, N, n]."""
        mean, std, logits, features = self._predict_residuals(inputs)
        mean = self._predict_baseline(inputs).addcmul_(mean, self._shrinkage * self._scale)
        logits = self._prior_logits + self._logit_scale * logits + self._logit_bias
        std = std * self._scale
        if self._limits is not None:
            successors = inputs[..., : self._limits.shape[1]] + mean[..., :-2]
            excess = torch.maximum(self._limits[0] - successors, successors - self._limits[1])
            is_beyond = (excess > _LIMIT_DEVIATIONS * std[..., :-2]).any(-1)
            logits[..., :-1].masked_fill_(is_beyond[..., None], -1e9)
        return Prediction(mean, std, logits, features)

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return all members' last hidden layers and a constant, for inputs [N, n]."""
        features = self._network(inputs.expand(MEMBER_COUNT, -1, -1))[1]
        return self._extend(inputs, features.transpose(0, 1).flatten(1))

    def compute_leverage(self, inputs: Tensor, prediction: Prediction) -> Tensor:
        """Return φᵀ(ΦᵀΦ)⁻¹φ of the features φ. With one-hot features it would be 1 / count."""
        return (self._extend(inputs, prediction.features) @ self._whitening).square().sum(-1)

    def sample_changes(self, inputs: Tensor, prediction: Prediction, uniform: Tensor) -> Tensor:
        """Return the states' changes, with noise that a number in [0, 1) selects for each."""
        if self._noise is None:
            return prediction.mean[..., :-2]
        noise = self._noise.sample(inputs, uniform)
        return torch.addcmul(prediction.mean[..., :-2], prediction.std[..., :-2], noise)


def _find_limits(codec: StateCodec, held_out: Prediction, terminated: Tensor) -> Tensor | None:
    """Return the bounds [2, n] of continuing states that several terminal rows were crossing.

    Such thresholds are the usual cause of termination. A classifier learns them from few rows, and
    a rollout that it misses would never end. Unmatched bounds are infinite.
    """
    low, high = torch.cat([codec.states, codec.next_states]).aminmax(dim=0)
    successors = (codec.states + held_out.mean[:, :-2])[terminated]
    counts = torch.stack([successors < low - 1e-4, successors > high + 1e-4]).sum(1)
    is_limit = counts >= max(_MIN_CROSSINGS, _MIN_CROSSING_FRACTION * len(successors))
    unbounded = torch.tensor([[-math.inf], [math.inf]])
    return torch.stack([low, high]).where(is_limit, unbounded) if is_limit.any() else None


def _calibrate_logits(prior: Tensor, logits: Tensor, events: Tensor) -> tuple[float, Tensor, float]:
    """Return the factor and the biases with the least held-out cross-entropy, and that."""
    frequencies = events.bincount(minlength=prior.shape[1]) / len(events)
    candidates = []
    for scale in (0.0, 0.25, 0.5, 0.75, 1.0):
        bias, scaled = torch.zeros(prior.shape[1]), prior + scale * logits
        for _ in range(3):  # iterative scaling, toward the logged frequencies
            bias += ((frequencies + 1e-9) / ((scaled + bias).softmax(1).mean(0) + 1e-9)).log()
        candidates.append((scale, bias, float(functional.cross_entropy(scaled + bias, events))))
    return min(candidates, key=lambda candidate: candidate[2])
