"""Curves over seeds, in which a diverged seed is counted and never averaged away."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_RESAMPLE_COUNT = 2_000


@dataclass
class Curve:
    """One method in one panel.

    Attributes:
        values: [seeds, points], with NaN where a seed has diverged.
        settings: those that distinguish this curve, or that tuning chose.
        row_counts: how many points each seed has in the results, including those left out.
    """

    method: str
    seeds: Array
    x: Array
    values: Array
    settings: dict[str, float] = field(default_factory=dict)
    row_counts: Any = None

    @property
    def diverged_count(self) -> int:
        """The number of seeds that diverged at some point."""
        return int(np.isnan(self.values).any(1).sum())

    @cached_property
    def mean(self) -> Array:
        """The mean over seeds, which is NaN wherever one of them is."""
        return self.values.mean(0)

    @cached_property
    def interval(self) -> Array:
        """The 95% percentile-bootstrap interval of `mean`, as [2, points]."""
        means = np.nan_to_num(self.values).T @ _draw_resampling_weights(len(self.seeds))
        return np.quantile(means, [0.025, 0.975], axis=1) + 0 * self.mean

    def select_values(self, seeds: Array, x: Array) -> Array:
        """Return the values of some of its seeds at some of its points."""
        return self.values[np.ix_(self.seeds.searchsorted(seeds), self.x.searchsorted(x))]

    def select_final(self, seeds: Array) -> Array:
        """Return the last values of some of its seeds."""
        return self.select_values(seeds, self.x[-1:])[:, 0]


@lru_cache(maxsize=8)
def _draw_resampling_weights(seed_count: int) -> Array:
    """Return each seed's weight in each resample. All curves share them, as one matrix product."""
    draws = np.random.default_rng(0).integers(seed_count, size=(_RESAMPLE_COUNT, seed_count))
    cells = (draws * _RESAMPLE_COUNT + np.arange(_RESAMPLE_COUNT)[:, None]).ravel()
    return np.bincount(cells, minlength=draws.size).reshape(seed_count, -1) / seed_count


def build_curve(method: str, seeds: Array, x: Array, values: Array) -> Curve:
    """Return the curve of parallel columns. An absent row is not a divergence, so it is left out.

    The curve has the seeds that reach the last point, and the points that all of those have.

    Raises:
        ValueError: if two rows give one seed different values at one point.
    """
    seeds, rows = np.unique(seeds, return_inverse=True)
    x, columns = np.unique(x, return_inverse=True)
    values = np.where(np.isfinite(values), values, np.nan)
    matrix = np.zeros((len(seeds), len(x)))
    is_present = np.zeros(matrix.shape, bool)
    matrix[rows, columns], is_present[rows, columns] = values, True
    if is_present.sum() < len(values):
        is_equal = np.isclose(matrix[rows, columns], values, rtol=1e-4, atol=0, equal_nan=True)
        if not is_equal[index := is_equal.argmin()]:
            raise ValueError(
                f"two rows for {method}, seed {seeds[rows[index]]:.0f} have different values at "
                f"{x[columns[index]]:g}"
            )
    has_end = is_present[:, -1]
    is_common = is_present[has_end].all(0)
    matrix, row_counts = matrix[has_end][:, is_common], is_present[has_end].sum(1)
    return Curve(method, seeds[has_end], x[is_common], matrix, row_counts=row_counts)


def find_common(curves: Sequence[Curve], axis: str) -> Any:
    """Return the "seeds" or the points "x" that every one of `curves` has."""
    return reduce(np.intersect1d, (getattr(curve, axis) for curve in curves))
