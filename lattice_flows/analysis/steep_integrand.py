"""The test for a transition on a path between two actions that too few nodes cover.

Nodes cluster at a transition, and their residuals can then hide it from `integrate_energy`.
"""

import numpy as np

from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode

# A step spans two intervals of at most this total width in λ, and has this much of the whole range.
_MAX_STEP_WIDTH, _MIN_STEP_FRACTION, _MIN_STEP_PULL = 0.1, 0.5, 6


def diagnose_steps(
    fractions: np.ndarray, values: np.ndarray, variances: np.ndarray
) -> list[Diagnostic]:
    """Test for a step in the integrand `values` with `variances` at `fractions`, each `[node]`."""
    changes = np.abs(values[2:] - values[:-2])
    is_step = (
        (changes > _MIN_STEP_FRACTION * np.ptp(values))
        & (changes**2 > _MIN_STEP_PULL**2 * (variances[2:] + variances[:-2]))
        & (fractions[2:] - fractions[:-2] < _MAX_STEP_WIDTH)
    )
    if not is_step.any():
        return []
    message = (
        f"The integrand jumps near fraction = {fractions[1 + is_step.argmax()]:g}, as at a "
        "first-order transition. In a new run, raise path.nodes or, for a twist, path.segments."
    )
    return [Diagnostic(DiagnosticCode.UNRESOLVED_ENERGY_JUMP, message)]
