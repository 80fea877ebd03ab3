"""Logs that are tables with one row per transition: Parquet files and DataFrames."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from tdtorch.data.readers.arrays import report_damage
from tdtorch.data.readers.columns import LABEL_FIELDS, VECTOR_FIELDS, assign_columns
from tdtorch.data.readers.numbers import NumberFormat, parse_numbers
from tdtorch.data.readers.raw_log import (
    Array,
    FormatLocation,
    RawLog,
    check_available_memory,
    combine_columns,
)
from tdtorch.data.validation import to_tensor

_BATCH_VALUES, _TILE_VALUES = 2**24, 2**16


def read_parquet(path: Path, log_prob: str | None) -> RawLog:
    """Read a Parquet file. A vector is several columns, or one column of lists."""
    with report_damage("a Parquet file"):
        file = parquet.ParquetFile(path, pre_buffer=False)
    with file:
        with report_damage("a Parquet file"):
            roots = {name: x.name for x in file.schema_arrow for name in _get_leaf_names(x)}
        log = RawLog({}, assign_columns(roots, log_prob, is_table=True))
        used = {roots[name]: None for names in log.columns.values() for name in names}
        with report_damage("a Parquet file"):
            paths = [file.schema.column(index).path for index in range(len(file.schema))]
            indices = [
                i
                for i, x in enumerate(paths)
                if x in used or x.split(".")[0] in used or x.split(".list.")[0] in used
            ]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            value_count = sum(group.column(i).num_values for group in groups for i in indices)
            row_count = max(file.metadata.num_rows, 0)
        check_available_memory(8 * max(value_count, row_count * len(used)))

        def iterate_batches() -> Iterator[dict[str, Any]]:
            batch_rows = max(_BATCH_VALUES * row_count // max(value_count, 1), 16)
            with report_damage("a Parquet file"):
                for batch in file.iter_batches(batch_rows, columns=list(used), use_threads=False):
                    yield _flatten_structs(zip(batch.schema.names, batch.columns, strict=True))

        read_batches(log, iterate_batches(), row_count)
    return log


def _get_leaf_names(field: Any) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [name for child in field.flatten() for name in _get_leaf_names(child)]


def _flatten_structs(columns: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, column in columns:
        if pa.types.is_struct(column.type):
            names = [f"{name}.{child.name}" for child in column.type]
            flat |= _flatten_structs(zip(names, column.flatten(), strict=True))
        else:
            flat[name] = column
    return flat


def read_frame(frame: Any, log_prob: str | None) -> RawLog:
    """Read a pandas DataFrame, including its named index levels and its columns of dicts."""
    import pandas as pd

    levels = [name for name in frame.index.names if name is not None and name not in frame]
    series = [(name, frame.index.get_level_values(name).to_series()) for name in levels]
    values: dict[str, Any] = {}
    names: list[str] = []
    for key, column in [*series, *frame.items()]:
        name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        children = {name: column}
        if len(column) and isinstance(column.iloc[0], dict):
            children = dict(pd.json_normalize(column.tolist()).add_prefix(f"{name}.").items())
        values |= children
        names += children
    log = RawLog({}, assign_columns(names, log_prob, is_table=True))
    batch = {}
    for name in (name for group in log.columns.values() for name in group):
        try:
            if names.count(name) > 1:
                raise ValueError("the name is used twice")
            column = values[name]
            is_array = len(column) and np.ndim(column.iloc[0]) > 0
            batch[name] = to_tensor(name, column.tolist()).numpy() if is_array else pa.array(column)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise ValueError(
                f"{name} is not a column of numbers or equal arrays: {error}"
            ) from None
    read_batches(log, [batch], len(frame))
    return log


def read_batches(
    log: RawLog,
    batches: Iterable[Mapping[str, Any]],
    expected_rows: int,
    number_format: NumberFormat = NumberFormat(),  # noqa: B008 (immutable)
) -> None:
    """Fill `log.arrays` from batches of Arrow columns, with memory reserved for `expected_rows`."""
    arrays, start = log.arrays, 0
    label_codes: dict[str, int] = {}
    for batch in batches:
        if not (row_count := len(batch[log.get_label("reward")])):
            continue

        def format_location(row: int, start: int = start) -> str:
            return log.format_location(start + row)

        for field, names in log.columns.items():
            if field in LABEL_FIELDS:
                parts = [
                    _encode_labels(field, x, batch[x], label_codes, format_location) for x in names
                ]
            elif field == "counter":  # it is ignored unless it counts steps
                parts = [np.zeros(row_count)]
                with suppress(ValueError):
                    parts = [convert_column(names[0], batch[names[0]], number_format, str)]
            else:
                parts = [convert_column(x, batch[x], number_format, format_location) for x in names]
            tile_rows = max(_TILE_VALUES // len(parts), 256)  # so that transposing stays in cache
            for offset in range(0, row_count, tile_rows):
                rows = combine_columns(
                    field, names, [x[offset : offset + tile_rows] for x in parts]
                )
                _write_rows(log, field, rows, start + offset, expected_rows)
        start += row_count
    if not start:
        raise ValueError("it has no rows")
    for field, values in arrays.items():
        arrays[field] = values = values[:start]
        # Integers in a single column with no index are discrete states or actions.
        is_single = field in VECTOR_FIELDS and values.ndim == 1
        if is_single and ((values == np.rint(values)) & (abs(values) < 2**53)).all():
            arrays[field] = values.astype(np.int64)


def _write_rows(log: RawLog, field: str, rows: Array, start: int, expected_rows: int) -> None:
    """Write into one buffer per field. Concatenating the batches would hold the data twice."""
    stop, buffer = start + len(rows), log.arrays.get(field, rows[:0])
    if rows.shape[1:] != buffer.shape[1:]:
        raise ValueError(
            f"the rows of {log.get_label(field)} change shape from {buffer.shape[1:]} to "
            f"{rows.shape[1:]} in {log.format_location(start)}"
        )
    dtype = np.result_type(buffer, rows)
    if stop > len(buffer) or dtype != buffer.dtype:
        capacity = expected_rows if stop <= expected_rows else stop + stop // 2
        # Arrow's pool reuses the pages that decoding has freed, which saves page faults.
        memory = pa.allocate_buffer(capacity * rows[0].size * dtype.itemsize)
        previous, buffer = buffer, np.frombuffer(memory, dtype).reshape(capacity, *rows.shape[1:])
        buffer[:start] = previous[:start]
    buffer[start:stop] = rows
    log.arrays[field] = buffer


def _encode_labels(
    field: str, name: str, column: Any, codes: dict[str, int], format_location: FormatLocation
) -> Array:
    """Return a number for each label, which may be any text."""
    try:
        text = compute.cast(column, pa.string()).fill_null("")
    except pa.ArrowException:
        raise ValueError(f"{name} must hold one number or one text per row") from None
    labels = compute.unique(text)
    indices, labels = compute.index_in(text, labels).to_numpy(), labels.to_pylist()
    if "" in labels and field == "episode":
        row = int((indices == labels.index("")).argmax())
        raise ValueError(f"{name} is empty in {format_location(row)}")
    return np.array([codes.setdefault(label.lower(), len(codes)) for label in labels])[indices]


def convert_column(
    name: str, column: Any, number_format: NumberFormat, format_location: FormatLocation
) -> Array:
    """Convert an Arrow column of numbers, text or lists to an array, with NaN for empty cells."""
    if isinstance(column, np.ndarray):
        return column
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.to_numpy(zero_copy_only=False)
    if pa.types.is_boolean(column.type):
        return (column.cast(pa.float32()) if column.null_count else column).to_numpy(
            zero_copy_only=False
        )
    if not hasattr(column.type, "value_field") or pa.types.is_map(column.type):
        try:
            column = column.cast(pa.string())
        except pa.ArrowException:
            raise ValueError(f"{name} holds {column.type}, not numbers") from None
        if not re.match(r"\[|\(.*, ", column[0].as_py() or ""):
            return parse_numbers(name, column, number_format, format_location)
        # A list or an array as pandas writes it to CSV.
        column = compute.split_pattern_regex(compute.utf8_trim(column, "[](), \r\n"), r"[,\s]+")
        number_format = NumberFormat()
    lengths = compute.list_value_length(column).fill_null(0).to_numpy()
    if (is_ragged := (lengths != lengths[0]) | (lengths == 0)).any():
        row = int(is_ragged.argmax())
        raise ValueError(
            f"{name} has {lengths[row]} entries in {format_location(row)}; each row needs the same "
            "number, and at least 1"
        )
    values = convert_column(
        name,
        compute.list_flatten(column),
        number_format,
        lambda i: format_location(i // lengths[0]),
    )
    return values.reshape(len(column), lengths[0], *values.shape[1:])
