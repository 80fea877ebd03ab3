"""From a log in any supported format to the validated fields of `Transitions`."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tdtorch._utils.validation import validate_int
from tdtorch.data.readers import episodic, padding
from tdtorch.data.readers.arrays import read_mapping, read_npz
from tdtorch.data.readers.columns import LABEL_FIELDS, VECTOR_FIELDS
from tdtorch.data.readers.continuity import check_continuity
from tdtorch.data.readers.episode_ends import convert_flags, infer_episode_flags
from tdtorch.data.readers.ordering import sort_rows
from tdtorch.data.readers.raw_log import RawLog
from tdtorch.data.readers.successors import resolve_next_obs
from tdtorch.data.validation import FLAGS, RowError, check_rows, check_values, to_tensor

_CSV_SUFFIXES, _PARQUET_SUFFIXES = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_UNSUPPORTED_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".json",
    ".jsonl",
    ".gz",
    ".npy",
    ".pkl",
    ".pickle",
)
_REQUIRED_FIELDS = {"obs", "reward", "next_obs", *FLAGS}
_STORED_FIELDS = {*_REQUIRED_FIELDS, "action", "rho", "log_prob"}


def load_log[T](
    source: Any,
    build: Callable[..., T],
    time_limit: int | None,
    log_prob: str | None,
    ordered: bool,
) -> T:
    """Read `source`, and return `build(**fields)`. `read_logs` describes the other arguments."""
    time_limit = None if time_limit is None else validate_int("time_limit", time_limit)
    log = RawLog({}, {})
    try:
        try:
            log = _read_source(source, log_prob)
            _normalize_shapes(log)
            names = {name for names in log.columns.values() for name in names}
            # What `Transitions.save` wrote may be in any order, and must load unchanged.
            is_saved = _REQUIRED_FIELDS <= names <= _STORED_FIELDS and time_limit is None
            if ordered or not is_saved:
                _convert_to_transitions(log, time_limit)
            result = build(**log.arrays, observation_space=log.observation_space)
            if ordered:
                check_continuity(log)
            return result
        except RowError as error:
            label = log.get_label(error.field, error.component)
            raise ValueError(
                f"{label} is {error.cause} in {log.format_location(error.row)}"
            ) from None
        except MemoryError:
            raise ValueError(
                "it does not fit in the available memory; use fewer episodes"
            ) from None
    except ValueError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise ValueError(f"{source}: {error}") from None


def _read_source(source: Any, log_prob: str | None) -> RawLog:
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source).expanduser(), log_prob)
    if hasattr(source, "iterate_episodes"):
        indices, step_count = source.episode_indices, source.total_steps
        return episodic.read_minari_storage(source.storage, indices, step_count, log_prob)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        from tdtorch.data.readers.tables import read_frame  # deferred, since it imports Arrow

        return read_frame(source, log_prob)
    if hasattr(source, "keys"):
        return read_mapping(source, log_prob)
    raise TypeError(
        "the logs must be Transitions, a mapping of arrays, a DataFrame, a MinariDataset or a "
        f"path; got {type(source).__name__}"
    )


def _read_path(path: Path, log_prob: str | None) -> RawLog:
    if not path.exists():
        if not (dataset_path := episodic.get_minari_path(path)).exists():
            raise FileNotFoundError(errno.ENOENT, "no such file or local Minari dataset", str(path))
        path = dataset_path
    suffix = path.suffix.lower()
    if path.is_dir():
        return episodic.read_minari_directory(path, log_prob)
    if suffix in _HDF5_SUFFIXES:
        return episodic.read_hdf5(path, log_prob)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{suffix} files are not read; save it as .csv, .parquet, .npz or .h5")
    if suffix not in _CSV_SUFFIXES + _PARQUET_SUFFIXES:
        return read_npz(path, log_prob)  # `Transitions.save` accepts any name
    from tdtorch.data.readers import csv_logs, tables  # deferred, since they import Arrow

    return (csv_logs.read_csv if suffix in _CSV_SUFFIXES else tables.read_parquet)(path, log_prob)


def _normalize_shapes(log: RawLog) -> None:
    arrays = log.arrays
    for field in (*LABEL_FIELDS, "step", "counter", "discount"):
        if field in arrays and not arrays[field].ndim:  # metadata, such as an episode count
            del arrays[field]
    # Stable-Baselines3's buffers are [T, envs, ...], and [T, envs, 1] for a Discrete space.
    if arrays.get("action", arrays["reward"]).ndim > 2 and all(
        values.shape[1:2] == (1,) for values in arrays.values()
    ):
        for field, values in arrays.items():
            is_discrete = values.shape[2:] == (1,) and values.dtype.kind == "i"
            arrays[field] = values[:, 0, 0] if is_discrete else values[:, 0]
    row_count, obs_name = len(np.atleast_1d(arrays["obs"])), log.get_label("obs")
    for field, values in arrays.items():
        name, is_scalar = log.get_label(field), field not in (*VECTOR_FIELDS, *LABEL_FIELDS)
        if not values.ndim or len(values) != row_count:
            raise ValueError(
                f"{name} has shape {list(values.shape)}, but {obs_name} has {row_count:,} rows"
            )
        if is_scalar and values.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{name} has shape {list(values.shape)}, but needs one number per row; concatenate "
                "parallel environments one after another"
            )
        arrays[field] = to_tensor(name, values.reshape(row_count) if is_scalar else values).numpy()
    if "next_obs" in arrays and arrays["next_obs"].shape != arrays["obs"].shape:
        raise ValueError(
            f"{log.get_label('next_obs')} has shape {list(arrays['next_obs'].shape)}, but "
            f"{obs_name} has shape {list(arrays['obs'].shape)}"
        )


def _convert_to_transitions(log: RawLog, time_limit: int | None) -> None:
    """Leave one row per transition, in time order, with the fields of `Transitions` only."""
    arrays = log.arrays
    if not len(log):
        raise ValueError("the logs have no rows")
    _check_fields(log, *LABEL_FIELDS, "step")
    sort_rows(log)
    padding.merge_final_observation_rows(log)
    if not len(log):
        raise ValueError("no episode has a transition: each has only one row, and no next_obs")
    convert_flags(log)
    padding.drop_rows_after_episode_end(log, time_limit)
    padding.drop_episodes_without_start(log)
    if "next_obs" not in arrays:  # so that an error names obs, not the next_obs derived from it
        _check_fields(log, "obs")
    _check_fields(log, "reward", "prob", "discount")
    _convert_probabilities(log)
    infer_episode_flags(log, time_limit)
    resolve_next_obs(log)
    del arrays["stream_end"]


def _convert_probabilities(log: RawLog) -> None:
    """Replace `prob` by `log_prob`, and reject values that cannot be the behaviour's."""
    arrays = log.arrays
    if (prob := arrays.pop("prob", None)) is not None:
        log_prob = np.log(prob, dtype=float)
        # The tolerances allow for a table that was saved with few digits.
        difference = np.minimum(abs(arrays.setdefault("log_prob", log_prob) - log_prob), 1)
        name = log.columns.setdefault("log_prob", log.columns["prob"])[0]
        cause = f"not exp({name}); select one with log_prob=NAME or --log-prob NAME. They differ"
        check_rows("prob", (difference > 0.01) & (difference * prob > 0.01), cause)
    if "log_prob" in arrays and "action" in arrays and arrays["action"].dtype.kind in "iub":
        cause = "a probability above 1, which a discrete action cannot have,"
        check_rows("log_prob", arrays["log_prob"] > 1e-4, cause)


def _check_fields(log: RawLog, *fields: str) -> None:
    check_values({x: to_tensor(x, log.arrays[x]) for x in fields if x in log.arrays})
