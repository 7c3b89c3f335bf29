"""Rational-quadratic splines of the unit interval; with equal end slopes, of the circle.

Every map returns the image and the logarithm of its derivative.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.compiler import fuse_pair, insert_fusion_barrier
from lattice_flows.manifolds.scalar import apply_soft_clip

_MAX_LOG_SIZE = 7.0


class Knot(NamedTuple):
    """A point (x, y) of a spline, and dy/dx there."""

    x: Array
    y: Array
    slope: Array


class Bin(NamedTuple):
    """The segment of a spline between the knots `low` and `high`."""

    low: Knot
    high: Knot

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return y and log dy/dx at `x`, which is clipped to the bin."""
        low, high = self
        x_fraction = jnp.clip((x - low.x) / (high.x - low.x), 0, 1)
        y_fraction, slope = self._evaluate_fraction(x_fraction)
        y, slope = fuse_pair(low.y + y_fraction * (high.y - low.y), slope)
        return y, jnp.log(slope)

    def inverse(self, y: Array) -> tuple[Array, Array]:
        """Return x and log dx/dy at `y`, which is clipped to the bin."""
        low, high = self
        y_fraction = jnp.clip((y - low.y) / (high.y - low.y), 0, 1)
        # In this form the discriminant has no negative term, and the root no cancellation.
        skew = (low.slope * (1 - y_fraction) - high.slope * y_fraction) / (
            2 * self._compute_secant()
        )
        root = jnp.sqrt(skew**2 + y_fraction * (1 - y_fraction)) + jnp.abs(skew)
        x_fraction = jnp.where(
            skew >= 0, y_fraction / (y_fraction + root), root / (root + 1 - y_fraction)
        )
        x, slope = fuse_pair(
            low.x + x_fraction * (high.x - low.x), self._evaluate_fraction(x_fraction)[1]
        )
        return x, -jnp.log(slope)

    def compute_log_end_ratio(self, x: Array) -> Array:
        """Return log y(1 - y) - log x(1 - x), with the factors that vanish at 0 and 1 cancelled."""
        (low, high), secant = self, self._compute_secant()
        x_fraction = jnp.clip((x - low.x) / (high.x - low.x), 0, 1)
        complement, cross_term = 1 - x_fraction, x_fraction * (1 - x_fraction)
        scale = secant / (
            secant * (x_fraction**2 + complement**2) + (low.slope + high.slope) * cross_term
        )

        def compute_distance_ratio(
            chord: Array, x_inside: Array, x_outside: Array, y_outside: Array
        ) -> Array:
            """Return (y's distance from one end) / (x's), given the slope `chord` to a knot."""
            x_inside = jnp.where(x_outside > 0, x_inside * (high.x - low.x), 1)
            return (y_outside + chord * x_inside) / (x_outside + x_inside)

        lower = compute_distance_ratio(
            scale * (secant * x_fraction + low.slope * complement), x_fraction, low.x, low.y
        )
        upper = compute_distance_ratio(
            scale * (secant * complement + high.slope * x_fraction),
            complement,
            1 - high.x,
            1 - high.y,
        )
        return jnp.log(lower * upper)

    def _compute_secant(self) -> Array:
        return (self.high.y - self.low.y) / (self.high.x - self.low.x)

    def _evaluate_fraction(self, x_fraction: Array) -> tuple[Array, Array]:
        secant, low_slope, high_slope = self._compute_secant(), self.low.slope, self.high.slope
        low_term, cross_term, high_term = (
            (1 - x_fraction) ** 2,
            x_fraction * (1 - x_fraction),
            x_fraction**2,
        )
        scale = 1 / (secant * (low_term + high_term) + (low_slope + high_slope) * cross_term)
        slope = (secant * scale) ** 2 * (
            low_slope * low_term + 2 * secant * cross_term + high_slope * high_term
        )
        return (secant * high_term + low_slope * cross_term) * scale, slope


