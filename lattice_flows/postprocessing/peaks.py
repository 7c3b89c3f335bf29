"""The maximum of a reweighted observable along one parameter."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lattice_flows.analysis.autocorrelation import ChainMean
from lattice_flows.analysis.components import parse_component_name
from lattice_flows.analysis.maxima import CurvePoint, build_grid, locate_maximum
from lattice_flows.analysis.peak import Peak
from lattice_flows.analysis.result import Result
from lattice_flows.config.loading import Overrides
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.description import describe_results
from lattice_flows.postprocessing.linear_parameters import POOLED_KEYS, Point, get_limits
from lattice_flows.postprocessing.partial_observables import select_recording_runs
from lattice_flows.postprocessing.replicas import Runs, get_distribution_keys, list_runs, open_runs
from lattice_flows.postprocessing.reweighting_request import (
    Values,
    group_runs,
    list_points,
    validate_request,
)
from lattice_flows.postprocessing.reweighting_samples import Factors
from lattice_flows.postprocessing.run_reweighter import RunReweighter
from lattice_flows.postprocessing.user_quantities import UserQuantities
from lattice_flows.storage.ensemble import Ensemble

# In units of 1 / σ(∂S/∂parameter). About there, the overlap of 10⁷ samples ends.
_MAX_REACH = 2.5
_DIFFERENCE_STEP = 1e-6


def find_peaks(
    runs: Runs,
    name: str,
    betas: Values = None,
    *,
    thetas: Values = None,
    overrides: Overrides | None = None,
) -> list[Peak]:
    """Return the maximum of the observable `name` for each lattice of `runs`. Check `trusted`.

    The other arguments are those of `reweight`. A parameter with one value is fixed. The search is
    along the one that has several, from the lowest to the highest; by default, it is along the one
    in which the runs differ, between their values. For one run, it covers the overlap in β.
    """
    request = validate_request(betas, thetas, overrides or {})
    runs_by_lattice = defaultdict(list)
    for run in list_runs(runs):
        runs_by_lattice[get_distribution_keys(Ensemble(run).config).get("theory.lattice")].append(
            run
        )
    groups = [open_runs(each, POOLED_KEYS) for each in runs_by_lattice.values() or [[]]]
    peaks = [
        _find_peak(select_recording_runs(ensembles, name), name, request, overrides)
        for ensembles in groups
    ]
    return sorted(peaks, key=lambda peak: math.prod(peak.lattice))


def _find_peak(
    ensembles: Mapping[str, Ensemble],
    name: str,
    request: Mapping[str, list[float]],
    overrides: Overrides | None,
) -> Peak:
    sampled_points = [point for point, _ in group_runs(ensembles)]
    key = _select_axis(request, sampled_points)
    origin = list_points({each: values[:1] for each, values in request.items()}, sampled_points)[0]
    reweighter = RunReweighter(ensembles, origin, UserQuantities(ensembles, overrides), Factors())
    observable_diagnostics = {}

    def estimate_curve(abscissae: np.ndarray) -> Iterator[CurvePoint]:
        for estimate in reweighter.estimate_points(
            [{**origin, key: x} for x in abscissae.tolist()]
        ):
            if len(component_names := estimate.list_components(name)) > 1:
                raise InputError(f"{name} is an array. Choose one component, such as {name}[1].")
            (scalar_name,), abscissa = component_names, estimate.point[key]
            observable_name = parse_component_name(name)[0]
            averages = estimate.origins[observable_name][1].averages
            mean, series = averages.estimate_scalar(scalar_name), averages.build_series(scalar_name)
            observable_diagnostics[abscissa] = getattr(
                averages.estimate_mean(observable_name), "diagnostics", ()
            )
            yield CurvePoint(
                abscissa,
                mean.value,
                mean.error,
                np.full(1, math.nan) if series is None else series[:],
                estimate.collect_diagnostics(observable_name),
            )

    nodes = _list_nodes(reweighter, origin, key, request.get(key))
    position, height, curve, diagnostics = locate_maximum(estimate_curve, build_grid(nodes), key)
    nearest = min(observable_diagnostics, key=lambda abscissa: abs(abscissa - position.value))
    point = {**origin, key: position.value}
    result = Result(
        samples=sum(len(each.chain) for each in ensembles.values()),
        observables={
            f"{name}_peak_{part}": ChainMean(each.value, each.error, math.nan)
            for part, each in (("position", position), ("height", height))
        },
        diagnostics=[*reweighter.diagnostics, *diagnostics, *observable_diagnostics[nearest]],
        beta=point.pop("beta"),
        parameters=point,
    )
    table = [each[:3] if each.is_valid else (each.abscissa, math.nan, math.nan) for each in curve]
    return Peak(
        name, key, position, height, np.array(table), *describe_results([result], ensembles)
    )


def _select_axis(request: Mapping[str, list[float]], sampled_points: Sequence[Point]) -> str:
    """Return the one key that has several requested values, or none and several sampled ones."""
    values = {key: [point[key] for point in sampled_points] for key in sampled_points[0]}
    keys = [key for key, each in {**values, **request}.items() if len(set(each)) > 1]
    if len(keys) > 1:
        raise InputError(
            f"A peak is located along one parameter, and {' and '.join(keys)} both vary. Give "
            "one value to all but one of them, with --beta, --theta or --set."
        )
    if not keys and "beta" in request:
        raise InputError(
            f"A peak needs a range, and beta = {request['beta'][0]:g} is one value. Give both "
            "ends of the range, or omit --beta."
        )
    return keys[0] if keys else "beta"


def _list_nodes(
    reweighter: RunReweighter, origin: Point, key: str, requested: list[float] | None
) -> list[float]:
    """Return the ends of the range of `key`, and the runs' values and outer reach within it."""
    if key == "theta" and requested:
        return [min(requested), max(requested)]
    sampled = [point[key] for point in reweighter.sampled_points]
    first, second = (
        reweighter.action.compute_couplings({**origin, key: origin[key] + step})
        for step in (0, _DIFFERENCE_STEP)
    )
    slopes = (second - first) / _DIFFERENCE_STEP
    width = min(np.std(slopes @ source.solver_energies) for source in reweighter.sources)
    reach = _MAX_REACH / (float(width) or 1)
    outer = [min(sampled) - reach, max(sampled) + reach]
    ends = np.clip(requested or (sampled if len(set(sampled)) > 1 else outer), *get_limits(key))
    return np.clip([*sampled, *outer, ends.min(), ends.max()], ends.min(), ends.max()).tolist()
