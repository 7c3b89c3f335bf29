"""A job, which is one invocation on a run directory, and the loop that runs its stages."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax

from gauge.cuda.verification import KernelMismatchError
from lattice_flows.config import Config
from lattice_flows.errors import InputError, LatticeFlowsError, Stopped
from lattice_flows.runtime.devices import require_gpu, start_devices
from lattice_flows.runtime.malloc_tuning import tune_malloc
from lattice_flows.runtime.options import Options
from lattice_flows.runtime.progress import log_message, track_progress
from lattice_flows.runtime.ranks import Ranks, get_world_ranks
from lattice_flows.storage.locking import share_lease
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.targets import user_functions
from lattice_flows.targets.builders import (
    build_target,
    compute_fingerprints,
    require_unreserved_names,
)
from lattice_flows.targets.target import Target

# A lattice of this many sites, or configurations stored this often, make large arrays.
_LARGE_LATTICE_SITE_COUNT, _MAX_DENSE_SAVE_EVERY = 1 << 14, 3

type ProgressReporter = Callable[[int, str], None]
"""Takes the completed count and a status text."""


@dataclass(frozen=True)
class StageContext:
    """What `run_stage` needs. Work that locks no run directory has only this."""

    ranks: Ranks
    options: Options


@dataclass(frozen=True)
class Job(StageContext):
    """The context of stages that write a run. `start_job` creates it, and holds the lock."""

    config: Config
    target: Target
    run_directory: RunDirectory
    devices: list[str]
    function_summary: str
    """The summary of the fingerprints of the user's functions."""


class Progress(NamedTuple):
    """The counts of a stage's current phase. Another label or total starts a new display."""

    label: str
    completed_count: int
    total_count: int


class Stage(Protocol):
    """Resumable work, whose constructor loads its checkpoint. All ranks make the same calls."""

    def is_complete(self) -> bool:
        """Return whether no work is left. It is equal on all ranks, without communication."""

    def get_progress(self) -> Progress:
        """Return the progress of an incomplete stage."""

    def run_iteration(self, report_progress: ProgressReporter) -> None:
        """Do a few seconds of work."""

    def save_checkpoint(self) -> None:
        """Save all work so far."""


def run_stage(stage: Stage, job: StageContext) -> None:
    """Iterate `stage` until it is complete, polling `job.options.stop` before each iteration.

    New work is saved on a stop request, every `save_seconds`, and on completion. A stop request
    on any rank raises `Stopped` on all ranks, unless the stage is complete.
    """
    last_save_time, has_iterated, displayed_phase = time.monotonic(), False, None
    with contextlib.ExitStack() as display:
        while not stage.is_complete():
            is_save_due = time.monotonic() - last_save_time > job.options.save_seconds
            requests = job.ranks.gather_values((job.options.stop(), is_save_due))
            stop_reason = next((reason for reason, _ in requests if reason), None)
            if has_iterated and (stop_reason or any(is_due for _, is_due in requests)):
                stage.save_checkpoint()
                last_save_time = time.monotonic()
            if stop_reason:
                raise Stopped(stop_reason)
            progress = stage.get_progress()
            if displayed_phase != (progress.label, progress.total_count):
                display.close()
                report_progress = display.enter_context(track_progress(*progress))
                displayed_phase = progress.label, progress.total_count
            stage.run_iteration(report_progress)
            has_iterated = True
    if has_iterated:
        stage.save_checkpoint()


@contextlib.contextmanager
def start_job(
    config: Config,
    run_directory: RunDirectory,
    options: Options,
    check_preconditions: Callable[[Target], None],
) -> Iterator[Job]:
    """Call `check_preconditions(target)` on rank 0, lock `run_directory`, and yield a `Job`.

    Inside the context, `jax_enable_x64` is set.
    """
    ranks = get_world_ranks()
    with abort_ranks_on_failure(ranks), contextlib.ExitStack() as stack:
        identity = config.model_dump_json(), os.path.realpath(run_directory.path)
        if len(set(ranks.gather_values(identity))) > 1:
            raise InputError(
                "The ranks differ in config or run directory. Use a job array for separate runs."
            )
        ranks.run_on_root_rank(lambda: run_directory.require_compatible_config(config))
        devices = stack.enter_context(start_runtime(ranks, options, needs_large_arrays(config)))
        fingerprints = ranks.run_on_root_rank(compute_fingerprints, config)
        ranks.run_on_all_ranks(
            lambda: user_functions.check_functions_deterministic(
                fingerprints, compute_fingerprints(config)
            )
        )
        ranks.run_on_root_rank(
            user_functions.check_functions_unchanged, run_directory, fingerprints
        )
        ranks.run_on_root_rank(require_unreserved_names, config, run_directory)
        target = build_target(config)
        ranks.run_on_root_rank(check_preconditions, target)
        ranks.run_on_root_rank(lambda: stack.enter_context(run_directory.acquire_lock(config)))
        stack.enter_context(share_lease(run_directory.path, ranks))
        ranks.run_on_root_rank(
            user_functions.record_fingerprints, run_directory, config, fingerprints
        )
        log_message("\n".join(devices))
        summary = user_functions.summarise_fingerprints(fingerprints)
        yield Job(ranks, options, config, target, run_directory, devices, summary)


def needs_large_arrays(config: Config) -> bool:
    """Return the argument `has_large_arrays` of `start_runtime` for a job of `config`."""
    return (
        config.site_count >= _LARGE_LATTICE_SITE_COUNT
        or 0 < config.sample.save_every <= _MAX_DENSE_SAVE_EVERY
    )


@contextlib.contextmanager
def start_runtime(ranks: Ranks, options: Options, has_large_arrays: bool) -> Iterator[list[str]]:
    """Apply `options`, start the devices of `ranks`, set `jax_enable_x64`, and yield them."""
    with contextlib.ExitStack() as stack:
        if options.tune_malloc:
            stack.enter_context(tune_malloc(has_large_arrays=has_large_arrays))
        devices = start_devices(ranks)
        if options.need_gpu:
            require_gpu(ranks)
        stack.enter_context(jax.enable_x64(True))
        try:
            yield devices
        except KernelMismatchError as error:
            raise LatticeFlowsError(str(error)) from None


@contextlib.contextmanager
def abort_ranks_on_failure(ranks: Ranks) -> Iterator[None]:
    """Terminate all `ranks` on an exception that only some of them may have raised."""
    try:
        yield
    except (InputError, Stopped):
        # Every rank raises these at the same point.
        raise
    except BaseException as error:
        if ranks.size > 1:
            has_message = isinstance(error, LatticeFlowsError)
            ranks.abort_job(
                str(error) if has_message else traceback.format_exc(), LatticeFlowsError.exit_code
            )
        raise
