"""Observations and actions as the standardized vectors of a dynamics model, and back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdtorch.envs.policy_adapters import LoggedPolicy, PolicyError
from tdtorch.nn.normalization import Standardize
from tdtorch.offline.dataset import Dataset, get_safe_next_obs
from tdtorch.offline.estimators.invariants import Invariants

type Actor = Callable[[Tensor, int], Tensor]  # from states [N, n] and a seed to actions [N, k]

# How far outside the logged range still counts as inside, as a fraction of that range.
_STATE_MARGIN, _ACTION_MARGIN = 0.25, 0.1
_MAX_COLUMN_VALUES, _MAX_MODES, _MIN_ROWS_PER_VALUE = 32, 256, 20
_LATENT_SIZE, _ANCHOR_COUNT, _ANCHOR_SAMPLES, _ROWS_PER_CALL = 24, 4_096, 4, 256
_MIN_CLIPPED_FRACTION = 0.005
_ANCHOR_PURPOSE = "anchors"


def _fit_normalizer(values: Tensor) -> Standardize:
    normalizer = Standardize(values.shape[1]).double()  # a feature may lie far from 0
    for chunk in values.split(8_192):
        normalizer.update(chunk.double())
    return normalizer


def find_nearest(queries: Tensor, points: Tensor) -> Tensor:
    """Return the index of the nearest of `points` [P, n], for queries with any leading axes."""
    squared_norms, chunks = points.square().sum(1), queries.flatten(0, -2).split(1_024)
    # NumPy's argmin is vectorized, and several times as fast as torch's.
    indices = [squared_norms.addmm(x, points.T, alpha=-2).numpy().argmin(1) for x in chunks]
    return torch.from_numpy(np.concatenate(indices)).view(queries.shape[:-1])


class StateCodec:
    """Standardizes observations, and keeps simulated ones valid.

    Columns with few distinct values, such as flags and one-hot codes, are predicted together as one
    categorical variable: the mode.

    Attributes:
        states: those of `dataset.sample`.
        next_states: their successors; a terminal row repeats its state.
        modes: the values [modes, columns] of the columns `is_categorical`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        sample = dataset.sample
        features = self._get_features(torch.cat([sample.obs, get_safe_next_obs(sample)]))
        self._normalizer = _fit_normalizer(features)
        self._is_integer = (features == features.floor()).all(0)
        both = torch.cat([self._normalizer(x).float() for x in features.split(8_192)])
        self.states, self.next_states = both.chunk(2)
        low, high = both.aminmax(dim=0)
        margin = _STATE_MARGIN * (high - low)
        self._low, self._high, self._is_constant = low - margin, high + margin, low == high
        max_values = min(_MAX_COLUMN_VALUES, len(sample) // _MIN_ROWS_PER_VALUE)
        if sample.obs.ndim == 1 and not sample.obs.is_floating_point():
            max_values = _MAX_MODES
        self.is_categorical = torch.tensor([1 < len(x.unique()) <= max_values for x in both.T])
        self.modes = both[:1, :0]
        if self.is_categorical.any():
            modes = both[:, self.is_categorical].unique(dim=0)
            self.is_categorical &= len(modes) <= _MAX_MODES
            self.modes = modes if len(modes) <= _MAX_MODES else self.modes
        self._is_real = ~(self._is_integer | self.is_categorical | self._is_constant)
        changes = (self.next_states - self.states).square().mean(0)[self._is_real]
        self._invariants = Invariants(
            self.states[:, self._is_real], changes / (changes.mean() + 1e-30)
        )

    def _get_features(self, obs: Tensor) -> Tensor:
        features = obs.reshape(len(obs), -1)
        return features.to(torch.uint8) if features.dtype == torch.bool else features

    def encode(self, obs: Tensor) -> Tensor:
        """Return states [N, n]."""
        return self._normalizer(self._get_features(obs)).float()

    def find_modes(self, states: Tensor) -> Tensor:
        """Return the index of the nearest mode, for states with any leading axes."""
        if len(self.modes) == 1:
            return torch.zeros(states.shape[:-1], dtype=torch.int64)
        return find_nearest(states[..., self.is_categorical], self.modes)

    def project(self, states: Tensor, modes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearest valid states in `modes`, and whether each left the logged range."""
        states[..., self._is_real] = self._invariants.project(states[..., self._is_real])
        if len(self.modes) > 1:
            states[..., self.is_categorical] = self.modes[modes]
        if self._is_integer.any():
            rounded = self._normalizer(self._decode(states).round()).float()
            states = rounded.where(self._is_integer, states)
        clamped = states.clamp(self._low, self._high)
        return clamped, ((clamped != states) & ~self._is_constant).any(-1)

    def _decode(self, states: Tensor) -> Tensor:
        features = torch.addcmul(self._normalizer.mean, states.double(), self._normalizer.scale)
        return features.round().where(self._is_integer, features)

    def create_actor(self, policy: LoggedPolicy) -> Actor:
        """Return the policy as a function of states."""
        example = self._dataset.sample.obs
        low, high = example.reshape(len(example), -1).aminmax(dim=0)

        def select_actions(states: Tensor, seed: int) -> Tensor:
            # An integer outside its logged range may be an invalid index for the policy.
            features = self._decode(states)
            features = features.clamp(low, high).where(self._is_integer, features)
            obs = features.to(example.dtype).view(-1, *example.shape[1:])
            actions = policy.sample_actions(obs, 1, seed)[0]
            if (invalid := actions.isnan().any(1)).any():
                raise PolicyError(
                    f"the policy's action is NaN for the observation {obs[invalid][0]}"
                )
            return actions

        return select_actions


class LatentStateCodec(StateCodec):
    """Reduces images to principal components. A policy acts on the nearest logged observation.

    Args:
        encode: from observations to features [N, n]; by default they are flattened.
    """

    def __init__(self, dataset: Dataset, encode: Callable[[Tensor], Tensor] | None) -> None:
        self._encode = encode or (lambda obs: obs.reshape(len(obs), -1).float())
        generator = dataset.create_generator(_ANCHOR_PURPOSE)
        count = min(_ANCHOR_COUNT, len(dataset.sample))
        rows = torch.multinomial(dataset.row_weights, count, generator=generator)
        self._anchor_obs = dataset.sample.obs[rows]
        features = torch.cat([self._encode(x) for x in self._anchor_obs.split(_ROWS_PER_CALL)])
        features = features.nan_to_num(0, 0, 0)  # a critic that diverged is reported elsewhere
        _, singular_values, axes = torch.pca_lowrank(features, min(_LATENT_SIZE, *features.shape))
        self._axes = axes[:, singular_values >= 0.02 * singular_values[0]]
        super().__init__(dataset)

    def _get_features(self, obs: Tensor) -> Tensor:
        features = [self._encode(x).nan_to_num(0, 0, 0) for x in obs.split(_ROWS_PER_CALL)]
        return torch.cat([x @ self._axes for x in features])

    def create_actor(self, policy: LoggedPolicy) -> Actor:
        anchors, count = self.encode(self._anchor_obs), _ANCHOR_SAMPLES if policy.stochastic else 1
        actions = policy.sample_actions(self._anchor_obs, count, self._dataset.seed)

        def select_actions(states: Tensor, seed: int) -> Tensor:
            nearest = find_nearest(states, anchors)
            samples = torch.randint(
                count, nearest.shape, generator=torch.Generator().manual_seed(seed)
            )
            return actions[samples, nearest]

        return select_actions


class InputEncoder:
    """Concatenates a state, its mode and an action. Continuous actions are clipped as logged.

    Attributes:
        inputs: those of `dataset.sample`.
    """

    def __init__(self, dataset: Dataset, codec: StateCodec, choices: Tensor | None) -> None:
        assert dataset.sample.action is not None
        self._codec, self._choices = codec, choices
        actions = dataset.sample.action.reshape(len(dataset.sample), -1).float()
        self._low, self._high = low, high = actions.aminmax(dim=0)
        margin = (_ACTION_MARGIN * (high - low)).clamp(min=1e-6 * high.abs())
        # Many actions exactly on a bound, and others inside, show that the environment clips.
        on_bounds = torch.stack([actions == low, actions == high]).float().mean(1)
        is_clipped = (on_bounds > max(_MIN_CLIPPED_FRACTION, 2 / len(actions))) & (
            actions.frac() != 0
        ).any(0)
        self._limits = torch.stack([low, high]) + torch.tensor([[-1], [1]]) * margin.where(
            ~is_clipped | (low == high), torch.inf
        )
        self._normalizer = _fit_normalizer(self._encode_actions(actions)).float()
        self.inputs = self(codec.states, actions)

    def _encode_actions(self, actions: Tensor) -> Tensor:
        if self._choices is None:
            return actions.clamp(self._low, self._high)
        return (actions == self._choices).float()

    def __call__(self, states: Tensor, actions: Tensor) -> Tensor:
        parts = [states, self._normalizer(self._encode_actions(actions))]
        if (mode_count := len(self._codec.modes)) > 2:
            parts.append(functional.one_hot(self._codec.find_modes(states), mode_count).float())
        return torch.cat(parts, -1)

    def measure_excess(self, actions: Tensor) -> Tensor:
        """Return how far each component lies outside the logged actions; 0 or less inside."""
        if self._choices is not None:
            return torch.where(torch.isin(actions, self._choices), 0.0, torch.inf)
        return torch.maximum(self._limits[0] - actions, actions - self._limits[1])
