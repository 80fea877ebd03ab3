"""A validated table of transitions."""

import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from tdtorch._utils import validation
from tdtorch._utils.files import atomic_write
from tdtorch._utils.spaces import serialize_space
from tdtorch.data.observations import (
    check_observation_shape,
    flatten_observations,
    infer_space,
    is_nested,
)
from tdtorch.data.readers.loading import load_log
from tdtorch.data.validation import (
    FLAGS,
    check_shapes,
    check_values,
    has_finite_sum,
    to_array,
    to_tensor,
)

_REQUIRED = ("obs", "reward", "next_obs", "terminated", "truncated")
_OPTIONAL = ("action", "rho", "log_prob")


class EmphasisRows(NamedTuple):
    """Row t is the transition into `Transitions.obs[t]`, for an emphasis learner's `loss`."""

    obs: Tensor
    next_obs: Tensor
    discount: Tensor
    rho: Tensor


class Transitions:
    """Transitions (S_t, A_t, R_{t+1}, S_{t+1}), flat and in time order, from tensors or arrays.

    Args:
        obs: S_t, as [N, ...], or a dict of such arrays (or a tuple, with a Tuple space).
        reward: R_{t+1}, as [N].
        next_obs: S_{t+1}. After a truncation it is the true final observation. After a termination
            it may hold anything, and non-finite entries become 0.
        terminated: the return ends here. It wins if `truncated` is set too.
        truncated: the episode stops here, but its return continues.
        action: A_t, as [N, ...], as the environment takes it (including a Discrete `start`).
        rho: π(A_t|S_t) / μ(A_t|S_t), as [N].
        log_prob: log μ(A_t|S_t), as [N].
        observation_space: the space of one observation. It is inferred for a dict of arrays. With
            a Dict or Tuple space, `obs` and `next_obs` are stored as [N, flatdim], in the order of
            `gymnasium.spaces.flatten`, and may be given in that form.

    >>> data = Transitions(obs=[[0.0], [1.0]], reward=[0, 1], next_obs=[[1.0], [2.0]],
    ...                    terminated=[False, True], truncated=[False, False])
    >>> data.discount(0.5).tolist()
    [0.5, 0.0]
    """

    __slots__ = ("__dict__", "observation_space")  # so that `vars` returns the tensors only

    observation_space: spaces.Space | None
    obs: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    truncated: Tensor
    action: Tensor | None = None
    rho: Tensor | None = None
    log_prob: Tensor | None = None

    def __init__(
        self,
        *,
        obs: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        action: Any = None,
        rho: Any = None,
        log_prob: Any = None,
        observation_space: spaces.Space | None = None,
    ) -> None:
        if not isinstance(observation_space, spaces.Space | None):
            raise ValueError(
                f"observation_space must be a Gymnasium space, got {observation_space!r}"
            )
        if is_nested(obs, observation_space):
            if observation_space is None:
                observation_space = infer_space("obs", obs)
            obs = flatten_observations("obs", obs, observation_space)
            next_obs = flatten_observations("next_obs", next_obs, observation_space)
        values = (obs, reward, next_obs, terminated, truncated, action, rho, log_prob)
        fields = {
            name: to_tensor(name, value)
            for name, value in zip(_REQUIRED + _OPTIONAL, values, strict=True)
            if value is not None or name in _REQUIRED
        }
        check_shapes(fields)
        if observation_space is not None:
            check_observation_shape(fields["obs"], observation_space)
        dtype = torch.promote_types(fields["obs"].dtype, fields["next_obs"].dtype)
        fields |= {name: fields[name].to(dtype) for name in ("obs", "next_obs")}
        flags = {name: fields[name] for name in FLAGS}
        check_values(flags)
        fields |= {name: flag.bool() for name, flag in flags.items()}
        if not fields["reward"].is_floating_point():
            reward = fields["reward"].double()
            is_exact = dtype.is_floating_point and torch.equal(reward.to(dtype).double(), reward)
            fields["reward"] = reward.to(dtype) if is_exact else reward
        if not has_finite_sum(fields["next_obs"]):
            finite = fields["next_obs"].isfinite()
            ended = fields["terminated"].view(-1, *[1] * (finite.ndim - 1))
            fields["next_obs"] = fields["next_obs"].masked_fill(ended & ~finite, 0)
        check_values({name: field for name, field in fields.items() if name not in FLAGS})
        vars(self).update(fields)
        self.observation_space = observation_space

    def __len__(self) -> int:
        return len(self.obs)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(field.shape)}" for name, field in vars(self).items())
        return f"Transitions({shapes})"

    def __getitem__(self, rows: Any) -> Self:
        """Return the rows at an index, a slice or a mask, with every field indexed as a tensor."""
        return self._with_fields({name: field[rows] for name, field in vars(self).items()})

    def to(self, device: torch.device | str) -> Self:
        """Return the same transitions on `device`."""
        return self._with_fields({name: field.to(device) for name, field in vars(self).items()})

    def _with_fields(self, fields: dict[str, Tensor]) -> Self:
        """Return a copy that holds `fields`, which are not validated again."""
        result = object.__new__(type(self))
        vars(result).update(fields)
        result.observation_space = self.observation_space
        return result

    @classmethod
    def join(cls, streams: Iterable[Self]) -> Self:
        """Concatenate streams. One that stops in mid-episode is marked as truncated there."""
        streams = list(streams)
        parts = [dict(vars(stream)) for stream in streams]
        if len({frozenset(part) for part in parts}) != 1:
            raise ValueError("give at least one stream, and the same fields in each")
        if any(x.observation_space != streams[0].observation_space for x in streams[1:]):
            raise ValueError("the streams must have the same observation_space")
        for part in parts:
            part["truncated"] = part["truncated"].clone()
            part["truncated"][-1:] |= ~part["terminated"][-1:]
        fields = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return streams[0]._with_fields(fields)

    @property
    def done(self) -> Tensor:
        """Whether each row ends an episode, for either reason. Traces are reset there."""
        return self.terminated | self.truncated

    def discount(self, gamma: float, dtype: torch.dtype | None = None) -> Tensor:
        """Return each transition's discount for a value learner: 0 on termination, else `gamma`.

        Args:
            gamma: the discount factor, from 0 to 1.
            dtype: the result's. The default is float64 if `obs` or `reward` is, or if float32 would
                change the horizon 1 / (1 - gamma) by more than 0.01%, and float32 otherwise.
        """
        gamma = validation.validate_float("gamma", gamma, maximum=1)
        if dtype is None:
            is_rounded = abs(float(np.float32(gamma)) - gamma) > 1e-4 * (1 - gamma)
            is_double = is_rounded or torch.float64 in (self.obs.dtype, self.reward.dtype)
            dtype = torch.float64 if is_double else torch.float32
        return torch.full_like(self.reward, gamma, dtype=dtype).masked_fill_(self.terminated, 0.0)

    def for_emphasis(self, gamma: float, dtype: torch.dtype | None = None) -> EmphasisRows:
        """Return the transition into each `obs`, with discount 0 into each episode's first.

        A value learner's terminal transitions would give a wrong emphasis, since they never lead
        into a start state. The arguments are those of `discount`.
        """
        starts = self.done.roll(1)
        starts[:1] = True
        next_obs = self.next_obs.roll(1, 0)
        next_obs[starts] = self.obs[starts]
        discount = self.discount(gamma, dtype).roll(1).masked_fill_(starts, 0.0)
        rho = torch.ones_like(discount) if self.rho is None else self.rho.roll(1)
        return EmphasisRows(self.obs.roll(1, 0), next_obs, discount, rho)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file with one array per field, and `observation_space` as JSON."""
        arrays: dict[str, Any] = {name: to_array(x) for name, x in vars(self).items()}
        if self.observation_space is not None:
            arrays["observation_space"] = json.dumps(serialize_space(self.observation_space))
        with atomic_write(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        time_limit: int | None = None,
        log_prob: str | None = None,
    ) -> Self:
        """Read what `save` wrote, unchanged, or call `read_logs` with `ordered=False`."""
        return load_log(path, cls, time_limit, log_prob, ordered=False)
