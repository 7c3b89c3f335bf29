"""The closed form of log Z of the 2D Wilson theory of U(1) with a θ term, for display."""

import math

import numpy as np
from scipy.special import roots_legendre

from gauge.actions import Action
from gauge.groups import U1

# With more cancellation between the terms, the sum is rounding noise.
_MIN_RELATIVE_SUM = 1e-9


def compute_exact_log_z(action: Action, theta: float) -> float:
    """log Re Z(θ) = log Σ_n a(n + θ/2π)^V cos 2πnt, or NaN for any other theory.

    a(k) is the mean of exp[β (cos φ − 1)] cos kφ over φ in [−π, π], and V counts plaquettes.
    t is the twist. With an open boundary, only n = 0 contributes.
    """
    is_planar_u1 = action.group == U1 and len(action.lattice) == 2
    if not (is_planar_u1 and action.is_loop_sum and action.loops == ((1.0, 1),)):
        return math.nan
    plaquette_weights = action.plaquette_weights
    volume = plaquette_weights.count_plaquettes(action.lattice)
    beta = action.beta * plaquette_weights.anisotropy
    # a(k) falls only as 1/k, so few plaquettes need many orders.
    max_order = int(9 * math.sqrt(beta)) + (200 if volume < 9 else 20)
    nodes, weights = roots_legendre(4 * max_order)
    integers = np.arange(-max_order, max_order + 1) - round(theta / math.tau)
    integers = np.zeros(1, int) if plaquette_weights.is_open else integers
    orders = integers + theta / math.tau
    density = weights / 2 * np.exp(beta * (np.cos(np.pi * nodes) - 1))
    coefficients = np.cos(np.pi * np.outer(orders, nodes)) @ density
    factors = np.cos(math.tau * plaquette_weights.get_twist((0, 1), 2) * integers)
    scale = np.abs(coefficients).max()
    total = factors @ (coefficients / scale) ** volume
    if total < _MIN_RELATIVE_SUM:
        return math.nan
    return volume * math.log(scale) + math.log(total)
