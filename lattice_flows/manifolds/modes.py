"""A flow mixed with local densities at the modes that it lacks. Its log density is exact."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from gauge import trig
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.quantiles import Table
from lattice_flows.manifolds.spaces import (
    Space,
    Sphere,
    count_uniforms_for_normals,
    transform_to_normals,
)

_MIN_QUANTILE = 1e-15


def map_from_chart(space: Space, centre: ArrayLike, coordinates: Array) -> Array:
    """Map `coordinates` `[dim, batch]`, with origin at `centre`, to points `[size, batch]`.

    The chart covers the whole space. It is stereographic on a sphere. On a torus it is the normal
    quantile of each angle, so an angle that a mode leaves free has a standard normal coordinate.
    """
    centre = jnp.asarray(centre)[:, None]
    if not isinstance(space, Sphere):
        return trig.TAU * trig.convert_to_turns(centre + trig.TAU * (ndtr(coordinates) - 0.5))
    square = (coordinates**2).sum(axis=0, keepdims=True)
    return _reflect_pole(centre, jnp.concatenate([1 - square, 2 * coordinates]) / (1 + square))


def map_to_chart(space: Space, centre: ArrayLike, points: Array) -> Array:
    """Map `points` `[size, batch]` to coordinates `[dim, batch]`; inverts `map_from_chart`."""
    centre = jnp.asarray(centre)[:, None]
    if not isinstance(space, Sphere):
        quantiles = trig.wrap_angle(points - centre) / trig.TAU + 0.5
        return ndtri(jnp.clip(quantiles, _MIN_QUANTILE, 1 - _MIN_QUANTILE))
    # The denominator is 1 + centre·point, without cancellation near the antipode.
    denominator = ((points + centre) ** 2).sum(axis=0) / 2
    # Within rounding of the antipode, the numerator may be zero too.
    resolution = 16 * jnp.finfo(denominator.dtype).eps
    coordinates = _reflect_pole(centre, points)[1:] / jnp.maximum(denominator, resolution**2)
    return jnp.where(denominator < resolution**2, 1 / resolution, coordinates)


def compute_chart_log_measure(space: Space, coordinates: Array) -> Array:
    """Return the log density `[batch]` of the uniform measure at `coordinates` `[dim, batch]`."""
    dim, square = space.dim, (coordinates**2).sum(axis=0)
    if not isinstance(space, Sphere):
        return -square / 2 - dim / 2 * math.log(trig.TAU)
    log_area = math.log(2) + (dim + 1) / 2 * math.log(math.pi) - math.lgamma((dim + 1) / 2)
    return dim * jnp.log(2 / (1 + square)) - log_area


def _reflect_pole(centre: Array, vectors: Array) -> Array:
    """Apply a symmetric orthogonal matrix that exchanges the first unit vector and `centre`."""
    sign = jnp.where(centre[0] < 0, -1.0, 1.0)
    axis = centre.at[0].add(sign)
    return sign * (2 * axis * (axis * vectors).sum(axis=0) / (axis**2).sum() - vectors)


class ModeDensity(NamedTuple):
    """A Student's t density in the chart at `centre`. Its tails are heavier than a mode's."""

    centre: ArrayLike
    """The origin of the chart, `[size]`."""
    offset: ArrayLike
    """The mean of the chart coordinates, `[dim]`."""
    factor: ArrayLike
    """The lower Cholesky factor of their scale matrix, `[dim, dim]`."""

    def transform_uniforms(self, space: Space, uniforms: Array) -> Array:
        """Map `uniforms` `[count_mode_uniforms(space), batch]` to points `[size, batch]`."""
        half_degrees = _count_half_degrees(space)
        scale = jax.lax.rsqrt(-jnp.log(uniforms[:half_degrees]).mean(axis=0))
        deviates = scale * transform_to_normals(uniforms[half_degrees:], space.dim)
        coordinates = jnp.matmul(self.factor, deviates, precision="highest")
        return map_from_chart(space, self.centre, jnp.asarray(self.offset)[:, None] + coordinates)

    def compute_log_density(self, space: Space, points: Array) -> Array:
        """Return the log density at `points` `[size, batch]`, relative to the uniform one."""
        half_dim, half_degrees = space.dim / 2, _count_half_degrees(space)
        coordinates = map_to_chart(space, self.centre, points)
        deviates = jax.scipy.linalg.solve_triangular(
            self.factor, coordinates - jnp.asarray(self.offset)[:, None], lower=True
        )
        log_normalisation = (
            math.lgamma(half_degrees + half_dim)
            - math.lgamma(half_degrees)
            - half_dim * math.log(trig.TAU * half_degrees)
            - jnp.log(jnp.diag(self.factor)).sum()
        )
        log_kernel = jnp.log1p((deviates**2).sum(axis=0) / (2 * half_degrees))
        log_density = log_normalisation - (half_degrees + half_dim) * log_kernel
        return log_density - compute_chart_log_measure(space, coordinates)


def count_mode_uniforms(space: Space) -> int:
    """Return the number of uniform variates per point of a `ModeDensity` on `space`."""
    return _count_half_degrees(space) + count_uniforms_for_normals(space.dim)


def _count_half_degrees(space: Space) -> int:
    """Return half the degrees of freedom. They grow with dim, to keep a Gaussian mode's ESS."""
    return max(space.dim, 5)


