"""p/T^D = N_t^D (log Z / V − log Z₀ / V₀), from two integrations on the same nodes.

Their measurements are `[row, start, node, column]`, with the thermal lattice's columns first.
"""

import math
from dataclasses import dataclass

import numpy as np

from lattice_flows.analysis.diagnostics import Diagnostic, prefix_diagnostics
from lattice_flows.analysis.integration.integral import Integral, integrate_energy
from lattice_flows.analysis.integration.lattice_pair import LatticePair
from lattice_flows.analysis.integration.measurements import COLD, HOT
from lattice_flows.analysis.integration.quadrature import QuadratureRule

FIT_GROWTH_FACTOR = 4
"""The extrapolation is fitted up to the node at which the leading order has grown by this."""
EXTRAPOLATION_ERROR_FRACTION = 0.2
"""The systematic error of the extrapolation, as a fraction of the leading order."""

_REMEDY = (
    " The path of a pressure has to cross the deconfinement transition. Where that is of first "
    "order, only a smaller spatial volume lets the chains tunnel sooner."
)


@dataclass(frozen=True)
class PressureIntegral(Integral):
    """An `Integral` of p/T^D in place of log Z. Its energies are −d(p/T^D)/dβ."""

    extrapolation_error: float
    """The systematic error of the first value, which is part of `quadrature_error`."""
    lattice_integrals: list[Integral]
    """Of log Z on each lattice."""


def integrate_pressure(
    pair: LatticePair,
    rule: QuadratureRule,
    measurements: np.ndarray,
    rounding_error: float,
    *,
    is_extrapolated: bool,
) -> PressureIntegral:
    """Integrate the difference of the energies per site in `measurements` with `rule`.

    `rounding_error` bounds the bias of the thermal lattice's energy. With `is_extrapolated` the
    values include the pressure at the first node, and otherwise they are relative to it.
    """
    roundings = rounding_error * pair.site_counts / pair.site_counts[0]
    integrals = [
        integrate_energy(rule, columns, rounding, has_dense_nodes=True)
        for columns, rounding in zip(np.split(measurements, 2, axis=-1), roundings, strict=True)
    ]
    differences = np.tensordot(pair.coefficients, [each.energies_by_start for each in integrals], 1)
    derivatives = -differences.mean(axis=0)
    variances = pair.coefficients**2 @ [each.energy_variances for each in integrals]
    # The lattices' quadrature errors cancel with their integrands.
    rounding_errors = pair.coefficients[0] * rounding_error * (rule.betas - rule.betas[0])
    quadrature_errors = np.hypot(rule.estimate_errors(derivatives, variances), rounding_errors)
    weights, extrapolation_error = rule.weights, 0.0
    if is_extrapolated:
        plaquettes = pair.compute_plaquettes(np.array([each.energies for each in integrals]))
        log_orders = pair.compute_log_leading_order(plaquettes)
        offset_weights, extrapolation_error = _extrapolate(rule, log_orders, derivatives, variances)
        weights = weights + offset_weights
    systematic_errors = np.hypot(quadrature_errors, extrapolation_error)
    diagnostics = [
        Diagnostic(code, message + _REMEDY)
        for lattice, integral in zip(pair.lattices, integrals, strict=True)
        for code, message in prefix_diagnostics(f"Lattice {list(lattice)}: ", integral.diagnostics)
    ]
    return PressureIntegral(
        betas=rule.betas,
        values=0.0 + weights @ derivatives,
        errors=np.sqrt(weights**2 @ variances + systematic_errors**2),
        quadrature_error=float(systematic_errors[-1]),
        values_by_start=-differences @ weights[-1],
        pulls=(differences[HOT] - differences[COLD]) / 2 / np.sqrt(variances),
        discarded_row_count=max(each.discarded_row_count for each in integrals),
        energies_by_start=differences,
        energy_variances=variances,
        diagnostics=diagnostics,
        extrapolation_error=extrapolation_error,
        lattice_integrals=integrals,
    )


def _extrapolate(
    rule: QuadratureRule, log_orders: np.ndarray, derivatives: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the weights `[node]` of the pressure at the first node, and its systematic error.

    At strong coupling p = A g, where `log_orders` is log g. The amplitude A is measured by the
    increase of p from node 0 to node j, so p₀ = (p_j − p₀) g₀ / (g_j − g₀).
    """
    log_growths = log_orders[1:] - log_orders[0]
    index = np.abs(log_growths - math.log(FIT_GROWTH_FACTOR)).argmin()
    # The clip matters only where g is so steep that the plaquette's noise hides its growth.
    weights = rule.weights[1 + index] / math.expm1(np.clip(log_growths[index], 0.5, 50))
    leading_order = math.exp(log_orders[0])
    # A is at most about 1 where the series holds, so a significant excess counts in full.
    excess = abs(weights @ derivatives) - leading_order - 2 * math.sqrt(weights**2 @ variances)
    return weights, math.hypot(EXTRAPOLATION_ERROR_FRACTION * leading_order, max(excess, 0))
