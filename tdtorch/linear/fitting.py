"""The linear TD solution of a data set, with no step size to choose."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtorch import rules
from tdtorch._utils import validation
from tdtorch.data import Transitions
from tdtorch.linear import inputs
from tdtorch.linear.solvers import solve_adaptively, solve_directly
from tdtorch.linear.td_system import TDSystem
from tdtorch.nn import LinearCritic


def fit(data: Transitions, *, gamma: float) -> LinearCritic:
    """Solve for the weights and intercept at which the mean TD(0) update on `data` is zero.

    Wide data are solved by passes of O(d) per row, where those are faster than `lstd`. Both reach
    the same values.

    Args:
        data: transitions whose `obs` are features [N, d], which may be linearly dependent.
            Off-policy data need `rho`.
        gamma: the discount, in [0, 1].

    Returns:
        A frozen critic from features [N, d] to values [N], in the data's dtype and on its device.

    Raises:
        ValueError: if `obs` is not [N, d], every ratio is 0, or the return never ends.
        FloatingPointError: if the weights or the features' squares overflow.

    >>> data = Transitions(obs=[[0.0], [1.0]], reward=[1, 2], next_obs=[[1.0], [0.0]],
    ...                    terminated=[False, True], truncated=[False, False])
    >>> fit(data, gamma=0.5)(data.obs).round(decimals=6).tolist()
    [2.0, 2.0]
    """
    system = _create_value_system(data, gamma)
    return system.create_critic(solve_adaptively(system))


def lstd(data: Transitions, *, gamma: float) -> LinearCritic:
    """Solve the equations of `fit` by factorizing their matrix, for up to 20,000 features.

    The arguments, result and errors are those of `fit`.
    """
    system = _create_value_system(data, gamma)
    return system.create_critic(solve_directly(system))


def fit_emphasis(data: Transitions, *, gamma: float, interest: Any = 1.0) -> LinearCritic:
    """Solve for the emphasis, as `fit` does for the values.

    The intercept balances the interest that flows in against the emphasis lost to the discount and
    at episode ends. That uses E[ρ | s] = 1, whose sampling error `lstd_emphasis` amplifies by
    1 / (1 − γ), so the ratios must not be clipped.

    Args:
        data, gamma: as in `fit`, with the rows in time order.
        interest: a number, or one per row for its `obs`.

    Returns:
        A frozen critic from features [N, d] to emphases [N]. The errors are those of `fit`.

    >>> data = Transitions(obs=[[0.0], [1.0]], reward=[0, 0], next_obs=[[1.0], [0.0]],
    ...                    terminated=[False, True], truncated=[False, False])
    >>> fit_emphasis(data, gamma=0.5)(data.obs).round(decimals=6).tolist()
    [1.0, 1.5]
    """
    ending = data.done.double()
    ending[-1:] = 1
    if data.rho is not None:
        ending = data.rho.double().where(data.terminated, ending)
    leak = 1 - validation.validate_float("gamma", gamma, maximum=1) * (1 - ending.roll(1))
    system = _create_emphasis_system(data, gamma, interest, leak)
    return system.create_critic(solve_adaptively(system))


def lstd_emphasis(data: Transitions, *, gamma: float, interest: Any = 1.0) -> LinearCritic:
    """Solve for the emphasis learners' fixed point on `data`, as `lstd` does for the values.

    The arguments, result and errors are those of `fit_emphasis`.
    """
    system = _create_emphasis_system(data, gamma, interest)
    return system.create_critic(solve_directly(system))


def _create_value_system(data: Transitions, gamma: float) -> TDSystem:
    rho = 1.0 if data.rho is None else data.rho
    return TDSystem(data.obs, data.next_obs, data.reward, data.discount(gamma, torch.float64), rho)


def _create_emphasis_system(
    data: Transitions, gamma: float, interest: Any, leak: Tensor | None = None
) -> TDSystem:
    phi, next_phi, discount, rho = rules.reverse_time(*data.for_emphasis(gamma, torch.float64))
    (interest,) = inputs.validate_streams((len(data),), np.float64, interest=interest)
    return TDSystem(phi, next_phi, interest, discount, rho, leak)
