"""The HTML report of a scan: each estimate against one scanned key, and the table of points."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lattice_flows.analysis import plots
from lattice_flows.analysis.point_result import PointResult
from lattice_flows.config.scan import format_overrides
from lattice_flows.errors import InputError
from lattice_flows.postprocessing import html
from lattice_flows.postprocessing.results import analyze
from lattice_flows.postprocessing.scan_tables import Row, RowEstimate, list_estimates
from lattice_flows.postprocessing.text_tables import format_label, format_with_error
from lattice_flows.storage.run_directory import PathArgument
from lattice_flows.storage.scan_directory import ScanDirectory

_MAX_FIGURE_COUNT = 24
_MAX_LEGEND_LENGTH = 10


def render_current_scan_report(directory: ScanDirectory, runs: Sequence[PathArgument]) -> str:
    """Analyse the current data of `runs`, which are points in `directory`, and return the page."""
    (_, overrides_by_name), results = directory.read_manifest(), []
    for run in map(Path, runs):
        overrides = overrides_by_name[run.name]
        try:
            results.append(PointResult.from_result(analyze(run), overrides, run))
        except InputError as error:
            results.append(PointResult.from_error(str(error), overrides, run, {}))
    return render_scan_report([each.to_json() for each in results], len(overrides_by_name))


def render_scan_report(rows: Sequence[Row], point_count: int) -> str:
    """Return the page for `rows`, which are the results so far of `point_count` points."""
    keys, estimates = list(rows[0]["overrides"]), [list_estimates(row) for row in rows]
    all_names = dict.fromkeys(name for each in estimates for name in each)
    # The components of arrays are left to the CSV table and to each point's own report.
    names = [name for name in all_names if "[" not in name]
    good_count = sum(row["trusted"] and row["is_complete"] for row in rows)
    summary = [
        html.render_verdict(
            f"{good_count} of {point_count} points are complete and trusted.",
            is_good=good_count == point_count,
        )
    ]
    summary += [
        html.render_verdict(f"{format_overrides(row['overrides'])}: {problem}", is_good=False)
        for row in rows
        if (problem := _describe_problem(row))
    ]
    figures = [html.render_paragraph("Untrusted points are crosses. Exact values are dashed.")]
    for name in names[:_MAX_FIGURE_COUNT]:
        _plot_estimate(axes := plots.create_axes(), rows, [each.get(name) for each in estimates])
        plots.label_axes(axes, _select_abscissa_key(rows), format_label(name))
        figures.append(html.render_figure(axes, f"Curve of {name}"))
    overrides = [[json.dumps(row["overrides"][key]) for key in keys] for row in rows]
    estimate_rows = [
        [*cells, *(_format_estimate(each.get(name, RowEstimate())) for name in names)]
        for cells, each in zip(overrides, estimates, strict=True)
    ]
    run_rows = [
        (
            Path(row["run_directory"]).name,
            json.dumps(row.get("theory") or row.get("target")),
            ", ".join(map(str, row["seeds"])),
            row["method"],
            row["samples"],
            "" if row["ess"] is None else f"{row['ess']:.4f}",
        )
        for row in rows
    ]
    sections = {
        "Summary": summary,
        "Curves": figures if names else [],
        "Estimates": [html.render_table(estimate_rows, [*keys, *map(format_label, names)])],
        "Runs": [
            html.render_table(run_rows, ("run", "theory", "seed", "method", "samples", "ESS"))
        ],
    }
    return html.render_document(f"Scan over {', '.join(keys)}", sections)


def _describe_problem(row: Row) -> str:
    if "error" in row:
        return f"FAILED. {row['error']}"
    doubts = [] if row["trusted"] else ["NOT TRUSTED.", *row["doubts"]]
    return " ".join(["INCOMPLETE."] * (not row["is_complete"]) + doubts)


def _select_abscissa_key(rows: Sequence[Row]) -> str:
    """Prefer a key other than seed, then a numeric one, then the one with the most values."""

    def rank_key(key: str) -> tuple[bool, bool, int]:
        values = [row["overrides"][key] for row in rows]
        return key != "seed", all(map(_is_number, values)), len(set(map(json.dumps, values)))

    return max(rows[0]["overrides"], key=rank_key)


def _plot_estimate(axes: Axes, rows: Sequence[Row], estimates: list[RowEstimate | None]) -> None:
    """Plot one series for each combination of the other keys, or one in all if they are zipped."""
    key, series = _select_abscissa_key(rows), defaultdict(list)
    for index, row in enumerate(rows):
        other_overrides = {name: each for name, each in row["overrides"].items() if name != key}
        series[format_overrides(other_overrides)].append(index)
    positions = [row["overrides"][key] for row in rows]
    if not all(map(_is_number, positions)):
        labels = list(dict.fromkeys(texts := list(map(json.dumps, positions))))
        positions = list(map(labels.index, texts))
        axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right", parse_math=False)
    abscissae = np.array(positions, float)
    values, errors, exact_values = np.array([each or RowEstimate() for each in estimates], float).T
    is_trusted = np.array([row["trusted"] for row in rows])
    curves = series if len(series) < len(rows) else {"": list(range(len(rows)))}
    for curve_index, (label, members) in enumerate(curves.items()):
        indices, colour = np.array(sorted(members, key=abscissae.__getitem__)), f"C{curve_index}"
        trusted, untrusted = indices[is_trusted[indices]], indices[~is_trusted[indices]]
        axes.errorbar(
            abscissae[trusted], values[trusted], errors[trusted], fmt=".", c=colour, label=label
        )
        axes.plot(abscissae[untrusted], values[untrusted], "x", c=colour)
        axes.plot(abscissae[indices], exact_values[indices], "--", c=colour, linewidth=0.7)
    if 1 < len(curves) <= _MAX_LEGEND_LENGTH:
        for text in axes.legend(fontsize="x-small").get_texts():
            text.set_parse_math(False)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _format_estimate(estimate: RowEstimate) -> str:
    value, error, _ = estimate
    return "" if value is None else format_with_error(value, error or math.nan)
