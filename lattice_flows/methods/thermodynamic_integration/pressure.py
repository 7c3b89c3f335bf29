"""The pressure: one integration whose chains are those of two lattices at the same nodes."""

from datetime import timedelta
from typing import cast

from lattice_flows.analysis.integration.pressure_allocation import allocate_sweeps
from lattice_flows.analysis.integration.quadrature import QuadratureRule
from lattice_flows.config import TheoryConfig
from lattice_flows.config.pressure_planning import list_lattice_configs
from lattice_flows.errors import InputError
from lattice_flows.job import Job
from lattice_flows.methods.thermodynamic_integration.stage import IntegrationStage
from lattice_flows.runtime.progress import log_message
from lattice_flows.sampling.chains.chain_states import ChainSettings
from lattice_flows.sampling.chains.joint_chains import JointChains
from lattice_flows.sampling.integration_criteria import (
    MAX_SYSTEMATIC_ERROR_FRACTION,
    Forecast,
    estimate_sweep_count,
)
from lattice_flows.sampling.integration_plan import IntegrationPlan
from lattice_flows.sampling.resource_checks import ResourceEstimate
from lattice_flows.storage.pressure_data import PressureData, create_lattice_pair


def estimate_resources(config: TheoryConfig) -> ResourceEstimate:
    """Return the requirements of the chains of both lattices. There is no ensemble."""
    return ResourceEstimate(0, [("path.nodes", each) for each in _list_settings(config).values()])


def run_job(job: Job) -> None:
    """Allocate the nodes and sweeps by the pilots, then measure until the criteria are met."""
    plan = IntegrationPlan(cast(TheoryConfig, job.config))
    stage = PressureStage(job, plan)
    forecast = stage.run_pilots()
    expected_count = estimate_sweep_count(plan, forecast)
    if (remaining_count := expected_count - stage.measured_sweep_count) > 0:
        seconds = round(remaining_count * forecast.seconds_per_sweep)
        log_message(
            f"About {expected_count:,} sweeps of each of {len(plan.pilot_rule.betas)} nodes should "
            f"give the pressure to {forecast.error / expected_count**0.5:.2g}. Expected time: "
            f"{timedelta(seconds=seconds)}."
        )
    stage.extend_measurements()
    job.ranks.run_on_root_rank(stage.require_reachable_target)
    stage.extend_measurements(expected_count)


class PressureStage(IntegrationStage):
    """An integration whose error, nodes and stopping criteria are those of p/T^D."""

    _chains: JointChains

    def require_reachable_target(self) -> None:
        """Raise `InputError` if the extrapolation, made for a larger error, prevents the target."""
        target_error, integral = self._plan.config.sample.target_error, self._data.integral
        if not target_error or integral.diagnostics:
            return
        if integral.extrapolation_error > MAX_SYSTEMATIC_ERROR_FRACTION * target_error:
            raise InputError(
                f"sample.target_error = {target_error:g} is out of reach: this run's nodes start "
                f"at beta = {integral.betas[0]:g}, and the extrapolation below has a systematic "
                f"error of {integral.extrapolation_error:.2g}. Start a new run with this target, "
                "or with pressure.extrapolate = false."
            )

    @property
    def _data(self) -> PressureData:
        return PressureData.from_data(super()._data, self._plan.config, self._chains.sweep_factors)

    def _open_chains(self) -> JointChains:
        job = self._job
        settings = _list_settings(self._plan.config)
        return JointChains(settings, job.ranks, job.run_directory.path_chains)

    def _evaluate_pilot(self, seconds_per_sweep: float) -> tuple[QuadratureRule, Forecast]:
        config, chains = self._plan.config, self._chains
        pair = create_lattice_pair(config)
        # The leading order of the strong-coupling series is that of Wilson's action.
        can_extrapolate = config.pressure.extrapolate and not config.theory.is_improved
        rule, sweep_factors, error = self._job.ranks.run_on_root_rank(
            allocate_sweeps,
            pair,
            self._rule,
            self._state.rows,
            chains.sweep_factors,
            self._predict_error if can_extrapolate and not self._rule.betas[0] else None,
        )
        cost_ratio = (sweep_factors @ pair.site_counts) / (chains.sweep_factors @ pair.site_counts)
        chains.sweep_factors = sweep_factors
        return rule, Forecast(error, float(seconds_per_sweep * cost_ratio))

    def _predict_error(self, error: float) -> float:
        """Return the error at the end of the run, if it is `error` after one sweep."""
        return error / estimate_sweep_count(self._plan, Forecast(error, 0)) ** 0.5


def _list_settings(config: TheoryConfig) -> dict[str, ChainSettings]:
    lattice_configs = list_lattice_configs(config).items()
    return {name: IntegrationPlan(each).chain_settings for name, each in lattice_configs}
