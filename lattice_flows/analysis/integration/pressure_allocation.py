"""The nodes of a pressure and the sweeps of its two lattices, from the measurements of a pilot."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.integration.lattice_pair import LatticePair
from lattice_flows.analysis.integration.measurements import (
    apply_control_variates,
    estimate_node_variances,
)
from lattice_flows.analysis.integration.node_placement import distribute_nodes
from lattice_flows.analysis.integration.pressure import (
    EXTRAPOLATION_ERROR_FRACTION,
    FIT_GROWTH_FACTOR,
)
from lattice_flows.analysis.integration.quadrature import QuadratureRule

# The extrapolation's error is at most this fraction of the expected error.
_MAX_ERROR_FRACTION = 0.3
# The extrapolation is fitted below deconfinement, where the leading order is 0.026 or more for
# N_t <= 4. In four dimensions and for larger N_t, the crossover or bulk transition comes first.
_MAX_FITTED_ORDER = 0.02
_MAX_FITTED_PLAQUETTES_4D = {"u1": 0.55, "su2": 0.55, "su3-diag": 0.45, "su3": 0.55}
# However small the pressure is, the path keeps this part of its growth and of its length.
_MIN_GROWTH_FACTOR, _MAX_START_FRACTION = 16, 0.95
_CANDIDATE_COUNT = 256
_SWEEP_FACTORS = np.unique(np.geomspace(1, 1024, 81).round().astype(int))


class Allocation(NamedTuple):
    """The optimal nodes and sweeps of a pressure."""

    rule: QuadratureRule
    sweep_factors: np.ndarray
    """`[lattice]`: the sweeps in each sweep of the integration. The smaller is 1."""
    error: float
    """The statistical error of p/T^D after one sweep of the integration."""


def allocate_sweeps(
    pair: LatticePair,
    pilot: QuadratureRule,
    measurements: np.ndarray,
    sweep_factors: np.ndarray,
    predict_error: Callable[[float], float] | None,
) -> Allocation:
    """Minimise error² × link updates, given `measurements` at `pilot` with `sweep_factors`.

    `predict_error` maps `Allocation.error` to the error at the end of the run. If it is given, the
    path starts at the largest β that the extrapolation allows at that error.
    """
    series = [apply_control_variates(each) for each in np.split(measurements, 2, axis=-1)]
    energies = np.array([each.mean(axis=(0, 1)) for each in series])
    scales = pair.coefficients**2 * sweep_factors
    variances = scales[:, None] * [estimate_node_variances(each) for each in series]
    derivatives, rule = -pair.coefficients @ energies, pilot
    if predict_error:
        start = _select_start(pair, pilot, energies, variances, predict_error)
        rule = replace(pilot, betas=np.append(start, pilot.betas[pilot.betas > start]))
        derivatives, *rows = (
            np.interp(rule.betas, pilot.betas, each) for each in (derivatives, *variances)
        )
        variances = np.array(rows)
    factors = _select_sweep_factors(pair.site_counts, rule.betas, variances)
    noise = np.sqrt(1 / factors @ variances)
    rule, error = distribute_nodes(rule, derivatives, noise, len(measurements), len(pilot.betas))
    return Allocation(rule, factors, error)


def _select_sweep_factors(
    site_counts: np.ndarray, betas: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return the k that minimise (∫ √(Σ `variances` / k) dβ)² Σ k V, over the two lattices."""
    factors = np.array([pair for k in _SWEEP_FACTORS for pair in ((k, 1), (1, k))])
    noise_lengths = np.trapezoid(np.sqrt(1 / factors @ variances), betas)
    return factors[(noise_lengths**2 * (factors @ site_counts)).argmin()]


def _select_start(
    pair: LatticePair,
    pilot: QuadratureRule,
    energies: np.ndarray,
    variances: np.ndarray,
    predict_error: Callable[[float], float],
) -> float:
    """Return the largest β below which the pressure may be extrapolated, or else 0."""
    plaquettes = np.maximum.accumulate(pair.compute_plaquettes(energies))
    max_plaquette = _MAX_FITTED_PLAQUETTES_4D[pair.group_name] if pair.dimension_count == 4 else 1
    log_limits = pair.compute_log_leading_order(np.array([plaquettes[-1], max_plaquette]))
    max_log_order = min(
        log_limits[0] - math.log(_MIN_GROWTH_FACTOR),
        min(log_limits[1], math.log(_MAX_FITTED_ORDER)) - math.log(FIT_GROWTH_FACTOR),
    )
    coordinates = np.linspace(pilot.coordinates[-1], 0, _CANDIDATE_COUNT)
    betas = pilot.scale * np.sinh(coordinates)
    log_orders = pair.compute_log_leading_order(np.interp(betas, pilot.betas, plaquettes))
    factors = _select_sweep_factors(pair.site_counts, pilot.betas, variances)
    noise = np.interp(betas, pilot.betas, np.sqrt(1 / factors @ variances))
    # With optimal nodes, the error is ∫ noise dβ over the root of the chain count.
    errors = np.cumsum(-noise * np.gradient(betas)) / math.sqrt(2 * len(pilot.betas))
    for beta, log_order, error in zip(betas[:-1], log_orders, errors, strict=False):
        if log_order > max_log_order or beta > _MAX_START_FRACTION * betas[0]:
            continue
        extrapolation_error = EXTRAPOLATION_ERROR_FRACTION * math.exp(log_order)
        if extrapolation_error <= _MAX_ERROR_FRACTION * predict_error(error):
            return float(f"{beta:.3g}")
    return 0.0
