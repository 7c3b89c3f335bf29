"""An action: a group, a lattice and a sum of terms."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gauge.actions.loop_term import LoopTerm
from gauge.actions.term import ActionTerm, Symmetry
from gauge.groups import Group
from gauge.lattice import Links, list_planes
from gauge.plaquette_weights import UNIFORM_WEIGHTS, PlaquetteWeights


class UnsupportedActionError(ValueError):
    """A computation needs a property that a term of the action does not declare."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Action:
    """S, the sum of `terms`. It is a pytree whose leaves are the parameters of its terms.

    Pass it to compiled functions as an argument, and key caches on `jax.tree.structure(action)`.
    The members that describe S by its loops raise `UnsupportedActionError` unless `is_loop_sum`.
    """

    group: Group = field(metadata={"static": True})
    lattice: tuple[int, ...] = field(metadata={"static": True})
    terms: tuple[ActionTerm, ...]

    def __call__(self, links: Links) -> Array:
        """S of `links`, `[configuration]`."""
        values = (term.compute_value(self.group, self.lattice, links) for term in self.terms)
        return reduce(add, values)

    @property
    def link_count(self) -> int:
        return math.prod(self.lattice) * len(self.lattice)

    @property
    def plaquette_count(self) -> int:
        return math.prod(self.lattice) * len(list_planes(len(self.lattice)))

    @property
    def beta(self) -> float:
        """The coupling of the loop term."""
        return self._find_loop_term().beta

    @property
    def loop_action(self) -> "Action":
        """The action of the loop term alone, which has staples and loop means."""
        return Action(self.group, self.lattice, (self._find_loop_term(),))

    @property
    def has_uniform_weights(self) -> bool:
        """Whether no term has plaquette weights. It depends only on the tree structure."""
        return not any(isinstance(term, LoopTerm) and term.plaquette_weights for term in self.terms)

    @property
    def plaquette_weights(self) -> PlaquetteWeights:
        """The twists, the boundary and the anisotropy of the loop term."""
        return self._find_loop_term().plaquette_weights or UNIFORM_WEIGHTS

    def build_plaquette_weights(self) -> np.ndarray:
        """The c_p of β Σ_p (|c_p| - Re[c_p tr U_p] / N), complex `[plane, x₀, …]`, on the host.

        Planes are in the order of `list_planes`. The action's parameters must not be traced.
        """
        return self.plaquette_weights.build_coefficients(self.lattice)

    def replace_beta(self, beta: float) -> Self:
        """A copy whose loop term has the coupling `beta`. The other terms are unchanged."""
        old_term = self._find_loop_term()
        new_term = dataclasses.replace(old_term, beta=beta)
        terms = tuple(new_term if term is old_term else term for term in self.terms)
        return dataclasses.replace(self, terms=terms)

    @property
    def parameters(self) -> dict[str, Any]:
        """The leaves of all terms by name, such as "beta", "kappa", "mass" or a user's name."""
        names = (name for term in self.terms for name in term.parameter_names)
        return dict(zip(names, jax.tree.leaves(self), strict=True))

    def replace_parameters(self, parameters: Mapping[str, ArrayLike]) -> Self:
        """A copy with new values of some `parameters`, each a scalar or `[configuration]`."""
        values = self.parameters
        if unknown_names := sorted(parameters.keys() - values.keys()):
            raise UnsupportedActionError(
                f"The action has no parameter {unknown_names[0]!r}; it has {list(values)}."
            )
        return jax.tree.unflatten(jax.tree.structure(self), (values | dict(parameters)).values())

    def compute_parameter_derivative(self, links: Links, parameter_name: str) -> Array:
        """dS/dp of `links` for the parameter p named `parameter_name`, `[configuration]`.

        Only the term that has the parameter is evaluated.
        """
        terms = tuple(term for term in self.terms if parameter_name in term.parameter_names)
        owner = dataclasses.replace(self, terms=terms or self.terms)
        value = jnp.asarray(owner.parameters.get(parameter_name, 0), float)

        def compute_value(parameter: Array) -> Array:
            return owner.replace_parameters({parameter_name: parameter})(links)

        return jax.jvp(compute_value, (value,), (jnp.ones_like(value),))[1]

    def format_formula(self) -> str:
        """S in plain text."""
        return " + ".join(term.format_formula() for term in self.terms)

    @property
    def is_zero_at_zero_beta(self) -> bool:
        """Whether S = 0, and so log Z = 0, at β = 0."""
        return all(term.is_zero_at_zero_beta for term in self.terms)

    def has_symmetry(self, symmetry: Symmetry) -> bool:
        """Whether every term declares `symmetry`."""
        return all(symmetry in term.symmetries for term in self.terms)

    def require_symmetry(self, symmetry: Symmetry, consumer: str) -> None:
        """Raise `UnsupportedActionError`, naming `consumer`, unless `has_symmetry(symmetry)`."""
        if not self.has_symmetry(symmetry):
            raise UnsupportedActionError(
                f"{consumer} needs {symmetry.value} symmetry, which not all of the action's terms "
                f"({self._format_term_names()}) declare."
            )

    @property
    def is_loop_sum(self) -> bool:
        """Whether S is exactly one `LoopTerm`. Subclasses do not count, as they may redefine S."""
        return type(self) is Action and [type(term) for term in self.terms] == [LoopTerm]

    @property
    def loops(self) -> tuple[tuple[float, int], ...]:
        """The coefficient and the length of each loop shape, from which staples are built."""
        return self._require_loop_sum().loops

    @property
    def loop_weights(self) -> dict[str, float]:
        """For each mean of Re tr U / N, by name, the sum of its loops' coefficients in S / β."""
        return self._require_loop_sum().compute_weights(self.lattice)

    @property
    def loop_lengths(self) -> dict[str, int]:
        """The length of each loop shape, by name."""
        return self._require_loop_sum().lengths

    def compute_energy(self, links: Links) -> Array:
        """S / β of `links`, `[configuration]`. It is defined at β = 0 too."""
        return self._require_loop_sum().compute_energy(self.group, self.lattice, links)

    def compute_energy_from_means(self, means: Mapping[str, Any]) -> Any:
        """S / β, from the `means` of Re tr U / N of each loop shape, by name."""
        return self._require_loop_sum().compute_energy_from_means(self.lattice, means)

    def _find_loop_term(self) -> LoopTerm:
        loop_terms = [term for term in self.terms if isinstance(term, LoopTerm)]
        if len(loop_terms) != 1:
            raise UnsupportedActionError(
                f"beta is defined for an action with one LoopTerm, got {self._format_term_names()}."
            )
        return loop_terms[0]

    def _require_loop_sum(self) -> LoopTerm:
        if not self.is_loop_sum:
            raise UnsupportedActionError(
                "Staples, S / beta and S from loop means need an Action whose only term is a "
                f"LoopTerm, got {type(self).__name__}({self._format_term_names()})."
            )
        return self._find_loop_term()

    def _format_term_names(self) -> str:
        return ", ".join(type(term).__name__ for term in self.terms)
