"""The SU(3) heat bath through the command, beside MILC's su3_ora, in link updates per second.

    python -m benchmarks.milc SU3_ORA_FLOAT32 SU3_ORA_FLOAT64

Both make four over-relaxation passes to one of heat bath at β = 6, and measure the plaquette after
every sweep. They alternate, and each figure is the best of its trials. MILC runs on each core at
once. It exits with an error if ours is below twice MILC's rate per core with the default chains,
or below MILC's with one chain.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import format_overrides, print_row, run_cli, write_config

TRIAL_COUNT = 2
PRECISIONS = "float32", "float64"
SWEEP_COUNTS = {8: 24, 16: 2}
"""By extent."""
PASSES_PER_SWEEP, DEFAULT_CHAIN_COUNT = 5, 8
MILC_INPUT = """prompt 0
nx {0} ny {0} nz {0} nt {0} iseed 1
warms 0 trajecs {1} traj_between_meas 1 beta 6.0 steps_per_trajectory 4 qhb_steps 1
fresh no_gauge_fix forget
"""


def measure_milc_rate(program: str, extent: int, directory: Path, process_count: int) -> float:
    """Return the mean rate of `process_count` simultaneous processes."""
    sweep_count = SWEEP_COUNTS[extent]
    (path := directory / "milc.txt").write_text(MILC_INPUT.format(extent, sweep_count))
    processes = [
        subprocess.Popen([program, path], stdout=subprocess.PIPE, text=True)
        for _ in range(process_count)
    ]
    seconds = sum(
        float(re.findall(r"^Time = (\S+)", process.communicate()[0], re.M)[0])
        for process in processes
    )
    return process_count * 4 * extent**4 * PASSES_PER_SWEEP * sweep_count / seconds


def measure_our_rate(precision: str, extent: int, directory: Path, chain_count: int) -> float:
    """Return the command's `link_updates_per_second`."""
    overrides = {"heatbath.precision": precision, "heatbath.thermalisation": 0}
    overrides |= {"sample.count": chain_count * SWEEP_COUNTS[extent], "sample.save_every": 0}
    if chain_count != DEFAULT_CHAIN_COUNT:
        overrides |= {"heatbath.chains": chain_count, "heatbath.start": "cold"}
    config = write_config(directory, "su3", (extent,) * 4, 6.0)
    arguments = config, "--out", tempfile.mkdtemp(dir=directory), *format_overrides(overrides)
    result = run_cli("heatbath", *arguments).output
    if result["chains"] != chain_count:
        raise SystemExit(f"expected {chain_count} chains, got {result['chains']}")
    return result["link_updates_per_second"]


def main(programs: list[str], directory: Path) -> None:
    print_row("lattice", "precision", "chains", "cores", "ours per core", "MILC", "ratio")
    has_failed = False
    for extent in SWEEP_COUNTS:
        for precision, program in zip(PRECISIONS, programs, strict=True):
            for chain_count, min_ratio in ((DEFAULT_CHAIN_COUNT, 2), (1, 1)):
                core_count = min(chain_count, len(os.sched_getaffinity(0)))
                trials = [
                    (
                        measure_our_rate(precision, extent, directory, chain_count) / core_count,
                        measure_milc_rate(program, extent, directory, core_count),
                    )
                    for _ in range(TRIAL_COUNT)
                ]
                ours, theirs = map(max, zip(*trials, strict=True))
                rates = f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.2f}"
                print_row(f"{extent}⁴", precision, chain_count, core_count, *rates)
                has_failed |= ours < min_ratio * theirs
    if has_failed:
        raise SystemExit("A ratio is below its minimum.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1:], Path(name))
