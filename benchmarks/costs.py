"""The cost of a command: of start-up, and against the volume and the count.

Name the parts to run; by default, all of them. `independent` compares the cost of an independent
sample with the heat bath's.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import psutil

import lattice_flows
from benchmarks.commands import (
    COMMAND,
    CONFIG_DIRECTORY,
    format_overrides,
    print_row,
    run_cli,
    write_config,
)
from benchmarks.heatbath import measure_link_update_rate
from gauge.heatbath import HeatBath
from lattice_flows import Options, Result
from lattice_flows.config.heatbath import HeatBathConfig
from lattice_flows.config.theory import Theory
from lattice_flows.runtime.malloc_tuning import tune_malloc
from lattice_flows.sampling.ensemble_writer import EnsembleWriter
from lattice_flows.targets.builders import build_action

# β, and the numbers of sites that take about two seconds to sample on 16² and on a large lattice.
THEORIES = {"u1": (7, 2e7, 5e7), "su2": (2.7, 1.6e7, 1.6e7)}
THEORIES |= {"su3-diag": (6, 1.2e7, 2.5e7), "su3": (6, 5e6, 5e6)}
BYTES_PER_SITE = {"u1": 16, "su2": 128, "su3-diag": 32, "su3": 288}
COMPARISON_BETAS = {"u1": (2, 4, 5, 6, 7), "su2": (2.7, 6), "su3-diag": (6,), "su3": (6, 12)}
BETAS_4D = {"u1": 0.9, "su2": 2.3, "su3-diag": 1.5, "su3": 6}
FREQUENT_SAVES = Options(save_seconds=0.2)


def train_default_model(work_directory: Path, group: str, beta: float | None = None) -> Path:
    """Train a default model on 16² unless it exists, and return its run directory."""
    config = write_config(work_directory, group, (16, 16), beta or THEORIES[group][0])
    if not (run_directory := work_directory / config.stem).joinpath("model.h5").exists():
        lattice_flows.train(config, run_directory)
    return run_directory


def time_steady_sampling(
    run_directory: Path, overrides: dict[str, object], options: Options
) -> tuple[np.ndarray, Result]:
    """Return wall and processor seconds per proposal, without the first two and last blocks."""
    timestamps = []
    write_block = EnsembleWriter.write_block
    output_directory = run_directory.parent / "out"

    def write_timed_block(writer: EnsembleWriter, *block: object, **attributes: float) -> None:
        write_block(writer, *block, **attributes)
        timestamps.append((writer.step_count, time.monotonic(), time.process_time()))

    with mock.patch.object(EnsembleWriter, "write_block", write_timed_block):
        lattice_flows.sample(run_directory, output_directory, overrides, options)
    result = lattice_flows.analyze(output_directory)
    shutil.rmtree(output_directory)
    step_count, *seconds = np.subtract(timestamps[-2], timestamps[1])
    return np.array(seconds) / step_count, result


def measure_site_nanoseconds(work_directory: Path, group: str, extent: int) -> np.ndarray:
    """Return the wall and processor nanoseconds per site, with no links stored."""
    count = int(THEORIES[group][1 + (extent > 16)] / extent**2)
    overrides = {"theory.lattice": [extent] * 2, "sample.count": count, "sample.save_every": 0}
    run_directory = train_default_model(work_directory, group)
    return 1e9 * time_steady_sampling(run_directory, overrides, FREQUENT_SAVES)[0] / extent**2


def time_until_output(text: str, *arguments: object) -> str:
    """Return "wall (processor)" seconds from the command's start until it prints `text`."""
    command_line, start_time = [COMMAND, *map(str, arguments)], time.monotonic()
    with psutil.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        timings = [
            f"{time.monotonic() - start_time:.2f} ({sum(process.cpu_times()[:2]):.2f})"
            for line in process.stdout
            if text.encode() in line
        ]
    return timings[0]


def benchmark_start_up(work_directory: Path) -> None:
    """Print the time to `--help`, to a config error and to the first proposals."""
    print_row("--help", time_until_output("Usage", "--help"))
    invalid_arguments = (
        "run",
        CONFIG_DIRECTORY / "su2.toml",
        "--out",
        work_directory / "out",
        "--set=theory.beta=-1",
    )
    print_row("a config error", time_until_output("theory.beta", *invalid_arguments))
    print_row("seconds to the first proposals", "run, with a raised count", "sample --out")
    for group, (beta, *_) in THEORIES.items():
        config = write_config(work_directory, group, (16, 16), beta)
        first_run = work_directory / "first"
        run_cli(
            "sample",
            train_default_model(work_directory, group),
            "--out",
            first_run,
            "--set=sample.count=100",
        )
        command_lines = (
            ("run", config, "--out", first_run),
            ("sample", first_run, "--out", work_directory / "out"),
        )
        print_row(
            group,
            *(
                time_until_output("accept", *line, "--set=sample.count=4000")
                for line in command_lines
            ),
        )
        for directory in (first_run, work_directory / "out"):
            shutil.rmtree(directory)


