"""The table of a scan, as JSON and CSV. Its rows are the JSON objects of `PointResult`s."""

import contextlib
import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lattice_flows.analysis.components import format_component_name
from lattice_flows.config.scan import ScanPoint
from lattice_flows.postprocessing.result_export import escape_cell
from lattice_flows.storage.run_directory import update_text
from lattice_flows.storage.scan_directory import ScanDirectory

type Row = dict[str, Any]

_STATUS_COLUMNS = ("ess", "samples", "method", "trusted", "is_complete", "error")
_PROVENANCE_COLUMNS = ("theory", "target", "seeds", "run_directory")


class RowEstimate(NamedTuple):
    """One scalar of a row. A number that does not exist is None."""

    value: float | None = None
    error: float | None = None
    exact: float | None = None


def update_tables(
    directory: ScanDirectory, points: Sequence[ScanPoint], new_rows: Iterable[Row]
) -> list[Row]:
    """Merge `new_rows` with those of other jobs, write both tables, and return the rows.

    Points without a result have no row. The caller holds the lock on `directory`.
    """
    rows_by_seed = {}
    with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
        stored_rows = json.loads(directory.json_table.read_bytes())
        rows_by_seed = {row["seeds"][0]: row for row in stored_rows}
    rows_by_seed |= {row["seeds"][0]: row for row in new_rows}
    rows = [
        rows_by_seed[config.seed]
        | {"overrides": overrides, "run_directory": str(directory.path / name)}
        for overrides, config, name in points
        if config.seed in rows_by_seed
    ]
    update_text(directory.json_table, "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    update_text(directory.csv_table, _format_csv(rows))
    return rows


def list_estimates(row: Row) -> dict[str, RowEstimate]:
    """Return the scalars of `row` by name. The components of an array are `name[index]`."""
    estimates = {
        name: RowEstimate(**item, exact=row.get(f"exact_{name}"))
        for name, item in row.items()
        if isinstance(item, dict) and item.keys() == {"value", "error"}
    }
    for name, mean in row["observables"].items():
        if isinstance(values := mean["value"], list):
            exact_values = mean["exact"] or [None] * len(values)
            for index, each in enumerate(zip(values, mean["error"], exact_values, strict=True)):
                estimates[format_component_name(name, index)] = RowEstimate(*each)
        else:
            estimates[name] = RowEstimate(values, mean["error"], mean["exact"])
    return estimates


def _format_csv(rows: Sequence[Row]) -> str:
    """Return one line per point: scanned keys, `name` and `name_error`, status and provenance."""
    records = []
    for row in rows:
        record = dict(row["overrides"])
        for name, estimate in list_estimates(row).items():
            record |= {name: estimate.value, f"{name}_error": estimate.error}
        records.append(record)
    keys = list(dict.fromkeys(key for record in records for key in record))
    row_keys = [*_STATUS_COLUMNS, *(key for key in _PROVENANCE_COLUMNS if rows and key in rows[0])]
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_format_cell, [*keys, *row_keys]))
    for record, row in zip(records, rows, strict=True):
        writer.writerow(map(_format_cell, [*map(record.get, keys), *map(row.get, row_keys)]))
    return text.getvalue()


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_cell(value)
    return json.dumps(value) if isinstance(value, list | dict) else value
