"""The scalar arithmetic of every learner, written once.

These functions use only operators, so the same code runs on floats, on batched tensors under
autograd and inside numba kernels.

A *rule* maps ``(td_error, secondary, discount, rho)``, the papers' (δ, h, γ, ρ), to the update's
coefficients on ∇v(S_t), on ∇v(S_{t+1}) and on ∇h(S_t).
"""

from typing import Any

Operand = Any  # a float, an array or a tensor
Coefficients = tuple[Operand, Operand, Operand]


def compute_td_error(
    value: Operand, next_value: Operand, reward: Operand, discount: Operand
) -> Operand:
    """Compute δ_t = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t)."""
    return reward + discount * next_value - value


def compute_semi_gradient_update(
    td_error: Operand, secondary: Operand, discount: Operand, rho: Operand
) -> Coefficients:
    """Move v(S_t) toward its target, which is constant: TD (Sutton 1988)."""
    return rho * td_error, 0.0, 0.0


def compute_gtd2_update(
    td_error: Operand, secondary: Operand, discount: Operand, rho: Operand
) -> Coefficients:
    """Descend the projected Bellman error through h alone: GTD2 (Sutton et al. 2009)."""
    value_coefficient = rho * secondary
    return value_coefficient, -discount * value_coefficient, rho * td_error - secondary


def compute_tdc_update(
    td_error: Operand, secondary: Operand, discount: Operand, rho: Operand
) -> Coefficients:
    """Add a correction on the next state to the TD update: TDC (Sutton et al. 2009)."""
    value_coefficient = rho * td_error
    return value_coefficient, rho * -discount * secondary, value_coefficient - secondary


def reverse_time(
    state: Operand, next_state: Operand, discount: Operand, rho: Operand
) -> tuple[Operand, Operand, Operand, Operand]:
    """Swap the states and fold ρ into the discount, which gives an emphasis learner's transition.

    Emphasis obeys m(S_{t+1}) = E[i_{t+1} + γ_{t+1} ρ_t m(S_t)], a Bellman equation run backward.
    """
    return next_state, state, discount * rho, 1.0


def compute_follow_on(
    previous: Operand, interest: Operand, incoming_discount: Operand, previous_rho: Operand
) -> Operand:
    """Compute F_t = i_t + γ_t ρ_{t−1} F_{t−1}, where γ_t belongs to the transition into S_t."""
    return interest + incoming_discount * previous_rho * previous


def compute_trace_emphasis(follow_on: Operand, interest: Operand, lam: Operand) -> Operand:
    """Compute M_t = λ i_t + (1 − λ) F_t."""
    return lam * interest + (1.0 - lam) * follow_on


def compute_trace_coefficients(
    emphasis: Operand, incoming_discount: Operand, rho: Operand, lam: Operand
) -> tuple[Operand, Operand]:
    """Compute the factors on e_{t−1} and on ∇v(S_t) in e_t = ρ_t (γ_t λ e_{t−1} + M_t ∇v(S_t))."""
    return rho * incoming_discount * lam, rho * emphasis


def compute_exponential_decay(step: Operand, horizon: Operand) -> Operand:
    """Compute T^(−t/T), the factor on the initial step size at update t (Li et al.)."""
    return horizon ** (-step / horizon)
