"""The pressure: `cost` beside two absolute free energies, and `pulls` against the 2D closed form.

Name parts or cases of `cost` to run only those. The exit code is 1 if a required figure fails.
"""

import math
import sys
import tempfile

import numpy as np

import lattice_flows
from benchmarks.commands import print_row
from benchmarks.free_energies import format_theory, time_run
from lattice_flows.postprocessing.text_tables import format_with_error

MAX_COST_RATIO, MAX_PULL = 0.5, 4
# group, lattice, β, and the target errors of `pressure` and of the two runs' difference
COST_CASES = {
    "su2-nt2": ("su2", (4, 4, 4, 2), 2.3, 0.005, 0.006),
    "su2-nt4": ("su2", (6, 6, 6, 4), 2.4, 0.03, 0.06),
    "su3-nt2": ("su3", (4, 4, 4, 2), 5.4, 0.014, 0.02),
    "su2-3d": ("su2", (8, 8, 2), 5.0, 0.0016, 0.002),
}
PULL_CASES = [("u1", (4, 2), 3.0), ("u1", (6, 4), 4.5), ("su2", (4, 2), 8.0), ("su3", (4, 2), 12.0)]
SEED_COUNT = 24


def compare_costs(name: str) -> bool:
    """Print error² × processor time of both ways, and return whether the required figures hold."""
    group, lattice, beta, target_error, separate_error = COST_CASES[name]
    outcome, seconds = time_run(
        (group, lattice, beta), {"sample.target_error": target_error}, "pressure"
    )
    pressure, is_trusted = outcome.output["pressure"], outcome.output["trusted"]
    terms = []
    for sign, each in ((1, lattice), (-1, (*lattice[:-1], lattice[0]))):
        factor = lattice[-1] ** len(lattice) / math.prod(each)
        overrides = {
            "sample.target_error": separate_error / factor / 2**0.5,
            "sample.save_every": 0,
        }
        outcome, run_seconds = time_run((group, each, beta), overrides)
        log_z = outcome.output["log_z"]
        terms.append((sign * factor * log_z["value"], factor * log_z["error"], run_seconds))
    values, errors, times = np.array(terms).T
    value, error = values.sum(), math.hypot(*errors)
    # The least error² × time of a difference, over all divisions of the time between its terms.
    ratio = pressure["error"] ** 2 * seconds / (errors @ np.sqrt(times)) ** 2
    pull = (pressure["value"] - value) / math.hypot(pressure["error"], error)
    print_row(
        format_theory(group, lattice, beta),
        format_with_error(**pressure),
        round(seconds),
        format_with_error(value, error),
        round(times.sum()),
        f"{pull:+.1f}",
        f"{ratio:.2f}",
    )
    return is_trusted and abs(pull) < MAX_PULL and ratio <= MAX_COST_RATIO


def check_pulls(group: str, lattice: tuple[int, ...], beta: float) -> bool:
    """Print the pulls of short runs, at the end and at the first node of the curve."""
    config = {"theory": {"group": group, "lattice": lattice, "beta": beta}}
    pulls = []
    for seed in range(SEED_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            result = lattice_flows.compute_pressure(config | {"seed": seed}, directory)
        if result.trusted:
            points = ((at, result.curve[at]) for at in (beta, result.details["path"]["first_beta"]))
            pulls.append(
                [(each.value - result.exact_curve[at]) / each.error for at, each in points]
            )
    summary = np.mean(pulls, axis=0), np.std(pulls, axis=0, ddof=1), np.abs(pulls).max(axis=0)
    cells = (f"{end:.2f}; {first:.2f}" for end, first in summary)
    print_row(format_theory(group, lattice, beta), *cells, SEED_COUNT - len(pulls))
    return bool(np.abs(pulls).max() < MAX_PULL)


def main() -> None:
    names, outcomes = sys.argv[1:] or ["cost", "pulls"], []
    if cost_names := [name for name in COST_CASES if {name, "cost"} & set(names)]:
        print_row("theory", "pressure", "CPU, s", "two runs", "CPU, s", "pull", "ratio of costs")
        outcomes += map(compare_costs, cost_names)
    if "pulls" in names:
        print_row("theory", "mean pull", "spread", "largest", "untrusted")
        outcomes += [check_pulls(*case) for case in PULL_CASES]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
