"""Circular functions that vectorise.

XLA's CPU backend calls libm once per float64 sine, which is ten times slower than this polynomial.
The absolute error is about 2e-16 (1 + |angle|).
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from gauge.compiler import insert_fusion_barrier

TAU = 2 * math.pi

# Eleven Taylor terms leave an error of 1e-18 at π/2.
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11))]
# Eleven leave a relative error of 2e-17 in the arctangent at π/16.
_ARCTANGENT_SERIES = [(-1) ** k / (2 * k + 1) for k in reversed(range(11))]


def wrap_angle(angle: Array) -> Array:
    """The same angle in [-π, π]."""
    return angle - TAU * jnp.round(angle / TAU)


def convert_to_turns(angle: Array) -> Array:
    """The same angle as a fraction of 2π, in [0, 1]."""
    return angle / TAU - jnp.floor(angle / TAU)


def compute_sinc_from_square(square: Array) -> Array:
    """sin r / r from `square` = r², for |r| ≤ π/2."""
    return evaluate_polynomial(_SINE_SERIES, square)


@jax.jit
def sin(angle: Array) -> Array:
    """The sine of `angle`, by a polynomial."""
    return insert_fusion_barrier(_evaluate_sine(angle))


def cos(angle: Array) -> Array:
    """The cosine of `angle`, by a polynomial."""
    return sin(angle + math.pi / 2)


@jax.jit
def cis(angle: Array) -> Array:
    """exp(i angle)."""
    cosine, sine = _evaluate_sine(angle + math.pi / 2), _evaluate_sine(angle)
    return insert_fusion_barrier(jax.lax.complex(cosine, sine))


@jax.custom_jvp
def compute_upper_arctan2(y: Array, x: Array) -> Array:
    """arctan2(y, x) for y ≥ 0."""
    # Halve the angle from the nearer axis twice, so that the series is short.
    small, large = jnp.minimum(y, jnp.abs(x)), jnp.maximum(y, jnp.abs(x))
    for _ in range(2):
        large = large + jnp.sqrt(small**2 + large**2)
    tangent = small / large
    angle = 4 * tangent * evaluate_polynomial(_ARCTANGENT_SERIES, tangent**2)
    angle = jnp.where(y > jnp.abs(x), math.pi / 2 - angle, angle)
    return insert_fusion_barrier(jnp.where(x < 0, math.pi - angle, angle))


@compute_upper_arctan2.defjvp
def _compute_upper_arctan2_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (y, x), (dy, dx) = primals, tangents
    return compute_upper_arctan2(y, x), (x * dy - y * dx) / (x**2 + y**2)


def evaluate_polynomial(coefficients: list[float], x: Array) -> Array:
    """Horner's method; `coefficients` start with the highest power."""
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _evaluate_sine(angle: Array) -> Array:
    half_turns = jnp.round(angle / math.pi)
    remainder = angle - math.pi * half_turns
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))
    return sign * remainder * compute_sinc_from_square(remainder * remainder)
