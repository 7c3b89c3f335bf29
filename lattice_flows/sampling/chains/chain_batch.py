"""Batches of Markov chains that are measured as they run. Callers decide what is recorded."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from gauge.term_selection import find_fermion_term
from lattice_flows.analysis.components import list_column_names
from lattice_flows.errors import InputError
from lattice_flows.runtime.ranks import Ranks
from lattice_flows.sampling.chains import programs
from lattice_flows.sampling.chains.chain_states import ChainSettings as ChainSettings
from lattice_flows.sampling.chains.chain_states import ChainStates
from lattice_flows.sampling.chains.kernels import ChainArguments
from lattice_flows.targets.target import GaugeTarget

_MAX_SWEEPS_PER_ITERATION = 256
_CLOCK_KEY, _OBSERVABLES_KEY = "clock", "observables"


class DefaultObservables(NamedTuple):
    """Observable names for chains whose checkpoint lists none. None selects all observables."""

    without_state: list[str] | None = None
    format_1: list[str] | None = None


class ChainBatch(ChainStates):
    """Chains at fixed couplings, on which `target` is measured between sweeps.

    `measures_sign` adds the sign of the fermion determinant.
    """

    def __init__(
        self,
        settings: ChainSettings,
        target: GaugeTarget,
        ranks: Ranks,
        state_directory: Path,
        defaults: DefaultObservables | None = None,
        measures_sign: bool = False,
    ) -> None:
        super().__init__(settings, ranks, state_directory)
        self.target, self._target_structure = target, jax.tree.structure(target)
        self._measurement_program = programs.compile_measurement(
            self._mesh, settings.kernel, self._target_structure, measures_sign
        )
        available_names = list_column_names(
            target.infer_output_shape(partial(programs.measure_chains, target, measures_sign))
        )
        self.observable_names = self._select_observables(
            available_names, defaults or DefaultObservables()
        )
        self._column_indices = [available_names.index(name) for name in self.observable_names]
        # Beyond the determinant's limit these need a solver, whose failure gives NaN.
        solved_names = ("condensate", "pion_correlator") if find_fermion_term(target.theory) else ()
        self._solved_indices = np.flatnonzero(
            [name.partition("[")[0] in solved_names for name in self.observable_names]
        )
        self._timed_sweep_count, self._seconds = self.stage_state.pop(
            _CLOCK_KEY, np.zeros(2)
        ).tolist()
        # Compile now, so that compilation is not timed.
        self._run_timed_sweeps(0)

    @property
    def link_updates_per_second(self) -> float:
        """The rate over all ranks and all jobs so far, timing the sweeps only."""
        return self._timed_sweep_count * self.settings.updates_per_sweep / self._seconds

    def run_sweeps(
        self, measurement_sweeps: range, measurement_callback: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """Run a few seconds of sweeps at most, measuring at each of `measurement_sweeps`.

        `measurement_callback` follows each measurement. Every rank receives
        `[measurement, column, chain]`, which is empty if no measurement was reached. The columns
        are `observable_names`, and then the kernel's `info_names`.
        """
        start_sweep, seconds, measurements = self.sweep_index, 0.0, []
        last_sweep = start_sweep + self._count_iteration_sweeps(_MAX_SWEEPS_PER_ITERATION)
        info_names, local_count = self.settings.kernel.info_names, len(self.local_indices)
        for stop_sweep in measurement_sweeps:
            seconds += self._run_timed_sweeps(min(stop_sweep, last_sweep) - self.sweep_index)
            if self.sweep_index < stop_sweep:
                break
            table = self._measurement_program(self._operands, self._state, None, self.target)
            observables = np.asarray(table)[self._column_indices, :local_count]
            self._require_convergence(np.isnan(observables[self._solved_indices]).any(axis=0))
            measurements.append([*observables, *(self._info[name] for name in info_names)])
            measurement_callback()
        self._tune_step_size(self.settings.betas)
        local_values = np.reshape(
            measurements, (-1, len(self.observable_names) + len(info_names), local_count)
        )
        tables, rank_seconds = zip(*self._ranks.gather_values((local_values, seconds)), strict=True)
        self._timed_sweep_count += self.sweep_index - start_sweep
        self._seconds += max(rank_seconds)
        return np.concatenate(tables, axis=-1)

    def apply_program(
        self, program: Callable[[Mesh], programs.Program], arguments: object
    ) -> np.ndarray:
        """Gather `program(mesh)(operands, state, chain_indices, arguments)`, `[chain, …]`."""
        rows = program(self._mesh)(self._operands, self._state, self._chain_indices, arguments)
        return np.concatenate(
            self._ranks.gather_values(np.asarray(rows)[: len(self.local_indices)])
        )

    def export_links(self, rows_by_chain: Mapping[int, int], spacing: int) -> dict[int, np.ndarray]:
        """Return the stored-layout links, by row, of this rank's chains in `rows_by_chain`.

        The chains must be at least `spacing` apart. A chain's row selects its random gauge.
        """
        device_indices, row_indices = np.zeros(
            (2, self._mesh.size, -(-self._chains_per_device // spacing)), int
        )
        slots = {}
        for chain in filter(self.local_indices.__contains__, rows_by_chain):
            device, device_index = divmod(chain - self.local_indices.start, self._chains_per_device)
            slots[rows_by_chain[chain]] = slot = device, device_index // spacing
            device_indices[slot], row_indices[slot] = device_index, rows_by_chain[chain]
        if not slots:
            return {}
        export_program = programs.compile_link_export(
            self._mesh, self.settings.kernel, self._target_structure
        )
        rows = export_program(
            self._operands,
            self._state,
            (device_indices.ravel(), row_indices.ravel()),
            (self.target, self.settings.seed),
        )
        rows = np.asarray(rows).reshape(*device_indices.shape, *rows.shape[1:])
        return {row: rows[slot].copy() for row, slot in slots.items()}

    def save_checkpoint(self) -> None:
        self.stage_state[_CLOCK_KEY] = np.array([self._timed_sweep_count, self._seconds])
        self.stage_state[_OBSERVABLES_KEY] = np.frombuffer(
            json.dumps(self.observable_names).encode(), np.uint8
        )
        super().save_checkpoint()

    def _select_observables(self, available: list[str], defaults: DefaultObservables) -> list[str]:
        """Return the names to measure. A checkpoint fixes them: its arrays are indexed by them."""
        if _OBSERVABLES_KEY in self.stage_state:
            names = json.loads(self.stage_state[_OBSERVABLES_KEY].tobytes())
        else:
            names = (defaults.format_1 if self.stage_state else defaults.without_state) or available
        if missing := sorted(set(names) - set(available)):
            raise InputError(
                f"The chains in {self._state_directory} record {', '.join(missing)}, which this "
                "job does not measure. Resume with the version that wrote them, or choose another "
                "--out."
            )
        return names

    def _run_timed_sweeps(self, sweep_count: int) -> float:
        """Run `sweep_count` sweeps, and return the elapsed seconds."""
        if sweep_count < 0:
            raise ValueError(
                f"sweep_count must be >= 0, got {sweep_count}; "
                f"the chains are at sweep {self.sweep_index}."
            )
        settings, start_time = self.settings, time.monotonic()
        state, info = programs.compile_sweep(self._mesh, settings.kernel)(
            self._operands,
            self._state,
            ChainArguments(settings.betas[self._chain_indices], self._chain_indices),
            self._create_sweep_arguments(sweep_count),
        )
        self._commit_sweeps(sweep_count, state, info)
        return time.monotonic() - start_time


class InSweepChains(Protocol):
    """What an integration needs of its chains. `InSweepChainBatch` documents the members."""

    sweep_index: int
    last_tuning_sweep: int
    stage_state: dict[str, np.ndarray]

    @property
    def column_count(self) -> int: ...
    @property
    def max_sweep_count(self) -> int: ...
    def run_sweeps(self, betas: np.ndarray, over_relaxation_count: int) -> np.ndarray: ...
    def restart_chains(self, sweep_index: int = 0) -> None: ...
    def save_checkpoint(self) -> None: ...


class InSweepChainBatch(ChainStates):
    """Chains that the kernel measures inside each sweep. The couplings may change per sweep."""

    @property
    def column_count(self) -> int:
        """The number of columns of `run_sweeps`."""
        return self.settings.kernel.column_count

    @property
    def max_sweep_count(self) -> int:
        """The limit for the next call of `run_sweeps`."""
        return self._count_iteration_sweeps(_MAX_SWEEPS_PER_ITERATION)

    def run_sweeps(self, betas: np.ndarray, over_relaxation_count: int) -> np.ndarray:
        """Run at most `max_sweep_count` sweeps, at the couplings `betas` `[sweep, *chain]`.

        Every rank receives the kernel's measurements `[sweep, *chain, column]`.
        """
        couplings = betas.reshape(len(betas), -1)
        return self._run_measured_sweeps(couplings, over_relaxation_count).reshape(*betas.shape, -1)

    def _run_measured_sweeps(self, couplings: np.ndarray, over_relaxation_count: int) -> np.ndarray:
        """Return `[sweep, chain, column]` for the kernel's `couplings` `[sweep, chain, …]`."""
        settings, sweep_count = self.settings, len(couplings)
        padded_couplings = np.resize(couplings, (_MAX_SWEEPS_PER_ITERATION, *couplings.shape[1:]))
        state, info, columns = programs.compile_measured_sweep(self._mesh, settings.kernel)(
            self._operands,
            self._state,
            ChainArguments(
                padded_couplings.swapaxes(0, 1)[self._chain_indices], self._chain_indices
            ),
            self._create_sweep_arguments(sweep_count, over_relaxation_count),
        )
        self._commit_sweeps(sweep_count, state, info)
        self._tune_step_size(couplings[-1].reshape(len(settings), -1)[:, 0])
        local_values = np.asarray(columns)[:sweep_count, :, : len(self.local_indices)]
        return np.concatenate(self._ranks.gather_values(local_values), -1).swapaxes(1, 2)


class DifferenceChainBatch(InSweepChainBatch):
    """The chains of `settings.action_path`, in the order `[start, node, segment]`."""

    def run_sweeps(
        self, betas: np.ndarray, over_relaxation_count: int, factors: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Run sweeps at the fractions `betas` `[sweep, start, node]`, of `factors` times S_λ.

        The measurements `[sweep, start, node, column]` are sums over the segments.
        """
        pairs = np.stack(np.broadcast_arrays(betas, factors), -1).reshape(len(betas), -1, 2)
        segment_count = len(self.settings) // pairs.shape[1]
        values = self._run_measured_sweeps(pairs.repeat(segment_count, 1), over_relaxation_count)
        # A contiguous array is summed in the same order for any number of sweeps and ranks.
        return np.ascontiguousarray(values).reshape(*betas.shape, segment_count, -1).sum(axis=-2)
