"""The pure gauge term of an action: a sum over plaquettes and rectangles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
from jax import Array

from gauge.actions.term import Symmetry
from gauge.groups import Group
from gauge.lattice import Links, list_planes
from gauge.observables import plaquette, rectangle
from gauge.plaquette_weights import PlaquetteWeights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoopTerm:
    """β Σ c (1 - Re tr U / N) over all loops of some shapes, with optional plaquette weights."""

    is_zero_at_zero_beta: ClassVar[bool] = True

    beta: float
    """A tracer inside a compiled function that takes the action as an argument."""
    loops: tuple[tuple[float, int], ...] = field(metadata={"static": True})
    """The coefficient c and the length of each shape; all are one link wide. They are static,
    since the heat bath's kernels are specialised to them."""
    plaquette_weights: PlaquetteWeights | None = None
    """None for equal weights. Otherwise `loops` must be those of Wilson's action."""

    def __post_init__(self) -> None:
        if self.plaquette_weights and self.loops != ((1.0, 1),):
            raise ValueError(f"plaquette_weights need loops = ((1.0, 1),), got {self.loops}.")

    @property
    def symmetries(self) -> frozenset[Symmetry]:
        """Charge reversal conjugates the phase of a twist."""
        is_twisted = self.plaquette_weights and self.plaquette_weights.twists
        return frozenset({Symmetry.CENTRE} if is_twisted else Symmetry)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return "beta", *(self.plaquette_weights.parameter_names if self.plaquette_weights else ())

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each shape, by the name of the column that records its mean."""
        return {_format_loop_name(length): length for _, length in self.loops}

    def compute_weights(self, lattice: tuple[int, ...]) -> dict[str, float]:
        """For each shape, by name, its coefficient times the number of such loops on `lattice`.

        With `plaquette_weights`, the result of their `compute_loop_weights`.
        """
        if self.plaquette_weights:
            return self.plaquette_weights.compute_loop_weights(lattice)
        plaquette_count = math.prod(lattice) * len(list_planes(len(lattice)))
        weights: dict[str, float] = {}
        for coefficient, length in self.loops:
            name, orientation_count = _format_loop_name(length), min(length, 2)
            weights[name] = weights.get(name, 0) + coefficient * orientation_count * plaquette_count
        return weights

    def compute_energy_from_means(self, lattice: tuple[int, ...], means: Mapping[str, Any]) -> Any:
        """The term over β, from the `means` of Re tr U / N of each shape, by name."""
        weights = self.compute_weights(lattice)
        return sum(weight * (1 - means[name]) for name, weight in weights.items())

    def compute_energy(self, group: Group, lattice: tuple[int, ...], links: Links) -> Array:
        """The term over β, `[configuration]`."""
        if self.plaquette_weights:
            means = self.plaquette_weights.measure_plaquettes(group, links)
        else:
            means = {
                name: plaquette(group, links) if length == 1 else rectangle(group, links, length)
                for name, length in self.lengths.items()
            }
        return self.compute_energy_from_means(lattice, means)

    def compute_value(self, group: Group, lattice: tuple[int, ...], links: Links) -> Array:
        return self.beta * self.compute_energy(group, lattice, links)

    def format_formula(self) -> str:
        if self.plaquette_weights:
            return "beta * (sum over plaquettes of a_p (1 - Re[z_p tr U_p] / N))"
        return f"beta * ({' + '.join(_format_loop_sum(*loop) for loop in self.loops)})"


def _format_loop_name(length: int) -> str:
    return {1: "plaquette", 2: "rectangle"}.get(length, f"rectangle_{length}x1")


def _format_loop_sum(coefficient: float, length: int) -> str:
    factor = "" if coefficient == 1 else f"{coefficient:.15g} * "
    if length == 1:
        return f"{factor}sum over plaquettes of (1 - Re tr U_p / N)"
    return f"{factor}sum over {length}x1 and 1x{length} rectangles of (1 - Re tr U_r / N)"
