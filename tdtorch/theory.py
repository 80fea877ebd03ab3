"""The quantities in both papers' theorems, computed exactly for a `FiniteProblem`.

Theorems 3.4, 4.10 and 4.12 are those of Li et al., which assume on-policy data, ‖φ‖ ≤ 1 and
rewards in [0, 1]. G and ξ are those of Cao et al. Where features are dependent, fixed points have
the least norm, and eigenvalues are those on the features' span, where all learning happens.

>>> from tdtorch import envs
>>> td_fixed_point(envs.boyan())[:3].round(decimals=6).tolist()
[-24.0, -16.0, -8.0]
"""

import math

import torch
from torch import Tensor

from tdtorch._utils import validation
from tdtorch.envs.finite.problem import FiniteProblem
from tdtorch.optim.lr_scheduler import RegularizedExponentialLR, compute_markov_noise_factor

_TOLERANCE = 1e-10  # relative to the largest eigenvalue, for what counts as zero
_MAX_DOUBLINGS = 40


def stationary_distribution(problem: FiniteProblem) -> Tensor:
    """Return d_μ."""
    return problem.stationary


def true_emphasis(problem: FiniteProblem) -> Tensor:
    """Return m = D⁻¹ (I − γP_πᵀ)⁻¹ D i."""
    return problem.emphasis


def compute_covariance(problem: FiniteProblem) -> Tensor:
    """Compute C = Φᵀ D Φ."""
    return problem.features.T @ (problem.stationary.unsqueeze(1) * problem.features)


def omega(problem: FiniteProblem) -> float:
    """Compute ω, the smallest eigenvalue of C."""
    basis = _compute_feature_basis(problem)
    return torch.linalg.eigvalsh(basis.T @ compute_covariance(problem) @ basis)[0].item()


def mixing_time(problem: FiniteProblem, tolerance: float = 0.25) -> int:
    """Compute the first step at which every start is within `tolerance` of d_μ (total variation).

    Raises:
        ValueError: if the chain is periodic.
    """
    tolerance = validation.validate_float("tolerance", tolerance, maximum=1)

    def is_mixed(power: Tensor) -> bool:
        return bool((power - problem.stationary).abs().sum(1).max() / 2 <= tolerance)

    powers = [problem.behaviour_chain]  # P, P², P⁴, ...
    while not is_mixed(powers[-1]):
        if len(powers) > _MAX_DOUBLINGS:
            raise ValueError(f"the chain never mixes to within {tolerance}; is it periodic?")
        powers.append(powers[-1] @ powers[-1])
    # The distance never grows, so build the longest unmixed time from its binary digits.
    steps, current_power = 0, torch.eye(len(powers[0]), dtype=torch.float64)
    for digit in reversed(range(len(powers))):
        if not is_mixed(next_power := current_power @ powers[digit]):
            steps, current_power = steps + 2**digit, next_power
    return steps + 1


