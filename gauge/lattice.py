"""Link fields on periodic lattices of any dimension and shape."""

from collections.abc import Sequence
from itertools import combinations

import jax
import jax.numpy as jnp
from jax import Array

from gauge.groups import Group

Links = tuple[Array, ...]
"""One array per direction, each `[*element, x₀, …, x_{D-1}, configuration]`."""

# Rows whose length is a multiple of this stride evict each other from the cache in a transposition.
_CACHE_CONFLICT_STRIDE, _PADDING = 64, 4


def get_lattice(links: Links) -> tuple[int, ...]:
    """The extents of the lattice of `links`."""
    return links[0].shape[-len(links) - 1 : -1]


def shift_field(field: Array, direction: int, dimension_count: int, step_count: int = 1) -> Array:
    """`field` `[..., x₀, …, configuration]` at x + `step_count` · `direction`."""
    return jnp.roll(field, -step_count, axis=direction - dimension_count - 1)


def average_over_sites(values: Array) -> Array:
    """The mean of `[x₀, …, configuration]` over the lattice."""
    return values.reshape(-1, values.shape[-1]).mean(axis=0)


def compute_transporter(group: Group, links: Links, path: Sequence[int]) -> Array:
    """The product of links from each site along `path`, a sequence of forward directions."""
    first, *rest = path
    if not rest:
        return links[first]
    return group.multiply_elements(
        links[first], shift_field(compute_transporter(group, links, rest), first, len(links))
    )


def compute_cumulative_products(group: Group, elements: Array, axis: int) -> Array:
    """1, U₀, U₀U₁, … along a negative `axis`, whose length grows by one."""

    def multiply_next(product: Array, element: Array) -> tuple[Array, Array]:
        return group.multiply_elements(product, element), product

    elements = jnp.moveaxis(elements, axis, 0)
    total, partial = jax.lax.scan(
        multiply_next, group.build_identity(group.get_field_shape(elements[0])), elements
    )
    return jnp.moveaxis(jnp.concatenate([partial, total[None]]), 0, axis)


def compute_plaquette_field(group: Group, links: Links, mu: int, nu: int) -> Array:
    """U_μ(x) U_ν(x+μ) U_μ(x+ν)† U_ν(x)† at every site."""
    first_path, second_path = (
        compute_transporter(group, links, path) for path in ((mu, nu), (nu, mu))
    )
    return group.multiply_elements(first_path, group.invert_element(second_path))


def list_planes(dimension_count: int) -> list[tuple[int, int]]:
    """Every pair of directions (μ, ν) with μ < ν."""
    return list(combinations(range(dimension_count), 2))


def apply_gauge_transformation(group: Group, links: Links, transformation: Array) -> Links:
    """Ω(x) U_μ(x) Ω(x+μ)†, with Ω = `transformation`."""
    return tuple(
        group.compute_product(
            transformation, link, group.invert_element(shift_field(transformation, mu, len(links)))
        )
        for mu, link in enumerate(links)
    )


def to_stored(group: Group, links: Links) -> Array:
    """The layout of ensemble files, `[configuration, μ, x₀, …, x_{D-1}, *element]`."""
    stacked, configuration_count = jnp.stack(links, -len(links) - 2), links[0].shape[-1]
    if configuration_count % _CACHE_CONFLICT_STRIDE == 0:
        stacked = jnp.pad(stacked, [(0, 0)] * (stacked.ndim - 1) + [(0, _PADDING)])
    return jnp.moveaxis(group.to_stored(stacked), len(links) + 1, 0)[:configuration_count]


def from_stored(group: Group, stored: Array) -> Links:
    """The links of `stored`, `[configuration, μ, x₀, …, x_{D-1}, *element]`."""
    dimension_count = stored.shape[1]
    return tuple(
        jnp.moveaxis(group.from_stored(stored[:, mu]), -dimension_count - 1, -1)
        for mu in range(dimension_count)
    )
