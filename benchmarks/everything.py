"""Every command and method, for each group, on a small, a usual and a tenfold input.

Each command has its own process, and its case starts from a cold compilation cache. The Python
calls then repeat the work in one process with that cache, as a second notebook would; their peak
memory is the process's so far. Writing overlaps with the steady work. The table goes to standard
error, and JSON to standard output. Name cases or sizes to run only those. It exits with an error
if a steady time grows more than `MAX_GROWTH`-fold from the usual to the tenfold input.
"""

import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.commands import print_row, time_calls

# β in two dimensions and in four. No default was tuned to these values or to the lattices.
BETAS = {"u1": (2.6, 0.7), "su2": (3.4, 1.7), "su3-diag": (2.3, 1.1), "su3": (7.5, 4.3)}
TIMING_KEYS = ("start_up", "compilation", "steady", "writing")
MAX_GROWTH = 12
# The determinant of L₀ × L₁ sites costs L₀³ L₁.
SUPERLINEAR_STEPS = ("run, fermion flow",)


class Size(NamedTuple):
    lattice_2d: tuple[int, ...]
    lattice_4d: tuple[int, ...]
    small_lattice: tuple[int, ...]
    """For the costliest methods."""
    row_count: int
    """Of a target's proposals, and of a table of points."""


SIZES = {
    "small": Size((6, 4), (2, 2, 4, 2), (4, 2), 300),
    "usual": Size((18, 14), (4, 6, 4, 2), (6, 4), 3000),
    "tenfold": Size((60, 42), (8, 6, 4, 10), (20, 12), 30_000),
}


class Step(NamedTuple):
    label: str
    command_line: list[object]
    arguments: list[object]
    """Of the command's Python function."""


def create_job_step(directory: Path, label: str, theory: dict[str, Any], keys: str = "") -> Step:
    """Write a config of `theory` and the TOML `keys`. `label` starts with the command."""
    name = "".join(filter(str.isalnum, label))
    lines = [f"theory.{key} = {json.dumps(value)}" for key, value in theory.items()]
    (path := directory / f"{name}.toml").write_text("\n".join([*lines, keys]))
    return Step(label, [label.split(",")[0], str(path), "--out", name], [str(path), name])


def iterate_group_steps(group: str, directory: Path, size: Size) -> Iterator[Step]:
    """Yield the steps that every group has."""
    create_step, (beta, beta_4d) = partial(create_job_step, directory), BETAS[group]
    theory = {"group": group, "lattice": size.lattice_2d, "beta": beta}
    theory_4d = theory | {"lattice": size.lattice_4d, "beta": beta_4d}
    rows, few_rows = (f"sample.count = {count}\nsample.save_every = 19\n" for count in (4000, 1000))
    yield create_step("train", theory, rows)
    for name in ("sample", "analyze", "report"):
        yield Step(name, [name, "train"], ["train"])
    yield Step("reweight", ["reweight", "train", f"--beta={beta * 1.002}"], ["train", beta * 1.002])
    yield Step("pack", ["pack", "train", "--out", "run.h5"], ["train", "run.h5"])
    yield create_step("heatbath", theory, rows)
    yield Step("check", ["check", "train", "--against", "heatbath"], ["train", "heatbath"])
    yield create_step("run, integration", theory_4d, few_rows)
    if group in ("su2", "su3"):
        run, file = "runintegration", f"out/{group}-{0:012d}.ildg"
        yield Step("export", ["export", run, "--format=ildg", "--out=out"], [run, "ildg", "out"])
        yield Step("measure", ["measure", file], [file])
        command_line = ["import", "out", "--out=imported", f"--set=theory.beta={beta_4d}"]
        yield Step("import", command_line, [["out"], "imported", {"theory.beta": beta_4d}])


