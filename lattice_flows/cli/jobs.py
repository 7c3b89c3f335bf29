"""Commands that train and sample."""

from pathlib import Path
from typing import Annotated

import typer

import lattice_flows
from lattice_flows.cli.common import (
    CommandOutput,
    ConfigArgument,
    OutOption,
    RunArgument,
    SharedOptions,
    add_shared_options,
    collect_warnings,
    format_ensemble,
    format_result,
)
from lattice_flows.commands.resampling import plan_chain_resampling
from lattice_flows.config import Config
from lattice_flows.config.loading import Overrides, create_example_config, load_config, template
from lattice_flows.config.planning import plan_resampling, plan_run
from lattice_flows.config.sections import PORTABLE_CONTEXT
from lattice_flows.storage.run_directory import HeatBathDirectory, RunDirectory

app = typer.Typer()


@app.command()
@add_shared_options
def init(
    target: Annotated[bool, typer.Option("--target", help="For a user-defined energy.")] = False,
) -> CommandOutput:
    """Print a commented config with every key and its default."""
    keys = create_example_config(target).model_dump(context=PORTABLE_CONTEXT) | {"seed": None}
    return CommandOutput(keys, template(target).rstrip())


@app.command()
@add_shared_options
def run(config: ConfigArgument, out: OutOption, shared_options: SharedOptions) -> CommandOutput:
    """Train, sample and analyse. Repeat the command to resume."""
    run_config = _load_validated_config(config, shared_options.overrides, out, requires_model=False)
    options = shared_options.prepare_process()
    return format_result(lattice_flows.run(run_config, out, options=options))


@app.command()
@add_shared_options
def train(config: ConfigArgument, out: OutOption, shared_options: SharedOptions) -> CommandOutput:
    """Train a model."""
    run_config = _load_validated_config(config, shared_options.overrides, out, requires_model=True)
    options = shared_options.prepare_process()
    model = lattice_flows.train(run_config, out, options=options)
    return CommandOutput(model, f"Trained for {model['steps']} steps: {model['model']}")


@app.command()
@add_shared_options
def sample(
    run: RunArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="OTHER", help="Sample into another directory.")
    ] = None,
    *,
    shared_options: SharedOptions,
) -> CommandOutput:
    """Sample or extend a run; with --out, on another lattice or with another seed."""
    overrides = shared_options.overrides
    # Reject an invalid key before JAX is imported.
    if HeatBathDirectory(run).settings.exists():
        plan_chain_resampling(run, out or run, overrides)
    else:
        output_directory = RunDirectory(out or run)
        config, _ = plan_resampling(
            RunDirectory(run).read_config(), overrides, output_directory.read_config_if_present()
        )
        output_directory.require_compatible_config(config)
    options = shared_options.prepare_process()
    ensemble = lattice_flows.sample(run, out, overrides, options)
    has_target = ensemble.config.sample.target_error
    warnings = collect_warnings(lattice_flows.analyze(out or run)) if has_target else []
    return format_ensemble(ensemble)._replace(warnings=warnings)


@app.command()
@add_shared_options
def picture(
    run: RunArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, RUN/density.png.")
    ] = None,
) -> CommandOutput:
    """Plot a target's density beside its model's, on T², S² or S³."""
    path = lattice_flows.picture(run, out)
    return CommandOutput({"picture": str(path)}, f"Wrote {path}")


def _load_validated_config(
    path: Path, overrides: Overrides, out: Path, *, requires_model: bool
) -> Config:
    """Load the config at `path`, and validate it against the run in `out` before importing JAX."""
    config, run_directory = load_config(path, overrides), RunDirectory(out)
    run_directory.require_compatible_config(
        plan_run(config, run_directory.read_config_if_present(), requires_model=requires_model)[0]
    )
    return config
