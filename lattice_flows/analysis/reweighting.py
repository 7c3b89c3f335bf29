"""Estimates at other couplings, each with its own diagnostics."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.autocorrelation import ChainMean, estimate_sum_error
from lattice_flows.analysis.chain_reweighting import BridgeCorrection, normalise_chain_sources
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.mixture import Mixture, ReweightingSource
from lattice_flows.analysis.overlap import (
    NEARER_RUN_REMEDY,
    ReweightingOverlap,
    estimate_skewed_sum_error,
)
from lattice_flows.analysis.quantities import SIGN_WEIGHT_NAME, ChainAverages, Definitions
from lattice_flows.analysis.series import Column, concatenate_tables, map_columns
from lattice_flows.analysis.signs import MEAN_SIGN_NAME, diagnose_cancellation
from lattice_flows.analysis.weighted_sums import BlockSums, compute_totals_and_deviations
from lattice_flows.analysis.weights import WeightSummary, estimate_pareto_k

_TOTAL_BLOCK_COUNT, _MIN_BLOCK_COUNT = 1024, 128
_MAX_TARGETS_PER_PASS, _MAX_SUM_COUNT = 128, 1 << 23
# The combinations of fluxes with the smallest variance have the heaviest tails, so are dropped.
_SINGULAR_VALUE_CUTOFF = 0.01
_MAX_PULL = 5


Table = Mapping[str, Column]


class ReweightingTarget(NamedTuple):
    """The `couplings` `[term]` of a requested point, and its `derived` quantities."""

    couplings: np.ndarray
    derived: Definitions
    remedy: str = NEARER_RUN_REMEDY
    """What to suggest if the overlap is low."""


class ReweightedPoint(NamedTuple):
    """The estimates and diagnostics at one target. The series of `averages` are by block."""

    weights: WeightSummary
    averages: ChainAverages
    diagnostics: list[Diagnostic]
    log_z_deviations: np.ndarray
    """Each block's contribution to the fluctuation of log Z."""


