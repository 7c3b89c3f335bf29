"""Pooling of heat-bath and HMC runs: all chains of all runs, concatenated."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import cast

import numpy as np

from gauge.actions import Action, Symmetry
from gauge.sectors import is_flux_name
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.equilibrium import (
    DETERMINANT_SIGN_NAME,
    diagnose_chains,
    has_unobserved_index,
)
from lattice_flows.analysis.frozen_topology import find_undersampled_charge_names
from lattice_flows.analysis.initial_transient import find_transient_names
from lattice_flows.analysis.multiple_chains import (
    MAX_BETWEEN_CHAIN_FRACTION,
    ChainLayout,
    build_interleaved_layout,
    deinterleave_column,
    select_monitored_names,
)
from lattice_flows.analysis.quantities import ChainAverages, Definitions
from lattice_flows.analysis.result import Result
from lattice_flows.analysis.sector_diagnosis import (
    SectorDiagnosis,
    find_centre_biased_names,
)
from lattice_flows.analysis.series import Column, Proposals
from lattice_flows.config import TheoryConfig
from lattice_flows.config.heatbath import HeatBathConfig
from lattice_flows.postprocessing import imported_chains
from lattice_flows.postprocessing.monitored_topology import diagnose_monitored_topology
from lattice_flows.postprocessing.path_flux import diagnose_flux_along_path
from lattice_flows.postprocessing.replicas import (
    Replicas,
    diagnose_chain_agreement,
    merge_run_diagnostics,
)
from lattice_flows.postprocessing.trajectory_statistics import (
    TrajectoryStatistics,
    pool_trajectory_statistics,
)
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.targets.builders import build_action

_SIGNIFICANCE_LEVEL = 1e-4
# Long chains do not mix if the between-chain fraction of the variance exceeds this.
_RELAXED_BETWEEN_CHAIN_FRACTION = 0.5
_MIN_LONG_CHAIN_ROW_COUNT = 16


def pool_replicas(ensembles: Mapping[str, Ensemble]) -> Replicas:
    """Pool `ensembles`, which are all heat-bath runs or all flow runs, as `open_runs` ensures."""
    replicas_class = (
        ChainReplicas if any(each.chain_count for each in ensembles.values()) else Replicas
    )
    return replicas_class(ensembles)


class ChainReplicas(Replicas):
    """Heat-bath runs with their rows reordered chain by chain, as `chain_layout` describes."""

    has_absolute_log_z = False

    def __init__(self, ensembles: Mapping[str, Ensemble]) -> None:
        imported_chains.require_disjoint_imports(ensembles)
        super().__init__(ensembles)
        self.chain_layout = ChainLayout.from_replicas(
            [_build_chain_layout(each) for each in self.ensembles]
        )

    def get_run_proposals(self, ensemble: Ensemble) -> Proposals:
        proposals, layout = ensemble.flat_proposals, _build_chain_layout(ensemble)
        if imported_chains.is_imported(ensemble):
            return imported_chains.order_imported_proposals(ensemble, proposals)
        return Proposals(
            deinterleave_column(proposals.log_q, layout),
            deinterleave_column(proposals.action, layout),
            {
                name: deinterleave_column(each, layout)
                for name, each in proposals.observables.items()
            },
        )

    def get_run_stored_steps(self, ensemble: Ensemble) -> np.ndarray:
        if imported_chains.is_imported(ensemble):
            return imported_chains.compute_imported_steps(ensemble)
        measurement_index, chain_index = np.divmod(ensemble.steps[:], ensemble.chain_count)
        return _build_chain_layout(ensemble).edges[chain_index] + measurement_index

    def estimate_result(self, proposals: Proposals, derived: Definitions) -> Result:
        averages = self.build_averages(proposals.observables, derived)
        sweep_count = min(int(each.attributes["thermalisation"]) for each in self.ensembles)
        details = {"chains": len(self.chain_layout.is_hot_start), "thermalisation": sweep_count}
        if any(map(imported_chains.is_imported, self.ensembles)):
            del details["thermalisation"]
        return Result(
            samples=len(proposals),
            observables={name: averages.estimate_mean(name) for name in averages.names},
            diagnostics=self.collect_diagnostics(),
            **pool_trajectory_statistics(list(filter(None, self._trajectory_statistics)), details),
        )

    def build_averages(self, columns: Mapping[str, Column], derived: Definitions) -> ChainAverages:
        return ChainAverages(
            columns, derived, self.chain_layout.estimate_mean, self.names_without_error
        )

    def build_stored_averages(
        self, columns: Mapping[str, Column], derived: Definitions
    ) -> ChainAverages:
        layout = self.build_stored_chain_layout()
        names_without_error = self.names_without_error | find_unthermalised_columns(
            columns, layout, _build_ensemble_action(self.ensembles[0]).has_symmetry(Symmetry.CENTRE)
        )
        return ChainAverages(columns, derived, layout.estimate_mean, names_without_error)

    def build_stored_chain_layout(self) -> ChainLayout:
        """Return the layout whose lengths count each chain's stored configurations."""
        lengths = np.diff(np.searchsorted(self.get_stored_steps(), self.chain_layout.edges))
        return ChainLayout(lengths, self.chain_layout.is_hot_start)

    def find_unthermalised_names(self) -> set[str]:
        return set().union(*(each.names_without_error for each in self._diagnoses.values()))

    def collect_diagnostics(self) -> list[Diagnostic]:
        diagnostics = merge_run_diagnostics(
            {
                run: _collect_run_diagnostics(ensemble, diagnosis)
                + diagnose_monitored_topology(ensemble)
                + (statistics.collect_diagnostics() if statistics else [])
                for (run, diagnosis), ensemble, statistics in zip(
                    self._diagnoses.items(),
                    self.ensembles,
                    self._trajectory_statistics,
                    strict=True,
                )
            }
        )
        if diagnostics or len(self.ensembles) == 1:
            return diagnostics
        means = [
            _build_chain_layout(ensemble).estimate_mean(each.observables["plaquette"])
            for ensemble, each in zip(self.ensembles, self.proposals_by_run.values(), strict=True)
        ]
        estimates = {
            run: (mean.value, mean.error)
            for run, mean in zip(self.proposals_by_run, means, strict=True)
        }
        return diagnose_chain_agreement(estimates, "the plaquette", "heatbath.thermalisation")

    @cached_property
    def _trajectory_statistics(self) -> list[TrajectoryStatistics | None]:
        return [
            TrajectoryStatistics.from_ensemble(each, _build_chain_layout(each))
            for each in self.ensembles
        ]

    @cached_property
    def _diagnoses(self) -> dict[str, SectorDiagnosis]:
        return {
            run: _diagnose_ensemble(ensemble, proposals)
            for (run, proposals), ensemble in zip(
                self.proposals_by_run.items(), self.ensembles, strict=True
            )
        }


