"""Harmonic analysis of class functions, by one FFT on the group's torus.

By Weyl's formula, a class function times the Vandermonde determinant is an ordinary Fourier series
whose coefficients are those of the characters. The trapezoid rule converges exponentially here.
"""

import math
from itertools import combinations

import numpy as np
from scipy import fft

from gauge.groups import Group


class CharacterGrid:
    """A grid of conjugacy classes, `[point_count] * rank`, that resolves exp(-S) at `beta`."""

    def __init__(self, group: Group, beta: float) -> None:
        self._charges = np.array(group.charges)
        self.point_count = fft.next_fast_len(
            int(18 * math.sqrt(beta)) + (1024 if group.rank == 1 else 160)
        )
        self.spacing = 2 * np.pi / self.point_count
        # The offsets keep every node away from equal eigenvalues, where the determinant vanishes.
        self.origin = self.spacing * np.array([1 / 4, 5 / 8])[: group.rank]
        nodes = np.indices((self.point_count,) * group.rank)
        self.angles = (self.spacing * nodes.T + self.origin).T
        eigenvalues = np.exp(1j * np.tensordot(group.charges, self.angles, axes=1))
        self.trace = eigenvalues.real.mean(axis=0)

        frequencies = np.rint(fft.fftfreq(self.point_count) * self.point_count)[nodes]
        self._origin_phases = np.exp(-1j * np.tensordot(self.origin, frequencies, axes=1))
        self._vandermonde = np.ones(self.trace.shape, complex)
        self._signed_dimension = np.ones(self.trace.shape)
        weights = [*frequencies, 0]
        for i, j in () if group.is_abelian else combinations(range(group.colour_count), 2):
            self._vandermonde *= eigenvalues[i] - eigenvalues[j]
            self._signed_dimension *= (weights[i] - weights[j]) / (j - i)

        self.dimension = np.abs(self._signed_dimension)
        """The dimension of the representation at each frequency; 0 where there is none."""
        self.centre_charge = frequencies.sum(axis=0)
        """At each frequency, the power n in χ_r(zU) = zⁿ χ_r(U), for a phase z in the centre."""
        self.is_trivial = ~frequencies.any(axis=0) if group.is_abelian else self.dimension == 1
        """Whether each frequency is that of the trivial representation."""
        if not group.is_abelian:
            self.centre_charge -= math.comb(group.colour_count, 2)
        self._weyl_group_order = 1 if group.is_abelian else math.factorial(group.colour_count)
        self.haar_weights = np.abs(self._vandermonde) ** 2 / (
            self._weyl_group_order * self.trace.size
        )
        """The fraction of the Haar measure at each node."""

    def compute_boltzmann_factor(self, beta: float) -> np.ndarray:
        """exp(`beta` (Re tr U / N - 1)) at each node."""
        return np.exp(beta * (self.trace - 1))

    def compute_coefficients(self, function: np.ndarray) -> np.ndarray:
        """c_r / d_r at each frequency, for a class `function` given at the nodes.

        Convolving two functions multiplies these coefficients.
        """
        series = (fft.fftn(function * self._vandermonde, norm="forward") * self._origin_phases).real
        return series / np.where(self.dimension > 0, self._signed_dimension, np.inf)

    def evaluate_series(self, coefficients: np.ndarray) -> np.ndarray:
        """The class function at the nodes: the inverse of `compute_coefficients`."""
        series = coefficients * self._signed_dimension / self._origin_phases
        return (fft.ifftn(series, norm="forward") / self._vandermonde).real

    def average_over_tensor_product(self, terms: np.ndarray) -> np.ndarray:
        """For each r, the sum of `terms` over the representations in r ⊗ fundamental, over N."""
        terms, axes = np.where(self.dimension > 0, terms, 0), tuple(range(terms.ndim))
        return np.mean([np.roll(terms, -charge, axes) for charge in self._charges], axis=0)

    def sum_over_representations(self, terms: np.ndarray) -> float:
        """The sum of `terms`, given by frequency, with each representation counted once."""
        return float(terms[self.dimension > 0].sum()) / self._weyl_group_order
