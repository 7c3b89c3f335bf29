"""Runs the commands and the fit of the tutorial on the SU(2) deconfinement transition.

The exit status is 1 if a peak is untrusted, if β_c is 4σ from its reference or its error exceeds
0.005, or if the commands take 20 minutes. An argument names a directory in which to keep the files.
"""

import contextlib
import math
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.commands import COMMAND, CONFIG_DIRECTORY, print_row

TUTORIAL = CONFIG_DIRECTORY.parent / "docs" / "tutorials" / "deconfinement.md"
# Fingberg, Heller and Karsch, hep-lat/9208012.
REFERENCE_BETA, REFERENCE_ERROR = 1.8800, 0.0030
MAX_ERROR, MAX_SECONDS = 0.005, 20 * 60


def extract_code(language: str) -> str:
    """Return the tutorial's code blocks in `language`, joined."""
    return "".join(re.findall(rf"```{language}\n(.*?)```", TUTORIAL.read_text(), re.S))


def run_benchmark() -> bool:
    """Follow the tutorial in the current directory; return whether all requirements hold."""
    start_time, names = time.monotonic(), dict[str, Any]()
    for line in extract_code("sh").splitlines():
        _, *arguments = shlex.split(line)
        arguments = [each.replace("configs/", f"{CONFIG_DIRECTORY}/") for each in arguments]
        if subprocess.run([COMMAND, *arguments], check=False).returncode:
            return False
    exec(extract_code("python"), names)
    seconds = time.monotonic() - start_time
    cpu_seconds = time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    beta, error = names["beta_c"], names["beta_c_error"]
    pull = (beta - REFERENCE_BETA) / math.hypot(error, REFERENCE_ERROR)
    print_row("β_c", "Error", "Pull", "Wall time, s", "Processor time, s")
    print_row(f"{beta:.4f}", f"{error:.4f}", f"{pull:+.1f}", round(seconds), round(cpu_seconds))
    return abs(pull) < 4 and error <= MAX_ERROR and seconds < MAX_SECONDS


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(sys.argv[1] if sys.argv[1:] else temporary_directory),
    ):
        sys.exit(0 if run_benchmark() else 1)
