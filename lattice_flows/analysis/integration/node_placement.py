"""The choice of a path's nodes. Each has the same sweep count, so density allocates the cost."""

import math

import numpy as np
import scipy

from lattice_flows.analysis.integration.measurements import (
    apply_control_variates,
    estimate_node_variances,
)
from lattice_flows.analysis.integration.quadrature import QuadratureRule

# This fraction of the nodes follows the change of the energy, to resolve low-variance regions too.
_RESOLUTION_FRACTION = 0.25
_REFINEMENT = 8
_SMOOTHING_IN_NODES = 1.0


def compute_default_node_count(start: float, stop: float, scale: float) -> int:
    """Return a multiple of 8 near 32 √Δu, where u = asinh(β / `scale`) from `start` to `stop`."""
    span = abs(math.asinh(stop / scale) - math.asinh(start / scale))
    return 8 * math.ceil(4 * math.sqrt(span))


def optimise_nodes(pilot: QuadratureRule, measurements: np.ndarray) -> tuple[QuadratureRule, float]:
    """Return the rule that minimises the error, and that error for one row of measurements.

    `measurements` are taken at the nodes of `pilot`. The optimal density of nodes is proportional
    to the square root of the long-run variance.
    """
    series = apply_control_variates(measurements)
    noise = np.sqrt(estimate_node_variances(series))
    return distribute_nodes(pilot, series.mean(axis=(0, 1)), noise, len(series), len(noise))


def distribute_nodes(
    pilot: QuadratureRule, means: np.ndarray, noise: np.ndarray, row_count: int, node_count: int
) -> tuple[QuadratureRule, float]:
    """As `optimise_nodes`, for `node_count` nodes between the ends of `pilot`.

    `means` `[node]` are the integrand after `row_count` rows, and `noise` is the square root of its
    long-run variance.
    """
    if not noise.any():
        return pilot, 0.0
    widths = np.abs(np.diff(pilot.betas))
    noise_lengths = widths * (noise[1:] + noise[:-1]) / 2
    # On a short path, noise exceeds the change of the energy, and uniform nodes are optimal.
    changes = np.abs(np.diff(means)) + noise_lengths / widths / row_count**0.5
    change_lengths = np.sqrt(widths * changes)
    lengths = (1 - _RESOLUTION_FRACTION) * noise_lengths / noise_lengths.sum()
    lengths += _RESOLUTION_FRACTION * change_lengths / change_lengths.sum()

    # A spacing that changes abruptly would give the rule large weights of both signs.
    fine_rule = pilot.respace_nodes(lengths, _REFINEMENT * node_count)
    spacings = np.abs(np.diff(fine_rule.coordinates))
    log_spacings = np.pad(np.log(spacings[1:-1]), 1, "edge")
    smoothed_log_spacings = scipy.ndimage.gaussian_filter1d(
        log_spacings, _REFINEMENT * _SMOOTHING_IN_NODES, mode="nearest"
    )
    rule = fine_rule.respace_nodes(spacings / np.exp(smoothed_log_spacings), node_count)

    order = np.argsort(pilot.betas)
    node_noise = np.interp(rule.betas, pilot.betas[order], noise[order])
    return rule, float(np.linalg.norm(rule.weights[-1] * node_noise)) / math.sqrt(2)
