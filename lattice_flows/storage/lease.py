"""An exclusive lease on a directory, which needs neither file locks nor synchronised clocks.

The lease is the directory `.lease` with one file in it, named by the holder's random token. It is
acquired by renaming such a directory to `.lease`, which fails atomically if `.lease` has an entry.
It is revoked by deleting the holder's file, which cannot affect a later holder.
"""

import contextlib
import errno
import itertools
import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lattice_flows.errors import InputError
from lattice_flows.runtime.progress import log_message

HEARTBEAT_SECONDS = 1.0
LEASE_TIMEOUT_SECONDS = 20.0
_LEASE_NAME = ".lease"
_POLL_SECONDS = 0.1
_COUNTER_WIDTH = 16
# NFS reports a file that another client has deleted as stale.
_MISSING_ERRNOS = (errno.ENOENT, errno.ESTALE)


@dataclass(frozen=True)
class Lease:
    """One job's claim on `run_directory`, identified by a random `token`."""

    run_directory: Path
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def path(self) -> Path:
        return self.run_directory / _LEASE_NAME / self.token

    def is_valid(self) -> bool:
        """Return whether the token's file exists. Unlike stat, utime is not served from a cache."""
        with _suppress_missing_file():
            os.utime(self.path)
            return True
        return False


@contextlib.contextmanager
def hold_lease(lease: Lease, *, is_flock_busy: bool) -> Iterator[None]:
    """Acquire `lease` and send heartbeats. Raise `InputError` if a live job holds the directory.

    `is_flock_busy` says that another process has the flock on the directory's `.lock`.
    """
    if is_flock_busy and not _list_token_files(lease):
        raise create_conflict_error(lease.run_directory)
    while not _try_acquire_lease(lease):
        for token_file in _list_token_files(lease):
            with _suppress_missing_file():
                _wait_until_expired(token_file, is_flock_busy=is_flock_busy)
            with _suppress_missing_file():
                token_file.unlink()
        time.sleep(_POLL_SECONDS)
    is_released = threading.Event()
    heartbeat = threading.Thread(target=_send_heartbeats, args=(lease, is_released), daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        is_released.set()
        heartbeat.join()
        with contextlib.suppress(OSError):
            lease.path.unlink()
            lease.path.parent.rmdir()


def is_lease_active(run_directory: Path) -> bool:
    """Return at once whether a job holds `run_directory` and has sent a recent heartbeat.

    Unlike acquisition, this compares the file system's clock with this host's.
    """
    with contextlib.suppress(OSError):
        for token_file in (run_directory / _LEASE_NAME).iterdir():
            holder = _parse_holder(token_file.read_bytes())
            is_local = holder.get("namespace") == _get_pid_namespace()
            if is_local and not _is_process_alive(holder["pid"]):
                return False
            return time.time() - token_file.stat().st_mtime < LEASE_TIMEOUT_SECONDS
    return False


class ConflictError(InputError):
    """Another job has locked the directory."""


def create_conflict_error(run_directory: Path, holder: dict | None = None) -> ConflictError:
    """Return the error for a `run_directory` that the job `holder` has locked."""
    description = f" ({holder['description']})" if holder else ""
    return ConflictError(
        f"Another job{description} is working on {run_directory}. "
        "Wait for it, or choose another --out."
    )


def _try_acquire_lease(lease: Lease) -> bool:
    description = f"process {os.getpid()} on {socket.gethostname()}"
    if job_id := os.environ.get("SLURM_JOB_ID"):
        description += f", Slurm job {job_id}"
    holder = {"description": description, "pid": os.getpid(), "namespace": _get_pid_namespace()}
    candidate = lease.run_directory / f".lease.{lease.token}"
    candidate.mkdir()
    try:
        (candidate / lease.token).write_text(" " * _COUNTER_WIDTH + json.dumps(holder))
        # Some file systems cannot rename a directory onto an empty one.
        with contextlib.suppress(OSError):
            lease.path.parent.rmdir()
        candidate.rename(lease.path.parent)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    finally:
        shutil.rmtree(candidate, ignore_errors=True)
    return True


def _list_token_files(lease: Lease) -> list[Path]:
    with _suppress_missing_file():
        return list(lease.path.parent.iterdir())
    return []


def _wait_until_expired(token_file: Path, *, is_flock_busy: bool) -> None:
    """Return once the holder has exited or has sent no heartbeat for `LEASE_TIMEOUT_SECONDS`."""
    run_directory, content = token_file.parent.parent, token_file.read_bytes()
    holder = _parse_holder(content)
    if holder.get("namespace") == _get_pid_namespace():
        if not _is_process_alive(holder["pid"]):
            return
        if is_flock_busy:
            raise create_conflict_error(run_directory, holder)
    # Polls are counted, so that time for which this process was itself suspended does not count.
    for poll_index in range(round(LEASE_TIMEOUT_SECONDS / _POLL_SECONDS)):
        time.sleep(_POLL_SECONDS)
        if token_file.read_bytes() != content:
            raise create_conflict_error(run_directory, holder)
        if poll_index == round(2 * HEARTBEAT_SECONDS / _POLL_SECONDS):
            log_message(
                f"The job that locked {run_directory} sends no heartbeat. "
                f"Its lease expires within {LEASE_TIMEOUT_SECONDS:g} s."
            )


def _parse_holder(content: bytes) -> dict:
    try:
        return json.loads(content[_COUNTER_WIDTH:])
    except ValueError:
        # A node that loses power can leave an empty file.
        return {}


def _send_heartbeats(lease: Lease, is_released: threading.Event) -> None:
    """Overwrite the counter in the token's file. Closing the file flushes it on NFS."""
    for heartbeat_index in itertools.count():
        if is_released.wait(HEARTBEAT_SECONDS):
            return
        # Mode r+ never creates the file again after a revocation.
        with contextlib.suppress(OSError), lease.path.open("r+") as file:
            file.write(f"{heartbeat_index:<{_COUNTER_WIDTH}}")


def _get_pid_namespace() -> str:
    """Return a name that is equal for processes that can look up each other's PIDs."""
    identifiers = [socket.gethostname()]
    with contextlib.suppress(OSError):
        identifiers.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        identifiers.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(identifiers)


def _is_process_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        if b"\nState:\tZ" in Path(f"/proc/{pid}/status").read_bytes():
            return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


@contextlib.contextmanager
def _suppress_missing_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _MISSING_ERRNOS:
            raise
