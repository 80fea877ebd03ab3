"""Logs in CSV files."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from tdtorch.data.readers import csv_text
from tdtorch.data.readers.columns import LABEL_FIELDS, assign_columns, parse_name
from tdtorch.data.readers.numbers import BOOLEANS, detect_number_format
from tdtorch.data.readers.raw_log import RawLog, check_available_memory
from tdtorch.data.readers.tables import read_batches

_FORMAT_ROWS = 32
_BOOLEAN_SPELLINGS = [
    [
        form
        for word, x in BOOLEANS.items()
        if x == value
        for form in (word, word.title(), word.upper())
    ]
    for value in (0, 1)
]


def read_csv(path: Path, log_prob: str | None) -> RawLog:
    """Read a CSV file. Its dialect is detected from its first lines."""
    dialect = csv_text.detect_dialect(path, _count_fields, "obs_0, action_0 and reward")
    columns = assign_columns(dialect.names, log_prob, is_table=True)
    if not dialect.sample:
        raise ValueError("it has no rows below its header")
    used = {name for names in columns.values() for name in names}
    indices: dict[str, int] = {}
    for index, name in enumerate(dialect.names):
        if name in used and indices.setdefault(name, index) != index:
            raise ValueError(f"the header has the column {name!r} twice")
    text_fields = (*LABEL_FIELDS, "counter")
    numeric = [
        name for field, names in columns.items() if field not in text_fields for name in names
    ]
    row_estimate = int(path.stat().st_size / dialect.get_row_length())
    check_available_memory(8 * len(indices) * row_estimate)

    def format_location(row: int) -> str:
        _, lines = csv_text.read_cells(path, dialect, list(indices.values()))
        return f"row {row} (line {lines[row]})"

    # Arrow converts a regular file while it streams. Other files, and errors, need the text.
    with suppress(ValueError, pa.ArrowException):
        log = RawLog({}, columns)
        _stream_numbers(log, path, dialect, indices, numeric, row_estimate)
        log.format_location = format_location
        return log
    log = RawLog({}, columns)
    check_available_memory(path.stat().st_size + 8 * len(indices) * row_estimate)
    cells, lines = csv_text.read_cells(path, dialect, list(indices.values()))
    log.format_location = lambda row: f"row {row} (line {lines[row]})"
    batch = dict(zip(indices, cells, strict=True))
    batch |= {name: compute.utf8_trim(batch[name], '" ') for name in batch}  # quotes after a space
    number_format = detect_number_format((batch[name] for name in numeric), dialect.separator)
    read_batches(log, [batch], len(lines), number_format)
    return log


def _count_fields(names: list[str]) -> int:
    return len({parse_name(name).field for name in names if name[:1].isalpha()} - {None})


def _stream_numbers(
    log: RawLog,
    path: Path,
    dialect: csv_text.Dialect,
    indices: dict[str, int],
    numeric: list[str],
    row_estimate: int,
) -> None:
    """Fill `log` with the column types and the decimal mark that the first rows have."""
    rows = [row for row in dialect.sample[:_FORMAT_ROWS] if len(row) == len(dialect.names)]
    cells = (
        pa.array([row[indices[name]].strip() for row in rows], pa.string()) for name in numeric
    )
    number_format = detect_number_format(cells, dialect.separator)
    types = dict.fromkeys(indices, pa.string())
    for name in numeric if rows and "." not in number_format.ambiguous_marks else ():
        cell = rows[0][indices[name]].strip()
        if cell.lower() in BOOLEANS:
            types[name] = pa.bool_()
        elif not cell.startswith(("[", "(")):
            types[name] = pa.float64()
    convert_options = arrow_csv.ConvertOptions(
        include_columns=[str(index) for index in indices.values()],
        column_types={str(indices[name]): column_type for name, column_type in types.items()},
        null_values=[""],
        false_values=_BOOLEAN_SPELLINGS[0],
        true_values=_BOOLEAN_SPELLINGS[1],
        decimal_point=number_format.decimal_mark,
    )
    parse_options = arrow_csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True)

    def iterate_batches(file: Any) -> Iterator[dict[str, Any]]:
        options = csv_text.get_read_options(dialect), parse_options, convert_options
        for batch in arrow_csv.open_csv(file, *options):
            yield dict(zip(indices, csv_text.drop_empty_rows(batch.columns)[0], strict=True))

    with pa.OSFile(str(path)) as file:
        read_batches(log, iterate_batches(file), row_estimate + row_estimate // 8, number_format)
