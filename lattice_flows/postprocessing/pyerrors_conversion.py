"""Conversion of sampled and of reweighted estimates to pyerrors' `Obs`."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from lattice_flows.analysis.autocorrelation import estimate_column_mean
from lattice_flows.analysis.components import parse_component_name
from lattice_flows.analysis.diagnostics import Diagnostic
from lattice_flows.analysis.embedding import SparseSeries, embed_on_grid
from lattice_flows.analysis.means import flatten_means
from lattice_flows.analysis.quantities import ChainAverages
from lattice_flows.analysis.result import summarise_proposal_weights
from lattice_flows.analysis.series import Column
from lattice_flows.config.loading import Overrides
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.chain_replicas import pool_replicas
from lattice_flows.postprocessing.linear_parameters import POOLED_KEYS
from lattice_flows.postprocessing.measurement_requests import measure_requested_observables
from lattice_flows.postprocessing.observable_selection import ObservableSelection, select_averages
from lattice_flows.postprocessing.partial_observables import select_recording_runs
from lattice_flows.postprocessing.replica_names import ReplicaLayout, build_replica_layouts
from lattice_flows.postprocessing.replicas import Replicas, Runs, list_runs, open_runs
from lattice_flows.postprocessing.reweighting import build_results
from lattice_flows.postprocessing.reweighting_request import (
    group_runs,
    list_points,
)
from lattice_flows.postprocessing.reweighting_samples import (
    Factors,
    Samples,
)
from lattice_flows.postprocessing.run_reweighter import PointEstimate, RunReweighter
from lattice_flows.postprocessing.user_quantities import UserQuantities

_MIN_PROPOSAL_COUNT = 10


def convert_reweighted(
    runs: Runs,
    name: str,
    request: Mapping[str, list[float]],
    overrides: Overrides,
    factors: Factors,
) -> tuple[Any, list[Diagnostic]]:
    """Return the `Obs` of `name` at the one point of `request`, and its diagnostics."""
    ensembles = select_recording_runs(open_runs(runs, POOLED_KEYS), name)
    point, *others = list_points(request, [each for each, _ in group_runs(ensembles)])
    if others:
        keys = [key for key, value in point.items() if any(each[key] != value for each in others)]
        raise InputError(
            f"to_pyerrors reweights to one point. Give one value of {', '.join(keys)}."
        )
    reweighter = RunReweighter(ensembles, point, UserQuantities(ensembles, overrides), factors)
    (estimate,) = reweighter.estimate_points([point])
    if name in ("log_z", "log_z_difference"):
        return _convert_reweighted_log_z(reweighter, estimate, name)
    component_names, observable_name = estimate.list_components(name), parse_component_name(name)[0]
    samples, (_, averages, *_) = estimate.origins[observable_name]
    means = flatten_means({observable_name: (mean := estimate.estimate_mean(observable_name))})
    column_names = {column for each in component_names for column in averages.get_slopes(each)}
    rows, components = reweighter.estimate_by_row(samples, point, column_names).averages, []
    for each in component_names:
        _require_error(
            each, means[each].error, ensembles, "Choose a nearer point, or more samples."
        )
        series = rows.combine_columns(averages.get_slopes(each))[:]
        obs = _convert_deviations(
            means[each].value, (series - series.mean()) / len(series), samples
        )
        components.append(
            _add_systematic(obs, averages.get_systematic_error(each), each, reweighter.reference)
        )
    diagnostics = reweighter.diagnostics + estimate.collect_diagnostics(observable_name)
    diagnostics += getattr(mean, "diagnostics", ())
    return components[0] if component_names == [name] else np.array(components), diagnostics


def _convert_reweighted_log_z(
    reweighter: RunReweighter, estimate: PointEstimate, name: str
) -> tuple[Any, list[Diagnostic]]:
    (result,), (samples, reweighted) = build_results(reweighter, [estimate]), estimate.primary
    if not (mean := result.estimates.get(name)):
        available_name = "log_z" if result.log_z else "log_z_difference"
        raise InputError(f"These runs give no {name}. Choose {available_name}.")
    _require_error(name, mean.error, reweighter.ensembles, "Choose a nearer point.")
    deviations = reweighter.estimate_by_row(samples, estimate.point, ()).log_z_deviations
    # That of a path to the reference runs, which all points share.
    offset_error = math.sqrt(max(mean.error**2 - reweighted.weights.error**2, 0))
    obs = _convert_deviations(mean.value, deviations, samples)
    return _add_systematic(obs, offset_error, "log_z", reweighter.reference), result.diagnostics


@np.errstate(invalid="ignore")
def _convert_deviations(value: float, deviations: np.ndarray, samples: Samples) -> Any:
    """Return the `Obs` of `value`, whose fluctuation is Σ `deviations` [row of `samples`]."""
    edges = np.cumsum([len(source.log_weight) for source in samples.sources])
    parts = []
    for replicas, part in zip(samples.replicas, np.split(deviations, edges[:-1]), strict=True):
        series = len(part) * part
        stored_error = estimate_column_mean(series).error if samples.is_stored else None
        parts.append(_convert_series(series, replicas, stored_error))
    return sum((part - part.value for part in parts), value)


def convert_sampled(runs: Runs, name: str, overrides: Overrides) -> tuple[Any, list[Diagnostic]]:
    """Return the `Obs` of `name` as `analyze` estimates it, and its diagnostics."""
    request = measure_requested_observables(runs := list_runs(runs), overrides, None)
    ensembles = open_runs(runs)
    replicas, user_quantities = pool_replicas(ensembles), UserQuantities(ensembles, overrides)
    selection = ObservableSelection(replicas, request)
    recorded = replicas.build_averages(
        selection.proposals.observables, selection.derived_quantities
    )
    averages_by_name = dict.fromkeys(recorded.names, recorded)
    stored_replicas = {each.averages: each.replicas for each in selection.stored_samples}
    averages_by_name |= selection.stored_averages
    averages_by_name |= user_quantities.add_to_averages(recorded, *stored_replicas)
    diagnostics = replicas.collect_diagnostics()
    if name == "log_z":
        return _convert_series(_compute_log_z_series(replicas), replicas), diagnostics
    averages = select_averages(averages_by_name, name)
    component_names, replicas = (
        averages.list_components(name),
        stored_replicas.get(averages, replicas),
    )
    components = [
        _convert_scalar(averages, each, replicas, is_stored=averages is not recorded)
        for each in component_names
    ]
    diagnostics += getattr(averages.estimate_mean(parse_component_name(name)[0]), "diagnostics", ())
    return components[0] if component_names == [name] else np.array(components), diagnostics


def _convert_scalar(
    averages: ChainAverages, name: str, replicas: Replicas, *, is_stored: bool
) -> Any:
    """Return the `Obs` of the scalar `name`. `is_stored` means one row per stored configuration."""
    remedy, error = "Raise sample.count.", averages.estimate_scalar(name).error
    if is_stored:
        remedy = (
            f"It is measured on {len(replicas.get_stored_steps())} stored configurations. "
            "Raise sample.count, or lower sample.save_every in a new run."
        )
    _require_error(name, error, replicas.proposals_by_run, remedy)
    series, systematic_error = (
        cast(Column, averages.build_series(name)),
        averages.get_systematic_error(name),
    )
    stored_error = math.sqrt(error**2 - systematic_error**2) if is_stored else None
    obs = _convert_series(series[:], replicas, stored_error)
    return _add_systematic(obs, systematic_error, name, replicas)


def _require_error(name: str, error: float, runs: Iterable[str], remedy: str) -> None:
    if not math.isfinite(error):
        raise InputError(
            f"{name} of {', '.join(runs)} is frozen, noise-dominated, of infinite variance or too "
            f"short a series, and pyerrors would give it a false error. {remedy}"
        )


def _add_systematic(obs: Any, error: float, name: str, replicas: Replicas) -> Any:
    """Return `obs` with the further `error`, which every `Obs` of `name` from `replicas` shares."""
    if error:
        import pyerrors

        obs += error * pyerrors.cov_Obs(0.0, 1.0, f"{name} systematic, seed {replicas.config.seed}")
    obs.gamma_method()
    return obs


def _convert_series(
    series: np.ndarray, replicas: Replicas, stored_error: float | None = None
) -> Any:
    """Return the `Obs` of `series` [step], or [stored configuration] if it has a `stored_error`."""
    layouts, value = build_replica_layouts(replicas), float(series.mean())
    edges = np.cumsum([0, *(each.step_count for each in layouts)])
    if stored_error is None:
        parts = [(each, range(len(each))) for each in np.split(series - value, edges[1:-1])]
        return _build_obs(value, dict(zip(layouts, parts, strict=True)))
    steps = replicas.get_stored_steps()
    boundaries = np.searchsorted(steps, edges)
    sparse = {
        layout: SparseSeries(
            series[start:stop] - value, steps[start:stop] - edge, layout.step_count
        )
        for layout, edge, start, stop in zip(
            layouts, edges, boundaries, boundaries[1:], strict=False
        )
        if start < stop
    }
    parts = embed_on_grid(list(sparse.values()), stored_error)
    return _build_obs(value, dict(zip(sparse, parts, strict=True)))


def _build_obs(value: float, parts: Mapping[ReplicaLayout, tuple[np.ndarray, range]]) -> Any:
    """Build an `Obs` from `parts`: each replica's deviations from `value`, and their steps."""
    with warnings.catch_warnings():
        # pyerrors imports deprecated SciPy modules.
        warnings.simplefilter("ignore", DeprecationWarning)
        import pyerrors

    indices = [
        range(steps.start + layout.first_index, steps.stop + layout.first_index, steps.step)
        for layout, (_, steps) in parts.items()
    ]
    # Without `means`, pyerrors subtracts each replica's mean, which removes the slowest modes.
    obs = value + pyerrors.Obs(
        [deviations for deviations, _ in parts.values()],
        [layout.name for layout in parts],
        indices,
        means=[0.0] * len(parts),
    )
    obs.gamma_method()
    return obs


def _compute_log_z_series(replicas: Replicas) -> np.ndarray:
    """Return the linearisation of log(mean weight), log Z + w / Z − 1, [proposal]."""
    if not replicas.has_absolute_log_z:
        raise InputError(
            "A heat bath gives no log_z for each step. Choose an observable, or a run of a flow."
        )
    proposals = replicas.proposals
    log_z = summarise_proposal_weights(proposals, len(proposals)).log_z
    if len(proposals) < _MIN_PROPOSAL_COUNT or not np.isfinite(log_z):
        raise InputError(
            f"log_z of {', '.join(replicas.proposals_by_run)} has too few finite weights for an "
            "error. Raise sample.count."
        )
    return log_z + (proposals.build_relative_weights(log_z)[:] - 1)
