"""Paths, staples and gauge-invariant features, at every site of a link field."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge import trig
from gauge.compiler import insert_fusion_barrier
from gauge.groups import Group
from gauge.lattice import Links, compute_plaquette_field, get_lattice, list_planes, shift_field
from lattice_flows.models.blocks.masks import LinkMask


def compute_path_product(group: Group, links: Links, path: Sequence[tuple[int, int]]) -> Array:
    """Return the product of links along `path` from each site, `[*element, x₀, …, batch]`.

    Each entry of `path` is a direction and a signed step count. The 2×1 loop in the plane (0, 1)
    is `[(0, 2), (1, 1), (0, -2), (1, -1)]`.
    """
    steps = [(mu, 1 if count > 0 else -1) for mu, count in path for _ in range(abs(count))]
    if not steps:
        raise ValueError(f"path must have at least one step, got {path!r}")

    def get_step_links(mu: int, sign: int) -> Array:
        if sign > 0:
            return links[mu]
        return shift_field(group.invert_element(links[mu]), mu, len(links), -1)

    product = get_step_links(*steps[-1])
    for mu, sign in reversed(steps[:-1]):
        rest = shift_field(product, mu, len(links), sign)
        product = group.multiply_elements(get_step_links(mu, sign), rest)
    return insert_fusion_barrier(product)


def compute_staples(group: Group, links: Links, direction: int) -> list[Array]:
    """Return the staples S, each `[*element, x₀, …, batch]`, with which U_μ(x) S is a plaquette.

    μ is `direction`. They are ordered by ν = μ + 1, μ + 2, … modulo D, with +ν before -ν.
    """
    dimension_count = len(links)
    paths = (
        [(nu % dimension_count, side), (direction, 1), (nu % dimension_count, -side)]
        for nu in range(direction + 1, direction + dimension_count)
        for side in (1, -1)
    )
    return [group.invert_element(compute_path_product(group, links, path)) for path in paths]


def count_features(group: Group, dimension_count: int) -> int:
    """Return the length of the first axis of `compute_frozen_features`."""
    loop_count = 2 * dimension_count - 3 + len(list_planes(dimension_count))
    return loop_count * 2 * (group.colour_count if group.is_abelian else 1)


def compute_frozen_features(group: Group, links: Links, mask: LinkMask) -> Array:
    """Return gauge invariants `[feature, x₀, …, batch]` that depend on no link of `mask`.

    They are the real and imaginary parts of tr / N, or of each eigenvalue for an abelian group,
    of two kinds of loop, and 0 where that loop is not frozen. The first kind joins an active
    link's first staple to each of its others. The second is the plaquette of each plane.
    """
    is_active, mu = mask.select_sites(get_lattice(links)), mask.direction
    first_staple, *other_staples = compute_staples(group, links, mu)
    loops = [
        (group.multiply_elements(group.invert_element(staple), first_staple), is_active)
        for staple in other_staples
    ]
    for plane in list_planes(len(links)):
        is_frozen = np.ones_like(is_active)
        if mu in plane:
            is_frozen = ~(is_active | np.roll(is_active, -1, sum(plane) - mu))
        loops.append((compute_plaquette_field(group, links, *plane), is_frozen))
    invariants = jnp.concatenate(
        [jnp.where(is_frozen, _compute_invariants(group, loop), 0) for loop, is_frozen in loops]
    )
    return insert_fusion_barrier(jnp.concatenate([invariants.real, invariants.imag]))


def _compute_invariants(group: Group, loop: Array) -> Array:
    if group.is_abelian:
        return trig.cis(jnp.stack(group.compute_eigenphases(loop)))
    return jnp.trace(loop)[None] / group.colour_count
