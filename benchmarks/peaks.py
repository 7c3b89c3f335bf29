"""The peak of the specific heat of U(1) on 4²: pulls against the closed form, over seeds.

The exit status is 1 if a trusted estimate is 4σ from it, if the spread of the pulls is outside
[0.7, 1.25], or if a fifth of the peaks are untrusted.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar

import lattice_flows
from benchmarks.commands import print_row
from gauge.actions import WilsonAction
from gauge.exact import exact_values
from gauge.groups import U1

SEED_COUNT, BETAS, LATTICE = 50, (1.5, 2.2, 2.9), (4, 4)
CONFIG = {
    "theory": {"group": "u1", "lattice": LATTICE, "beta": 2.2},
    "sample": {"count": 10_000, "save_every": 0},
}
CHAIN_OVERRIDES = {"heatbath.chains": 16, "heatbath.over_relaxations": 0}


def compute_exact_peak() -> tuple[float, float]:
    """Return the position and the height of the closed form's maximum."""
    optimum = minimize_scalar(
        lambda beta: -exact_values(WilsonAction(U1, LATTICE, beta))["specific_heat"],
        bounds=(BETAS[0], BETAS[-1]),
    )
    return optimum.x, -optimum.fun


def run_benchmark(work_directory: Path) -> bool:
    """Print the pulls of the flow and of the heat bath; return whether all requirements hold."""
    lattice_flows.train(CONFIG, model := work_directory / "model")
    samplers = {
        "flow": lambda run, keys: lattice_flows.sample(model, run, keys),
        "heat bath": lambda run, keys: lattice_flows.heatbath(CONFIG, run, CHAIN_OVERRIDES | keys),
    }
    has_passed, exact_peak = True, compute_exact_peak()
    print_row("Method", "Quantity", "Median error", "Mean pull", "Spread", "Largest", "Untrusted")
    for method, sample_run in samplers.items():
        peaks = []
        for seed in range(0, SEED_COUNT * len(BETAS), len(BETAS)):
            runs = [work_directory / f"{method} {seed} {beta}" for beta in BETAS]
            for index, (run, beta) in enumerate(zip(runs, BETAS, strict=True)):
                sample_run(run, {"seed": seed + index, "theory.beta": beta})
            peaks += [
                each for each in lattice_flows.find_peaks(runs, "specific_heat") if each.trusted
            ]
        for name, exact in zip(("beta", "height"), exact_peak, strict=True):
            estimates = [getattr(peak, name) for peak in peaks]
            values, errors = np.transpose([(each.value, each.error) for each in estimates])
            pulls = (values - exact) / errors
            spread, largest = pulls.std(ddof=1), np.abs(pulls).max()
            figures = f"{pulls.mean():+.2f}", f"{spread:.2f}", f"{largest:.1f}"
            print_row(method, name, f"{np.median(errors):.2g}", *figures, SEED_COUNT - len(peaks))
            has_passed &= 0.7 <= spread <= 1.25 and largest < 4 and len(peaks) > 0.8 * SEED_COUNT
    return has_passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(0 if run_benchmark(Path(directory)) else 1)
