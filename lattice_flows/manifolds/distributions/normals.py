"""Normal distributions, wrapped onto a torus or projected onto a sphere."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike
from scipy import linalg

from gauge import trig
from lattice_flows.limits import MAX_SCALE
from lattice_flows.manifolds.distributions.base import Distribution, reshape_to_column
from lattice_flows.manifolds.spaces import (
    Sphere,
    Torus,
    count_uniforms_for_normals,
    normalise_vectors,
    transform_to_normals,
)
from lattice_flows.manifolds.validation import (
    broadcast_parameter,
    convert_parameter,
    get_namespace,
    require_values,
    validate_mean,
    validate_points,
)

# The sum over `_WINDINGS` is exact to rounding below this scale, and the Fourier series above it.
_FOURIER_SCALE = 1.7
_WINDINGS, _FREQUENCIES = np.arange(-2, 3), np.arange(1, 6)


class WrappedNormal(Distribution, nnx.Module):
    """The distribution of θ_j = (mean_j + scale_j z_j) mod 2π on a torus, for standard normal z_j.

    `scale` is one number for all angles, or one for each.
    """

    def __init__(self, mean: ArrayLike, scale: ArrayLike) -> None:
        self.location = nnx.Param(angles := validate_mean(mean))
        scales = broadcast_parameter("scale", scale, len(angles))
        is_valid = (scales > 0) & (scales <= MAX_SCALE)
        require_values("scale", scales, is_valid, f"above 0 and at most {MAX_SCALE}")
        self.log_scale = nnx.Param(get_namespace(scales).log(scales))
        self.space, self.uniform_count = Torus(len(angles)), count_uniforms_for_normals(len(angles))

    @property
    def mean(self) -> Any:
        """The value of `location`, `[dim]`."""
        return self.location.get_value()

    @property
    def scale(self) -> Any:
        """exp(`log_scale`), `[dim]`."""
        return get_namespace(log_scale := self.log_scale.get_value()).exp(log_scale)

    def transform_uniforms(self, uniforms: Array) -> Array:
        normals = transform_to_normals(uniforms, self.space.dim)
        offsets = reshape_to_column(self.scale, uniforms) * normals
        return trig.TAU * trig.convert_to_turns(reshape_to_column(self.mean, uniforms) + offsets)

    def log_density(self, points: Array) -> Array:
        points = validate_points(self.space, points)
        xp = get_namespace(scale := reshape_to_column(self.scale, points))
        offsets = trig.wrap_angle(points - reshape_to_column(self.mean, points))
        images = offsets + trig.TAU * reshape_to_column(_WINDINGS, offsets[None])
        log_sums = jax.nn.logsumexp(-((images / scale) ** 2) / 2, axis=0)
        log_terms = log_sums + xp.log(math.sqrt(trig.TAU) / scale)
        is_wide = scale > _FOURIER_SCALE
        if xp is not np or is_wide.any():
            frequencies = reshape_to_column(_FREQUENCIES, offsets[None])
            amplitudes = is_wide * xp.exp(-((frequencies * scale) ** 2) / 2)
            series = 2 * (amplitudes * trig.cos(frequencies * offsets)).sum(axis=0)
            log_terms = jnp.where(is_wide, jnp.log1p(series), log_terms)
        return log_terms.sum(axis=0)


class ProjectedNormal(Distribution, nnx.Module):
    """The distribution of x/|x| on a sphere, where x is normal with `mean` and `covariance`.

    `covariance` is a matrix, its diagonal, or one variance. The default is the identity. Its
    Cholesky factor is diag(exp(`log_scale`)) (1 + `shear`), with `shear` strictly lower triangular.
    Only a matrix has a `shear` to train.
    """

    def __init__(self, mean: ArrayLike, covariance: ArrayLike | None = None) -> None:
        self.location = nnx.Param(vector := validate_mean(mean, min_length=2))
        size = len(vector)
        self.space, self.uniform_count = Sphere(size - 1), count_uniforms_for_normals(size)
        factor = _factorise_covariance(1 if covariance is None else covariance, size)
        xp = get_namespace(factor)
        diagonal = xp.diag(factor) if factor.ndim == 2 else factor
        self.log_scale = nnx.Param(xp.log(diagonal))
        self.shear = (
            nnx.Param(xp.tril(factor / diagonal[:, None], -1)) if factor.ndim == 2 else None
        )

    @property
    def mean(self) -> Any:
        """The value of `location`, `[size]`."""
        return self.location.get_value()

    @property
    def covariance(self) -> Any:
        """The matrix `[size, size]`, or its diagonal `[size]` if no matrix was given."""
        xp = get_namespace(factor := self._compute_factor())
        if factor.ndim == 2:
            return _apply_matrix(factor, factor.T)
        return factor**2 if self.shear is None else xp.diag(factor**2)

    def transform_uniforms(self, uniforms: Array) -> Array:
        normals = transform_to_normals(uniforms, self.space.size)
        offsets = _apply_matrix(self._compute_factor(), normals)
        return normalise_vectors(reshape_to_column(self.mean, uniforms) + offsets)

    def log_density(self, points: Array) -> Array:
        points, size = validate_points(self.space, points), self.space.size
        xp = get_namespace(factor := self._compute_factor())
        if factor.ndim == 1:
            inverse = 1 / factor
            whitened_mean = inverse * self.mean
        else:
            solve = (linalg if xp is np else jax.scipy.linalg).solve_triangular
            inverse = solve(factor, np.eye(size), lower=True)
            whitened_mean = (inverse * self.mean).sum(axis=1)
        # With determinant 1, no term of order `size` has to cancel in the points' precision.
        whitened = _apply_matrix(inverse * xp.exp(self.log_scale.get_value().mean()), points)
        length = jnp.sqrt((whitened**2).sum(axis=0))
        mean = reshape_to_column(whitened_mean, points)
        projection = (mean * whitened).sum(axis=0) / length
        squared_distance = ((mean - projection * whitened / length) ** 2).sum(axis=0)
        return (
            _compute_log_radial_integral(projection, size)
            - size * jnp.log(length)
            - squared_distance / 2
        )

    def _compute_factor(self) -> Any:
        """Return the Cholesky factor, or only its diagonal if the rest is a constant zero."""
        xp = get_namespace(log_scale := self.log_scale.get_value())
        shear = np.zeros(()) if self.shear is None else self.shear.get_value()
        if isinstance(shear, np.ndarray) and not shear.any():
            return xp.exp(log_scale)
        return xp.exp(log_scale)[:, None] * (xp.eye(len(shear)) + xp.tril(shear, -1))


def _compute_log_radial_integral(t: Array, size: int) -> Array:
    """Return log ∫ r^(size - 1) exp(-(r - t)²/2) dr, minus its value at t = 0.

    This is the trapezoid rule in u = log(r / peak), with every term relative to the peak. The usual
    recurrence in `size` loses all precision at negative t.
    """
    # The peak solves r² - t r = size.
    log_ratio = jnp.arcsinh(t / (2 * math.sqrt(size)))
    peak = math.sqrt(size) * jnp.exp(log_ratio)
    width, step = 1 / jnp.sqrt(size + peak**2), 0.125
    nodes = reshape_to_column(np.arange(-12, 7, step), t[None]) / 3
    u = 3 * np.sinh(nodes) * width
    growth = jnp.expm1(u)
    terms = size * (u - growth) - (peak * growth) ** 2 / 2 + np.log(step * np.cosh(nodes))
    log_height = size * (log_ratio - jnp.expm1(-2 * log_ratio) / 2)
    constant = size / 2 * (math.log(size / 2) - 1) + math.log(2) - math.lgamma(size / 2)
    return log_height + (jax.nn.logsumexp(terms, axis=0) + jnp.log(width) + constant)


def _factorise_covariance(covariance: ArrayLike, size: int) -> Any:
    """Return the Cholesky factor `[size, size]` of a matrix, or the deviations `[size]`."""
    xp = get_namespace(matrix := convert_parameter("covariance", covariance))
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"covariance must be one number, or have shape ({size},) or ({size}, {size}), "
            f"got shape {matrix.shape}"
        )
    variances = xp.diag(matrix) if matrix.ndim == 2 else xp.broadcast_to(matrix, size)
    if xp is not np:
        return xp.linalg.cholesky(matrix) if matrix.ndim == 2 else xp.sqrt(variances)
    if (variances > 0).all():
        deviations = np.sqrt(variances)
        if matrix.ndim < 2:
            return deviations
        if np.count_nonzero(matrix) == size:
            return np.diag(deviations)
        if (np.abs(matrix - matrix.T) <= 1e-5 * np.outer(deviations, deviations)).all():
            with contextlib.suppress(np.linalg.LinAlgError):
                return np.linalg.cholesky(matrix)
    raise ValueError("covariance must be symmetric and positive definite")


def _apply_matrix(matrix: Any, vectors: Array) -> Array:
    """Multiply `vectors`, `[coordinate, ...]`, by `matrix`, which is 1D if it is diagonal."""
    if matrix.ndim == 1:
        return jnp.multiply(reshape_to_column(matrix, vectors), vectors)
    return jnp.tensordot(matrix, vectors, 1, precision="highest")
