"""The partition function of each topological sector, Z_Q, from samples of all sectors."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lattice_flows.analysis.autocorrelation import ChainMean
from lattice_flows.analysis.result import Estimate, Sector
from lattice_flows.analysis.series import Column, iterate_chunks, map_columns

# Above this relative error of Z_Q, the error of its logarithm is inaccurate.
_MAX_RELATIVE_ERROR = 1 / 8
# Each sector of a chain needs its own pass of the Γ method.
_MAX_CHAIN_SECTOR_COUNT = 64


def estimate_sectors_from_weights(
    charges: Sequence[Column], weights: Column, log_z: float, min_error: float
) -> list[Sector]:
    """Return log |Z_Q| = `log_z` + log |mean(w δ_Q)| of independent proposals.

    `charges` are one or two integer columns, and `weights` are w in units of exp(`log_z`).
    """
    labels, row_count, sectors = _build_labels(charges), len(weights), []
    square_sums = _sum_by_label(labels, map_columns(np.square, weights))
    for label, total in _sum_by_label(labels, weights).items():
        variance = square_sums[label] / total**2 - 1 / row_count if total else math.inf
        if square_sums[label] < (_MAX_RELATIVE_ERROR * total) ** 2:
            value = log_z + math.log(abs(total) / row_count)
            estimate = Estimate(value, max(math.sqrt(max(variance, 0)), min_error))
            sign = int(np.sign(total))
            sectors.append(Sector(_decode_label(label, charges), log_z=estimate, sign=sign))
    return sorted(sectors, key=lambda sector: sector.charge)


def estimate_sectors_from_chains(
    charges: Sequence[Column], estimate_mean: Callable[[Column], ChainMean]
) -> list[Sector]:
    """Return log |Z_Q / Z| = log |⟨δ_Q⟩|, with the mean and error that `estimate_mean` gives."""
    labels, sectors = _build_labels(charges), []
    counts = Counter(_sum_by_label(labels, map_columns(np.ones_like, charges[0])))
    for label, count in counts.most_common(_MAX_CHAIN_SECTOR_COUNT):
        if count < _MAX_RELATIVE_ERROR**-2:
            break
        mean = estimate_mean(_build_indicator(labels, label))
        if mean.error < _MAX_RELATIVE_ERROR * abs(mean.value):
            estimate = Estimate(math.log(abs(mean.value)), mean.error / abs(mean.value))
            charge, sign = _decode_label(label, charges), int(np.sign(mean.value))
            sectors.append(Sector(charge, log_z_difference=estimate, sign=sign))
    return sorted(sectors, key=lambda sector: sector.charge)


def _build_labels(charges: Sequence[Column]) -> Column:
    """Return one number per row: Q, or Q_a + i Q_b. An undefined charge has no weight."""
    return map_columns(lambda a, b=None: np.nan_to_num(a if b is None else a + 1j * b), *charges)


def _decode_label(label: complex, charges: Sequence[Column]) -> float | list[float]:
    return [int(label.real), int(label.imag)] if len(charges) > 1 else int(label.real)


def _build_indicator(labels: Column, label: complex) -> Column:
    return map_columns(lambda values: 1.0 * (values == label), labels)


def _sum_by_label(labels: Column, values: Column) -> Mapping[complex, float]:
    sums: dict[complex, float] = {}
    for rows in iterate_chunks(len(labels)):
        distinct, indices = np.unique(labels[rows], return_inverse=True)
        for label, total in zip(distinct.tolist(), np.bincount(indices, values[rows]), strict=True):
            sums[label] = sums.get(label, 0.0) + float(total)
    return sums
