"""Selection of an analysis's observables: recorded ones, and ones measured on stored links."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from lattice_flows.analysis.components import parse_component_name
from lattice_flows.analysis.quantities import ChainAverages, Definitions
from lattice_flows.config import TargetConfig
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.derived_observables import DerivedObservables
from lattice_flows.postprocessing.measurement_store import MeasurementRequest
from lattice_flows.postprocessing.replicas import Replicas
from lattice_flows.postprocessing.saved_tables import SavedTable, list_saved_tables, merge_request


class StoredSample(NamedTuple):
    """The `averages` of `table`, with one row for each stored step of `replicas`."""

    table: SavedTable
    replicas: Replicas
    averages: ChainAverages


def select_averages(averages_by_name: Mapping[str, ChainAverages], name: str) -> ChainAverages:
    """Return the averages of `name`, an observable or a component. Raise `InputError` if none."""
    averages = averages_by_name.get(observable_name := parse_component_name(name)[0])
    if not averages or name not in (observable_name, *averages.list_components(observable_name)):
        raise InputError(
            f"No observable is named {name!r} in every run. Choose {', '.join(averages_by_name)}."
        )
    return averages


class ObservableSelection:
    """The columns and derived quantities of `replicas`, and what was measured on their links.

    `request` is that of the current call. Without `includes_saved`, only recorded columns count.
    """

    def __init__(
        self,
        replicas: Replicas,
        request: MeasurementRequest | None = None,
        *,
        includes_saved: bool = True,
    ) -> None:
        self.config, self.proposals = replicas.config, replicas.proposals
        self.derived_quantities: Definitions = {}
        self.stored_samples: list[StoredSample] = []
        """The names of their tables replace those of the full chain."""
        if isinstance(self.config, TargetConfig):
            return
        recorded, config = self.proposals.observables, self.config
        self.config = merge_request(config, request)
        self.config.observables.validate_potential(config.theory)
        derived = DerivedObservables.from_columns(self.config, recorded)
        self.proposals = dataclasses.replace(
            self.proposals, observables=derived.build_columns(recorded)
        )
        self.derived_quantities = derived.build_quantities(config.theory.beta)
        ensembles = dict(zip(replicas.proposals_by_run, replicas.ensembles, strict=True))
        tables = list_saved_tables(ensembles, config, recorded, request) if includes_saved else []
        for table in tables:
            restricted = table.restrict_replicas(replicas)
            table_derived = dataclasses.replace(derived, config=table.config)
            averages = restricted.build_stored_averages(
                table_derived.build_columns(table.build_columns(restricted)),
                table_derived.build_quantities(config.theory.beta),
            )
            self.stored_samples.append(StoredSample(table, restricted, averages))

    @property
    def stored_averages(self) -> dict[str, ChainAverages]:
        """The averages of each observable that comes from stored links."""
        return {name: each.averages for each in self.stored_samples for name in each.table.names}
