"""Paths S_λ from an action S₀ to any action S₁, along which d log Z / dλ = -⟨dS_λ/dλ⟩.

From S₀ = 0, bosonic terms are multiplied by λ. Wilson fermions have the hopping parameter λκ.
Staggered ones have the operator λD + (1 - λ)c with c = max(1, m), and the constant that makes S₀
vanish. `ActionPath` starts from any action.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from gauge.actions import Action, ActionTerm, LoopTerm, Symmetry
from gauge.fermions.stochastic import estimate_fermions
from gauge.fermions.term import FermionTerm
from gauge.groups import Group
from gauge.lattice import Links
from gauge.term_selection import find_fermion_term, remove_fermions

# The fermions' integrand is 0 / 0 at λ = 0, and is evaluated at this λ instead.
_MIN_FRACTION = 1e-7
# A heavier staggered fermion changes the weight by under 1e-16 per site.
_MAX_SAMPLED_MASS = 1e4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledTerm:
    """`factor` times `term`; `factor` is a scalar or `[configuration]`."""

    factor: Array
    term: ActionTerm

    @property
    def symmetries(self) -> frozenset[Symmetry]:
        return self.term.symmetries

    @property
    def is_zero_at_zero_beta(self) -> bool:
        return self.term.is_zero_at_zero_beta

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return "(factor)", *self.term.parameter_names

    def compute_value(self, group: Group, lattice: tuple[int, ...], links: Links) -> Array:
        return self.factor * self.term.compute_value(group, lattice, links)

    def format_formula(self) -> str:
        return f"factor * ({self.term.format_formula()})"


class Segments(NamedTuple):
    """A division of the lattice into slabs along `axis`, which change one at a time.

    Both actions must be invariant under translations along `axis`. Each chain's field is then
    translated so that the slab that changes is the first.
    """

    slab_count: int = 1
    axis: int = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActionPath:
    """The path from `start` to `end`. Bosonic terms are (1 - λ) S₀ + λ S₁.

    Fermions of one kind and flavour count interpolate κ or the mass linearly. Any others are
    removed or added as on a path from S₀ = 0.
    """

    start: Action
    end: Action
    shared_indices: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    """The indices in `start.terms` and `end.terms` of each term that does not change."""
    segments: Segments = field(metadata={"static": True})
    """Only the heat bath supports more than one."""

    @classmethod
    def from_actions(cls, start: Action, end: Action, segments: Segments | None = None) -> Self:
        """The path between two actions of one group and lattice, with concrete parameters."""
        shared_indices = tuple(
            (index, end.terms.index(term))
            for index, term in enumerate(start.terms)
            if term in end.terms
        )
        return cls(start, end, shared_indices, segments or Segments())

    @property
    def group(self) -> Group:
        return self.end.group

    @property
    def lattice(self) -> tuple[int, ...]:
        return self.end.lattice

    def interpolate_actions(self, fractions: Array, factors: Array) -> Action:
        """S_λ at λ = `fractions` up to a constant, with its bosonic terms times `factors`.

        Both are `[chain]`.
        """
        removed, added, fermion_pair = self._split_changes()
        terms = [self.end.terms[index] for _, index in self.shared_indices]
        terms += scale_action(removed, 1 - fractions).terms + scale_action(added, fractions).terms
        if fermion_pair:
            terms.append(_interpolate_fermions(*fermion_pair, fractions))
        scaled_terms = (t if isinstance(t, FermionTerm) else ScaledTerm(factors, t) for t in terms)
        return dataclasses.replace(self.end, terms=tuple(scaled_terms))

    def estimate_derivative(self, links: Links, fractions: Array) -> tuple[Array, Array]:
        """As `estimate_scaled_derivative`, on this path."""
        removed, added, fermion_pair = self._split_changes()
        loss, is_loss_converged = estimate_scaled_derivative(removed, links, 1 - fractions)
        gain, is_gain_converged = estimate_scaled_derivative(added, links, fractions)
        derivative, is_converged = gain - loss, is_loss_converged & is_gain_converged
        if not fermion_pair:
            return derivative, is_converged
        term = _interpolate_fermions(*fermion_pair, fractions)
        condensate = estimate_fermions(term, self.group, links)["condensate"]
        # -d log det D / d(parameter) per site, from κ ∂D/∂κ = D - 1 or ∂D/∂m = 1.
        is_wilson, colour_count = term.kind == "wilson", self.group.colour_count
        per_site = (condensate - 2 * colour_count) / term.parameter if is_wilson else -condensate
        change = fermion_pair[1].parameter - fermion_pair[0].parameter
        derivative += term.power * math.prod(self.lattice) * change * per_site
        return derivative, is_converged & jnp.isfinite(condensate)

    def _split_changes(self) -> tuple[Action, Action, tuple[FermionTerm, FermionTerm] | None]:
        """The terms that only `start` has, those that only `end` has, and fermions that vary."""

        def remove_shared_terms(action: Action, side: int) -> Action:
            indices = {pair[side] for pair in self.shared_indices}
            terms = (term for index, term in enumerate(action.terms) if index not in indices)
            return dataclasses.replace(action, terms=tuple(terms))

        removed, added = remove_shared_terms(self.start, 0), remove_shared_terms(self.end, 1)
        first, last = find_fermion_term(removed), find_fermion_term(added)
        if first and last and (first.kind, first.flavour_count) == (last.kind, last.flavour_count):
            return remove_fermions(removed), remove_fermions(added), (first, last)
        return removed, added, None


def scale_action(action: Action, fractions: Array) -> Action:
    """S_λ at λ = `fractions` `[chain]`, up to a constant that does not depend on the links."""

    def scale_term(term: ActionTerm) -> ActionTerm:
        if isinstance(term, LoopTerm):
            return dataclasses.replace(term, beta=fractions * term.beta)  # type: ignore[arg-type]
        if not isinstance(term, FermionTerm):
            return ScaledTerm(fractions, term)
        return _scale_fermion_term(term, fractions, _MAX_SAMPLED_MASS)

    return dataclasses.replace(action, terms=tuple(map(scale_term, action.terms)))


def estimate_scaled_derivative(
    action: Action, links: Links, fractions: Array
) -> tuple[Array, Array]:
    """An unbiased estimate of dS_λ/dλ on `links`, and whether its solver converged; `[chain]`.

    The fermions' part follows from a stochastic estimate of tr D⁻¹, so it needs no determinant.
    """
    bosonic_action = remove_fermions(action)
    derivative = bosonic_action(links) if bosonic_action.terms else jnp.zeros(len(fractions))
    if not (term := find_fermion_term(action)):
        return derivative, jnp.ones(len(fractions), bool)
    scaled_term, colour_count = _scale_fermion_term(term, fractions), action.group.colour_count
    condensate = estimate_fermions(scaled_term, action.group, links)["condensate"]
    fractions, start_mass = jnp.maximum(fractions, _MIN_FRACTION), _get_start_mass(term)
    if term.kind == "wilson":
        # κ ∂D/∂κ = D - 1.
        per_site = (condensate - 2 * colour_count) / fractions
    else:
        # The operator is λ times that of `scaled_term`, whose mass has the derivative -c / λ².
        per_site = (condensate * start_mass / fractions - colour_count) / fractions
        per_site -= colour_count * jnp.log(start_mass)
    return derivative + term.power * math.prod(action.lattice) * per_site, jnp.isfinite(condensate)


def _scale_fermion_term(
    term: FermionTerm, fractions: Array, max_mass: float = math.inf
) -> FermionTerm:
    fractions = jnp.maximum(fractions, _MIN_FRACTION)
    mass = jnp.minimum(term.parameter + (1 / fractions - 1) * _get_start_mass(term), max_mass)
    parameter: Any = fractions * term.parameter if term.kind == "wilson" else mass
    return dataclasses.replace(term, parameter=parameter)


def _interpolate_fermions(first: FermionTerm, last: FermionTerm, fractions: Array) -> FermionTerm:
    parameter = (1 - fractions) * first.parameter + fractions * last.parameter
    return dataclasses.replace(last, parameter=parameter)


def _get_start_mass(term: FermionTerm) -> Array:
    return jnp.maximum(term.parameter, 1.0)
