"""Direct and iterative solvers of a `TDSystem`, and the choice between them."""

import itertools

import numpy as np
import torch
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, gmres

from tdtorch._utils import validation
from tdtorch.linear.inputs import Array
from tdtorch.linear.td_system import TDSystem

MAX_DIRECT_SIZE = 20_000  # the matrix then takes 3 GB
_MIN_RCOND = 1e-11  # below this reciprocal condition number, rounding errors in the matrix matter
_MIN_FEATURE_DEVIATION = 1e-9  # of a combination of standardized features that is not constant
_PROBE_COUNT = 4
# Near rounding error, because nearly dependent features hide a large error in a small residual.
_RESIDUAL_TOLERANCE = 1e-10
_MIN_PASS_BUDGET = 16


def solve_directly(system: TDSystem) -> Array:
    """Factorize the matrix. For dependent features, return the solution of least norm."""
    size = len(system.vector)
    validation.validate_int("the number of features", size, minimum=0, maximum=MAX_DIRECT_SIZE)
    if not size:
        return system.vector
    matrix = system.compute_matrix()
    min_rcond = max(_MIN_RCOND, system.rounding_error.max() ** 2)
    factors, pivots, _ = linalg.lapack.dgetrf(matrix)
    if linalg.lapack.dgecon(factors, linalg.norm(matrix, 1))[0] > min_rcond / 10:
        return linalg.lu_solve((factors, pivots), system.vector)
    del factors
    q, r, order = linalg.qr(matrix.T, overwrite_a=True, pivoting=True)
    rank = np.count_nonzero(np.abs(r.diagonal()) > min_rcond * abs(r[0, 0]))
    # Each remaining feature minus its prediction from the first `rank` is nearly constant.
    residual_basis = np.zeros((size, size - rank))
    residual_basis[order[:rank]] = -linalg.solve_triangular(r[:rank, :rank], r[:rank, rank:])
    residual_basis[order[rank:], range(size - rank)] = 1
    extra_basis = _find_varying_directions(system, residual_basis)
    if not extra_basis.size:
        vector = system.vector[order[:rank]]
        return q[:, :rank] @ linalg.solve_triangular(r[:rank, :rank], vector, trans="T")
    del q, r, matrix, residual_basis
    # The matrix squares the features' condition number, so sum it again in a better basis.
    basis = np.hstack([np.arange(size)[:, None] == order[:rank], extra_basis])
    matrix, vector = system.compute_projected_matrix(basis), system.vector @ basis
    return basis @ linalg.lstsq(matrix, vector, _MIN_RCOND / 1e3, lapack_driver="gelsy")[0]


def _find_varying_directions(system: TDSystem, basis: Array) -> Array:
    """Whiten the directions in the span of `basis` in which the data vary by more than rounding."""
    noise = basis * np.maximum(system.rounding_error, _MIN_FEATURE_DEVIATION)[:, None]
    # A few random combinations recognize exact dependence, the usual case, at O(d) per row.
    probes = np.random.default_rng(0).normal(size=(basis.shape[1], _PROBE_COUNT))
    if system.compute_covariance(basis @ probes).trace() <= np.square(noise @ probes).sum():
        return basis[:, :0]
    variances, axes = linalg.eigh(system.compute_covariance(basis), noise.T @ noise)
    is_varying = variances > 4  # in units of the rounding error's variance
    return basis @ (axes[:, is_varying] / np.sqrt(variances[is_varying]))


def solve_adaptively(system: TDSystem) -> Array:
    """Run GMRES for as long as it is likely to finish sooner than `solve_directly`."""
    size, row_count = len(system.vector), system.row_count
    if size > min(2 * row_count, MAX_DIRECT_SIZE):
        # The matrix would be far larger than the data. GMRES needs at most rank + 1 passes.
        weights = _run_gmres(system, min(size, row_count) + 1, stop_if_slow=False)
        if weights is None and size > MAX_DIRECT_SIZE:
            raise ValueError(
                f"the TD equations of {row_count:,} rows and {size:,} features are singular or too "
                "ill-conditioned to solve; use fewer features or more rows"
            )
    else:
        # The direct solver's cost in passes, from measured rates: the sum, then the factorization.
        cost = size * (system.relative_product_cost / 14 + size / row_count / 20)
        pass_budget = min(size, int(cost / torch.get_num_threads()))  # only BLAS uses threads
        is_worth_trying = pass_budget >= _MIN_PASS_BUDGET
        weights = _run_gmres(system, pass_budget, stop_if_slow=True) if is_worth_trying else None
    return solve_directly(system) if weights is None else weights


class _SlowConvergenceError(Exception):
    pass


def _run_gmres(system: TDSystem, max_passes: int, stop_if_slow: bool) -> Array | None:
    """Return the solution, or None if `max_passes` do not reach the tolerance."""
    pass_counter = itertools.count()

    def check_progress(relative_residual: float) -> None:
        if stop_if_slow and relative_residual > _RESIDUAL_TOLERANCE ** (
            next(pass_counter) / max_passes
        ):
            raise _SlowConvergenceError

    operator = LinearOperator(system.vector.shape * 2, system.multiply, dtype=np.float64)
    try:
        weights, status = gmres(
            operator,
            system.vector,
            rtol=_RESIDUAL_TOLERANCE,
            restart=max_passes,
            maxiter=1,
            callback=check_progress,
            callback_type="pr_norm",
        )
    except _SlowConvergenceError:
        return None
    return None if status else weights
