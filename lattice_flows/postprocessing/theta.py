"""Reweighting to a θ term, exp(iθQ).

The distribution of Q is symmetric, so Z(θ) / Z(0) = ⟨cos θQ⟩, an observable's real part is
⟨O cos θQ⟩ / ⟨cos θQ⟩, and Im⟨Q⟩ = ⟨Q sin θQ⟩ / ⟨cos θQ⟩.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from lattice_flows.analysis.autocorrelation import ChainMean
from lattice_flows.analysis.components import group_column_names
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.quantities import (
    HIDDEN_PREFIX,
    SIGN_WEIGHT_NAME,
    ChainAverages,
    Definitions,
    DerivedQuantity,
)
from lattice_flows.analysis.series import Column, map_columns
from lattice_flows.analysis.signs import MEAN_SIGN_NAME
from lattice_flows.config import TheoryConfig
from lattice_flows.errors import InputError

IMAGINARY_CHARGE_NAME = "topological_charge_imaginary"
_IMAGINARY_Z_NAME = f"{HIDDEN_PREFIX}Im Z / Re Z)"
_MAX_PULL = 5


def select_charge_name(column_names: Collection[str]) -> str:
    """Return the column of Q: the winding number, or the charge at the last gradient flow time."""
    groups = group_column_names(column_names)
    if names := groups.get("topological_charge") or groups.get("flowed_charge"):
        return names[-1]
    raise InputError(
        "theta needs one topological charge in every run. Give runs of u1 in two dimensions, or "
        "four-dimensional runs on which observables.flow_times was measured."
    )


def get_exact_means(config: TheoryConfig) -> dict[str, ChainMean]:
    """Return the observables that are constants at θ = 0, with the error 0."""
    fermions, values = config.theory.fermions, {IMAGINARY_CHARGE_NAME: 0.0}
    if not (fermions and fermions.flavours % 2):
        values[MEAN_SIGN_NAME] = 1.0
    return {name: ChainMean(value, 0.0, math.nan) for name, value in values.items()}


def add_theta_columns(columns: Mapping[str, Column], theta: float) -> dict[str, Column]:
    """Return `columns` with the factor cos θQ in their sign, and the inputs of imaginary parts."""
    charge = columns[select_charge_name(columns)]
    phase = map_columns(lambda values: np.cos(theta * values), charge)
    if SIGN_WEIGHT_NAME in columns:
        phase = map_columns(np.multiply, phase, columns[SIGN_WEIGHT_NAME])
    # With the weight cos θQ, which is never exactly 0 in floating point, the tangent is sin θQ.
    tangent = map_columns(lambda values: np.tan(theta * values), charge)
    return {
        **columns,
        IMAGINARY_CHARGE_NAME: map_columns(np.multiply, charge, tangent),
        _IMAGINARY_Z_NAME: tangent,
        SIGN_WEIGHT_NAME: phase,
    }


def connect_susceptibility(
    quantities: Definitions, column_names: Collection[str], site_count: int
) -> Definitions:
    """Replace the susceptibilities ⟨Q²⟩ / V by −∂² log Z / ∂θ² / V = (⟨Q²⟩ + (Im⟨Q⟩)²) / V."""
    connected = DerivedQuantity(
        (
            select_charge_name(column_names).replace("charge", "charge_squared"),
            IMAGINARY_CHARGE_NAME,
        ),
        lambda squared, imaginary: (squared + imaginary**2) / site_count,
        is_analytic=True,
    )
    kept = {name: each for name, each in quantities.items() if name != "flowed_susceptibility"}
    return kept | {"topological_susceptibility": connected}


def diagnose_theta(averages: ChainAverages, theta: float) -> list[Diagnostic]:
    """Test that the charge varies in `averages`, and that Z(`theta`) is real."""
    if math.isnan(averages.estimate_scalar(select_charge_name(averages.columns)).error):
        message = (
            "The topological charge changes too rarely to give the dependence on theta. Raise "
            "sample.count, or choose a larger lattice or a lower beta."
        )
        return [Diagnostic(DiagnosticCode.UNSAMPLED_SECTORS, message)]
    mean = averages.estimate_scalar(_IMAGINARY_Z_NAME)
    if abs(mean.value) > _MAX_PULL * mean.error and not math.isclose(mean.value, 0, abs_tol=1e-9):
        message = (
            f"At theta = {theta:g}, Im Z / Re Z = {mean.value:.2g} is not zero, so Q and -Q are "
            "not equally probable. Remove any term that is odd in Q, or check the sampling."
        )
        return [Diagnostic(DiagnosticCode.COMPLEX_PARTITION_FUNCTION, message)]
    return []
