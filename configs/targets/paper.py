"""The test densities of Rezende et al., arXiv:2002.02428, as energies."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp

TORUS_MODES = np.array([[0.21, 2.85], [1.89, 6.18], [3.77, 1.56]])

_polar, _azimuth = np.array([[0.7, -1, 0.6, -0.7], [1.5, 1, 5.0, 4]])
_polar += np.pi / 2
S2_MODES = np.stack(
    [np.sin(_polar) * np.cos(_azimuth), np.sin(_polar) * np.sin(_azimuth), np.cos(_polar)], axis=1
)

_a, _b, _c = np.array([[1.7, -1.5, 2.3], [-3, 1, 3], [0.6, -2.6, 4.5], [-2.5, 3, 5]]).T
S3_MODES = np.stack(
    [
        np.cos(_a),
        np.sin(_a) * np.cos(_b),
        np.sin(_a) * np.sin(_b) * np.cos(_c),
        np.sin(_a) * np.sin(_b) * np.sin(_c),
    ],
    axis=1,
)


def one_mode(angles: Array, b: float) -> Array:
    """log Z = 2 log I₀(b)."""
    return -b * jnp.cos(angles - np.array([4.18, 5.96])).sum()


def three_modes(angles: Array, b: float) -> Array:
    """log Z = 2 log I₀(b)."""
    return np.log(3) - logsumexp(b * jnp.cos(angles - TORUS_MODES).sum(axis=1))


def correlated(angles: Array, b: float) -> Array:
    """log Z = log I₀(b)."""
    return -b * jnp.cos(angles.sum() - 1.94)


def four_modes(point: Array) -> Array:
    """On S², log Z = 8.3905621; on S³, 7.6670603."""
    return -logsumexp(10 * (S2_MODES if len(point) == 3 else S3_MODES) @ point)
