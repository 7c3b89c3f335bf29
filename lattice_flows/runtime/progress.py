"""Progress on standard error, from rank 0: a bar on a terminal, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

from lattice_flows.runtime.launcher import is_root_rank

_SECONDS_BETWEEN_LINES = 15


def log_message(message: str) -> None:
    """Print `message` to standard error, on rank 0 only."""
    if is_root_rank():
        print(message, file=sys.stderr, flush=True)


def align_columns(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as lines of left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextlib.contextmanager
def track_progress(
    label: str, completed_count: int, total_count: int
) -> Iterator[Callable[[int, str], None]]:
    """Display progress under `label`, from `completed_count` to `total_count`.

    Yields a function that takes the new completed count and a status text.
    """
    if not (is_root_rank() and sys.stderr.isatty()):
        yield _ProgressLogger(label, total_count)
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (
        label,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "{task.description}",
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=total_count, completed=completed_count)
        yield lambda completed_count, status_text: bar.update(
            task, completed=completed_count, description=status_text
        )


class _ProgressLogger:
    def __init__(self, label: str, total_count: int) -> None:
        self._label, self._total_count = label, total_count
        self._previous_update: tuple[float, int] | None = None

    def __call__(self, completed_count: int, status_text: str) -> None:
        now, remaining_text = time.monotonic(), ""
        if self._previous_update and completed_count < self._total_count:
            previous_time, previous_count = self._previous_update
            if now - previous_time < _SECONDS_BETWEEN_LINES or completed_count == previous_count:
                return
            remaining_seconds = (
                (self._total_count - completed_count)
                * (now - previous_time)
                / (completed_count - previous_count)
            )
            remaining_text = f"  {timedelta(seconds=round(remaining_seconds))} left"
        self._previous_update = now, completed_count
        log_message(
            f"{self._label} {completed_count}/{self._total_count}  {status_text}{remaining_text}"
        )
