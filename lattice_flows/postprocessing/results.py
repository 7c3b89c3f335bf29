"""Estimates from the ensembles of one theory."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gauge.exact import exact_values
from gauge.exact_theta import compute_exact_log_z
from gauge.groups import GROUPS
from gauge.observables import charge_names
from lattice_flows.analysis import charge_sectors
from lattice_flows.analysis.components import list_component_names, parse_component_name
from lattice_flows.analysis.quantities import SIGN_WEIGHT_NAME, DerivedQuantity
from lattice_flows.analysis.result import MIN_LOG_Z_ERROR_PER_SITE, Result, Sector
from lattice_flows.analysis.series import Column, map_columns
from lattice_flows.config import TargetConfig, TheoryConfig
from lattice_flows.config.loading import Overrides
from lattice_flows.job import abort_ranks_on_failure
from lattice_flows.postprocessing.chain_replicas import pool_replicas
from lattice_flows.postprocessing.derived_observables import FAMILIES, DerivedObservables
from lattice_flows.postprocessing.description import describe_results
from lattice_flows.postprocessing.measurement_requests import (
    measure_requested_observables,
    select_ranks,
)
from lattice_flows.postprocessing.measurement_store import MeasurementRequest
from lattice_flows.postprocessing.observable_selection import ObservableSelection
from lattice_flows.postprocessing.partial_observables import estimate_all_observables
from lattice_flows.postprocessing.path_estimates import (
    attach_path_estimate,
    build_reference_action,
    create_path_estimator,
)
from lattice_flows.postprocessing.pressure import estimate_pressure
from lattice_flows.postprocessing.replicas import Replicas, Runs, list_runs, open_runs
from lattice_flows.postprocessing.saved_tables import SavedTable, describe_partial_tables
from lattice_flows.postprocessing.user_quantities import UserQuantities
from lattice_flows.runtime.options import Options
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.run_directory import PressureDirectory
from lattice_flows.targets.builders import build_action


def analyze(
    runs: Runs, overrides: Overrides | None = None, options: Options | None = None
) -> Result:
    """Estimate log Z and the observables from the current data of `runs`, pooled as replicas.

    `overrides` of `observables.*` keys add unrecorded observables, which are measured on the stored
    links and saved with the runs. With `options` that is a job of all ranks, and may raise
    `Stopped`.
    """
    runs, ranks = list_runs(runs), select_ranks(options)
    if any(PressureDirectory(run).settings.exists() for run in runs):
        return estimate_pressure(runs, overrides)
    request = measure_requested_observables(runs, overrides, options)
    with abort_ranks_on_failure(ranks):
        return ranks.run_on_root_rank(estimate_runs, runs, overrides, request)


def estimate_runs(
    runs: Runs,
    overrides: Overrides | None = None,
    request: MeasurementRequest | None = None,
    *,
    includes_saved: bool = True,
) -> Result:
    """Return the result of `analyze` without measuring; arguments as for `ObservableSelection`."""
    ensembles = open_runs(runs)
    user_quantities = UserQuantities(ensembles, overrides)

    def estimate_subset(subset: Mapping[str, Ensemble]) -> list[Result]:
        replicas = pool_replicas(subset)
        selection = ObservableSelection(replicas, request, includes_saved=includes_saved)
        return [_analyze_ensembles(subset, replicas, selection, user_quantities)]

    return describe_results(estimate_all_observables(estimate_subset, ensembles), ensembles)[0]


def _analyze_ensembles(
    ensembles: Mapping[str, Ensemble],
    replicas: Replicas,
    selection: ObservableSelection,
    user_quantities: UserQuantities,
) -> Result:
    result = replicas.estimate_result(selection.proposals, selection.derived_quantities)
    config = selection.config
    if isinstance(config, TargetConfig):
        return result
    columns = selection.proposals.observables
    tables = [each.table for each in selection.stored_samples]
    averages_by_name = selection.stored_averages | user_quantities.add_to_averages(
        replicas.build_averages(columns, selection.derived_quantities),
        *(each.averages for each in selection.stored_samples),
    )
    result = dataclasses.replace(
        result,
        observables=result.observables
        | {name: averages.estimate_mean(name) for name, averages in averages_by_name.items()},
        details=result.details | describe_partial_tables(tables),
        sectors=_estimate_sectors(replicas, columns, config, result),
    )
    if estimator := create_path_estimator(ensembles):
        result = attach_path_estimate(estimator, result, build_action(config.theory))
    return attach_exact_values(dataclasses.replace(result, beta=config.theory.beta), config, tables)


def _estimate_sectors(
    replicas: Replicas, columns: Mapping[str, Column], config: TheoryConfig, result: Result
) -> list[Sector]:
    """Return log Z by winding number, if `columns` record it and it is in equilibrium."""
    theory = config.theory
    names = charge_names(GROUPS[theory.group], len(theory.lattice))
    is_recorded = names and columns.keys() - replicas.find_unthermalised_names() >= set(names)
    if not is_recorded or theory.boundary == "open":
        return []
    charges = [columns[name] for name in names]
    if not (twist := theory.twist_fractions.get((0, 1))):
        return _estimate_integer_sectors(replicas, columns, charges, config, result)
    charges = [map_columns(lambda values: np.round(values - twist), each) for each in charges]
    return [
        dataclasses.replace(sector, charge=np.add(sector.charge, twist).tolist())
        for sector in _estimate_integer_sectors(replicas, columns, charges, config, result)
    ]


def _estimate_integer_sectors(
    replicas: Replicas,
    columns: Mapping[str, Column],
    charges: Sequence[Column],
    config: TheoryConfig,
    result: Result,
) -> list[Sector]:
    if result.log_z:
        if not math.isfinite(log_z := result.log_z.value):
            return []
        return charge_sectors.estimate_sectors_from_weights(
            charges,
            replicas.proposals.build_relative_weights(log_z),
            log_z,
            MIN_LOG_Z_ERROR_PER_SITE * config.site_count,
        )
    signs = {name: columns[name] for name in columns.keys() & {SIGN_WEIGHT_NAME}}
    return charge_sectors.estimate_sectors_from_chains(
        charges,
        lambda column: replicas.build_averages({"mean": column, **signs}, {}).estimate_scalar(
            "mean"
        ),
    )


def attach_exact_values(
    result: Result, config: TheoryConfig, tables: Sequence[SavedTable] = ()
) -> Result:
    """Return `result` with `exact` set to the closed forms of its estimates at `result.beta`."""
    if result.theta:
        return _attach_exact_log_z(result, config)
    theory = config.theory.model_copy(update={"beta": result.beta})
    action, config = build_action(theory), config.model_copy(update={"theory": theory})
    observables = config.observables
    exact = exact_values(action, observables.required_loop_sizes, observables.polyakov_distances)
    exact["free_energy_density"] = -exact.get("log_z", math.nan) / config.site_count
    if result.log_z_difference and "log_z" in exact:
        reference_values = exact_values(build_reference_action(result, action))
        exact["log_z_difference"] = exact["log_z"] - reference_values.get("log_z", math.nan)
    derived = DerivedObservables(config).build_quantities(action.beta)
    for name, quantity in derived.items():
        is_analytic = isinstance(quantity, DerivedQuantity) and quantity.is_analytic
        if is_analytic and exact.keys() >= set(quantity.input_names):
            with np.errstate(divide="ignore", invalid="ignore"):
                exact[name] = float(quantity.function(*map(exact.get, quantity.input_names)))  # type: ignore[union-attr]
    for family in FAMILIES:
        for name, values in family.compute_exact_values(config).items():
            exact |= zip(
                list_component_names(name, np.shape(values)), np.ravel(values).tolist(), strict=True
            )
    for table in tables:
        table_values = attach_exact_values(result, table.config).exact.items()
        exact |= (item for item in table_values if parse_component_name(item[0])[0] in table.names)
    known_names = (name for name in result.estimates if math.isfinite(exact.get(name, math.nan)))
    return dataclasses.replace(result, exact={name: exact[name] for name in known_names})


def _attach_exact_log_z(result: Result, config: TheoryConfig) -> Result:
    """Return `result` with the closed forms of its free energies at its θ, if they exist."""
    action = build_action(config.theory)
    log_z = compute_exact_log_z(action.replace_beta(result.beta or 0), result.theta)
    exact = {"log_z": log_z, "free_energy_density": -log_z / config.site_count}
    if result.log_z_difference:
        reference_action = build_reference_action(result, action)
        exact = {"log_z_difference": log_z - compute_exact_log_z(reference_action, 0)}
    return dataclasses.replace(result, exact=exact if math.isfinite(log_z) else {})
