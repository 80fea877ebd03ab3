"""A finite off-policy prediction problem, and its exact answers."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


class FiniteProblem:
    """A finite MDP with a behaviour policy μ, a target policy π and features. All are float64.

    Write an episode's end as a transition to a start state with discount 0.

    Args:
        transition: p(s′|s, a), as [states, actions, states].
        reward: a number, or one per (s, a, s′).
        discount: a number, or one per (s, a, s′).
        behaviour: μ(a|s), as [states, actions].
        target: π(a|s), as [states, actions].
        features: Φ, as [states, d].
        interest: a number, or i(s) as [states].
        start: the distribution of a trajectory's first state; d_μ by default.

    Raises:
        ValueError: for a wrong shape, an invalid probability or discount, or a target action that
            the behaviour never takes.

    >>> FiniteProblem(transition=[[[1]]], reward=1, discount=0.5, behaviour=[[1]], target=[[1]],
    ...               features=[[1]]).values.tolist()
    [2.0]
    """

    def __init__(
        self,
        *,
        transition: Any,
        reward: Any,
        discount: Any,
        behaviour: Any,
        target: Any,
        features: Any,
        interest: Any = 1.0,
        start: Any = None,
    ) -> None:
        shape = np.shape(transition)
        if len(shape) != 3:
            raise ValueError(f"transition must be [states, actions, states], got {list(shape)}")
        state_count, action_count, _ = shape
        self.transition = _validate_distribution(
            "transition", transition, (state_count, action_count, state_count)
        )
        self.behaviour = _validate_distribution("behaviour", behaviour, (state_count, action_count))
        self.target = _validate_distribution("target", target, (state_count, action_count))
        self.reward = _validate_table("reward", reward, shape)
        self.discount = _validate_table("discount", discount, shape)
        self.interest = _validate_table("interest", interest, (state_count,))
        self.features = _validate_table(
            "features", features, (state_count, *np.shape(features)[-1:])
        )
        self.start = (
            None if start is None else _validate_distribution("start", start, (state_count,))
        )
        _check_entries("discount", (self.discount < 0) | (self.discount > 1), "is outside [0, 1]")
        _check_entries("interest", self.interest < 0, "is negative")
        uncovered = (self.target > 0) & (self.behaviour == 0)
        _check_entries("target", uncovered, "takes an action that the behaviour never takes")

    @cached_property
    def rho(self) -> Tensor:
        """π(a|s) / μ(a|s), as [states, actions]."""
        return (self.target / self.behaviour).nan_to_num(0.0)

    @cached_property
    def discounted_chain(self) -> Tensor:
        """γP_π, as [states, states]."""
        return torch.einsum("sa,sat->st", self.target, self.transition * self.discount)

    @cached_property
    def expected_reward(self) -> Tensor:
        """r_π, as [states]."""
        return torch.einsum("sa,sat->s", self.target, self.transition * self.reward)

    @cached_property
    def behaviour_chain(self) -> Tensor:
        """P_μ, as [states, states]."""
        return torch.einsum("sa,sat->st", self.behaviour, self.transition)

    @cached_property
    def transition_probability(self) -> Tensor:
        """d_μ(s) μ(a|s) p(s′|s, a), as [states, actions, states]."""
        return (self.stationary.unsqueeze(1) * self.behaviour).unsqueeze(2) * self.transition

    @cached_property
    def stationary(self) -> Tensor:
        """d_μ: the fraction of time that the behaviour spends in each state."""
        chain = self.behaviour_chain
        # d (I − P + 11ᵀ) = 1ᵀ adds the constraint Σ d = 1 and keeps a square system.
        system = (_create_identity(chain) - chain + 1).T
        if torch.linalg.matrix_rank(system) < len(chain):
            raise ValueError("the behaviour's chain has more than one stationary distribution")
        return torch.linalg.solve(system, torch.ones_like(self.interest)).clamp(min=0)

    @cached_property
    def values(self) -> Tensor:
        """v_π = (I − γP_π)⁻¹ r_π."""
        return torch.linalg.solve(self._bellman_matrix, self.expected_reward)

    @cached_property
    def emphasis(self) -> Tensor:
        """m = D⁻¹ (I − γP_πᵀ)⁻¹ D i: the mean of the follow-on trace in each state."""
        mass = torch.linalg.solve(self._bellman_matrix.T, self.stationary * self.interest)
        return mass / self.stationary

    def compute_expected_td_error(self, values: Tensor) -> Tensor:
        """Compute r_π + γP_π v − v, for predictions `values` [..., states]."""
        return self.expected_reward - values @ self._bellman_matrix.T

    @cached_property
    def _bellman_matrix(self) -> Tensor:
        matrix = _create_identity(self.discounted_chain) - self.discounted_chain
        if torch.linalg.matrix_rank(matrix) < len(matrix):
            raise ValueError("the target policy's return is undefined: I − γP_π is singular")
        return matrix


def _create_identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype)


def _validate_table(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    table = torch.tensor(np.asarray(value), dtype=torch.float64)
    if table.ndim and table.shape != shape:
        raise ValueError(f"{name} has shape {list(table.shape)}, but must have {list(shape)}")
    table = table.expand(shape).clone()
    _check_entries(name, ~table.isfinite(), "is not finite")
    return table


def _validate_distribution(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    table = _validate_table(name, value, shape)
    _check_entries(name, (table < 0).any(-1), "has a negative probability")
    total = table.sum(-1)
    _check_entries(name, (total - 1).abs() > 1e-6, "does not sum to 1")
    return table / total.unsqueeze(-1)


def _check_entries(name: str, is_invalid: Tensor, message: str) -> None:
    if is_invalid.any():
        raise ValueError(f"{name}{is_invalid.nonzero()[0].tolist()} {message}")
