"""The update of links that share no loop, independent of how they are loaded and stored."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from gauge.actions import Action
from gauge.heatbath import subgroup_sampling
from gauge.heatbath.algebra import (
    LINK_REPRESENTATIONS,
    Complex,
    Element,
    LinkRepresentation,
    PhaseRepresentation,
    QuaternionRepresentation,
    compute_squared_norm,
    from_parts,
    scale_element,
)
from gauge.heatbath.neighbour_table import Staple, list_staples
from gauge.heatbath.staple_weights import WeightLoader

NeighbourLoader = Callable[[int, int], Element]
"""Maps `(plane, slot)` to the link in that slot of the staples."""

StapleSums = dict[int, Element]
"""The weighted sum of a link's staples, for each number of links in a loop."""

DERIVATIVE_KEY = 0
"""On a path, the further key of `StapleSums`. Its weights are the derivatives by the fraction, each
divided by the loop's number of links."""


@dataclass(frozen=True)
class LinkUpdate:
    """The update of one link from its staples. It is hashable and independent of β and extents."""

    representation: LinkRepresentation
    staples: tuple[Staple, ...]
    """The staples in one plane."""
    plane_count: int

    @classmethod
    def from_action(cls, action: Action) -> "LinkUpdate":
        """The update for the group, the dimension and the loops of `action`."""
        return cls(
            LINK_REPRESENTATIONS[action.group], list_staples(action), len(action.lattice) - 1
        )

    @property
    def uniform_count(self) -> int:
        """The number of uniforms that `apply_heatbath` consumes per link."""
        return (
            len(self.representation.subgroups)
            * subgroup_sampling.UNIFORM_COUNTS[
                1 if isinstance(self.representation, PhaseRepresentation) else 2
            ]
        )

    def apply_over_relaxation(self, link: Element, staples: Element) -> Element:
        """Reflect `link` about the action's minimum in each subgroup; `staples` is their sum."""
        for subgroup in self.representation.subgroups:
            representation, alignment, _ = self._decompose_projection(link, staples, subgroup)
            link = self.representation.apply_subgroup_element(
                link,
                representation.multiply_elements(alignment, alignment),
                subgroup,
            )
        return link

    def apply_heatbath(
        self, link: Element, staples: Element, coupling: Array, uniforms: list[Array]
    ) -> Element:
        """Sample `link` from exp(`coupling` Re tr(link · `staples`)) in each subgroup in turn.

        `coupling` is β/N.
        """
        uniforms_per_subgroup = self.uniform_count // len(self.representation.subgroups)
        for index, subgroup in enumerate(self.representation.subgroups):
            representation, alignment, norm = self._decompose_projection(link, staples, subgroup)
            sample, is_accepted = self._sample_subgroup_element(
                representation,
                coupling * norm,
                uniforms[index * uniforms_per_subgroup :][:uniforms_per_subgroup],
            )
            parts = jax.tree.leaves(representation.multiply_elements(sample, alignment))
            rotation = [jnp.where(is_accepted, part, float(k == 0)) for k, part in enumerate(parts)]
            link = self.representation.apply_subgroup_element(link, from_parts(rotation), subgroup)
        return self.representation.project_to_group(link)

    def _sample_subgroup_element(
        self, representation: LinkRepresentation, kappa: Array, uniforms: list[Array]
    ) -> tuple[Element, Array]:
        if isinstance(representation, PhaseRepresentation):
            sample, is_accepted = subgroup_sampling.sample_circle(kappa, uniforms)
            return sample, is_accepted
        versine = subgroup_sampling.sample_s3_versine(kappa, uniforms[2:])
        return subgroup_sampling.sample_s3_point(versine, uniforms[:2]), versine >= 0

    def _decompose_projection(
        self, link: Element, staples: Element, subgroup: tuple[int, int]
    ) -> tuple[LinkRepresentation, Element, Array]:
        """The subgroup's representation, the rotation to least action, and the staples' norm."""
        first, *rest = self.representation.project_to_subgroup(link, staples, subgroup)
        representation = QuaternionRepresentation() if rest else PhaseRepresentation()
        # A zero staple has no direction, so it is given one.
        projection = (Complex(first.real + 1e-18, first.imag), *rest)
        inverse_norm = 1 / jnp.sqrt(compute_squared_norm(projection))
        return (
            representation,
            representation.compute_adjoint(scale_element(projection, inverse_norm)),
            1 / inverse_norm,
        )

    def sum_staples(
        self, load_neighbour: NeighbourLoader, load_weights: WeightLoader | None = None
    ) -> StapleSums:
        """The weighted sums of a link's staples, whose links `load_neighbour` provides.

        `load_weights` replaces the staples' uniform weights.
        """
        representation = self.representation
        multiply_links = functools.partial(_multiply_links, representation)
        sums: StapleSums = {}
        for plane in range(self.plane_count):
            slots = itertools.count()
            for staple_index, staple in enumerate(self.staples):
                links = [
                    (load_neighbour(plane, next(slots)), is_reversed)
                    for is_reversed in staple.is_reversed
                ]
                if not (staple.weight or load_weights):
                    continue
                factors = (
                    representation.compute_adjoint(each) if is_reversed else each
                    for each, is_reversed in links
                )
                product = functools.reduce(multiply_links, factors)
                perimeter = len(links) + 1
                terms = (
                    _apply_weights(product, perimeter, *load_weights(plane, staple_index))
                    if load_weights
                    else {perimeter: scale_element(product, staple.weight)}
                )
                for key, term in terms.items():
                    sums[key] = _add_elements(sums[key], term) if key in sums else term
        return sums


def add_staple_sums(staples: StapleSums) -> Element:
    """The sum of `staples` over all loop sizes."""
    sums = (each for key, each in staples.items() if key != DERIVATIVE_KEY)
    return functools.reduce(_add_elements, sums)


# It is traced once. Kernels omit what is unused, such as the third row of an intermediate product.
@functools.partial(jax.jit, static_argnums=0)
def _multiply_links(representation: LinkRepresentation, left: Element, right: Element) -> Element:
    product = representation.multiply_elements(left, right)
    return representation.complete_entries(product[: representation.independent_entry_count])


def _apply_weights(
    staple: Element, perimeter: int, weight: Complex, derivative: Complex | None = None
) -> StapleSums:
    """The terms that `staple` adds to the sums. The weights of SU(2) must be real."""
    factors = {perimeter: weight}
    if derivative:
        (factors[DERIVATIVE_KEY],) = scale_element((derivative,), 1 / perimeter)
    return {key: tuple(factor * entry for entry in staple) for key, factor in factors.items()}


def _add_elements(left: Element, right: Element) -> Element:
    return jax.tree.map(jnp.add, left, right)
