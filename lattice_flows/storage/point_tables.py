"""Points on a sphere or torus, from a text table, a .npy file or an array. No JAX is imported."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lattice_flows.config.fit import MAX_FIT_DIMENSION
from lattice_flows.errors import InputError
from lattice_flows.storage.run_directory import PathArgument
from lattice_flows.storage.tables import parse_numbers, read_text_table

PointSource = PathArgument | ArrayLike

MAX_FILE_BYTES = 1 << 30
_NORM_TOLERANCE = 2e-3
"""Unit vectors and radians may be rounded to three decimals."""
_MIN_ROW_COUNT_FOR_CHECKS = 20
"""Fewer rows may look like radians, or like row numbers, by chance."""
_LATITUDE_PATTERN = r"(?<!co)(?<!co[-_ ])(latitud|(\b|_)[eg]?lat(\b|_)|breite)"
_LONGITUDE_PATTERN = r"longitud|(\b|_)[eg]?(lon|long|lng)(\b|_)|l\w{1,2}nge\b"
_NOT_LATITUDE_PATTERN = r"(x|ra|theta|θ)(\b|_)|co[-_ ]?lat|az|polar|zenith"


class PointTable(NamedTuple):
    """`points` `[coordinate, row]`: unit vectors, or angles in [0, 2π)."""

    points: np.ndarray
    dim: int
    names: list[str]
    """Of the columns that were read, in order."""
    sha256: str
    """Of the values that were read, so that it does not depend on the file's format."""
    description: str
    """The columns and their interpretation."""


class _Columns(NamedTuple):
    """The selected columns of the source `label`, with `values` `[row, column]`."""

    label: str
    values: np.ndarray
    names: list[str]
    line_numbers: np.ndarray | None = None

    def require_rows(self, is_valid: np.ndarray, problem: str) -> None:
        """Raise `InputError` with `problem` for the first row that is not `is_valid` `[row]`."""
        if len(invalid := np.flatnonzero(~is_valid)):
            row = invalid[0]
            location = f"index {row}"
            if self.line_numbers is not None:
                location = f"line {self.line_numbers[row]}"
            values = ", ".join(f"{value:.8g}" for value in self.values[row, :8])
            raise InputError(
                f"{self.label}, row {row + 1} ({location}): ({values}) {problem} "
                f"{len(invalid)} of {len(is_valid)} rows have this fault."
            )


def read_points(
    source: PointSource,
    space: str,
    *,
    degrees: bool = False,
    columns: Sequence[str | int] | None = None,
    label: str = "data",
) -> PointTable:
    """Read one point of `space` per row. Raise `InputError`, naming the row, if one is invalid.

    Two columns on a sphere are latitude and longitude, and more are a unit vector. `columns`
    selects them by name, or by number from 1. `label` names an array in messages.
    """
    if space not in ("sphere", "torus"):
        raise InputError(f"--space {space!r}: choose sphere or torus.")
    table = _read_columns(source, space, columns, label)
    values, names, (row_count, column_count) = table.values, table.names, table.values.shape
    dim = column_count - (space == "sphere" and column_count > 2)
    if dim > MAX_FIT_DIMENSION or (space, column_count) == ("sphere", 1):
        raise InputError(
            f"{table.label} has {row_count} rows and {column_count} columns. Give one point in "
            f"each row, in at most {MAX_FIT_DIMENSION} dimensions. An angle needs --space torus."
        )
    table.require_rows(
        np.isfinite(values).all(axis=1),
        "has an empty field, text, NaN or infinity. Correct it, or select other --columns.",
    )
    is_counter = (np.diff(values, axis=0) == 1).all(axis=0)
    if columns is None and row_count >= _MIN_ROW_COUNT_FOR_CHECKS and is_counter.any():
        raise InputError(
            f"{table.label}: {names[is_counter.argmax()]!r} counts the rows. Select the "
            "coordinates with --columns."
        )
    unit = "degrees" if degrees else "radians"
    if space == "torus":
        points, meaning = _convert_angles(table, degrees, max_turn_count=2), f"angles in {unit}"
    elif column_count == 2:
        points, meaning = _convert_latitudes(table, degrees), f"latitude and longitude in {unit}"
    else:
        points, meaning = _normalise_vectors(table, degrees), "a unit vector"
    description = f"{row_count:,} rows of {table.label}, with {', '.join(names[:8])} as {meaning}"
    return PointTable(points, dim, names, hashlib.sha256(values.tobytes()).hexdigest(), description)


def _read_columns(
    source: PointSource, space: str, columns: Sequence[str | int] | None, label: str
) -> _Columns:
    line_numbers, names = None, [str(name) for name in getattr(source, "columns", ())]
    try:
        if not isinstance(source, str | os.PathLike):
            cells = np.asarray(source)
        elif os.path.getsize(label := os.fsdecode(source)) > MAX_FILE_BYTES:
            raise InputError(f"{label} is larger than 1 GiB. Give a random subset of its rows.")
        elif label.lower().endswith(".npy"):
            cells = np.lib.format.open_memmap(label, "r")
        else:
            cells, line_numbers, names = read_text_table(Path(label))
    except (OSError, ValueError) as error:
        raise InputError(f"{label} cannot be read as a table of numbers: {error}.") from None
    if cells.ndim not in (1, 2) or not cells.size or cells.dtype.kind not in "iufOT":
        raise InputError(
            f"{label} has shape {cells.shape} and dtype {cells.dtype}. Give real numbers, with "
            "shape [row, coordinate]."
        )
    cells = cells.reshape(len(cells), -1)
    usable = list(range(cells.shape[1]))
    if line_numbers is not None:
        # pandas writes its index without a name, and an empty column follows a final separator.
        usable = usable[names[:1] == [""] :]
        while usable and (cells[:, usable[-1]] == "").all() and not (names and names[usable[-1]]):
            usable.pop()
    names = names or [""] * cells.shape[1]
    names = [name or f"column {index + 1}" for index, name in enumerate(names)]
    if columns is not None:
        indices = _find_columns(label, names, columns)
    else:
        indices = _identify_sphere_columns(label, names, usable) if space == "sphere" else usable
    cells = cells[:, indices]
    if cells.dtype.kind in "OT":
        cells = parse_numbers(cells.astype(np.dtypes.StringDType()))
    return _Columns(label, np.array(cells, float), [names[each] for each in indices], line_numbers)