class Reweighter:
    """Estimates from `sources`, whose order defines the cuts between them.

    Without `has_absolute_weights`, log Z is relative to that of the first source.
    `names_without_error` and their functions get no error.
    """

    def __init__(
        self, sources: Sequence[ReweightingSource], names_without_error: Collection[str] = ()
    ) -> None:
        is_absolute = sources[0].has_absolute_weights
        self.sources = sources if is_absolute else normalise_chain_sources(sources)
        self._mixture, self._names_without_error = Mixture(self.sources), names_without_error
        self._correction_class = _ControlVariateCorrection if is_absolute else BridgeCorrection

    def estimate_points(
        self,
        targets: Sequence[ReweightingTarget],
        build_columns: Callable[[Table], Table] = dict,
        *,
        is_by_row: bool = False,
    ) -> Iterator[ReweightedPoint]:
        """Yield a point for each of `targets`, with the `build_columns` of each source's table.

        A column `SIGN_WEIGHT_NAME` is a factor of the weight. With `is_by_row`, each row is a
        block.
        """
        tables = [build_columns(source.observables) for source in self.sources]
        measured = concatenate_tables(tables)
        sources = [
            dataclasses.replace(source, observables=_multiply_by_sign(table))
            for source, table in zip(self.sources, tables, strict=True)
        ]
        names = list(measured)
        block_count = max(_MIN_BLOCK_COUNT, _TOTAL_BLOCK_COUNT // len(sources))
        if is_by_row:
            block_count = max(len(source.log_weight) for source in sources)
        max_target_count = _MAX_SUM_COUNT // (block_count * len(sources) * (1 + len(names)))
        for batch in batched(targets, min(max(max_target_count, 1), _MAX_TARGETS_PER_PASS)):
            couplings = np.array([target.couplings for target in batch])
            # Without overlap, weights overflow or underflow. The diagnostics report such points.
            with np.errstate(all="ignore"):
                block_sums = [
                    BlockSums(source, source_index, self._mixture, couplings, names, block_count)
                    for source_index, source in enumerate(sources)
                ]
                correction = self._correction_class(block_sums)
                points = [
                    _estimate_point(
                        block_sums, index, target, correction, measured, self._names_without_error
                    )
                    for index, target in enumerate(batch)
                ]
            yield from points


class _ControlVariateCorrection:
    """Uses the absolute Z of each source to reduce the variance of the mixture's sums.

    The net flux across a cut has mean zero, so it is a control variate. Without it, the estimate at
    a source's own coupling would be less precise than from that source alone.
    """

    def __init__(self, block_sums: Sequence[BlockSums]) -> None:
        self._block_sums, labels = block_sums, [part.source.label for part in block_sums]
        totals, deviations = compute_totals_and_deviations(
            block_sums, [part.fluxes for part in block_sums]
        )
        errors = np.array([estimate_sum_error(each) for each in deviations.T])
        # A cut that few samples cross has no error estimate, and is not used.
        is_usable = np.isfinite(errors)
        self._pulls = (totals / errors)[is_usable]
        self._deviations = (deviations / errors)[:, is_usable]
        self._pseudoinverse = np.linalg.pinv(self._deviations, _SINGULAR_VALUE_CUTOFF)
        self.diagnostics = [
            Diagnostic(
                DiagnosticCode.INCONSISTENT_NEIGHBOURS,
                f"The runs at {labels[cut]} and at {labels[cut + 1]} disagree on log Z "
                "where they overlap, so a model may have missed a mode. Reweight each alone.",
            )
            for cut in np.flatnonzero(np.abs(totals) > _MAX_PULL * errors)[:1]
        ]

    def correct_sums(self, sums: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """From each source's `sums` `[block, column]`, return corrected totals and deviations."""
        totals, deviations = compute_totals_and_deviations(self._block_sums, sums)
        slopes = self._pseudoinverse @ deviations
        return totals - self._pulls @ slopes, deviations - self._deviations @ slopes


def _estimate_point(
    block_sums: Sequence[BlockSums],
    target_index: int,
    target: ReweightingTarget,
    correction: _ControlVariateCorrection | BridgeCorrection,
    measured: Table,
    names_without_error: Collection[str],
) -> ReweightedPoint:
    max_log_weight = max(part.max_log_weights[:, target_index].max() for part in block_sums)
    scales = {
        part: np.exp(part.max_log_weights[:, target_index] - max_log_weight) for part in block_sums
    }
    sums = [scale[:, None] * part.sums[:, target_index] for part, scale in scales.items()]
    block_maxima = np.sort(np.concatenate(list(scales.values())))
    # Autocorrelated rows count as one sample, with the sum of their weights.
    inefficiencies = {part: part.source.statistical_inefficiency for part in block_sums}
    overlap = ReweightingOverlap(
        weight_sums=np.array([each[:, 0].sum() for each in sums]),
        sample_counts=np.array([part.row_count / inefficiencies[part] for part in block_sums]),
        squared_weight_sum=sum(
            inefficiencies[part] * scales[part] ** 2 @ part.squared_weight_sums[:, target_index]
            for part in block_sums
        ),
        largest_weights=np.sort(
            np.concatenate([inefficiencies[part] * scales[part] for part in block_sums])
        ),
    )
    totals, deviations = correction.correct_sums(sums)
    relative_deviations, means = deviations[:, 0] / totals[0], totals[1:] / totals[0]
    noise = deviations[:, 1:] / totals[0] - np.outer(relative_deviations, means)
    diagnostics = correction.diagnostics + overlap.collect_diagnostics(target.remedy)
    names, mean_sign = list(measured), 1.0
    if SIGN_WEIGHT_NAME in names:
        index = names.index(SIGN_WEIGHT_NAME)
        mean_sign, sign_noise = means[index], noise[:, index] / means[index]
        means = means / mean_sign
        noise = noise / mean_sign - np.outer(sign_noise, means)
        means[index], noise[:, index] = mean_sign, mean_sign * sign_noise
        relative_deviations = relative_deviations + sign_noise
        diagnostics += diagnose_cancellation(mean_sign, _estimate_relative_error(sign_noise))
    weights = WeightSummary(
        count=sum(part.row_count for part in block_sums),
        log_z=float(max_log_weight + np.log(totals[0] * abs(mean_sign))),
        error=_estimate_relative_error(relative_deviations),
        ess=float(overlap.effective_count / overlap.sample_counts.sum()),
        pareto_k=estimate_pareto_k(block_maxima[-(len(block_maxima) // 5) - 1 :]),
        max_relative_weight=float(overlap.contributing_count / overlap.weight_sums.sum()),
        non_finite_count=sum(part.source.summary.non_finite_count for part in block_sums),
    )
    # Series by block, with the means and the fluctuations of the observables.
    series = means + len(noise) * (noise - noise.mean(axis=0))
    columns = {
        MEAN_SIGN_NAME if name == SIGN_WEIGHT_NAME else name: column
        for name, column in zip(names, series.T, strict=True)
    }
    averages = ChainAverages(columns, target.derived, estimate_block_mean, names_without_error)
    averages.columns = measured
    return ReweightedPoint(weights, averages, diagnostics, relative_deviations)


def _estimate_relative_error(deviations: np.ndarray) -> float:
    # Nearly equal weights are not frozen: they give a very small error.
    return float(np.fmax(estimate_skewed_sum_error(deviations), np.linalg.norm(deviations)))


@np.errstate(all="ignore")
def estimate_block_mean(series: Column) -> ChainMean:
    """Return the mean of a point's `series` by block, with its error from the Γ method."""
    value = float(np.mean(values := series[:]))
    error = estimate_skewed_sum_error((values - value) / len(values), value)
    return ChainMean(value, error, math.nan)


def _multiply_by_sign(table: Table) -> Table:
    """Return `table` with each other column multiplied by `SIGN_WEIGHT_NAME`, if it exists."""
    if (signs := table.get(SIGN_WEIGHT_NAME)) is None:
        return table
    products = {name: map_columns(np.multiply, column, signs) for name, column in table.items()}
    return products | {SIGN_WEIGHT_NAME: signs}
