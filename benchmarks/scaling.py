"""Steady speed on one core, on two one-core ranks and in one process, and what limits it."""

import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import lattice_flows
from benchmarks.commands import (
    BIN_DIRECTORY,
    format_overrides,
    measure_sampling_rate,
    print_row,
    run_cli,
    write_config,
)
from lattice_flows.sampling.proposal_generator import ProposalGenerator
from lattice_flows.training.model_checkpoint import ModelCheckpoint

LAYOUTS = {
    "1 core": ("taskset", "-c", "0"),
    "2 ranks": (str(BIN_DIRECTORY / "mpiexec"), "-n", "2", "-bind-to", "core"),
    "1 process, 2 cores": (),
}
THEORIES = [
    ("u1", 7, 400_000),
    ("su2", 2.7, 250_000),
    ("su3-diag", 6, 200_000),
    ("su3", 6, 100_000),
]


def measure_step_seconds(
    config: Path, output_directory: Path, batch_size: int, launcher: tuple[str, ...]
) -> float:
    """Return the median wall time of a training step of `batch_size` samples."""
    overrides = format_overrides({"train.steps": 200_000 // batch_size, "train.batch": batch_size})
    run_cli("train", config, "--out", output_directory, *overrides, launcher=launcher)
    history = np.genfromtxt(output_directory / "history.csv", delimiter=",", names=True)[1:]
    return float(np.median(np.diff(history["seconds"]) / np.diff(history["step"])))


def measure_serial_nanoseconds(run_directory: Path, output_directory: Path) -> np.ndarray:
    """Return the sampling thread's processor time and the wall time per proposal.

    The flow is mocked, so the first is the serial work, and the second includes the wait for the
    writer's thread and the disk.
    """
    count, rng = 20_000_000, np.random.default_rng(0)

    def generate_random_tables(
        generator: ProposalGenerator, seed: int, start_indices: range
    ) -> itertools.repeat:
        return itertools.repeat(-rng.random((6, generator.batch_size)), len(start_indices))

    with (
        mock.patch.object(ProposalGenerator, "generate_tables", generate_random_tables),
        mock.patch("lattice_flows.sampling.proposal_generator._CPU_BATCH_WORK", 1 << 22),
    ):
        start_times = np.array([time.thread_time(), time.monotonic()])
        lattice_flows.sample(
            run_directory, output_directory, {"sample.count": count, "sample.save_every": 0}
        )
    return 1e9 * ([time.thread_time(), time.monotonic()] - start_times) / count


def main(work_directory: Path) -> None:
    print_row("16², no links stored", *LAYOUTS, "2 ranks / 1 core")
    for group, beta, count in THEORIES:
        config = write_config(work_directory, group, (16, 16), beta)
        run_directory = work_directory / group
        run_cli("train", config, "--out", run_directory, "--set=train.steps=1")
        rates = [
            measure_sampling_rate(run_directory, run_directory / name, count, launcher)
            for name, launcher in LAYOUTS.items()
        ]
        print_row(
            f"{group}, proposals/s",
            *(f"{rate:,.0f}" for rate in rates),
            f"{rates[1] / rates[0]:.2f}",
        )
    for batch_size in (256, 2048):
        times = [
            measure_step_seconds(
                config, run_directory / f"{name} {batch_size}", batch_size, launcher
            )
            for name, launcher in LAYOUTS.items()
        ]
        print_row(
            f"su3, ms per step of {batch_size}",
            *(f"{1e3 * seconds:.1f}" for seconds in times),
            f"{times[0] / times[1]:.2f}",
        )

    for group in ("u1", "su3"):
        weights = ModelCheckpoint.from_file(work_directory / group / "model.h5").weights
        size = sum(values.nbytes for name, values in weights.items() if "conditioner" in name)
        print(f"{group}: a training step sums {size / 1e3:.0f} kB over the devices")
    serial, wall = measure_serial_nanoseconds(work_directory / "u1", work_directory / "serial")
    print(f"u1: {serial:.0f} ns of serial work per proposal, and {wall:.0f} ns with the writing")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
