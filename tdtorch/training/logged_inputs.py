"""The inputs of a critic of logs, and the fitted critic that takes raw observations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from tdtorch._utils import seeding
from tdtorch._utils.spaces import get_subspaces, unflatten_batch
from tdtorch.data import Transitions
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.nn import NetworkFactories
from tdtorch.nn.normalization import ObservationNormalizer, Standardize, decompose_covariance

_SAMPLE_COUNT = 8  # actions per state that stand for a stochastic policy
_MAX_STATES, _MAX_INPUTS = 1_000, 5_000
_MEAN_PURPOSE = "centre"
_WHITENING_RIDGE = 0.1  # keeps directions in which the logs barely vary from being amplified


class LoggedInputs(nn.Module):
    """Observations and, for action values, the action and its offset from the policy's mean.

    The offset spares the critic from learning the policy before it can learn what departing from
    it costs. The inputs are standardized and decorrelated, since actions largely follow states.
    Call `fit` before `forward`.

    Args:
        has_encoder: whether a user's encoder reads the observations. They then bypass `assemble`
            and `forward`, and `complete` prepends them unchanged.
        horizon: if given, `complete` appends the number of remaining steps.

    Attributes:
        size: the width of the results of `assemble` and `forward`.
        complete_size: the width of a critic's inputs.
    """

    whitening: Tensor

    def __init__(
        self,
        policy: LoggedPolicy,
        data: Transitions,
        has_actions: bool,
        has_encoder: bool = False,
        horizon: int | None = None,
    ) -> None:
        super().__init__()
        assert data.action is not None
        self.policy, self.has_actions = policy, has_actions
        self.sample_count = _SAMPLE_COUNT if policy.stochastic and has_actions else 1
        self.states, self.horizon = None, horizon
        self.raw_normalizer = ObservationNormalizer(_get_space(data)) if has_encoder else None
        if data.obs.ndim == 1 and not data.obs.is_floating_point():
            states = torch.cat([part.unique() for part in data.obs.split(2**20)]).unique()
            self.states = states if len(states) <= _MAX_STATES else None
        logged = data.action.reshape(len(data), -1)
        self._action_bounds = logged.amin(0).float(), logged.amax(0).float()
        width = self._encode_obs(data.obs[:1]).shape[-1]
        if width > _MAX_INPUTS:
            raise ValueError(
                f"an observation has {width:,} values; above {_MAX_INPUTS:,}, pass an encoder"
            )
        self.obs_normalizer = Standardize(width).double()
        self.size = width + 2 * has_actions * self.encode_action(logged[:1]).shape[-1]
        self.complete_size = self.size + has_encoder * data.obs[0].numel() + (horizon is not None)
        self.input_normalizer = Standardize(self.size)
        self.register_buffer("whitening", torch.eye(self.size))

    def _encode_obs(self, obs: Tensor) -> Tensor:
        if self.raw_normalizer is not None:
            return obs.new_zeros(len(obs), 1)  # so that the inputs are never empty
        if self.states is None:
            return obs.reshape(len(obs), -1)
        return obs.reshape(-1, 1) == self.states

    def fit_observations(self, obs: Tensor) -> None:
        """Take their moments, in double precision: a feature may lie far from 0."""
        for part in obs.split(4_096):
            self.obs_normalizer.update(self._encode_obs(part).double())
            if self.raw_normalizer is not None:
                self.raw_normalizer.update(_unflatten(self.raw_normalizer.space, part))

    def normalize_obs(self, obs: Tensor) -> Tensor:
        """Standardized observations [N, n]."""
        parts = (self.obs_normalizer(self._encode_obs(part)).float() for part in obs.split(4_096))
        return torch.cat(list(parts))

    def encode_action(self, action: Tensor) -> Tensor:
        """Actions [..., components] as numbers. Tasks clip them, and the logs show to what."""
        if self.policy.choices is not None:
            return (action == self.policy.choices).float()
        return action.float().clamp(*self._action_bounds)

    def assemble(
        self, obs: Tensor, seed: int, action: Tensor | None = None, rows: Tensor | None = None
    ) -> Tensor:
        """What `forward` takes, as [samples, N, size], for `action` or else for the policy's own.

        `rows` are those of the logs, for an error.
        """
        observed = self.normalize_obs(obs).unsqueeze(0)
        if not self.has_actions:
            return observed
        # Other samples than the actions, whose offsets would otherwise be too small.
        others = self.policy.sample_actions(
            obs, self.sample_count, seeding.derive_seed(seed, _MEAN_PURPOSE), rows
        )
        mean_action = sum(map(self.encode_action, others)) / self.sample_count
        action = (
            self.policy.sample_actions(obs, self.sample_count, seed, rows)
            if action is None
            else action
        )
        encoded = self.encode_action(action.reshape(-1, *others.shape[1:]))
        return torch.cat(
            [observed.expand(len(encoded), -1, -1), encoded, encoded - mean_action], dim=-1
        )

    def fit(self, inputs: Tensor) -> None:
        """Take the moments of the logged rows' inputs [N, size]."""
        self.input_normalizer.update(inputs)
        scaled = self.input_normalizer(inputs)
        variances, axes = decompose_covariance((scaled.T @ scaled).double() / len(scaled))
        self.whitening.copy_(axes * (variances + _WHITENING_RIDGE).rsqrt() @ axes.T)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(
            self.input_normalizer(inputs.to(self.whitening.device)), self.whitening
        )

    def complete(
        self, inputs: Tensor, obs: Tensor | None, remaining: Tensor | None = None
    ) -> Tensor:
        """Return a critic's inputs, from the results of `forward` [..., N, size] for `obs`.

        Args:
            remaining: each row's steps to the horizon; by default all of them.
        """
        parts = [inputs]
        if self.raw_normalizer is not None and obs is not None:
            parts.insert(0, obs.reshape(len(obs), -1).to(inputs))
        if self.horizon is not None:
            fraction = inputs.new_ones(1) if remaining is None else remaining / self.horizon
            parts.append((3 * fraction - 1.5)[:, None].to(inputs))
        if len(parts) == 1:
            return inputs
        return torch.cat([x.expand(*inputs.shape[:-1], -1) for x in parts], -1)

    def adapt_networks(self, networks: NetworkFactories) -> NetworkFactories:
        """Return `networks`, with an encoder that takes the results of `complete`."""
        normalizer, encoder = self.raw_normalizer, networks.encoder
        if normalizer is None or encoder is None:
            return networks
        extra_size = self.size + (self.horizon is not None)
        return replace(networks, encoder=lambda _: _PrefixEncoder(normalizer, encoder, extra_size))