def td_system(problem: FiniteProblem, emphasis: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """Compute A and b in TD's mean update b − Aθ, with states weighted by d_μ · `emphasis`."""
    weighted = problem.features.T * (problem.stationary * emphasis)
    difference = problem.features - problem.discounted_chain @ problem.features
    return weighted @ difference, weighted @ problem.expected_reward


def compute_emphasis_system(problem: FiniteProblem) -> tuple[Tensor, Tensor]:
    """Compute Ā = Φᵀ (I − γP_πᵀ) D Φ and b̄ = Φᵀ D i."""
    return td_system(problem)[0].T, problem.features.T @ (problem.stationary * problem.interest)


def td_fixed_point(problem: FiniteProblem, ridge: float = 0.0) -> Tensor:
    """Solve (A + λI) θ = b, for the ridge λ."""
    matrix, vector = td_system(problem)
    identity = torch.eye(len(vector), dtype=vector.dtype)
    return _solve_on_span(
        problem, matrix + validation.validate_float("ridge", ridge) * identity, vector
    )


def emphatic_fixed_point(problem: FiniteProblem, emphasis: Tensor | None = None) -> Tensor:
    """Compute the limit of TD weighted by `emphasis` [states]; by default the true one (ETD(0))."""
    return _solve_on_span(
        problem, *td_system(problem, problem.emphasis if emphasis is None else emphasis)
    )


def emphasis_fixed_point(problem: FiniteProblem) -> Tensor:
    """Solve Āw = b̄ for the fixed point that GEM, TDEC and TDERC share."""
    return _solve_on_span(problem, *compute_emphasis_system(problem))


def noise_variance(problem: FiniteProblem) -> float:
    """Compute σ² = E‖ρδφ‖², at the TD fixed point."""
    values = problem.features @ td_fixed_point(problem)
    error = problem.reward + problem.discount * values - values.view(-1, 1, 1)
    squares = (problem.rho.unsqueeze(-1) * error) ** 2
    per_state = (problem.transition_probability * squares).sum((1, 2))
    return (per_state @ problem.features.square().sum(1)).item()


def iid_step(problem: FiniteProblem) -> float:
    """Compute Theorem 3.4's η₀ = (1 − γ) / 8."""
    return _compute_discount_gap(problem) / 8


def markov_step(problem: FiniteProblem, horizon: int) -> float:
    """Compute Theorem 4.10's η₀ = (1 − γ) ω / (2 [C ln²T + C′])."""
    return (
        _compute_discount_gap(problem)
        * omega(problem)
        / (2 * compute_markov_noise_factor(horizon, ridge=0.0))
    )


def regularized_step(horizon: int) -> float:
    """Compute Theorem 4.12's η₀, which needs nothing from the problem."""
    return RegularizedExponentialLR.theorem_initial_step(horizon)


def iid_bound(problem: FiniteProblem, horizon: int, start: Tensor | float = 0.0) -> float:
    """Compute Theorem 3.4's bound on E‖w − w*‖² after `horizon` updates from w = `start`."""
    horizon = validation.validate_int("horizon", horizon, minimum=2)
    alpha, log = horizon ** (-1 / horizon), math.log(horizon)
    curvature = omega(problem) * _compute_discount_gap(problem)
    distance = (td_fixed_point(problem) - start).square().sum().item()
    bias = distance * math.exp(1 - iid_step(problem) * curvature * alpha * horizon / log)
    return bias + 8 * noise_variance(problem) * (log / curvature / alpha) ** 2 / (math.e * horizon)


def tderc_system(
    problem: FiniteProblem, xi: float = 1.0, step_ratio: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Compute G and g in TDERC's mean update Gy + g of y = (κ, w). ξ = 0 is TDEC.

    Args:
        step_ratio: α₂ / α, which scales κ's rows.
    """
    xi, ratio = (
        validation.validate_float("xi", xi),
        validation.validate_float("step_ratio", step_ratio),
    )
    (matrix, vector), c = compute_emphasis_system(problem), compute_covariance(problem)
    secondary = torch.cat([-c - xi * torch.eye(len(c), dtype=c.dtype), -matrix], dim=1)
    primary = torch.cat([matrix.T - c, -matrix], dim=1)
    return torch.cat([ratio * secondary, primary]), torch.cat([ratio * vector, vector])


def tderc_eigenvalues(problem: FiniteProblem, xi: float = 1.0, step_ratio: float = 1.0) -> Tensor:
    """Compute the eigenvalues of G."""
    basis = torch.block_diag(*[_compute_feature_basis(problem)] * 2)
    return torch.linalg.eigvals(basis.T @ tderc_system(problem, xi, step_ratio)[0] @ basis)


def tderc_is_stable(problem: FiniteProblem, xi: float = 1.0, step_ratio: float = 1.0) -> bool:
    """Return whether every eigenvalue of G has a negative real part: small steps converge."""
    return bool(tderc_eigenvalues(problem, xi, step_ratio).real.max() < 0)


def xi_limit(problem: FiniteProblem) -> float:
    """Compute the bound on ξ that (A6) supports, instead of (A7), which is negative as printed.

    It is the smallest magnitude among the negative eigenvalues of U⁻¹ĀĀᵀ, with U = (Ā + Āᵀ) / 2,
    and infinite if there are none. Staying below it is not necessary, and it suffices only where
    `xi_limit_applies`. `tderc_is_stable` is the exact test.
    """
    basis = _compute_feature_basis(problem)
    matrix = basis.T @ compute_emphasis_system(problem)[0] @ basis
    # Ā⁻¹UĀ⁻ᵀ has the reciprocal eigenvalues, and is symmetric even where U is singular.
    inverse = torch.linalg.inv(matrix)
    min_eigenvalue = torch.linalg.eigvalsh((inverse + inverse.T) / 2)[0].item()
    return -1 / min_eigenvalue if min_eigenvalue < 0 else math.inf


def xi_limit_applies(problem: FiniteProblem) -> bool:
    """Return whether C + U is positive semidefinite, which the proof of Theorem 1 assumes."""
    matrix = compute_emphasis_system(problem)[0]
    eigenvalues = torch.linalg.eigvalsh(compute_covariance(problem) + (matrix + matrix.T) / 2)
    return bool(eigenvalues[0] >= -_TOLERANCE * eigenvalues.abs().max())


def _compute_discount_gap(problem: FiniteProblem) -> float:
    """Compute 1 − γ, for the largest discount of any possible transition."""
    gap = 1 - problem.discount[problem.transition_probability > 0].max().item()
    if gap == 0:
        raise ValueError("the theorems need a discount below 1")
    return gap


def _compute_feature_basis(problem: FiniteProblem) -> Tensor:
    """Compute an orthonormal basis [d, rank] of the visited states' features."""
    visited = problem.features[problem.stationary > _TOLERANCE * problem.stationary.max()]
    return torch.linalg.svd(visited, full_matrices=False).Vh[: torch.linalg.matrix_rank(visited)].T


def _solve_on_span(problem: FiniteProblem, matrix: Tensor, vector: Tensor) -> Tensor:
    basis = _compute_feature_basis(problem)
    reduced = basis.T @ matrix @ basis
    if torch.linalg.matrix_rank(reduced) < len(reduced):
        raise ValueError("the mean update is singular, so it has no unique fixed point")
    return basis @ torch.linalg.solve(reduced, basis.T @ vector)
