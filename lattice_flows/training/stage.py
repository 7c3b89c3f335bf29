"""The training stage."""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.stages import Lowered

from lattice_flows.config import Config
from lattice_flows.job import Job, Progress, ProgressReporter, run_stage
from lattice_flows.manifolds.quantiles import Table
from lattice_flows.runtime.data_parallelism import ShardLayout, select_shard_layout
from lattice_flows.runtime.devices import compile_sharded_function, replicate_arrays
from lattice_flows.runtime.progress import log_message
from lattice_flows.training.checkpoint_files import (
    load_latest_checkpoint,
    save_checkpoint,
    save_history,
)
from lattice_flows.training.early_stopping import BestParameters, restore_best_parameters
from lattice_flows.training.gradient import Batch, Metrics, compute_batch_gradient
from lattice_flows.training.model_builders import create_model_builder
from lattice_flows.training.model_builders.model_builder import ModelBuilder
from lattice_flows.training.model_checkpoint import (
    HISTORY_COLUMNS,
    ModelCheckpoint,
    restore_train_state,
    serialise_train_state,
)
from lattice_flows.training.optimiser import (
    TrainState,
    apply_gradient,
    compute_learning_rate,
    initialise_train_state,
)
from lattice_flows.training.phase import Loss
from lattice_flows.training.user_model.checks import check_code_unchanged, verify_trained_model
from lattice_flows.training.warm_start import apply_warm_start

_WORK_PER_ITERATION = 25_600
_PHASE_KEY = "lesson"
"""The serialised name of the current phase's index, stored with the optimiser's arrays."""


class _Schedule(NamedTuple):
    phase_index: int
    step_count: int
    start_time: float
    time_limit: float
    """The seconds after `start_time` by which the phase must end."""


def train_model(
    job: Job,
    lower_next_programs: Callable[[Any], list[Lowered]] | None = None,
    builder: ModelBuilder | None = None,
) -> ModelCheckpoint:
    """Return the run's trained model, after completing any training that it still needs.

    One compilation leaves most cores idle, so `lower_next_programs(model)` compile concurrently.
    `builder` replaces the one that `job.config` selects.
    """
    run_directory, ranks = job.run_directory, job.ranks
    trained = ranks.run_on_root_rank(
        lambda: (
            ModelCheckpoint.from_file(run_directory.model) if run_directory.model.exists() else None
        )
    )
    if trained:
        ranks.run_on_all_ranks(check_code_unchanged, trained, job.config)
        # A model that another run trained has not been verified on this lattice.
        if not ranks.run_on_root_rank(run_directory.blocks.exists):
            ranks.run_on_root_rank(verify_trained_model, trained, job.config)
        return trained
    start_time = time.monotonic()
    builder = builder or create_model_builder(job.config, job.target)
    checkpoint = ranks.run_on_root_rank(
        lambda: (
            load_latest_checkpoint(run_directory)
            or apply_warm_start(_create_untrained_checkpoint(builder), job.config)
        )
    )
    ranks.run_on_all_ranks(check_code_unchanged, checkpoint, job.config)
    step_counts = builder.get_step_counts(checkpoint.architecture)
    log_message(f"Training {builder.describe_model(checkpoint.architecture)}.")
    if step := int(checkpoint.get_latest_value("step")):
        log_message(f"Resuming at step {step}.")
    start_time -= checkpoint.get_latest_value("seconds")
    with ThreadPoolExecutor(1) as executor:
        total_seconds = 60 * (job.config.train.minutes or math.inf)
        for index in range(
            int(checkpoint.optimiser_arrays.get(_PHASE_KEY, [0])[0]), len(step_counts)
        ):
            # The last phase has the longest serial part in its own compilation.
            if lower_next_programs and index == len(step_counts) - 1:
                for program in lower_next_programs(checkpoint.restore_model(job.config)):
                    executor.submit(_compile_program, program)
            if step_counts[index]:
                # Each phase may also use the time that earlier phases left unused.
                time_limit = total_seconds * (index + 1) / len(step_counts)
                schedule = _Schedule(index, step_counts[index], start_time, time_limit)
                stage = TrainingStage(job, builder, checkpoint, schedule)
                run_stage(stage, job)
                checkpoint = stage.checkpoint
    if skipped_count := int(checkpoint.get_latest_value("skipped")):
        log_message(f"{skipped_count} steps had no finite gradient and were skipped.")
    trained = ranks.run_on_root_rank(_finalise_model, job.config, builder, checkpoint, start_time)
    ranks.run_on_root_rank(verify_trained_model, trained, job.config)
    ranks.run_on_root_rank(save_history, run_directory, trained)
    ranks.run_on_root_rank(trained.write_file, run_directory.model)
    return trained


