"""SU(2) and SU(3)."""

import cmath
import math
from functools import reduce
from itertools import combinations
from operator import add

import jax
import jax.numpy as jnp
from jax import Array

from gauge import trig
from gauge.compiler import insert_fusion_barrier
from gauge.groups import matrices
from gauge.groups.group import Group

# The Hermitian part of (this phase) U shares U's eigenvectors. It merges two distinct eigenvalues
# only if their phases add to a value that no symmetric configuration has.
_GENERIC_PHASE = cmath.exp(-1.3j)
# At this value of tr X†X, the eigenvalues of X are below 4.9, and the series errs by 3e-18.
_MAX_SQUARED_NORM, _EXPONENTIAL_DEGREE = 36, 36


class SpecialUnitary(Group):
    """Elements are complex matrices, `[N, N, ...]`."""

    @property
    def dimension(self) -> int:
        return self.colour_count**2 - 1

    def multiply_elements(self, left: Array, right: Array) -> Array:
        return matrices.matmul(left, right)

    def invert_element(self, element: Array) -> Array:
        return matrices.compute_adjoint(element)

    def multiply_by_phase(self, element: Array, angle: Array) -> Array:
        return element * insert_fusion_barrier(trig.cis(angle))

    def compute_trace(self, element: Array) -> Array:
        return (
            reduce(add, (element[k, k].real for k in range(self.colour_count))) / self.colour_count
        )

    def build_diagonal(self, angles: Array) -> Array:
        return self._compute_eigenvalues(angles) * matrices.build_identity_mask(
            self.colour_count, angles.ndim - 1
        )

    def diagonalise_element(self, element: Array) -> tuple[Array, Array]:
        rotated = _GENERIC_PHASE * element
        frame = matrices.compute_eigenvectors(rotated + matrices.compute_adjoint(rotated))
        diagonal = self.conjugate_element(element, self.invert_element(frame))
        return jnp.angle(jnp.stack([diagonal[k, k] for k in range(self.rank)])), frame

    def permute_colours(self, element: Array, permutation: Array, sign: Array) -> Array:
        permuted = self.conjugate_element(element, self.invert_element(permutation))
        return jnp.where(sign < 0, jnp.conj(permuted), permuted)

    def sample_conjugacy_class(self, angles: Array, uniforms: Array) -> Array:
        frame = self._sample_frame(uniforms)
        return self.multiply_elements(
            frame * self._compute_eigenvalues(angles), self.invert_element(frame)
        )

    def transform_uniforms(self, uniforms: Array) -> Array:
        return self._sample_frame(uniforms[self.rank :]) * self._compute_eigenvalues(
            trig.TAU * uniforms[: self.rank]
        )

    def to_stored(self, element: Array) -> Array:
        return jnp.moveaxis(insert_fusion_barrier(element), (0, 1), (-2, -1))

    def from_stored(self, stored: Array) -> Array:
        return jnp.moveaxis(stored, (-2, -1), (0, 1))

    def convert_to_matrix(self, element: Array) -> Array:
        return element

    def project_to_group(self, element: Array) -> Array:
        first = _normalise_vector(element[:, 0])
        if self.colour_count == 2:
            return matrices.build_su2_matrix(*first)
        overlap = reduce(add, jnp.conj(first) * element[:, 1])
        second = _normalise_vector(element[:, 1] - overlap * first)
        return matrices.build_su3_matrix(list(first), list(second))

    def project_to_algebra(self, matrix: Array) -> Array:
        mean_phase = reduce(add, (row[k].imag for k, row in enumerate(matrix))) / len(matrix)
        identity = matrices.build_identity_mask(len(matrix), matrix.ndim - 2)
        return insert_fusion_barrier(
            0.5 * (matrix - matrices.compute_adjoint(matrix)) - 1j * mean_phase * identity
        )

    def build_algebra_element(self, coordinates: Array) -> Array:
        # The basis is i / √2 times the generalised Gell-Mann matrices.
        size, remaining = self.colour_count, iter(coordinates * math.sqrt(0.5))
        rows = [[0j * coordinates[0]] * size for _ in range(size)]
        for row, column in combinations(range(size), 2):
            entry = jax.lax.complex(next(remaining), next(remaining))
            rows[row][column], rows[column][row] = entry, -jnp.conj(entry)
        for last, coordinate in enumerate(remaining, 1):
            entry = 1j * math.sqrt(2 / (last * (last + 1))) * coordinate
            for k in range(last + 1):
                rows[k][k] += entry if k < last else -last * entry
        return matrices.from_rows(rows)

    def compute_inner_product(self, left: Array, right: Array) -> Array:
        products = left.real * right.real + left.imag * right.imag
        return insert_fusion_barrier(reduce(add, (entry for row in products for entry in row)))

    def compute_exponential(self, algebra_element: Array) -> Array:
        x = insert_fusion_barrier(algebra_element)
        identity = matrices.build_identity_mask(len(x), x.ndim - 2)
        squared_norm = self.compute_inner_product(x, x)
        if self.colour_count == 2:
            angle = jnp.sqrt(squared_norm / 2 + 1e-30)
            return insert_fusion_barrier(trig.cos(angle) * identity + trig.sin(angle) / angle * x)
        square = matrices.matmul(x, x)
        cube_trace = reduce(add, (square[j, k] * x[k, j] for j in range(3) for k in range(3)))
        constant, linear, quadratic = _compute_exponential_coefficients(
            squared_norm, insert_fusion_barrier(cube_trace.imag / 3)
        )
        return insert_fusion_barrier(constant * identity + linear * x + quadratic * square)

    def convert_gradient_to_force(self, element: Array, gradient: Array) -> Array:
        transpose = jnp.swapaxes(insert_fusion_barrier(gradient), 0, 1)
        return self.project_to_algebra(matrices.matmul(element, transpose))

    def _compute_eigenvalues(self, angles: Array) -> Array:
        return trig.cis(jnp.stack(self.compute_eigenphases(angles)))

    def _sample_frame(self, uniforms: Array) -> Array:
        """A matrix that is Haar-distributed up to the phases of its columns."""
        fractions, phases = (
            uniforms[: len(uniforms) // 2],
            trig.cis(trig.TAU * uniforms[len(uniforms) // 2 :]),
        )
        top, bottom = jnp.sqrt(fractions[0]), jnp.sqrt(1 - fractions[0]) * phases[0]
        if self.colour_count == 2:
            return matrices.build_su2_matrix(top, bottom)
        # The first column is uniform on S⁵, and (top, bottom) selects a second, orthogonal one.
        sine_squared = jnp.sqrt(fractions[1])
        sine, cosine = jnp.sqrt(sine_squared), jnp.sqrt(1 - sine_squared)
        upper, lower = jnp.sqrt(fractions[2]) * phases[1], jnp.sqrt(1 - fractions[2]) * phases[2]
        return matrices.build_su3_matrix(
            [cosine, sine * upper, sine * lower],
            [
                -sine * top,
                cosine * top * upper - bottom * jnp.conj(lower),
                cosine * top * lower + bottom * jnp.conj(upper),
            ],
        )


def _normalise_vector(vector: Array) -> Array:
    squared_norm = reduce(add, matrices.compute_squared_modulus(vector))
    return insert_fusion_barrier(vector * (1 / jnp.sqrt(squared_norm)))


def _compute_exponential_coefficients(
    squared_norm: Array, imaginary_determinant: Array
) -> tuple[Array, ...]:
    """The a, b and c with exp X = a + b X + c X², for X in su(3), from tr X†X and Im det X.

    Horner's method sums the Taylor series modulo X³ = det X - ½ tr(X†X) X. Unlike a formula in
    the eigenvalues, it has no singularity where they coincide.
    """
    # Each coefficient is a pair of its real and imaginary parts, since real arithmetic vectorises.
    zero = jnp.where(squared_norm <= _MAX_SQUARED_NORM, jnp.zeros_like(squared_norm), jnp.nan)
    a = b = c = zero, zero
    half_norm = squared_norm / 2
    for power in range(_EXPONENTIAL_DEGREE, -1, -1):
        a, b, c = (
            (
                1 / math.factorial(power) - imaginary_determinant * c[1],
                imaginary_determinant * c[0],
            ),
            (a[0] - half_norm * c[0], a[1] - half_norm * c[1]),
            b,
        )
    return insert_fusion_barrier(tuple(jax.lax.complex(*parts) for parts in (a, b, c)))
