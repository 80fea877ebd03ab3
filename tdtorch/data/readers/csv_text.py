"""CSV files as spreadsheets save them: detecting the dialect, and reading the cells as text."""

import csv
import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import charset_normalizer
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute
from pyarrow import csv as arrow_csv

from tdtorch.data.readers.numbers import detect_number_format, parse_numbers

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ",;\t| "
_PADDING = " \t\xa0"
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1"]  # in order of preference
_SAMPLE_LINES, _SAMPLE_LENGTH = 200, 2**21
_MAX_LINE_LENGTH, _MAX_COLUMNS = 2**22, 100_000
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES, _BLOCK_ROWS = 2**20, 2**26, 512


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written. `header_line` counts from 1, and `sample` has its first rows."""

    encoding: str
    separator: str
    header_line: int
    names: list[str]
    sample: list[list[str]]

    def get_row_length(self) -> float:
        """Return the mean number of characters in a row of the sample."""
        return sum(len(",".join(row)) + 1 for row in self.sample) / len(self.sample)


def read_csv_table(
    path: str | os.PathLike[str], required: Collection[str], numeric: Collection[str] = ()
) -> "pd.DataFrame":
    """Read a CSV file with any title rows, separator, decimal mark, encoding and empty rows.

    Args:
        path: the file.
        required: the columns that the header must have, in any letter case.
        numeric: the columns to convert to float64, exactly, if the file has them.

    Returns:
        The table, indexed from 0. Columns in `required` or `numeric` take that spelling. Columns
        outside `numeric` are text without surrounding spaces, and only an empty cell is missing.

    Raises:
        ValueError: naming the file, and the line and column of a bad cell.
    """
    import pandas as pd

    spellings = {name.lower(): name for name in (*required, *numeric)}
    try:
        dialect = detect_dialect(
            Path(path),
            lambda names: len(spellings.keys() & map(str.lower, names)),
            ", ".join(required),
            encoding_sample_bytes=os.path.getsize(path),
        )
        names = [spellings.get(name.lower(), name) for name in dialect.names]
        if missing := [name for name in required if name not in names]:
            raise ValueError(f"the header in line {dialect.header_line} lacks {', '.join(missing)}")
        min_width = 1 + max(map(names.index, required))
        cells, lines = read_cells(Path(path), dialect, range(len(names)), min_width)
        columns: dict[str, Any] = {}
        for index, (name, column) in enumerate(zip(names, cells, strict=True)):
            if name in columns:
                raise ValueError(f"the header has the column {name!r} twice")
            if name or column.null_count < len(column):
                columns[name or f"column {index + 1}"] = column
        numeric_columns = (columns[name] for name in numeric if name in columns)
        number_format = detect_number_format(numeric_columns, dialect.separator)
        return pd.DataFrame(
            {
                name: parse_numbers(name, column, number_format, lambda row: f"line {lines[row]}")
                if name in numeric
                else column.to_pandas()
                for name, column in columns.items()
            }
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def detect_dialect(
    path: Path,
    count_known: Callable[[list[str]], int],
    example_names: str,
    encoding_sample_bytes: int = 2**16,
) -> Dialect:
    """Find the line and separator that give the most known column names, by `count_known`."""
    with path.open("rb") as file:
        head = file.read(encoding_sample_bytes) + file.readline(_MAX_LINE_LENGTH)
        head += file.read(len(head) % 2)  # so that no UTF-8 or UTF-16 character is split
    matches = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS, threshold=math.inf)
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
    lines = _read_first_lines(path, encoding)
    known_count, header_line, separator, names = 1, 0, "", [""]
    try:
        for number, line in enumerate(lines, 1):
            for candidate in (x for x in _SEPARATORS if x in line):
                cells = next(csv.reader([line.lstrip("\ufeff#").strip(" \n")], delimiter=candidate))
                if len(cells) > _MAX_COLUMNS:
                    raise ValueError(f"line {number} has more than {_MAX_COLUMNS:,} columns")
                cells = [cell.strip(_PADDING + '"') for cell in cells]
                if (count := count_known(cells)) > known_count:
                    known_count, header_line, separator, names = count, number, candidate, cells
            if known_count > 3 and number > header_line:  # a title has fewer known names
                break
        if not header_line:
            raise ValueError(f"no line names its columns, such as {example_names}")
        rows = csv.reader(lines[header_line:], delimiter=separator)
        sample = [row for row in rows if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(f"it is not a CSV file ({error})") from None
    width = len(sample[0] if sample else names)
    if sample and not "".join(names[width:] + sample[0][len(names) :]).strip():
        names = (names + [""] * width)[:width]  # the header or the rows have trailing separators
    return Dialect(encoding, separator, header_line, names, sample)


def _read_first_lines(path: Path, encoding: str) -> list[str]:
    lines: list[str] = []
    length = 0
    with path.open(encoding=encoding, errors="replace") as text:
        for line in islice(iter(lambda: text.readline(_MAX_LINE_LENGTH), ""), _SAMPLE_LINES):
            if len(line) == _MAX_LINE_LENGTH:
                raise ValueError(f"line {len(lines) + 1} has {len(line):,} characters or more")
            lines.append(line)
            if (length := length + len(line)) > _SAMPLE_LENGTH and len(lines) > 2:
                break
    return lines


def get_read_options(dialect: Dialect) -> Any:
    """Return Arrow's options for the rows below the header. Columns are named by their index."""
    block_bytes = int(_BLOCK_ROWS * dialect.get_row_length())
    return arrow_csv.ReadOptions(
        use_threads=False,
        block_size=min(max(block_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES),
        skip_rows=dialect.header_line,
        column_names=[str(index) for index in range(len(dialect.names))],
        encoding=dialect.encoding,
    )


def read_cells(
    path: Path, dialect: Dialect, indices: Sequence[int], min_width: int | None = None
) -> tuple[list[Any], NDArray[np.int64]]:
    """Read the columns at `indices` as Arrow strings, with null for an empty cell.

    Args:
        min_width: the number of cells that a row needs. The default is the header's.

    Returns:
        The columns without the empty rows, and each row's line number.
    """
    width, keys = len(dialect.names), [str(index) for index in indices]
    schema = pa.schema(dict.fromkeys(keys, pa.string()))
    irregular: dict[int, list[str]] = {}  # by line number, the rows with another width
    errors = []

    def handle_irregular_row(row: Any) -> str:
        cells = next(csv.reader([row.text], delimiter=dialect.separator), [])
        too_short = len(cells) < (min_width or width) and row.text.strip(_SEPARATORS + '"')
        if too_short or "".join(cells[width:]).strip():
            cause = (
                f": it is truncated before column {dialect.names[len(cells)]}" if too_short else ""
            )
            errors.append(
                f"line {row.number} has {len(cells)} cells, and the header has {width}{cause}"
            )
            return "error"
        irregular[row.number] = cells + [""] * width
        return "skip"

    table = schema.empty_table()
    if dialect.sample:
        parse_options = arrow_csv.ParseOptions(
            delimiter=dialect.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_irregular_row,
        )
        convert_options = arrow_csv.ConvertOptions(include_columns=keys, column_types=schema)
        try:
            with pa.OSFile(str(path)) as file:
                options = get_read_options(dialect), parse_options, convert_options
                table = arrow_csv.read_csv(file, *options)
        except pa.ArrowException as error:
            message = errors[0] if errors else f"it is not a CSV file ({str(error)[:200]})"
            raise ValueError(message) from None
    lines = dialect.header_line + 1 + np.arange(len(table) + len(irregular))
    if irregular:
        rows = {key: [cells[int(key)] for cells in irregular.values()] for key in keys}
        order = np.append(np.setdiff1d(lines, list(irregular)), list(irregular)).argsort()
        table = pa.concat_tables([table, pa.table(rows, schema)]).take(order)
    columns, is_filled = drop_empty_rows(table.columns)
    return columns, lines[is_filled]


def drop_empty_rows(columns: list[Any]) -> tuple[list[Any], NDArray[np.bool_]]:
    """Trim text, replace empty cells by null, and return the non-empty rows and their mask."""
    columns = [_trim_text(x) if x.type == pa.string() else x for x in columns]
    if not all(column.null_count for column in columns):
        return columns, np.ones(len(columns[0]), bool)
    is_filled = np.any([x.is_valid().to_numpy(zero_copy_only=False) for x in columns], 0)
    return [column.filter(is_filled) for column in columns], is_filled


def _trim_text(column: Any) -> Any:
    column = compute.utf8_trim(column, _PADDING)
    return compute.if_else(compute.equal(column, ""), None, column)
