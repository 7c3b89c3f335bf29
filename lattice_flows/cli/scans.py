"""Commands over many runs."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import lattice_flows
from lattice_flows.cli.common import (
    CommandOutput,
    ConfigArgument,
    SharedOptions,
    add_shared_options,
    format_distribution,
)
from lattice_flows.config.scan import format_overrides, load_scan
from lattice_flows.errors import LatticeFlowsError
from lattice_flows.runtime.progress import align_columns
from lattice_flows.storage.scan_directory import ScanDirectory

app = typer.Typer()


@app.command()
@add_shared_options
def scan(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The scan's directory.")],
    index: Annotated[
        int | None, typer.Option(metavar="K", help="Run point K alone, counting from 0.")
    ] = None,
    *,
    shared_options: SharedOptions,
) -> CommandOutput:
    """Run every point of the config's [scan]. Repeat the command to resume, or to add points."""
    overrides, directory = shared_options.overrides, ScanDirectory(out)
    # Reject invalid input before JAX is imported.
    directory.plan_scan(load_scan(config, overrides), index)
    options = shared_options.prepare_process()
    results = lattice_flows.run_scan(config, out, overrides, options, index=index)

    from lattice_flows.postprocessing.text_tables import format_scan_table

    output = CommandOutput(
        [result.to_json() for result in results],
        f"{format_scan_table(results)}\nTable: {directory.csv_table}"
        + f"\nReport: {directory.report}" * (index is None),
    )
    failures = [(each.overrides, each.error) for each in results if each.error is not None]
    doubts = [(each.overrides, " ".join(each.doubts)) for each in results if not each.trusted]
    if not doubts:
        return output
    (point_overrides, cause), *_ = problems = failures or doubts
    summary = f"{len(problems)} of {len(results)} points "
    summary += "failed" if failures else "cannot be trusted"
    output = output._replace(
        warnings=[f"{summary}. At {format_overrides(point_overrides)}:", cause]
    )
    return output._replace(exit_code=LatticeFlowsError.exit_code) if failures else output


@app.command("status")
@add_shared_options
def show_status(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Runs, or directories that hold runs.")
    ],
) -> CommandOutput:
    """List the runs under each PATH: their theory, samples, and whether they are running."""
    statuses = lattice_flows.get_status(paths)
    if not statuses:
        return CommandOutput([], f"There is no run in {', '.join(map(str, paths))}.")
    rows = [("run", "state", "samples", "method", "seed", "theory"), *map(_format_row, statuses)]
    errors = [status["error"] for status in statuses if "error" in status]
    return CommandOutput(statuses, "\n".join([align_columns(rows), *errors]))


def _format_row(status: dict[str, Any]) -> tuple[str, ...]:
    state = {True: "complete", False: "incomplete", None: "unknown"}[status["is_complete"]]
    state = "running" if status["is_running"] else "corrupt" if "error" in status else state
    requested_count = status.get("requested_samples")
    return (
        status["run_directory"],
        state,
        f"{status['samples']:,}" + (f" of {requested_count:,}" if requested_count else ""),
        status.get("method", ""),
        json.dumps(status.get("seeds", []))[1:-1],
        format_distribution(status),
    )
