"""The von Mises-Fisher distribution on a sphere, and the von Mises distribution on a torus.

Integrals over the angle θ from the mean are in s = log tan(θ/2), where the density on S^D is
proportional to sech^D(s) exp(-κ depth), with depth = 1 - cos θ. Its width is about 1/√D at any κ.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike
from scipy import special

from gauge import trig
from lattice_flows.limits import MAX_CONCENTRATION
from lattice_flows.manifolds.distributions.base import (
    Distribution,
    compute_log_sum,
    reshape_to_column,
)
from lattice_flows.manifolds.spaces import Sphere, Torus, normalise_vectors
from lattice_flows.manifolds.validation import (
    broadcast_parameter,
    get_namespace,
    require_values,
    validate_mean,
    validate_points,
)

# Wood's method accepts over 65% of its trials at any κ, so all fail with probability below 1e-16.
_TRIAL_COUNT = 36
# The trapezoid rule in s, in units of 1/√D. Both of its errors are below 1e-16.
_STEP = 0.125
_NODES = np.arange(-38, 38, _STEP)
# The double-exponential rule on a half line, in the same units.
_TAIL_ARGUMENTS = np.arange(-3, 3.7, _STEP)
_TAIL_NODES = np.exp(_TAIL_ARGUMENTS - np.exp(-_TAIL_ARGUMENTS))
_TAIL_WEIGHTS = _STEP * _TAIL_NODES * (1 + np.exp(-_TAIL_ARGUMENTS))


class VonMisesFisher(Distribution, nnx.Module):
    """The density ∝ exp(κ mean·x) on a sphere, with κ = `concentration` and `mean` normalised."""

    def __init__(self, mean: ArrayLike, concentration: ArrayLike) -> None:
        xp = get_namespace(vector := validate_mean(mean, min_length=2))
        if xp is np and not vector.any():
            raise ValueError("mean must not be zero, since it is normalised to a direction")
        # Scaling keeps the norm from overflowing.
        vector = vector / xp.abs(vector).max()
        self.direction = nnx.Param(vector / xp.linalg.norm(vector))
        self.asinh_concentration = nnx.Param(_encode_concentration(concentration, 1).reshape(()))
        self.space = Sphere(len(vector) - 1)
        self.uniform_count = 3 * _TRIAL_COUNT + self.space.uniform_count

    @property
    def mean(self) -> Any:
        """The unit vector along `direction`."""
        xp = get_namespace(direction := self.direction.get_value())
        return direction / xp.linalg.norm(direction)

    @property
    def concentration(self) -> Any:
        """κ = |sinh(`asinh_concentration`)|."""
        return _decode_concentration(self.asinh_concentration)

    def transform_uniforms(self, uniforms: Array) -> Array:
        return _sample_von_mises_fisher(uniforms, self.mean, self.concentration)

    def log_density(self, points: Array) -> Array:
        points, kappa = validate_points(self.space, points), self.concentration
        squared_distance = ((points - reshape_to_column(self.mean, points)) ** 2).sum(axis=0)
        return -kappa / 2 * squared_distance - _compute_log_normaliser(self.space.dim, kappa)


class VonMises(Distribution, nnx.Module):
    """The density ∝ exp Σ κ_j cos(θ_j - mean_j) on a torus.

    `concentration` is one κ for all angles, or one for each.
    """

    def __init__(self, mean: ArrayLike, concentration: ArrayLike) -> None:
        self.location = nnx.Param(angles := validate_mean(mean))
        self.asinh_concentration = nnx.Param(_encode_concentration(concentration, len(angles)))
        self.space = Torus(len(angles))
        self.uniform_count = (3 * _TRIAL_COUNT + Sphere(1).uniform_count) * self.space.dim

    @property
    def mean(self) -> Any:
        """The value of `location`, `[dim]`."""
        return self.location.get_value()

    @property
    def concentration(self) -> Any:
        """κ = |sinh(`asinh_concentration`)|, `[dim]`."""
        return _decode_concentration(self.asinh_concentration)

    def transform_uniforms(self, uniforms: Array) -> Array:
        angle_uniforms = uniforms.reshape(
            self.uniform_count // self.space.dim, self.space.dim, *uniforms.shape[1:]
        )
        x, y = _sample_von_mises_fisher(
            angle_uniforms, np.eye(2)[0], reshape_to_column(self.concentration, uniforms)
        )
        return trig.TAU * trig.convert_to_turns(
            jnp.arctan2(y, x) + reshape_to_column(self.mean, uniforms)
        )

    def log_density(self, points: Array) -> Array:
        points = validate_points(self.space, points)
        xp = get_namespace(kappa := reshape_to_column(self.concentration, points))
        half_chord = trig.sin((points - reshape_to_column(self.mean, points)) / 2)
        bessel = (special if xp is np else jax.scipy.special).i0e(kappa)
        return (-2 * kappa * half_chord**2 - xp.log(bessel)).sum(axis=0)


def _encode_concentration(concentration: ArrayLike, size: int) -> Any:
    """Return arsinh κ `[size]`, which is linear at κ = 0 and logarithmic at large κ."""
    values = broadcast_parameter("concentration", concentration, size)
    is_valid = (values >= 0) & (values <= MAX_CONCENTRATION)
    require_values("concentration", values, is_valid, f"from 0 to {MAX_CONCENTRATION:g}")
    return get_namespace(values).arcsinh(values)


def _decode_concentration(parameter: nnx.Param) -> Any:
    xp = get_namespace(value := parameter.get_value())
    return xp.abs(xp.sinh(value))


def _sample_von_mises_fisher(uniforms: Array, mean: Any, kappa: Any) -> Array:
    """Return points `[coordinate, ...]` about `mean`, with `kappa` broadcast over the batch."""
    space = Sphere(len(mean) - 1)
    trials = uniforms[: 3 * _TRIAL_COUNT].reshape(3, _TRIAL_COUNT, *uniforms.shape[1:])
    if get_namespace(kappa) is np:
        depth = _sample_depth(trials, space.dim, kappa)
    else:
        depth = _sample_depth(trials, space.dim, jax.lax.stop_gradient(kappa))
        depth = _attach_depth_derivative(space.dim, depth, kappa)
    tangent = _project_to_tangent(space.transform_uniforms(uniforms[3 * _TRIAL_COUNT :]), mean)
    height = (1 - depth) * reshape_to_column(mean, uniforms)
    return normalise_vectors(height + jnp.sqrt(depth * jnp.abs(2 - depth)) * tangent)


def _sample_depth(trials: Array, dim: int, kappa: Any) -> Array:
    """Return 1 - mean·x on S^dim, from the first of `trials` that Wood's method accepts."""
    b = _compute_peak(dim, kappa)
    radius = jnp.sqrt(1 - trials[0] ** (2 / (dim - 1))) if dim > 1 else 1
    # Rounding can put the cosine outside [-1, 1].
    beta_variate = jnp.clip((1 + radius * trig.cos(math.pi * trials[1])) / 2, 0, 1)
    scale = 1 - (1 - b) * beta_variate
    depth = 2 * b * beta_variate / scale
    log_ratio = kappa * (2 * b / (1 + b) - depth) + dim * jnp.log((1 + b) / (2 * scale))
    first_accepted = jnp.argmax(log_ratio >= jnp.log(trials[2]), axis=0)
    return jnp.take_along_axis(depth, first_accepted[None], axis=0)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_depth_derivative(dim: int, depth: Array, kappa: Array) -> Array:
    """Return `depth`, with the derivative in `kappa` at a fixed quantile.

    The derivative of the accepted trial omits the acceptance probability, and would be biased.
    """
    return depth


