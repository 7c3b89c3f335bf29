"""The gauge-equivariant coupling layer over any circle or sphere flow."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.flatten_util import ravel_pytree

from gauge import trig
from gauge.compiler import insert_fusion_barrier
from gauge.groups import SU2, SU3, Group, matrices
from gauge.lattice import Links, get_lattice, shift_field
from lattice_flows.manifolds.bijection import Bijection
from lattice_flows.manifolds.scalar import ScalarMap
from lattice_flows.manifolds.spaces import normalise_vectors
from lattice_flows.manifolds.torus import transform_angle
from lattice_flows.models.blocks.loops import (
    compute_frozen_features,
    compute_path_product,
    compute_staples,
)
from lattice_flows.models.blocks.masks import LinkMask
from lattice_flows.models.class_flow import convert_to_cell_point, convert_to_class_angles

# These negligible vectors complete the frame where the frozen loops commute.
_FRAME_OFFSETS = 1e-100 * np.array([[[0.6], [0.8], [0.0]], [[0.0], [0.6], [0.8]]])


def count_parameters(group: Group, transform: ScalarMap | Bijection) -> int:
    """Return the number of outputs that the conditioner of an `EquivariantCoupling` needs."""
    if isinstance(transform, Bijection):
        return sum(np.size(leaf) for leaf in jax.tree.leaves(nnx.state(transform, nnx.Param)))
    return group.rank * (transform.parameters + group.is_abelian)


class EquivariantCoupling(nnx.Module):
    """For each link U of `mask`, maps the plaquette P = U S to P′, and U to P′ S†.

    S is the first of `compute_staples`. `conditioner` maps `compute_frozen_features`,
    `[count_features, x₀, …, batch]`, to the parameters of `transform`,
    `[count_parameters, x₀, …, batch]`. It may combine the features of any sites.

    A `ScalarMap` transforms each angle of P's conjugacy class. A `Bijection` transforms P as a
    point of T¹, T² or S³, and the parameters are added to its weights.
    """

    def __init__(
        self,
        group: Group,
        mask: LinkMask,
        transform: ScalarMap | Bijection,
        conditioner: Callable[[Array], Array],
    ) -> None:
        if isinstance(transform, Bijection) and group == SU3:
            raise ValueError("transform must be a ScalarMap for SU(3), which is not a sphere")
        if not all(np.delete(mask.strides, mask.direction) % mask.period):
            raise ValueError(f"mask must not have two links of one plaquette, got {mask}")
        self.group, self.mask, self.transform = group, mask, transform
        self.conditioner = nnx.data(conditioner)

    def transform_links(self, links: Links, *, inverse: bool = False) -> tuple[Links, Array]:
        """Return the image of `links`, or their preimage, and that map's log |det| `[batch]`."""
        group, mu, lattice = self.group, self.mask.direction, get_lattice(links)
        sites, batch_size = np.flatnonzero(self.mask.select_sites(lattice)), links[0].shape[-1]

        def flatten_sites(field: Array) -> Array:
            return field.reshape(*field.shape[: -len(lattice) - 1], -1, batch_size)

        def select_lanes(field: Array) -> Array:
            active_values = flatten_sites(field)[..., sites, :]
            return insert_fusion_barrier(active_values.reshape(*active_values.shape[:-2], -1))

        parameters = self.conditioner(compute_frozen_features(group, links, self.mask))
        expected_shape = count_parameters(group, self.transform), *lattice, batch_size
        if parameters.shape != expected_shape:
            raise ValueError(f"conditioner must return {expected_shape}, got {parameters.shape}")
        parameters, staples = select_lanes(parameters), compute_staples(group, links, mu)
        staple = select_lanes(staples[0])
        loops = group.multiply_elements(select_lanes(links[mu]), staple)
        if not isinstance(self.transform, Bijection):
            loops, log_dets = _transform_class(group, self.transform, parameters, loops, inverse)
        elif group == SU2:
            frame = _build_frame(*map(select_lanes, self._compute_frame_loops(links, staples)))
            loops, log_dets = _transform_sphere(self.transform, parameters, loops, frame, inverse)
        else:
            loops, log_dets = _apply_bijection(
                self.transform, parameters, loops % trig.TAU, inverse
            )
        active_links = group.multiply_elements(
            insert_fusion_barrier(loops), group.invert_element(staple)
        )
        active_links = active_links.reshape(*active_links.shape[:-1], -1, batch_size)
        field = flatten_sites(jnp.asarray(links[mu])).at[..., sites, :].set(active_links)
        new_links = *links[:mu], field.reshape(links[mu].shape), *links[mu + 1 :]
        return new_links, log_dets.reshape(-1, batch_size).sum(axis=0)

    def _compute_frame_loops(self, links: Links, staples: list[Array]) -> tuple[Array, Array]:
        """Two frozen loops based at each active site: its own, and the next active site's."""
        group, nu = self.group, (self.mask.direction + 1) % len(links)
        distance = self.mask.period // math.gcd(self.mask.period, self.mask.strides[nu])
        loop = group.multiply_elements(group.invert_element(staples[1]), staples[0])
        return loop, group.conjugate_element(
            shift_field(loop, nu, len(links), distance),
            compute_path_product(group, links, [(nu, distance)]),
        )


