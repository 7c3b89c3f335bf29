"""Observables that only some of the given runs recorded."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping

from lattice_flows.analysis.components import parse_component_name
from lattice_flows.analysis.quantities import UNDEFINED_MEAN, ChainAverages
from lattice_flows.analysis.result import Result
from lattice_flows.config import TheoryConfig
from lattice_flows.postprocessing.derived_observables import DerivedObservables
from lattice_flows.storage.ensemble import Ensemble

Estimator = Callable[[Mapping[str, Ensemble]], list[Result]]


def estimate_all_observables(
    estimate: Estimator, ensembles: Mapping[str, Ensemble]
) -> list[Result]:
    """Return `estimate(ensembles)`, with each missing observable from the runs that have it.

    Such an observable is undefined if the full result is trusted and that of those runs is not.
    """
    results = estimate(ensembles)
    runs_by_name = defaultdict(list)
    for run, ensemble in ensembles.items():
        for name in _list_observables(ensemble):
            runs_by_name[name].append(run)
    names_by_subset = defaultdict(list)
    for name, runs in runs_by_name.items():
        if name not in results[0].observables and len(runs) < len(ensembles):
            names_by_subset[tuple(runs)].append(name)
    for subset, names in names_by_subset.items():
        partial_results = estimate({run: ensembles[run] for run in subset})
        results = [
            _add_observables(result, partial, dict.fromkeys(names, subset))
            for result, partial in zip(results, partial_results, strict=True)
        ]
    return [result.attach_observable_diagnostics() for result in results]


def select_recording_runs(ensembles: Mapping[str, Ensemble], name: str) -> Mapping[str, Ensemble]:
    """Return the `ensembles` that recorded the observable or component `name`; all if none did."""
    observable_name = parse_component_name(name)[0]
    runs = {
        run: each for run, each in ensembles.items() if observable_name in _list_observables(each)
    }
    return runs or ensembles


def _list_observables(ensemble: Ensemble) -> list[str]:
    columns = ensemble.flat_proposals.observables
    if not isinstance(config := ensemble.config, TheoryConfig):
        return ChainAverages(columns, {}).names
    derived = DerivedObservables(config)
    return ChainAverages(
        derived.build_columns(columns), derived.build_quantities(config.theory.beta)
    ).names


def _add_observables(
    result: Result, partial: Result, runs_by_name: Mapping[str, tuple[str, ...]]
) -> Result:
    is_usable = partial.trusted or not result.trusted
    observables = {
        name: mean if is_usable else UNDEFINED_MEAN
        for name, mean in partial.observables.items()
        if name in runs_by_name
    }
    return dataclasses.replace(
        result,
        observables=result.observables | observables,
        exact=result.exact
        | {
            name: each
            for name, each in partial.exact.items()
            if parse_component_name(name)[0] in runs_by_name
        },
        observable_runs=result.observable_runs
        | {name: list(runs) for name, runs in runs_by_name.items()},
    )
