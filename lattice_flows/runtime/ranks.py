"""The processes of one job. A single process needs no MPI library."""

import contextlib
import fcntl
import functools
import os
import socket
import stat
import sys
import termios
import time
from collections.abc import Callable, Iterator
from typing import Any

from lattice_flows.errors import InputError, LatticeFlowsError
from lattice_flows.runtime.launcher import get_launch_info

_DRAIN_TIMEOUT_SECONDS, _POLL_SECONDS = 10, 0.01
# A launcher with several hops may forward an abort and the output by different routes.
_FORWARDING_SECONDS = 0.5


class Ranks:
    """Collective operations on an MPI `communicator`, or on a single process if it is None."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.rank: int = communicator.rank if communicator else 0
        self.size: int = communicator.size if communicator else 1

    @contextlib.contextmanager
    def isolate_rank(self) -> Iterator[None]:
        """Act as a single process inside the context, so that each rank can run its own jobs."""
        state = self._communicator, self.rank, self.size
        self._communicator, self.rank, self.size = None, 0, 1
        try:
            yield
        finally:
            self._communicator, self.rank, self.size = state

    def gather_values[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order, on every rank (MPI allgather)."""
        return self._communicator.allgather(value) if self._communicator else [value]

    def exchange_values[T](self, outgoing: list[T]) -> list[T]:
        """Send `outgoing[i]` to rank i, and return the values received, by rank (MPI alltoall)."""
        return self._communicator.alltoall(outgoing) if self._communicator else outgoing

    def run_on_root_rank[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function` on rank 0; return its result, or raise its `InputError`, on all ranks."""
        if not self._communicator:
            return function(*args, **kwargs)
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = function(*args, **kwargs)
            except InputError as input_error:
                outcome = input_error
        outcome = self._communicator.bcast(outcome)
        if isinstance(outcome, LatticeFlowsError):
            raise outcome
        return outcome

    def run_on_all_ranks[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function` on every rank; if any raises `InputError`, raise it on all ranks."""
        outcome: Any
        try:
            outcome = function(*args, **kwargs)
        except InputError as input_error:
            outcome = input_error
        for rank_error in self.gather_values(outcome if isinstance(outcome, InputError) else None):
            if rank_error:
                raise rank_error
        return outcome

    def abort_job(self, cause: str, exit_code: int) -> None:
        """Print `cause` and terminate all ranks with `exit_code`; otherwise they would deadlock."""
        print(f"Rank {self.rank} on {socket.gethostname()}: {cause}", file=sys.stderr, flush=True)
        _wait_until_stderr_is_read()
        time.sleep(_FORWARDING_SECONDS)
        self._communicator.Abort(exit_code)


def _wait_until_stderr_is_read() -> None:
    """If standard error is a pipe, wait until it is empty, for up to `_DRAIN_TIMEOUT_SECONDS`.

    MPICH's mpiexec exits as soon as it receives an abort. Its proxy forwards output and aborts in
    the order in which it reads them, so output that is still in the pipe would be lost.
    """
    deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
    with contextlib.suppress(OSError):
        descriptor = sys.stderr.fileno()
        while (
            stat.S_ISFIFO(os.fstat(descriptor).st_mode)
            and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
            and time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)


@functools.cache
def get_world_ranks() -> Ranks:
    """Return all ranks of this job. Raise `InputError` if MPI and the launcher disagree."""
    rank, rank_count = get_launch_info()
    if rank_count == 1:
        return Ranks()
    launch_description = (
        f"This job has {rank_count} ranks" if rank_count else f"This is rank {rank} of a job"
    )
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"{launch_description}, but mpi4py finds no MPI library "
            f"({str(error).splitlines()[0]}). "
            "Load your cluster's MPI module, or run one process without a launcher."
        ) from None
    communicator = MPI.COMM_WORLD
    if communicator.rank != rank or rank_count not in (None, communicator.size):
        message = (
            f"{launch_description}, but MPI sees {communicator.size} and calls this process rank "
            f"{communicator.rank}. Use the launcher that belongs to the MPI library, or give srun "
            "--mpi=pmix or --mpi=pmi2."
        )
        if rank == 1 and rank_count is None:
            # Rank 0 prints errors, but cannot detect this one without the number of ranks.
            print(message, file=sys.stderr, flush=True)
        raise InputError(message)
    return Ranks(communicator if communicator.size > 1 else None)
