"""Sampling that stores every configuration, beside another installation, on all cores.

    python -m benchmarks.storing OTHER_ENVIRONMENT/bin

The two alternate, and write under TMPDIR. Each figure is the best steady rate of its trials,
without the first block. It exits with an error if this installation is the slower.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import h5py

from benchmarks.commands import BIN_DIRECTORY, format_overrides, print_row, write_config
from benchmarks.comparison import run_command

TRIAL_COUNT = 3
# group, β, proposals
CASES = [("u1", 7, 200_000), ("su2", 2.7, 50_000), ("su3-diag", 6, 120_000), ("su3", 6, 20_000)]


def measure_storing_rate(programs: Path, directory: Path, case: tuple[str, float, int]) -> float:
    """Return the stored configurations per second, for the installation in `programs`."""
    group, beta, count = case
    model, output = directory / group, directory / "out"
    if not model.exists():
        directory.mkdir(exist_ok=True)
        config = write_config(directory, group, (16, 16), beta)
        run_command(programs, directory, "train", config, "--out", model, "--set=train.steps=300")
    overrides = format_overrides({"sample.count": count, "sample.save_every": 1})
    run_command(programs, directory, "sample", model, "--out", output, *overrides)
    row_count = seconds = 0
    for path in sorted(output.glob("blocks/*"))[1:]:
        with h5py.File(path) as file:
            row_count += len(file["chain/proposal"])
            seconds += file.attrs["seconds"]
    shutil.rmtree(output)
    return row_count / seconds


def main(other_programs: Path, work_directory: Path) -> None:
    print_row("16², stored configurations/s", "this", "other", "ratio")
    ratios = []
    for case in CASES:
        trials = [
            [
                measure_storing_rate(programs, work_directory / str(index), case)
                for index, programs in enumerate((BIN_DIRECTORY, other_programs))
            ]
            for _ in range(TRIAL_COUNT)
        ]
        this, other = map(max, zip(*trials, strict=True))
        ratios.append(this / other)
        print_row(case[0], f"{this:.3g}", f"{other:.3g}", f"{ratios[-1]:.2f}")
    if min(ratios) < 1:
        raise SystemExit("This installation stores more slowly.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        main(Path(sys.argv[1]), Path(path))