def find_unthermalised_columns(
    columns: Mapping[str, Column], layout: ChainLayout, has_centre_symmetry: bool = True
) -> set[str]:
    """Return the names of the `columns` [stored configuration] that fail the thermalisation test.

    The between-chain variance is tested only if the chains of `layout` are long enough to mix.
    """
    segment_count = layout.count_segments_per_chain(int(np.count_nonzero(layout.lengths)))
    max_between_fraction = (
        _RELAXED_BETWEEN_CHAIN_FRACTION
        if layout.lengths.max() >= segment_count * _MIN_LONG_CHAIN_ROW_COUNT
        else math.inf
    )
    significance_level = _SIGNIFICANCE_LEVEL / len(columns)
    failing_names = {
        name
        for name, each in columns.items()
        if not layout.is_thermalised(each, significance_level, max_between_fraction)
    }
    failing_names |= find_transient_names(columns, layout, _SIGNIFICANCE_LEVEL)
    failing_names |= find_undersampled_charge_names(columns)
    if not has_centre_symmetry:
        return failing_names
    return failing_names | find_centre_biased_names(columns, layout, failing_names)


def _get_heatbath_config(ensemble: Ensemble) -> HeatBathConfig:
    return cast(TheoryConfig, ensemble.config).heatbath


def _build_chain_layout(ensemble: Ensemble) -> ChainLayout:
    return build_interleaved_layout(
        len(ensemble.chain),
        _get_heatbath_config(ensemble).list_hot_start_flags(ensemble.chain_count),
    )


def _build_ensemble_action(ensemble: Ensemble) -> Action:
    return build_action(
        cast(TheoryConfig, ensemble.config).theory, ensemble.attributes["functions"]
    )


def _select_monitored_names(names: Iterable[str], action: Action) -> list[str]:
    return select_monitored_names(names, action.has_symmetry(Symmetry.CENTRE))


