"""Pooling of runs that are independent and sample the same distribution."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from lattice_flows.analysis.bidirectional import MORE_STEPS_REMEDY
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode, prefix_diagnostics
from lattice_flows.analysis.missed_mass import MISSED_MASS, MODE_SEARCH, diagnose_missed_mass
from lattice_flows.analysis.quantities import ChainAverages, Definitions, ImportanceAverages
from lattice_flows.analysis.result import (
    Result,
    are_inconsistent,
    diagnose_replicas,
    estimate_from_proposals,
    summarise_proposal_weights,
)
from lattice_flows.analysis.series import Column, Proposals, concatenate_replicas
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.observables import Observables
from lattice_flows.config.remedies import create_no_samples_error, get_sampling_command
from lattice_flows.config.sections import RESERVED_NAMES
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.fermion_observables import find_divergent_names
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.run_directory import PathArgument
from lattice_flows.storage.scan_directory import expand_scan_directories
from lattice_flows.targets.measurements import get_measurement_settings
from lattice_flows.targets.user_functions import find_edited_functions

Runs = PathArgument | Iterable[PathArgument]


def list_runs(runs: Runs) -> list[PathArgument]:
    """Return `runs`, which is one path or several, as a list. A scan stands for its points."""
    return expand_scan_directories([runs] if isinstance(runs, str | os.PathLike) else runs)


def open_runs(runs: Runs, ignored_keys: Collection[str] = ()) -> dict[str, Ensemble]:
    """Return the ensembles of `runs`, keyed by path.

    Raise `InputError` if a run is empty, two share a seed, or their distributions differ in a
    config key outside `ignored_keys`.
    """
    ensembles_by_run: dict[str, Ensemble] = {}
    runs_by_seed: dict[int, PathArgument] = {}
    for run in list_runs(runs):
        ensemble = Ensemble(run)
        if not len(ensemble.chain):
            raise create_no_samples_error(run, ensemble.method == "heatbath")
        first_run = next(iter(ensembles_by_run), str(run))
        if bool(ensemble.chain_count) != bool(
            ensembles_by_run.get(first_run, ensemble).chain_count
        ):
            raise InputError(
                f"Of {first_run} and {run}, one is a heat bath and the other is not. Give runs "
                "of one kind; `lattice-flows check` compares the two."
            )
        expected = get_distribution_keys(ensembles_by_run.get(first_run, ensemble).config)
        actual = get_distribution_keys(ensemble.config)
        for key in sorted((expected.keys() | actual.keys()) - set(ignored_keys)):
            if expected.get(key) != actual.get(key):
                raise InputError(
                    f"{key} is {expected.get(key, 'unset')} in {first_run} but "
                    f"{actual.get(key, 'unset')} in {run}. Give runs of one theory; a pattern such "
                    "as DIR/*lattice=8x8 selects points of a scan. `lattice-flows reweight` "
                    "combines runs that differ in theory.beta or another linear parameter."
                )
        for other_run, other_ensemble in ensembles_by_run.items():
            if names := find_edited_functions(
                other_ensemble.attributes["functions"], ensemble.attributes["functions"]
            ):
                raise InputError(
                    f"{other_run} and {run} were sampled with different versions of {names[0]}. "
                    "Give runs of one theory."
                )
            _require_same_measurements(other_run, other_ensemble.config, run, ensemble.config)
        if (seed := ensemble.config.seed) in runs_by_seed:
            command = get_sampling_command(ensemble.method)
            raise InputError(
                f"{runs_by_seed[seed]} and {run} both have seed = {seed}, so they "
                "share a random stream and are not independent. Omit one, or resample it with "
                f"`lattice-flows {command} --out OTHER --set seed=N`."
            )
        ensembles_by_run[str(run)], runs_by_seed[seed] = ensemble, run
    if not ensembles_by_run:
        raise InputError("No run was given. Give one or more run directories created by --out.")
    return ensembles_by_run


def _require_same_measurements(
    first_run: PathArgument, first: Config, second_run: PathArgument, second: Config
) -> None:
    """Raise `InputError` if a column that both configs record has two meanings."""
    if not (isinstance(first, TheoryConfig) and isinstance(second, TheoryConfig)):
        return
    if first.observables == second.observables:
        return
    second_settings = get_measurement_settings(second)
    for name, settings in get_measurement_settings(first).items():
        for key, value in second_settings.get(name, {}).items():
            if value != settings[key]:
                raise InputError(
                    f"observables.{key} is {settings[key]} in {first_run} but {value} in "
                    f"{second_run}, so their columns {name} differ in meaning. Analyse each alone."
                )


class Replicas:
    """The concatenated `proposals` and `chain` of `ensembles` of one theory or target."""

    has_absolute_log_z = True
    """Whether the weights are normalised, so that their mean estimates Z."""

    def __init__(self, ensembles: Mapping[str, Ensemble]) -> None:
        self.ensembles = list(ensembles.values())
        self.config = merge_configs([each.config for each in self.ensembles])
        self.proposals_by_run = {
            name: self.get_run_proposals(each) for name, each in ensembles.items()
        }
        self.proposals, self.chain = concatenate_replicas(
            [(self.proposals_by_run[name], each.chain) for name, each in ensembles.items()]
        )
        self.step_offsets = np.cumsum([0, *(len(each.chain) for each in self.ensembles[:-1])])

    def get_run_proposals(self, ensemble: Ensemble) -> Proposals:
        """Return the proposals of `ensemble`, with the names and row order used for pooling."""
        # Format 1 allowed an observable with the name of a built-in estimate.
        observables = {
            f"mean_{name}" if name in RESERVED_NAMES else name: column
            for name, column in ensemble.flat_proposals.observables.items()
        }
        return dataclasses.replace(ensemble.flat_proposals, observables=observables)

    def get_run_stored_steps(self, ensemble: Ensemble) -> np.ndarray:
        """Return the steps of the stored configurations in `ensemble`'s segment of `chain`."""
        return ensemble.steps[:]

    def get_stored_steps(self) -> np.ndarray:
        """Return the steps of `chain` whose configurations are stored, in ascending order."""
        return np.sort(self._concatenate_stored_steps())

    def sort_by_step(self, values: np.ndarray) -> np.ndarray:
        """Reorder `values` [stored configuration] from file order to `get_stored_steps` order."""
        return values[np.argsort(self._concatenate_stored_steps())]

    def estimate_result(self, proposals: Proposals, derived: Definitions) -> Result:
        """Estimate from `proposals`: `self.proposals` plus the columns that `derived` needs."""
        remedy = suggest_model_remedy(self.ensembles[0])
        averages = self.build_averages(proposals.observables, derived)
        result = estimate_from_proposals(
            proposals, self.chain, self.config.site_count, averages, remedy
        )
        diagnostics = (
            self.collect_diagnostics()
            if len(self.ensembles) > 1
            else result.diagnostics + self._diagnose_missed_mass()
        )
        # Every replica's search must pass, so the limits of any one hold for all.
        search = self.ensembles[0].attributes.get(MODE_SEARCH)
        details = {MODE_SEARCH: json.loads(search)} if search else {}
        return dataclasses.replace(
            result, diagnostics=diagnostics, details=result.details | details
        )

    def build_averages(self, columns: Mapping[str, Column], derived: Definitions) -> ChainAverages:
        """Return the averages of `columns` [proposal] and of the `derived` quantities.

        With fermions, the ESS is moderate and the chain discards many proposals, so all proposals
        are averaged with their weights instead.
        """
        if isinstance(self.config, TheoryConfig) and self.config.theory.fermions:
            log_z = summarise_proposal_weights(self.proposals, len(self.proposals)).log_z
            weights = self.proposals.build_relative_weights(log_z, is_signed=False)
            return ImportanceAverages(
                columns, derived, weights, self.chain, self.names_without_error
            )
        return ChainAverages(self.chain.build_histories(columns), derived)

    def build_stored_averages(
        self, columns: Mapping[str, Column], derived: Definitions
    ) -> ChainAverages:
        """Return the averages of `columns`, with one row per step of `get_stored_steps`."""
        return ChainAverages(columns, derived, names_without_error=self.names_without_error)

    @functools.cached_property
    def names_without_error(self) -> set[str]:
        """The columns that are not in equilibrium, or whose variance is infinite."""
        return self.find_unthermalised_names() | find_divergent_names(self.config, self.proposals)

    def find_unthermalised_names(self) -> set[str]:
        """Return the names of the observables that are not in equilibrium."""
        return set()

    def collect_diagnostics(self) -> list[Diagnostic]:
        """Check each run, and the agreement between the runs."""
        remedies = dict(
            zip(self.proposals_by_run, map(suggest_model_remedy, self.ensembles), strict=True)
        )
        return (
            diagnose_replicas(self.proposals_by_run, self.config.site_count, remedies)
            + self._diagnose_missed_mass()
        )

    def _concatenate_stored_steps(self) -> np.ndarray:
        pairs = zip(self.step_offsets, self.ensembles, strict=True)
        return np.concatenate([offset + self.get_run_stored_steps(each) for offset, each in pairs])

    def _diagnose_missed_mass(self) -> list[Diagnostic]:
        """Return the diagnostics of the missed-mass search, which only a [target] run has."""
        if MISSED_MASS not in self.ensembles[0].attributes:
            return []
        error = summarise_proposal_weights(self.proposals, len(self.proposals)).error
        return [
            diagnostic
            for each in self.ensembles
            for diagnostic in diagnose_missed_mass(
                json.loads(each.attributes[MISSED_MASS]), len(each.chain), error
            )
        ]


