"""The command `pressure`."""

import typer

import lattice_flows
from lattice_flows.cli.common import (
    CommandOutput,
    ConfigArgument,
    OutOption,
    SharedOptions,
    add_shared_options,
    format_result,
)
from lattice_flows.config.loading import load_config
from lattice_flows.config.pressure_planning import plan_pressure
from lattice_flows.runtime.progress import align_columns
from lattice_flows.storage.run_directory import PressureDirectory

app = typer.Typer()


@app.command()
@add_shared_options
def pressure(
    config: ConfigArgument, out: OutOption, shared_options: SharedOptions
) -> CommandOutput:
    """Integrate the pressure p/T^D in beta. Repeat the command to resume."""
    run_config, run_directory = (
        load_config(config, shared_options.overrides),
        PressureDirectory(out),
    )
    # Reject invalid input before JAX is imported.
    run_directory.require_compatible_config(
        plan_pressure(run_config, run_directory.read_config_if_present())
    )
    options = shared_options.prepare_process()
    result = lattice_flows.compute_pressure(run_config, out, options=options)

    from lattice_flows.postprocessing.pressure import tabulate_curve

    output = format_result(result)
    return output._replace(text=f"{align_columns(tabulate_curve(result))}\n\n{output.text}")
