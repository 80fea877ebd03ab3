"""A log's arrays before validation, with the names and row locations that its source uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from tdtorch._utils.runtime import get_total_host_bytes
from tdtorch.data.readers.columns import LABEL_FIELDS, VECTOR_FIELDS, parse_name

Array = NDArray[Any]
FormatLocation = Callable[[int], str]
END_FLAGS = ("terminated", "truncated", "time_limit_truncated", "done", "is_last")


@dataclass
class RawLog:
    """Arrays by field. Besides the fields of `columns.py`, `arrays` may hold two boolean markers:
    `episode_end` on the last row of each labelled episode, and `stream_end` on that of each `env`.

    Attributes:
        columns: the source's names for each field.
        format_location: describes a row as the source counts it.
    """

    arrays: dict[str, Array]
    columns: dict[str, list[str]]
    format_location: FormatLocation = "row {}".format
    observation_space: Any = None

    def __len__(self) -> int:
        return len(self.arrays["reward"])

    def get_label(self, field: str, component: int | None = None) -> str:
        """Return the source's name for a field, or for one of its components."""
        names = self.columns.get(field, [field])
        if component is None:
            return names[0]
        if len(names) > 1 and self.arrays.get(field, np.empty(0)).shape[1:] == (len(names),):
            return names[component]
        return f"{names[0] if len(names) == 1 else field}[{component}]"

    def get_any(self, *fields: str) -> Array:
        """Return where any of these flags is set. An absent flag is never set."""
        result = np.zeros(len(self), bool)
        for field in self.arrays.keys() & fields:
            values = self.arrays[field]
            result |= values if values.dtype == bool else values == 1
        return result

    def select_rows(self, indices: Array) -> None:
        """Keep the rows at `indices`, in that order."""
        for field in self.arrays:  # one at a time, to limit the peak memory
            self.arrays[field] = self.arrays[field][indices]
        format_location = self.format_location
        self.format_location = lambda row: format_location(int(indices[row]))

    def drop_rows(self, is_dropped: Array, carried_flags: tuple[str, ...] = ()) -> None:
        """Remove rows. Their markers and `carried_flags` move to the previous remaining row."""
        if not is_dropped.any():
            return
        previous, kept = np.cumsum(~is_dropped) - 1, np.flatnonzero(~is_dropped)
        fields = self.arrays.keys() & {"episode_end", "stream_end", *carried_flags}
        targets = {x: previous[self.get_any(x) & is_dropped & (previous >= 0)] for x in fields}
        self.select_rows(kept)
        for field, rows in targets.items():
            self.arrays[field][rows] = True


def combine_columns(field: str, names: list[str], parts: list[Array]) -> Array:
    """Join a vector's components or a label's parts, or check that a scalar's duplicates agree."""
    is_component = parts[0].ndim == 1 and parse_name(names[0]).component is not None
    if (len(parts) == 1 and not (is_component and field in VECTOR_FIELDS)) or field == "counter":
        return parts[0]
    for name, part in zip(names, parts, strict=True):
        if part.shape[:1] != parts[0].shape[:1] or not part.ndim:
            raise ValueError(
                f"{name} has shape {list(part.shape)}, but {names[0]} has {list(parts[0].shape)}"
            )
    if field in (*VECTOR_FIELDS, *LABEL_FIELDS):
        if len(parts) > 8 and all(part.ndim == 1 for part in parts):
            return np.array(parts).T  # for wide rows, faster than writing strided columns
        return np.column_stack([x.reshape(len(x), -1) if x.ndim > 2 else x for x in parts])
    for name, part in zip(names[1:], parts[1:], strict=True):
        if not np.array_equal(part.ravel(), parts[0].ravel(), equal_nan=True):
            raise ValueError(f"{names[0]!r} and {name!r} mean the same but differ; remove one")
    return parts[0]


def get_step_numbers(ends: Array) -> Array:
    """Return each row's number within its episode, from 1. `ends` marks each episode's last row."""
    rows = np.arange(1, len(ends) + 1)
    return rows - np.maximum.accumulate(np.append(0, (rows * ends)[:-1]))


def check_available_memory(byte_count: float) -> None:
    """Reject `byte_count` bytes of data before they are read. Loading may need twice that."""
    available = min(psutil.virtual_memory().available, get_total_host_bytes())
    if 2 * byte_count > available:
        raise ValueError(
            f"it declares {byte_count / 1e9:,.1f} GB of data, which needs twice that much memory, "
            f"and {available / 1e9:,.1f} GB is available; use fewer episodes"
        )
