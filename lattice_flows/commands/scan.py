"""`run_scan`: one ordinary run for each point of `[scan]`, then a table and a report."""

import contextlib
import os
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from lattice_flows.analysis.point_result import PointResult
from lattice_flows.commands import runs
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.loading import ConfigSource, Overrides, load_config
from lattice_flows.config.scan import Scan, describe_point, load_scan
from lattice_flows.errors import InputError, LatticeFlowsError, Stopped
from lattice_flows.job import abort_ranks_on_failure, needs_large_arrays, start_runtime
from lattice_flows.postprocessing.scan_tables import update_tables
from lattice_flows.runtime.options import Options
from lattice_flows.runtime.progress import log_message
from lattice_flows.runtime.ranks import Ranks, get_world_ranks
from lattice_flows.sampling.chains.start_fields import check_start_file
from lattice_flows.storage.function_locations import compute_relative_paths
from lattice_flows.storage.lease import ConflictError, is_lease_active
from lattice_flows.storage.locking import lock_run_directory
from lattice_flows.storage.run_directory import (
    PathArgument,
    RunDirectory,
    open_run_directory,
    update_text,
)
from lattice_flows.storage.scan_directory import ScanDirectory, format_manifest
from lattice_flows.storage.status import describe_config, read_status
from lattice_flows.targets.builders import compute_fingerprints
from lattice_flows.training.warm_start import check_warm_start

_DEFAULT_OPTIONS = Options()
_COMMANDS = {"run": runs.run, "heatbath": runs.heatbath, "hmc": runs.run_hmc}
_POLL_SECONDS = 0.2


def run_scan(
    config: ConfigSource,
    out: PathArgument,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
    *,
    index: int | None = None,
) -> list[PointResult]:
    """Run or resume each point of the `[scan]` in `config` under `out`; arguments as for `run`.

    Ranks take one point each at a time. With `index`, all of them run that point alone. A point
    that fails is returned with its `error`. The table and the report in `out` are updated.
    """
    ranks, directory = get_world_ranks(), ScanDirectory(out)
    scan = ranks.run_on_root_rank(lambda: directory.plan_scan(load_scan(config, overrides), index))
    job = _ScanJob(scan, directory, options, ranks)
    is_large = any(needs_large_arrays(point.config) for point in scan.points)
    with abort_ranks_on_failure(ranks), start_runtime(ranks, options, is_large):
        ranks.run_on_root_rank(job.check_input_files)
        job.call_with_lock(update_text, directory.manifest, format_manifest(scan))
        if index is None:
            results, stop_reason = job.run_all_points()
        else:
            results, stop_reason = [job.run_point(index)], None
        job.call_with_lock(job.write_outputs, results)
        if stop_reason:
            raise Stopped(stop_reason)
    return results


