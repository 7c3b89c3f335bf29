"""The cost and the robustness of `scan`, and the speed of `status`.

Run from the repository's root: python -m benchmarks.scans [cost|kills|tasks|status]...
It exits non-zero if a limit is exceeded or an ensemble differs.
"""

import contextlib
import json
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import lattice_flows
from lattice_flows.storage.index import MAX_FILE_COUNT
from tests.cluster import RunningJob, build_launcher_command
from tests.helpers import create_stopping_options, read_datasets, run_command

MAX_COST_RATIO = 3
KILL_COUNT = 50
RUN_COUNT, MAX_STATUS_SECONDS = 500, 2
COST_THEORIES = {"u1": np.linspace(1, 4.5, 8), "su2": np.linspace(1.5, 5, 8)}
THEORY_TOML = '[theory]\ngroup = "{}"\nlattice = [8, 8]\nbeta = {}\n'
SCAN_TOML = THEORY_TOML.format("u1", 1) + (
    '[train]\nsteps = 300\n[sample]\ncount = 60000\n[scan]\n"theory.beta" = [1.0, 1.5, 2.0]\n'
)
# Training on another number of devices would change the order of a sum.
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}


class Timing(NamedTuple):
    """A command's JSON output, and its wall and CPU time in seconds."""

    output: Any
    wall_seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.wall_seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU)"


def time_command(*arguments: object, environment: dict[str, str], rank_count: int = 1) -> Timing:
    """Run `lattice-flows` with `arguments` and --json, and require exit code 0."""
    start_usage, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    launcher = build_launcher_command(rank_count)
    process = run_command(*arguments, "--json", launcher=launcher, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(start_usage[:2])
    return Timing(json.loads(process.stdout), time.monotonic() - start_time, cpu_seconds)


def measure_cost(work_directory: Path) -> None:
    """Compare a cold scan of eight couplings with a cold run at the fourth."""
    ratios = []
    for group, betas in COST_THEORIES.items():
        (config := work_directory / "config.toml").write_text(THEORY_TOML.format(group, betas[3]))
        run, scan = (
            time_command(
                *(command, config, "--out", work_directory / f"{group}-{command}", *options),
                environment={"JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=work_directory)},
            )
            for command, *options in (["run"], ["scan", f"--set=scan.theory.beta={betas.tolist()}"])
        )
        ratios.append(scan.wall_seconds / run.wall_seconds)
        print(
            f"{group}: run {run}, ESS {run.output['ess']:.4f}; scan {scan}, lowest ESS "
            f"{min(point['ess'] for point in scan.output):.4f}; ratio {ratios[-1]:.2f}",
            flush=True,
        )
    assert max(ratios) <= MAX_COST_RATIO


def read_scan(path: Path) -> list[Any]:
    """Return the table without its times and paths, the CSV's estimates, and all datasets."""
    rows = json.loads((path / "results.json").read_text())
    datasets = [read_datasets(row.pop("run_directory")) for row in rows]
    csv_text = (path / "results.csv").read_text().replace(str(path), "")
    return [[row | {"seconds": None} for row in rows], csv_text, datasets]


def run_reference_scan(work_directory: Path) -> tuple[tuple[object, ...], list[Any]]:
    """Return a scan's arguments up to --out, and `read_scan` of an uninterrupted one."""
    (config := work_directory / "scan.toml").write_text(SCAN_TOML)
    arguments = "scan", config, "--save-seconds=0.05", "--out"
    time_command(*arguments, work_directory / "reference", environment=ONE_DEVICE)
    return arguments, read_scan(work_directory / "reference")


def check_kills(work_directory: Path) -> None:
    """Kill a scan shortly after a random line of its log, and compare each finished one."""
    arguments, expected = run_reference_scan(work_directory)
    path, log, rng = work_directory / "killed", work_directory / "log", random.Random(0)
    kill_count, scan_count, is_sampled = 0, 0, False
    while kill_count < KILL_COUNT or path.exists():
        may_finish = is_sampled or kill_count >= KILL_COUNT
        line_count = sys.maxsize if may_finish else rng.randint(1, 16)
        with RunningJob(1, *arguments, path, log=log, environment=ONE_DEVICE) as job:
            while job.process.poll() is None and job.log.count("\n") < line_count:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.5))
            exit_code = job.process.poll()
        if exit_code is None:
            kill_count += 1
            statuses = lattice_flows.get_status(path)
            assert not any(run["is_running"] for run in statuses)
            is_sampled = sum(run["is_complete"] for run in statuses) == len(expected[0])
        else:
            assert exit_code == 0, job.log
            np.testing.assert_equal(read_scan(path), expected)
            shutil.rmtree(path)
            scan_count, is_sampled = scan_count + 1, False
    print(f"{kill_count} kills over {scan_count} scans, each equal to an uninterrupted one")


