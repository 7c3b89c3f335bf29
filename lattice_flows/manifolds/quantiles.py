"""Splines whose knots are the quantiles of a density, set by quadrature.

A flow for one plaquette is used at every site, so its error must be far below that of stochastic
training. Quadrature gives a χ² near 1e-10.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from scipy.special import expit, logit

from gauge.compiler import insert_fusion_barrier
from lattice_flows.manifolds.spline import Bin, Knot

LogDensity = Callable[[np.ndarray], np.ndarray]
"""Maps points `[row, n]` of the unit interval to each row's unnormalised log density."""

# Base knots grow as the eighth power of the distance from either end. With a lower power, the
# spline's error would be concentrated in bins too rare to be sampled, and error bars would miss it.
# The offset keeps the width of the end bins near 1e-11, well above rounding error.
_OFFSET = 0.04
_FLOOR = _OFFSET**8
_SPAN = (1 + _OFFSET) ** 8 - _FLOOR
_END_MARGIN = 1e-15
_REFINEMENT_COUNT, _NODES_PER_BIN = 7, 4


class Table(nnx.Variable):
    """A non-trainable variable, such as values that quadrature sets."""


class DerivedTable(Table):
    """Values that a model's constructor derives from its architecture, so they are not saved.

    Unlike a plain attribute, they are arguments of compiled functions.
    """


class QuantileSpline(nnx.Module):
    """A map from the uniform density to one of a family, interpolated between `row_count` members.

    `condition`, in [0, 1], selects the member. The initial spline is the identity. `bin_count` is a
    power of 2.
    """

    def __init__(self, bin_count: int, row_count: int = 1, *, circular: bool) -> None:
        self.bin_count, self.row_count, self.circular = bin_count, row_count, circular
        self.quantiles = Table(
            np.tile(_compute_base_knot(np.arange(bin_count + 1), bin_count), (row_count, 1))
        )
        self.slopes = Table(np.ones((row_count, bin_count + 1)))

    def forward(self, u: Array, condition: Array | None = None) -> tuple[Array, Array]:
        """Return the quantile x at the probability `u`, and log dx/du, elementwise."""
        return self._get_bin(
            insert_fusion_barrier(_find_base_bin(u, self.bin_count)), condition
        ).forward(u)

    def inverse(self, x: Array, condition: Array | None = None) -> tuple[Array, Array]:
        """Return the distribution function u at `x`, and log du/dx, elementwise."""

        def bisect_bins(level: Array, index: Array) -> Array:
            middle = index + (self.bin_count >> (level + 1)).astype(index.dtype)
            return jnp.where(
                self._interpolate_table(self.quantiles, middle, condition) <= x, middle, index
            )

        index = jax.lax.fori_loop(
            0, self.bin_count.bit_length() - 1, bisect_bins, jnp.zeros(x.shape, jnp.int32)
        )
        return self._get_bin(index, condition).inverse(x)

    def fit_density(self, log_density: LogDensity) -> None:
        """Set the knots to the quantiles of each row of `log_density`."""
        log_density = partial(_evaluate_padded, log_density, _NODES_PER_BIN * (self.bin_count + 2))
        base_knots = _compute_base_knot(np.arange(self.bin_count + 1), self.bin_count)
        inner_knots = np.tile(np.linspace(0, 1, self.bin_count + 1)[1:-1], (self.row_count, 1))
        for _ in range(_REFINEMENT_COUNT):
            # Interpolating log-odds is exact for the power laws at the ends.
            points = _add_end_points(inner_knots, _END_MARGIN)
            mass, _ = _integrate_bins(log_density, _add_end_points(points, 0))
            below, above = mass.cumsum(axis=1)[:, :-1], mass[:, ::-1].cumsum(axis=1)[:, -2::-1]
            row_pairs = zip(np.log(below / above), logit(points), strict=True)
            inner_knots = expit(
                [
                    np.interp(logit(base_knots[1:-1]), log_odds, logit_points)
                    for log_odds, logit_points in row_pairs
                ]
            )
        quantiles = _add_end_points(inner_knots, 0)
        _, log_total = _integrate_bins(log_density, quantiles)
        secants = np.diff(quantiles) / np.diff(base_knots)
        # The density may vanish at an end, so the end slopes are the secants of the end bins.
        ends = secants[:, [0, -1]]
        if self.circular:
            ends[:] = np.sqrt(ends.prod(axis=1, keepdims=True))
        log_slopes = log_total - log_density(inner_knots)
        slopes = np.exp(np.minimum(log_slopes, 40))
        self.quantiles.set_value(quantiles)
        self.slopes.set_value(np.concatenate([ends[:, :1], slopes, ends[:, 1:]], axis=1))

    def _get_bin(self, index: Array, condition: Array | None) -> Bin:
        def get_knot(knot_index: Array) -> Knot:
            tables = (
                self._interpolate_table(table, knot_index, condition)
                for table in (self.quantiles, self.slopes)
            )
            return Knot(_compute_base_knot(knot_index, self.bin_count), *tables)

        return Bin(get_knot(index), get_knot(index + 1))

    def _interpolate_table(self, table: Table, index: Array, condition: Array | None) -> Array:
        def get_entry(flat_index: Array) -> Array:
            flat = jnp.ravel(table.get_value())
            return flat.at[flat_index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        if condition is None:
            return get_entry(index)
        position = condition * (self.row_count - 1)
        row = jnp.clip(position.astype(jnp.int32), 0, self.row_count - 2)
        low, high = (
            get_entry((row + row_offset) * (self.bin_count + 1) + index) for row_offset in (0, 1)
        )
        return low + (position - row) * (high - low)


def _compute_base_knot[Points: (Array, np.ndarray)](index: Points, bin_count: int) -> Points:
    is_upper = 2 * index > bin_count
    tail = (
        (1 - abs(2 * index - bin_count) * np.float64(1 / bin_count) + _OFFSET) ** 8 - _FLOOR
    ) / (2 * _SPAN)
    tail = tail * (index % bin_count != 0)
    return is_upper + (1 - 2 * is_upper) * tail


def _find_base_bin(u: Array, bin_count: int) -> Array:
    root = jnp.sqrt(jnp.sqrt(jnp.sqrt(2 * _SPAN * jnp.minimum(u, 1 - u) + _FLOOR)))
    index_from_end = jnp.clip(
        ((root - _OFFSET) * (bin_count / 2)).astype(jnp.int32), 0, bin_count // 2 - 1
    )
    return jnp.where(u < 0.5, index_from_end, bin_count - 1 - index_from_end)


def _add_end_points(points: np.ndarray, margin: float) -> np.ndarray:
    return np.pad(points, ((0, 0), (1, 1)), constant_values=(margin, 1 - margin))


def _evaluate_padded(log_density: LogDensity, width: int, points: np.ndarray) -> np.ndarray:
    """Evaluate `points` `[row, n]` as `[row, width]`, so that only one shape is compiled."""
    padded = np.pad(points, ((0, 0), (0, width - points.shape[1])), "edge")
    return np.asarray(log_density(padded))[:, : points.shape[1]]


def _integrate_bins(log_density: LogDensity, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the relative mass `[row, bin]` between `edges`, and each row's log integral."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES_PER_BIN)
    widths = np.diff(edges)
    points = edges[:, :-1, None] + widths[..., None] * (nodes + 1) / 2
    values = log_density(points.reshape(len(edges), -1))
    peak = values.max(axis=1, keepdims=True)
    mass = widths * (np.exp(np.maximum(values - peak, -100)).reshape(points.shape) @ weights) / 2
    return mass, peak + np.log(mass.sum(axis=1, keepdims=True))
