"""The findings of reliability checks. A result with any diagnostic is not trusted."""

from collections.abc import Iterable, Sequence
from enum import StrEnum, auto
from typing import NamedTuple


class DiagnosticCode(StrEnum):
    """Which check failed. The values are the lower-case names, and appear in the JSON."""

    # Importance weights
    LOW_EFFECTIVE_COUNT = auto()
    HEAVY_TAILED_WEIGHTS = auto()
    NON_FINITE_WEIGHTS = auto()
    MISSED_MASS = auto()
    """The mode search found probability mass that the model rarely samples."""
    SIGN_PROBLEM = auto()
    """The sign of a determinant, or the phase of a θ term, cancels the signal."""

    # Independent estimates of one quantity
    INCONSISTENT_REPLICAS = auto()
    INCONSISTENT_DIRECTIONS = auto()
    """Forward and reverse annealing paths give different values of log Z."""
    INCONSISTENT_NEIGHBOURS = auto()
    """Runs at neighbouring couplings give different values of log Z where they overlap."""

    # Markov chains
    NOT_THERMALISED = auto()
    """Chains drift, disagree or rarely change: of a run, of files, or those that start paths."""
    SHORT_CHAINS = auto()
    """After a fixed thermalisation, the chains have too few rows to show equilibrium."""
    FROZEN_TOPOLOGY = auto()
    FROZEN_FLUX = auto()
    LOW_ACCEPTANCE = auto()
    """HMC rejects most trajectories, of all chains or of one."""
    BIASED_DELTA_HAMILTONIAN = auto()
    """The mean of exp(-ΔH) over HMC's trajectories is not 1."""

    # The gradient flow
    SCALE_NOT_REACHED = auto()
    """t0 or w0 lies beyond the flow times that fit in the lattice."""

    # Thermodynamic integration
    UNMIXED_PATH_CHAINS = auto()
    UNRESOLVED_ENERGY_JUMP = auto()
    FROZEN_PATH_FLUX = auto()

    # Reweighting
    LOW_OVERLAP = auto()
    """Too few samples contribute at the requested coupling."""
    DOMINANT_WEIGHTS = auto()
    """A few samples hold much of Σw² at the requested coupling."""
    LOW_CHAIN_OVERLAP = auto()
    """Chains at neighbouring couplings overlap too little to give the ratio of their Z."""
    PEAK_AT_EDGE = auto()
    """The curve is not shown to rise and then fall within the range that was searched."""
    AMBIGUOUS_PEAK = auto()
    """Another maximum may be as high, or the curve is not smooth or has no error at its maximum."""
    UNSAMPLED_SECTORS = auto()
    """The topological charge varies too rarely to give the dependence on θ."""
    COMPLEX_PARTITION_FUNCTION = auto()
    """The distribution of the charge is not symmetric, so Z(θ) is not real."""

    # The static potential
    NO_PLATEAU = auto()
    POOR_POTENTIAL_FIT = auto()
    NO_STRING_TENSION = auto()
    R0_OUT_OF_RANGE = auto()

    # The check of a flow against reference configurations
    UNTRUSTED_REFERENCE = auto()
    UNTRUSTED_FLOW = auto()
    LOW_REVERSE_EFFECTIVE_COUNT = auto()
    LARGE_PULL = auto()
    LOW_TARGET_ESS = auto()
    MODEL_REJECTED = auto()
    """Follows `LARGE_PULL` and `LOW_TARGET_ESS`, with the remedy for both."""


class Diagnostic(NamedTuple):
    """A failed reliability check. `message` gives the cause and the remedy, in full sentences."""

    code: DiagnosticCode
    message: str


def prefix_diagnostics(prefix: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return `diagnostics` with `prefix`, such as a run's name, before each message."""
    return [Diagnostic(code, prefix + message) for code, message in diagnostics]


def serialise_diagnostics(diagnostics: Sequence[Diagnostic]) -> dict[str, list[str]]:
    """Return the JSON keys `doubts` and `diagnostic_codes`, as lists in the same order."""
    return {
        "doubts": [diagnostic.message for diagnostic in diagnostics],
        "diagnostic_codes": [diagnostic.code.value for diagnostic in diagnostics],
    }
