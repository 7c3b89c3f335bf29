"""Commands that compute estimates from ensembles."""

import io
import os
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import lattice_flows
from lattice_flows.cli.common import (
    CommandOutput,
    RunsArgument,
    SharedOptions,
    add_shared_options,
    collect_warnings,
    format_result,
)
from lattice_flows.config.loading import parse_overrides
from lattice_flows.config.observable_requests import list_measured_keys
from lattice_flows.config.parameter_values import MAX_VALUE_COUNT, parse_value_range
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.outputs import PICTURE_SUFFIXES, require_suffix, write_output
from lattice_flows.runtime.launcher import is_root_rank

if TYPE_CHECKING:
    from matplotlib.figure import Figure

app = typer.Typer()

_NUMERIC_KEYS = "theory.beta", "theory.rectangle", "theory.anisotropy", "theory.parameters."

CsvOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the results as CSV.")
]


@app.command()
@add_shared_options
def analyze(
    runs: RunsArgument, csv: CsvOption = None, *, shared_options: SharedOptions
) -> CommandOutput:
    """Estimate log Z and the observables from one ensemble, or from replicas.

    --set observables.KEY=VALUE measures more on the stored links, and saves it with the run.
    """
    overrides = shared_options.overrides
    _require_writable("--csv", csv, ".csv")
    options = shared_options.prepare_process() if list_measured_keys(overrides) else None
    result = lattice_flows.analyze(runs, overrides, options)
    _save_csv([result], csv)
    return format_result(result)


@app.command()
@add_shared_options
def reweight(
    runs: RunsArgument,
    betas: Annotated[
        list[str] | None,
        typer.Option(
            "--beta", metavar="B", help="A coupling, or FIRST:LAST:COUNT; may be repeated."
        ),
    ] = None,
    thetas: Annotated[
        list[str] | None,
        typer.Option(
            "--theta", metavar="T", help="An angle, or FIRST:LAST:COUNT; may be repeated."
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="theory.rectangle, theory.anisotropy or theory.parameters.NAME, with values as "
            "for --beta; or observables.derived.",
        ),
    ] = None,
    peak: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Locate this observable's maximum, on each lattice."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the curves, as PNG, PDF or SVG.")
    ] = None,
    csv: CsvOption = None,
) -> CommandOutput:
    """Estimate log Z and the observables at other couplings, from one ensemble or several."""
    if not (betas or thetas or assignments or peak):
        raise InputError("Give --beta, --theta, --set theory.KEY=VALUE or --peak.")
    beta_values, theta_values = _parse_values("--beta", betas), _parse_values("--theta", thetas)
    overrides = _parse_reweighting_overrides(assignments or [])
    _require_writable("--csv", csv, ".csv")
    _require_writable("--plot", plot, *PICTURE_SUFFIXES)
    if peak:
        peaks = lattice_flows.find_peaks(
            runs, peak, beta_values, thetas=theta_values, overrides=overrides
        )
        _save_csv([each.result for each in peaks], csv)
        _save_plot(lambda: lattice_flows.plot_peaks(peaks), plot)
        return _format_peaks(peaks)
    results = lattice_flows.reweight(runs, beta_values, thetas=theta_values, overrides=overrides)

    from lattice_flows.postprocessing.text_tables import format_curve_table

    _save_csv(results, csv)
    _save_plot(lambda: lattice_flows.plot_curves(results), plot)
    json_values = [result.to_json() for result in results]
    return CommandOutput(json_values, format_curve_table(results), collect_warnings(*results))


def _format_peaks(peaks: "list[lattice_flows.Peak]") -> CommandOutput:
    """Return the output of --peak, whose JSON is a list only for several lattices."""
    from lattice_flows.postprocessing.text_tables import format_peak_table

    json_values = [peak.to_json() for peak in peaks]
    warnings = [
        f"The peak on {peak.lattice} cannot be trusted. {' '.join(peak.doubts)}"
        for peak in peaks
        if not peak.trusted
    ]
    json_value = json_values if len(peaks) > 1 else json_values[0]
    return CommandOutput(json_value, format_peak_table(peaks), warnings)


def _parse_values(option: str, texts: Iterable[str] | None) -> list[float] | None:
    """Expand the `texts` of `option`, up to one more value than `reweight` accepts."""
    values = (value for text in texts or () for value in parse_value_range(option, text))
    return list(islice(values, MAX_VALUE_COUNT + 1)) or None


def _parse_reweighting_overrides(assignments: list[str]) -> dict[str, Any]:
    """Parse --set, where the values of a repeated `theory` key accumulate."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        ((key, value),) = parse_overrides([assignment]).items()
        if key.startswith(_NUMERIC_KEYS):
            texts = map(str, value if isinstance(value, list) else [value])
            value = overrides.get(key, []) + (_parse_values(key, texts) or [])
        overrides[key] = value
    return overrides


def _require_writable(option: str, path: Path | None, *suffixes: str) -> None:
    """Validate the suffix and directory of the output `path` of `option`, before computing."""
    if path is None:
        return
    require_suffix(option, path, *suffixes)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(
            f"{option} {path}: cannot write in {path.parent}. Choose another directory."
        )


def _save_plot(create_figure: "Callable[[], Figure]", path: Path | None) -> None:
    if path and is_root_rank():
        create_figure().savefig(content := io.BytesIO(), format=path.suffix[1:].lower())
        write_output("--plot", path, content.getvalue())


def _save_csv(results: "list[lattice_flows.Result]", path: Path | None) -> None:
    if path and is_root_rank():
        from lattice_flows.postprocessing.result_export import write_csv

        write_csv(results, path)