def benchmark_volume_scaling(work_directory: Path) -> None:
    """Print the processor time per site on a small and a large lattice."""
    print_row("processor ns per site", "small", "large", "growth")
    for group in THEORIES:
        small, large = (
            measure_site_nanoseconds(work_directory, group, extent)[1] for extent in (16, 512)
        )
        print_row(
            f"{group} flow, 16² and 512²", f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}"
        )
    for group, beta in BETAS_4D.items():
        small, large = (
            1e9 * measure_sweep_seconds(group, beta, (extent,) * 4) / extent**4
            for extent in (8, 16)
        )
        print_row(
            f"{group} sweep, 8⁴ and 16⁴", f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}"
        )


def measure_sweep_seconds(group: str, beta: float, lattice: tuple[int, ...]) -> float:
    """Return the processor time per sweep and chain, with the default number of chains."""
    theory = Theory(group=group, lattice=lattice, beta=beta)
    with jax.enable_x64(True):
        heatbath = HeatBath(build_action(theory))
        return heatbath.updates_per_sweep / measure_link_update_rate(
            heatbath, HeatBathConfig().resolve_chain_count(theory)
        )


def benchmark_memory(work_directory: Path) -> None:
    """Print the peak memory of `sample` at one count and at ten times that count."""
    print_row("peak memory (GB)", "count", "at count", "at 10 × count")
    cases = ("su2", 16, 1, 25_000), ("u1", 2, 100, 2_500_000)
    for group, extent, save_every, count in (case for case in cases if case[0] in THEORIES):
        overrides = format_overrides(
            {"theory.lattice": [extent] * 2, "sample.save_every": save_every}
        )
        arguments = (
            "sample",
            train_default_model(work_directory, group),
            "--out",
            work_directory / "out",
            *overrides,
        )
        peaks = []
        # The first call fills the compilation cache.
        for each in (1, count, 10 * count):
            peaks.append(f"{run_cli(*arguments, f'--set=sample.count={each}').peak_gigabytes:.2f}")
            shutil.rmtree(work_directory / "out")
        print_row(f"{group} {extent}², save_every = {save_every}", count, *peaks[1:])


def benchmark_independent_samples(work_directory: Path) -> None:
    """Print the cost of an independent sample, 2 τ_int steps, for the flow and the heat bath."""
    print_row("16²", "ESS", "µs per proposal", "µs per sweep", "sweeps per effective sample")
    print_row(
        "", "observable", "τ_int, flow", "heat bath", "µs per independent sample, flow", "bath"
    )
    for group, betas in COMPARISON_BETAS.items():
        sweep_microseconds = 1e6 * measure_sweep_seconds(group, THEORIES[group][0], (16, 16))
        for beta in betas:
            overrides = {"sample.count": int(THEORIES[group][1] / 16**2)}
            seconds, flow_result = time_steady_sampling(
                train_default_model(work_directory, group, beta), overrides, FREQUENT_SAVES
            )
            proposal_microseconds = 1e6 * seconds[1]
            times = (
                f"{proposal_microseconds:.0f}",
                f"{sweep_microseconds:.0f}",
                f"{proposal_microseconds / flow_result.ess / sweep_microseconds:.2f}",
            )
            print_row(f"{group}, β = {beta}", f"{flow_result.ess:.3f}", *times)
            for name, mean in run_long_chains(work_directory, group, beta).items():
                taus = flow_result.observables[name].tau_int, mean.tau_int
                cells = [
                    f"{each:.3g}"
                    for each in (
                        *taus,
                        2 * taus[0] * proposal_microseconds,
                        2 * taus[1] * sweep_microseconds,
                    )
                ]
                if mean.frozen:
                    cells[1::2] = "frozen", "frozen"
                print_row("", name, *cells)


def run_long_chains(work_directory: Path, group: str, beta: float) -> dict:
    """Return the heat bath's means. It has few chains, so that a long τ_int is resolved."""
    if group == "su3-diag":
        return {}
    overrides = {"heatbath.chains": 8, "heatbath.thermalisation": 100, "sample.save_every": 0}
    overrides["sample.count"] = {"u1": 64_000, "su2": 8000, "su3": 4000}[group]
    result = lattice_flows.heatbath(
        write_config(work_directory, group, (16, 16), beta), work_directory / "out", overrides
    )
    shutil.rmtree(work_directory / "out")
    if not result.trusted:
        print_row("", "the heat bath is untrusted", " ".join(result.doubts))
    names = ("plaquette", "topological_charge")
    return {name: mean for name, mean in result.observables.items() if name in names}


PARTS = {
    "start": benchmark_start_up,
    "volume": benchmark_volume_scaling,
    "memory": benchmark_memory,
    "independent": benchmark_independent_samples,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--work", type=Path, help="a directory that keeps the trained models")
    parser.add_argument("--group", action="append", help="only this group; may be repeated")
    arguments = parser.parse_args()
    for table in (THEORIES, COMPARISON_BETAS, BETAS_4D):
        for name in table.keys() - set(arguments.group or table):
            del table[name]
    # The command line does the same, before JAX starts its threads.
    with tune_malloc(), tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts or PARTS:
            PARTS[part](arguments.work or Path(scratch))
