"""Paths from `[path.from]`: `references`, `pulls`, `segments`, `hysteresis` and `cost`, or all.

The exit code is 1 if a trusted result is wrong, or if its errors are not calibrated.
"""

import math
import sys
import tempfile
import time
from typing import Any

import numpy as np

import lattice_flows
from benchmarks.commands import print_row
from benchmarks.free_energies import format_theory
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.postprocessing.text_tables import format_with_error

type Change = tuple[dict[str, Any], dict[str, Any]]
"""The keys of `[theory]`, and those of `[path.from]`."""

CHANGES: dict[str, Change] = {
    "twist": ({"twist": [[0, 1, 1]]}, {"twist": []}),
    "twist 0.3": ({"twist": [[0, 1, 0.3]]}, {"twist": []}),
    "open": ({"boundary": "open"}, {"boundary": "periodic"}),
    "closed": ({}, {"boundary": "open"}),
    "anisotropy": ({"anisotropy": 1.5}, {"anisotropy": 1}),
    "fermions": (
        {"fermions": {"kind": "staggered", "flavours": 2, "mass": 0.2}},
        {"fermions": False},
    ),
}
# group, lattice, β, change, the target error, and an independent difference with its error
REFERENCES = [
    ("su2", (4, 4), 8.0, "twist", 0.004, -0.0823836, 0),
    ("su2", (4,) * 3, 4.5, "twist", 0.006, -0.5079, 0.0186),
    ("su2", (4,) * 4, 2.5, "twist", 0.03, -1.6506, 0.0636),
    ("su2", (4,) * 3, 3.0, "open", 0.008, 86.1449, 0.0206),
    # log Z = -18.24139 from dense determinants, less the closed form without fermions.
    ("u1", (4, 4), 1.5, "fermions", 0.02, -2.22250, 0.0048),
]
PULL_CASES = [
    ("su2", (4, 4), 8.0, "twist"),
    ("su3", (4, 4), 18.0, "twist"),
    ("u1", (8, 8), 3.0, "twist 0.3"),
    ("su2", (8, 8), 4.0, "open"),
    ("u1", (8, 8), 3.0, "open"),
    ("u1", (8, 8), 3.0, "anisotropy"),
    # The topological charge is slow or frozen in these.
    ("u1", (8, 8), 4.5, "twist 0.3"),
    ("u1", (8, 8), 7.0, "twist 0.3"),
    ("u1", (8, 8), 7.0, "closed"),
    ("u1", (8, 8), 12.0, "open"),
]
SEED_COUNT = 24
# The target errors of the plain and the controlled method, chosen for about equal times.
COST_CASES = [("su2", (4,) * 4, 2.5, (0.045, 0.018)), ("su2", (8,) * 3, 4.5, (0.04, 0.009))]
_MAX_PULL, _MAX_SPREAD = 4, 1.5


def run_path(
    theory: tuple, change: str, overrides: dict[str, Any]
) -> tuple[lattice_flows.Result, float]:
    """Return the result of `CHANGES[change]` of `theory`, and the CPU time of the whole run."""
    end_keys, start_keys = CHANGES[change]
    config = {
        "theory": dict(zip(("group", "lattice", "beta"), theory, strict=True)) | end_keys,
        "path": {"from": start_keys},
        "sample": {"save_every": 0},
    }
    start_time = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        result = lattice_flows.run(config, directory, overrides)
    return result, time.process_time() - start_time


def format_difference(result: lattice_flows.Result) -> str:
    return format_with_error(result.log_z_difference.value, result.log_z_difference.error)


def benchmark_references() -> bool:
    """Compare with each of `REFERENCES`."""
    print_row("theory", "change", "difference", "reference", "pull", "trusted", "CPU, s")
    outcomes = []
    for *theory, change, target_error, expected, expected_error in REFERENCES:
        result, seconds = run_path(theory, change, {"sample.target_error": target_error})
        actual = result.log_z_difference
        pull = (actual.value - expected) / math.hypot(actual.error, expected_error)
        reference = format_with_error(expected, expected_error) if expected_error else expected
        cells = format_difference(result), reference, f"{pull:+.1f}", result.trusted
        print_row(format_theory(*theory), change, *cells, round(seconds))
        outcomes.append(result.trusted and abs(pull) < _MAX_PULL)
    return all(outcomes)


def benchmark_pulls() -> bool:
    """Compare the shortest runs, whose errors are the hardest to estimate, with closed forms."""
    print_row("theory", "change", "trusted", "mean pull", "spread", "largest")
    outcomes = []
    for *theory, change in PULL_CASES:
        pulls = []
        for seed in range(SEED_COUNT):
            result, _ = run_path(theory, change, {"sample.count": 1000, "seed": seed})
            actual, expected = result.log_z_difference, result.exact["log_z_difference"]
            pulls += [(actual.value - expected) / actual.error] * result.trusted
        summary = (np.mean(pulls), np.std(pulls), np.abs(pulls).max()) if pulls else (0, 0, 0)
        cells = (f"{each:.2f}" if pulls else "" for each in summary)
        print_row(format_theory(*theory), change, f"{len(pulls)} of {SEED_COUNT}", *cells)
        outcomes.append(summary[1] < _MAX_SPREAD and summary[2] < _MAX_PULL)
    return all(outcomes)


def benchmark_segments() -> bool:
    """Compare a twist in segments with its reference."""
    *theory, change, _, expected, expected_error = REFERENCES[1]
    result, _ = run_path(theory, change, {"sample.target_error": 0.01, "path.segments": 4})
    print_row(format_theory(*theory), "4 segments", format_difference(result), result.trusted)
    actual = result.log_z_difference
    return abs(actual.value - expected) < _MAX_PULL * math.hypot(actual.error, expected_error)


def benchmark_hysteresis() -> bool:
    """Flip a large twist at once at weak coupling, which is a first-order transition."""
    theory = "su2", (4, 4, 8, 8), 8.0
    result, _ = run_path(
        theory, "twist", {"sample.count": 1000, "path.segments": 1, "path.nodes": 16}
    )
    print_row(format_theory(*theory), format_difference(result), result.trusted, result.doubts)
    return not result.trusted


def benchmark_cost() -> bool:
    """Compare error² × CPU time of the plain and the controlled method."""
    print_row("theory", "method", "difference", "trusted", "CPU, s", "error² × time", "ratio")
    for *theory, target_errors in COST_CASES:
        costs = []
        for method, target_error in zip(INTEGRATION_METHODS, target_errors, strict=True):
            overrides = {"sample.method": method, "sample.target_error": target_error}
            result, seconds = run_path(theory, "twist", overrides)
            costs.append(result.log_z_difference.error**2 * seconds)
            cells = round(seconds), f"{costs[-1]:.2g}", f"{costs[-1] / costs[0]:.2f}"
            print_row(
                format_theory(*theory), method, format_difference(result), result.trusted, *cells
            )
    return True


if __name__ == "__main__":
    parts = {
        "references": benchmark_references,
        "pulls": benchmark_pulls,
        "segments": benchmark_segments,
        "hysteresis": benchmark_hysteresis,
        "cost": benchmark_cost,
    }
    outcomes = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(outcomes))
