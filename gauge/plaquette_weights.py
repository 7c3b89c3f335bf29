"""Plaquette weights: twists, an open boundary in time, and anisotropy. Time is the last direction.

With them, S = β Σ_p a_p (1 - Re[z_p tr U_p] / N). The weight a_p ≥ 0 is the product of a boundary
weight and an anisotropy factor, and z_p is the twist phase.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge import trig
from gauge.groups import Group
from gauge.lattice import (
    Links,
    average_over_sites,
    compute_plaquette_field,
    get_lattice,
    list_planes,
)

SPATIAL_NAME, TEMPORAL_NAME = "spatial_plaquette", "temporal_plaquette"

type Plane = tuple[int, int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlaquetteWeights:
    """A pytree whose leaves are `anisotropy` and `twists`. The default is uniform weights."""

    anisotropy: float = 1.0
    """ξ₀: spatial plaquettes have the factor 1/ξ₀, and temporal ones ξ₀."""
    twists: tuple[float, ...] = ()
    """For each plane of `list_planes`, the t = k/N in (-1/2, 1/2] with z_p = exp(2πit) where
    x_μ = x_ν = 0. Empty if no plane is twisted."""
    is_open: bool = field(default=False, metadata={"static": True})
    """Whether the temporal plaquettes of the last slice have the boundary weight 0, and the spatial
    ones of the first and last slices 1/2."""

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The name of each leaf. None is an identifier, so none can be a user's parameter."""
        return "(anisotropy)", *(f"(twist {index})" for index in range(len(self.twists)))

    def get_twist(self, plane: Plane, dimension_count: int) -> float:
        """The entry of `twists` for `plane`."""
        return self.twists[list_planes(dimension_count).index(plane)] if self.twists else 0.0

    def get_anisotropy_factor(self, plane: Plane, dimension_count: int) -> float:
        """ξ₀ for a temporal `plane`, and 1/ξ₀ for a spatial one."""
        return self.anisotropy if plane[1] == dimension_count - 1 else 1 / self.anisotropy

    def has_flux_sectors(self, plane: Plane, dimension_count: int) -> bool:
        """Whether `plane` is a torus, so that an abelian flux through it is quantised."""
        return not (self.is_open and plane[1] == dimension_count - 1)

    def count_plaquettes(self, lattice: tuple[int, ...]) -> int:
        """The sum of the boundary weights of one plane. It is the same for every plane."""
        return math.prod(lattice[:-1]) * (lattice[-1] - self.is_open)

    def compute_loop_weights(self, lattice: tuple[int, ...]) -> dict[str, float]:
        """Σ a_p over the plaquettes of each mean of `measure_plaquettes` that S is linear in."""
        count, space_count = self.count_plaquettes(lattice), len(lattice) - 1
        temporal_weight = self.anisotropy * (space_count * count)
        if space_count == 1:
            return {"plaquette": temporal_weight}
        spatial_weight = math.comb(space_count, 2) * count / self.anisotropy
        return {SPATIAL_NAME: spatial_weight, TEMPORAL_NAME: temporal_weight}

    def build_coefficients(self, lattice: tuple[int, ...]) -> np.ndarray:
        """c_p = a_p z_p, complex `[plane, x₀, …]`. The leaves must be concrete scalars."""
        planes = list_planes(len(lattice))
        coefficients = np.empty((len(planes), *lattice), complex)
        for values, plane in zip(coefficients, planes, strict=True):
            phase = np.exp(1j * math.tau * float(self.get_twist(plane, len(lattice))))
            factor = float(self.get_anisotropy_factor(plane, len(lattice)))
            phases = np.where(build_twist_mask(lattice, plane), phase, 1)
            values[...] = factor * phases * self.build_boundary_weights(lattice, plane)
        return coefficients

    def build_boundary_weights(self, lattice: tuple[int, ...], plane: Plane) -> np.ndarray:
        """The boundary weight of the plaquettes of `plane` that start in each slice, `[time]`."""
        weights = np.ones(lattice[-1])
        if self.is_open:
            weights[[0, -1]] = (1, 0) if plane[1] == len(lattice) - 1 else (0.5, 0.5)
        return weights

    def twist_loops(
        self, group: Group, loops: Array, plane: Plane, size: tuple[int, int] = (1, 1)
    ) -> Array:
        """`loops`, each times z_p if it encloses a twisted plaquette.

        `loops` `[*element, x₀, …, configuration]` are rectangles of `size` in `plane`, with the
        orientation of plaquettes.
        """
        if not self.twists:
            return loops
        lattice = group.get_field_shape(loops)[:-1]
        mask = build_twist_mask(lattice, plane, size)[..., None]
        angle = trig.TAU * jnp.asarray(self.get_twist(plane, len(lattice)))
        return group.multiply_by_phase(loops, mask * angle)

    def compute_plaquette_field(self, group: Group, links: Links, plane: Plane) -> Array:
        """z_p U_p at every site."""
        return self.twist_loops(group, compute_plaquette_field(group, links, *plane), plane)

    def measure_plaquettes(self, group: Group, links: Links) -> dict[str, Array]:
        """Means of Re[z_p tr U_p] / N with the boundary weights, each `[configuration]`.

        They are over all planes and, in three and four dimensions, over the spatial and the
        temporal ones. They do not depend on `anisotropy`.
        """
        means = {}
        for plane in list_planes(len(links)):
            traces = group.compute_trace(self.compute_plaquette_field(group, links, plane))
            means[plane] = self._average_over_plaquettes(traces, plane)
        values = {"plaquette": _average_arrays(means.values())}
        if (time := len(links) - 1) > 1:
            values[SPATIAL_NAME] = _average_arrays(means[plane] for plane in list_planes(time))
            values[TEMPORAL_NAME] = _average_arrays(means[mu, time] for mu in range(time))
        return values

    def measure_flux(self, group: Group, links: Links, plane: Plane, angle_index: int) -> Array:
        """Σ θ_p / 2π over `plane`, averaged over parallel slices: `[configuration]`.

        θ_p in [-π, π] is the angle `angle_index` of the abelian z_p U_p. If `has_flux_sectors`,
        the result is rounded to the plane's twist plus an integer.
        """
        (mu, nu), lattice = plane, get_lattice(links)
        angles = trig.wrap_angle(self.compute_plaquette_field(group, links, plane)[angle_index])
        flux_per_length = self._average_over_plaquettes(angles, plane) * (lattice[mu] / trig.TAU)
        if not self.has_flux_sectors(plane, len(lattice)):
            return flux_per_length * (lattice[nu] - 1)
        if not self.twists:
            return jnp.round(flux_per_length * lattice[nu])
        twist = self.get_twist(plane, len(lattice))
        return jnp.round(flux_per_length * lattice[nu] - twist) + twist

    def _average_over_plaquettes(self, values: Array, plane: Plane) -> Array:
        """The mean of `values` `[x₀, …, configuration]` with the boundary weights of `plane`."""
        if self.is_open:
            weights = self.build_boundary_weights(values.shape[:-1], plane)[:, None]
            values = values * (weights / weights.mean()).astype(values.dtype)
        return average_over_sites(values)

    def format_definition(self, dimension_count: int) -> str:
        """a_p and z_p in plain text."""
        clauses = [
            f"z_p = exp(2 pi i * {twist:.15g}) for U_{mu}{nu} at x{mu} = x{nu} = 0"
            for (mu, nu), twist in zip(list_planes(dimension_count), self.twists, strict=False)
            if twist
        ]
        if self.anisotropy != 1:
            clauses.append(
                f"a_p has the factor {self.anisotropy:.15g} for plaquettes that extend in the last "
                "direction, and its inverse for the others"
            )
        if self.is_open:
            clauses.append(
                "the last direction is open: a_p has the factor 0 between the last slice and the "
                "first, and 1/2 within these two"
            )
        return ", ".join([*clauses, "and otherwise a_p = z_p = 1"])


UNIFORM_WEIGHTS = PlaquetteWeights()


def _average_arrays(arrays: Iterable[Any]) -> Array:
    return jnp.stack(list(arrays)).mean(axis=0)


def build_twist_mask(
    lattice: tuple[int, ...], plane: Plane, size: tuple[int, int] = (1, 1)
) -> np.ndarray:
    """Whether the rectangle of `size` at x encloses x_μ = x_ν = 0. It broadcasts to `lattice`."""
    coordinates = np.indices(lattice, sparse=True)
    first, second = (
        -coordinates[mu] % lattice[mu] < length for mu, length in zip(plane, size, strict=True)
    )
    return first & second
