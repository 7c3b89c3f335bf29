"""Runs commands or Python calls in this process, and prints a timing breakdown of each.

Its argument is JSON: a list of command lines, or of `[command, *Python arguments]`. A process
runs only one command line, as for a user. With `--json`, its output is included.
"""

import contextlib
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

FUNCTION_NAMES = {
    "hmc": "run_hmc",
    "scan": "run_scan",
    "pressure": "compute_pressure",
    "import": "import_configurations",
    "status": "get_status",
    "fit": "fit_density",
    "reweight --peak": "find_peaks",
}
"""The commands whose Python function has another name."""

Span = tuple[float, float]

compilation_spans: list[Span] = []
write_spans: list[Span] = []


def compute_union_length(spans: list[Span]) -> float:
    """Return the length of the union of `spans`, which overlap because tracing nests."""
    total, covered_until = 0.0, 0.0
    for start, stop in sorted(spans):
        total = total + max(stop - max(start, covered_until), 0)
        covered_until = max(stop, covered_until)
    return total


def install_timers() -> None:
    """Record compilation and write spans. Call it before importing any module that writes."""
    import jax.monitoring

    from lattice_flows.storage import atomic_files

    create_atomic_file = atomic_files.create_atomic_file

    @contextlib.contextmanager
    def create_timed_file(path: Path) -> Iterator[object]:
        start_time = time.time()
        with create_atomic_file(path) as file:
            yield file
        write_spans.append((start_time, time.time()))

    def record_compilation(event: str, start: float, stop: float, **_: object) -> None:
        if "/compile/" in event:
            compilation_spans.append((start, stop))

    atomic_files.create_atomic_file = create_timed_file
    jax.monitoring.register_event_time_span_listener(record_compilation)


def main() -> None:
    report_file, start_time = os.fdopen(os.dup(1), "w"), psutil.Process().create_time()
    output_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
    os.dup2(output_file.fileno(), 1)
    install_timers()
    import lattice_flows
    from lattice_flows.cli import app

    for name, *arguments in json.loads(sys.argv[2]):
        function = getattr(lattice_flows, FUNCTION_NAMES.get(name, name))
        call_start_time = time.time()
        if sys.argv[1] == "command":
            app([name, *arguments], standalone_mode=False)
        else:
            function(*arguments)
        total, compilation = time.time() - call_start_time, compute_union_length(compilation_spans)
        times = {
            "start_up": call_start_time - start_time,
            "compilation": compilation,
            "steady": total - compilation,
            "writing": compute_union_length(write_spans),
            "peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        }
        if "--json" in arguments:
            sys.stdout.flush()
            output_file.seek(0)
            times["output"] = json.load(output_file)
        print(json.dumps(times), file=report_file, flush=True)
        compilation_spans.clear()
        write_spans.clear()
        start_time = time.time()


if __name__ == "__main__":
    main()
