"""A user's loss, from `train.loss`."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from lattice_flows.targets.target import GaugeTarget, Target
from lattice_flows.targets.user_functions import UserFunction
from lattice_flows.training.gradient import Batch, Metrics
from lattice_flows.training.user_model.adapters import UserModel


@dataclass(frozen=True)
class UserLoss:
    """Calls `function(model, target, batch, progress)`, for a loss and optionally its `Metrics`."""

    function: UserFunction

    def __call__(
        self, model: Any, target: Target, batch: Batch, progress: Array
    ) -> tuple[Array, Metrics]:
        if isinstance(target, GaugeTarget):
            model = target.adapt_model(model)
        own_model = model.unwrap_model() if isinstance(model, UserModel) else model
        losses, metrics = self.function.call_function(own_model, target, batch, progress), None
        if isinstance(losses, tuple) and len(losses) == 2 and isinstance(losses[1], Metrics):
            losses, metrics = losses
        shape = batch.streams.stream_indices.shape
        is_array = isinstance(losses, Array)
        if not (is_array and losses.shape in ((), shape) and losses.dtype.kind == "f"):
            actual = f"{losses.dtype}{list(losses.shape)}" if is_array else type(losses).__name__
            raise self.function.create_input_error(
                f"returned {actual}. Return one real loss per stream, of shape {list(shape)}, "
                "alone or in a pair with Metrics"
            )
        losses = jnp.broadcast_to(losses, shape)
        return losses, metrics or Metrics(losses, math.nan)