def _diagnose_ensemble(ensemble: Ensemble, proposals: Proposals) -> SectorDiagnosis:
    """Test each column of `proposals` for equilibrium, and classify the failures by sector.

    The bound on the between-chain variance is strict for observables that did not pass during
    thermalisation. For the others it is relaxed, and applies only to long chains.
    """
    heatbath, layout = _get_heatbath_config(ensemble), _build_chain_layout(ensemble)
    action, columns = _build_ensemble_action(ensemble), dict(proposals.observables)
    if cast(TheoryConfig, ensemble.config).theory.terms:
        # No other column need depend on the users' terms.
        columns["action"] = proposals.action
    if imported_chains.is_imported(ensemble):
        failing_names = imported_chains.find_failing_names(columns, layout)
        return diagnose_chains(action, columns, layout, failing_names, ())
    thermalised_names = set(json.loads(ensemble.attributes["settled"]))
    is_long = layout.lengths.min() * heatbath.sweeps >= ensemble.attributes["thermalisation"]
    is_long = is_long and layout.lengths.min() >= _MIN_LONG_CHAIN_ROW_COUNT
    timed_out_names = set(
        _select_monitored_names(set(columns) - thermalised_names, action)
        if heatbath.thermalisation is None
        else ()
    )
    failing_names = timed_out_names | {
        name
        for name, column in columns.items()
        if not layout.is_thermalised(
            column,
            _SIGNIFICANCE_LEVEL / len(columns),
            MAX_BETWEEN_CHAIN_FRACTION
            if name not in thermalised_names
            else _RELAXED_BETWEEN_CHAIN_FRACTION
            if is_long
            else math.inf,
        )
    }
    return diagnose_chains(action, columns, layout, failing_names, thermalised_names)


def _collect_run_diagnostics(ensemble: Ensemble, diagnosis: SectorDiagnosis) -> list[Diagnostic]:
    action = _build_ensemble_action(ensemble)
    if names := _select_monitored_names(diagnosis.unmixed_names, action):
        return [_diagnose_unmixed_names(ensemble, names, diagnosis)]
    if not ensemble.integration_data:
        return []
    config, error = (
        cast(TheoryConfig, ensemble.config),
        ensemble.integration_data.integral.errors[-1],
    )
    return diagnose_flux_along_path(config, error, diagnosis)


def _diagnose_unmixed_names(
    ensemble: Ensemble, names: list[str], diagnosis: SectorDiagnosis
) -> Diagnostic:
    """Name the observables that are not in equilibrium, with a remedy for the likely cause."""
    if imported_chains.is_imported(ensemble):
        return imported_chains.diagnose_imported_names(ensemble, names)
    config, sweep_count = cast(TheoryConfig, ensemble.config), ensemble.attributes["thermalisation"]
    row_count = int(_build_chain_layout(ensemble).lengths.min())
    if row_count < _MIN_LONG_CHAIN_ROW_COUNT and config.heatbath.thermalisation is not None:
        return Diagnostic(
            DiagnosticCode.SHORT_CHAINS,
            f"With heatbath.thermalisation = {sweep_count}, each chain's {row_count} measurements "
            f"do not show equilibrium in {', '.join(names)}. Raise sample.count, or omit "
            "heatbath.thermalisation in a new run.",
        )
    code = DiagnosticCode.NOT_THERMALISED
    cause = (
        f"After {sweep_count} sweeps, the chains are not "
        f"shown to be in equilibrium: they disagree, drift or hardly move in {', '.join(names)}."
    )
    remedy = "Raise heatbath.thermalisation and heatbath.sweeps in a new run."
    if set(names) <= diagnosis.undersampled_names & set(json.loads(ensemble.attributes["settled"])):
        remedy = "They passed while thermalising, so raise sample.count to sample rarer sectors."
    if any(name.startswith(("topological_charge", DETERMINANT_SIGN_NAME)) for name in names):
        code, theory = DiagnosticCode.FROZEN_TOPOLOGY, config.theory
        cause += " A frozen topology biases every observable."
        layout, column_names = _build_chain_layout(ensemble), ensemble.proposals.observables
        if has_unobserved_index(_build_ensemble_action(ensemble), column_names, layout):
            remedy = 'With light fermions, set heatbath.start = "both" and 8 or more chains.'
        has_flow = not (theory.is_improved or theory.terms) or theory.is_flow_feasible
        if has_flow and theory.is_within_determinant_limit:
            remedy += ' `lattice-flows run` with sample.method = "flow" samples all sectors.'
    elif any(map(is_flux_name, names)):
        code = DiagnosticCode.FROZEN_FLUX
        cause += " A frozen magnetic flux biases every observable."
        remedy += " The time to change sector grows exponentially with theory.beta."
    return Diagnostic(code, f"{cause} {remedy}")
