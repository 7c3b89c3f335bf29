"""Twists, open boundaries and anisotropy: flows and chains against closed forms and each other.

Run it with `flows` or `chains` for one part. It exits with 1 if a requirement fails.
"""

import itertools
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import lattice_flows
from benchmarks.commands import print_row
from lattice_flows import Result

MAX_PULL, SEED_COUNT = 4, 100
REFERENCE_DIFFERENCE = -0.0823836
"""log Z of twisted SU(2) on 4² at β = 8, less the periodic one, by the character expansion."""

TWIST: dict[str, Any] = {"twist": [[0, 1, 1]]}
OPEN, ANISOTROPY = {"boundary": "open"}, {"anisotropy": 1.5}
# The lattices are small enough for a twist to change log Z by many errors.
FLOW_THEORIES = [
    {"group": "u1", "lattice": [4, 6], "beta": 4, "twist": [[0, 1, 0.3]]} | ANISOTROPY,
    {"group": "su2", "lattice": [4, 4], "beta": 8} | TWIST,
    {"group": "su3-diag", "lattice": [4, 4], "beta": 8} | TWIST,
    {"group": "su3", "lattice": [4, 4], "beta": 20} | TWIST,
]
CHAIN_THEORIES = [
    {"group": "su3", "lattice": [2, 2], "beta": 9} | TWIST,
    {"group": "su3-diag", "lattice": [2, 4], "beta": 3} | TWIST,
    {"group": "u1", "lattice": [4, 6], "beta": 6} | OPEN,
    {"group": "su2", "lattice": [4, 4], "beta": 2} | ANISOTROPY,
    {"group": "u1", "lattice": [2, 2, 4], "beta": 1, "twist": [[0, 1, 0.3], [1, 2, 0.5]]},
    {"group": "su2", "lattice": [2, 2, 4], "beta": 3} | OPEN,
    {"group": "u1", "lattice": [2, 2, 2, 4], "beta": 0.6} | ANISOTROPY,
]


def format_theory(theory: dict[str, Any]) -> str:
    """Return the keys of `theory` on one line."""
    return ", ".join(f"{key} = {value}" for key, value in theory.items())


def compute_pull(result: Result, name: str) -> float:
    """Return (estimate - exact) / error of `name`."""
    estimate = result.estimates[name]
    return (estimate.value - result.exact[name]) / estimate.error


def sample_model(run: Path, label: str, overrides: dict[str, Any]) -> Result:
    """Sample the model of `run` with `overrides`, into its subdirectory `label`."""
    lattice_flows.sample(run, run / label, overrides)
    return lattice_flows.analyze(run / label)


def check_flows(work_directory: Path) -> Iterator[bool]:
    """Yield whether the pulls of each theory are calibrated, and whether the reference is met."""
    print_row("theory", "ESS", "trusted", "log Z: mean, spread", "plaquette: mean, spread")
    for theory in FLOW_THEORIES:
        run = work_directory / theory["group"]
        lattice_flows.train({"theory": theory, "sample": {"count": 4000, "save_every": 0}}, run)
        for boundary in ("periodic", "open"):
            results = [
                sample_model(run, f"{boundary}{seed}", {"seed": seed, "theory.boundary": boundary})
                for seed in range(SEED_COUNT)
            ]
            pulls = np.array(
                [[compute_pull(each, name) for each in results] for name in ("log_z", "plaquette")]
            )
            means, spreads = pulls.mean(axis=1), pulls.std(axis=1, ddof=1)
            trusted_count = sum(each.trusted for each in results)
            print_row(
                format_theory(theory | {"boundary": boundary}),
                f"{np.mean([each.ess for each in results]):.3f}",
                trusted_count,
                *(f"{mean:.2f}, {spread:.2f}" for mean, spread in zip(means, spreads, strict=True)),
            )
            yield bool(
                trusted_count == SEED_COUNT
                and (abs(means) < MAX_PULL / math.sqrt(SEED_COUNT)).all()
                and (abs(spreads - 1) < MAX_PULL / math.sqrt(2 * SEED_COUNT)).all()
            )
    twisted, periodic = (
        sample_model(work_directory / "su2", label, keys | {"sample.count": 200_000}).estimates[
            "log_z"
        ]
        for label, keys in {"twisted": {}, "untwisted": {"theory.twist": []}}.items()
    )
    difference, error = twisted.value - periodic.value, math.hypot(twisted.error, periodic.error)
    print(f"SU(2) twist: {difference:.4f} ± {error:.4f}, exact {REFERENCE_DIFFERENCE}")
    yield abs(difference - REFERENCE_DIFFERENCE) < MAX_PULL * error


def check_chains(work_directory: Path) -> Iterator[bool]:
    """Yield whether the heat bath and HMC agree with each other and with any closed forms."""
    print_row("theory", "trusted", "largest pull: between kernels", "from closed forms")
    for index, theory in enumerate(CHAIN_THEORIES):
        config = {
            "theory": theory,
            "sample": {"count": 50_000, "save_every": 0},
            "observables": {"wilson_loops": [[1, 1]]},
        }
        first, second = results = [
            command(config, work_directory / f"{command.__name__}{index}")
            for command in (lattice_flows.heatbath, lattice_flows.run_hmc)
        ]
        mutual_pulls = [
            (each.value - other.value) / math.hypot(each.error, other.error)
            for name, each in first.estimates.items()
            for other in [second.estimates[name]]
        ]
        exact_pulls = [compute_pull(each, name) for each in results for name in each.exact]
        max_pulls = [np.abs(pulls).max(initial=0) for pulls in (mutual_pulls, exact_pulls)]
        is_trusted = first.trusted and second.trusted
        print_row(format_theory(theory), is_trusted, *(f"{pull:.1f}" for pull in max_pulls))
        yield is_trusted and all(pull < MAX_PULL for pull in max_pulls)


if __name__ == "__main__":
    parts = {"flows": check_flows, "chains": check_chains}
    with tempfile.TemporaryDirectory() as directory:
        checks = (parts[name](Path(directory)) for name in sys.argv[1:] or parts)
        sys.exit(not all(list(itertools.chain.from_iterable(checks))))