def check_tasks(work_directory: Path) -> None:
    """Start two array tasks for every point at once; then run the scan on two ranks."""
    arguments, expected = run_reference_scan(work_directory)
    path, point_count = work_directory / "tasks", len(expected[0])
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(
                RunningJob(
                    *(1, *arguments, path, f"--index={task_index % point_count}"),
                    log=work_directory / f"log-{task_index}",
                    environment=ONE_DEVICE,
                )
            )
            for task_index in range(2 * point_count)
        ]
        exit_codes = [job.process.wait() for job in jobs]
    for job, exit_code in zip(jobs, exit_codes, strict=True):
        assert exit_code == (2 if "Another job" in job.log else 0), job.log
    for index in range(point_count):
        assert sum("\nsample " in job.log for job in jobs[index::point_count]) == 1
    np.testing.assert_equal(read_scan(path), expected)
    print(f"{len(jobs)} tasks sampled each of {point_count} points once; exit codes {exit_codes}")
    time_command(*arguments, work_directory / "ranks", environment=ONE_DEVICE, rank_count=2)
    np.testing.assert_equal(read_scan(work_directory / "ranks"), expected)
    print("Two ranks give the ensembles of one process")


def measure_status(work_directory: Path) -> None:
    """Time `status` on copies of finished, stopped, untrained and many-block runs."""
    theory = {"theory": {"group": "u1", "lattice": [4, 4], "beta": 1.0}}
    finished, stopped, untrained, large = sources = [work_directory / name for name in "abcd"]
    lattice_flows.run(theory, finished, {"train.steps": 0, "sample.target_error": 0.1})
    with contextlib.suppress(lattice_flows.Stopped):
        lattice_flows.heatbath(theory, stopped, {"sample.count": 10**7}, create_stopping_options(5))
    with contextlib.suppress(lattice_flows.Stopped):
        lattice_flows.run(theory, untrained, options=create_stopping_options(0))
    # The time depends on a run's size only through its file count, and this is the maximum.
    with mock.patch("lattice_flows.sampling.ensemble_writer._BLOCK_STEPS", 128):
        lattice_flows.heatbath(theory, large, {"sample.count": 128 * MAX_FILE_COUNT})
    assert len(list(large.glob("blocks/*.h5"))) == MAX_FILE_COUNT
    wall_times = []
    for label, runs in (("mixed", sources), (f"{MAX_FILE_COUNT} blocks each", [large])):
        for index in range(RUN_COUNT):
            path = work_directory / label / f"group-{index % 10}" / str(index)
            shutil.copytree(runs[index % len(runs)], path, copy_function=os.link)
        timing = time_command("status", work_directory / label, environment={})
        complete_count = sum(run["is_complete"] for run in timing.output)
        print(f"status of {len(timing.output)} runs, {label}, {complete_count} complete: {timing}")
        assert len(timing.output) == RUN_COUNT
        wall_times.append(timing.wall_seconds)
    assert max(wall_times) <= MAX_STATUS_SECONDS


CHECKS = {
    "cost": measure_cost,
    "kills": check_kills,
    "tasks": check_tasks,
    "status": measure_status,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        with tempfile.TemporaryDirectory() as directory:
            CHECKS[name](Path(directory))
