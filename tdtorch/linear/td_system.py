"""The TD equations of a data set as a linear system, with the intercept eliminated."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils.jit import kernel
from tdtorch.linear.inputs import Array, to_array
from tdtorch.nn import LinearCritic

_BLOCK_ROWS = 1_024
_ORIGIN_SAMPLE_ROWS = 15
_MAX_SPARSE_DENSITY = 0.1  # above this fraction of nonzeros, a dense product is faster


class TDSystem:
    """The system A w = b that makes Σ ρ δ (φ − mean φ) zero, on standardized features.

    Here δ = reward + discount · v(next_phi) − v(phi) and v(φ) = φ·w + c. The intercept c follows
    from w through Σ ρ δ = 0. Constant columns are left out, and the data are never copied whole.

    Args:
        phi, next_phi: features [N, d].
        reward, discount, rho: numbers or [N].
        leak: [N]. If given, c follows from Σ ρ (reward − leak · v(next_phi)) = 0 instead.

    Attributes:
        vector: b, with one entry per column that is not constant.
        rounding_error: the precision of each of those columns in the data's dtype, standardized.
        relative_product_cost: the cost of summing A, as a fraction of that for dense features.
    """

    def __init__(
        self, phi: Tensor, next_phi: Tensor, reward: Any, discount: Any, rho: Any, leak: Any = None
    ) -> None:
        if phi.ndim != 2 or not phi.numel():
            raise ValueError(f"obs must be features [N, d], got shape {list(phi.shape)}")
        self.row_count, d = phi.shape
        self._dtype = torch.float32 if phi.dtype == torch.float32 else torch.float64
        self._device = phi.device
        x, next_x = (to_array("obs", x.to(self._dtype).contiguous()) for x in (phi, next_phi))
        reward, discount, rho = map(self._to_column, (reward, discount, rho))
        outflow, inflow = (1.0, discount) if leak is None else (0.0, -self._to_column(leak))
        if not (total_rho := rho.sum()):
            raise ValueError("every ratio is 0, so the data say nothing about the target policy")
        self._total_reward, self._total_leak = rho @ reward, rho @ (outflow - inflow)
        if self._total_leak == 0:
            raise ValueError("the return never ends: use a gamma below 1, or data that terminate")

        # Subtracting each column's median keeps precision under a large offset, and keeps sparsity.
        weighted_rows = np.flatnonzero(rho)
        sample = x[weighted_rows[:: len(weighted_rows) // _ORIGIN_SAMPLE_ROWS + 1]]
        self._origin = np.sort(sample, axis=0)[len(sample) // 2].astype(np.float64)
        self._rows = x, next_x, self._origin, discount, rho
        sums = np.zeros((8, d))
        _sum_columns(*self._rows, reward, outflow, inflow, sums)
        if not np.isfinite(sums).all():
            raise FloatingPointError("the features' squares overflow float64; rescale the data")
        mean, square, next_square = sums[:3] / total_rho
        variance = square - mean**2
        rounding_error = np.finfo(x.dtype).eps * np.sqrt((self._origin + mean) ** 2 + abs(variance))
        self._columns = columns = np.flatnonzero(variance > (4 * rounding_error) ** 2)
        # A column that is large only in next states must not be magnified.
        self._scale = np.maximum(variance, next_square / 4)[columns] ** -0.5
        self.rounding_error = rounding_error[columns] * self._scale
        mean, sums = mean[columns] * self._scale, sums[:, columns]
        reward_sum, ending_sum, difference_sum, self._outflow_sum = sums[3:7] * self._scale

        intercept_factor = (ending_sum - mean * (rho @ (1 - discount))) / self._total_leak
        self.vector = reward_sum - (mean + intercept_factor) * self._total_reward
        # Centering and eliminating c subtract left @ right from the uncentered matrix.
        self._left = np.stack([mean, intercept_factor], axis=1)
        self._right = np.stack([difference_sum, self._outflow_sum])
        density = sums[7].sum() / max(1, self.row_count * len(columns))
        self.relative_product_cost = min(1.0, (density / _MAX_SPARSE_DENSITY) ** 2)

    def _to_column(self, values: Any) -> Array:
        column = np.empty(self.row_count)
        column[:] = to_array("data", values)
        return column

    def multiply(self, weights: Array) -> Array:
        """Compute A @ `weights` in one pass over the data, at O(d) per row."""
        product = np.zeros_like(self._origin)
        _multiply(*self._rows, self._to_raw_weights(weights), product)
        return product[self._columns] * self._scale - self._left @ (self._right @ weights)

    def compute_matrix(self) -> Array:
        """Compute A in one pass over the data, at O(d²) per dense row."""
        size = len(self._columns)
        matrix = np.zeros((size, size))
        for _, weighted, difference in self._iterate_blocks():
            if self.relative_product_cost < 1:
                _add_sparse_product(weighted, difference, matrix)
            else:
                matrix += weighted.T @ difference
        matrix *= self._scale
        matrix *= self._scale[:, None]
        matrix -= self._left @ self._right
        return matrix

    def compute_projected_matrix(self, basis: Array) -> Array:
        """Compute basisᵀ A basis from the projected rows, which avoids the rounding errors of A."""
        *_, discount, _ = self._rows
        matrix, raw_basis = np.zeros(basis.shape[1:] * 2), basis * self._scale[:, None]
        outflow = self._outflow_sum @ basis / self._total_leak
        for rows, weighted, difference in self._iterate_blocks():
            projected_difference = difference @ raw_basis - np.outer(1 - discount[rows], outflow)
            matrix += self._project_block(rows, weighted, basis).T @ projected_difference
        return matrix

    def compute_covariance(self, basis: Array) -> Array:
        """Compute the ρ²-weighted covariance of the features along the columns of `basis`."""
        *_, rho = self._rows
        covariance = np.zeros(basis.shape[1:] * 2)
        for rows, weighted, _ in self._iterate_blocks():
            projected = self._project_block(rows, weighted, basis)
            covariance += projected.T @ projected
        return covariance / (rho @ rho)

    def _project_block(self, rows: slice, weighted: Array, basis: Array) -> Array:
        """Center and standardize a block of ρφ, and project it onto `basis`."""
        (*_, rho), mean = self._rows, self._left[:, 0]
        return weighted @ (basis * self._scale[:, None]) - np.outer(rho[rows], mean @ basis)

    def _iterate_blocks(self) -> Iterator[tuple[slice, Array, Array]]:
        """Yield row indices, ρφ and φ − γφ′, relative to the origin. The arrays are reused."""
        block = np.empty((2, min(self.row_count, _BLOCK_ROWS), len(self._columns)))
        for start in range(0, self.row_count, _BLOCK_ROWS):
            weighted, difference = block[:, : self.row_count - start]
            _load_block(*self._rows, self._columns.view(np.uintp), start, weighted, difference)
            yield slice(start, start + _BLOCK_ROWS), weighted, difference

    def create_critic(self, weights: Array) -> LinearCritic:
        """Create the frozen critic on raw features that corresponds to the solution `weights`."""
        raw_weights = self._to_raw_weights(weights)
        intercept = (self._total_reward - self._outflow_sum @ weights) / self._total_leak
        with torch.random.fork_rng(devices=[]):  # building a layer draws from torch's generator
            critic = LinearCritic(len(raw_weights), bias=True, secondary=False)
        values = raw_weights[None], np.array([intercept - self._origin @ raw_weights])
        for parameter, value in zip(critic.parameters(), values, strict=True):
            parameter.data = torch.from_numpy(value).to(self._device, self._dtype)
            if not parameter.requires_grad_(False).isfinite().all():
                raise FloatingPointError(f"the weights overflow {self._dtype}; rescale the data")
        return critic

    def _to_raw_weights(self, weights: Array) -> Array:
        raw_weights = np.zeros_like(self._origin)
        raw_weights[self._columns] = weights * self._scale
        return raw_weights


@kernel
def _sum_columns(
    phi: Array,
    next_phi: Array,
    origin: Array,
    discount: Array,
    rho: Array,
    reward: Array,
    outflow: float,
    inflow: Array,
    sums: Array,
) -> None:
    x, next_x = np.empty_like(origin), np.empty_like(origin)
    for i in range(len(phi)):
        ratio, gamma, row_reward, row_inflow = rho[i], discount[i], reward[i], inflow[i]
        # Several loops, because LLVM does not vectorize one that writes to many rows.
        for j in range(len(x)):
            x[j], next_x[j] = phi[i, j] - origin[j], next_phi[i, j] - origin[j]
        for j in range(len(x)):
            sums[0, j] += ratio * x[j]
            sums[1, j] += ratio * x[j] ** 2
            sums[3, j] += ratio * row_reward * x[j]
        for j in range(len(x)):
            sums[4, j] += ratio * (1 - gamma) * x[j]
            sums[7, j] += x[j] != 0
        for j in range(len(x)):
            sums[2, j] += ratio * (min(gamma, 1.0) * next_x[j]) ** 2
            sums[5, j] += ratio * (x[j] - gamma * next_x[j])
            sums[6, j] += ratio * (outflow * x[j] - row_inflow * next_x[j])


@kernel
def _multiply(
    phi: Array,
    next_phi: Array,
    origin: Array,
    discount: Array,
    rho: Array,
    weights: Array,
    product: Array,
) -> None:
    for i in range(len(phi)):
        value = next_value = 0.0
        for j in range(len(origin)):
            value += (phi[i, j] - origin[j]) * weights[j]
            next_value += (next_phi[i, j] - origin[j]) * weights[j]
        coefficient = rho[i] * (value - discount[i] * next_value)
        for j in range(len(origin)):
            product[j] += coefficient * (phi[i, j] - origin[j])


@kernel
def _load_block(
    phi: Array,
    next_phi: Array,
    origin: Array,
    discount: Array,
    rho: Array,
    columns: Array,
    start: int,
    weighted: Array,
    difference: Array,
) -> None:
    for i in range(len(weighted)):
        row, next_row = phi[start + i], next_phi[start + i]
        ratio, gamma = rho[start + i], discount[start + i]
        for k, j in enumerate(columns):
            x = row[j] - origin[j]
            weighted[i, k], difference[i, k] = ratio * x, x - gamma * (next_row[j] - origin[j])


@kernel
def _add_sparse_product(weighted: Array, difference: Array, matrix: Array) -> None:
    nonzero = np.empty(len(matrix), np.uintp)
    for i in range(len(weighted)):
        count = 0
        for k in range(len(matrix)):
            if difference[i, k]:
                nonzero[count] = k
                count += 1
        for j in range(len(matrix)):
            if weighted[i, j]:
                for k in nonzero[:count]:
                    matrix[j, k] += weighted[i, j] * difference[i, k]
