"""Coefficients of the staples that depend on the link and, along a path, on the chain."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gauge.heatbath.algebra import Complex, from_parts
from gauge.lattice import list_planes

FIXED_COLUMN_COUNT, PATH_COLUMN_COUNT = 2, 5

WeightLoader = Callable[[int, int], Sequence[Complex]]
"""Maps `(plane, staple)` to the result of `compute_coefficients` for that staple."""


class StapleWeights(NamedTuple):
    """The coefficient w of each staple, in place of `Staple.weight`.

    Along a path it is w + t Δw. The loops are divided into segments: t is the chain's fraction in
    segment 0, 1 in as many further segments as the chain has completed, and 0 in the others.
    """

    table: Array
    """`[colour, plane, staple, column, link]`: Re w and Im w; on a path also Re Δw, Im Δw and the
    index of the loop's segment."""
    positions: Array | None = None
    """On a path, `[2, chain]`: the fraction, and the number of completed segments."""


def compute_coefficients(
    columns: list[Array], positions: list[Array], dtype: DTypeLike
) -> Sequence[Complex]:
    """A staple's coefficient and, on a path, its derivative by the fraction, in `dtype`.

    `columns` and `positions` are entries of `StapleWeights`; `positions` is empty without a path.
    """
    parts = columns[:2]
    if positions:
        (fraction, completed_count), (*changes, segment) = positions, columns[2:]
        progress = jnp.where(segment == 0, fraction, (segment <= completed_count).astype(float))
        parts = [part + progress * change for part, change in zip(parts, changes, strict=True)]
        parts += [jnp.where(segment == 0, change, 0.0) for change in changes]
    return from_parts([part.astype(dtype) for part in parts])


def tabulate_plaquette_values(values: Array, link_order: Array, colour_count: int) -> Array:
    """`[colour, plane, side, link]`: for each link's staples, the `values` `[plane, x₀, …]`.

    A value belongs to U_μν with μ < ν. It is conjugated where the link and its staple traverse
    that plaquette in the other sense. `colour_count` counts the colours of all directions.
    """
    axes = range(values.ndim - 1)
    fields = dict(zip(list_planes(len(axes)), values, strict=True))
    fields |= {(nu, mu): field.conj() for (mu, nu), field in fields.items()}
    table = jnp.array(
        [
            [(fields[mu, nu], jnp.roll(fields[mu, nu], 1, nu).conj()) for nu in axes if nu != mu]
            for mu in axes
        ]
    )
    table = jnp.moveaxis(table, 0, 2).reshape(len(axes) - 1, 2, -1)[..., link_order]
    return jnp.moveaxis(table.reshape(*table.shape[:2], colour_count, -1), 2, 0)
