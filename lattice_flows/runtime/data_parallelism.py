"""The division of a training batch among ranks and devices, and the collectives between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from lattice_flows.runtime.devices import DEVICE_AXIS, create_local_mesh, has_gpu_ranks
from lattice_flows.runtime.mpi_sum import sum_over_ranks
from lattice_flows.runtime.ranks import Ranks

# Below this cost per step, another device adds more communication than it saves. A GPU runs a
# smaller batch in the time that it takes to launch the kernels.
_MIN_CPU_COST, _MIN_GPU_COST = 128, 4096


class ShardLayout(NamedTuple):
    """One shard of a batch on each device of `mesh`, and on each of `rank_count` such meshes."""

    mesh: Mesh
    rank: int = 0
    rank_count: int = 1
    """Above 1 only on CPUs, where each rank has a local mesh and MPI sums over the ranks."""

    @property
    def shard_count(self) -> int:
        return self.rank_count * self.mesh.size


def select_shard_layout(ranks: Ranks, batch_size: int, cost: int) -> ShardLayout:
    """Return the layout for steps of `batch_size` samples, which `cost` in total. Collective.

    GPU ranks each compute the whole batch if NCCL cannot connect them, or if it would leave one
    with less than `_MIN_GPU_COST`.
    """
    is_cpu = jax.default_backend() == "cpu"
    min_cost = _MIN_CPU_COST if is_cpu else _MIN_GPU_COST
    device_count = min(cost // min_cost, batch_size)
    count_per_rank = device_count // ranks.size
    if ranks.size > 1 and is_cpu and not has_gpu_ranks(ranks):
        count_per_rank = min(count_per_rank, *ranks.gather_values(jax.local_device_count()))
        return ShardLayout(create_local_mesh(count_per_rank), ranks.rank, ranks.size)
    if 1 in (ranks.size, jax.process_count()) or not count_per_rank:
        return ShardLayout(create_local_mesh(device_count))
    devices_by_rank = map(jax.local_devices, range(jax.process_count()))
    devices = [device for local in devices_by_rank for device in local[:count_per_rank]]
    return ShardLayout(Mesh(np.array(devices), DEVICE_AXIS))


class Collectives:
    """Operations over all shards of `layout`. Create it inside `shard_map` on `layout.mesh`."""

    def __init__(self, layout: ShardLayout) -> None:
        self._layout = layout
        # Each MPI call reads and writes this reference, which orders the calls as they are traced.
        self._last_sum = jax.new_ref(jnp.zeros(())) if layout.rank_count > 1 else None

    def get_shard_index(self) -> Array:
        """Return this device's index, from 0 to `layout.shard_count` - 1."""
        return self._layout.rank * self._layout.mesh.size + jax.lax.axis_index(DEVICE_AXIS)

    def sum_values(self, values: Array) -> Array:
        """Return the sum of the real array `values` over all shards, with a zero derivative."""
        local_sum = jax.lax.psum(jax.lax.stop_gradient(values), DEVICE_AXIS)
        if self._last_sum is None:
            return local_sum
        operands = local_sum.ravel().astype(jnp.float64), self._last_sum[...]
        if self._layout.mesh.size == 1:
            total = sum_over_ranks(*operands)
        else:
            # One device of each rank calls MPI, and the sum with zeros broadcasts its result.
            is_first = jax.lax.axis_index(DEVICE_AXIS) == 0
            total = jax.lax.cond(
                is_first, sum_over_ranks, lambda vector, _: jnp.zeros_like(vector), *operands
            )
            total = jax.lax.psum(total, DEVICE_AXIS)
        self._last_sum[...] = total[0]
        return total.reshape(values.shape).astype(values.dtype)

    def gather_values(self, values: Array) -> Array:
        """Concatenate the real `values` of all shards on the last axis, with a zero derivative."""
        values = jax.lax.stop_gradient(values)
        if self._last_sum is None:
            return jax.lax.all_gather(values, DEVICE_AXIS, axis=values.ndim - 1, tiled=True)
        is_own = jnp.arange(self._layout.shard_count)[:, None] == self.get_shard_index()
        gathered = self.sum_values(jnp.where(is_own, values[..., None, :], 0))
        return gathered.reshape(*values.shape[:-1], -1)
