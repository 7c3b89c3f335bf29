"""The interface of a gauge group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
from jax import Array

from gauge import trig


@dataclass(frozen=True)
class Group(ABC):
    """A compact group, acting on whole arrays of elements.

    An element's own axes come first and any others follow, so that arithmetic runs along long
    contiguous rows. A conjugacy class is given by `rank` angles, also on the first axis.

    An element X of the Lie algebra has the shape of a group element: its angles for a torus, else
    a traceless anti-Hermitian matrix. The inner product is Re tr X†Y of the N × N matrices.
    """

    name: str
    charges: tuple[tuple[int, ...], ...]
    """Eigenvalue j of a class is exp(i charges[j] · angles)."""

    @property
    def colour_count(self) -> int:
        """N, the size of the matrices."""
        return len(self.charges)

    @property
    def rank(self) -> int:
        """The number of angles of a conjugacy class."""
        return len(self.charges[0])

    @property
    def is_abelian(self) -> bool:
        return self.dimension == self.rank

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The number of generators."""

    @abstractmethod
    def multiply_elements(self, left: Array, right: Array) -> Array:
        """The product `left` · `right`."""

    @abstractmethod
    def invert_element(self, element: Array) -> Array:
        """U†."""

    @abstractmethod
    def multiply_by_phase(self, element: Array, angle: Array) -> Array:
        """exp(i `angle`) U. Except for U(1), `angle` must be a multiple of 2π/N."""

    @abstractmethod
    def compute_trace(self, element: Array) -> Array:
        """Re tr U / N."""

    @abstractmethod
    def build_diagonal(self, angles: Array) -> Array:
        """The diagonal element of the class with these `angles`, `[rank, ...]`."""

    @abstractmethod
    def diagonalise_element(self, element: Array) -> tuple[Array, Array]:
        """The angles and a frame X with U = X `build_diagonal(angles)` X†."""

    @abstractmethod
    def permute_colours(self, element: Array, permutation: Array, sign: Array) -> Array:
        """Pᵀ U P, complex-conjugated where `sign` is -1.

        It preserves products, the real trace and the Haar measure.
        """

    @abstractmethod
    def sample_conjugacy_class(self, angles: Array, uniforms: Array) -> Array:
        """A uniform element of the class of `angles`, from `uniforms` `[dimension - rank, ...]`."""

    @abstractmethod
    def transform_uniforms(self, uniforms: Array) -> Array:
        """A Haar-distributed element, from `uniforms` `[dimension, ...]`."""

    @abstractmethod
    def to_stored(self, element: Array) -> Array:
        """The layout of files, with the element's axes last.

        The transposition is not fused with arithmetic, which would make it four times slower.
        """

    @abstractmethod
    def from_stored(self, stored: Array) -> Array:
        """The inverse of `to_stored`."""

    @abstractmethod
    def convert_to_matrix(self, element: Array) -> Array:
        """U in the fundamental representation, complex `[N, N, ...]`."""

    @abstractmethod
    def project_to_group(self, element: Array) -> Array:
        """`element` without its rounding errors: reunitarised, or with angles in [-π, π]."""

    @abstractmethod
    def project_to_algebra(self, matrix: Array) -> Array:
        """The orthogonal projection of a complex `matrix` `[N, N, ...]` onto the algebra."""

    @abstractmethod
    def build_algebra_element(self, coordinates: Array) -> Array:
        """The X with these `coordinates` `[dimension, ...]` in an orthonormal basis."""

    @abstractmethod
    def compute_inner_product(self, left: Array, right: Array) -> Array:
        """Re tr X†Y of the algebra elements X = `left` and Y = `right`."""

    @abstractmethod
    def compute_exponential(self, algebra_element: Array) -> Array:
        """The group element exp X. For SU(3), it is NaN where tr X†X > 36."""

    @abstractmethod
    def convert_gradient_to_force(self, element: Array, gradient: Array) -> Array:
        """The algebra element F with d/dε S(exp(εX) U) = -Re tr F†X at ε = 0.

        U is `element`, and `gradient` is `jax.grad` of S with respect to that array.
        """

    def sample_haar(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Haar-distributed elements, `[*element, *shape]`, from a JAX random `key`."""
        return self.transform_uniforms(jax.random.uniform(key, (self.dimension, *shape)))

    def build_identity(self, shape: tuple[int, ...]) -> Array:
        """Identity elements, `[*element, *shape]`."""
        return self.build_diagonal(jnp.zeros((self.rank, *shape)))

    def get_field_shape(self, elements: Array) -> tuple[int, ...]:
        """The shape of `elements` without the leading axes of one element."""
        return jax.eval_shape(self.compute_trace, elements).shape

    def compute_product(self, *elements: Array) -> Array:
        """The product of `elements`, from left to right."""
        return reduce(self.multiply_elements, elements)

    def conjugate_element(self, element: Array, frame: Array) -> Array:
        """X U X†, with U = `element` and X = `frame`."""
        return self.compute_product(frame, element, self.invert_element(frame))

    def compute_eigenphases(self, angles: Array) -> list[Array]:
        """charges[j] · `angles` for each of the N eigenvalues, unwrapped."""
        return [
            reduce(
                add, (charge * angle for charge, angle in zip(row, angles, strict=True) if charge)
            )
            for row in self.charges
        ]

    def compute_shortest_eigenphases(self, angles: Array) -> Array:
        """The eigenphases of the shortest path from the identity to a class."""
        phases = trig.wrap_angle(jnp.stack(self.compute_eigenphases(angles)))
        if self.colour_count < 3:
            return phases
        # A path within the group needs phases that sum to 0, so the largest is shifted by 2π.
        winding = jnp.round(phases.sum(axis=0) / trig.TAU)
        is_largest = jax.nn.one_hot(jnp.argmax(winding * phases, axis=0), self.colour_count, axis=0)
        return phases - trig.TAU * winding * is_largest

    def compute_class_trace(self, angles: Array) -> Array:
        """Re tr U / N of the class with these `angles`."""
        return reduce(add, map(trig.cos, self.compute_eigenphases(angles))) / self.colour_count
