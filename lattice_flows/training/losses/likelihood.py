"""Maximum likelihood on data. Points are trees of arrays with the row axis last."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from gauge import compiler
from gauge.random_streams import RandomStreams
from lattice_flows.training.early_stopping import EarlyStopping
from lattice_flows.training.gradient import Batch, Metrics
from lattice_flows.training.phase import TrainingPhase

_MIN_VALIDATION_INTERVAL = 20
# Validation evaluates at most one row per this many training samples.
_SAMPLES_PER_VALIDATION_ROW = 4
_BATCHES_PER_VALIDATION_CALL = 4


@dataclass(frozen=True)
class LikelihoodLoss:
    """The loss -log q `[stream]`, where each stream selects a row uniformly, with replacement.

    Both functions are part of a compilation cache key, so they should be defined only once.
    """

    compute_log_q: Callable[[Any, Any], Array]
    """Maps (module, points) to log q `[row]`."""
    augment_points: Callable[[Any, RandomStreams, Array], Any] | None = None
    """Maps a training batch's (points, streams, progress) to points. Branch 0 selects the rows."""

    def __call__(
        self, module: Any, training_points: Any, batch: Batch, progress: Array
    ) -> tuple[Array, Metrics]:
        rows = (_count_rows(training_points) * batch.streams.sample_uniform()).astype(int)
        points = compiler.insert_fusion_barrier(_select_rows(training_points, rows))
        if self.augment_points:
            points = self.augment_points(points, batch.streams, progress)
        losses = -self.compute_log_q(module, points)
        return losses, Metrics(losses)


def create_likelihood_phase(
    module: nnx.Module,
    loss: LikelihoodLoss,
    training_points: Any,
    validation_points: Any,
    *,
    learning_rate: float,
    batch_size: int,
    sample_cost: int = 1,
    max_stalled_step_count: int | None = None,
) -> TrainingPhase:
    """Return the phase that fits `module` to `training_points`, with early stopping.

    The validation loss is the mean of -log q over `validation_points`, which has at least one row.
    The keyword arguments are fields of `TrainingPhase` and `EarlyStopping`.
    """
    compute_log_q = compiler.compile_function(loss.compute_log_q)
    row_count, chunk_size = (
        _count_rows(validation_points),
        _BATCHES_PER_VALIDATION_CALL * batch_size,
    )
    # The last chunk wraps around, so that all have one shape.
    padded_rows = np.arange(math.ceil(row_count / chunk_size) * chunk_size) % row_count
    chunks = [_select_rows(validation_points, rows) for rows in padded_rows.reshape(-1, chunk_size)]

    def compute_validation_loss(module: nnx.Module) -> float:
        log_q = np.concatenate([compute_log_q(module, chunk) for chunk in chunks])
        return -float(log_q[:row_count].mean())

    interval = max(_SAMPLES_PER_VALIDATION_ROW * row_count // batch_size, _MIN_VALIDATION_INTERVAL)
    return TrainingPhase(
        module,
        training_points,
        loss,
        learning_rate,
        lambda _: math.nan,
        batch_size,
        sample_cost,
        EarlyStopping(compute_validation_loss, max_stalled_step_count, interval),
    )


def _count_rows(points: Any) -> int:
    return jax.tree.leaves(points)[0].shape[-1]


def _select_rows(points: Any, rows: Array | np.ndarray) -> Any:
    return jax.tree.map(itemgetter((..., rows)), points)
