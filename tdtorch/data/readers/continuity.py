"""What the observations themselves show about where an environment was reset."""

from collections.abc import Iterator

import numpy as np

from tdtorch.data.readers.raw_log import Array, RawLog
from tdtorch.data.validation import RowError

MIN_EVIDENCE = 3  # episodes that must show a pattern
_BLOCK_SIZE = 2**18  # numbers processed at a time
_MAX_SAMPLE_ROWS = 1_024
_TOLERANCE = 1e-3  # of a feature's standard deviation, for copies that were rounded differently
_JUMP_FACTOR = 4  # times the upper quartile of the distances between consecutive observations


def check_continuity(log: RawLog) -> None:
    """Raise `RowError` where `next_obs` is not the following `obs` within an episode."""
    obs, next_obs = log.arrays["obs"], log.arrays["next_obs"]
    breaks = find_breaks(log, ~log.get_any("terminated", "truncated"))
    if breaks.any():
        row = int(breaks.argmax())
        component = int(_compare_rows(obs, next_obs, np.array([row]), _get_scale(obs)).argmax())
        cause = "not the following row's observation, so an episode end is missing or the rows"
        raise RowError("next_obs", row, f"{cause} are out of order,", component)


def find_breaks(log: RawLog, candidates: Array) -> Array:
    """Return the `candidates` whose `next_obs` differs from the following row's `obs`."""
    obs, next_obs = log.arrays["obs"], log.arrays["next_obs"]
    breaks, scale = np.zeros(len(obs), bool), None
    for block in _iterate_blocks(obs, len(obs) - 1):
        # Most logs repeat each observation exactly, which is far cheaper to test.
        if 10 * np.count_nonzero(candidates[block]) < block.stop - block.start:
            rows = block.start + np.flatnonzero(candidates[block])
            indices = np.flatnonzero(next_obs[rows] != obs[rows + 1])
            rows = rows[indices // max(obs[0].size, 1)]
        else:
            indices = np.flatnonzero(next_obs[block] != obs[block.start + 1 : block.stop + 1])
            rows = block.start + indices // max(obs[0].size, 1)
        if len(rows := np.unique(rows[candidates[rows]])):
            scale = _get_scale(obs) if scale is None else scale
            breaks[rows] = _compare_rows(obs, next_obs, rows, scale).any(1)
    return breaks


def find_resets(log: RawLog) -> Array:
    """Return the rows after which the observation is discontinuous.

    This is exact with `next_obs`. Otherwise it marks unusually long steps, which is only evidence.
    """
    if "next_obs" in log.arrays and (breaks := find_breaks(log, np.ones(len(log), bool))).any():
        return breaks
    rows = np.arange(len(log) - 1)
    distances = compute_distances(log, rows, rows + 1)
    moving = distances[distances > 0]
    threshold = _JUMP_FACTOR * np.quantile(moving, 0.75) if len(moving) else np.inf
    return np.append(distances > threshold, False)


def compute_distances(log: RawLog, rows: Array, other_rows: Array) -> Array:
    """Return the distance between pairs of observations, in units of each feature's mean step."""
    obs, distances = log.arrays["obs"], np.empty(len(rows))
    sample = _sample_rows(obs, len(obs) - 1)
    with np.errstate(all="ignore"):  # padding may be non-finite
        steps = np.nan_to_num(np.abs(_get_rows(obs, sample + 1) - _get_rows(obs, sample)))
        scale = steps.sum(0) / max(len(sample), 1)
        scale[scale == 0] = np.inf
        for block in _iterate_blocks(obs, len(rows)):
            difference = _get_rows(obs, rows[block]) - _get_rows(obs, other_rows[block])
            distances[block] = np.linalg.norm(difference / scale, axis=1)
    return distances


def _compare_rows(obs: Array, next_obs: Array, rows: Array, scale: Array) -> Array:
    following = _get_rows(obs, rows + 1)
    with np.errstate(all="ignore"):
        error = np.abs(_get_rows(next_obs, rows) - following)
        return ~(error <= _TOLERANCE * scale + 1e-6 * np.abs(following))


def _get_scale(obs: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.nan_to_num(_get_rows(obs, _sample_rows(obs, len(obs))).std(0), posinf=0)


def _sample_rows(obs: Array, row_count: int) -> Array:
    """Return random rows. A fixed stride could alias with the episode length."""
    size = min(max(_get_block_rows(obs), 64), _MAX_SAMPLE_ROWS)
    if row_count <= size:
        return np.arange(row_count)
    return np.random.default_rng(0).integers(row_count, size=size)


def _get_rows(obs: Array, rows: Array) -> Array:
    return obs[rows].reshape(len(rows), obs[0].size).astype(float, copy=False)


def _get_block_rows(obs: Array) -> int:
    return max(_BLOCK_SIZE // max(obs[0].size, 1), 1)


def _iterate_blocks(obs: Array, row_count: int) -> Iterator[slice]:
    size = _get_block_rows(obs)
    return (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))
