"""The update order of the links, and the indices of each link's staples."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.actions import Action
from gauge.compiler import insert_fusion_barrier

Step = tuple[int, int]
"""An axis of a plane, 0 along the link or 1 across it, and a sign."""


class Staple(NamedTuple):
    """A loop without the link being updated; `weight` is the loop's coefficient."""

    weight: float
    is_reversed: tuple[bool, ...]
    """For each of its links, whether the path traverses it backwards."""
    side: int
    """1 if it lies in the positive direction across the link, and otherwise -1."""


class NeighbourTable(NamedTuple):
    """Links are stored in update order, so that each colour is one contiguous range."""

    link_order: Array
    """For each index in update order, the link's flat index in `[μ, x₀, …]`."""
    inverse_order: Array
    """The inverse permutation of `link_order`."""
    neighbours: Array
    """`[colour, plane, slot, link]`: the update-order indices of the staples' links."""


def count_colours_per_direction(action: Action) -> int:
    """The number of colours for which links of one direction and colour share no loop."""
    colour_count = 2 * max(length for _, length in action.loops)
    if any(extent % colour_count for extent in action.lattice):
        raise ValueError(
            f"the checkerboard needs extents that are multiples of {colour_count} for this action, "
            f"and the lattice is {list(action.lattice)}"
        )
    return colour_count


def list_staples(action: Action) -> tuple[Staple, ...]:
    """The staples of a link in one plane, in the order of their slots."""
    return tuple(
        Staple(weight, tuple(sign < 0 for _, sign in path), _get_side(path))
        for weight, length in action.loops
        for path in _iterate_staple_paths(length)
    )


def build_neighbour_table(action: Action, distances: Array | None = None) -> NeighbourTable:
    """The table for `action`, computed on the device so that it is not a compiled constant.

    `distances` `[μ, site]` sort the links within each colour.
    """
    lattice, colour_count = action.lattice, count_colours_per_direction(action)
    dimension_count, site_count = len(lattice), math.prod(lattice)
    x = insert_fusion_barrier(jnp.indices(lattice, np.int32).reshape(dimension_count, site_count))
    colour = (x.sum(axis=0) + (colour_count // 2 - 1) * x) % colour_count
    sort_keys = colour if distances is None else colour * (distances.max() + 1) + distances
    sorted_sites = jnp.argsort(sort_keys, stable=True).astype(np.int32)
    link_order = (
        sorted_sites + site_count * np.arange(dimension_count, dtype=np.int32)[:, None]
    ).ravel()
    inverse_order = jnp.argsort(link_order).astype(np.int32)

    slots = _compute_slot_offsets(action)[..., None]
    flat_index = slots[0]
    for axis, extent in enumerate(lattice):
        flat_index = (
            flat_index * extent + (x[axis][sorted_sites][:, None, None] + slots[1 + axis]) % extent
        )
    neighbours = jnp.moveaxis(
        inverse_order[flat_index].reshape(*flat_index.shape[:3], colour_count, -1), 3, 1
    )
    return insert_fusion_barrier(
        NeighbourTable(link_order, inverse_order, neighbours.reshape(-1, *neighbours.shape[2:]))
    )


def _compute_slot_offsets(action: Action) -> np.ndarray:
    """`[direction and then offset, μ, plane, slot]` of the links in the staples of U_μ(0)."""

    def iterate_plane_slots(*plane: int) -> Iterator[list[int]]:
        for path in (path for _, length in action.loops for path in _iterate_staple_paths(length)):
            offset = [int(axis == plane[0]) for axis in axes]
            for axis, sign in path:
                offset[plane[axis]] += min(sign, 0)
                yield [plane[axis], *offset]
                offset[plane[axis]] += max(sign, 0)

    axes = range(len(action.lattice))
    slots = [[list(iterate_plane_slots(mu, nu)) for nu in axes if nu != mu] for mu in axes]
    return np.moveaxis(np.array(slots, np.int32), -1, 0)


def _get_side(path: list[Step]) -> int:
    return next(sign for axis, sign in path if axis)


def _iterate_staple_paths(length: int) -> Iterator[list[Step]]:
    """The rest of each loop of `length` by 1 that begins with a step along axis 0."""
    for side in (1, -1):
        for along, across in sorted({(length, 1), (1, length)}):
            loop = (
                [(0, 1)] * along + [(1, side)] * across + [(0, -1)] * along + [(1, -side)] * across
            )
            for first in range(along):
                yield loop[first + 1 :] + loop[:first]