def _compile_program(program: Lowered) -> None:
    """Fill JAX's cache, whose key includes this thread's precision. A failure recurs on use."""
    with jax.enable_x64(True):
        program.compile()


def _create_untrained_checkpoint(builder: ModelBuilder) -> ModelCheckpoint:
    start_time = time.monotonic()
    architecture, model = builder.initialise_model()
    history = np.array([[0, time.monotonic() - start_time, np.nan, np.nan, 0]])
    return ModelCheckpoint.from_model(architecture, model, history)


def _finalise_model(
    config: Config, builder: ModelBuilder, checkpoint: ModelCheckpoint, start_time: float
) -> ModelCheckpoint:
    builder.calibrate_model(model := checkpoint.restore_model(config))
    architecture, model = builder.extend_model(
        checkpoint.architecture, model, int(checkpoint.get_latest_value("step"))
    )
    history = checkpoint.history.copy()
    history[-1, HISTORY_COLUMNS.index("seconds")] = time.monotonic() - start_time
    return ModelCheckpoint.from_model(architecture, model, history)


class TrainingStage:
    """Optimises one training phase from `checkpoint`, to its step count or time limit.

    A phase with `early_stopping` may end sooner, and records its validation loss in the history.
    """

    def __init__(
        self, job: Job, builder: ModelBuilder, checkpoint: ModelCheckpoint, schedule: _Schedule
    ) -> None:
        self._job, self._schedule, self.checkpoint = job, schedule, checkpoint
        self._model = checkpoint.restore_model(job.config)
        self._phase = phase = builder.create_phase(self._model, schedule.phase_index)
        module = phase.trainable_module
        state = jax.jit(initialise_train_state)(nnx.state(module, nnx.Param))
        if is_resumed := bool(checkpoint.optimiser_arrays.keys() - {_PHASE_KEY}):
            state = restore_train_state(state, checkpoint.optimiser_arrays)
        self._step, self._seconds, self._history = int(state.step), 0.0, list(checkpoint.history)
        # The history counts over all phases, and the optimiser's state within this one.
        self._step_offset = int(checkpoint.get_latest_value("step")) - self._step
        self._skip_offset = int(checkpoint.get_latest_value("skipped")) - int(state.skipped_count)

        cost, step_count = phase.batch_size * phase.sample_cost, schedule.step_count
        layout = select_shard_layout(job.ranks, phase.batch_size, cost)
        self._mesh = mesh = layout.mesh
        tables, seed = nnx.state(module, Table), job.config.seed
        self._state, self._constants = replicate_arrays(
            (state, (tables, phase.loss_inputs, seed, phase.learning_rate, step_count)), mesh
        )
        graph = nnx.graphdef(module)
        self._run_steps = _compile_training_steps(graph, phase.loss, phase.batch_size, layout)
        self._steps_per_iteration = max(1, min(_WORK_PER_ITERATION // cost, -(-step_count // 10)))

        self._best = BestParameters(math.nan, 0, None)
        self._validation_loss = checkpoint.get_latest_value("loss")
        if phase.early_stopping and is_resumed:
            self._best = restore_best_parameters(checkpoint.optimiser_arrays, state.parameters)
        elif phase.early_stopping:
            self._validate_parameters()

    def is_complete(self) -> bool:
        schedule, stopping = self._schedule, self._phase.early_stopping
        max_stalled_step_count = stopping and stopping.max_stalled_step_count
        if max_stalled_step_count and self._step - self._best.step >= max_stalled_step_count:
            return True
        return self._step >= schedule.step_count or self._seconds >= schedule.time_limit

    def get_progress(self) -> Progress:
        return Progress("train", self._step, self._schedule.step_count)

    def run_iteration(self, report_progress: ProgressReporter) -> None:
        job, schedule, stopping = self._job, self._schedule, self._phase.early_stopping
        interval = stopping.interval if stopping else schedule.step_count
        validation_step = (self._step // interval + 1) * interval
        self._step = step = min(
            self._step + self._steps_per_iteration, validation_step, schedule.step_count
        )
        # After half of `time_limit`, elapsed time is a lower bound on the schedule's progress, so
        # the learning rate reaches its final value by the limit.
        time_progress = max(0.0, 2 * self._seconds / schedule.time_limit - 1)
        self._state, metrics = self._run_steps(
            self._state, *self._constants, *replicate_arrays((step, time_progress), self._mesh)
        )
        metrics = jax.tree.map(lambda mean: float(np.asarray(mean)), metrics)
        if metrics.undefined_fraction:
            raise job.target.create_undefined_error()
        loss, ess = metrics.loss, self._phase.estimate_ess(metrics)
        self._seconds = job.ranks.run_on_root_rank(lambda: time.monotonic() - schedule.start_time)
        if stopping:
            if step == validation_step or self.is_complete():
                self._validate_parameters()
            loss = self._validation_loss
        skipped_count = self._skip_offset + int(np.asarray(self._state.skipped_count))
        self._history.append([self._step_offset + step, self._seconds, loss, ess, skipped_count])
        report_progress(step, f"loss {loss:.2e}" + ("" if math.isnan(ess) else f"  ESS {ess:.4f}"))

    def _validate_parameters(self) -> None:
        """Evaluate the validation loss of the current parameters, and update `_best`."""
        module, stopping = self._phase.trainable_module, self._phase.early_stopping
        assert stopping
        nnx.update(module, parameters := jax.tree.map(np.asarray, self._state.parameters))
        loss = self._job.ranks.run_on_root_rank(stopping.compute_validation_loss, module)
        self._validation_loss = loss
        self._best = self._best.select_better(loss, self._step, parameters)

    def save_checkpoint(self) -> None:
        """A complete phase saves the next phase's index, and no optimiser state."""
        job, state = self._job, jax.tree.map(np.asarray, self._state)
        parameters, arrays = state.parameters, {}
        if not self.is_complete():
            arrays = serialise_train_state(state)
            if self._phase.early_stopping:
                arrays |= self._best.serialise_arrays()
        elif self._phase.early_stopping:
            parameters = self._best.parameters
        nnx.update(self._phase.trainable_module, parameters)
        arrays[_PHASE_KEY] = np.array([self._schedule.phase_index + self.is_complete()])
        self.checkpoint = ModelCheckpoint.from_model(
            self.checkpoint.architecture, self._model, np.array(self._history), arrays
        )
        job.ranks.run_on_root_rank(save_checkpoint, job.run_directory, self.checkpoint)


@functools.lru_cache(maxsize=4)
def _compile_training_steps(
    graph: nnx.GraphDef, loss: Loss, batch_size: int, layout: ShardLayout
) -> Callable[..., tuple[TrainState, Metrics]]:
    def run_steps(
        state: TrainState,
        tables: Any,
        loss_inputs: Any,
        seed: Array,
        peak_learning_rate: Array,
        step_count: Array,
        stop_step: Array,
        time_progress: Array,
    ) -> tuple[TrainState, Metrics]:
        def run_step(_: Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
            state, totals = carry
            progress = jnp.maximum(state.step / step_count, time_progress)

            def compute_losses(parameters: Any, samples: Batch) -> tuple[Array, Metrics]:
                return loss(nnx.merge(graph, parameters, tables), loss_inputs, samples, progress)

            gradient, metrics = compute_batch_gradient(
                compute_losses, state.parameters, seed, state.step, batch_size, layout
            )
            learning_rate = compute_learning_rate(peak_learning_rate, state.step, progress) * (
                1 - metrics.step_damping
            )
            return apply_gradient(state, gradient, learning_rate), jax.tree.map(
                jnp.add, totals, metrics
            )

        final_state, totals = jax.lax.fori_loop(state.step, stop_step, run_step, (state, Metrics()))
        return final_state, jax.tree.map(lambda total: total / (stop_step - state.step), totals)

    return compile_sharded_function(layout.mesh, run_steps, minimise_kernels=True)
