"""Deriving `next_obs`, and undoing what a vector environment's autoreset writes to a log."""

import numpy as np

from tdtorch.data.readers.continuity import MIN_EVIDENCE, compute_distances, find_breaks
from tdtorch.data.readers.raw_log import Array, RawLog

_MAX_TESTED_ROWS = 500


def resolve_next_obs(log: RawLog) -> None:
    """Give each row its true `next_obs`, and remove the rows that have none."""
    arrays = log.arrays
    ends = log.get_any("terminated", "truncated")
    if "next_obs" not in arrays and not ends.any():
        raise ValueError(
            "its episode ends are missing: no row is terminated or truncated. If it is one long "
            "episode, mark its last row as truncated"
        )
    ends &= ~arrays["stream_end"]
    rows = np.flatnonzero(ends)
    if "next_obs" in arrays and (len(rows) < MIN_EVIDENCE or find_breaks(log, ends).any()):
        return  # it holds true final observations
    has_reset_rows = len(rows) >= MIN_EVIDENCE and _has_reset_rows(log, rows)
    is_dropped = np.roll(ends, 1) & has_reset_rows
    is_unknown = arrays["truncated"] & (not has_reset_rows)  # the following obs is a start state
    if "next_obs" not in arrays:
        is_unknown |= arrays["stream_end"]
        successors = np.arange(len(log)) + ~(is_unknown | arrays["terminated"])
        arrays["next_obs"] = arrays["obs"][successors]
    elif not has_reset_rows and not _shows_reset(log, rows):
        return  # a continuous stream that was split into segments
    is_unknown &= ~arrays["terminated"]
    arrays["truncated"] = arrays["truncated"] | (np.roll(is_unknown, -1) & ~arrays["terminated"])
    log.drop_rows(is_dropped | is_unknown)
    if not len(log):
        raise ValueError("every episode is truncated after one row, so it needs next_obs")


def _has_reset_rows(log: RawLog, end_rows: Array) -> bool:
    """Gymnasium's next-step autoreset adds a row from the final obs to the start, with reward 0."""
    reward, rows = log.arrays["reward"], end_rows + 1
    if reward[rows].any() or log.get_any("terminated", "truncated")[rows].any():
        return False
    if reward[0] and np.count_nonzero(reward == 0) <= 1.1 * len(rows):
        return True  # a true first step has a reward, as nearly every other step has
    rows = rows[~log.arrays["stream_end"][rows]]
    steps, previous_steps, before, after = _measure_steps(log, rows)
    if not _is_larger(before, after):
        return False
    if np.count_nonzero(before) >= 2 * MIN_EVIDENCE and not after.any():
        return True  # the task has one start state
    # True first steps may also lead towards the first obs. But then some of them begin near it,
    # and the reset is the step before.
    is_far = np.quantile(before, 0.1, method="lower") > np.median(after)
    return bool(is_far and _is_larger(steps, previous_steps))


def _shows_reset(log: RawLog, rows: Array) -> bool:
    """Test whether the steps out of `rows` are unusually long or lead towards the first obs."""
    steps, previous_steps, before, after = _measure_steps(log, rows)
    return _is_larger(steps, previous_steps) or _is_larger(before, after)


def _measure_steps(log: RawLog, rows: Array) -> Array:
    """Return the distances from each row to the next, the previous and row 0, and next to row 0."""
    rows = rows[:_MAX_TESTED_ROWS]
    sources = np.concatenate([rows, rows, rows, rows + 1])
    targets = np.concatenate([rows + 1, rows - 1, 0 * rows, 0 * rows])
    return compute_distances(log, sources, targets).reshape(4, -1)


def _is_larger(values: Array, others: Array) -> bool:
    """Compare pairs: by a sign test, or by a factor of 3 in most (in all, if there are few)."""
    signs = np.sign(values - others)
    is_significant = signs.sum() > 3 * np.sqrt(np.abs(signs).sum())
    min_count = MIN_EVIDENCE + max(len(values) - MIN_EVIDENCE, 0) / 2
    return bool(is_significant or np.count_nonzero(values > 3 * others) >= min_count)
