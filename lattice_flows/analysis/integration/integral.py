"""log Z along a path, from d log Z / dβ = -⟨S/β⟩, and the checks of its reliability."""

import math
from dataclasses import dataclass

import numpy as np

from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.integration.measurements import (
    COLD,
    HOT,
    apply_control_variates,
    count_unthermalised_rows,
    estimate_node_variances,
)
from lattice_flows.analysis.integration.quadrature import QuadratureRule

_MAX_PULL = 4
# Larger, since there are many nodes and the error of each is itself uncertain.
_MAX_NODE_PULL = 6
_MIN_INDEPENDENT_COUNT = 10
_MAX_SLOW_NODE_FRACTION = 0.2
# A residual above this fraction of the energy's change between a node's neighbours is a jump.
_JUMP_THRESHOLD = 0.2
# That change can be 0 where scaled terms cancel or nodes are dense. Only noise then bounds the
# residual, and some of many nodes exceed 3σ by chance.
_FLAT_PATH_VARIANCE_FACTOR = 3


@dataclass(frozen=True)
class Integral:
    """The result of a thermodynamic integration over the nodes `betas`."""

    betas: np.ndarray
    values: np.ndarray
    """log Z at each node, minus log Z at the first."""
    errors: np.ndarray
    quadrature_error: float
    """The part of the last error that more sweeps do not remove."""
    values_by_start: np.ndarray
    """The last value from the hot starts alone, and from the cold starts alone."""
    pulls: np.ndarray
    """At each node, the hot start's energy minus the cold start's, divided by its error."""
    discarded_row_count: int
    """The number of initial rows that were discarded as not thermalised."""
    energies_by_start: np.ndarray
    """`[start, node]`: minus the derivative of `values`."""
    energy_variances: np.ndarray
    """`[node]`: the squared error of their mean over the starts."""
    diagnostics: list[Diagnostic]

    @property
    def energies(self) -> np.ndarray:
        """`[node]`: the mean of `energies_by_start`."""
        return self.energies_by_start.mean(axis=0)


def integrate_energy(
    rule: QuadratureRule,
    measurements: np.ndarray,
    rounding_error: float = 1e-15,
    *,
    prewhiten: bool = True,
    has_dense_nodes: bool = False,
) -> Integral:
    """Integrate `measurements` `[row, start, node, column]` with `rule`, after thermalisation.

    `rounding_error` is the bias that floating-point arithmetic may give the energy. `prewhiten` is
    that of `apply_control_variates`. `has_dense_nodes` is whether the energy may change by less
    than its noise between nodes.
    """
    weights = rule.weights[-1]
    series = apply_control_variates(measurements, prewhiten=prewhiten)
    discarded_row_count = count_unthermalised_rows(series @ weights)
    series = apply_control_variates(measurements[discarded_row_count:], prewhiten=prewhiten)
    energies_by_start = series.mean(axis=0)
    energies = energies_by_start.mean(axis=0)
    half_differences = (energies_by_start[HOT] - energies_by_start[COLD]) / 2
    variances = estimate_node_variances(series) / (2 * len(series)) + rounding_error**2

    variance_terms = weights**2 * variances
    inflation = _inflate_variance(variance_terms, weights * half_differences) / variance_terms.sum()
    quadrature_errors = np.hypot(
        rule.estimate_errors(energies, variances), rounding_error * (rule.betas - rule.betas[0])
    )
    errors = np.sqrt(inflation * rule.weights**2 @ variances + quadrature_errors**2)

    is_flat = has_dense_nodes or rule.coupling_name != "beta"
    is_slow = series.var(axis=(0, 1)) < _MIN_INDEPENDENT_COUNT * variances
    diagnostics = _diagnose_mixing(rule, half_differences, variances, is_slow) or _diagnose_jumps(
        rule, energies, variances * (_FLAT_PATH_VARIANCE_FACTOR if is_flat else 1)
    )
    return Integral(
        rule.betas,
        0.0 - rule.weights @ energies,
        errors,
        float(quadrature_errors[-1]),
        -energies_by_start @ weights,
        half_differences / np.sqrt(variances),
        discarded_row_count,
        energies_by_start,
        inflation * variances,
        diagnostics,
    )


def _inflate_variance(variance_terms: np.ndarray, half_differences: np.ndarray) -> float:
    """Return the sum of `variance_terms`, or more if hot and cold starts differ significantly.

    Without a slow mode, each of the weighted `half_differences` between a node's chains has the
    variance of that node's term. Only the excess over chance is added, per node and for the sum.
    """
    expected = variance_terms.sum()
    scatter = half_differences @ half_differences - math.sqrt(2 * variance_terms @ variance_terms)
    return float(max(expected, scatter, half_differences.sum() ** 2 - 4 * expected))


def _diagnose_mixing(
    rule: QuadratureRule, half_differences: np.ndarray, variances: np.ndarray, is_slow: np.ndarray
) -> list[Diagnostic]:
    """Test that hot and cold starts agree, and that slow nodes contribute little variance."""
    weights = rule.weights[-1]
    variance_fractions = weights**2 * variances / (weights**2 @ variances)
    is_discrepant = half_differences**2 > _MAX_NODE_PULL**2 * variances
    pull = abs(weights @ half_differences) / math.sqrt(weights**2 @ variances)
    if not (
        is_discrepant.any()
        or pull > _MAX_PULL
        or variance_fractions[is_slow].sum() > _MAX_SLOW_NODE_FRACTION
    ):
        return []
    worst_node = np.abs(weights * half_differences).argmax()
    message = (
        f"The path's chains from hot and cold starts disagree or mix slowly, most of all near "
        f"{rule.coupling_name} = {rule.betas[worst_node]:g}; their values of log Z differ by "
        f"{2 * abs(weights @ half_differences):.2g}. Raise sample.count, or path.warm_up in a new "
        "run. If that fails, there is a first-order transition or a frozen sector: keep the path "
        "to one side of it."
    )
    return [Diagnostic(DiagnosticCode.UNMIXED_PATH_CHAINS, message)]


def _diagnose_jumps(
    rule: QuadratureRule, energies: np.ndarray, variances: np.ndarray
) -> list[Diagnostic]:
    """Test that the nodes resolve every change of `energies`."""
    residuals = rule.compute_residuals(energies, variances)[1:-1]
    differences = energies[2:] - energies[:-2]
    thresholds = _JUMP_THRESHOLD * np.abs(differences)
    is_jump = residuals > thresholds
    if not is_jump.any():
        return []
    message = (
        f"The energy jumps near {rule.coupling_name} = "
        f"{rule.betas[1 + (is_jump * residuals).argmax()]:g}, faster than the path's nodes "
        "resolve. Raise path.nodes in a new run, or keep the path to one "
        "side of the jump."
    )
    return [Diagnostic(DiagnosticCode.UNRESOLVED_ENERGY_JUMP, message)]
