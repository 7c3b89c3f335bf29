"""Estimators that a pass computes from the staples that it sums anyway.

Each link is measured just before its update. Every update preserves the equilibrium, so these
measurements are as unbiased as those after a sweep, and each link of a loop gives a new one.
"""

import functools
from dataclasses import dataclass
from operator import add, mul

import jax
import jax.numpy as jnp
from jax import Array

from gauge.actions import Action
from gauge.heatbath.algebra import Element, LinkRepresentation
from gauge.heatbath.update import DERIVATIVE_KEY, StapleSums, add_staple_sums


@dataclass(frozen=True)
class InSweepEstimator:
    """Measures the energy S/β, and with `has_control_variates` two variates of mean zero.

    A link's density is exp(c f), with c = β/N and f = Re tr(link · staples). The flow along a
    vector field v changes that density at the rate div v + c v·∇f, which integrates to zero.
    The two fields are ∇f and f ∇f. Larger loops and other factors cost more than they gain.

    On a path between two actions it measures dS/dλ instead, up to a constant. The fields are then
    ∇g and f ∇g, with g = Re tr(link · the staples of `DERIVATIVE_KEY`), so they are as local as g.
    """

    has_control_variates: bool

    @property
    def measurement_count(self) -> int:
        """The number of arrays that `measure_link` returns."""
        return 5 if self.has_control_variates else 1

    @property
    def column_count(self) -> int:
        """The number of rows that `compute_columns` returns."""
        return (self.measurement_count + 1) // 2

    def measure_link(
        self, representation: LinkRepresentation, link: Element, staples: StapleSums
    ) -> list[Array]:
        """For each link: its contribution to the loop traces, then div v and v·∇f of each field."""
        is_path = DERIVATIVE_KEY in staples
        totals = _project_to_subgroups(representation, link, add_staple_sums(staples))
        measured = totals
        if is_path:
            measured = _project_to_subgroups(representation, link, staples[DERIVATIVE_KEY])
        trace, measured_trace = _compute_trace(totals), _compute_trace(measured)
        perimeter, *others = staples
        if is_path:
            contribution = measured_trace
        elif others:
            contribution = compute_loop_contribution(representation, link, staples)
        else:
            contribution = trace / perimeter
        if not self.has_control_variates:
            return [contribution]
        laplacian = -representation.casimir * measured_trace
        product = _multiply_gradients(measured, totals)
        return [contribution, laplacian, product, trace * laplacian + product, trace * product]

    def compute_columns(self, action: Action, sums: list[Array], coupling: Array) -> Array:
        """`[energy and then control variates, chain]`, from measurements summed over links."""
        traces, *fields = sums
        energy = sum(action.loop_weights.values()) - traces / action.group.colour_count
        rates = (a + coupling * b for a, b in zip(fields[::2], fields[1::2], strict=True))
        return jnp.stack([energy, *rates])


def compute_loop_contribution(
    representation: LinkRepresentation, link: Element, staples: StapleSums
) -> Array:
    """Re tr(link · staples), each loop divided by its perimeter."""
    contributions = (
        _compute_trace(_project_to_subgroups(representation, link, each)) / perimeter
        for perimeter, each in staples.items()
    )
    return functools.reduce(add, contributions)


def _project_to_subgroups(
    representation: LinkRepresentation, link: Element, staples: Element
) -> list[Element]:
    return [
        representation.project_to_subgroup(link, staples, subgroup)
        for subgroup in representation.subgroups
    ]


def _compute_trace(projections: list[Element]) -> Array:
    """Three subgroups cover each diagonal entry twice."""
    return functools.reduce(add, (projection[0].real for projection in projections)) / min(
        len(projections), 2
    )


def _multiply_gradients(left: list[Element], right: list[Element]) -> Array:
    """The inner product of the gradients of two traces, from their projections.

    Three subgroups have three diagonal generators, where the group has two.
    """
    products = jax.tree.map(mul, left, right)
    diagonal = functools.reduce(add, (each[0].imag for each in products))
    others = sum(functools.reduce(add, jax.tree.leaves(each[1:])) for each in products if each[1:])
    return diagonal * min(1, 2 / len(products)) + others
