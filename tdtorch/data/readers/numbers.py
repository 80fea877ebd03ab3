"""Numbers in text columns, with the decimal marks and digit groups that spreadsheets write."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"  # for example 1,234


class NumberFormat(NamedTuple):
    """A file's decimal mark, and the marks that may be either that or a thousands separator."""

    decimal_mark: str = "."
    ambiguous_marks: str = ""


def detect_number_format(columns: Iterable[Any], separator: str) -> NumberFormat:
    """Return the decimal mark that some cell determines, as 0,5 does and 1,234 does not.

    If cells determine both marks, the result is the point, and `parse_numbers` rejects the others.
    """
    columns = list(columns)
    if any(_determines_mark(column, ".") for column in columns):
        # Spreadsheets separate by semicolons in the locales that group digits by points, so a
        # column of 1.000 and 2.500 may have been pasted beside one with decimal points.
        is_mixed = separator == ";" and any(
            _has_match(column, r"\.\d00$") and not _determines_mark(column, ".")
            for column in columns
        )
        return NumberFormat(".", "." * is_mixed)
    if any(_determines_mark(column, ",") for column in columns):
        return NumberFormat(",")
    return NumberFormat(".", ",." if separator == ";" else ",")


def _determines_mark(column: Any, mark: str) -> bool:
    cells = column.filter(compute.match_substring(column, mark))
    is_grouped = compute.match_substring_regex(cells, f"^{_GROUPED.format(mark)}$")
    return _has_match(
        cells.filter(compute.invert(is_grouped)), rf"^[^[(]*[{mark}]\d+([eE][-+]?\d+)?$"
    )


def _has_match(column: Any, pattern: str) -> bool:
    return bool(compute.any(compute.match_substring_regex(column, pattern)).as_py())


def parse_numbers(
    name: str, text: Any, number_format: NumberFormat, format_location: Callable[[int], str]
) -> NDArray[np.float64]:
    """Convert an Arrow string column to float64. Empty cells become NaN, and booleans 0 or 1."""
    point_is_decimal = (
        number_format.decimal_mark == "." and "." not in number_format.ambiguous_marks
    )
    if point_is_decimal or not compute.any(compute.match_substring(text, ".")).as_py():
        is_comma = number_format.decimal_mark == ","
        with suppress(pa.ArrowInvalid):
            pointed = compute.replace_substring(text, ",", ".") if is_comma else text
            return pointed.cast(pa.float64()).to_numpy(zero_copy_only=False)
    text = text.fill_null("")
    cells = compute.unique(text)  # a flag column has only a few distinct cells
    indices, numbers = compute.index_in(text, cells).to_numpy(), []
    for index, cell in enumerate(cells.to_pylist()):
        cause = "is not a number"
        if any(re.fullmatch(_GROUPED.format(x), cell) for x in number_format.ambiguous_marks):
            cause = "could have a decimal mark or a thousands separator"
        else:
            with suppress(ValueError):
                numbers.append(_parse_number(cell, number_format.decimal_mark))
                continue
        location = format_location(int((indices == index).argmax()))
        raise ValueError(f"{name} has {cell[:40]!r} in {location}, which {cause}")
    return np.array(numbers, dtype=float)[indices]


def _parse_number(cell: str, decimal_mark: str) -> float:
    text = cell.strip().lower().replace("−", "-")
    if text in BOOLEANS:
        return BOOLEANS[text]
    separators = " \xa0\u202f'’" + {".": ",", ",": "."}[decimal_mark]
    integer, mark, fraction = text.partition(decimal_mark)
    if re.fullmatch(_GROUPED.format(separators), integer):
        integer = re.sub(f"[{separators}]", "", integer)
    if "." in integer or "_" in text:  # float() accepts 1_0
        raise ValueError(cell)
    return float(integer + "." * len(mark) + fraction or "nan")
