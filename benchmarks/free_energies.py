"""Thermodynamic integration: `references`, `pulls`, `transition` and `cost`, or all of them."""

import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import lattice_flows
from benchmarks.commands import CommandOutcome, format_overrides, print_row, run_cli, write_config
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.postprocessing.text_tables import format_with_error

# group, lattice, β, the target error, and an independent log Z with its error
REFERENCES = [
    ("u1", (4,) * 3, 1.5, 0.1, -185.0778, 0.0052),
    ("su2", (4,) * 3, 4.0, 0.1, -441.4902, 0.01),
    ("su3-diag", (4,) * 3, 3.0, 0.1, -390.5606, 0.0205),
    ("u1", (4,) * 4, 0.9, 0.1, -1072.6586, 0.0108),
    ("su3", (4,) * 4, 1.0, 0.1, -1490.982, 0.0021),
    ("su2", (4,) * 4, 2.3, 0.1, -2526.4396, 0.028),
    ("su3", (4,) * 4, 5.7, 0.2, -6901.876, 0.0709),
]
PULL_CASES = [
    ("u1", (8, 8), 2.0),
    ("su2", (6, 6), 2.7),
    ("su2", (6, 6), 200.0),
    ("su3-diag", (4, 6), 2.5),
    ("su3", (4, 4), 6.0),
]
SEED_COUNT = 24
# The target errors of the plain and the controlled method, chosen for about equal times.
COST_CASES = [
    ("su2", (4,) * 3, 4.0, (0.032, 0.014)),
    ("su2", (4,) * 4, 2.3, (0.15, 0.07)),
    ("su3", (4,) * 4, 5.7, (0.38, 0.25)),
]


def time_run(
    theory: tuple, overrides: dict[str, object], command: str = "run"
) -> tuple[CommandOutcome, float]:
    """Run `command` from a cold compilation cache, and return its outcome and CPU time."""
    with tempfile.TemporaryDirectory() as name:
        directory, start_times = Path(name), os.times()
        arguments = (
            write_config(directory, *theory),
            "--out",
            directory / "run",
            *format_overrides(overrides),
        )
        outcome = run_cli(command, *arguments, cache_directory=directory / "cache")
    return outcome, sum(os.times()[2:4]) - sum(start_times[2:4])


def format_theory(group: str, lattice: tuple[int, ...], beta: float) -> str:
    return f"{group} {'×'.join(map(str, lattice))}, β = {beta:g}"


def benchmark_references() -> None:
    """Compare log Z with each of `REFERENCES`."""
    print_row("theory", "method", "log Z", "reference", "pull", "trusted", "wall, s", "CPU, s")
    for *theory, target_error, expected, expected_error in REFERENCES:
        outcome, cpu_seconds = time_run(theory, {"sample.target_error": target_error})
        log_z, method, trusted = (outcome.output[key] for key in ("log_z", "method", "trusted"))
        pull = (log_z["value"] - expected) / math.hypot(log_z["error"], expected_error)
        values = (
            format_with_error(**log_z),
            format_with_error(expected, expected_error),
            f"{pull:+.1f}",
        )
        print_row(
            format_theory(*theory),
            method,
            *values,
            trusted,
            round(outcome.seconds),
            round(cpu_seconds),
        )


def benchmark_pulls() -> None:
    """Print the pulls of very short runs, whose errors are the hardest to estimate."""
    print_row("theory", "method", "mean pull", "spread", "largest", "untrusted")
    for group, lattice, beta in PULL_CASES:
        config = {"theory": {"group": group, "lattice": lattice, "beta": beta}}
        for method in INTEGRATION_METHODS:
            sample, pulls = {"method": method, "count": 1000, "save_every": 0}, []
            for seed in range(SEED_COUNT):
                with tempfile.TemporaryDirectory() as directory:
                    result = lattice_flows.run(config | {"sample": sample, "seed": seed}, directory)
                if result.trusted:
                    pulls.append((result.log_z.value - result.exact["log_z"]) / result.log_z.error)
            summary = np.mean(pulls), np.std(pulls, ddof=1), np.abs(pulls).max()
            cells = (f"{each:.2f}" for each in summary)
            print_row(format_theory(group, lattice, beta), method, *cells, SEED_COUNT - len(pulls))


def benchmark_transition() -> None:
    """Integrate across the first-order transition of 4D U(1), and print the diagnostics."""
    theory = "u1", (8,) * 4, 1.05
    outcome, cpu_seconds = time_run(theory, {"sample.count": 1000})
    result = outcome.output
    print_row("theory", "log Z", "trusted", "doubts", "CPU, s")
    print_row(
        format_theory(*theory),
        format_with_error(**result["log_z"]),
        result["trusted"],
        result["doubts"],
        round(cpu_seconds),
    )


def benchmark_cost() -> None:
    """Compare error² × time of the plain and the controlled method."""
    print_row(
        "theory", "method", "log Z", "wall, s", "CPU, s", "error² × wall", "ratio: wall", "CPU"
    )
    for *theory, target_errors in COST_CASES:
        costs = []
        for method, target_error in zip(INTEGRATION_METHODS, target_errors, strict=True):
            outcome, cpu_seconds = time_run(
                theory, {"sample.method": method, "sample.target_error": target_error}
            )
            log_z = outcome.output["log_z"]
            costs.append(log_z["error"] ** 2 * np.array([outcome.seconds, cpu_seconds]))
            ratios = (f"{each:.2f}" for each in costs[-1] / costs[0])
            times = round(outcome.seconds), round(cpu_seconds), f"{costs[-1][0]:.3g}"
            print_row(format_theory(*theory), method, format_with_error(**log_z), *times, *ratios)


if __name__ == "__main__":
    parts = {
        "references": benchmark_references,
        "transition": benchmark_transition,
        "cost": benchmark_cost,
        "pulls": benchmark_pulls,
    }
    for part in [parts[name] for name in sys.argv[1:] or parts]:
        part()
