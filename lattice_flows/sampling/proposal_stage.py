"""The proposal stage: proposals from every rank, one Metropolis chain, and blocks on disk."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from lattice_flows.analysis.components import group_column_names
from lattice_flows.analysis.missed_mass import MISSED_MASS, MODE_SEARCH
from lattice_flows.config import TargetConfig
from lattice_flows.errors import InputError, LatticeFlowsError
from lattice_flows.job import Job, Progress, ProgressReporter, run_stage
from lattice_flows.runtime.progress import log_message
from lattice_flows.sampling.configuration_cache import (
    ConfigurationCache,
    should_cache_configurations,
)
from lattice_flows.sampling.ensemble_writer import (
    EnsembleWriter,
    compute_steps_per_block,
    get_dataset_layout,
)
from lattice_flows.sampling.metropolis import ChainState, advance_chain
from lattice_flows.sampling.proposal_generator import ProposalGenerator
from lattice_flows.sampling.proposals import compute_table_log_weights, list_column_names
from lattice_flows.sampling.resource_checks import ResourceEstimate, check_resources
from lattice_flows.sampling.stopping_criteria import compute_next_count, get_initial_count
from lattice_flows.sampling.stored_rows import select_stored_steps
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.hdf5 import Rows
from lattice_flows.targets.mode_search import search_missed_modes
from lattice_flows.targets.target import EnergyTarget
from lattice_flows.training.model_checkpoint import ModelCheckpoint

# From this many proposals, copying a table costs more than the Python calls that test it alone.
_MIN_SEPARATE_TABLE_SIZE = 2048


def sample_proposals(job: Job, model: ModelCheckpoint) -> None:
    """Extend the ensemble with proposals of `model`, to `sample.count` or `sample.target_error`."""
    config, run_directory, ranks = job.config, job.run_directory, job.ranks
    flow = model.restore_model(config)
    attributes = get_model_attributes(model)
    attributes |= ranks.run_on_root_rank(_get_mode_search_attributes, job, model, flow)
    stage = ProposalStage(job, flow, attributes)
    with stage.writer as writer:
        if writer.step_count > (config.sample.count or writer.step_count):
            log_message(
                f"{run_directory.path} already has {writer.step_count} proposals; all are kept "
                "and used."
            )
        count: int | None = get_initial_count(config)
        while count:
            stage.extend_ensemble(count)
            count = ranks.run_on_root_rank(compute_next_count, config, run_directory, count)


def get_model_attributes(model: ModelCheckpoint) -> dict[str, Any]:
    """Return the ensemble attributes that identify `model`."""
    return {
        "model": json.dumps(model.architecture | {"steps": int(model.get_latest_value("step"))}),
        "model_hash": model.model_hash,
        "train_seconds": model.get_latest_value("seconds"),
    }


def _get_mode_search_attributes(job: Job, model: ModelCheckpoint, flow: Any) -> dict[str, str]:
    """Return the attributes of the missed-mode search of a `[target]`, which runs once per run."""
    if not (isinstance(job.target, EnergyTarget) and isinstance(job.config, TargetConfig)):
        return {}
    if job.run_directory.ensemble.exists():
        attributes = Ensemble(job.run_directory.path).attributes
        if MODE_SEARCH in attributes:
            return {name: attributes[name] for name in (MISSED_MASS, MODE_SEARCH)}
    # As many points as training drew, which bounds the extra time for an expensive energy.
    count = int(model.get_latest_value("step")) * job.config.train.batch
    search = search_missed_modes(flow, job.target, job.config.seed, count)
    return {
        MISSED_MASS: json.dumps(search.missed_mass),
        MODE_SEARCH: json.dumps(search.to_json()),
    }


class ProposalStage:
    """Independence Metropolis on the proposals of `flow`. Its checkpoints are the blocks.

    Use it inside the context of `writer`, which writes each block while the next is drawn.
    """

    def __init__(
        self, job: Job, flow: Any, attributes: dict[str, Any], steps_per_draw: int = 1
    ) -> None:
        """`steps_per_draw` is the step count of an annealed path, or 1 for a flow."""
        self._job, self._column_names = job, list_column_names(job.target)
        self._generator = ProposalGenerator(flow, job.target, steps_per_draw)
        self._steps_per_block = compute_steps_per_block(job)
        self.writer = EnsembleWriter(job, get_dataset_layout(job.target), attributes)
        self._state = ChainState.from_attributes(self.writer.last_block_attributes)
        self._written_state = self._state
        """The chain's state at the end of the last block."""
        self._step_count = self._resume_step = self.writer.step_count
        self._accepted_count = 0
        self._tables: list[np.ndarray] = []
        """`[column, proposal]` of each table since the last block."""
        self._chain_indices: list[np.ndarray] = []
        self._cache = None
        if should_cache_configurations(save_every := job.config.sample.save_every, steps_per_draw):
            self._cache = ConfigurationCache(self._generator, job.ranks, save_every)

    def extend_ensemble(self, required_count: int) -> None:
        """Run the stage until the ensemble has `required_count` rows, all written and indexed."""
        job = self._job
        if required_count > max(self._step_count, get_initial_count(job.config)):
            self.writer.flush()
            estimate = ResourceEstimate(required_count)
            job.ranks.run_on_root_rank(
                check_resources, estimate, job.config, job.run_directory, job.target
            )
        self._required_count, self._block_start_time = required_count, time.monotonic()
        self._table_iterator = self._iterate_tables(self._step_count, required_count)
        run_stage(self, job)
        self.writer.flush()

    def is_complete(self) -> bool:
        return self._step_count >= self._required_count

    def get_progress(self) -> Progress:
        return Progress("sample", self._step_count, self._required_count)

    def run_iteration(self, report_progress: ProgressReporter) -> None:
        """Test some tables of proposals, and write the block if as many more would overflow it."""
        if not (tables := next(self._table_iterator)):
            return
        start = self._step_count
        for table in tables:
            self._test_proposals(table)
        stop = self._step_count
        if self._cache:
            self._cache.select_chain_states(
                start, np.concatenate(self._chain_indices[-len(tables) :])
            )
        report_progress(stop, f"acceptance {self._accepted_count / (stop - self._resume_step):.3f}")
        if stop - self.writer.step_count + stop - start > self._steps_per_block:
            self.save_checkpoint()
        self.writer.commit_block(wait=False)

    def save_checkpoint(self) -> None:
        """Start writing the steps since the last block, with the chain's state."""
        if not self._tables:
            return
        datasets = self._build_datasets()
        # The wait for the previous block counts towards the next block's time.
        start_time, self._block_start_time = self._block_start_time, time.monotonic()
        seconds = self._block_start_time - start_time
        step_count = self._step_count - self.writer.step_count
        self.writer.write_block(step_count, datasets, seconds, **self._state.to_attributes())
        self._written_state, self._tables, self._chain_indices = self._state, [], []

    def _test_proposals(self, table: np.ndarray) -> None:
        start, log_weights = self._step_count, compute_table_log_weights(table)
        self._state, indices = advance_chain(self._state, start, log_weights, table[-1])
        self._step_count += len(indices)
        self._accepted_count += (indices[0] == start) + np.count_nonzero(
            indices[1:] != indices[:-1]
        )
        self._tables.append(table[:-1])
        self._chain_indices.append(indices)

    def _iterate_tables(self, start: int, stop: int) -> Iterator[list[np.ndarray]]:
        """Yield each iteration's validated tables, of the proposals in [start, stop).

        A chain cannot start without a finite weight. Until one occurs, no table is yielded, and
        they are prepended to the next.
        """
        state = self._state
        if self._cache and self._job.ranks.rank == 0 and 0 < start == self._resume_step:
            # An earlier job drew the chain's current proposal, so the cache lacks it.
            rows = self._regenerate_configurations(
                np.array([state.proposal_index]), np.array([state.log_weight])
            )
            self._cache.add_proposals(state.proposal_index, rows)
        has_state, pending = bool(np.isfinite(state.log_weight)), []
        for tables in self._gather_tables(start, stop):
            for table in tables:
                self._check_table(table)
            if has_state:
                yield tables
                continue
            pending += tables
            has_state = any(np.isfinite(compute_table_log_weights(each)).any() for each in tables)
            yield [np.concatenate(pending, axis=1)] if has_state else []
        if pending and not has_state:
            remedy = (
                "name a region of finite energy in model.base"
                if isinstance(self._job.target, EnergyTarget)
                else "lower train.learning_rate"
            )
            raise InputError(
                f"None of the first {stop:,} proposals has a positive finite weight, so the chain "
                f"has no initial state. Set a larger sample.count, or {remedy} in a new run."
            )

    def _check_table(self, table: np.ndarray) -> None:
        """Reject an undefined action, and an observable that is NaN where the weight is finite."""
        self._job.target.check_actions(table[1])
        is_nan = np.isnan(table[2:-1])
        if not is_nan.any():
            return
        if (is_undefined := is_nan[:, np.isfinite(compute_table_log_weights(table))]).any():
            name = self._column_names[2 + is_undefined.any(axis=1).argmax()]
            raise InputError(
                f"The observable {name} gives NaN or uses an out-of-range index at some "
                "proposals. Make it defined at every point, and start a new run."
            )

    def _gather_tables(self, start: int, stop: int) -> Iterator[list[np.ndarray]]:
        """Yield each iteration's consecutive tables `[column, proposal]`, equal on every rank."""
        ranks, generator = self._job.ranks, self._generator
        batch_sizes = ranks.gather_values(generator.batch_size)
        stride, offset = sum(batch_sizes), sum(batch_sizes[: ranks.rank])
        call_counts = ranks.gather_values(generator.calls_per_iteration)
        call_count = max(1, min(*call_counts, self._steps_per_block // (4 * stride)))
        start_indices = range(start + offset, stop + offset, stride)
        tables = (self._cache or generator).generate_tables(self._job.config.seed, start_indices)
        for index in range(start, stop, call_count * stride):
            tables_by_rank = ranks.gather_values(list(itertools.islice(tables, call_count)))
            ordered = list(itertools.chain(*zip(*tables_by_rank, strict=True)))
            if min(batch_sizes) < _MIN_SEPARATE_TABLE_SIZE or index + call_count * stride > stop:
                ordered = [np.concatenate(ordered, axis=1)[:, : stop - index]]
            yield ordered

    def _build_datasets(self) -> dict[str, Rows]:
        """Return this rank's part of the next block. The writer's thread joins its views."""
        job, ranks, start = self._job, self._job.ranks, self.writer.step_count
        datasets: dict[str, Rows] = {}
        if ranks.rank == 0:
            for name, columns in group_column_names(self._column_names).items():
                first = self._column_names.index(columns[0])
                key = first if columns == [name] else slice(first, first + len(columns))
                datasets[f"proposals/{name}"] = [table[key].T for table in self._tables]
            datasets["chain/proposal"] = self._chain_indices
        stored = select_stored_steps(start, self._step_count, job.config.sample.save_every)
        partitions = np.array_split(np.arange(stored.start, stored.stop, stored.step), ranks.size)
        rows: Rows = self._cache.redistribute_rows(partitions) if self._cache else []
        if not len(steps := partitions[ranks.rank]):
            return datasets
        if not self._cache:
            indices = np.concatenate(self._chain_indices)[steps - start]
            expected = np.concatenate(
                [[self._written_state.log_weight], *map(compute_table_log_weights, self._tables)]
            )
            rows = self._regenerate_configurations(
                indices, expected[np.maximum(indices - start + 1, 0)]
            )
        datasets[f"configurations/{job.target.dataset_name}"] = rows
        return datasets | {"configurations/step": steps}

    def _regenerate_configurations(self, indices: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return the stored layout of the proposals at `indices`, with `expected` log weights."""
        rows, actual = self._generator.generate_configurations(self._job.config.seed, indices)
        is_mismatch = np.isfinite(expected) & ~np.isclose(actual, expected, rtol=1e-10, atol=1e-6)
        if is_mismatch.any():
            row = is_mismatch.argmax()
            raise LatticeFlowsError(
                f"Regenerated proposal {indices[row]} has log_weight = {actual[row]}, expected "
                f"{expected[row]} (rtol = 1e-10, atol = 1e-6). Resume with the packages in the "
                f"`versions` attribute of {self._job.run_directory.ensemble}."
            )
        return rows
