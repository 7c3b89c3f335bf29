"""Wilson and Polyakov loops. The last direction is time, and the others are space."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from gauge import trig
from gauge.compiler import insert_fusion_barrier
from gauge.groups import Group
from gauge.lattice import Links, average_over_sites, shift_field
from gauge.plaquette_weights import UNIFORM_WEIGHTS, PlaquetteWeights, build_twist_mask


def wilson_loop_name(width: int, duration: int) -> str:
    """The column name of W(R, T), with R = `width` and T = `duration`."""
    return f"wilson_loop_{width}x{duration}"


def correlator_name(distance: int) -> str:
    """The column name of the Polyakov correlator at `distance`."""
    return f"polyakov_correlator_{distance}"


def wilson_loops(
    group: Group,
    links: Links,
    sizes: Iterable[tuple[int, int]],
    weights: PlaquetteWeights = UNIFORM_WEIGHTS,
) -> dict[str, Array]:
    """Re tr W / N of each rectangle, R in space by T in time, over sites and space directions.

    A loop has the phase of any twist of `weights` that it encloses. One that would cross an open
    boundary is omitted.
    """
    dimension_count = len(links)
    time = dimension_count - 1

    @functools.cache
    def compute_line(direction: int, length: int) -> Array:
        """The product of two cached halves, so that the cost grows as log(`length`)."""
        if length == 1:
            return links[direction]
        half = length // 2
        rest = shift_field(compute_line(direction, length - half), direction, dimension_count, half)
        return insert_fusion_barrier(group.multiply_elements(compute_line(direction, half), rest))

    def measure_loop(space: int, width: int, duration: int) -> Array:
        spatial_line, temporal_line = compute_line(space, width), compute_line(time, duration)
        first_path = group.multiply_elements(
            spatial_line, shift_field(temporal_line, space, dimension_count, width)
        )
        second_path = group.multiply_elements(
            temporal_line, shift_field(spatial_line, time, dimension_count, duration)
        )
        loops = group.multiply_elements(first_path, group.invert_element(second_path))
        traces = group.compute_trace(
            weights.twist_loops(group, loops, (space, time), (width, duration))
        )
        return average_over_sites(traces[..., :-duration, :] if weights.is_open else traces)

    return {
        wilson_loop_name(*size): jnp.stack([measure_loop(mu, *size) for mu in range(time)]).mean(
            axis=0
        )
        for size in sizes
    }


def polyakov_field(group: Group, links: Links) -> Array:
    """tr / N of the line that winds around time, complex, `[x₀, …, x_{D-2}, configuration]`."""
    lines = _multiply_along_time(group, links[-1])
    if group.is_abelian:
        return insert_fusion_barrier(
            trig.cis(jnp.stack(group.compute_eigenphases(lines))).mean(axis=0)
        )
    return insert_fusion_barrier(
        jnp.trace(group.to_stored(lines), axis1=-2, axis2=-1) / group.colour_count
    )


def polyakov_loop(field: Array) -> dict[str, Array]:
    """The real part and the modulus of the spatial mean of `field`, from `polyakov_field`.

    Centre symmetry averages the real part to zero, so the modulus is the order parameter.
    """
    mean = average_over_sites(field)
    return {"polyakov_loop": mean.real, "polyakov_loop_modulus": jnp.abs(mean)}


def polyakov_correlators(
    field: Array, distances: Iterable[int], weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> dict[str, Array]:
    """The mean of Re P(x) P(x + r)* over sites and spatial axes, for each r in `distances`.

    P(x + r) has the phase of any twist of `weights` between the two loops.
    """
    time = space_dimension_count = field.ndim - 1

    def transport_field(mu: int, distance: int) -> Array:
        shifted_field = shift_field(field, mu, space_dimension_count, distance)
        if not weights.twists:
            return shifted_field
        mask = build_twist_mask((*field.shape[:-1], 1), (mu, time), (distance, 1))
        angle = trig.TAU * jnp.asarray(weights.get_twist((mu, time), time + 1))
        return shifted_field * trig.cis(mask * angle)

    def measure_correlator(distance: int) -> Array:
        shifted_fields = jnp.stack(
            [transport_field(mu, distance) for mu in range(space_dimension_count)]
        )
        return average_over_sites((field * jnp.conj(shifted_fields)).real)

    return {correlator_name(distance): measure_correlator(distance) for distance in distances}


def _multiply_along_time(group: Group, elements: Array) -> Array:
    """A pairwise reduction. A scan crashes XLA's CPU compiler for SU(3) on small lattices."""
    while (length := elements.shape[-2]) > 1:
        pairs = group.multiply_elements(elements[..., :-1:2, :], elements[..., 1::2, :])
        elements = insert_fusion_barrier(
            jnp.concatenate([pairs, elements[..., length // 2 * 2 :, :]], axis=-2)
        )
    return elements[..., 0, :]
