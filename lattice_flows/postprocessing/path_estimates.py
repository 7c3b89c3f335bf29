"""Combination of log Z from a path with the result of the ensembles at its final β."""

import dataclasses
import math
from collections.abc import Mapping

from gauge.actions import Action
from lattice_flows.analysis.result import Estimate, Result
from lattice_flows.config.sections import PORTABLE_CONTEXT
from lattice_flows.config.theory import Theory
from lattice_flows.postprocessing.annealing import AnnealingEstimator
from lattice_flows.postprocessing.integration import IntegrationEstimator
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.targets.builders import build_action

PathEstimator = IntegrationEstimator | AnnealingEstimator


def create_path_estimator(ensembles: Mapping[str, Ensemble]) -> PathEstimator | None:
    """Return the estimator for the paths of `ensembles`, if any. All must end at the same β."""
    if any(each.annealing_weights for each in ensembles.values()):
        return AnnealingEstimator(ensembles)
    return (
        IntegrationEstimator(ensembles)
        if any(each.integration_data for each in ensembles.values())
        else None
    )


def attach_path_estimate(estimator: PathEstimator, result: Result, action: Action) -> Result:
    """Return `result` with the log Z, curve, details and diagnostics of `estimator`."""
    # Weighted proposals are the forward paths themselves, so their diagnostics are duplicates.
    path_diagnostics = estimator.collect_diagnostics()
    diagnostics = (
        path_diagnostics + result.diagnostics
        if result.ess is None
        else path_diagnostics or result.diagnostics
    )
    details = result.details | estimator.collect_details()
    curve = estimator.compute_curve()
    (start_coupling, _), *_, (_, end) = curve.items()
    result = dataclasses.replace(result, diagnostics=diagnostics, details=details, curve=curve)
    return _attach_difference(estimator, result, start_coupling, end, action)


def add_path_offset(estimator: PathEstimator, result: Result, action: Action) -> Result:
    """Add the path's log Z to `result.log_z_difference`, which is relative to its final β.

    The sum is relative to the path's initial β, and the errors add in quadrature.
    """
    (start_beta, _), *_, (_, end) = estimator.compute_curve().items()
    difference = result.log_z_difference or Estimate(0, 0)
    total = Estimate(end.value + difference.value, math.hypot(end.error, difference.error))
    base_result = dataclasses.replace(
        result,
        log_z_difference=None,
        details={},
        diagnostics=estimator.collect_diagnostics() + result.diagnostics,
    )
    return _attach_difference(estimator, base_result, start_beta, total, action)


def build_reference_action(result: Result, action: Action) -> Action:
    """Return the action to which `result.log_z_difference`, of `action`, is relative."""
    if keys := result.details.get("reference_theory"):
        return build_action(Theory.model_validate(keys))
    return action.replace_beta(result.details["reference_beta"])


def _attach_difference(
    estimator: PathEstimator,
    result: Result,
    start_coupling: float,
    difference: Estimate,
    action: Action,
) -> Result:
    """Return `result` with `difference` from the path's start; as `log_z` if S = 0 there."""
    if not isinstance(estimator, IntegrationEstimator):
        return result.attach_log_z_difference(start_coupling, difference, action)
    if not (start := estimator.start_theory):
        # A path that scales every term starts from S = 0, as does the loop term alone.
        start_action = action if estimator.coupling_name == "beta" else action.loop_action
        return result.attach_log_z_difference(start_coupling, difference, start_action)
    if start.is_action_zero:
        result = result.attach_log_z_difference(0.0, difference, action.loop_action)
    keys = start.model_dump(mode="json", context=PORTABLE_CONTEXT, exclude_none=True)
    details = result.details | {"reference_beta": start.beta, "reference_theory": keys}
    return dataclasses.replace(result, log_z_difference=difference, details=details)