def merge_run_diagnostics(diagnostics_by_run: Mapping[str, list[Diagnostic]]) -> list[Diagnostic]:
    """Concatenate the runs' diagnostics. If there are several runs, each message names its run."""
    merged = []
    for run, diagnostics in diagnostics_by_run.items():
        merged += prefix_diagnostics(f"{run}: " if len(diagnostics_by_run) > 1 else "", diagnostics)
    return merged


def diagnose_chain_agreement(
    estimates_by_run: Mapping[str, tuple[float, float]], quantity_name: str, remedy_key: str
) -> list[Diagnostic]:
    """Test that the runs' (value, error) of `quantity_name` agree; if not, suggest `remedy_key`."""
    if not are_inconsistent(*zip(*estimates_by_run.values(), strict=True)):
        return []
    message = (
        f"The replicas {', '.join(estimates_by_run)} disagree on {quantity_name}, so some chains "
        f"are not thermalised. Raise {remedy_key} in new runs."
    )
    return [Diagnostic(DiagnosticCode.INCONSISTENT_REPLICAS, message)]


def merge_configs[ConfigType: Config](configs: Sequence[ConfigType]) -> ConfigType:
    """Return the first config, with the sizes and distances of observables that any one lists."""
    distinct = dict.fromkeys(each.observables for each in configs if isinstance(each, TheoryConfig))
    if len(distinct) < 2:
        return configs[0]
    merged = functools.reduce(Observables.merge_sizes, distinct)
    return cast(ConfigType, configs[0].model_copy(update={"observables": merged}))


def suggest_model_remedy(ensemble: Ensemble) -> str:
    """Return the config change to suggest if the model of `ensemble` gives poor weights."""
    config = ensemble.config
    if ensemble.annealing_weights:
        return MORE_STEPS_REMEDY
    time_fraction = ensemble.seconds["train"] / (60 * (config.train.minutes or math.inf))
    # After half of train.minutes, elapsed time can shorten the learning-rate schedule.
    keys = ["train.steps"] * (time_fraction < 1) + ["train.minutes"] * (time_fraction >= 0.5)
    alternative = (
        'set sample.method = "controlled-integration"'
        if isinstance(config, TheoryConfig)
        else "raise model.layers"
    )
    return f"In a new run, raise {' and '.join(keys)}, or {alternative}"


def get_distribution_keys(config: Config) -> dict[str, str]:
    """Return the JSON-encoded values of the dotted keys that define the distribution."""
    return {
        key: json.dumps(value, sort_keys=True)
        for key, value in config.flatten_values().items()
        if key.startswith(("theory.", "target.")) and key != "target.observables"
    }
