"""Tori: U(1) and diagonal SU(3)."""

from functools import reduce
from operator import add

import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge import trig
from gauge.compiler import insert_fusion_barrier
from gauge.groups import matrices
from gauge.groups.group import Group


class Abelian(Group):
    """Elements are their angles, `[rank, ...]`, which are wrapped only on output."""

    @property
    def dimension(self) -> int:
        return self.rank

    def multiply_elements(self, left: Array, right: Array) -> Array:
        return left + right

    def invert_element(self, element: Array) -> Array:
        return -element

    def multiply_by_phase(self, element: Array, angle: Array) -> Array:
        return element + angle

    def compute_trace(self, element: Array) -> Array:
        return self.compute_class_trace(element)

    def build_diagonal(self, angles: Array) -> Array:
        return angles

    def diagonalise_element(self, element: Array) -> tuple[Array, Array]:
        return trig.wrap_angle(element), jnp.zeros_like(element)

    def permute_colours(self, element: Array, permutation: Array, sign: Array) -> Array:
        phases = jnp.stack(self.compute_eigenphases(element))
        return sign * matrices.matmul(phases[None], permutation[:, : self.rank])[0]

    def conjugate_element(self, element: Array, frame: Array) -> Array:
        return element

    def sample_conjugacy_class(self, angles: Array, uniforms: Array) -> Array:
        return angles

    def transform_uniforms(self, uniforms: Array) -> Array:
        return trig.TAU * (uniforms - 0.5)

    def to_stored(self, element: Array) -> Array:
        angles = insert_fusion_barrier(trig.wrap_angle(element))
        return angles[0] if self.rank == 1 else jnp.moveaxis(angles, 0, -1)

    def from_stored(self, stored: Array) -> Array:
        return stored[None] if self.rank == 1 else jnp.moveaxis(stored, -1, 0)

    def convert_to_matrix(self, element: Array) -> Array:
        eigenvalues = trig.cis(jnp.stack(self.compute_eigenphases(element)))
        return eigenvalues * matrices.build_identity_mask(self.colour_count, element.ndim - 1)

    def project_to_group(self, element: Array) -> Array:
        return trig.wrap_angle(element)

    def project_to_algebra(self, matrix: Array) -> Array:
        phases = jnp.stack([row[k].imag for k, row in enumerate(matrix)])
        return _apply_linear_map(np.linalg.solve(self._metric, np.transpose(self.charges)), phases)

    def build_algebra_element(self, coordinates: Array) -> Array:
        return _apply_linear_map(np.linalg.cholesky(np.linalg.inv(self._metric)), coordinates)

    def compute_inner_product(self, left: Array, right: Array) -> Array:
        return reduce(add, left * _apply_linear_map(self._metric, right))

    def compute_exponential(self, algebra_element: Array) -> Array:
        return algebra_element

    def convert_gradient_to_force(self, element: Array, gradient: Array) -> Array:
        return _apply_linear_map(-np.linalg.inv(self._metric), gradient)

    @property
    def _metric(self) -> np.ndarray:
        """The inner product of the algebra in terms of angles, `[rank, rank]`."""
        return np.transpose(self.charges) @ np.array(self.charges)


def _apply_linear_map(matrix: np.ndarray, vectors: Array) -> Array:
    """A constant `matrix` times `vectors` `[column, ...]`, in the precision of the latter."""
    return jnp.stack(
        [
            reduce(add, (entry * vector for entry, vector in zip(row, vectors, strict=True)))
            for row in matrix.tolist()
        ]
    )
