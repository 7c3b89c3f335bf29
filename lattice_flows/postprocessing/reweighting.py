"""Estimates at other couplings, or with another factor in the weight."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from lattice_flows.analysis.result import Estimate, Result
from lattice_flows.analysis.signs import MEAN_SIGN_NAME
from lattice_flows.config.loading import Overrides
from lattice_flows.postprocessing.derived_observables import DerivedObservables
from lattice_flows.postprocessing.description import describe_distribution, describe_results
from lattice_flows.postprocessing.linear_parameters import (
    POOLED_KEYS,
    replace_parameters,
)
from lattice_flows.postprocessing.partial_observables import estimate_all_observables
from lattice_flows.postprocessing.path_estimates import add_path_offset, create_path_estimator
from lattice_flows.postprocessing.replicas import Runs, open_runs
from lattice_flows.postprocessing.results import attach_exact_values
from lattice_flows.postprocessing.reweighting_request import (
    Values,
    group_runs,
    list_points,
    validate_request,
)
from lattice_flows.postprocessing.reweighting_samples import Factors, LinkFactor, ScalarFactor
from lattice_flows.postprocessing.run_reweighter import PointEstimate, RunReweighter
from lattice_flows.postprocessing.user_quantities import UserQuantities
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.targets.builders import build_action


def reweight(
    runs: Runs,
    betas: Values = None,
    *,
    log_factor: LinkFactor | None = None,
    scalar_log_factor: ScalarFactor | None = None,
    thetas: Values = None,
    overrides: Overrides | None = None,
) -> list[Result]:
    """Return one result for each of `betas`, by default those of `runs`. Check each `trusted`.

    `thetas` are angles θ of the factor exp(iθQ). `overrides` give one value or several to
    `theory.rectangle`, `theory.anisotropy` or `theory.parameters.NAME`, and may name
    `observables.derived`. Every combination is a result, and β varies fastest. The runs may differ
    in any of these parameters; one that is not given takes the runs' values.

    The weight is multiplied by exp(`scalar_log_factor`), a function of arrays of the recorded
    observables, and by exp(`log_factor`), a function of one configuration's links. With
    `log_factor`, only the stored configurations are samples. Heat-bath runs give log Z relative to
    their lowest β without a factor; if a path ends at that β, its log Z is added.
    """
    request = validate_request(betas, thetas, overrides or {})
    ensembles = open_runs(runs, POOLED_KEYS)
    points = list_points(request, [point for point, _ in group_runs(ensembles)])
    user_quantities = UserQuantities(ensembles, overrides)
    factors = Factors(log_factor, scalar_log_factor)

    def estimate_results(subset: Mapping[str, Ensemble]) -> list[Result]:
        reweighter = RunReweighter(subset, points[0], user_quantities, factors)
        return build_results(reweighter, reweighter.estimate_points(points))

    return describe_results(estimate_all_observables(estimate_results, ensembles), ensembles)


def build_results(reweighter: RunReweighter, estimates: Iterable[PointEstimate]) -> list[Result]:
    """Return the result of each of `estimates`, which are from `reweighter`."""
    chains = [each.chain for each in reweighter.ensembles.values()]
    acceptance = sum(len(each) * each.compute_acceptance() for each in chains) / sum(
        map(len, chains)
    )
    results = [
        Result.from_weights(
            each.primary[1].weights,
            reweighter.config.site_count,
            acceptance=acceptance,
            observables={name: each.estimate_mean(name) for name in each.origins},
            diagnostics=reweighter.diagnostics + each.diagnostics,
            beta=each.point["beta"],
            parameters={key: value for key, value in each.point.items() if key != "beta"},
        )
        for each in estimates
    ]
    if not reweighter.reference.has_absolute_log_z:
        results = _convert_to_differences(reweighter, results)
    # A factor changes the theory, so the closed forms do not apply.
    if any(reweighter.factors):
        return results
    return [_attach_exact_values(reweighter, result) for result in results]


def _attach_exact_values(reweighter: RunReweighter, result: Result) -> Result:
    update = {"theory": replace_parameters(reweighter.config.theory, result.parameters)}
    tables = [
        dataclasses.replace(table, config=table.config.model_copy(update=update))
        for table in reweighter.tables
    ]
    return attach_exact_values(result, reweighter.config.model_copy(update=update), tables)


def _convert_to_differences(reweighter: RunReweighter, results: list[Result]) -> list[Result]:
    """Return `results` with log Z relative to the reference runs, or to the start of their path."""
    theory, offset = reweighter.config.theory, _estimate_log_mean_sign(reweighter)
    results = [_convert_to_difference(result, theory.beta, offset) for result in results]
    if estimator := create_path_estimator(
        {name: reweighter.ensembles[name] for name in reweighter.reference.proposals_by_run}
    ):
        action = build_action(theory)
        results = [add_path_offset(estimator, result, action) for result in results]
    first = results[0]
    if not (first.log_z_difference and first.parameters.keys() - {"theta"}):
        return results
    keys = describe_distribution(reweighter.config, first.details["reference_beta"])["theory"]
    details = {"reference_theory": keys} | first.details
    return [dataclasses.replace(each, details=details) for each in results]


def _estimate_log_mean_sign(reweighter: RunReweighter) -> Estimate:
    config, replicas = reweighter.config, reweighter.reference
    columns = DerivedObservables(config).build_columns(replicas.proposals.observables)
    averages = replicas.build_averages(columns, {})
    if not (config.theory.fermions and MEAN_SIGN_NAME in averages.names):
        return Estimate(0, 0)
    mean = averages.estimate_scalar(MEAN_SIGN_NAME)
    with np.errstate(all="ignore"):
        return Estimate(float(np.log(mean.value)), float(np.fmax(mean.error, 0) / mean.value))


def _convert_to_difference(result: Result, reference_beta: float, offset: Estimate) -> Result:
    """`offset` is log ⟨sign⟩ at `reference_beta`, whose chains sample the modulus of the weight."""
    log_z = result.log_z or Estimate(math.nan, math.nan)
    return dataclasses.replace(
        result,
        log_z=None,
        free_energy_density=None,
        acceptance=None,
        log_z_difference=Estimate(
            log_z.value - offset.value, math.hypot(log_z.error, offset.error)
        ),
        details={"reference_beta": reference_beta},
    )
