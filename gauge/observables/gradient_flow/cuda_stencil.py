"""A stencil on an NVIDIA GPU: one launch, with a thread per link or plaquette and configuration."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gauge.cuda import launch
from gauge.cuda.emitter import KernelSource, emit_kernel
from gauge.heatbath.algebra import Element, from_parts
from gauge.observables.gradient_flow.stencils import Fields, Stencil, get_lane_range
from gauge.thread_functions import Store, load_element

# It allows a thread 168 registers, as in the heat bath.
_MIN_BLOCK_COUNT = 3


def apply_stencil(
    stencil: Stencil, table: Array, links: Array, fields: Fields, parameters: Array
) -> Fields:
    """As `xla_stencil.apply_stencil`."""
    first_lane, lane_count = get_lane_range(links)
    sizes = [first_lane, lane_count, links[0, 0].size, len(table), links.shape[1], links.shape[-1]]
    arrays = fields | {"neighbours": links, "table": table, "sizes": jnp.array(sizes, np.int32)}
    arrays |= {"parameters": parameters} if stencil.parameter_count else {}
    outputs = launch.launch_kernel(
        emit_stencil_kernel(stencil, links.dtype),
        len(table) * lane_count,
        {name: each.ravel() for name, each in arrays.items()},
    )
    return {name: outputs[name].reshape(field.shape) for name, field in fields.items()}


@functools.cache
def emit_stencil_kernel(stencil: Stencil, dtype: np.dtype) -> KernelSource:
    """The kernel of `stencil`, for any extents and number of configurations."""
    dtypes: dict[str, DTypeLike] = {"table": np.int32, "sizes": np.int32, "neighbours": dtype}
    dtypes |= {name: dtype for name, _ in stencil.part_counts}
    dtypes |= {"parameters": dtype} if stencil.parameter_count else {}
    return emit_kernel(functools.partial(_update_lane, stencil), dtypes, _MIN_BLOCK_COUNT)


def _update_lane(stencil: Stencil, thread_index: Array, **arrays: Array) -> dict[str, list[Store]]:
    """The thread function. `arrays` are those of `apply_stencil`, flattened."""
    first_lane, lane_count, sheet_size, sheet_count, link_sheet_count, configuration_count = (
        load_element(arrays["sizes"], index) for index in range(6)
    )
    sheet = jax.lax.div(thread_index, lane_count)
    lane = thread_index - sheet * lane_count
    configuration = lane - jax.lax.div(lane, configuration_count) * configuration_count
    representation, slot_count = stencil.representation, sum(map(len, stencil.paths[0]))

    def list_indices(first: Array, stride: Array, part_count: int) -> list[Array]:
        return [jnp.int64(first) + part * jnp.int64(stride) for part in range(part_count)]

    def load_parts(name: str, indices: list[Array]) -> list[Array]:
        return [load_element(arrays[name], index) for index in indices]

    def load_link(slot: int) -> Element:
        """Memory traffic limits the kernel, so dependent entries are computed."""
        indices = list_indices(
            load_element(arrays["table"], sheet * slot_count + slot) * configuration_count + lane,
            link_sheet_count * sheet_size,
            2 * representation.independent_entry_count,
        )
        return representation.complete_entries(from_parts(load_parts("neighbours", indices)))

    indices = {
        name: list_indices(sheet * sheet_size + first_lane + lane, sheet_count * sheet_size, count)
        for name, count in stencil.part_counts
    }
    parameter_indices = list_indices(configuration, configuration_count, stencil.parameter_count)
    parts = stencil.compute_parts(
        load_link,
        {name: load_parts(name, each) for name, each in indices.items()},
        load_parts("parameters", parameter_indices),
    )
    return {name: list(map(Store, each, parts[name])) for name, each in indices.items()}
