"""The test of the chains' sectors for any action, including those without the loops' symmetries."""

import dataclasses
from collections.abc import Collection, Mapping

from gauge.actions import Action, LoopTerm, Symmetry
from gauge.sectors import list_fluxes
from gauge.term_selection import find_fermion_term
from lattice_flows.analysis.multiple_chains import ChainLayout
from lattice_flows.analysis.quantities import HIDDEN_PREFIX
from lattice_flows.analysis.sector_diagnosis import SectorDiagnosis, diagnose_sectors
from lattice_flows.analysis.series import Column

DETERMINANT_SIGN_NAME = f"{HIDDEN_PREFIX}determinant_sign)"
"""The column of the sign of one Wilson flavour's det D. HMC changes it only across a zero."""
MAX_POSITIVE_KAPPA = 0.25
"""Up to this κ, the Wilson operator has no zero mode."""

_MAX_LIGHT_STAGGERED_MASS = 0.1
_MIN_HOT_START_COUNT = 4


def diagnose_chains(
    action: Action,
    columns: Mapping[str, Column],
    chain_layout: ChainLayout,
    failing_names: Collection[str],
    thermalised_names: Collection[str] = (),
) -> SectorDiagnosis:
    """`diagnose_sectors` for any `action`.

    The loop term predicts the probability of the sectors with flux. Fermions only lower it, so that
    is conservative. A term that is odd in the flux may raise it, so then the flux must move.
    """
    diagnosis = diagnose_sectors(
        action.loop_action, columns, chain_layout, failing_names, thermalised_names
    )
    other_terms = [term for term in action.terms if not isinstance(term, LoopTerm)]
    is_even = all(Symmetry.CHARGE_REVERSAL in term.symmetries for term in other_terms)
    is_stuck = not (is_even or diagnosis.is_flux_mobile)
    if is_stuck or has_unobserved_index(action, columns, chain_layout):
        fluxes = list_fluxes(action.group, len(action.lattice), action.plaquette_weights)
        names = {name + suffix for name in fluxes for suffix in ("", "_squared")} & columns.keys()
        diagnosis = dataclasses.replace(diagnosis, unmixed_names=diagnosis.unmixed_names | names)
    if not action.has_symmetry(Symmetry.CENTRE):
        diagnosis = dataclasses.replace(diagnosis, centre_biased_names=set())
    return diagnosis


def has_unobserved_index(
    action: Action, column_names: Collection[str], chain_layout: ChainLayout
) -> bool:
    """Whether light fermions could freeze the index of D without any of the columns showing it.

    The winding number keeps changing by lattice artefacts while the index is frozen. So only the
    determinant's sign, or the disagreement of hot starts, reveals that.
    """
    if not (term := find_fermion_term(action)) or DETERMINANT_SIGN_NAME in column_names:
        return False
    is_light = (
        term.parameter > MAX_POSITIVE_KAPPA
        if term.kind == "wilson"
        else term.parameter < _MAX_LIGHT_STAGGERED_MASS
    )
    return bool(is_light and chain_layout.is_hot_start.sum() < _MIN_HOT_START_COUNT)