class _PrefixEncoder(nn.Module):
    """Applies a user's encoder to the observation at the start of a critic's inputs."""

    def __init__(
        self, normalizer: ObservationNormalizer, build: Callable[..., nn.Module], extra_size: int
    ) -> None:
        super().__init__()
        self.normalizer, self.encoder, self._extra_size = (
            normalizer,
            build(normalizer.space),
            extra_size,
        )

    def encode(self, obs: Tensor) -> Tensor:
        """Return the features of observations as the logs hold them."""
        return self.encoder(self.normalizer(_unflatten(self.normalizer.space, obs)))

    def forward(self, inputs: Tensor) -> Tensor:
        obs, extra = inputs.tensor_split([-self._extra_size], -1)
        return torch.cat([self.encode(obs), extra], -1)


def _get_space(data: Transitions) -> spaces.Space:
    if data.observation_space is not None:
        return data.observation_space
    if data.obs.dtype == torch.uint8:
        return spaces.Box(0, 255, data.obs.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, data.obs.shape[1:])


def _unflatten(space: spaces.Space, obs: Tensor) -> Any:
    return (
        unflatten_batch(space, obs) if get_subspaces(space) else obs.reshape(-1, *space.shape or ())
    )


class LoggedCritic(nn.Module):
    """The mean of some critics: v(obs), or q(obs, action), for a batch as the logs hold it.

    It calls the policy. For a stochastic one that takes a few seeded samples per state.
    """

    def __init__(self, inputs: LoggedInputs, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.inputs, self.members = inputs, nn.ModuleList(members)
        self.requires_grad_(False)

    def forward(self, obs: Any, action: Any = None) -> Tensor:
        if action is not None and not self.inputs.has_actions:
            raise ValueError("this critic has state values only; call it without an action")
        obs, action = self.inputs.policy.convert_batch(obs, action)
        inputs = self.inputs.complete(self.inputs(self.inputs.assemble(obs, 0, action)), obs)
        values = torch.stack([member(inputs.flatten(0, 1)) for member in self.members])
        return values.view(-1, len(obs)).mean(0)