def _transform_class(
    group: Group, scalar_map: ScalarMap, parameters: Array, loops: Array, inverse: bool
) -> tuple[Array, Array]:
    """Transform the eigenvalues of `loops` `[*element, lane]`, and keep the eigenvectors."""
    parameters = parameters.reshape(-1, group.rank, parameters.shape[-1])
    if group.is_abelian:
        angles, log_slopes = transform_angle(scalar_map, parameters, loops, inverse=inverse)
        return angles, log_slopes.sum(axis=0)
    angles, eigenvectors = group.diagonalise_element(loops)
    cell_point = insert_fusion_barrier(convert_to_cell_point(group, angles))
    image, log_slopes = (scalar_map.inverse if inverse else scalar_map.forward)(
        parameters, cell_point
    )
    new_angles, log_haar = convert_to_class_angles(group, insert_fusion_barrier(image))
    # A cell's eigenphases descend, so each eigenvector gets the new phase of its old rank.
    phases = group.compute_shortest_eigenphases(angles)
    ranks = jnp.argsort(jnp.argsort(-phases, axis=0), axis=0)
    new_phases = jnp.take_along_axis(jnp.stack(group.compute_eigenphases(new_angles)), ranks, 0)
    return (
        group.conjugate_element(group.build_diagonal(new_phases[: group.rank]), eigenvectors),
        log_slopes.sum(axis=0) + log_haar - convert_to_class_angles(group, cell_point)[1],
    )


def _transform_sphere(
    bijection: Bijection, parameters: Array, loops: Array, frame: Array, inverse: bool
) -> tuple[Array, Array]:
    """Transform SU(2) `loops` as points of S³, with the vector part in a covariant `frame`."""
    point = jnp.concatenate([(frame * _get_vector_part(loops)).sum(axis=1), loops[0, :1].real])
    image, log_dets = _apply_bijection(bijection, parameters, point, inverse)
    vector = (frame * image[:3, None]).sum(axis=0)
    top, bottom = image[3] + 1j * vector[0], vector[1] + 1j * vector[2]
    return matrices.build_su2_matrix(top, bottom), log_dets


def _apply_bijection(
    bijection: Bijection, parameters: Array, points: Array, inverse: bool
) -> tuple[Array, Array]:
    """Transform `points` `[coordinate, lane]`, adding each lane's `parameters` to the weights."""
    graph, weights, *tables = nnx.split(bijection, nnx.Param, ...)
    flat_weights, unflatten = ravel_pytree(weights)

    def transform_point(offsets: Array, point: Array) -> tuple[Array, Array]:
        conditioned = nnx.merge(graph, unflatten(flat_weights + offsets), *tables, copy=True)
        image, log_det = conditioned.transform_points(point[:, None], inverse=inverse)
        return image[:, 0], log_det[0]

    return jax.vmap(transform_point, -1, -1)(parameters, points)


def _get_vector_part(elements: Array) -> Array:
    """Return the components `[3, lane]` of SU(2) `elements` that conjugation rotates."""
    return jnp.stack([elements[0, 0].imag, elements[1, 0].real, elements[1, 0].imag])


def _build_frame(first_loop: Array, second_loop: Array) -> Array:
    """Return the orthonormal axes `[axis, component, lane]` that the two loops span."""
    first = normalise_vectors(_get_vector_part(first_loop) + _FRAME_OFFSETS[0])
    normal = jnp.cross(first, _get_vector_part(second_loop), axis=0)
    third = normalise_vectors(normal + jnp.cross(first, _FRAME_OFFSETS[1], axis=0))
    return jnp.stack([first, jnp.cross(third, first, axis=0), third])