@dataclass(frozen=True)
class _Spline(ABC):
    bins: int
    circular: bool = True

    def forward(self, parameters: Array, x: Array) -> tuple[Array, Array]:
        return self.find_bin(parameters, x, inverse=False).forward(x)

    def inverse(self, parameters: Array, y: Array) -> tuple[Array, Array]:
        return self.find_bin(parameters, y, inverse=True).inverse(y)

    @abstractmethod
    def find_bin(self, parameters: Array, point: Array, *, inverse: bool) -> Bin:
        """Return the bin that contains `point`, which is a y if `inverse` and otherwise an x."""


class Spline(_Spline):
    """A spline of `bins` bins with trainable knots; `circular` makes its end slopes equal.

    The parameters are the bins' log widths and log heights, then for each knot the deviation of its
    log slope from the mean log secant of its two bins.
    """

    @property
    def parameters(self) -> int:
        return 3 * self.bins + (not self.circular)

    def find_bin(self, parameters: Array, point: Array, *, inverse: bool) -> Bin:
        parameters = insert_fusion_barrier(apply_soft_clip(parameters, _MAX_LOG_SIZE))
        sizes = jnp.exp(parameters[: 2 * self.bins]).reshape(2, self.bins, *parameters.shape[1:])
        summation_matrix = np.tri(self.bins + 1, self.bins, -1)
        edges = jnp.tensordot(summation_matrix, sizes, (1, 1), precision="highest")
        totals = edges[-1]
        index = insert_fusion_barrier(
            (edges[1:-1, int(inverse)] <= point * totals[int(inverse)]).sum(axis=0)
        )
        log_secants = parameters[self.bins : 2 * self.bins] - parameters[: self.bins]
        padding = [(1, 1), *[(0, 0)] * (parameters.ndim - 1)]
        log_secants = jnp.pad(log_secants, padding, "wrap" if self.circular else "edge")
        deviations = parameters[2 * self.bins :]
        if self.circular:
            deviations = jnp.concatenate([deviations, deviations[:1]])
        log_slopes = (log_secants[:-1] + log_secants[1:]) / 2 + deviations / 2

        def get_knot(knot_index: Array) -> Knot:
            x, y = jnp.where(
                knot_index == self.bins, 1, _gather_rows(edges, knot_index[None]) / totals
            )
            return Knot(x, y, jnp.exp(_gather_rows(log_slopes, knot_index)) * totals[0] / totals[1])

        return insert_fusion_barrier(Bin(get_knot(index), get_knot(index + 1)))


class FixedKnotSpline(_Spline):
    """A spline with fixed x knots, which trains faster if it stays near the identity.

    The parameters are the log slopes at the knots, then for each bin the deviation of its log
    secant from their mean. The knots are denser near 0 and 1, to resolve the tails of a
    distribution function.
    """

    @property
    def parameters(self) -> int:
        return 2 * self.bins + (not self.circular)

    def find_bin(self, parameters: Array, point: Array, *, inverse: bool) -> Bin:
        x = (1 - np.cos(np.linspace(0, np.pi, self.bins + 1))) / 2
        log_slopes, deviations = parameters[: -self.bins], parameters[-self.bins :]
        if self.circular:
            log_slopes = insert_fusion_barrier(jnp.concatenate([log_slopes, log_slopes[:1]]))
        secants = jnp.exp((log_slopes[:-1] + log_slopes[1:]) / 2 + deviations / 4)
        # A triangular matrix product is much faster than XLA's cumulative sum.
        summation_matrix = np.tri(self.bins + 1, self.bins, -1) * np.diff(x)
        heights = jnp.tensordot(summation_matrix, secants, 1, precision="highest")
        edges = heights / heights[-1] if inverse else x.reshape(-1, *[1] * point.ndim)
        index: Array = insert_fusion_barrier(jnp.sum(edges[1:-1] <= point, axis=0))

        def get_knot(knot_index: Array) -> Knot:
            height, log_slope = (
                _gather_rows(heights, knot_index),
                _gather_rows(log_slopes, knot_index),
            )
            return Knot(
                jnp.asarray(x)[knot_index], height / heights[-1], jnp.exp(log_slope) / heights[-1]
            )

        return Bin(get_knot(index), get_knot(index + 1))


def _gather_rows(values: Array, index: Array) -> Array:
    return jnp.take_along_axis(values, index[None], 0, mode="promise_in_bounds")[0]
