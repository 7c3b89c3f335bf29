"""The integration stage: pilots that place the nodes, then the measurements at those nodes."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np

from lattice_flows.analysis.integration.measurements import (
    bin_pending_sweeps,
    compute_sweeps_per_row,
)
from lattice_flows.analysis.integration.node_placement import optimise_nodes
from lattice_flows.analysis.integration.quadrature import QuadratureRule
from lattice_flows.errors import InputError
from lattice_flows.job import Job, Progress, ProgressReporter, run_stage
from lattice_flows.sampling.chains.chain_batch import InSweepChainBatch, InSweepChains
from lattice_flows.sampling.integration_criteria import (
    MIN_SWEEP_COUNT,
    Forecast,
    estimate_sweep_count,
    is_integration_complete,
    round_up_sweep_count,
)
from lattice_flows.sampling.integration_plan import (
    PILOT_WARM_UP_SWEEPS,
    WARM_UP_RELAXATIONS,
    IntegrationPlan,
    compute_warm_up_betas,
)
from lattice_flows.storage.atomic_files import CorruptFileError
from lattice_flows.storage.hdf5 import open_hdf5
from lattice_flows.storage.identity import create_run_file
from lattice_flows.storage.integration_data import IntegrationData
from lattice_flows.storage.run_directory import RunDirectory

_MIN_LONG_RUN_TO_PILOT_RATIO, _RUN_TO_SECOND_PILOT_RATIO, _MAX_PILOT_SWEEPS = 4, 24, 1024


class IntegrationPhase(Enum):
    """Each phase restarts the chains at its own nodes, warms them up, and measures.

    Evenly spaced nodes may miss a narrow peak of the variance, so a long run has a second pilot.
    The values label the progress display.
    """

    FIRST_PILOT = "pilot"
    SECOND_PILOT = "second pilot"
    MEASUREMENT = "path"


@dataclass
class IntegrationState:
    """The checkpointed state of an integration, saved in one file with its chains' states."""

    phase: IntegrationPhase
    betas: np.ndarray
    """`[node]`."""
    warm_up_sweeps: range
    rows: np.ndarray
    """Binned measurements, `[row, start, node, column]`."""
    pending: np.ndarray
    """Measurements that do not fill a row yet, `[sweep, start, node, column]`."""
    measuring_seconds: float = 0.0
    """In this phase, without its warm-up."""
    seconds: float = 0.0
    """In all phases."""
    second_pilot_sweep_count: int = 0
    forecast: Forecast | None = None
    """The last pilot's result, in the phase `MEASUREMENT`."""
    is_prewhitened: bool = True
    """As in `IntegrationData`."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Deserialise `arrays`. The keys `second_pilot` and `forecast` encode the phase."""
        state = cls(
            IntegrationPhase.FIRST_PILOT,
            arrays["betas"],
            range(*arrays["warm_up"].tolist()),
            arrays["rows"],
            arrays["pending"],
            arrays["seconds_measuring"].item(),
            arrays["seconds"].item(),
            is_prewhitened="prewhitened" in arrays,
        )
        if "second_pilot" in arrays:
            state.phase = IntegrationPhase.SECOND_PILOT
            state.second_pilot_sweep_count = arrays["second_pilot"].item()
        if "forecast" in arrays:
            state.phase = IntegrationPhase.MEASUREMENT
            state.forecast = Forecast(*arrays["forecast"].tolist())
        return state

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialise the state, as the inverse of `from_arrays`."""
        arrays = {
            "betas": self.betas,
            "warm_up": np.array([self.warm_up_sweeps.start, self.warm_up_sweeps.stop]),
            "rows": self.rows,
            "pending": self.pending,
            "seconds_measuring": np.array([self.measuring_seconds]),
            "seconds": np.array([self.seconds]),
        }
        if self.second_pilot_sweep_count:
            arrays["second_pilot"] = np.array([self.second_pilot_sweep_count])
        if self.is_prewhitened:
            arrays["prewhitened"] = np.ones(1, int)
        if self.forecast:
            arrays["forecast"] = np.array(self.forecast)
        return arrays


class IntegrationStage:
    """Runs a hot-start and a cold-start chain at each node of `plan`, through all phases."""

    def __init__(self, job: Job, plan: IntegrationPlan) -> None:
        self._job, self._plan, self._start_time = job, plan, time.monotonic()
        self._chains = self._open_chains()
        self._required_count: int | None = None
        """The measured sweeps at which the stage may end. With None, it ends after the pilots."""
        self._expected_count = 0
        if arrays := self._chains.stage_state:
            self._state = IntegrationState.from_arrays(arrays)
        else:
            betas, no_rows = plan.pilot_rule.betas, np.empty(0)
            self._state = IntegrationState(
                IntegrationPhase.FIRST_PILOT, betas, range(0), no_rows, no_rows
            )
            self._start_phase(IntegrationPhase.FIRST_PILOT, betas, PILOT_WARM_UP_SWEEPS)

    @property
    def measured_sweep_count(self) -> int:
        """The measured sweeps per chain in this phase; negative during its warm-up."""
        return self._chains.sweep_index - self._state.warm_up_sweeps.stop

    def run_pilots(self) -> Forecast:
        """Run the pilots that place the nodes, unless an earlier job has; return their forecast."""
        run_stage(self, self._job)
        assert self._state.forecast
        return self._state.forecast

    def extend_measurements(self, expected_count: int = 0) -> None:
        """Measure to the minimum sweep count, and write `path.h5`.

        With the forecast's `expected_count` of sweeps, continue until the criteria are met.
        """
        self._expected_count, self._start_time = expected_count, time.monotonic()
        minimum = self.measured_sweep_count if expected_count else 0
        self._required_count = round_up_sweep_count(self._plan, minimum)
        self._apply_stopping_criteria()
        if self.is_complete():
            # An earlier job may have ended between its checkpoint and `path.h5`.
            self._job.ranks.run_on_root_rank(_publish_data, self._job.run_directory, self._data)
        run_stage(self, self._job)

    def is_complete(self) -> bool:
        if self._required_count is None:
            return self._state.phase is IntegrationPhase.MEASUREMENT
        return self.measured_sweep_count >= self._required_count

    def get_progress(self) -> Progress:
        total_count = max(self._stop_count, self._expected_count)
        return Progress(self._state.phase.value, max(self.measured_sweep_count, 0), total_count)

    def run_iteration(self, report_progress: ProgressReporter) -> None:
        chains, warm_up = self._chains, self._state.warm_up_sweeps
        chains.last_tuning_sweep = warm_up.stop
        if self.measured_sweep_count < 0:
            stop = min(chains.sweep_index + chains.max_sweep_count, warm_up.stop)
            fractions = (np.arange(chains.sweep_index, stop) - warm_up.start + 1) / len(warm_up)
            self._run_warm_up(fractions)
            return
        if (remaining_count := self._stop_count - self.measured_sweep_count) > 0:
            self._measure_sweeps(min(chains.max_sweep_count, remaining_count))
            report_progress(self.measured_sweep_count, "sweeps")
        if self._state.phase is IntegrationPhase.MEASUREMENT:
            self._apply_stopping_criteria()
        elif self.measured_sweep_count >= self._stop_count:
            self._finish_pilot()

    def save_checkpoint(self) -> None:
        start_time, self._start_time = self._start_time, time.monotonic()
        self._state.seconds += self._start_time - start_time
        self._chains.stage_state = self._state.to_arrays()
        self._chains.save_checkpoint()
        is_measuring = self._state.phase is IntegrationPhase.MEASUREMENT
        if is_measuring and self.measured_sweep_count >= MIN_SWEEP_COUNT:
            self._job.ranks.run_on_root_rank(_publish_data, self._job.run_directory, self._data)

    @property
    def _stop_count(self) -> int:
        """The measured sweeps at which the pilot ends, or the criteria are next evaluated."""
        pilot_count = self._state.second_pilot_sweep_count or self._plan.pilot_sweep_count
        return self._required_count or pilot_count

    @property
    def _rule(self) -> QuadratureRule:
        return replace(self._plan.pilot_rule, betas=self._state.betas)

    @property
    def _data(self) -> IntegrationData:
        state, sweeps_per_row = self._state, compute_sweeps_per_row(self.measured_sweep_count)
        return IntegrationData(
            self._rule,
            state.rows,
            sweeps_per_row,
            self._plan.rounding_bias,
            state.seconds,
            state.is_prewhitened,
        )

    def _open_chains(self) -> InSweepChains:
        """Resume or start the chains. A subclass may integrate several lattices at once."""
        job = self._job
        return InSweepChainBatch(
            self._plan.chain_settings, job.ranks, job.run_directory.path_chains
        )

    def _run_warm_up(self, fractions: np.ndarray) -> None:
        """Run one sweep at each of `fractions` of the warm-up."""
        self._chains.run_sweeps(compute_warm_up_betas(self._rule, fractions), WARM_UP_RELAXATIONS)

    def _evaluate_pilot(self, seconds_per_sweep: float) -> tuple[QuadratureRule, Forecast]:
        """Return the nodes that the pilot's rows call for, and the forecast at those nodes."""
        rule, error = self._job.ranks.run_on_root_rank(optimise_nodes, self._rule, self._state.rows)
        return rule, Forecast(error, seconds_per_sweep)

    def _start_phase(self, phase: IntegrationPhase, betas: np.ndarray, warm_up_count: int) -> None:
        state, start = self._state, self._chains.sweep_index
        state.phase, state.betas, state.measuring_seconds = phase, betas, 0.0
        state.warm_up_sweeps = range(start, start + warm_up_count)
        state.rows = state.pending = np.empty((0, 2, len(betas), self._chains.column_count))

    def _measure_sweeps(self, sweep_count: int) -> None:
        state, start_time = self._state, time.monotonic()
        betas = np.tile(state.betas, (sweep_count, 2, 1))
        measurements = self._chains.run_sweeps(betas, self._plan.passes_per_sweep - 1)
        if not np.isfinite(measurements).all():
            raise InputError(
                "theory.terms gives NaN or infinity on some fields, so no smooth path leads to it. "
                'Make every term finite, or set sample.method = "flow" in a new run.'
            )
        state.measuring_seconds += time.monotonic() - start_time
        state.rows, state.pending = bin_pending_sweeps(
            state.rows, np.concatenate([state.pending, measurements]), self.measured_sweep_count
        )

    def _finish_pilot(self) -> None:
        """Optimise the nodes from the pilot's rows, and start the next phase at them."""
        state, plan = self._state, self._plan
        rule, forecast = self._evaluate_pilot(state.measuring_seconds / self._stop_count)
        # One sweep index is skipped, so that no checkpoint has the name of the pilot's last.
        self._chains.restart_chains(self._chains.sweep_index + 1)
        expected_count, first_count = estimate_sweep_count(plan, forecast), plan.pilot_sweep_count
        is_long_run = expected_count >= _MIN_LONG_RUN_TO_PILOT_RATIO * first_count
        if is_long_run and state.phase is IntegrationPhase.FIRST_PILOT:
            count = max(expected_count // _RUN_TO_SECOND_PILOT_RATIO, first_count)
            state.second_pilot_sweep_count = min(count, _MAX_PILOT_SWEEPS)
            self._start_phase(IntegrationPhase.SECOND_PILOT, rule.betas, PILOT_WARM_UP_SWEEPS)
        else:
            state.forecast = forecast
            self._start_phase(IntegrationPhase.MEASUREMENT, rule.betas, plan.config.path.warm_up)

    def _apply_stopping_criteria(self) -> None:
        """If the required count is reached but the criteria are not met, require the next count."""
        if not (self._expected_count and self.is_complete()):
            return
        arguments = self._plan, self._expected_count, self._data
        if not self._job.ranks.run_on_root_rank(is_integration_complete, *arguments):
            self._required_count = round_up_sweep_count(self._plan, self.measured_sweep_count + 1)


def _publish_data(run_directory: RunDirectory, data: IntegrationData) -> None:
    """Write `path.h5`, unless it holds more sweeps: the chains that made those may be lost."""
    with contextlib.suppress(CorruptFileError), open_hdf5(run_directory.path_file) as file:
        if IntegrationData.from_file(file).sweep_count > data.sweep_count:
            return
    with create_run_file(run_directory.path_file, run_directory.path) as file:
        data.write_group(file)
