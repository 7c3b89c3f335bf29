"""Mixtures of Student's t densities on a sphere or torus, the base and kernels of a fit to data.

A space is a product of spheres: S^D has one factor of dimension d = D, and T^D has D circles. The
stereographic coordinates u of all factors are whitened jointly, z = W u - offset, and each factor's
part of z has a spherical t density with ν > d degrees of freedom. With W = √d and ν → d it is the
uniform density. With W² = 2ν and ν = 2κ it approaches a von Mises-Fisher density at large κ.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from gauge import trig
from gauge.compiler import insert_fusion_barrier
from lattice_flows.manifolds.bijection import scan_rows
from lattice_flows.manifolds.distributions import Distribution
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.modes import compute_chart_log_measure, map_from_chart, map_to_chart
from lattice_flows.manifolds.quantiles import Table
from lattice_flows.manifolds.spaces import Space, Sphere
from lattice_flows.manifolds.validation import get_namespace, validate_points

_CHUNK_SIZE = 1 << 16
"""The number of values in an intermediate array, which then stays in the cache."""
_MAX_UNROLLED_DIMENSION = 8
_MIN_SCALE = 1e-7
_MIN_EXCESS_DEGREES = 0.05


def embed_points(space: Space, points: Any) -> Any:
    """Map `points` `[size, ...]` to a unit vector for each factor, `[factor, d + 1, ...]`."""
    xp = get_namespace(points)
    if isinstance(space, Sphere):
        return points[None]
    return xp.stack([xp.cos(points), xp.sin(points)], axis=1)


def convert_to_points(space: Space, vectors: Any) -> Any:
    """Invert `embed_points`. The `vectors` need not be normalised."""
    xp = get_namespace(vectors)
    if isinstance(space, Sphere):
        return vectors[0] / xp.linalg.norm(vectors[0], axis=0)
    return xp.arctan2(vectors[:, 1], vectors[:, 0]) % trig.TAU


def map_to_coordinates(centre: Array, vectors: Array) -> Array:
    """Map `vectors` `[factor, d + 1, n]` to u `[D, n]`, with origin `centre` `[factor, d + 1]`."""
    coordinates = jax.vmap(map_to_chart, (None, 0, 0))(Sphere(centre.shape[1] - 1), centre, vectors)
    return coordinates.reshape(-1, vectors.shape[-1])


def map_from_coordinates(centre: Array, coordinates: Array) -> Array:
    """Invert `map_to_coordinates`."""
    by_factor = coordinates.reshape(len(centre), -1, coordinates.shape[-1])
    return jax.vmap(map_from_chart, (None, 0, 0))(Sphere(centre.shape[1] - 1), centre, by_factor)


class StudentComponent(NamedTuple):
    """One component, with W = diag(exp(`log_precision`)) (1 + `shear`). Its fields are arrays."""

    centre: Any
    """The origin of the coordinates, `[factor, d + 1]`."""
    offset: Any
    """`[D]`."""
    log_precision: Any
    """`[D]`."""
    shear: Any
    """`[D, D]`, of which only the strictly lower triangle is used."""
    log_excess_degrees: Any
    """log(ν - d), `[factor]`."""

    @classmethod
    def create_uniform(cls, space: Space) -> Self:
        """Return a component whose density is within about 0.1% of the uniform one."""
        centre, dim = embed_points(space, np.eye(1, space.size)[0]), space.dim
        log_precision = np.full(dim, math.log(dim // len(centre)) / 2)
        log_excess_degrees = np.full(len(centre), -8.0)
        return cls(centre, np.zeros(dim), log_precision, np.zeros((dim, dim)), log_excess_degrees)

    @classmethod
    def from_scale_matrix(cls, centre: Array, scale_matrix: Array, degrees: Array) -> Self:
        """Return the component with (WᵀW)⁻¹ = `scale_matrix` `[D, D]` and `degrees` `[factor]`."""
        identity = jnp.eye(len(scale_matrix))
        factor = jnp.linalg.cholesky(scale_matrix + _MIN_SCALE**2 * identity)
        scales = jnp.diag(factor)
        return cls(
            centre,
            jnp.zeros_like(scales),
            -jnp.log(scales),
            scales[:, None] * solve_triangular(factor, identity, lower=True) - identity,
            jnp.log(jnp.maximum(degrees - (centre.shape[1] - 1), _MIN_EXCESS_DEGREES)),
        )

    @property
    def factor_dim(self) -> int:
        """d."""
        return self.centre.shape[1] - 1

    @property
    def degrees(self) -> Array:
        """ν, `[factor, 1]`."""
        return self.factor_dim + jnp.exp(self.log_excess_degrees)[:, None]

    @property
    def whitening(self) -> Array:
        """W, `[D, D]`."""
        unit_triangle = jnp.eye(len(self.shear)) + jnp.tril(self.shear, -1)
        return jnp.exp(self.log_precision)[:, None] * unit_triangle

    def whiten_coordinates(self, coordinates: Array) -> Array:
        """Map u `[D, n]` to z `[factor, d, n]`."""
        matrix = insert_fusion_barrier(self.whitening)
        if len(matrix) > _MAX_UNROLLED_DIMENSION:
            products = jnp.matmul(matrix, coordinates, precision="highest")
        else:
            first, *others = (matrix[:, index, None] * row for index, row in enumerate(coordinates))
            products = sum(others, first)
        return (products - self.offset[:, None]).reshape(len(self.centre), self.factor_dim, -1)

    def compute_log_density(self, vectors: Array) -> Array:
        """Return the log density `[n]` at `vectors` `[factor, d + 1, n]`."""
        d, degrees = self.factor_dim, self.degrees
        coordinates = insert_fusion_barrier(map_to_coordinates(self.centre, vectors))
        deviates, exponents = self.whiten_coordinates(coordinates), (degrees + d) / 2
        log_measures = compute_chart_log_measure(
            Sphere(d), coordinates.reshape(deviates.shape).swapaxes(0, 1)
        )
        constants = gammaln(exponents) - gammaln(degrees / 2) - d / 2 * jnp.log(math.pi * degrees)
        degrees, constant = insert_fusion_barrier(
            (degrees, constants.sum() + self.log_precision.sum())
        )
        log_kernels = (degrees + d) / 2 * jnp.log(1 + (deviates**2).sum(axis=1) / degrees)
        return constant - (log_kernels + log_measures).sum(axis=0)

    def transform_uniforms(self, uniforms: Array) -> Array:
        """Map `uniforms` `[2 D]` to one point's vectors `[factor, d + 1]`.

        Given the j earlier entries of its factor, an entry of z has a t density with ν + j degrees
        of freedom, which Bailey's polar method samples.
        """
        radial, angular = uniforms.reshape(2, len(self.centre), self.factor_dim)
        squared_radii = jnp.expm1(
            -2 * jnp.log(radial) / (self.degrees + np.arange(radial.shape[1]))
        )
        ratios = jnp.sqrt(squared_radii) * trig.cos(trig.TAU * angular)
        earlier_squares = jnp.cumprod(1 + ratios**2, axis=1) / (1 + ratios**2)
        deviates = (ratios * jnp.sqrt(self.degrees * earlier_squares)).ravel()
        coordinates = solve_triangular(self.whitening, deviates + self.offset, lower=True)
        return map_from_coordinates(self.centre, coordinates[:, None])[..., 0]


class StudentMixture(Distribution, nnx.Module):
    """A mixture on `space` of `components`, whose fields are stacked, with `weights` `[K]`.

    Everything but the centres is trainable. The cost of compilation does not grow with K.
    """

    def __init__(self, space: Space, components: StudentComponent, weights: np.ndarray) -> None:
        self.space, self.uniform_count = space, 1 + 2 * space.dim
        self.centres = Table(components.centre)
        self.offsets = nnx.Param(components.offset)
        self.log_precisions = nnx.Param(components.log_precision)
        self.shears = nnx.Param(components.shear)
        self.log_excess_degrees = nnx.Param(components.log_excess_degrees)
        self.logits = nnx.Param(np.log(weights))

    @classmethod
    def create_uniform(cls, space: Space, component_count: int) -> Self:
        """Return a mixture of `component_count` uniform components, to load a saved one into."""
        component = StudentComponent.create_uniform(space)
        fields = (np.repeat(field[None], component_count, axis=0) for field in component)
        return cls(space, StudentComponent(*fields), np.ones(component_count))

    @property
    def component_count(self) -> int:
        """K."""
        return self.logits.shape[0]

    def select_components(self, indices: Array) -> StudentComponent:
        """Return the components at `indices`, stacked."""
        fields = self.centres, self.offsets, self.log_precisions, self.shears
        arrays = (jnp.asarray(field.get_value()) for field in (*fields, self.log_excess_degrees))
        return StudentComponent(*(array[indices] for array in arrays))

    def transform_uniforms(self, uniforms: Array) -> Array:
        columns = uniforms.reshape(len(uniforms), -1)
        thresholds = jnp.cumsum(jax.nn.softmax(self.logits.get_value()))[:-1]
        vectors = jax.lax.map(
            lambda row: self.select_components(row[0]).transform_uniforms(row[1]),
            (jnp.searchsorted(thresholds, columns[0]), columns[1:].T),
            batch_size=max(_CHUNK_SIZE // self.space.dim**2, 1),
        )
        points = convert_to_points(self.space, jnp.moveaxis(vectors, 0, -1))
        return points.reshape(self.space.size, *uniforms.shape[1:])

    def log_density(self, points: Array) -> Array:
        points = jnp.asarray(validate_points(self.space, points), float)
        vectors = insert_fusion_barrier(embed_points(self.space, points.reshape(len(points), -1)))
        count, log_weights = self.component_count, jax.nn.log_softmax(self.logits.get_value())
        chunk_count = min(math.ceil(count * max(points.size, 1) / _CHUNK_SIZE), count)
        chunk_length = math.ceil(count / chunk_count)
        chunk_count = math.ceil(count / chunk_length)

        def add_components(total: Array, indices: Array) -> tuple[Array, None]:
            terms = jax.vmap(StudentComponent.compute_log_density, (0, None))(
                self.select_components(indices), vectors
            )
            terms += jnp.where(indices < count, log_weights[indices], -jnp.inf)[:, None]
            return jnp.logaddexp(total, jax.nn.logsumexp(insert_fusion_barrier(terms), 0)), None

        # Without a checkpoint, the gradient would store a value for each component and point.
        total, _ = scan_rows(
            jax.checkpoint(add_components) if chunk_count > 2 else add_components,
            jnp.full(vectors.shape[-1], -jnp.inf),
            np.arange(chunk_count * chunk_length).reshape(chunk_count, -1),
        )
        return total.reshape(points.shape[1:])


class KernelMixture(Flow):
    """The density (1 - `kernel_weight`) `flow` + `kernel_weight` `kernels`."""

    def __init__(self, flow: Flow, kernels: StudentMixture, kernel_weight: float) -> None:
        super().__init__(flow.base, flow.bijection, train_base=True)
        self.kernels, self.weights = kernels, Table(np.array([1.0 - kernel_weight, kernel_weight]))

    @property
    def uniform_count(self) -> int:
        return 1 + self.kernels.uniform_count

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        flow_points, _ = super().transform_uniforms(uniforms[1:])
        is_from_flow = uniforms[0] < self.weights.get_value()[0]
        points = jnp.where(is_from_flow, flow_points, self.kernels.transform_uniforms(uniforms[1:]))
        return points, self.log_density(points)

    def log_density(self, points: Array) -> Array:
        log_weights = jnp.log(self.weights.get_value())
        return jnp.logaddexp(
            log_weights[0] + super().log_density(points),
            log_weights[1] + self.kernels.log_density(points),
        )
