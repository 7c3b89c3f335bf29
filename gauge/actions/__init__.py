"""Gauge actions, as sums of terms."""

from gauge import SYMANZIK
from gauge.actions.action import Action, UnsupportedActionError
from gauge.actions.function_term import FunctionTerm
from gauge.actions.loop_term import LoopTerm
from gauge.actions.term import ActionTerm, Symmetry
from gauge.groups import Group
from gauge.plaquette_weights import UNIFORM_WEIGHTS, PlaquetteWeights

__all__ = [
    "Action",
    "ActionTerm",
    "FunctionTerm",
    "ImprovedAction",
    "LoopTerm",
    "PlaquetteWeights",
    "Symmetry",
    "UnsupportedActionError",
    "WilsonAction",
]


def WilsonAction(
    group: Group, lattice: tuple[int, ...], beta: float, weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> Action:
    """The action S = β Σ_p a_p (1 - Re[z_p tr U_p] / N), with the a_p and z_p of `weights`."""
    term = LoopTerm(beta, ((1.0, 1),), None if weights == UNIFORM_WEIGHTS else weights)
    return Action(group, lattice, (term,))


def ImprovedAction(
    group: Group, lattice: tuple[int, ...], beta: float, rectangle: float = SYMANZIK
) -> Action:
    """The action S = β Σ [(1 - 8c) (1 - Re tr U_p / N) + c (1 - Re tr U_r / N)].

    r runs over the 2×1 rectangles, and c is `rectangle`.
    """
    return Action(group, lattice, (LoopTerm(beta, ((1 - 8 * rectangle, 1), (rectangle, 2))),))
