"""Deriving `terminated` and `truncated` from the columns that a log has, and checking them."""

import numpy as np

from tdtorch.data.readers.continuity import MIN_EVIDENCE, compute_distances, find_resets
from tdtorch.data.readers.raw_log import END_FLAGS, Array, RawLog, get_step_numbers
from tdtorch.data.validation import check_rows

FLAG_FIELDS = (*END_FLAGS, "not_done", "episode_start", "valid")
_MIN_SUSPICIOUS_LENGTH = 10  # shorter episodes often have equal lengths with no time limit
_MAX_PERIOD = 5_000
_ADVICE = "give the columns terminated and truncated"


def convert_flags(log: RawLog) -> None:
    """Convert the flags to booleans, and rewrite other libraries' flags as the usual three."""
    arrays = log.arrays
    if "time_limit_truncated" in arrays:  # Gym sets this key on the last step only
        arrays["time_limit_truncated"] = np.nan_to_num(arrays["time_limit_truncated"])
    for field in FLAG_FIELDS:
        if field in arrays and (values := arrays[field]).dtype != bool:
            check_rows(field, (values != 0) & (values != 1), "neither true nor false")
            arrays[field] = values == 1
    if "valid" in arrays:
        check_rows("valid", ~arrays.pop("valid"), "false; remove the invalid rows. The first is")
    if "is_last" in arrays:
        _merge_flag(log, "is_last", "done", arrays.pop("is_last"))
    if "terminated" not in arrays and "discount" in arrays and not arrays["discount"].all():
        _merge_flag(log, "discount", "terminated", arrays["discount"] == 0)
    if "terminated" not in arrays and "not_done" in arrays:
        if "done" not in arrays:
            _merge_flag(log, "not_done", "done", ~arrays["not_done"])
        elif (arrays["not_done"] & arrays["done"]).any():  # 1 at a time limit, so it masks values
            _merge_flag(log, "not_done", "terminated", ~arrays["not_done"])
    if (timed_out := arrays.pop("time_limit_truncated", None)) is not None:
        _merge_flag(log, "time_limit_truncated", "truncated", timed_out)
        if "terminated" in arrays:  # this key is set only if the task itself did not terminate
            arrays["terminated"] = arrays["terminated"] & ~timed_out
    if "step" in arrays and not arrays.keys() & {"episode_end", "truncated", "done"}:
        is_first = arrays["step"] == arrays["step"].min()
        restarts = np.roll(is_first, -1) & ~is_first & ~arrays["stream_end"]
        if restarts.any():
            arrays["done"], log.columns["done"] = restarts, log.columns["step"]


def _merge_flag(log: RawLog, source: str, field: str, values: Array) -> None:
    log.arrays[field] = log.get_any(field) | values
    log.columns.setdefault(field, log.columns[source])


def infer_episode_flags(log: RawLog, time_limit: int | None) -> None:
    """Replace every other column about episode ends by `terminated` and `truncated`."""
    arrays = log.arrays
    terminated, truncated, done, episode_end = (
        log.get_any(field) for field in ("terminated", "truncated", "done", "episode_end")
    )
    if "terminated" in arrays:
        if "truncated" in arrays:
            cause = "set, but the row is not terminated or truncated,"
            check_rows("done", done & ~terminated & ~truncated, cause)
        elif "done" not in arrays:
            truncated = _infer_truncations(log, time_limit)
    elif "truncated" in arrays and "done" in arrays:
        # If a truncated row is not done, `done` is Gymnasium's third return value.
        terminated = done if (truncated & ~done).any() else done & ~truncated
    elif "done" in arrays:
        terminated = _find_terminations(log, "done", done, time_limit)
    elif "episode_end" in arrays:
        unexplained = episode_end & ~truncated
        if "truncated" not in arrays or (unexplained & ~arrays["stream_end"]).any():
            field = "episode" if "episode" in log.columns else "episode_start"
            terminated = _find_terminations(log, field, unexplained, time_limit)
    elif "truncated" not in arrays:
        raise ValueError(f"its episode ends are missing; {_ADVICE}")
    other_ends = done | episode_end | np.append(arrays["stream_end"][:-1], False)
    arrays["terminated"], arrays["truncated"] = terminated, truncated | (other_ends & ~terminated)
    _check_episodes(log, time_limit)
    for field in ("done", "not_done", "discount", "episode_end", "episode_start", "step"):
        arrays.pop(field, None)


