"""This installation beside another, in one run and through the command.

    python -m benchmarks.comparison OTHER_ENVIRONMENT/bin [PART [CONFIG ...]]

The parts are `rates`, `cold` and `ranks`; by default all run. A config is a stem in `configs/`.
The exit code is 1 if a cold run or the training on two ranks misses its required figure.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.commands import (
    BIN_DIRECTORY,
    CONFIG_DIRECTORY,
    format_overrides,
    print_row,
    run_cli,
    write_config,
)

TRIAL_COUNT = 2
# group, β, proposals
FLOWS = [("u1", 7, 60_000), ("su2", 2.7, 50_000), ("su3", 6, 16_000)]
# group, β, precision, measurements
HEAT_BATHS = [
    ("u1", 0.9, "float64", 480),
    ("su2", 2.3, "float64", 240),
    ("su3", 6, "float64", 48),
    ("su3", 6, "float32", 96),
]
COLD_CONFIGS = "u1", "su2", "su3-diag", "su3", "su2-symanzik"
MAX_COLD_TIME_RATIO, MIN_ESS = 0.6, 0.99
# The cheapest step, and the largest gradient.
RANK_CONFIGS = "u1", "su3"
LAUNCHERS = {
    "one rank, one core": ("taskset", "-c", "0"),
    "two ranks": (str(BIN_DIRECTORY / "mpiexec"), "-n", "2", "-bind-to", "core"),
    "one rank, two cores": (),
}


def run_command(program_directory: Path, work_directory: Path, *arguments: object) -> Any:
    """Return the command's JSON. Each installation has its own `work_directory` and cache."""
    line = [program_directory / "lattice-flows", *map(str, arguments), "--json"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(work_directory / "cache")}
    if program_directory != BIN_DIRECTORY:
        environment.pop("PYTHONPATH", None)
    process = subprocess.run(line, env=environment, capture_output=True, check=False)
    if process.returncode not in (0, 3):
        raise SystemExit(f"failed: {line}\n{process.stderr.decode()}")
    return json.loads(process.stdout)


def measure_flow(case: tuple, run: Callable[..., Any], directory: Path) -> dict[str, float]:
    group, beta, count = case
    config, model = write_config(directory, group, (16, 16), beta), directory / group
    rates = {}
    if not model.exists():
        run("train", config, "--out", model, "--set=train.steps=500")
        with h5py.File(max(model.glob("checkpoints/*"))) as file:
            history = file["history"][1:]
        rates["training steps/s"] = (history[-1, 0] - history[0, 0]) / (
            history[-1, 1] - history[0, 1]
        )
    output = Path(tempfile.mkdtemp(dir=directory))
    overrides = format_overrides({"sample.count": count, "sample.save_every": 0})
    run("sample", model, "--out", output, *overrides, "--save-seconds=0.3")
    row_count = seconds = 0
    for path in sorted(output.glob("blocks/*"))[1:]:
        with h5py.File(path) as file:
            row_count, seconds = (
                row_count + len(file["chain/proposal"]),
                seconds + file.attrs["seconds"],
            )
    start_time = time.monotonic()
    run("sample", model, "--out", tempfile.mkdtemp(dir=directory), "--set=sample.count=64")
    return rates | {
        "proposals/s": row_count / seconds,
        "warm starts/s": 1 / (time.monotonic() - start_time),
    }


def measure_heat_bath(case: tuple, run: Callable[..., Any], directory: Path) -> dict[str, float]:
    group, beta, precision, count = case
    overrides = {"heatbath.precision": precision, "heatbath.thermalisation": 0}
    overrides |= {"sample.count": count, "sample.save_every": 0}
    config, output = write_config(directory, group, (8,) * 4, beta), tempfile.mkdtemp(dir=directory)
    result = run("heatbath", config, "--out", output, *format_overrides(overrides))
    return {"link updates/s": result["link_updates_per_second"]}


def compare_rates(other_programs: Path, work_directory: Path) -> bool:
    """Alternate the two on one core. A rate is the best of its trials; ratios above 1 are gains."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    print_row("case", "rate", "this", "other", "ratio")
    cases = [(measure_flow, case) for case in FLOWS]
    for measure, case in cases + [(measure_heat_bath, case) for case in HEAT_BATHS]:
        best: dict[str, list[float]] = {}
        for _ in range(TRIAL_COUNT):
            for index, programs in enumerate((BIN_DIRECTORY, other_programs)):
                (directory := work_directory / str(index)).mkdir(exist_ok=True)
                for name, rate in measure(
                    case, partial(run_command, programs, directory), directory
                ).items():
                    rates = best.setdefault(name, [0, 0])
                    rates[index] = max(rates[index], rate)
        for name, (this, other) in best.items():
            print_row(case[:-1], name, f"{this:.3g}", f"{other:.3g}", f"{this / other:.2f}")
    os.sched_setaffinity(0, cores)
    return True


def compare_cold_runs(other_programs: Path, work_directory: Path, *names: str) -> bool:
    """Time a whole `run` of each config in both installations, from an empty compilation cache."""
    print_row("config", "this (s)", "other (s)", "ratio", "this ESS", "other ESS", "CPU ratio")
    is_passed = True
    for name in names or COLD_CONFIGS:
        measurements = []
        for programs in (BIN_DIRECTORY, other_programs):
            directory = Path(tempfile.mkdtemp(dir=work_directory))
            arguments = CONFIG_DIRECTORY / f"{name}.toml", "--out", directory / "run"
            start = os.times()
            result = run_command(programs, directory, "run", *arguments, "--set=seed=1")
            *_, user, system, wall = np.subtract(os.times(), start)
            measurements.append((wall, user + system, result["ess"]))
        (seconds, cpu_seconds, ess), (other_seconds, other_cpu_seconds, other_ess) = measurements
        ratio = seconds / other_seconds
        print_row(
            name,
            *(f"{value:.1f}" for value in (seconds, other_seconds)),
            f"{ratio:.2f}",
            *(f"{value:.4f}" for value in (ess, other_ess)),
            f"{cpu_seconds / other_cpu_seconds:.2f}",
        )
        is_passed &= ratio <= MAX_COLD_TIME_RATIO and (ess >= MIN_ESS or other_ess < MIN_ESS)
    return is_passed


def compare_ranks(_: Path, work_directory: Path, *names: str) -> bool:
    """Time this installation's steady training on default settings, under each launcher."""
    print_row("ms per step", *LAUNCHERS, "gain of two ranks")
    is_passed = True
    for name in names or RANK_CONFIGS:
        step_seconds = []
        for launcher in LAUNCHERS.values():
            directory = Path(tempfile.mkdtemp(dir=work_directory), "run")
            run_cli(
                "train", CONFIG_DIRECTORY / f"{name}.toml", "--out", directory, launcher=launcher
            )
            history = np.genfromtxt(directory / "history.csv", delimiter=",", names=True)[1:]
            step_seconds.append(np.median(np.diff(history["seconds"]) / np.diff(history["step"])))
        gain = step_seconds[0] / step_seconds[1]
        print_row(name, *(f"{1e3 * seconds:.2f}" for seconds in step_seconds), f"{gain:.2f}")
        is_passed &= gain >= 1
    return is_passed


PARTS: dict[str, Callable[..., bool]] = {
    "rates": compare_rates,
    "cold": compare_cold_runs,
    "ranks": compare_ranks,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        outcomes = [
            PARTS[part](Path(sys.argv[1]), Path(path), *sys.argv[3:])
            for part in sys.argv[2:3] or PARTS
        ]
    sys.exit(not all(outcomes))