@dataclass(frozen=True)
class _ScanJob:
    """One invocation on a scan's `directory`. Other jobs may work on it at the same time."""

    scan: Scan
    directory: ScanDirectory
    options: Options
    ranks: Ranks

    def check_input_files(self) -> None:
        """Validate the files that points name. A user's function must suit at least one point."""
        configs_by_files: dict[tuple[str, ...], list[Config]] = defaultdict(list)
        for index, (overrides, config, name) in enumerate(self.scan.points):
            run_directory = open_run_directory(self.directory.path / name)
            configs_by_files[tuple(compute_relative_paths(config, Path()))].append(config)
            try:
                check_start_file(config, run_directory)
                if self.scan.command == "run" and not self._get_warm_start(config):
                    check_warm_start(config, run_directory)
            except InputError as error:
                raise InputError(f"{describe_point(index, overrides)}: {error}") from None
        for configs in configs_by_files.values():
            for config in configs[:-1]:
                with contextlib.suppress(InputError):
                    compute_fingerprints(config)
                    break
            else:
                compute_fingerprints(configs[-1])

    def run_all_points(self) -> tuple[list[PointResult], str | None]:
        """Return the results of all ranks, and the reason if any rank was stopped."""
        results: dict[int, PointResult] = {}
        stop_reason, ranks, paths = None, self.ranks, self._list_run_paths()
        # Complete points are only analysed again, so they come last.
        order = ranks.run_on_root_rank(
            sorted,
            range(len(paths)),
            key=lambda index: bool(read_status(open_run_directory(paths[index]))["is_complete"]),
        )
        with _share_indices(order, ranks, self.directory.path) as indices, ranks.isolate_rank():
            try:
                locked_indices = []
                for index in indices:
                    try:
                        results[index] = self.run_point(index)
                    except ConflictError:
                        locked_indices.append(index)
                for index in locked_indices:
                    results[index] = self._retry_while_locked(
                        partial(self.run_point, index), paths[index]
                    )
            except Stopped as stop:
                stop_reason = stop.reason
        for rank_results, rank_reason in ranks.gather_values((dict(results), stop_reason)):
            results, stop_reason = results | rank_results, stop_reason or rank_reason
        return [results[index] for index in sorted(results)], stop_reason

    def run_point(self, index: int) -> PointResult:
        """Run the point at `index`. Raise only `Stopped`, or `ConflictError` if it is locked."""
        overrides, config, name = self.scan.points[index]
        path = self.directory.path / name
        for reason in filter(None, self.ranks.gather_values(self.options.stop())):
            raise Stopped(reason)
        log_message(f"{describe_point(index, overrides)}: {path}")
        try:
            self._train_warm_start(config, RunDirectory(path))
            result = _COMMANDS[self.scan.command](config, path, options=self.options)
        except (ConflictError, Stopped):
            raise
        except Exception as error:
            if not isinstance(error, InputError) and self.ranks.size > 1:
                raise
            error_text = str(error)
            if not isinstance(error, LatticeFlowsError):
                traceback.print_exc()
                error_text = f"{type(error).__name__}: {error}"
            log_message(f"Point {index} failed: {error_text}")
            return PointResult.from_error(error_text, overrides, path, describe_config(config))
        return PointResult.from_result(result, overrides, path)

    def write_outputs(self, results: list[PointResult]) -> None:
        """Add `results` to the table, and write the report if every point then has a row."""
        points = self.scan.points
        rows = update_tables(self.directory, points, (each.to_json() for each in results))
        if len(rows) == len(points):
            # Only the last task of an array imports Matplotlib.
            from lattice_flows.postprocessing.scan_report import render_scan_report

            update_text(self.directory.report, render_scan_report(rows, len(points)))

    def call_with_lock[**P](
        self, function: Callable[P, None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call `function` on rank 0, with the lock on the scan's own files."""

        def call_function() -> None:
            with lock_run_directory(self.directory.path):
                function(*args, **kwargs)

        self._retry_while_locked(
            lambda: self.ranks.run_on_root_rank(call_function), self.directory.path
        )

    def _list_run_paths(self) -> list[Path]:
        return [self.directory.path / point.name for point in self.scan.points]

    def _get_warm_start(self, config: Config) -> Path | None:
        """Return `train.start` if the scan has set it."""
        if not (isinstance(config, TheoryConfig) and config.train.start):
            return None
        path = Path(config.train.start)
        return path if path.parent == self.directory.warm_starts else None

    def _train_warm_start(self, config: Config, run_directory: RunDirectory) -> None:
        """Train the model that `config` starts from, or wait for the job that is training it.

        That model is for the largest β with this architecture when its training started. It is
        no point's own, so a point depends neither on the order of execution nor on array tasks.
        """
        if not (path := self._get_warm_start(config)):
            return
        source = RunDirectory(path)

        def is_needed() -> bool:
            return not (source.model.exists() or run_directory.model.exists())

        def train_source() -> None:
            if not self.ranks.run_on_root_rank(is_needed):
                return
            configs = (cast(TheoryConfig, point.config) for point in self.scan.points)
            largest_config = max(
                (each for each in configs if self._get_warm_start(each) == path),
                key=lambda each: (each.theory.beta, each.site_count),
            )
            source_config = self.ranks.run_on_root_rank(source.read_config_if_present)
            source_config = source_config or load_config(largest_config, {"train.start": None})
            log_message(f"The points start from the model in {path}.")
            runs.train(source_config, path, options=self.options)

        self._retry_while_locked(train_source, path)

    def _retry_while_locked[T](self, function: Callable[[], T], path: Path) -> T:
        """Call `function` on all ranks until no other job has the lock on `path`."""

        def wait_for_release() -> str | None:
            time.sleep(_POLL_SECONDS)
            while not (reason := self.options.stop()) and is_lease_active(path):
                time.sleep(_POLL_SECONDS)
            return reason

        while True:
            try:
                return function()
            except ConflictError:
                log_message(f"Waiting for the job that is working on {path}.")
            if reason := self.ranks.run_on_root_rank(wait_for_release):
                raise Stopped(reason)


@contextlib.contextmanager
def _share_indices(indices: list[int], ranks: Ranks, path: Path) -> Iterator[Iterable[int]]:
    """Yield an iterator over `indices` that gives each to the first rank that asks for it.

    A rank claims an index by creating a directory under `path`. An MPI counter would be served
    only while its owner is inside an MPI call.
    """
    if ranks.size == 1:
        yield indices
        return

    def claim_indices() -> Iterator[int]:
        for index in indices:
            try:
                os.mkdir(os.path.join(claims_path, str(index)))
            except FileExistsError:
                continue
            yield index

    with contextlib.ExitStack() as stack:
        claims_path = ranks.run_on_root_rank(
            lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix=".claims-", dir=path))
        )
        yield claim_indices()
        ranks.gather_values(None)
