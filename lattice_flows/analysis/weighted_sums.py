"""One pass over weighted samples, which accumulates their sums by block at each coupling."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.mixture import Mixture, ReweightingSource
from lattice_flows.analysis.series import Column

# The rows per read, and the rows weighted for all couplings at once, which must fit in the cache.
_READ_ROW_COUNT, _TILE_ROW_COUNT = 1 << 18, 1 << 11
_MIN_LOG_WEIGHT = -1e300


class _Rows(NamedTuple):
    log_weight: np.ndarray
    energies: np.ndarray
    """`[term, row]`."""
    log_factor: np.ndarray
    scale_noise: np.ndarray
    table: np.ndarray
    """`[1 + observable, row]`: 1 for each valid row, then the observables."""


class BlockSums:
    """One source's contribution to Z and to Z·⟨observable⟩ for the observables `names`.

    `sums` is `[block, target, 1 + observable]`, in units of exp(`max_log_weights`), at `couplings`
    `[target, term]`. `source_index` is the index of `source` in `mixture`.
    """

    def __init__(
        self,
        source: ReweightingSource,
        source_index: int,
        mixture: Mixture,
        couplings: np.ndarray,
        names: Sequence[str],
        block_count: int,
    ) -> None:
        self.source = source
        self.row_count = row_count = len(source.log_weight)
        self._edges = np.linspace(0, row_count, min(block_count, row_count) + 1).astype(int)
        block_count = len(self._edges) - 1
        self.max_log_weights = np.full((block_count, len(couplings)), _MIN_LOG_WEIGHT)
        """The log of each block's largest weight."""
        self.sums = np.zeros((block_count, len(couplings), 1 + len(names)))
        self.squared_weight_sums = np.zeros((block_count, len(couplings)))
        self.fluxes = np.zeros((block_count, len(mixture.log_scales) - 1))
        """`[block, cut]`: the weight assigned across each cut to the sources after it."""
        self.expected_fractions = np.diff(self._edges) / row_count
        """Each block's expected fraction of the totals."""

        for block, rows in self._iterate_tiles(names):
            log_responsibilities, base_log_weights = (
                mixture.compute_log_responsibilities(rows.energies),
                rows.log_weight - np.log(row_count),
            )
            assigned_weights = np.exp(
                log_responsibilities + (base_log_weights + mixture.log_scales[source_index])
            )
            # For so few terms, this is up to three times faster than a matrix product.
            log_weights = np.einsum("tk,kr->tr", source.couplings - couplings, rows.energies)
            log_weights += base_log_weights + log_responsibilities[source_index] + rows.log_factor
            if isinstance(block, slice):
                self.fluxes[block] = _compute_cut_fluxes(assigned_weights, source_index).T
                self.expected_fractions[block] -= rows.scale_noise
                self._store_rows(block, log_weights.T, rows.table.T)
            else:
                self.fluxes[block] += _compute_cut_fluxes(assigned_weights.sum(1), source_index)
                self.expected_fractions[block] -= rows.scale_noise.sum()
                self._accumulate_tile(block, log_weights, rows.table)

    def _store_rows(self, blocks: slice, log_weights: np.ndarray, table: np.ndarray) -> None:
        """Fill `blocks` of one row each, so that every weight is its block's unit or zero."""
        self.max_log_weights[blocks] = np.maximum(log_weights, _MIN_LOG_WEIGHT)
        self.squared_weight_sums[blocks] = weights = log_weights > _MIN_LOG_WEIGHT
        self.sums[blocks] = weights[:, :, None] * table[:, None]

    def _accumulate_tile(self, block: int, log_weights: np.ndarray, table: np.ndarray) -> None:
        maxima = np.maximum(self.max_log_weights[block], log_weights.max(axis=1))
        rescaling = np.exp(self.max_log_weights[block] - maxima)
        log_weights -= maxima[:, None]
        weights = np.exp(log_weights, out=log_weights)
        self.max_log_weights[block] = maxima
        self.sums[block] = rescaling[:, None] * self.sums[block] + weights @ table.T
        self.squared_weight_sums[block] = rescaling**2 * self.squared_weight_sums[
            block
        ] + np.vecdot(weights, weights)

    def _iterate_tiles(self, names: Sequence[str]) -> Iterator[tuple[int | slice, _Rows]]:
        """Yield a block index and at most `_TILE_ROW_COUNT` consecutive rows of that block.

        If each row is a block, yield a slice of blocks and their rows.
        """
        for start in range(0, self.row_count, _READ_ROW_COUNT):
            stop = min(start + _READ_ROW_COUNT, self.row_count)
            columns = _read_rows(self.source, names, slice(start, stop))
            if len(self.sums) == self.row_count:
                yield slice(start, stop), columns
                continue
            tile_edges = np.union1d(
                np.arange(start, stop, _TILE_ROW_COUNT), np.clip(self._edges, start, stop)
            )
            for first, last in pairwise(tile_edges - start):
                block = int(np.searchsorted(self._edges, start + first, "right")) - 1
                yield block, _Rows(*(each[..., first:last] for each in columns))


def compute_totals_and_deviations(
    block_sums: Sequence[BlockSums], sums: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """From each source's `sums` `[block, column]`, return totals and each block's deviation.

    Deviations are from the block's expected fraction of its own source's total, since sources
    differ in mean.
    """
    totals = np.array([each.sum(axis=0) for each in sums])
    expected = [
        np.outer(part.expected_fractions, total)
        for part, total in zip(block_sums, totals, strict=True)
    ]
    return totals.sum(axis=0), np.concatenate(sums) - np.concatenate(expected)


def _read_rows(source: ReweightingSource, names: Sequence[str], rows: slice) -> _Rows:
    log_weight = source.log_weight[rows]
    # A proposal without a finite weight contributes zero, even if its other columns are NaN.
    is_valid = np.isfinite(log_weight)

    def read_column(column: Column | None) -> np.ndarray:
        return np.where(is_valid, 0.0 if column is None else column[rows], 0.0)

    return _Rows(
        np.where(is_valid, log_weight, -np.inf),
        np.array(list(map(read_column, source.energies))),
        read_column(source.log_factor),
        read_column(source.scale_noise),
        np.array([is_valid, *(read_column(source.observables[name]) for name in names)], float),
    )


def _compute_cut_fluxes(assigned_weights: np.ndarray, source_index: int) -> np.ndarray:
    """Return the fluxes from the weights that source `source_index` assigns to each source.

    Its own entry is excluded, which avoids cancellation.
    """
    return np.concatenate(
        [
            -np.cumsum(assigned_weights[:source_index], axis=0),
            np.cumsum(assigned_weights[:source_index:-1], axis=0)[::-1],
        ]
    )
