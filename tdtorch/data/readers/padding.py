"""Removing the rows that are not transitions of an episode: final observations and padding."""

import numpy as np

from tdtorch.data.readers.continuity import (
    MIN_EVIDENCE,
    find_resets,
)
from tdtorch.data.readers.raw_log import END_FLAGS, Array, RawLog, get_step_numbers
from tdtorch.data.validation import RowError


def merge_final_observation_rows(log: RawLog) -> None:
    """Turn a row that only holds an episode's final observation, as in RLDS, into `next_obs`."""
    arrays = log.arrays
    is_final = log.get_any("is_last" if "is_last" in arrays else "episode_end")
    if "next_obs" in arrays or not is_final.any():
        return
    reward = arrays["reward"]
    if "is_last" not in arrays:
        if is_final.sum() < 2 or not np.isnan(reward[is_final]).all():
            return
    elif np.nan_to_num(reward[is_final]).any():
        if np.nan_to_num(reward[np.roll(is_final, 1)]).any():
            return  # every row has a reward, so every row is a transition
        raise ValueError(
            f"{log.get_label('reward')} is 0 in each episode's first row, and not in the rows with "
            f"{log.get_label('is_last')}, so it may be the reward for arriving in a row or for "
            "leaving it; give one row per transition, with next_obs"
        )
    arrays["next_obs"] = np.roll(arrays["obs"], -1, 0)
    unfinished = log.get_any("stream_end", "episode_end") & ~is_final
    # The previous row of an episode with no transition belongs to another episode.
    log.drop_rows(is_final & np.roll(is_final | unfinished, 1))
    is_final = log.get_any("is_last" if "is_last" in arrays else "episode_end")
    log.drop_rows(is_final | log.get_any("stream_end", "episode_end"), END_FLAGS)


def drop_rows_after_episode_end(log: RawLog, time_limit: int | None) -> None:
    """Remove rows that were logged after an episode's first end flag, with no reset in between."""
    if "episode_end" not in log.arrays:
        log.drop_rows(_find_repeated_terminal_rows(log, time_limit))
        return
    ended, boundary = log.get_any(*END_FLAGS), log.get_any("episode_end", "stream_end")
    is_late = _find_rows_after(ended, boundary)
    if not is_late.any() or ended.all():
        return
    is_padding = not (ended | (np.nan_to_num(log.arrays["reward"]) != 0))[is_late].any()
    if not (is_padding or ended[is_late].all() or _flags_repeat(ended, boundary)):
        row = int(is_late.argmax()) - 1
        field = next(field for field in END_FLAGS if log.get_any(field)[row])
        label = log.get_label("episode" if "episode" in log.columns else "episode_start")
        raise RowError(field, row, f"set, but by {label} the same episode continues,")
    log.drop_rows(is_late)


def _find_repeated_terminal_rows(log: RawLog, time_limit: int | None) -> Array:
    """Tell a flag that stays set, as in AntMaze, from a series of one-step episodes."""
    field = "terminated" if "terminated" in log.arrays else "done"
    terminal = log.get_any(field)
    boundary = log.get_any("stream_end", *(set(END_FLAGS) - {field}))
    is_repeated = np.roll(terminal & ~boundary, 1) & terminal
    if not is_repeated.any():
        return is_repeated
    if time_limit is not None and not log.arrays.keys() & (set(END_FLAGS) - {field}):
        boundary |= get_step_numbers(boundary) % time_limit == 0
        is_repeated &= ~np.roll(boundary, 1)
    run_ends = terminal & ~np.roll(is_repeated, -1)
    if flags_repeat := _flags_repeat(terminal, boundary):
        lengths = get_step_numbers(boundary)[boundary & ~log.arrays["stream_end"]]
        if boundary[run_ends].all() or (len(lengths) > 1 and np.ptp(lengths) == 0):
            return _find_rows_after(terminal, boundary)
    run_ends[-1] = False
    is_frequent = 2 * is_repeated.sum() >= (terminal & ~boundary).sum()
    if min(run_ends.sum(), is_repeated.sum()) >= MIN_EVIDENCE and (
        is_frequent or "next_obs" in log.arrays
    ):
        resets = find_resets(log)
        if resets[run_ends].mean() > 0.9 and not resets[np.roll(is_repeated, -1)].any():
            return is_repeated
    if flags_repeat:
        cause = "set in consecutive rows, and nothing shows where the environment was reset"
        raise RowError(
            field, int(is_repeated.argmax()), f"{cause}; add a column episode. It repeats"
        )
    return np.zeros_like(terminal)


def _flags_repeat(flag: Array, boundary: Array) -> bool:
    """Test whether the rows after `flag` are flagged far more often than known first rows are.

    If the flag reset the environment, both would be first rows, with the same distribution.
    """
    after_flag, after_boundary = flag[np.roll(flag & ~boundary, 1)], flag[np.roll(boundary, 1)]
    if len(after_boundary) < 2 or not after_flag.any():
        return False
    repeat_rate, first_row_rate = after_flag.mean(), after_boundary.mean()
    pooled = np.append(after_flag, after_boundary).mean()
    variance = pooled * (1 - pooled) * (1 / len(after_flag) + 1 / len(after_boundary))
    is_significant = repeat_rate - first_row_rate > 3 * np.sqrt(variance)
    return bool(is_significant and repeat_rate >= 0.5 and first_row_rate <= repeat_rate / 4)


def _find_rows_after(flag: Array, boundary: Array) -> Array:
    """Return the rows that come after a `flag` row and not after the next `boundary` row."""
    return get_step_numbers(flag | boundary) < get_step_numbers(boundary)


def drop_episodes_without_start(log: RawLog) -> None:
    """Remove episodes whose first rows are missing, since their first `obs` is no start state."""
    arrays = log.arrays
    if not arrays.keys() & {"episode_start", "step"}:
        return
    is_first = np.roll(log.get_any(*END_FLAGS, "episode_end", "stream_end"), 1)
    is_partial = np.zeros(len(log), bool)
    if (is_start := log.get_any("episode_start")).any():
        is_partial = np.roll(arrays["stream_end"], 1) & ~is_start
    elif "step" in arrays and ((step := arrays["step"])[is_first] == step.min()).mean() > 0.5:
        is_partial = (step > step.min()) & (step != np.roll(step, 1) + 1)
    log.drop_rows(is_partial[is_first][np.cumsum(is_first) - 1])
