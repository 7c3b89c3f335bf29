"""The sweep count of an integration, and the row count of the ensemble at its end.

The criteria are evaluated only at fixed sweep counts, so a resumed run equals an uninterrupted one.
"""

import math
from typing import NamedTuple

from lattice_flows.config.sections import MAX_PROPOSALS
from lattice_flows.errors import InputError
from lattice_flows.sampling.chains.settings import create_ensemble_settings
from lattice_flows.sampling.integration_plan import IntegrationPlan
from lattice_flows.sampling.stopping_criteria import PILOT_ROW_COUNT
from lattice_flows.storage.integration_data import IntegrationData

MIN_SWEEP_COUNT = 64
MAX_SYSTEMATIC_ERROR_FRACTION = 0.9
"""A target error is out of reach if the systematic error exceeds this fraction of it."""
_MIN_PASS_COUNT = 256
# An untrusted or too coarse path is extended up to this many passes, or this fraction of the
# expected sweep count, whichever is larger.
_RETRY_PASS_COUNT, _RETRY_FORECAST_FRACTION = 4096, 0.25
# With a target error, the ratio of the ensemble's link updates to the path's.
_ENSEMBLE_COST_FRACTION = 1 / 16


class Forecast(NamedTuple):
    """The statistical error and the cost of an integration, as measured by a pilot."""

    error: float
    """The error of log Z times the square root of the sweep count per chain."""
    seconds_per_sweep: float


def round_up_sweep_count(plan: IntegrationPlan, sweep_count: float) -> int:
    """Return the first count >= `sweep_count` at which the criteria are evaluated: 8 per octave."""
    sweep_count = math.ceil(
        max(sweep_count, MIN_SWEEP_COUNT, _MIN_PASS_COUNT / plan.passes_per_sweep)
    )
    step = 1 << sweep_count.bit_length() - 4
    return -(-sweep_count // step) * step


def compute_sweep_count(plan: IntegrationPlan) -> int:
    """Return the sweep count that makes as many link updates as `sample.count` measurements."""
    return round_up_sweep_count(
        plan, (plan.config.sample.count or 0) / _compute_rows_per_sweep(plan)
    )


def estimate_sweep_count(plan: IntegrationPlan, forecast: Forecast) -> int:
    """Return the expected sweep count: (forecast.error / target_error)² if there is a target."""
    sample = plan.config.sample
    if sample.target_error is None:
        return compute_sweep_count(plan)
    sweep_count = min(forecast.error / sample.target_error, 1e100) ** 2
    if sweep_count * len(plan.chain_settings) > MAX_PROPOSALS:
        raise InputError(
            f"sample.target_error = {sample.target_error:g} is out of reach: it needs "
            f"{sweep_count * len(plan.chain_settings):.0e} sweeps, and the limit is "
            f"{MAX_PROPOSALS:.0e}. Raise it."
        )
    return round_up_sweep_count(plan, sweep_count)


def compute_ensemble_row_count(plan: IntegrationPlan, sweep_count: int) -> int:
    """Return the row count of the ensemble after an integration of `sweep_count` sweeps."""
    row_count = math.ceil(_ENSEMBLE_COST_FRACTION * sweep_count * _compute_rows_per_sweep(plan))
    return plan.config.sample.count or max(row_count, PILOT_ROW_COUNT)


def is_integration_complete(
    plan: IntegrationPlan, expected_sweep_count: int, data: IntegrationData
) -> bool:
    """Return whether `data` meets the count or the target error, or is untrusted after retries.

    Raise `InputError` if the quadrature error alone prevents the target error.
    """
    target_error = plan.config.sample.target_error
    if target_error is None:
        return data.sweep_count >= expected_sweep_count
    integral = data.integral
    can_retry = data.sweep_count < max(
        _RETRY_PASS_COUNT / plan.passes_per_sweep, _RETRY_FORECAST_FRACTION * expected_sweep_count
    )
    if integral.diagnostics:
        return not can_retry
    error, quadrature_error = integral.errors[-1], integral.quadrature_error
    if (
        not can_retry
        and error > target_error
        and quadrature_error
        > max(MAX_SYSTEMATIC_ERROR_FRACTION * target_error, error / math.sqrt(2))
    ):
        raise InputError(
            f"sample.target_error = {target_error:g} is out of reach: the path's "
            f"{len(data.rule.betas)} nodes, in {plan.config.heatbath.precision}, leave a "
            f"systematic error of {quadrature_error:.2g}. Raise it, or in a new run raise "
            "path.nodes and use float64."
        )
    return bool(error <= target_error)


def _compute_rows_per_sweep(plan: IntegrationPlan) -> float:
    """Return the ensemble rows that cost as many link updates as one sweep of the path's chains."""
    passes_per_row = create_ensemble_settings(plan.config).kernel.passes_per_sweep
    passes_per_row *= plan.config.heatbath.sweeps
    return len(plan.chain_settings) * plan.passes_per_sweep / passes_per_row
