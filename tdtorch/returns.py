"""Multi-step targets: λ-returns, GAE, V-trace, Retrace and n-step returns.

Tensors are time-major, [T, ...], and every argument has that shape or is a single number. Row t
is the transition (S_t, A_t, R_{t+1}, S_{t+1}):

    value        v(S_t)
    next_value   v(S_{t+1}), from the true final observation if the episode was truncated
    reward       R_{t+1}
    discount     γ_{t+1}, which is 0 at a termination; `next_value` may be NaN there
    rho          the importance ratio π(A_t|S_t) / μ(A_t|S_t)
    truncated    true where row t + 1 does not continue row t; the last row always counts as such

Below, δ_t is row t's TD error, and c_t is γ_{t+1} λ, or 0 on a truncated row. Results are
differentiable in every argument, so call these under `torch.no_grad()` for a fixed target.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tdtorch import rules
from tdtorch._utils import validation
from tdtorch._utils.rows import (
    PerRow,
    expand_rows,
    mask_terminal_values,
    validate_flags,
    validate_rows,
)
from tdtorch._utils.scan import accumulate_td_errors

__all__ = [
    "compute_gae",
    "compute_lambda_returns",
    "compute_n_step_returns",
    "compute_retrace",
    "compute_vtrace",
]


def compute_gae(
    value: Tensor,
    next_value: PerRow,
    reward: PerRow,
    discount: PerRow,
    lam: PerRow = 0.95,
    rho: PerRow = 1.0,
    truncated: Tensor | bool = False,
) -> Tensor:
    """Compute generalized advantage estimates, D_t = ρ_t (δ_t + c_t D_{t+1}).

    Args:
        lam: λ, between 0 and 1. The module's docstring describes the other arguments.

    Returns:
        D, as [T, ...].

    Raises:
        ValueError: if a shape differs from that of `value`, or a number is out of range.

    >>> zeros = torch.zeros(3)
    >>> compute_gae(zeros, zeros, torch.ones(3), 1.0, lam=0.5).tolist()
    [1.75, 1.5, 1.0]
    """
    *transition, lam, rho, truncated = _validate_sequence(
        truncated,
        value=value,
        next_value=next_value,
        reward=reward,
        discount=discount,
        lam=lam,
        rho=rho,
    )
    return accumulate_td_errors(transition, rho, lam * rho, truncated)


def compute_lambda_returns(
    value: Tensor,
    next_value: PerRow,
    reward: PerRow,
    discount: PerRow,
    lam: PerRow = 0.95,
    rho: PerRow = 1.0,
    truncated: Tensor | bool = False,
) -> Tensor:
    """Compute λ-returns with per-decision importance sampling: `value` plus `compute_gae`.

    Args:
        lam: λ, between 0 and 1. The module's docstring describes the other arguments.

    Returns:
        The targets of `value`, as [T, ...].

    Raises:
        ValueError: if a shape differs from that of `value`, or a number is out of range.

    >>> ones, truncated = torch.ones(3), torch.tensor([True, False, False])
    >>> compute_lambda_returns(ones, ones, ones, 0.5, lam=1.0, truncated=truncated).tolist()
    [1.5, 1.75, 1.5]
    """
    return compute_gae(value, next_value, reward, discount, lam, rho, truncated) + value


def compute_vtrace(
    value: Tensor,
    next_value: PerRow,
    reward: PerRow,
    discount: PerRow,
    rho: PerRow,
    lam: PerRow = 1.0,
    truncated: Tensor | bool = False,
    max_rho: float = 1.0,
    max_trace_rho: float = 1.0,
) -> Tensor:
    """Compute V-trace targets, v(S_t) + D_t (Espeholt et al. 2018).

        D_t = min(ρ̄, ρ_t) δ_t + min(c̄, ρ_t) c_t D_{t+1}

    Args:
        max_rho: ρ̄, which sets the policy whose value is learned; `math.inf` for no clipping.
        max_trace_rho: c̄, which bounds the variance.

    Returns:
        The targets of `value`, as [T, ...].

    Raises:
        ValueError: if a shape differs from that of `value`, or a number is out of range.

    >>> zeros = torch.zeros(2)
    >>> compute_vtrace(zeros, zeros, 1.0, 1.0, rho=torch.tensor([3.0, 0.5])).tolist()
    [1.5, 0.5]
    """
    *transition, lam, rho, truncated = _validate_sequence(
        truncated,
        value=value,
        next_value=next_value,
        reward=reward,
        discount=discount,
        lam=lam,
        rho=rho,
    )
    error_weight = _clip_ratio(rho, "max_rho", max_rho)
    trace_weight = lam * _clip_ratio(rho, "max_trace_rho", max_trace_rho)
    return accumulate_td_errors(transition, error_weight, trace_weight, truncated) + value


def compute_retrace(
    value: Tensor,
    next_value: PerRow,
    reward: PerRow,
    discount: PerRow,
    rho: PerRow,
    lam: PerRow = 1.0,
    truncated: Tensor | bool = False,
    max_trace_rho: float = 1.0,
) -> Tensor:
    """Compute Retrace targets for action values, q(S_t, A_t) + D_t (Munos et al. 2016).

        D_t = δ_t + min(c̄, ρ_{t+1}) c_t D_{t+1}

    Args:
        value: q(S_t, A_t).
        next_value: the target policy's expectation of q(S_{t+1}, ·).
        rho: ρ_t, the ratio of row t's own action. It is shifted here.
        max_trace_rho: c̄.

    Returns:
        The targets of `value`, as [T, ...].

    Raises:
        ValueError: if a shape differs from that of `value`, or a number is out of range.

    >>> zeros = torch.zeros(2)
    >>> compute_retrace(zeros, zeros, 1.0, 1.0, rho=torch.tensor([3.0, 0.5])).tolist()
    [1.5, 1.0]
    """
    *transition, lam, rho, truncated = _validate_sequence(
        truncated,
        value=value,
        next_value=next_value,
        reward=reward,
        discount=discount,
        lam=lam,
        rho=rho,
    )
    next_rho = rho.roll(-1, 0) if isinstance(rho, Tensor) and rho.ndim else rho
    trace_weight = lam * _clip_ratio(next_rho, "max_trace_rho", max_trace_rho)
    return accumulate_td_errors(transition, 1.0, trace_weight, truncated) + value


def compute_n_step_returns(
    value: PerRow,
    next_value: PerRow,
    reward: PerRow,
    discount: PerRow,
    n: int,
    rho: PerRow = 1.0,
    truncated: Tensor | bool = False,
) -> Tensor:
    """Compute each row's return over `n` rows, or up to the first episode end among them.

        G_t = v(S_t) + ρ_t (R_{t+1} + γ_{t+1} G_{t+1} − v(S_t))

    The last row of that window has its `next_value` as G_{t+1}. No other entry of `next_value`,
    and no row after the window, affects the result.

    Args:
        value: the control variate of the ratios. It cancels at `rho=1.0`, and may then be 0.0.
        n: the number of rewards, at least 1.

    Returns:
        G, as [T, ...].

    Raises:
        ValueError: if the shapes differ, or a number is out of range.

    >>> compute_n_step_returns(0.0, torch.full((3,), 8.0), torch.ones(3), 0.5, n=2).tolist()
    [3.5, 3.5, 5.0]
    """
    n = validation.validate_int("n", n)
    if not isinstance(value, Tensor) and isinstance(reward, Tensor):
        value = expand_rows(value, reward)
    value, next_value, reward, discount, rho, truncated = _validate_sequence(
        truncated, value=value, next_value=next_value, reward=reward, discount=discount, rho=rho
    )
    discount = expand_rows(discount, value)
    is_last = discount.logical_not() | truncated
    next_value = expand_rows(mask_terminal_values(next_value, discount), value)

    def compute_backup(next_return: Tensor) -> Tensor:
        if isinstance(rho, float) and rho == 1:
            return rules.compute_td_error(0.0, next_return, reward, discount)
        return value + rho * rules.compute_td_error(value, next_return, reward, discount)

    returns = compute_backup(next_value)
    for _ in range(min(n, len(value)) - 1):
        next_returns = torch.cat([returns[1:], next_value[-1:]])
        returns = compute_backup(torch.where(is_last, next_value, next_returns))
    return returns


def _validate_sequence(truncated: Any, **arguments: Any) -> list[Any]:
    """Return the validated arguments, of which the first is `value`, and then `truncated`."""
    rows = validate_rows(**arguments)
    if not rows[0].ndim:
        raise ValueError("value has shape [], but a sequence needs a leading time axis")
    return [*rows, validate_flags("truncated", truncated, "value", rows[0])]


def _clip_ratio(rho: PerRow, name: str, maximum: float) -> PerRow:
    if maximum == math.inf:
        return rho
    maximum = validation.validate_float(name, maximum)
    return rho.clamp(max=maximum) if isinstance(rho, Tensor) else min(rho, maximum)
