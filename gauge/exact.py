"""Closed forms of the 2D Wilson theory, with any plaquette weights, for tests and for display."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from scipy.special import roots_legendre

from gauge.actions import Action, WilsonAction
from gauge.characters import CharacterGrid
from gauge.loops import correlator_name, wilson_loop_name
from gauge.observables import charge_names

# With more cancellation between the terms of a twisted series, its sum is rounding noise.
_MIN_RELATIVE_SUM = 1e-8


def exact_values(
    action: Action, loops: Iterable[tuple[int, int]] = (), distances: Iterable[int] = ()
) -> dict[str, float]:
    """`log_z` and each observable that has a closed form; nothing for any other theory.

    Wilson loops and the distances of Polyakov correlators must be shorter than the lattice.
    """
    if len(action.lattice) != 2 or (wilson_action := _find_wilson_equivalent(action)) is None:
        return {}
    action = wilson_action
    series = _CharacterSeries(action)
    if math.isnan(series.log_z):
        return {}
    values = {
        "log_z": series.log_z,
        **series.compute_action_moments(),
        "polyakov_loop": 0.0,
        **{wilson_loop_name(*size): series.compute_wilson_loop(math.prod(size)) for size in loops},
        **{
            correlator_name(r): series.compute_polyakov_correlator(r * action.lattice[1])
            for r in distances
        },
    }
    if charges := charge_names(action.group, 2):
        # The action is symmetric in a torus's angles, so its charges have equal moments.
        mean, squared = _compute_charge_moments(action)
        values |= dict.fromkeys(charges, mean)
        values |= {f"{charge}_squared": squared for charge in charges}
    return values


def _find_wilson_equivalent(action: Action) -> Action | None:
    """The isotropic Wilson action with the S of `action`, or None if S may have another term."""
    if not action.is_loop_sum:
        return None
    weights = action.loop_weights
    isotropic_weights = dataclasses.replace(action.plaquette_weights, anisotropy=1.0)
    plaquette_count = isotropic_weights.count_plaquettes(action.lattice)
    beta = action.beta * (weights.pop("plaquette", 0) / plaquette_count)
    if beta < 0 or any(weights.values()):
        return None
    return WilsonAction(action.group, action.lattice, beta, isotropic_weights)


class _CharacterSeries:
    """Z = Σ_r f_r (c_r / d_r)^V, with the trivial representation factored out to avoid underflow.

    V counts plaquettes. On a torus, f_r is the real part of the twist's phase in r. An open
    boundary leaves only the trivial representation.
    """

    def __init__(self, action: Action) -> None:
        weights = action.plaquette_weights
        self._action, self._volume = action, weights.count_plaquettes(action.lattice)
        self._grid = grid = CharacterGrid(action.group, action.beta)
        boltzmann = grid.compute_boltzmann_factor(action.beta)
        one_plaquette = float((grid.haar_weights * boltzmann).sum())
        self._boltzmann = boltzmann / one_plaquette
        coefficients = grid.compute_coefficients(self._boltzmann)
        self._ratios = coefficients / coefficients.max()
        phases = math.tau * weights.get_twist((0, 1), 2) * grid.centre_charge
        self._factors = grid.is_trivial if weights.is_open else np.cos(phases)
        self._partition = grid.sum_over_representations(self._factors * self._ratios**self._volume)
        log_sum = math.log(self._partition) if self._partition > _MIN_RELATIVE_SUM else math.nan
        self.log_z = self._volume * math.log(one_plaquette) + log_sum

    def compute_action_moments(self) -> dict[str, float]:
        grid, volume = self._grid, self._volume
        # Moments about the plaquette of the infinite lattice, so that the variance does not cancel.
        centre = float((grid.haar_weights * self._boltzmann * grid.trace).sum())
        first, second = (
            grid.compute_coefficients(self._boltzmann * (grid.trace - centre) ** power)
            for power in (1, 2)
        )
        offset = self._compute_expectation(1, first)
        variance = self._compute_expectation(1, second) + (volume - 1) * self._compute_expectation(
            2, first**2
        )
        plaquettes_per_site = volume / math.prod(self._action.lattice)
        scale = self._action.beta**2 * plaquettes_per_site
        return {
            "plaquette": centre + offset,
            "specific_heat": scale * (variance - volume * offset**2),
        }

    def compute_wilson_loop(self, area: int) -> float:
        """⟨W⟩ of a loop around `area` plaquettes: a disc, weighted by its dimension d_r."""
        dimension = self._grid.dimension
        inside = self._grid.average_over_tensor_product(dimension * self._ratios**area)
        return self._compute_expectation(area, inside / np.maximum(dimension, 1))

    def compute_polyakov_correlator(self, area: int) -> float:
        """The correlator of two Polyakov loops that bound a cylinder of `area` plaquettes."""
        between = self._grid.average_over_tensor_product(self._ratios**area)
        return self._compute_expectation(area, between) / self._action.group.colour_count

    def _compute_expectation(self, area: int, factor: np.ndarray) -> float:
        """Z with `area` of its plaquettes replaced by `factor`, divided by Z."""
        terms = self._factors * self._ratios ** (self._volume - area) * factor
        return self._grid.sum_over_representations(terms) / self._partition


def _compute_charge_moments(action: Action) -> tuple[float, float]:
    """⟨Q⟩ and ⟨Q²⟩, from Z(θ) = Σ_n f_n a(n + θ/2π)^V with a the factor's Fourier integral.

    f_n is exp(-2πi t Σn) for the twist t, and with an open boundary only n = 0 contributes.
    """
    group, beta, plaquette_weights = action.group, action.beta, action.plaquette_weights
    volume = plaquette_weights.count_plaquettes(action.lattice)
    max_order = int(9 * math.sqrt(beta)) + 20
    orders = np.arange(-max_order, max_order + 1)
    nodes, weights = roots_legendre(4 * max_order)
    angles = np.array(np.meshgrid(*[np.pi * nodes] * group.rank))
    trace = np.cos(np.tensordot(group.charges, angles, axes=1)).mean(axis=0)
    density = np.exp(beta * (trace - 1))
    fourier_modes = weights * np.exp(1j * np.pi * np.outer(nodes, orders)).T

    def compute_fourier_integral(function: np.ndarray) -> np.ndarray:
        for _ in range(group.rank):
            function = np.tensordot(function, fourier_modes, axes=(0, 1))
        return function

    a, first, second = (
        compute_fourier_integral(density * angles[0] ** power) for power in range(3)
    )
    a, first, second = np.array([a.real, first.imag, second.real]) / a.real.max()
    curvature = volume * a ** (volume - 2) * (a * second - (volume - 1) * first**2)
    frequencies = np.array(np.meshgrid(*[orders] * group.rank))
    phases = math.tau * plaquette_weights.get_twist((0, 1), 2) * frequencies.sum(axis=0)
    factors = ~frequencies.any(axis=0) if plaquette_weights.is_open else np.exp(1j * phases)
    partition = float((factors.real * a**volume).sum())
    mean = float((factors.imag * volume * a ** (volume - 1) * first).sum()) / partition
    squared = float((factors.real * curvature).sum()) / partition
    return mean / math.tau, max(0.0, squared / math.tau**2)
