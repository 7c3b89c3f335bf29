"""The command line: argument parsing, output formatting and signal handling."""

import gc
import sys

import typer

from lattice_flows.cli import chains, files, fit, jobs, pressure, results, scans
from lattice_flows.errors import LatticeFlowsError
from lattice_flows.runtime.progress import log_message

_GC_THRESHOLD = 20_000

app = typer.Typer(
    help="Exact ensembles and free energies for lattice gauge theory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (jobs, chains, pressure, scans, fit, results, files):
    app.add_typer(module.app)


def main() -> None:
    """Run the command in `sys.argv`. Report a `LatticeFlowsError` by its message and exit code."""
    # Imports and tracing allocate many long-lived objects, which each collection would scan.
    gc.set_threshold(_GC_THRESHOLD)
    try:
        app()
    except LatticeFlowsError as error:
        log_message(str(error))
        sys.exit(error.exit_code)
    finally:
        # Otherwise the interpreter collects them all several times while it exits.
        gc.freeze()
