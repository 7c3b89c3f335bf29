"""A planar arm of unit links, whose tip must reach either of two goals.

Each angle is the turn at one joint. The goals attract alike, but the nearer one can be reached in
more ways, and so has the larger weight.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp

GOALS = np.array([[2.0, 1.0], [-2.5, -2.5]])


def squared_misses(angles: Array) -> Array:
    headings = jnp.cumsum(angles)
    tip = jnp.stack([jnp.cos(headings).sum(), jnp.sin(headings).sum()])
    return ((tip - GOALS) ** 2).sum(axis=1)


def energy(angles: Array, tolerance: float) -> Array:
    return -logsumexp(-squared_misses(angles) / (2 * tolerance**2))


def at_first_goal(angles: Array) -> Array:
    first, second = squared_misses(angles)
    return first < second
