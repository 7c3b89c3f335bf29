"""Sectors of the field space between which local updates move slowly, and maps between them.

- Flux: the winding number of an abelian angle over a plane. In 2D it is the topological charge.
- Centre: multiplying the links of one slice by a centre element changes only Polyakov loops.
- Twist: multiplying the plaquettes by z and 1/z in a checkerboard changes no 2×1 rectangle.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gauge import trig
from gauge.actions import Action
from gauge.groups import Group
from gauge.lattice import (
    Links,
    get_lattice,
    list_planes,
)
from gauge.observables import get_angle_suffixes
from gauge.plaquette_weights import SPATIAL_NAME, TEMPORAL_NAME, UNIFORM_WEIGHTS, PlaquetteWeights

_FLUX_PREFIX = "magnetic_flux_"
# 1 / ⟨θ²⟩ of a uniform angle: the flux fluctuates no more than at β = 0.
_MIN_STIFFNESS = 3 / math.pi**2
# The centre of an abelian group is the whole group. These angles generate a dense subgroup.
_GENERIC_ANGLES = 2.0, 2.9
# Of the plaquette coefficient, relative to the rectangles'; it is 8/3 at theory.rectangle = 3/32.
_MAX_TWIST_COEFFICIENT_RATIO = 8 / 3


class Flux(NamedTuple):
    """The winding number of the angle `angle_index` over `plane`."""

    plane: tuple[int, int]
    angle_index: int


def is_flux_name(name: str) -> bool:
    """Whether `name` is that of a flux in three or four dimensions."""
    return name.startswith(_FLUX_PREFIX) and name.removeprefix(_FLUX_PREFIX) in {
        f"{mu}{nu}{suffix}" for mu, nu in list_planes(4) for suffix in ("", "_a", "_b")
    }


def list_fluxes(
    group: Group, dimension_count: int, weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> dict[str, Flux]:
    """Every flux by its column name. A non-abelian group has none, and nor has an open plane."""
    prefixes = {(mu, nu): f"{_FLUX_PREFIX}{mu}{nu}" for mu, nu in list_planes(dimension_count)}
    if dimension_count == 2:
        prefixes = {(0, 1): "topological_charge"}
    return {
        prefix + suffix: Flux(plane, index)
        for plane, prefix in prefixes.items()
        if group.is_abelian and weights.has_flux_sectors(plane, dimension_count)
        for index, suffix in enumerate(get_angle_suffixes(group))
    }


def measure_fluxes(
    group: Group, links: Links, weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> dict[str, Array]:
    """Each winding number, averaged over parallel slices and rounded: `[configuration]`.

    A bound pair of monopoles changes the winding number of a few slices, and not this average.
    """
    fluxes = list_fluxes(group, len(links), weights)
    return {name: weights.measure_flux(group, links, *flux) for name, flux in fluxes.items()}


def estimate_flux_probability(
    action: Action, plane: tuple[int, int], loop_means: Mapping[str, float]
) -> float:
    """Estimate the probability that one flux through `plane` differs from the plane's twist.

    Adding a uniform unit of flux preserves the Haar measure, so its sector has the relative weight
    ⟨exp(-ΔS)⟩ ≥ exp(-⟨ΔS⟩). ⟨ΔS⟩ follows from `loop_means`, the mean of each of the loops.
    """
    lattice, group = action.lattice, action.group
    angle = trig.TAU / (lattice[plane[0]] * lattice[plane[1]])
    # ⟨ΔS⟩ is quadratic in the flux, so a twist t changes it by the factor 1 + slope × t. A unit of
    # flux of su3-diag winds two of the three eigenvalues, in four ways for each angle.
    eigenvalue_fraction, slopes = (1, (2, -2)) if group.rank == 1 else (2 / 3, (3, -3, 0, 0))
    action_change = max(
        action.beta * eigenvalue_fraction * _compute_flux_energy(action, plane, angle, loop_means),
        _MIN_STIFFNESS * math.prod(lattice) * (1 - math.cos(angle)),
    )
    twist = action.plaquette_weights.get_twist(plane, len(lattice))
    weight = sum(math.exp(-action_change * (1 + slope * twist)) for slope in slopes)
    return weight / (1 + weight)


def _compute_flux_energy(
    action: Action, plane: tuple[int, int], angle: float, loop_means: Mapping[str, float]
) -> float:
    """The mean change of S / β when `angle` is added to every U(1) plaquette of `plane`."""
    dimension_count, weights = len(action.lattice), action.plaquette_weights
    if action.has_uniform_weights or dimension_count == 2:
        return sum(
            action.loop_weights[name] * loop_means[name] * (1 - math.cos(length * angle))
            for name, length in action.loop_lengths.items()
        ) / len(list_planes(dimension_count))
    mean = loop_means[TEMPORAL_NAME if plane[1] == dimension_count - 1 else SPATIAL_NAME]
    factor = weights.get_anisotropy_factor(plane, dimension_count)
    return factor * weights.count_plaquettes(action.lattice) * mean * (1 - math.cos(angle))


def transform_by_centre(group: Group, links: Links, direction: int) -> list[Links]:
    """The images of `links` under a centre element z, and under z² unless that is the identity.

    Each multiplies the links along `direction` that start in the slice x[`direction`] = 0.
    """
    generator = _GENERIC_ANGLES[: group.rank] if group.is_abelian else _get_centre_generator(group)
    is_in_slice = _get_coordinate(links, direction) == 0
    images = []
    for power in (1,) if group.colour_count == 2 else (1, 2):
        transformed = _multiply_by_centre(
            group, links[direction], power * np.array(generator)[:, None], is_in_slice
        )
        images.append((*links[:direction], transformed, *links[direction + 1 :]))
    return images


def has_twist_sectors(action: Action) -> bool:
    """Whether 2×1 rectangles dominate `action`, so that `apply_twist` is nearly a symmetry."""
    weights = action.loop_weights
    plaquette_weight, rectangle_weight = weights.pop("plaquette", 0), weights.pop("rectangle", 0)
    # There are two rectangles per plaquette.
    is_dominant = 2 * abs(plaquette_weight) <= _MAX_TWIST_COEFFICIENT_RATIO * rectangle_weight
    return rectangle_weight > 0 and is_dominant and not weights


def list_centre_angles(group: Group, order: int) -> np.ndarray:
    """`[angle, element]` of a finite subgroup of the centre, starting with the identity.

    An abelian group has `order` values of each angle. For SU(N), `order` must be N.
    """
    if group.is_abelian:
        return trig.TAU / order * np.indices((order,) * group.rank).reshape(group.rank, -1)
    return np.outer(_get_centre_generator(group), np.arange(order))


def apply_twist(group: Group, links: Links, angles: ArrayLike) -> Links:
    """Multiply U_μν(x), μ < ν, by z or 1/z as x_μ + x_ν is even or odd. Extents must be even.

    `angles` are those of the centre element z, `[angle, configuration]`. The map preserves the Haar
    measure and commutes with gauge transformations.
    """
    parities = [_get_coordinate(links, mu) % 2 for mu in range(len(links))]
    exponents = [(1 - 2 * parities[nu]) * sum(parities[:nu]) for nu in range(1, len(links))]
    pairs = zip(links[1:], exponents, strict=True)
    return links[0], *(_multiply_by_centre(group, link, angles, each) for link, each in pairs)


def _get_centre_generator(group: Group) -> tuple[float, ...]:
    return (trig.TAU / group.colour_count,) * group.rank


def _get_coordinate(links: Links, direction: int) -> Array:
    """x[`direction`], with a shape that broadcasts against `[x₀, …, configuration]`."""
    other_axes = [axis for axis in range(len(links) + 1) if axis != direction]
    return jnp.expand_dims(jnp.arange(get_lattice(links)[direction]), other_axes)


def _multiply_by_centre(group: Group, link: Array, angles: ArrayLike, exponents: Array) -> Array:
    """`link` times z to a field of `exponents`; z has the `angles` `[angle, configuration]`."""
    phases = jnp.expand_dims(angles, range(1, exponents.ndim)) * exponents
    return link + phases if group.is_abelian else link * trig.cis(phases[0])
