"""The public functions `run`, `train`, `sample`, `heatbath` and `run_hmc`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from gauge.random_streams import StreamDomain
from lattice_flows.analysis.result import Result
from lattice_flows.commands.method_table import SAMPLING_METHODS
from lattice_flows.commands.resampling import plan_chain_resampling
from lattice_flows.config import Config
from lattice_flows.config.loading import ConfigSource, Overrides, load_config
from lattice_flows.config.method_selection import MethodSelection
from lattice_flows.config.planning import plan_heat_bath, plan_resampling, plan_run
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.errors import InputError
from lattice_flows.job import Job, start_job
from lattice_flows.methods.markov_chain import run_chains
from lattice_flows.postprocessing.results import analyze
from lattice_flows.postprocessing.user_quantities import get_job_overrides
from lattice_flows.runtime.options import Options
from lattice_flows.runtime.progress import log_message
from lattice_flows.runtime.ranks import get_world_ranks
from lattice_flows.sampling.chains.start_fields import check_start_file
from lattice_flows.sampling.resource_checks import ResourceEstimate, check_resources
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.run_directory import HeatBathDirectory, PathArgument, RunDirectory
from lattice_flows.storage.status import describe_config, needs_completion_record, record_completion
from lattice_flows.targets.target import Target
from lattice_flows.training import stage
from lattice_flows.training.checkpoint_files import save_history
from lattice_flows.training.model_checkpoint import ModelCheckpoint
from lattice_flows.training.model_reuse import (
    check_lattice_compatibility,
    load_trained_checkpoint,
)
from lattice_flows.training.plaquette_fit import estimate_residual_variance
from lattice_flows.training.user_model.checks import check_code_unchanged, verify_trained_model
from lattice_flows.training.warm_start import check_warm_start

_DEFAULT_OPTIONS = Options()


def run(
    config: ConfigSource,
    out: PathArgument,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> Result:
    """Train, sample and analyse `config`, resuming from any state in the directory `out`.

    `overrides` maps dotted keys to values. Raises `InputError` for invalid input, and `Stopped` if
    `options.stop` returns a reason.
    """
    run_directory = RunDirectory(out)
    with _run_method(
        *_plan_run_in_directory(load_config(config, overrides), run_directory),
        run_directory,
        options,
    ) as job:
        return job.ranks.run_on_root_rank(_analyze_job, job)


def train(
    config: ConfigSource,
    out: PathArgument,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> dict[str, Any]:
    """Train the model of `config` in the directory `out`; the arguments are those of `run`.

    Returns the model's path, hash, architecture, step count, training time, theory and seed.
    """
    run_directory = RunDirectory(out)
    run_config, _ = _plan_run_in_directory(
        load_config(config, overrides), run_directory, requires_model=True
    )
    check_warm_start(run_config, run_directory)
    with start_job(
        run_config,
        run_directory,
        options,
        partial(check_resources, ResourceEstimate(0, needs_model=True), run_config, run_directory),
    ) as job:
        checkpoint = stage.train_model(job)
    return {
        "model": str(run_directory.model),
        "model_hash": checkpoint.model_hash,
        "architecture": checkpoint.architecture,
        "steps": int(checkpoint.get_latest_value("step")),
        "seconds": {"train": checkpoint.get_latest_value("seconds")},
        **describe_config(run_config),
    }


def sample(
    run: PathArgument,
    out: PathArgument | None = None,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> Ensemble:
    """Sample with the trained model of `run`, into `out` or else into `run` itself.

    With `out`, `overrides` may change the lattice, beta or seed. Integration methods, heat baths
    and HMC have no model, and are run with the config that `run` stores.
    """
    output_path = run if out is None else out
    if HeatBathDirectory(run).settings.exists():
        ranks = get_world_ranks()
        chain_config = ranks.run_on_root_rank(plan_chain_resampling, run, output_path, overrides)
        run_chains(chain_config, output_path, options, StreamDomain.CHAIN)
        return ranks.run_on_root_rank(Ensemble, output_path)
    source_directory, run_directory = RunDirectory(run), RunDirectory(output_path)
    config, selection = plan_resampling(
        source_directory.read_config(),
        overrides,
        get_world_ranks().run_on_root_rank(run_directory.read_config_if_present),
    )
    if selection.method in INTEGRATION_METHODS:
        with _run_method(config, selection, run_directory, options) as job:
            return job.ranks.run_on_root_rank(_open_sampled_ensemble, job)
    checkpoint = load_trained_checkpoint(source_directory)
    check_lattice_compatibility(checkpoint.architecture, config)

    def check_inputs(target: Target) -> None:
        if (
            run_directory.model.exists()
            and ModelCheckpoint.from_file(run_directory.model).model_hash != checkpoint.model_hash
        ):
            raise InputError(
                f"{run_directory.path} contains a different model from "
                f"{source_directory.path}. Choose another --out."
            )
        estimate = SAMPLING_METHODS[selection.method].estimate_resources(config)
        check_resources(estimate._replace(needs_model=False), config, run_directory, target)
        if not run_directory.model.exists():
            check_code_unchanged(checkpoint, config)
            verify_trained_model(checkpoint, config)

    def copy_model() -> None:
        if not run_directory.model.exists():
            save_history(run_directory, checkpoint)
            checkpoint.write_file(run_directory.model)

    with start_job(config, run_directory, options, check_inputs) as job:
        job.ranks.run_on_root_rank(copy_model)
        SAMPLING_METHODS[selection.method].run_job(job)
        return job.ranks.run_on_root_rank(_open_sampled_ensemble, job)


def heatbath(
    config: ConfigSource,
    out: PathArgument,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> Result:
    """Run or resume heat-bath chains in `out`, and analyse them; arguments as for `run`."""
    return _run_kernel("heatbath", load_config(config, overrides), out, options)


def run_hmc(
    config: ConfigSource,
    out: PathArgument,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> Result:
    """Run or resume HMC chains in `out`, and analyse them; arguments as for `run`."""
    return _run_kernel("hmc", load_config(config, overrides), out, options)


def _run_kernel(kernel_name: str, config: Config, out: PathArgument, options: Options) -> Result:
    existing_config = get_world_ranks().run_on_root_rank(
        HeatBathDirectory(out).read_config_if_present
    )
    run_config = plan_heat_bath(config, existing_config, kernel_name)
    return run_chains(run_config, out, options, StreamDomain.CHAIN)


def _analyze_job(job: Job) -> Result:
    """Analyse the run of `job`, and record for `get_status` if it is complete."""
    result = analyze(job.run_directory.path, get_job_overrides(job.config))
    if result.is_complete:
        record_completion(job.run_directory, job.config)
    return result


def _open_sampled_ensemble(job: Job) -> Ensemble:
    if needs_completion_record(job.run_directory, job.config):
        _analyze_job(job)
    return Ensemble(job.run_directory.path)


def _plan_run_in_directory(
    config: Config, run_directory: RunDirectory, *, requires_model: bool = False
) -> tuple[Config, MethodSelection]:
    return plan_run(
        config,
        get_world_ranks().run_on_root_rank(run_directory.read_config_if_present),
        requires_model=requires_model,
        estimate_variance=estimate_residual_variance,
    )


@contextlib.contextmanager
def _run_method(
    config: Config, selection: MethodSelection, run_directory: RunDirectory, options: Options
) -> Iterator[Job]:
    """Start a job, run the selected method to completion, and yield the job with its lock held."""
    method = SAMPLING_METHODS[selection.method]
    if selection.method not in INTEGRATION_METHODS:
        check_warm_start(config, run_directory)
    if selection.method != "flow":
        get_world_ranks().run_on_root_rank(check_start_file, config, run_directory)
    check_preconditions = partial(
        check_resources, method.estimate_resources(config), config, run_directory
    )
    with start_job(config, run_directory, options, check_preconditions) as job:
        log_message(str(selection))
        method.run_job(job)
        yield job
