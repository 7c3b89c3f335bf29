"""Gauge-invariant measurements. Each returns an array `[configuration]`."""

from collections.abc import Callable
from functools import partial
from itertools import permutations

import jax.numpy as jnp
from jax import Array

from gauge.groups import U1, Group
from gauge.lattice import (
    Links,
    average_over_sites,
    compute_plaquette_field,
    compute_transporter,
    list_planes,
)
from gauge.plaquette_weights import UNIFORM_WEIGHTS, PlaquetteWeights

Observable = Callable[[Group, Links], Array]


def plaquette(group: Group, links: Links) -> Array:
    """The mean of Re tr U_p / N."""
    by_plane = [
        average_over_sites(group.compute_trace(compute_plaquette_field(group, links, *plane)))
        for plane in list_planes(len(links))
    ]
    return jnp.stack(by_plane).mean(axis=0)


def rectangle(group: Group, links: Links, length: int = 2) -> Array:
    """The mean of Re tr U_r / N over the `length` × 1 rectangles, in both orientations."""

    def measure_orientation(mu: int, nu: int) -> Array:
        side = (mu,) * length
        first_path, second_path = (
            compute_transporter(group, links, path) for path in ((*side, nu), (nu, *side))
        )
        return average_over_sites(
            group.compute_trace(
                group.multiply_elements(first_path, group.invert_element(second_path))
            )
        )

    return jnp.stack(
        [measure_orientation(*plane) for plane in permutations(range(len(links)), 2)]
    ).mean(axis=0)


def topological_charge(
    group: Group, links: Links, angle: int = 0, weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> Array:
    """Q = Σ_p θ_p / 2π of a 2D abelian field, with θ_p in [-π, π]; `angle` is its index.

    A twist of `weights` adds k/N to the integer Q. With an open boundary, Q is real.
    """
    if not charge_names(group, len(links)):
        raise ValueError("the topological charge is defined for u1 and su3-diag in two dimensions")
    return weights.measure_flux(group, links, (0, 1), angle)


def topological_charge_squared(
    group: Group, links: Links, angle: int = 0, weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> Array:
    """Q², with Q as in `topological_charge`."""
    return topological_charge(group, links, angle, weights) ** 2


def charge_names(group: Group, dimensions: int) -> list[str]:
    """The names of the topological charges: one per angle of a 2D abelian theory, else none."""
    if not (group.is_abelian and dimensions == 2):
        return []
    return ["topological_charge" + suffix for suffix in get_angle_suffixes(group)]


def get_angle_suffixes(group: Group) -> list[str]:
    """The suffix of an observable's name for each of the `group.rank` angles."""
    return [""] if group.rank == 1 else ["_a", "_b"]


def standard_observables(
    group: Group,
    dimensions: int,
    *,
    topology: bool = False,
    weights: PlaquetteWeights = UNIFORM_WEIGHTS,
) -> dict[str, Observable]:
    """The observables that every ensemble records, by name; with `topology`, every charge too.

    `weights` apply to the charges.
    """
    observables: dict[str, Observable] = {"plaquette": plaquette}
    for angle, name in enumerate(charge_names(group, dimensions)):
        if topology or group == U1:
            observables[name] = partial(topological_charge, angle=angle, weights=weights)
            observables[f"{name}_squared"] = partial(
                topological_charge_squared, angle=angle, weights=weights
            )
    return observables
