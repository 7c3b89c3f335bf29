"""Thermodynamic integration: log Z along a path of actions, and an ensemble of `[theory]`."""

from datetime import timedelta
from typing import cast

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.job import Job
from lattice_flows.methods.thermodynamic_integration.difference_stage import DifferenceStage
from lattice_flows.methods.thermodynamic_integration.stage import IntegrationStage
from lattice_flows.runtime.progress import log_message
from lattice_flows.sampling.chains.recording import open_chains, record_ensemble
from lattice_flows.sampling.chains.settings import create_ensemble_settings
from lattice_flows.sampling.integration_criteria import (
    Forecast,
    compute_ensemble_row_count,
    estimate_sweep_count,
)
from lattice_flows.sampling.integration_plan import WARM_UP_RELAXATIONS, IntegrationPlan
from lattice_flows.sampling.resource_checks import ResourceEstimate, check_resources
from lattice_flows.sampling.stopping_criteria import PILOT_ROW_COUNT, get_initial_count
from lattice_flows.storage.ensemble import count_stored_rows

_TYPICAL_THERMALISATION_SWEEPS = 128


def estimate_resources(config: Config) -> ResourceEstimate:
    """Return the requirements of the path's chains, and of the ensemble and its chains."""
    plan = IntegrationPlan(cast(TheoryConfig, config))
    chain_batches = [
        ("path.nodes", plan.chain_settings),
        ("heatbath.chains", create_ensemble_settings(plan.config)),
    ]
    return ResourceEstimate(get_initial_count(config), chain_batches)


def run_job(job: Job) -> None:
    """Place the nodes, then measure the path and record the ensemble.

    Both first run to a minimal length, so that a running job can be analysed.
    """
    plan, method = IntegrationPlan(cast(TheoryConfig, job.config)), job.config.sample.method
    stage = (DifferenceStage if plan.action_path else IntegrationStage)(job, plan)
    forecast = stage.run_pilots()
    expected_count = estimate_sweep_count(plan, forecast)
    if stage.measured_sweep_count < expected_count:
        job.ranks.run_on_root_rank(_log_forecast, job, plan, forecast, stage.measured_sweep_count)

    stage.extend_measurements()
    chains = open_chains(job, create_ensemble_settings(plan.config), job.run_directory.chains)
    record_ensemble(job, chains, min(get_initial_count(job.config), PILOT_ROW_COUNT), method=method)

    stage.extend_measurements(expected_count)
    row_count = compute_ensemble_row_count(plan, stage.measured_sweep_count)
    record_ensemble(job, chains, row_count, method=method)


def _log_forecast(job: Job, plan: IntegrationPlan, forecast: Forecast, sweep_count: int) -> None:
    """Log the time left after `sweep_count` sweeps, and check the forecast rows' disk space."""
    expected_count = estimate_sweep_count(plan, forecast)
    row_count = compute_ensemble_row_count(plan, expected_count)
    settings = create_ensemble_settings(plan.config)
    stored_count = count_stored_rows(job.run_directory)
    ensemble_sweeps = max(row_count - stored_count, 0) * settings.heatbath_config.sweeps
    ensemble_sweeps += 0 if stored_count else _TYPICAL_THERMALISATION_SWEEPS * len(settings)
    ensemble_passes = ensemble_sweeps * settings.kernel.passes_per_sweep
    # In passes over all of the path's chains, whose rate the pilot measured.
    pass_count = ensemble_passes / len(plan.chain_settings)
    pass_count += (expected_count - max(sweep_count, 0)) * plan.passes_per_sweep
    pass_count += max(-sweep_count, 0) * (1 + WARM_UP_RELAXATIONS * (plan.kernel_name != "hmc"))
    seconds = pass_count / plan.passes_per_sweep * forecast.seconds_per_sweep
    log_message(
        f"The path has {len(plan.pilot_rule.betas)} nodes. About {expected_count:,} sweeps of each "
        f"should give log Z to {forecast.error / expected_count**0.5:.2g}. Expected time: "
        f"{timedelta(seconds=round(seconds))}, excluding compilation."
    )
    if row_count > get_initial_count(job.config):
        check_resources(ResourceEstimate(row_count), job.config, job.run_directory, job.target)
