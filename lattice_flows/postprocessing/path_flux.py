"""The test for a frozen abelian flux along an integration path, whose chains record no flux."""

import dataclasses

import numpy as np

from gauge.actions import Action
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.sector_diagnosis import SectorDiagnosis, diagnose_path_flux
from lattice_flows.config import TheoryConfig
from lattice_flows.config.start_theory import find_start_beta, resolve_start_theory
from lattice_flows.targets.builders import build_action

# Keeps the weakest coupling of a path strictly below those of its ends.
_COUPLING_MARGIN = 0.999


def diagnose_flux_along_path(
    config: TheoryConfig, log_z_error: float, diagnosis: SectorDiagnosis
) -> list[Diagnostic]:
    """Return `diagnose_path_flux` of the path of `config`; `diagnosis` is of its ensemble.

    Between two actions, the modulus of each plaquette's coupling is largest at an end. So each end
    is tested as a path in β from the weakest coupling on the way. The ensemble is evidence for the
    start only if no coupling is larger there.
    """
    end, start_theory = build_action(config.theory).loop_action, resolve_start_theory(config)
    if not end.group.is_abelian:
        return []
    if (start_beta := find_start_beta(config)) is not None or not start_theory:
        return diagnose_path_flux(end, start_beta or 0.0, log_z_error, diagnosis)
    start = build_action(start_theory).loop_action
    first, last = map(_build_couplings, (start, end))
    is_start_stiffer = (_COUPLING_MARGIN * np.abs(first) > np.abs(last)).any()
    start_diagnosis = dataclasses.replace(
        diagnosis, is_flux_mobile=diagnosis.is_flux_mobile and not is_start_stiffer
    )
    # A twist changes the phase, and then the modulus is least near the middle of the path.
    weakest = min(np.abs(each).min() for each in (first, last, (first + last) / 2))
    for action, couplings, evidence in ((end, last, diagnosis), (start, first, start_diagnosis)):
        ratio = _COUPLING_MARGIN * weakest / np.abs(couplings).max() if weakest else 0.0
        if diagnose_path_flux(action, ratio * action.beta, log_z_error, evidence):
            return [_create_diagnostic(diagnosis.is_flux_mobile, len(end.lattice))]
    return []


def _build_couplings(action: Action) -> np.ndarray:
    """Return β c_p, `[plane, x₀, …]`, times the plaquettes' coefficient beside any rectangles."""
    return action.beta * action.loops[0][0] * action.build_plaquette_weights()


def _create_diagnostic(is_end_mobile: bool, dimension_count: int) -> Diagnostic:
    remedy = "Lower beta"
    if is_end_mobile:
        remedy = "Swap [theory] and path.from, so that the ensemble measures the flux at that end"
    elif dimension_count == 2:
        remedy = 'Subtract the log Z of two runs with sample.method = "flow"'
    message = (
        "The flux can freeze along the path from path.from, and its other sectors could change "
        f"the difference of log Z by more than its error. {remedy}."
    )
    return Diagnostic(DiagnosticCode.FROZEN_PATH_FLUX, message)
