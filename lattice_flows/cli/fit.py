"""The command `fit`."""

from pathlib import Path
from typing import Annotated

import typer

import lattice_flows
from lattice_flows.cli.common import CommandOutput, OutOption, SharedOptions, add_shared_options
from lattice_flows.config.fit import validate_fit_keys

app = typer.Typer()


@app.command()
@add_shared_options
def fit(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A text table or .npy file, one point per row.")
    ],
    space: Annotated[
        str,
        typer.Option(
            metavar="sphere|torus",
            help="Rows are unit vectors or latitude and longitude on a sphere, angles on a torus.",
        ),
    ],
    out: OutOption,
    degrees: Annotated[bool, typer.Option("--degrees", help="Angles are in degrees.")] = False,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also give the mean log q of these points.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The columns, by name or number from 1.")
    ] = None,
    *,
    shared_options: SharedOptions,
) -> CommandOutput:
    """Fit a density on a sphere or torus to a table of points. Repeat the command to resume."""
    # Reject an invalid key before JAX is imported.
    validate_fit_keys(overrides := shared_options.overrides)
    options = shared_options.prepare_process()
    result = lattice_flows.fit_density(
        data,
        out,
        space,
        degrees=degrees,
        test=test,
        columns=None if columns is None else columns.split(","),
        overrides=overrides,
        options=options,
    )
    lines = ("{:<22}{:>10}{:>12}{:>9}{:>19}".format(*row) for row in result.format_rows())
    return CommandOutput(result.to_json(), "\n".join([result.describe_model(), *lines]))
