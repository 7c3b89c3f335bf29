"""The progress of runs, from their settings, indices and leases. No JAX is imported."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lattice_flows.config import Config
from lattice_flows.config.sections import PORTABLE_CONTEXT
from lattice_flows.errors import InputError
from lattice_flows.runtime.progress import log_message
from lattice_flows.storage.catalog import summarise_index
from lattice_flows.storage.lease import is_lease_active
from lattice_flows.storage.run_directory import (
    FitDirectory,
    PathArgument,
    PressureDirectory,
    RunDirectory,
    open_run_directory,
    update_text,
)
from lattice_flows.storage.scan_directory import ScanDirectory


def get_status(paths: PathArgument | Iterable[PathArgument]) -> list[dict[str, Any]]:
    """Return one JSON object for each run in or under the directories `paths`.

    Its keys are `run_directory`, `theory` or `target`, `seeds`, `method`, `samples`,
    `requested_samples`, `is_complete` and `is_running`; and `error` if the run is corrupt.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give a run, or a directory that holds runs.")
    visited_paths: set[str] = set()
    return [read_status(run) for path in paths for run in _find_runs(Path(path), visited_paths)]


def read_status(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the object of `get_status` for `run_directory`."""
    status: dict[str, Any] = {
        "run_directory": str(run_directory.path),
        "theory": None,
        "samples": 0,
        "is_complete": False,
        "is_running": is_lease_active(run_directory.path),
    }
    try:
        config = run_directory.read_settings()
        status |= describe_config(config) | {"method": run_directory.get_method(config)}
        if isinstance(run_directory, FitDirectory):
            is_fitted = run_directory.summary.exists()
            return status | {"requested_samples": None, "is_complete": is_fitted}
        sample_count, is_format_1 = summarise_index(run_directory)
    except InputError as error:
        return status | {"error": str(error)}
    is_complete: bool | None = sample_count >= (config.sample.count or 1)
    is_complete = is_complete or isinstance(run_directory, PressureDirectory)
    if is_complete and needs_completion_record(run_directory, config):
        record = None
        with contextlib.suppress(OSError):
            record = run_directory.completion.read_bytes()
        if record or not is_format_1:
            is_complete = record == _format_completion(config, sample_count).encode()
        elif config.sample.target_error:
            is_complete = None
    return status | {
        "samples": sample_count,
        "requested_samples": config.sample.count,
        "is_complete": is_complete,
    }


def describe_config(config: Config) -> dict[str, Any]:
    """Return the JSON keys `theory` or `target`, and `seeds`."""
    sections = config.model_dump(
        mode="json", include={"theory", "target"}, context=PORTABLE_CONTEXT, exclude_none=True
    )
    return sections | {"seeds": [config.seed]}


def needs_completion_record(run_directory: RunDirectory, config: Config) -> bool:
    """Return whether only an analysis, and not the row count, shows that the run is complete."""
    has_path = run_directory.get_method(config) == config.sample.method != "flow"
    return has_path or config.sample.target_error is not None


def record_completion(run_directory: RunDirectory, config: Config) -> None:
    """Record that the run's current rows meet the stopping criterion of `config`."""
    if needs_completion_record(run_directory, config):
        sample_count, _ = summarise_index(run_directory)
        update_text(run_directory.completion, _format_completion(config, sample_count))


def _format_completion(config: Config, sample_count: int) -> str:
    criterion = config.sample.model_dump(include={"count", "target_error"})
    return json.dumps(criterion | {"samples": sample_count}, sort_keys=True)


def _find_runs(path: Path, visited_paths: set[str]) -> Iterator[RunDirectory]:
    """Yield each run once. Hidden directories and a run's own data are not searched."""
    if (real_path := os.path.realpath(path)) in visited_paths or not os.path.isdir(path):
        return
    visited_paths.add(real_path)
    try:
        with os.scandir(path) as entries:
            names = {each.name for each in entries if each.is_dir() and each.name[0] != "."}
    except OSError as error:
        log_message(f"{path} is not searched: {error.strerror}.")
        return
    if os.path.isfile((run_directory := open_run_directory(path)).settings):
        yield run_directory
        names -= {"checks", *(each.name for each in run_directory.data_paths)}
    point_names: Iterable[str] = ()
    with contextlib.suppress(InputError):
        point_names = ScanDirectory(path).read_manifest()[1]
    if pending_names := set(point_names) - names:
        log_message(f"Points of the scan in {path} that have not started: {len(pending_names)}.")
    for name in dict.fromkeys([*point_names, *sorted(names)]):
        if name in names:
            yield from _find_runs(path / name, visited_paths)
