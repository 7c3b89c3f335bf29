"""A phase of training: one optimisation of one loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
from jax import Array

from lattice_flows.training.early_stopping import EarlyStopping
from lattice_flows.training.gradient import Batch, Metrics

Loss = Callable[[Any, Any, Batch, Array], tuple[Array, Metrics]]
"""Maps (module, loss inputs, batch, progress from 0 to 1) to a loss `[stream]` and its metrics."""


class TrainingPhase(NamedTuple):
    """One optimisation of `trainable_module`, with its loss and hyperparameters."""

    trainable_module: nnx.Module
    """The submodule whose parameters the optimiser updates."""
    loss_inputs: Any
    loss: Loss
    learning_rate: float
    estimate_ess: Callable[[Any], float]
    """Maps `Metrics`, averaged over several steps, to the ESS."""
    batch_size: int
    sample_cost: int = 1
    """The cost of one sample, in units of a pass through a few small networks."""
    early_stopping: EarlyStopping | None = None
