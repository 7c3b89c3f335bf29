"""The fit V(R) = V₀ + σR - e [1/R], and the string tension and r0 that follow from it."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.special import ive

from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.potential.correlated_fit import (
    SIGNIFICANCE_LEVEL,
    LinearEstimates,
    compute_weight_noise,
    fit_linear_model,
)
from lattice_flows.analysis.potential.plateau import LoopMatrix, Plateau, find_reference_start

SOMMER_CONSTANT = 1.65
"""r² dV/dr at r = r0."""
PARAMETER_NAMES = ("string_tension", "constant", "coulomb_coefficient")
"""σ, V₀ and e. A fit frees the leading ones; otherwise V₀ = 0, and e = (D - 2) π / 24."""

# In units of 1 / √σ: the least distance at which the string form holds, and the least extent.
_MIN_FIT_DISTANCE, _MIN_LATTICE_EXTENT = 0.5, 2.5
# σV of a 2D lattice, below which the first periodic correction does not bound the others.
_MIN_PLANAR_AREA = 4.0
_MIN_TENSION_SIGNIFICANCE = 4


class FittedScale(NamedTuple):
    """σ or r0. `estimate` is None if no value can be trusted, and `diagnostics` say why."""

    estimate: LinearEstimates | None = None
    systematic_error: float = 0.0
    details: Mapping[str, Any] = {}
    diagnostics: Sequence[Diagnostic] = ()

    @property
    def value(self) -> float:
        return float(self.estimate.values[0]) if self.estimate else math.nan

    @property
    def total_error(self) -> float:
        return math.hypot(*self.details["error_budget"].values())


class _WindowFit(NamedTuple):
    tension: FittedScale
    r0: FittedScale
    is_accepted: bool


@functools.cache
def compute_lattice_coulomb(distance: int) -> float:
    """Return 4π G(`distance`, 0, 0), with G the inverse 3D lattice Laplacian; it is about 1/R."""

    def compute_heat_kernel(scaled_time: float) -> float:
        argument = 2 * distance**2 * scaled_time
        return ive(distance, argument) * ive(0, argument) ** 2

    return 4 * math.pi * distance**2 * scipy.integrate.quad(compute_heat_kernel, 0, math.inf)[0]


def build_design_matrix(max_distance: int, uses_lattice_coulomb: bool) -> np.ndarray:
    """Return the terms R, 1 and -[1/R] of `PARAMETER_NAMES`, `[R - 1, parameter]`."""
    return np.array(
        [
            (r, 1, -(compute_lattice_coulomb(r) if uses_lattice_coulomb else 1 / r))
            for r in range(1, max_distance + 1)
        ]
    )


def fit_string_scales(
    loops: LoopMatrix,
    plateau: Plateau,
    uses_lattice_coulomb: bool,
    window: tuple[int, ...] | None = None,
) -> tuple[FittedScale, FittedScale]:
    """Return σ and r0, from the distances `window` or the accepted window of least total error.

    `uses_lattice_coulomb` replaces 1/R by the tree-level potential of Wilson's action in 4D.
    """
    last, has_area_law = len(plateau.potential), loops.has_area_law
    design = build_design_matrix(last, uses_lattice_coulomb)
    starts = [1] if has_area_law else range(2, last)
    windows = [(window[0], min(window[1], last))] if window else [(r, last) for r in starts]
    free_counts = (
        [1 if has_area_law else 2] if len(loops.lattice) == 2 else [3] if window else [3, 2]
    )
    fits = [
        fit
        for free_count, each in itertools.product(free_counts, windows)
        if (fit := _fit_window(loops, plateau, design, free_count, *each))
    ]
    accepted_fits = [fit for fit in fits if fit.is_accepted]
    min_distance = 0 if window or has_area_law else _MIN_FIT_DISTANCE
    confining_fits = [
        fit
        for fit in accepted_fits
        if fit.tension.value > _MIN_TENSION_SIGNIFICANCE * fit.tension.total_error
        and fit.tension.details["distance_window"][0] * math.sqrt(fit.tension.value) >= min_distance
    ]
    if not fits:
        message = (
            f"The static potential has a plateau only up to R = {last}, which is too few distances "
            "to fit the string tension and vary the window. Raise sample.count or theory.lattice."
        )
        return _reject_scales(DiagnosticCode.NO_STRING_TENSION, message, {})
    tension = min(
        (fit.tension for fit in confining_fits or accepted_fits or fits),
        key=lambda scale: scale.total_error,
    )
    if rejection := _diagnose_tension(loops, tension, bool(accepted_fits), bool(confining_fits)):
        return _reject_scales(*rejection, tension.details)
    if scales := [fit.r0 for fit in confining_fits if fit.r0.estimate]:
        return tension, min(scales, key=lambda scale: scale.total_error)
    message = (
        f"r0 is outside the fitted distances, R = {tension.details['distance_window']}, and is not "
        f"extrapolated; it is about {1.2 / math.sqrt(tension.value):.1f}. If that is below them, "
        "raise theory.beta; if above, raise sample.count or theory.lattice."
    )
    return tension, FittedScale(diagnostics=[Diagnostic(DiagnosticCode.R0_OUT_OF_RANGE, message)])


def _reject_scales(
    code: DiagnosticCode, message: str, details: Mapping[str, Any]
) -> tuple[FittedScale, FittedScale]:
    diagnostics = [Diagnostic(code, message)]
    return FittedScale(None, 0.0, details, diagnostics), FittedScale(diagnostics=diagnostics)


def _diagnose_tension(
    loops: LoopMatrix, tension: FittedScale, is_accepted: bool, is_confining: bool
) -> Diagnostic | None:
    details, lattice = tension.details, loops.lattice
    summary = (
        f"The fit of the static potential over R = {details['distance_window']} gives "
        f"σ = {tension.value:.3g} ± {tension.total_error:.2g}"
    )
    if not is_accepted:
        return Diagnostic(
            DiagnosticCode.POOR_POTENTIAL_FIT,
            f"{summary}, but fails its χ² test. Raise theory.lattice, or move "
            "observables.potential_distance_window to larger distances.",
        )
    if not is_confining:
        return Diagnostic(
            DiagnosticCode.NO_STRING_TENSION,
            f"{summary}, which does not show a string at these distances. If this phase confines, "
            "raise sample.count or theory.lattice.",
        )
    if len(lattice) == 2:
        name, size, min_size = "σV", tension.value * math.prod(lattice), _MIN_PLANAR_AREA
    else:
        name, size, min_size = "L√σ", min(lattice) * math.sqrt(tension.value), _MIN_LATTICE_EXTENT
    if size >= min_size:
        return None
    return Diagnostic(
        DiagnosticCode.NO_STRING_TENSION,
        f"{summary}, so theory.lattice = {list(lattice)} has {name} = {size:.2g}, below "
        f"{min_size:g}: it is too small, or deconfined. Raise its extents, or lower theory.beta.",
    )


def _fit_window(
    loops: LoopMatrix, plateau: Plateau, design: np.ndarray, free_count: int, first: int, last: int
) -> _WindowFit | None:
    """Fit `free_count` parameters over R = `first` … `last`, and again over the reference window.

    Return None if either window has too few distances.
    """
    sample_count = loops.independent_count
    reference_first = first if loops.has_area_law else find_reference_start(first, 1)
    rows = slice(first - 1, last)
    reference_rows = slice(reference_first - 1, max(last, reference_first + free_count - 1))
    if last - first + 1 < free_count or reference_rows.stop > len(design):
        return None
    fixed_values = np.array([0, 0, (len(loops.lattice) - 2) * math.pi / 24 * (free_count < 3)])
    data = replace(plateau.potential, values=plateau.potential.values - design @ fixed_values)
    fit, reference_fit = (
        fit_linear_model(design[each, :free_count], data[each], sample_count)
        for each in (rows, reference_rows)
    )
    parameters = data[rows].apply_function(fit.weights)
    values = fixed_values + np.pad(parameters.values, (0, 3 - free_count))
    shifts = {
        "time_window": fit.weights @ plateau.shifts[rows],
        "distance_window": reference_fit.weights @ data.values[reference_rows] - parameters.values,
    }
    weight_noise = compute_weight_noise(
        fit.degrees_of_freedom + plateau.fits[0].degrees_of_freedom, sample_count
    )
    details = {
        "time_window": plateau.time_window,
        "distance_window": [first, last],
        "chi_squared": fit.chi_squared,
        "degrees_of_freedom": fit.degrees_of_freedom,
        "p_value": fit.p_value,
        "parameters": dict(zip(PARAMETER_NAMES, values.tolist(), strict=True)),
        "free_parameters": list(PARAMETER_NAMES[:free_count]),
        "fitted_potential": (design[rows] @ values).tolist(),
    }

    def build_scale(value: float, gradient: np.ndarray) -> FittedScale:
        estimate = parameters.apply_function(gradient[None], np.array([value]))
        errors = {source: abs(float(shift @ gradient)) for source, shift in shifts.items()}
        errors["fit_weights"] = float(weight_noise * estimate.errors[0])
        errors["periodicity"] = float(loops.compute_volume_error(estimate)[0])
        budget = {"statistics": float(estimate.errors[0]), **errors}
        return FittedScale(
            estimate, math.hypot(*errors.values()), details | {"error_budget": budget}
        )

    tension, _, coulomb = values
    r0 = FittedScale()
    if tension > 0 and coulomb < SOMMER_CONSTANT:
        value = math.sqrt((SOMMER_CONSTANT - coulomb) / tension)
        if loops.has_area_law or first <= value <= last:
            gradient = -np.array([value**2, 0, 1]) / (2 * value * tension)
            r0 = build_scale(value, gradient[:free_count])
    # A window without a degree of freedom cannot fail, so its reference is tested instead, unless
    # that includes R = 1, where lattice artefacts are expected.
    tested_fit = fit if fit.degrees_of_freedom or reference_first == 1 else reference_fit
    is_accepted = tested_fit.p_value >= SIGNIFICANCE_LEVEL
    return _WindowFit(build_scale(tension, np.eye(free_count)[0]), r0, is_accepted)
