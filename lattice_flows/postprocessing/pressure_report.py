"""The HTML report of a pressure."""

import json

import numpy as np
from matplotlib.axes import Axes

from lattice_flows.analysis import plots
from lattice_flows.analysis.pressure_result import PressureResult
from lattice_flows.postprocessing import html
from lattice_flows.postprocessing.pressure import (
    build_pressure_result,
    read_pressure_data,
    tabulate_curve,
)
from lattice_flows.postprocessing.text_tables import format_label
from lattice_flows.storage.pressure_data import PressureData, create_lattice_pair
from lattice_flows.storage.run_directory import PathArgument

_USED_KEYS = ("seed", "theory.", "sample.", "path.", "pressure.", "heatbath.precision")


def render_pressure_report(run: PathArgument) -> str:
    """Analyse the pressure in the directory `run`, and return the HTML page."""
    data = read_pressure_data(run)
    result, theory = build_pressure_result(run, data), data.config.theory
    verdict = "Trusted." if result.trusted else "NOT TRUSTED. " + " ".join(result.doubts)
    header, *rows = tabulate_curve(result)
    values = data.config.flatten_values()
    settings = [(key, each) for key, each in values.items() if key.startswith(_USED_KEYS)]
    sections = {
        "Estimates": [
            html.render_verdict(f"{verdict} {result.summary}.", is_good=result.trusted),
            *(html.render_verdict(str(each), is_good=False) for each in result.incomplete_runs),
            html.render_table(rows[-1:], header),
        ],
        "Curves": [
            html.render_paragraph(
                "The pressure is p/T^D, and its derivative is in β. The pressure's errors are "
                "correlated between nodes. Exact values are dashed."
            ),
            *(_render_curve(result, name) for name in result.point_names),
            html.render_table(rows, header),
        ],
        "Thermalisation": _render_pulls(data),
        "Provenance": [
            html.render_table((key, json.dumps(each)) for key, each in items if each is not None)
            for items in (settings, result.details["path"].items())
        ],
    }
    lattice = " × ".join(map(str, theory.lattice))
    title = f"Pressure of {theory.group} on {lattice} up to β = {theory.beta:.12g}"
    return html.render_document(title, sections)


def _render_curve(result: PressureResult, name: str) -> str:
    _plot_curve(axes := plots.create_axes(), result, name)
    return html.render_figure(axes, f"The {format_label(name)} against β")


def _plot_curve(axes: Axes, result: PressureResult, name: str) -> None:
    """Plot the estimates `name` at the nodes, which omit β = 0 after an extrapolation."""
    points = [
        (beta, each[name].value, each[name].error, result.exact_curve.get(beta, np.nan))
        for beta, each in result.points.items()
        if name in each and each[name].error
    ]
    betas, values, errors, exact_values = np.array(points).T
    axes.errorbar(betas, values, errors, fmt="o", markersize=3, color=plots.PRIMARY_COLOUR)
    if name == result.curve_name:
        axes.plot(betas, exact_values, "--", color=plots.ACCENT_COLOUR, linewidth=1)
    plots.label_axes(axes, "β", format_label(name))


def _render_pulls(data: PressureData) -> list[str]:
    lattices, fragments = create_lattice_pair(data.config).lattices, []
    for lattice, integral in zip(lattices, data.integral.lattice_integrals, strict=True):
        pulls = dict(zip(integral.betas, integral.pulls, strict=True))
        label = f"(hot − cold) / error, of the energy on {list(lattice)}"
        plots.plot_path_curve(axes := plots.create_axes(), pulls, label)
        fragments.append(html.render_figure(axes, f"Hot against cold starts on {list(lattice)}"))
    return fragments
