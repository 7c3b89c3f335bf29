"""Delimited text tables, as editors, spreadsheets and data libraries write them."""

import csv
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lattice_flows.errors import InputError

_NUMBER = r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
_VALUE_PATTERN = re.compile(rf"{_NUMBER}\W*[NSEW]?|[-+]?(nan|inf|n/?a|null|none|\?)|#\S+", re.I)
"""A field that marks a row of data: a number, perhaps with a unit, or a missing value."""
_UNIT_PATTERN = re.compile(r"[\[(]?(deg\w*|rad\w*|°)[\])]?", re.I)
_SKIPPED_PATTERN = re.compile(r'[\s,;|"\x1a]*($|#(?!N/A|[A-Z/0]+[!?]))')
"""An empty row or a comment. A spreadsheet's errors, such as #DIV/0!, are not comments."""
_MAX_PREAMBLE_LINE_COUNT = 1000


class TextTable(NamedTuple):
    """The rows of data of a file."""

    cells: np.ndarray
    """Strings, `[row, column]`."""
    line_numbers: np.ndarray
    """`[row]`, from 1."""
    names: list[str]
    """Each column's name and unit; empty if there is no header."""


def read_text_table(path: Path) -> TextTable:
    """Read the table at `path`, without its title, its empty rows and its lines that start with #.

    The separator is a tab, semicolon, bar, comma or spaces. The header may be a comment.
    """
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text table or a .npy array. Save it as CSV.")
    lines = re.split(r"\r\n?|\n", text)
    indices = [index for index, line in enumerate(lines) if not _SKIPPED_PATTERN.match(line)]
    if not indices:
        raise InputError(f"{path} has no rows. Give a table with one point in each row.")
    delimiter = _select_delimiter(sample := lines[indices[len(indices) * 3 // 4]])
    column_count = len(_split_line(sample, delimiter))
    first_rows = [
        _split_line(lines[each], delimiter) for each in indices[:_MAX_PREAMBLE_LINE_COUNT]
    ]
    start = _find_first_row(path, first_rows, column_count)
    indices = indices[start:]
    rows = [lines[index] for index in indices]
    try:
        cells = np.loadtxt(rows, np.dtypes.StringDType(), None, delimiter, quotechar='"', ndmin=2)
    except ValueError:
        cells = None
    if cells is None or len(cells) != len(rows):
        index = next(
            (each for each in indices if _is_malformed(lines[each], delimiter, column_count)),
            indices[0],
        )
        raise InputError(
            f"{path}, line {index + 1}: {lines[index][:80]!r} does not have the {column_count} "
            "fields of the other rows. Correct it, or start it with #."
        )
    names = _find_header(path, lines[: indices[0]], delimiter, column_count)
    cells = np.strings.strip(cells)
    if delimiter == "," and not names:
        _reject_split_decimals(path, rows)
    return TextTable(cells, np.array(indices) + 1, names)


def parse_numbers(cells: np.ndarray) -> np.ndarray:
    """Return `cells` as floats, with NaN for what is not a number. A decimal comma is accepted."""

    def parse_number(text: str) -> float:
        try:
            return float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            return np.nan

    return np.fromiter(map(parse_number, cells.flat), float, cells.size).reshape(cells.shape)


def _select_delimiter(line: str) -> str | None:
    """Return the separator of the row `line`, or None for spaces."""
    line = re.sub(r'"[^"]*"', "0", line)
    if re.fullmatch(rf" *{_NUMBER}( +{_NUMBER})+ *", line) and ", " not in line:
        return None
    return next((each for each in "\t;|," if each in line.strip(" ")), None)


def _split_line(line: str, delimiter: str | None) -> list[str]:
    line = line[: csv.field_size_limit()] if delimiter else " ".join(line.split())
    fields = next(csv.reader([line], delimiter=delimiter or " "), [])
    return [field.strip() for field in fields]


def _is_malformed(line: str, delimiter: str | None, column_count: int) -> bool:
    return len(_split_line(line, delimiter)) != column_count or line.count('"') % 2 == 1


def _find_first_row(path: Path, rows: list[list[str]], column_count: int) -> int:
    """Return the index of the first of `rows` that holds data."""
    for index, fields in enumerate(rows):
        is_value = [bool(_VALUE_PATTERN.fullmatch(field)) for field in fields if field]
        # pandas names its columns 0, 1, … by default.
        numbers = [field for field in fields if field]
        is_pandas_header = numbers == list(map(str, range(len(numbers)))) and "." in "".join(
            rows[-1]
        )
        if (any(is_value) if len(fields) == column_count else all(is_value)) and not (
            is_pandas_header and index == 0
        ):
            return index
    raise InputError(f"{path} has no rows of numbers. Give a table with one point in each row.")


def _find_header(path: Path, lines: list[str], delimiter: str | None, count: int) -> list[str]:
    """Return the fields of the last of `lines` that has `count`, with any units below them."""
    units = [""] * count
    for index, line in reversed(list(enumerate(lines))):
        # A unit in brackets belongs to the name before it.
        names = _split_line(re.sub(r" +(?=[(\[])", "", line.lstrip("# ")), delimiter)
        named_count = sum(map(bool, names))
        if len(names) == count and (named_count > 1 or names[-1]):
            if not any(map(_UNIT_PATTERN.fullmatch, names)):
                return [f"{name} {unit}".strip() for name, unit in zip(names, units, strict=True)]
            units = names
        elif delimiter and named_count > 1 and not line.startswith("#"):
            raise InputError(
                f"{path}, line {index + 1}: the header {line[:80]!r} has {len(names)} fields, and "
                f"the rows have {count}. Name each column once, or start a title with #. Decimal "
                "commas need another separator."
            )
    return []


def _reject_split_decimals(path: Path, rows: list[str]) -> None:
    """Raise `InputError` if `rows` such as 3,05 may be single numbers with a decimal comma."""
    if all(re.fullmatch(r"(,?-?\d+,\d+)+", row) for row in rows) and (
        row := next((row for row in rows if re.match(r"-?\d+,0\d", row)), None)
    ):
        raise InputError(
            f"{path}: the comma in {row[:80]!r} may be a decimal comma or a separator. Use "
            "decimal points, or add a header that names each column."
        )
