"""A pass over all links on a CPU, with consecutive links of one colour in the lanes of a vector.

The kernel reads the state as `[chain, link, part]`. It takes one chain at a time, and updates every
colour of a slab before the next slab, so a pass reads the memory about once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.heatbath.link_thread import LinkThread, load_sizes
from gauge.llvm import launch
from gauge.llvm.emitter import KernelSource, emit_kernel
from gauge.llvm.machine_code import count_lanes
from gauge.thread_functions import Store, load_element

# Slabs depend only on the lattice, so a chain does not depend on how many share its device. Chains
# with smaller slabs form groups of up to this size, which fill the lanes.
_SLAB_LINK_COUNT = 1024
_GROUP_THREAD_COUNT = 256
# A U(1) update is one short chain of dependent operations, so several vectors overlap well.
_MIN_PHASE_LANE_COUNT = 8


def apply_pass(
    thread: LinkThread, state: Array, inputs: dict[str, Array], colour_shape: tuple[int, int]
) -> tuple[Array, Array]:
    """As `accelerator_pass.apply_pass`."""
    (colour_count, site_count), chain_count = colour_shape, state.shape[-1]
    slab_size = _find_largest_divisor(site_count, _SLAB_LINK_COUNT)
    group_size = _find_largest_divisor(chain_count, max(_GROUP_THREAD_COUNT // slab_size, 1))
    slab_count = site_count // slab_size
    partition = jnp.array([colour_count, slab_count, slab_size, group_size], np.int32)
    sums = jnp.zeros((thread.measurement_count, slab_size, chain_count))
    outputs = launch.launch_kernel(
        emit_pass_kernel(thread),
        chain_count // group_size * slab_count * colour_count,
        group_size * slab_size,
        inputs
        | {"links": state, "partition": partition}
        | ({"measurement_sums": sums} if sums.size else {}),
    )
    return outputs.get("links", state), outputs.get("measurement_sums", sums).sum(axis=1)


def _find_largest_divisor(number: int, max_divisor: int) -> int:
    return next(divisor for divisor in range(max_divisor, 0, -1) if number % divisor == 0)


@functools.cache
def emit_pass_kernel(thread: LinkThread) -> KernelSource:
    """The kernel for a whole pass, with as many lanes as this processor has."""
    lane_count = count_lanes(thread.dtype)
    if thread.update.representation.entry_count == 1:
        lane_count = max(lane_count, _MIN_PHASE_LANE_COUNT)
    dtypes = thread.list_dtypes() | {"partition": np.dtype(np.int32)}
    return emit_kernel(functools.partial(_run_thread, thread), dtypes, lane_count)


def _run_thread(
    thread: LinkThread, block_index: Array, thread_index: Array, **arrays: Array
) -> dict[str, list[Store]]:
    """Blocks are `[group, slab, colour]`, and their threads `[chain of group, link of slab]`."""
    colour_count, slab_count, slab_size, group_size = (
        load_element(arrays["partition"], index) for index in range(4)
    )
    slab, colour = _divide_with_remainder(block_index, colour_count)
    group, slab = _divide_with_remainder(slab, slab_count)
    chain, offset = _divide_with_remainder(thread_index, slab_size)
    chain, link_count = group * group_size + chain, load_sizes(arrays)[0]
    entry_count = thread.update.representation.entry_count

    def list_indices(row: Array, column_count: int) -> list[Array]:
        first = jnp.int64(row) * column_count
        return [first + column for column in range(column_count)]

    return thread.update_link(
        arrays,
        colour,
        slab * slab_size + offset,
        chain,
        lambda link_index: list_indices(chain * link_count + link_index, 2 * entry_count),
        list_indices(chain * slab_size + offset, thread.measurement_count),
        # Arithmetic limits the kernel.
        entry_count,
    )


def _divide_with_remainder(index: Array, divisor: Array) -> tuple[Array, Array]:
    quotient = jax.lax.div(index, divisor)
    return quotient, index - quotient * divisor
