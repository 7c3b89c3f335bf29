"""Reweighting from Markov chains, whose ratios of Z are known only through their overlaps."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lattice_flows.analysis.autocorrelation import estimate_column_mean, estimate_sum_error
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.mixture import ReweightingSource, solve_mbar
from lattice_flows.analysis.series import LazyColumn
from lattice_flows.analysis.weighted_sums import BlockSums, compute_totals_and_deviations

# Of the ratio of Z at neighbouring couplings. Above it, linear error propagation fails.
_MAX_RELATIVE_ERROR = 0.2


def normalise_chain_sources(sources: Sequence[ReweightingSource]) -> list[ReweightingSource]:
    """Give each source the constant weight Z and the statistical inefficiency of its energies.

    Z is 1 for the first source. For the others it is an MBAR estimate, which `BridgeCorrection`
    refines.
    """
    energies = [list(map(estimate_column_mean, source.energies)) for source in sources]
    means = np.array([[each.value for each in terms] for terms in energies])
    steps = np.diff([source.couplings for source in sources], axis=0)
    initial_log_z = -np.cumulative_sum(
        np.vecdot(steps, means[1:] + means[:-1]) / 2, include_initial=True
    )
    log_z = solve_mbar(
        [_set_constant_log_weight(*pair) for pair in zip(sources, initial_log_z, strict=True)]
    )
    return [
        dataclasses.replace(
            _set_constant_log_weight(source, source_log_z),
            statistical_inefficiency=np.nanmax([1, *(2 * each.tau_int for each in terms)]),
        )
        for source, source_log_z, terms in zip(sources, log_z - log_z[0], energies, strict=True)
    ]


class BridgeCorrection:
    """Rescales each source after the first so that the net flux of weight across each cut is 0.

    A cut separates the sources before an index from the rest. Every sum is linear in the scale
    factors, so the noise of the fluxes propagates to it.
    """

    def __init__(self, block_sums: Sequence[BlockSums]) -> None:
        self._block_sums, labels = block_sums, [part.source.label for part in block_sums]
        fluxes = np.array([part.fluxes.sum(axis=0) for part in block_sums])
        self._inverse_fluxes = np.linalg.pinv(fluxes[1:])
        self._scales = np.append(1, 1 - fluxes.sum(axis=0) @ self._inverse_fluxes)
        _, self._deviations = self._scale_sums([part.fluxes for part in block_sums])
        errors = np.array([estimate_sum_error(each) for each in self._deviations.T])
        upward_fluxes = self._scales @ np.maximum(fluxes, 0)
        self.diagnostics = [
            Diagnostic(
                DiagnosticCode.LOW_CHAIN_OVERLAP,
                f"The chains at {labels[cut]} and at {labels[cut + 1]} overlap too little "
                "to give the ratio of their Z. Add a run between them, or reweight each alone.",
            )
            for cut in np.flatnonzero(~(errors < _MAX_RELATIVE_ERROR * upward_fluxes))[:1]
        ]

    def correct_sums(self, sums: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """From each source's `sums` `[block, column]`, return rescaled totals and deviations."""
        totals, deviations = self._scale_sums(sums)
        slopes = self._inverse_fluxes @ np.array([each.sum(axis=0) for each in sums])[1:]
        return totals, deviations - self._deviations @ slopes

    def _scale_sums(self, sums: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        pairs = zip(self._scales, sums, strict=True)
        return compute_totals_and_deviations(
            self._block_sums, [scale * each for scale, each in pairs]
        )


def _set_constant_log_weight(source: ReweightingSource, log_z: float) -> ReweightingSource:
    return dataclasses.replace(
        source,
        log_weight=LazyColumn(
            len(source.log_weight), lambda rows: np.full(rows.stop - rows.start, log_z)
        ),
        summary=dataclasses.replace(source.summary, log_z=log_z),
    )
