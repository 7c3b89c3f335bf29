"""The gradient of one batch, sharded over any number of devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from gauge.random_streams import RandomStreams, StreamDomain
from lattice_flows.runtime.data_parallelism import Collectives, ShardLayout


class Batch(NamedTuple):
    """This device's random `streams`, out of a global batch of `size` samples."""

    streams: RandomStreams
    size: int
    collectives: Collectives

    def gather_values(self, values: Array) -> Array:
        """Gather `values`, `[..., stream]`, from all devices into `[..., size]`, as constants."""
        return self.collectives.gather_values(values)[..., : self.size]


class Metrics(NamedTuple):
    """The values that a loss reports per stream. The optimiser and the log use their means."""

    loss: ArrayLike = 0.0
    ess_statistic: ArrayLike = 0.0
    """The input of `TrainingPhase.estimate_ess`: χ² for splits, the ESS for energies."""
    step_damping: ArrayLike = 0.0
    """The learning rate is multiplied by 1 - `step_damping`, to damp noisy gradients."""
    undefined_fraction: ArrayLike = 0.0
    """Per stream, whether the user's energy is NaN or -inf."""


Loss = Callable[[Any, Batch], tuple[Array, Metrics]]
"""Maps (parameters, batch) to a loss `[stream]` and its metrics."""


def compute_batch_gradient(
    loss: Loss, parameters: Any, seed: Array, step: Array, batch_size: int, layout: ShardLayout
) -> tuple[Any, Metrics]:
    """Return the gradient and metrics of `loss`, averaged over `batch_size` samples.

    Call it inside `shard_map` on `layout.mesh`. Sample i uses the stream `step * batch_size + i`
    on any device count.
    """
    collectives, local_size = Collectives(layout), -(-batch_size // layout.shard_count)
    indices = local_size * collectives.get_shard_index() + jnp.arange(local_size)
    weights = (indices < batch_size) / batch_size
    streams = RandomStreams(seed, StreamDomain.TRAINING, step * batch_size + indices)

    def compute_local_sum(parameters: Any) -> tuple[Array, Metrics]:
        losses, metrics = loss(parameters, Batch(streams, batch_size, collectives))
        return jax.tree.map(lambda values: (weights * values).sum(), (losses, metrics))

    # A single flat vector needs only one all-reduce.
    flat_sums, unflatten = ravel_pytree(jax.grad(compute_local_sum, has_aux=True)(parameters))
    return unflatten(collectives.sum_values(flat_sums))