def _find_columns(label: str, names: list[str], columns: Sequence[str | int]) -> list[int]:
    """Return the indices of `columns`, which are `names` or numbers from 1."""
    indices_by_key = {name.lower(): index for index, name in enumerate(names)}
    indices_by_key |= {str(index + 1): index for index in range(len(names))}
    keys = [str(column).strip().lower() for column in columns]
    indices = [indices_by_key[key] for key in keys if key in indices_by_key]
    if not 0 < len(set(indices)) == len(keys):
        raise InputError(
            f"--columns {','.join(map(str, columns))}: give distinct numbers from 1 to "
            f"{len(names)}, or names of the columns of {label}: {', '.join(names[:30])}."
        )
    return indices


def _identify_sphere_columns(label: str, names: list[str], usable: list[int]) -> list[int]:
    """Return the columns whose `names` say latitude and longitude, or x, y, z; or else `usable`."""

    def find_matches(pattern: str) -> list[int]:
        return [index for index in usable if re.search(pattern, names[index], re.I)]

    latitudes, longitudes = find_matches(_LATITUDE_PATTERN), find_matches(_LONGITUDE_PATTERN)
    if len(latitudes) == len(longitudes) == 1 and latitudes != longitudes:
        return latitudes + longitudes
    if len(usable) == 2 and any(
        re.match(_NOT_LATITUDE_PATTERN, names[i], re.I) for i in usable[:1]
    ):
        raise InputError(
            f"{label}: two columns on a sphere are latitude and longitude, but the first is named "
            f"{names[usable[0]]!r}. Give their order, as in --columns 2,1. Convert a polar angle "
            "to latitude, and a point of the circle to an angle, for --space torus."
        )
    if len(usable) == 2:
        return (
            usable[::-1]
            if (longitudes, latitudes) in (([usable[0]], []), ([], [usable[1]]))
            else usable
        )
    axes = [index for axis in "xyz" for index in find_matches(f"^{axis}$")]
    return axes if len(axes) == len(usable) == 3 else usable


def _convert_angles(table: _Columns, degrees: bool, max_turn_count: int) -> np.ndarray:
    """Return the angles `[column, row]` in [0, 2π). Raise `InputError` if the unit looks wrong."""
    values, header = table.values, " ".join(table.names)
    magnitudes = np.abs(values).max(axis=1)
    if not degrees:
        if re.search(r"(\b|_)deg(rees?)?\b|°", header, re.I):
            raise InputError(f"{table.label}: the header {header!r} says degrees. Add --degrees.")
        table.require_rows(
            magnitudes <= max_turn_count * math.tau + _NORM_TOLERANCE,
            f"is beyond ±{2 * max_turn_count}π. If the angles are in degrees, add --degrees; "
            "otherwise correct it, or select other --columns.",
        )
        return values.T % math.tau
    if len(values) >= _MIN_ROW_COUNT_FOR_CHECKS and magnitudes.max() <= math.tau + _NORM_TOLERANCE:
        raise InputError(
            f"{table.label}: all values are within ±2π, so they look like radians. Omit "
            "--degrees; if they are degrees, convert them to radians."
        )
    table.require_rows(
        magnitudes <= max_turn_count * 360,
        f"is beyond ±{max_turn_count * 360} degrees. Correct it, or select --columns.",
    )
    # Rounding gives -170.1 and 189.9 the same bits.
    return np.radians(np.round(values.T % 360, 10) % 360)


def _convert_latitudes(table: _Columns, degrees: bool) -> np.ndarray:
    """Return the unit vectors `[3, row]`, with the third axis through the north pole."""
    latitudes, longitudes = _convert_angles(table, degrees, max_turn_count=1)
    table.require_rows(
        np.abs(table.values[:, 0]) <= (90 if degrees else math.pi / 2 + _NORM_TOLERANCE),
        f"has a latitude beyond ±{'90 degrees' if degrees else 'π/2'}. If the longitude is first, "
        f"add --columns 2,1{'' if degrees else '; if the angles are in degrees, add --degrees'}.",
    )
    radii = np.cos(latitudes)
    return np.stack([radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)])


def _normalise_vectors(table: _Columns, degrees: bool) -> np.ndarray:
    remedy = "or select latitude and longitude with --columns"
    if degrees:
        raise InputError(
            f"{table.label} has {len(table.names)} columns, which on a sphere are a unit vector. "
            f"Omit --degrees, {remedy}."
        )
    norms = np.hypot.reduce(table.values, axis=1)
    table.require_rows(
        np.abs(norms - 1) <= _NORM_TOLERANCE,
        f"is not a unit vector. Divide each row by its norm, {remedy}.",
    )
    return table.values.T / norms
