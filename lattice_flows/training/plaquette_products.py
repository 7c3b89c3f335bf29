"""The distribution of a product of independent plaquettes, which is the target of each split."""

from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.actions.plaquette_polynomial import PlaquetteCoupling, tabulate_class_action
from gauge.characters import CharacterGrid
from gauge.groups import Group

MAX_CLOSURE_LOSS = 1e-3
"""The maximum of 1/ESS - 1 due to the finite size of an exactly sampled closure."""

# Below this fraction of its peak, a density from the FFT is rounding noise.
_NOISE_FLOOR = 1e-11


class ProductDensities(NamedTuple):
    """Tabulated log g = `effective_betas` Re tr U / N + `remainders`, one row per product size.

    `remainders` is `[row, *grid]`, flattened so that its shape can be independent of β. The grid of
    class angles is periodic, starts at `origin`, and has `point_count` nodes per axis.
    """

    effective_betas: Array | np.ndarray
    remainders: Array | np.ndarray
    origin: Array | np.ndarray
    point_count: Array | int

    def compute_log_density(self, group: Group, row: Array, angles: Array) -> Array:
        """Interpolate log g, `[batch]`, in table `row`, `[batch]`, at `angles`, `[rank, batch]`."""
        count = self.point_count
        positions = (angles - self.origin[:, None]) * (count / (2 * jnp.pi))
        # The corners of the enclosing cell, `[rank, corner, batch]`.
        offsets = np.indices((2,) * group.rank).reshape(group.rank, -1, 1)
        corners = jnp.floor(positions)[:, None] + offsets
        indices, weights = row, jnp.ones(())
        for corner, position in zip(corners, positions, strict=True):
            indices = (indices - jnp.floor((corner + 0.5) / count)) * count + corner
            weights *= 1 - jnp.abs(position - corner)
        values = jnp.take(self.remainders, indices.astype(int), mode="clip")
        remainder = (weights * values).sum(axis=0)
        return self.effective_betas[row] * group.compute_class_trace(angles) + remainder


class PlaquetteProducts:
    """Convolution powers of one plaquette's Boltzmann factor at `beta`, by character expansion."""

    def __init__(self, group: Group, beta: PlaquetteCoupling) -> None:
        self.beta = beta
        if isinstance(beta, np.ndarray):
            # A polynomial's peaks are about as narrow as Wilson's at twice its range.
            self._max_beta = 2 * float(np.ptp(tabulate_class_action(group, beta)))
            self.grid = CharacterGrid(group, self._max_beta)
            actions = tabulate_class_action(group, beta, self.grid)
            self._boltzmann = np.exp(actions.min() - actions)
        else:
            self._max_beta, self.grid = beta, CharacterGrid(group, beta)
            self._boltzmann = self.grid.compute_boltzmann_factor(beta)
        coefficients = self.grid.compute_coefficients(self._boltzmann)
        self._coefficients = coefficients / coefficients.max()

    @property
    def mean_plaquette(self) -> float:
        """The mean of Re tr U_p / N on an open lattice."""
        return float(np.average(self.grid.trace, weights=self.grid.haar_weights * self._boltzmann))

    def compute_closure_loss(self, plaquette_count: int) -> float:
        """Return 1/ESS - 1 of an exactly sampled closure on a large lattice.

        This is Σ_r (d_r c_r^`plaquette_count`)² - 1, with c_r the normalised character
        coefficients.
        """
        terms = (self.grid.dimension * self._coefficients**plaquette_count) ** 2
        return self.grid.sum_over_representations(terms) - 1

    def select_closure_size(self) -> int:
        """Return the minimum plaquette count whose closure loss is <= `MAX_CLOSURE_LOSS`."""
        return 1 + bisect_left(
            range(1, 1 << 15), True, key=lambda k: self.compute_closure_loss(k) <= MAX_CLOSURE_LOSS
        )

    def compute_effective_betas(self, max_size: int) -> np.ndarray:
        """Return the β that gives one plaquette the mean trace of a product of 0 to `max_size`."""
        betas, means = self._mean_traces
        mean = self.mean_plaquette if isinstance(self.beta, np.ndarray) else means[-1]
        return np.interp(mean ** np.arange(max_size + 1), means, betas)

    @cached_property
    def _mean_traces(self) -> tuple[np.ndarray, np.ndarray]:
        """A grid of Wilson couplings, and the mean of Re tr U / N at each."""
        bins = np.rint(self.grid.trace.ravel() * 2**14).astype(int) + 2**14
        haar = np.bincount(bins, self.grid.haar_weights.ravel())
        (occupied_bins,) = np.nonzero(haar)
        trace = occupied_bins / 2**14 - 1
        betas = np.concatenate([[0], np.geomspace(1e-3, 1, 200) * self._max_beta])
        weights = haar[occupied_bins] * np.exp(betas[:, None] * (trace - 1))
        return betas, weights @ trace / weights.sum(axis=1)

    def tabulate_densities(self, sizes: np.ndarray) -> ProductDensities:
        """Tabulate the density of a product of k plaquettes for each k in `sizes`."""
        effective_betas = self.compute_effective_betas(sizes.max())[sizes]
        remainders = []
        for size, effective_beta in zip(sizes, effective_betas, strict=True):
            wilson_factor = self.grid.compute_boltzmann_factor(effective_beta)
            log_wilson_density = effective_beta * (self.grid.trace - 1) - np.log(
                (self.grid.haar_weights * wilson_factor).sum()
            )
            density = self.grid.evaluate_series(self._coefficients**size)
            noise = _NOISE_FLOOR * density.max()
            tail = np.minimum(log_wilson_density, np.log(noise))
            resolved = np.log(np.maximum(density, noise))
            log_density = np.where(density > noise, resolved, tail)
            remainders.append(log_density - effective_beta * self.grid.trace)
        return ProductDensities(
            effective_betas, np.ravel(remainders), self.grid.origin, self.grid.point_count
        )
