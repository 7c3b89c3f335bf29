"""The charge of smoothed copies of 4D chains, measured rarely enough to cost little."""

import functools
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from gauge.compiler import insert_fusion_barrier
from gauge.groups import GROUPS, Group
from gauge.plaquette_weights import PlaquetteWeights
from lattice_flows.analysis.frozen_topology import can_topology_freeze
from lattice_flows.analysis.sector_names import MONITOR_DATASETS
from lattice_flows.config import TheoryConfig
from lattice_flows.config.theory import Theory
from lattice_flows.job import Job
from lattice_flows.sampling.chains import programs
from lattice_flows.sampling.chains.chain_batch import ChainBatch
from lattice_flows.sampling.chains.kernels import TransitionKernel
from lattice_flows.storage.blocks import Layout
from lattice_flows.storage.catalog import read_extendable_catalog
from lattice_flows.targets.gradient_flow import measure_monitor_datasets
from lattice_flows.targets.plaquette_weights import build_plaquette_weights
from lattice_flows.targets.target import MeasurementFunction

# A measurement costs up to 45 heat-bath passes in float32, or one HMC trajectory.
INTERVAL_PASSES, _INTERVAL_TRAJECTORIES = 640, 32


def add_monitor_datasets(job: Job, layout: Layout) -> Layout:
    """Add `MONITOR_DATASETS` to `layout`, if the theory needs them and all old rows have them."""
    theory = cast(TheoryConfig, job.config).theory
    # The charge flows in and out through an open boundary.
    if theory.boundary == "open" or not can_topology_freeze(GROUPS[theory.group], theory.lattice):
        return layout

    def has_unmonitored_rows() -> bool:
        catalog = read_extendable_catalog(job.run_directory)
        is_monitored = catalog.schema and MONITOR_DATASETS[0] in catalog.schema.layout
        return bool(catalog.parts) and not is_monitored

    if job.ranks.run_on_root_rank(has_unmonitored_rows):
        return layout
    return layout | dict.fromkeys(MONITOR_DATASETS, layout["proposals/action"])


def include_monitor(
    measure: MeasurementFunction, theory: Theory, layout: Layout
) -> MeasurementFunction:
    """Return `measure` with the monitor's outputs for every row, if `layout` has them."""
    if MONITOR_DATASETS[0] not in layout:
        return measure
    group, weights = GROUPS[theory.group], build_plaquette_weights(theory)
    return lambda links: measure(links) | measure_monitor_datasets(group, links, weights)


class TopologyMonitor:
    """Buffers `MONITOR_DATASETS` if `layout` has them. A row's index decides if it is measured."""

    def __init__(self, chains: ChainBatch, layout: Layout) -> None:
        self._chains, settings = chains, chains.settings
        self._is_enabled = MONITOR_DATASETS[0] in layout
        kernel, group = settings.kernel, settings.action.group
        weights = PlaquetteWeights(twists=settings.action.plaquette_weights.twists)
        self._program = functools.partial(
            _compile_monitor, kernel=kernel, group=group, weights=weights
        )
        self._interval = (
            _INTERVAL_TRAJECTORIES
            if kernel.has_step_size
            else INTERVAL_PASSES / kernel.passes_per_sweep
        )
        self._values_by_first_row: dict[int, np.ndarray] = {}

    def measure_if_due(self, measurement_index: int) -> None:
        """Measure all chains after 0, ½, 1, 2, 3, … intervals. The call is collective."""
        settings = self._chains.settings
        previous, current = (
            index * settings.heatbath_config.sweeps / self._interval
            for index in (measurement_index - 1, measurement_index)
        )
        if self._is_enabled and (previous // 1 < current // 1 or previous < 0.5 <= current):
            values = self._chains.apply_program(self._program, None)
            self._values_by_first_row[measurement_index * len(settings)] = values

    def pop_datasets(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Return the rows from `start` to `stop` of each dataset, and empty the buffer."""
        if not self._is_enabled:
            return {}
        table = np.zeros((stop - start, len(MONITOR_DATASETS)))
        while self._values_by_first_row:
            first_row, values = self._values_by_first_row.popitem()
            rows = np.arange(max(first_row, start), min(first_row + len(values), stop))
            table[rows - start] = values[rows - first_row]
        return dict(zip(MONITOR_DATASETS, table.T, strict=True))


@functools.lru_cache(maxsize=8)
def _compile_monitor(
    mesh: Mesh, kernel: TransitionKernel, group: Group, weights: PlaquetteWeights
) -> programs.Program:
    def measure_state(operands: Any, state: Array, *_: object) -> Array:
        links = insert_fusion_barrier(kernel.get_links(operands, state))
        return jnp.stack(list(measure_monitor_datasets(group, links, weights).values()), axis=1)

    return programs.compile_chain_program(mesh, measure_state)
