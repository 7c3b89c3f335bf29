"""Exponentials and logarithms from arithmetic, since a call of libm handles one lane at a time.

Each is accurate to a few units in the last place.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.trig import evaluate_polynomial

# The first part has so few bits that its product with any exponent is exact.
_LOG_2_PARTS = 0.693359375, -2.1219444005469058e-4
# By the dtype's size: the numbers of terms that reach its precision.
_LOGARITHM_TERM_COUNTS, _EXPONENTIAL_TERM_COUNTS = {4: 5, 8: 10}, {4: 7, 8: 13}


def compute_log(x: Array) -> Array:
    """log x, for a positive normal number: e log 2 + 2 artanh((m - 1) / (m + 1)), x = 2^e m."""
    size, mantissa_bit_count = x.dtype.itemsize, jnp.finfo(x.dtype).nmant
    bits = jax.lax.bitcast_convert_type(x, f"int{8 * size}")
    exponent = bits - np.array(math.sqrt(0.5), x.dtype).view(bits.dtype) >> mantissa_bit_count
    mantissa = jax.lax.bitcast_convert_type(bits - (exponent << mantissa_bit_count), x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * k + 1) for k in reversed(range(_LOGARITHM_TERM_COUNTS[size]))]
    return math.log(2) * exponent.astype(np.int32).astype(x.dtype) + ratio * evaluate_polynomial(
        series, ratio * ratio
    )


def compute_log1p(x: Array) -> Array:
    """log(1 + x), for x > -1. The second term restores what 1 + x loses to rounding."""
    rounded = 1 + x
    return compute_log(rounded) + (x - (rounded - 1)) / rounded


def compute_exp(x: Array) -> Array:
    """exp x. It saturates near the least and the greatest normal number."""
    scale, remainder = _split_exponential(x)
    return scale * remainder + scale


def compute_expm1(x: Array) -> Array:
    """exp x - 1."""
    scale, remainder = _split_exponential(x)
    return scale * remainder + (scale - 1)


def _split_exponential(x: Array) -> tuple[Array, Array]:
    """A power of two s, and exp(x) / s - 1."""
    size, info = x.dtype.itemsize, jnp.finfo(x.dtype)
    limit = (info.maxexp - 2) * math.log(2)
    x = jnp.minimum(jnp.maximum(x, -limit), limit)
    exponent = jnp.floor(x * (1 / math.log(2)) + 0.5)
    reduced = x - exponent * _LOG_2_PARTS[0] - exponent * _LOG_2_PARTS[1]
    bits = (exponent.astype(np.int32) + (info.maxexp - 1)).astype(f"int{8 * size}") << info.nmant
    series = [1 / math.factorial(k + 1) for k in reversed(range(_EXPONENTIAL_TERM_COUNTS[size]))]
    scale = jax.lax.bitcast_convert_type(bits, x.dtype)
    return scale, reduced * evaluate_polynomial(series, reduced)


EXPANSIONS = {
    "log": compute_log,
    "log1p": compute_log1p,
    "exp": compute_exp,
    "expm1": compute_expm1,
}
"""By the name of the primitive that each replaces."""
