"""A pass over all links on an accelerator: a launch per colour, and a thread per link and chain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.cuda import launch
from gauge.cuda.emitter import KernelSource, emit_kernel
from gauge.heatbath.link_thread import LinkThread, PassKind, load_sizes
from gauge.thread_functions import Store, load_element, map_threads

# It allows a thread 168 registers, the fewest that hold an SU(3) update in float64.
_MIN_BLOCK_COUNT = 3


def apply_pass(
    thread: LinkThread,
    state: Array,
    inputs: dict[str, Array],
    colour_shape: tuple[int, int],
    uses_cuda: bool = True,
) -> tuple[Array, Array]:
    """`state` after a pass, and the sums `[measurement, chain]`; in plain XLA unless `uses_cuda`.

    `colour_shape` is the number of colours, and that of the updated links of each.
    """
    (colour_count, site_count), chain_count = colour_shape, state.shape[-1]
    sums = jnp.zeros((thread.measurement_count, site_count, chain_count))
    inputs, outputs = inputs | {"links": state.ravel()}, {}
    if thread.kind is not PassKind.MEASUREMENT:
        outputs["links"] = inputs["links"]
    if thread.estimator:
        outputs["measurement_sums"] = sums.ravel()

    def update_colour(colour: Array, outputs: dict[str, Array]) -> dict[str, Array]:
        arrays = inputs | outputs | {"colour": jnp.full(1, colour, np.int32)}
        if uses_cuda:
            return launch.launch_kernel(emit_pass_kernel(thread), site_count * chain_count, arrays)
        return map_threads(functools.partial(_run_thread, thread), site_count * chain_count, arrays)

    outputs = jax.lax.fori_loop(0, colour_count, update_colour, outputs)
    sums = outputs.get("measurement_sums", sums).reshape(sums.shape)
    return outputs.get("links", state).reshape(state.shape), sums.sum(axis=1)


@functools.cache
def emit_pass_kernel(thread: LinkThread) -> KernelSource:
    """The CUDA kernel for one colour."""
    dtypes = thread.list_dtypes() | {"colour": np.dtype(np.int32)}
    return emit_kernel(functools.partial(_run_thread, thread), dtypes, _MIN_BLOCK_COUNT)


def _run_thread(thread: LinkThread, thread_index: Array, **arrays: Array) -> dict[str, list[Store]]:
    link_count, site_count, chain_count, _ = load_sizes(arrays)
    site, representation = jax.lax.div(thread_index, chain_count), thread.update.representation
    chain, thread_count = thread_index - site * chain_count, jnp.int64(site_count * chain_count)

    def list_part_indices(link_index: Array) -> list[Array]:
        # In 64 bits these fold into the addresses, and take no registers of their own.
        first, stride = map(jnp.int64, (link_index * chain_count + chain, link_count * chain_count))
        return [first + part * stride for part in range(2 * representation.entry_count)]

    return thread.update_link(
        arrays,
        load_element(arrays["colour"], 0),
        site,
        chain,
        list_part_indices,
        [row * thread_count + jnp.int64(thread_index) for row in range(thread.measurement_count)],
        # Memory traffic limits the kernel.
        representation.independent_entry_count,
    )
