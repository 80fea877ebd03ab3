"""Sorting rows by environment, episode and step, and marking where each of those ends."""

import numpy as np

from tdtorch.data.readers.raw_log import END_FLAGS, Array, RawLog
from tdtorch.data.validation import RowError


def sort_rows(log: RawLog) -> None:
    """Put the rows in time order, and replace their labels by `stream_end` and `episode_end`."""
    arrays = log.arrays
    if "env" in arrays:
        arrays["env"] = _encode_labels(arrays["env"])
        if not _is_grouped(arrays["env"]):
            log.select_rows(arrays["env"].argsort(kind="stable"))
    if "episode" in arrays:
        labels = [arrays[field] for field in ("env", "episode") if field in arrays]
        arrays["episode"] = _encode_labels(*labels)
    if (counter := arrays.pop("counter", None)) is not None and _counts_steps(log, counter):
        arrays["step"], log.columns["step"] = counter, log.columns["counter"]
    if "episode" in arrays:
        _sort_episodes(log)
        arrays["episode_end"] = _find_run_ends(arrays.pop("episode"))
    arrays["stream_end"] = _find_run_ends(arrays.pop("env", np.zeros(len(log), bool)))
    if "episode_start" in arrays:
        before_start = np.roll(log.get_any("episode_start"), -1) & ~arrays["stream_end"]
        arrays["episode_end"] = log.get_any("episode_end") | before_start


def _counts_steps(log: RawLog, counter: Array) -> bool:
    """A name such as `t` may also mean seconds or a temperature."""
    if "step" in log.arrays:
        return False
    if "episode" in log.arrays:
        order = np.lexsort([counter, log.arrays["episode"]])
        counter, ends = counter[order], _find_run_ends(log.arrays["episode"][order])
    else:
        ends = log.get_any(*END_FLAGS) | np.roll(counter == counter.min(), -1)
    increments = np.diff(counter.astype(float))[~ends[:-1]]
    return len(increments) > 0 and bool((increments == 1).mean() >= 0.75)


def _sort_episodes(log: RawLog) -> None:
    episode, step = log.arrays["episode"], log.arrays.get("step")
    run_ends = _find_run_ends(episode)
    if _is_grouped(episode):
        if step is None or (step[1:] > step[:-1])[~run_ends[:-1]].all():
            return
    elif _has_reused_labels(log, run_ends):
        log.arrays["episode"] = np.cumsum(np.roll(run_ends, 1))
        return
    log.select_rows(np.lexsort([episode] if step is None else [step, episode]))


def _has_reused_labels(log: RawLog, run_ends: Array) -> bool:
    """Return whether a label that reappears starts another episode, as in concatenated files."""
    episode, last_rows = log.arrays["episode"], np.flatnonzero(run_ends)
    if "step" in log.arrays:
        return len(np.unique(log.arrays["step"][np.roll(run_ends, 1)])) == 1
    order = episode[last_rows].argsort(kind="stable")
    interrupted = last_rows[order][~_find_run_ends(episode[last_rows][order])]
    if log.get_any(*END_FLAGS)[interrupted].all():
        return True
    can_be_checked = log.arrays.keys() & {"next_obs", "truncated", "done", "is_last"}
    if not can_be_checked and np.median(np.diff(last_rows, prepend=-1)) > 1:
        cause = "a label that reappears later, for the same episode or another; add a column step"
        raise RowError("episode", int(interrupted.min()), f"{cause}. It is interrupted")
    return False


def _encode_labels(*labels: Array) -> Array:
    """Number the distinct rows of the label columns, in order of first appearance."""
    columns = [column for x in labels for column in x.reshape(len(x), -1).T]
    run_ends = np.any([_find_run_ends(column) for column in columns], 0)
    codes = np.column_stack([np.unique(x[run_ends], return_inverse=True)[1] for x in columns])
    keys = np.ravel_multi_index(tuple(codes.T), tuple(codes.max(0) + 1))
    _, first_runs, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.repeat(first_runs[inverse], np.diff(np.flatnonzero(run_ends), prepend=-1))


def _find_run_ends(labels: Array) -> Array:
    return np.append(labels[1:] != labels[:-1], True)


def _is_grouped(labels: Array) -> bool:
    runs = labels[_find_run_ends(labels)]
    return len(np.unique(runs)) == len(runs)
