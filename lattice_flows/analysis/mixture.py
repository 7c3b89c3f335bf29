"""Ensembles at several couplings as one mixture, by MBAR (Shirts and Chodera, arXiv:0801.1426).

Their actions differ by Σ coupling · energy, summed over some terms. At all energies, the
responsibilities of the ensembles sum to 1. Weighting each sample by its own ensemble's
responsibility leaves an estimate unbiased, whichever free energies define them.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from lattice_flows.analysis.series import Column
from lattice_flows.analysis.weights import WeightSummary

# The solver's matrix has one row per ensemble, and one column per sample of all ensembles.
_MAX_SOLVER_ENTRY_COUNT = 1 << 21
_MAX_SOLVER_SAMPLE_COUNT = 4096


@dataclass(frozen=True)
class ReweightingSource:
    """Weighted samples at `couplings` `[term]`. The mean of the weights is its Z."""

    couplings: np.ndarray
    label: str
    """Its parameters in messages, such as "beta = 2"."""
    log_weight: Column
    energies: Sequence[Column]
    """For each term, dS/d(coupling) of each sample."""
    observables: Mapping[str, Column]
    summary: WeightSummary
    """The summary of the weights from which Z is estimated."""
    solver_energies: np.ndarray
    """`[term, state]`: the energies of a few states of its Markov chain, for `solve_mbar`."""
    log_factor: Column | None = None
    """Added to the log weight at every requested coupling."""
    scale_noise: Column | None = None
    """If the weights are a separate estimate of Z, each row's contribution to its relative error.
    """
    has_absolute_weights: bool = True
    """Whether the weights give Z. Those of a Markov chain are equal, and do not."""
    statistical_inefficiency: float = 1.0
    """The number of rows per independent sample, 2 τ_int."""


def compute_solver_sample_count(source_count: int) -> int:
    """Return the number of `solver_energies` for each of `source_count` sources."""
    return min(_MAX_SOLVER_SAMPLE_COUNT, _MAX_SOLVER_ENTRY_COUNT // source_count**2)


def order_by_overlap(sources: Sequence[ReweightingSource]) -> list[int]:
    """Return the indices of `sources` from 0 on, each the nearest to any before it (Prim's order).

    If some sources do not overlap with the rest, one cut of this order separates the two sets.
    The distance is the Jeffreys divergence, −Δcouplings · Δ⟨energies⟩.
    """
    couplings = np.array([source.couplings for source in sources])
    means = np.array([source.solver_energies.mean(axis=1) for source in sources])
    divergences = -np.vecdot(couplings[:, None] - couplings, means[:, None] - means)
    order, remaining = [0], list(range(1, len(sources)))
    while remaining:
        distances = divergences[np.ix_(order, remaining)].min(axis=0)
        order.append(remaining.pop(int(distances.argmin())))
    return order


class Mixture:
    """The density Σ_k N_k exp(-couplings_k · energies) / Z_k of `sources` k.

    N_k is the effective number of samples.
    """

    def __init__(self, sources: Sequence[ReweightingSource]) -> None:
        self._couplings = np.array([source.couplings for source in sources])
        log_z = solve_mbar(sources)
        effective_counts = [source.summary.ess * len(source.log_weight) for source in sources]
        self.log_scales = np.log(effective_counts) - log_z
        """log (N_k / Z_k)."""

    def compute_log_responsibilities(self, energies: np.ndarray) -> np.ndarray:
        """Return each source's log fraction of the density at `energies`: `[source, sample]`."""
        terms = self.log_scales[:, None] - self._couplings @ energies
        terms -= terms.max(axis=0)
        return terms - np.log(np.exp(terms).sum(axis=0))


def solve_mbar(sources: Sequence[ReweightingSource]) -> np.ndarray:
    """Return log Z of each source, by MBAR from its `solver_energies`.

    Neighbours that do not overlap keep the difference of their `summary.log_z`.
    """
    initial_log_z = np.array([source.summary.log_z for source in sources])
    if len(sources) == 1:
        return initial_log_z
    couplings = np.array([source.couplings for source in sources])
    energies = np.hstack([source.solver_energies for source in sources])
    counts = np.array([source.solver_energies.shape[1] for source in sources])
    # On import, pymbar logs warnings, and sets `jax_enable_x64` for the process unless it is set.
    logging.getLogger("pymbar").setLevel(logging.ERROR)
    with jax.enable_x64(True):
        from pymbar.mbar_solvers import solve_mbar_once

        # This method needs no Hessian, which is singular where neighbours do not overlap.
        corrections, _ = solve_mbar_once(
            couplings @ energies + initial_log_z[:, None],
            counts,
            np.zeros(len(sources)),
            method="L-BFGS-B",
            tol=1e-6,
        )
    return initial_log_z - corrections