@_attach_depth_derivative.defjvp
def _compute_depth_jvp(dim: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """ds/dκ = ∫ p(s′) (depth(s′) - ⟨depth⟩) ds′ / p(s), from -∞ to s, or from +∞ to s."""
    (depth, kappa), (depth_tangent, kappa_tangent) = primals, tangents
    mean_depth = -jax.grad(lambda kappa: _compute_log_normaliser(dim, kappa).sum())(kappa)
    sine_squared = depth * jnp.abs(2 - depth)
    s = jnp.clip(jnp.log(depth / jnp.abs(2 - depth)) / 2, -40, 40)[..., None]
    direction = jnp.where(depth < mean_depth, -1, 1) / math.sqrt(dim)
    nodes, kappa = s + direction[..., None] * _TAIL_NODES, kappa[..., None]
    ratios = jnp.exp(_compute_log_kernel(dim, kappa, nodes) - _compute_log_kernel(dim, kappa, s))
    deviations = 2 * jax.nn.sigmoid(2 * nodes) - mean_depth[..., None]
    slope = -direction * sine_squared * (_TAIL_WEIGHTS * ratios * deviations).sum(axis=-1)
    return depth, depth_tangent + slope * kappa_tangent


def _project_to_tangent(directions: Array, mean: Any) -> Array:
    """Return the unit vectors along the parts of `directions` that are orthogonal to `mean`."""
    axis, fallback = reshape_to_column(mean, directions), np.arange(len(mean)) == abs(mean).argmin()
    tangent = directions - axis * (axis * directions).sum(axis=0)
    # If parallel to `mean`, `tangent` is only rounding error, so any fixed direction is valid.
    is_parallel = (tangent**2).sum(axis=0) < (8 * jnp.finfo(tangent.dtype).eps) ** 2
    tangent = jnp.where(is_parallel, reshape_to_column(fallback, directions), tangent)
    # A second projection removes the first one's rounding error, which normalising would amplify.
    return normalise_vectors(tangent - axis * (axis * tangent).sum(axis=0))


def _compute_peak(dim: int, kappa: Any) -> Any:
    """Return exp(2s) at the maximum of the density in s."""
    return dim / (2 * kappa + get_namespace(kappa).hypot(2 * kappa, dim))


def _compute_log_kernel(dim: int, kappa: Any, s: Any) -> Any:
    """Return the unnormalised log density in `s`."""
    xp = get_namespace(s)
    log_sum = xp.logaddexp(s, -s)
    return dim * (math.log(2) - log_sum) - 2 * kappa * xp.exp(s - log_sum)


def _compute_log_normaliser(dim: int, kappa: Any) -> Any:
    """Return the log of the mean of exp(κ (mean·x - 1)) over S^dim, for each of `kappa`."""
    xp = get_namespace(kappa)
    kappa = xp.expand_dims(kappa, -1)
    nodes = xp.log(_compute_peak(dim, kappa)) / 2 + _NODES / math.sqrt(dim)
    log_step = math.log(_STEP / math.sqrt(dim)) - float(special.betaln(dim / 2, 0.5))
    return compute_log_sum(_compute_log_kernel(dim, kappa, nodes)) + log_step