class ModeMixture(Flow):
    """The mixture of `flow` and `mode_count` instances of `ModeDensity`."""

    def __init__(self, flow: Flow, mode_count: int) -> None:
        super().__init__(flow.base, flow.bijection)
        space = flow.base.space
        self.modes = _ModeTables(space, mode_count)

    @property
    def uniform_count(self) -> int:
        return 1 + max(self.base.uniform_count, count_mode_uniforms(self.base.space))

    def set_modes(self, densities: list[ModeDensity], weights: np.ndarray) -> None:
        """Store `densities` and `weights` `[1 + mode_count]`, which sum to 1, the flow's first."""
        centres, offsets, factors = map(np.stack, zip(*densities, strict=True))
        self.modes.centres.set_value(centres)
        self.modes.offsets.set_value(offsets)
        self.modes.factors.set_value(factors)
        self.modes.weights.set_value(weights)

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        space, flat_uniforms = self.base.space, uniforms.reshape(len(uniforms), -1)
        mode_uniforms = flat_uniforms[1 : 1 + count_mode_uniforms(space)]
        flow_points, _ = super().transform_uniforms(flat_uniforms[1 : 1 + self.base.uniform_count])
        mode_points = jax.vmap(lambda mode: mode.transform_uniforms(space, mode_uniforms))(
            self.modes.get_densities()
        )
        thresholds = jnp.cumsum(self.modes.weights.get_value())[:-1, None]
        indices = (thresholds < flat_uniforms[0]).sum(axis=0)
        candidates = jnp.concatenate([flow_points[None], mode_points])
        points = jnp.take_along_axis(candidates, indices[None, None], axis=0)[0]
        points = points.reshape(space.size, *uniforms.shape[1:])
        return points, self.log_density(points)

    def log_density(self, points: Array) -> Array:
        space, columns = self.base.space, points.reshape(len(points), -1)
        mode_terms = jax.vmap(lambda mode: mode.compute_log_density(space, columns))(
            self.modes.get_densities()
        )
        terms = jnp.concatenate([super().log_density(columns)[None], mode_terms])
        log_weights = jnp.log(self.modes.weights.get_value())[:, None]
        return jax.nn.logsumexp(terms + log_weights, axis=0).reshape(points.shape[1:])


class _ModeTables(nnx.Module):
    """The fields of each `ModeDensity`, stacked, and the mixture's weights."""

    def __init__(self, space: Space, mode_count: int) -> None:
        self.centres = Table(np.zeros((mode_count, space.size)))
        self.offsets = Table(np.zeros((mode_count, space.dim)))
        self.factors = Table(np.zeros((mode_count, space.dim, space.dim)))
        self.weights = Table(np.zeros(mode_count + 1))

    def get_densities(self) -> ModeDensity:
        tables = self.centres, self.offsets, self.factors
        return ModeDensity(*(table.get_value() for table in tables))