def _find_terminations(log: RawLog, field: str, ends: Array, time_limit: int | None) -> Array:
    """Return the `ends` that come before the time limit."""
    all_ends = ends | log.get_any("truncated", "episode_end", "stream_end")
    steps, name = get_step_numbers(all_ends), log.get_label(field)
    longest = int(steps.max())
    if time_limit is None:
        raise ValueError(
            f"the column {name} alone cannot tell a termination from a time limit; {_ADVICE}, or "
            "give the task's time limit (--time-limit N, or time_limit=N): episodes of that length "
            "then count as truncated, and shorter ones as terminated. The longest here has "
            f"{longest:,} steps"
        )
    counts = np.bincount(steps[ends], minlength=longest + 1)
    if _MIN_SUSPICIOUS_LENGTH <= longest < time_limit and counts[-1] > max(2, counts[:-1].max()):
        raise ValueError(
            f"no episode reaches time_limit={time_limit:,}, but by {name}, {counts[-1]:,} end "
            f"after {longest:,} steps and none later. If they were truncated, give "
            f"time_limit={longest}; otherwise {_ADVICE}"
        )
    return ends & (steps < time_limit)


def _infer_truncations(log: RawLog, time_limit: int | None) -> Array:
    """Return the truncations of a log whose only flag is `terminated`."""
    arrays, name = log.arrays, log.get_label("terminated")
    ends = log.get_any("terminated", "episode_end", "stream_end")
    steps = get_step_numbers(ends)
    if time_limit is not None:
        at_limit = steps == time_limit
        if time_limit > 1 and at_limit.sum() > 1 and arrays["terminated"][at_limit].all():
            raise ValueError(
                f"{name} is set in every episode that reaches time_limit={time_limit:,}. If it "
                f"marks truncations too, rename it to done; otherwise {_ADVICE}"
            )
    if "episode_end" in arrays:
        return np.zeros_like(ends)
    if time_limit is None and "next_obs" not in arrays:
        raise ValueError(
            f"its episode ends are missing: {name} does not show where a time limit truncated an "
            "episode; add a column truncated, or give the time limit"
        )
    resets = find_resets(log) & ~ends
    lengths = get_step_numbers(resets | ends)
    counts = np.bincount(lengths[resets], minlength=2)
    period = int(counts.argmax())
    is_periodic = period > 1 and 2 * counts[period] > counts.sum()
    is_periodic = is_periodic and resets[(steps % period == 0) & ~ends].mean() > 0.5
    if time_limit is None:  # `check_continuity` rejects any other discontinuity
        is_limit = is_periodic and counts[period] > 1 and lengths.max() == period
        return resets & (lengths == period) & is_limit
    if not is_periodic or counts[period] < MIN_EVIDENCE:
        period = _find_restart_period(log, steps * ~ends, time_limit)
    if period != time_limit:
        raise ValueError(
            f"the observations contradict time_limit={time_limit:,}: they show a reset every "
            f"{period:,} steps. Give time_limit={period}, or add a column truncated"
        )
    return (steps % time_limit == 0) & ~arrays["terminated"]


def _find_restart_period(log: RawLog, steps: Array, time_limit: int) -> int:
    """Return a period at which obs clearly returns to the first, if it does not at `time_limit`."""
    if "next_obs" in log.arrays or steps.max() < time_limit:
        return time_limit
    distances = compute_distances(log, np.zeros(len(log), int), np.arange(len(log)))
    counts, before, after = (
        np.bincount(steps, x) for x in (None, distances, np.roll(distances, -1))
    )
    at_limit = after[time_limit::time_limit].sum() / max(counts[time_limit::time_limit].sum(), 1)
    for period in range(2, min(len(counts), _MAX_PERIOD)):
        count, distance = counts[period::period].sum(), after[period::period].sum()
        expected = min(at_limit * count, before[period::period].sum())
        if count >= 2 * MIN_EVIDENCE and 4 * distance < expected:
            return period
    return time_limit


def _check_episodes(log: RawLog, time_limit: int | None) -> None:
    """Raise `ValueError` where the time limit or another column contradicts the episode ends."""
    arrays, ends = log.arrays, log.get_any("terminated", "truncated")
    if time_limit is not None and (is_over := get_step_numbers(ends) > time_limit).any():
        raise ValueError(
            f"an episode is still running past the time limit of {time_limit:,} steps in "
            f"{log.format_location(int(is_over.argmax()))}"
        )
    if "step" in arrays:
        is_gap = (arrays["step"] != np.roll(arrays["step"], 1) + 1) & ~np.roll(ends, 1)
        is_gap[0] = False
        check_rows(
            "step", is_gap, "not one more than before, so a row or an episode end is missing,"
        )
    if "not_done" in arrays:
        check_rows("not_done", ~arrays["not_done"] & ~ends, "0, but the episode does not end,")
    if "discount" in arrays and not ends.all():
        discount = arrays["discount"]
        check_rows("discount", (discount == 0) & ~ends, "0, but the episode does not end,")
        is_varying = ~np.isclose(discount, discount[ends.argmin()]) & ~ends
        check_rows("discount", is_varying, "not constant, which one gamma cannot represent,")
