"""Soft spheres in a periodic cubic box. Each angle is a coordinate, with a turn for the box's side.

The uniform measure is the ideal gas, so -log Z is the excess free energy in units of kT.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array


def energy(angles: Array, diameter: float, stiffness: float) -> Array:
    """Σ stiffness (1 - r/diameter)² over pairs that overlap. The diameter is up to half a side."""
    positions = angles.reshape(-1, 3) / (2 * np.pi)
    offsets = positions[:, None] - positions
    squares = ((offsets - jnp.round(offsets)) ** 2).sum(axis=-1)
    pairs = np.tri(len(positions), k=-1, dtype=bool)
    distances = jnp.sqrt(jnp.where(pairs, squares, diameter**2))
    return stiffness * (jnp.maximum(1 - distances / diameter, 0) ** 2).sum()
