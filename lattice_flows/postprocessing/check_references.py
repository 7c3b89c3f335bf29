"""The reference data of `check`: heat-bath runs, or other codes' gauge files."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from gauge import compiler
from gauge.actions import Symmetry
from gauge.formats import COLOURS
from gauge.lattice import from_stored
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.multiple_chains import ChainLayout, select_monitored_names
from lattice_flows.analysis.quantities import ChainAverages
from lattice_flows.analysis.result import Result
from lattice_flows.config import TheoryConfig
from lattice_flows.config.theory import Theory
from lattice_flows.errors import InputError
from lattice_flows.models.model import Model
from lattice_flows.postprocessing.chain_replicas import ChainReplicas, find_unthermalised_columns
from lattice_flows.postprocessing.derived_observables import DerivedObservables
from lattice_flows.postprocessing.gauge_files import measure, read_gauge_file
from lattice_flows.postprocessing.replicas import (
    get_distribution_keys,
    open_runs,
)
from lattice_flows.postprocessing.results import estimate_runs
from lattice_flows.postprocessing.stored_measurements import evaluate_batches
from lattice_flows.runtime.progress import track_progress
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.field_files import list_field_files
from lattice_flows.storage.run_directory import PathArgument
from lattice_flows.targets.builders import build_action, build_target
from lattice_flows.targets.target import GaugeTarget, MeasurementFunction
from lattice_flows.targets.user_functions import find_edited_functions

# Links per model call. The layers' activations need many times the memory of the links.
_LINKS_PER_BATCH = 1 << 15


class CheckReference(NamedTuple):
    """Estimates from reference configurations, and their weights under the checked model."""

    result: Result
    log_weights: np.ndarray
    """-S - log q, [configuration]."""
    chain_layout: ChainLayout
    """The partition of `log_weights` into chains."""


def build_reference_from_runs(
    runs: Sequence[PathArgument], flow_ensemble: Ensemble, model: Model
) -> CheckReference:
    """Analyse the heat-bath `runs`, and evaluate `model` on their stored configurations.

    Raise `InputError` unless they sample the theory of `flow_ensemble` and store links.
    """
    ensembles, expected = open_runs(runs), get_distribution_keys(flow_ensemble.config)
    for run, ensemble in ensembles.items():
        actual = get_distribution_keys(ensemble.config)
        differences = [key for key in expected if expected[key] != actual.get(key)]
        differences += find_edited_functions(
            flow_ensemble.attributes["functions"], ensemble.attributes["functions"]
        )
        for is_invalid, cause in (
            (not ensemble.chain_count, "is not a heat bath or HMC run"),
            (differences, f"differs from the run in {', '.join(differences)}"),
            (not len(ensemble.steps), "stores no links, since sample.save_every = 0"),
        ):
            if is_invalid:
                raise InputError(
                    f"--against {run}: it {cause}. Give another run, or omit --against."
                )
    replicas = ChainReplicas(ensembles)
    fields = (field for each in replicas.ensembles for field in each.configurations)
    field_count = sum(len(each.steps) for each in replicas.ensembles)
    assert isinstance(flow_ensemble.config, TheoryConfig)
    measured = _evaluate_configurations(
        flow_ensemble.config.theory, _measure_nothing, model, fields, field_count
    )
    log_weights = replicas.sort_by_step(measured["log_weight"])
    result = estimate_runs(runs, includes_saved=False)
    return CheckReference(result, log_weights, replicas.build_stored_chain_layout())


def build_reference_from_files(
    paths: Sequence[PathArgument], config: TheoryConfig, model: Model
) -> CheckReference:
    """Measure the observables of `config`, and evaluate `model`, on the gauge files at `paths`.

    Files with one ensemble id form one chain, in the order given; a directory's files are sorted by
    the numbers in their names.
    """
    group, lattice, chains = config.theory.group, config.theory.lattice, defaultdict(list)
    remedy = f"--against needs the run's theory, and the run has {group} on {list(lattice)}."
    for path in paths:
        for file_path in _list_gauge_files(Path(path)):
            if group not in COLOURS or len(lattice) != 4:
                raise InputError(
                    f"--against {file_path}: it contains 4D {measure(file_path).group}, and the "
                    f"run has {len(lattice)}D {group}. Give a heat-bath run, or omit --against."
                )
            file = read_gauge_file(file_path, group, lattice, remedy)
            chains[file.ensemble_id].append(file)
    files = [file for chain in chains.values() for file in chain]
    fields = (file.links() for file in files)
    with jax.enable_x64(True):
        target = cast(GaugeTarget, build_target(config))
    columns = _evaluate_configurations(
        config.theory, target.measure_observables, model, fields, len(files)
    )
    log_weights = columns.pop("log_weight")
    lengths = np.array([len(chain) for chain in chains.values()])
    has_centre_symmetry = target.theory.has_symmetry(Symmetry.CENTRE)
    layout = ChainLayout(lengths, np.zeros(len(chains), bool))
    derived, unthermalised_names = (
        DerivedObservables.from_columns(config, columns),
        find_unthermalised_columns(columns, layout, has_centre_symmetry),
    )
    quantities = derived.build_quantities(config.theory.beta)
    averages = ChainAverages(
        derived.build_columns(columns), quantities, layout.estimate_mean, unthermalised_names
    )
    monitored_names = select_monitored_names(unthermalised_names, has_centre_symmetry)
    diagnostic = Diagnostic(
        DiagnosticCode.NOT_THERMALISED,
        f"The files drift, hardly move or disagree between chains in {', '.join(monitored_names)}. "
        "Omit the early files, or give longer chains.",
    )
    result = Result(
        method="files",
        details={"chains": len(chains)},
        samples=len(files),
        observables={name: averages.estimate_mean(name) for name in averages.names},
        diagnostics=[diagnostic] if monitored_names else [],
        beta=config.theory.beta,
    )
    return CheckReference(result, log_weights, layout)


def _list_gauge_files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    if not (files := list_field_files(path)):
        raise InputError(
            f"--against {path}: it contains no gauge files. Give heat-bath runs, gauge files, or "
            "the directories that directly contain them."
        )
    return list(map(Path, files))


def _measure_nothing(_: Any) -> dict[str, Array]:
    return {}


def _evaluate_configurations(
    theory: Theory,
    measure: MeasurementFunction,
    model: Model,
    fields: Iterable[np.ndarray],
    field_count: int,
) -> dict[str, np.ndarray]:
    """Return `log_weight` and measurements, each [field], of `fields` in the stored layout."""
    action, fields = build_action(theory), iter(fields)
    batch_size = max(1, _LINKS_PER_BATCH // action.link_count)

    def iterate_batches() -> Iterator[np.ndarray]:
        with track_progress("weigh", 0, field_count) as update_progress:
            for start in range(0, field_count, batch_size):
                yield np.stack(list(islice(fields, batch_size)))
                update_progress(min(start + batch_size, field_count), "configurations")

    target = GaugeTarget(action, measure)
    evaluate_batch = _compile_evaluation(jax.tree.structure(target))
    with jax.enable_x64(True):
        evaluate_model = functools.partial(evaluate_batch, jax.device_put(model), target)
        return evaluate_batches(evaluate_model, iterate_batches(), batch_size)


@functools.lru_cache(maxsize=8)
def _compile_evaluation(target_structure: Any) -> Callable[..., dict[str, Array]]:
    """`target_structure` is only the cache key: one program serves every β."""

    def evaluate_batch(model: Model, target: GaugeTarget, stored: Array) -> dict[str, Array]:
        links = compiler.insert_fusion_barrier(from_stored(target.theory.group, stored))
        log_q = target.adapt_model(model).compute_log_q(links)
        return target.measure_observables(links) | {
            "log_weight": -target.compute_action(links) - log_q
        }

    return compiler.compile_function(evaluate_batch)
