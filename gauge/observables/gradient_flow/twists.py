"""The flow's operations with twists: each plaquette in a stencil is multiplied by its phase."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge import trig
from gauge.groups import Group
from gauge.heatbath.algebra import Element, from_parts
from gauge.lattice import Links, get_lattice
from gauge.observables.gradient_flow.operators import FlowOperators
from gauge.observables.gradient_flow.stencils import HALO_WIDTHS, Fields, Parts, Path, Stencil
from gauge.plaquette_weights import PlaquetteWeights


def create_flow_operators(group: Group, links: Links, weights: PlaquetteWeights) -> FlowOperators:
    """The operators on the lattice of `links`. Of `weights`, only the twists enter the flow."""
    if weights.twists:
        return TwistedFlowOperators(group, get_lattice(links), weights)
    return FlowOperators(group, get_lattice(links))


class TwistedFlowOperators(FlowOperators):
    """Stencils read the phases of their paths from one more field, "phases"."""

    def __init__(self, group: Group, lattice: tuple[int, ...], weights: PlaquetteWeights) -> None:
        super().__init__(group, lattice)
        self._phases: dict[Stencil, Array] = {}
        for stencil, table in list(self._tables.items()):
            self._tables[_add_phase_field(stencil)] = table
            self._phases[stencil] = _build_phase_field(stencil, lattice, weights)

    def _apply(self, stencil: Stencil, field: Array, fields: Fields, parameters: Array) -> Fields:
        phases = jnp.repeat(self._phases[stencil].astype(field.dtype), field.shape[-1], -1)
        fields = fields | {"phases": phases}
        return super()._apply(_add_phase_field(stencil), field, fields, parameters)


@functools.cache
def _add_phase_field(stencil: Stencil) -> Stencil:
    def compute_parts(
        group: Group, factors: list[list[Element]], parts: Parts, parameters: Sequence[Array]
    ) -> Parts:
        twisted_factors = [
            [tuple(entry * phase for entry in first), *others]
            for (first, *others), phase in zip(factors, from_parts(parts["phases"]), strict=True)
        ]
        new_parts = stencil.function(group, twisted_factors, parts, parameters)
        return new_parts | {"phases": parts["phases"]}

    part_counts = *stencil.part_counts, ("phases", 2 * len(stencil.paths[0]))
    return dataclasses.replace(stencil, function=compute_parts, part_counts=part_counts)


def _build_phase_field(
    stencil: Stencil, lattice: tuple[int, ...], weights: PlaquetteWeights
) -> Array:
    """The real and imaginary parts of each path's phase, as a field of one configuration."""
    angles = jnp.stack(
        [
            jnp.stack([_compute_path_angles(path, lattice, weights) for path in paths])
            for paths in stencil.paths
        ],
        axis=-3,
    )
    parts = jnp.stack([trig.cos(angles), trig.sin(angles)], axis=1)
    sheets = parts.reshape(2 * len(angles), -1, *lattice[-2:], 1)
    return jnp.pad(sheets, [(0, 0), (0, 0), *HALO_WIDTHS, (0, 0)])


def _compute_path_angles(path: Path, lattice: tuple[int, ...], weights: PlaquetteWeights) -> Array:
    """The twist angle, `[x₀, …]`, of the plaquette that `path` runs along, when it ends at x."""
    if len(path) == 1:
        return jnp.zeros(lattice)
    (first, first_sign), (second, second_sign) = path[:2]
    plane = min(first, second), max(first, second)
    orientation = first_sign * second_sign * (1 if first < second else -1)
    is_twisted = jnp.ones(lattice, bool)
    for mu in plane:
        offsets = np.cumsum([0, *(-sign * (each == mu) for each, sign in reversed(path))])
        is_twisted &= np.indices(lattice, sparse=True)[mu] == -offsets.min()
    return is_twisted * (orientation * trig.TAU * weights.get_twist(plane, len(lattice)))