def iterate_method_steps(directory: Path, size: Size) -> Iterator[Step]:
    """Yield the other commands and methods, each for one group."""
    create_step, rows = partial(create_job_step, directory), "sample.count = 1000\n"
    theory = {"group": "su2", "lattice": size.lattice_2d, "beta": 3.4}
    small_theory = {"group": "u1", "lattice": size.small_lattice, "beta": 1.3}
    theory_4d = {"group": "su2", "lattice": size.lattice_4d, "beta": 1.7}
    short_training = f"{rows}train.steps = 100\n"
    yield create_step("hmc", theory, rows)
    yield create_step("run, coupling flow", small_theory, f'{short_training}model.base = "haar"')
    annealing = 'sample.method = "annealing"\nsample.count = 256\nmodel.sweeps = 0'
    yield create_step("run, annealing", small_theory, annealing)
    fermions = {"fermions.kind": "wilson", "fermions.flavours": 2, "fermions.kappa": 0.21}
    yield create_step("run, fermion flow", small_theory | fermions, short_training)
    twist = {"twist": [[0, 1, 1]]}
    yield create_step("run, difference", theory_4d | twist, f"{rows}path.from.twist = []")
    thermal_lattice = (size.lattice_2d[0] // 3, size.lattice_2d[1], 2)
    reference = f"pressure.reference_lattice = {[*thermal_lattice[:2], 6]}"
    yield create_step("pressure", theory | {"lattice": thermal_lattice}, rows + reference)
    scan = '[scan]\ncommand = "heatbath"\n"theory.beta" = [3.36, 3.38, 3.4]'
    yield create_step("scan", theory, rows + scan)
    yield Step("status", ["status", "."], [["."]])
    command_line = ["reweight", "scan", "--peak=specific_heat"]
    yield Step("reweight --peak", command_line, [["scan"], "specific_heat"])


def iterate_density_steps(directory: Path, size: Size) -> Iterator[Step]:
    """Yield the steps for a user's energy, and for a table of points."""
    (directory / "energy.py").write_text("def energy(x):\n    return -7 * x[0] * x[2] - x[1]\n")
    keys = f'sample.count = {size.row_count}\n[target]\nspace = "sphere"\ndim = 2\n'
    yield create_job_step(directory, "run, target", {}, f'{keys}energy = "energy.py:energy"')
    yield Step("picture", ["picture", "runtarget"], ["runtarget"])
    angles = np.random.default_rng(0).vonmises(1.0, 3.0, (size.row_count, 3)).cumsum(axis=1)
    np.savetxt(path := str(directory / "points.csv"), angles % math.tau, delimiter=",")
    yield Step("fit", ["fit", path, "--space=torus", "--out=fit"], [path, "fit", "torus"])


CASES: dict[str, Callable[[Path, Size], Iterator[Step]]] = {
    **{group: partial(iterate_group_steps, group) for group in BETAS},
    "methods": iterate_method_steps,
    "densities": iterate_density_steps,
}


def run_case(case: str, size: str) -> Iterator[dict[str, Any]]:
    """Yield the timings of every step for `case` and `size`, as a command and from Python."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        steps = list(CASES[case](directory, SIZES[size]))
        commands = [time_calls(directory, "command", [step.command_line])[0] for step in steps]
        python_calls = [[step.label.split(",")[0], *step.arguments] for step in steps]
        calls = time_calls(directory, "python", python_calls)
    for step, command, call in zip(steps, commands, calls, strict=True):
        yield {"case": case, "size": size, "step": step.label, "command": command, "python": call}


def main() -> None:
    cases, sizes = ([k for k in names if k in sys.argv] or names for names in (CASES, SIZES))
    records, usual_seconds, failures = [], {}, []
    with contextlib.redirect_stdout(sys.stderr):
        print_row("case", "size", "step", *TIMING_KEYS, "growth", "peak, GB", "from Python, s")
        for each in (each for case in cases for size in sizes for each in run_case(case, size)):
            case, size, step, command, call = each.values()
            growth = command["steady"] / usual_seconds.get((case, step), math.nan)
            if size == "usual":
                usual_seconds[case, step] = command["steady"]
            if growth > MAX_GROWTH and step not in SUPERLINEAR_STEPS:
                failures.append(f"{case} {step}")
            print_row(
                case,
                size,
                step,
                *(f"{command[key]:.1f}" for key in TIMING_KEYS),
                f"{growth:.1f}" if growth > 0 else "",
                f"{command['peak_gigabytes']:.2f}",
                f"{call['compilation'] + call['steady']:.1f}",
            )
            records.append(each)
    print(json.dumps(records))
    if failures:
        raise SystemExit(f"The steady time grew more than {MAX_GROWTH}-fold: {', '.join(failures)}")


if __name__ == "__main__":
    main()
