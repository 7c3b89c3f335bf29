"""The two lattices of a pressure, and the leading order of their difference at strong coupling."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations

import numpy as np
from scipy.special import logsumexp

# The irreducible representations whose character coefficient is the plaquette's.
_REPRESENTATION_COUNTS = {"u1": 2, "su2": 1, "su3-diag": 6, "su3": 2}
_MIN_PLAQUETTE = 1e-6


@dataclass(frozen=True)
class LatticePair:
    """The thermal lattice, whose last extent is N_t, and the reference lattice, in this order."""

    group_name: str
    lattices: tuple[tuple[int, ...], ...]

    @property
    def dimension_count(self) -> int:
        return len(self.lattices[0])

    @property
    def site_counts(self) -> np.ndarray:
        """`[lattice]`."""
        return np.prod(self.lattices, axis=1)

    @property
    def coefficients(self) -> np.ndarray:
        """`[lattice]`: p/T^D is the sum of these times log Z, so they are ±N_t^D / V."""
        return self._inverse_temperature_power * np.array([1, -1]) / self.site_counts

    def compute_plaquettes(self, energies: np.ndarray) -> np.ndarray:
        """Return the larger lattice's plaquette `[node]`, from Wilson's S/β `[lattice, node]`."""
        index = self.site_counts.argmax()
        return 1 - energies[index] / (self.site_counts[index] * math.comb(self.dimension_count, 2))

    def compute_log_leading_order(self, plaquettes: np.ndarray) -> np.ndarray:
        """Return the logarithm of the leading order of |p/T^D| at each of `plaquettes` P.

        With Wilson's action, log Z / V differs between the lattices only by closed surfaces that
        wind around them. One of A plaquettes contributes P^A for each representation.
        """
        densities: dict[int, Fraction] = defaultdict(Fraction)
        for sign, lattice in zip((1, -1), self.lattices, strict=True):
            for area, density in _list_winding_surfaces(lattice):
                densities[area] += sign * density
        factor = _REPRESENTATION_COUNTS[self.group_name] * self._inverse_temperature_power
        weights = [float(factor * abs(density)) for density in densities.values()]
        log_plaquettes = np.log(np.maximum(plaquettes, _MIN_PLAQUETTE))
        exponents = np.outer(log_plaquettes, list(densities))
        return np.asarray(logsumexp(exponents, axis=1, b=weights))

    @property
    def _inverse_temperature_power(self) -> int:
        """N_t^D."""
        return self.lattices[0][-1] ** self.dimension_count


def _list_winding_surfaces(lattice: tuple[int, ...]) -> list[tuple[int, Fraction]]:
    """List the area and the number per site of the tubes with a unit section, and of the planes."""
    section_count = math.comb(len(lattice) - 1, 2)
    tubes = [(4 * extent, Fraction(section_count, extent)) for extent in lattice]
    plane_areas = map(math.prod, combinations(lattice, 2))
    return tubes + [(area, Fraction(1, area)) for area in plane_areas]
