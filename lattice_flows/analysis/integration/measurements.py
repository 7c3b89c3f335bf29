"""The measurements of a path's chains: `[row, start, node, column]`.

Each node has a chain from a hot start and one from a cold start. The columns are the energy S/β
and then any control variates, whose means are zero.
"""

import math

import numpy as np

from lattice_flows.analysis.autocorrelation import estimate_long_run_variance

HOT, COLD = 0, 1
_MAX_ROW_COUNT = 2048
_THERMALISATION_BIN_COUNT = 128
# It bounds the factor by which prewhitening amplifies a series that drifts.
_MAX_LAG_CORRELATION = 0.97


def apply_control_variates(measurements: np.ndarray, *, prewhiten: bool = True) -> np.ndarray:
    """Return the energy minus its regression on the control variates: `[row, start, node]`.

    Each chain uses the coefficients of the other chain at its node. They are then independent of
    its own noise, so they bias neither its mean nor its error. Runs of format version 1 keep their
    estimates with `prewhiten = False`.
    """
    energy, controls = measurements[..., 0], measurements[..., 1:]
    if not controls.size:
        return energy
    # Regress sums over windows, since the variance to minimise is that of a long-run mean.
    window_length = math.ceil(math.sqrt(len(measurements)) / (6 if prewhiten else 3))
    deviations = measurements - measurements.mean(axis=0)
    cumulative_sums = np.cumsum(_prewhiten_columns(deviations) if prewhiten else deviations, axis=0)
    window_sums = np.moveaxis(
        cumulative_sums[window_length:] - cumulative_sums[:-window_length], 0, -2
    )
    coefficients = np.linalg.pinv(window_sums[..., 1:]) @ window_sums[..., :1]
    return energy - (controls * coefficients[::-1, :, :, 0]).sum(axis=-1)


def _prewhiten_columns(deviations: np.ndarray) -> np.ndarray:
    """Return centred columns with the same long-run covariance, without the energy's slow mode.

    Each column is regressed on the previous energy: x_t = a E_{t-1} + r_t. In a long sum, E_t and
    E_{t-1} can both be replaced by the energy's r_t / (1 - a), which is nearly white. Windows much
    shorter than the energy's τ_int then suffice.
    """
    previous, current = deviations[:-1, ..., :1], deviations[1:]
    squared_norms = np.maximum((previous**2).sum(axis=0), np.finfo(float).tiny)
    slopes = (current * previous).sum(axis=0) / squared_norms
    slopes[..., 0] = np.minimum(slopes[..., 0], _MAX_LAG_CORRELATION)
    residuals = current - slopes * previous
    whitened = residuals + slopes * residuals[..., :1] / (1 - slopes[..., :1])
    return whitened - whitened.mean(axis=0)


def estimate_node_variances(series: np.ndarray) -> np.ndarray:
    """Return the long-run variance, 2 τ_int Γ(0), of each node of `series` `[row, start, node]`."""
    series_by_node = series.transpose(2, 1, 0).reshape(series.shape[-1], -1)
    return np.array(
        [estimate_long_run_variance(each) if np.ptp(each) else 0.0 for each in series_by_node]
    )


def count_unthermalised_rows(integrals: np.ndarray) -> int:
    """Return the number of initial rows of `integrals` `[row, start]` to discard, at most half.

    It is twice the number that the slower start takes to cross the mean of its second half.
    """
    bin_width = -(-len(integrals) // _THERMALISATION_BIN_COUNT)
    bins = (
        integrals[: len(integrals) // bin_width * bin_width].reshape(-1, bin_width, 2).mean(axis=1)
    )
    is_above = bins > bins[len(bins) // 2 :].mean(axis=0)
    crossing_bin = int((is_above != is_above[0]).argmax(axis=0).max())
    return min(2 * bin_width * crossing_bin, len(integrals) // 2)


def compute_sweeps_per_row(sweep_count: int) -> int:
    """Return the smallest power of 2 that bins `sweep_count` sweeps in `_MAX_ROW_COUNT` rows."""
    return 1 << (max(sweep_count - 1, 0) // _MAX_ROW_COUNT).bit_length()


def bin_pending_sweeps(
    rows: np.ndarray, pending: np.ndarray, sweep_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Append the `pending` sweeps, the last of `sweep_count`, to the binned `rows`.

    Return the rows, rebinned to `compute_sweeps_per_row`, and the sweeps that do not fill a row.
    """
    binned_count = sweep_count - len(pending)
    bin_width = binned_count // len(rows) if binned_count else 1
    while True:
        consumed_count = min(len(pending) // bin_width, _MAX_ROW_COUNT - len(rows)) * bin_width
        rows, pending = (
            np.concatenate([rows, _average_pairwise(pending[:consumed_count], bin_width)]),
            pending[consumed_count:],
        )
        if bin_width == compute_sweeps_per_row(sweep_count):
            return rows, pending
        rows, bin_width = _average_pairwise(rows, 2), 2 * bin_width


def _average_pairwise(rows: np.ndarray, factor: int) -> np.ndarray:
    """Average each `factor` rows pairwise, so that rounding is independent of when it is done."""
    while factor > 1:
        rows, factor = (rows[::2] + rows[1::2]) / 2, factor // 2
    return rows
