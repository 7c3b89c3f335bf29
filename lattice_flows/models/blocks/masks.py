"""Masks, which select the links that a coupling layer transforms."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np


@jax.tree_util.register_static
@dataclass(frozen=True)
class LinkMask:
    """The links of `direction` at the sites x with `strides` · x = `offset`, modulo `period`.

    No two of them share a plaquette, unless a transverse stride is a multiple of `period`.
    """

    direction: int
    strides: tuple[int, ...]
    period: int
    offset: int

    def select_sites(self, lattice: Sequence[int]) -> np.ndarray:
        """Return the boolean mask `[x₀, …, 1]` of the active sites, to broadcast over a batch.

        Raise `ValueError` if the pattern is not periodic on `lattice`.
        """
        strides = np.array(self.strides)
        if len(lattice) != len(strides) or (strides * lattice % self.period).any():
            divisors = (self.period // np.gcd(strides, self.period)).tolist()
            raise ValueError(
                f"the lattice {list(lattice)} does not fit a mask that needs extents divisible "
                f"by {divisors}"
            )
        phases = np.tensordot(strides, np.indices(lattice), 1)
        return ((phases - self.offset) % self.period == 0)[..., None]


def build_checkerboard_masks(dimension_count: int) -> list[LinkMask]:
    """Return the even and the odd links of each direction, which cover every link once."""
    return [
        LinkMask(direction, (1,) * dimension_count, 2, offset)
        for direction in range(dimension_count)
        for offset in range(2)
    ]


def build_stripe_masks(dimension_count: int, period: int = 4) -> list[LinkMask]:
    """Return every `period`-th line of parallel links, for each offset and direction.

    The masks cover every link once. A `period` above 2 leaves whole plaquettes frozen.
    """
    if period < 2:
        raise ValueError(f"period must be >= 2, got {period}")
    axes = range(dimension_count)
    return [
        LinkMask(direction, tuple(int(axis != direction) for axis in axes), period, offset)
        for offset in range(period)
        for direction in axes
    ]
