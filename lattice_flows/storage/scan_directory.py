"""A scan's directory: its manifest, its outputs, and the run directory of each point."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lattice_flows.config import Config
from lattice_flows.config.loading import load_config
from lattice_flows.config.scan import Scan, ScanPoint, describe_point
from lattice_flows.config.warm_start import compute_warm_start_key
from lattice_flows.errors import InputError
from lattice_flows.runtime.progress import log_message
from lattice_flows.storage.atomic_files import CorruptFileError, create_corruption_error
from lattice_flows.storage.run_directory import (
    SCAN_MANIFEST_NAME,
    PathArgument,
    open_run_directory,
    reject_other_run_types,
    require_outside_run_data,
)


class ScanDirectory:
    """The paths of the scan at `path`. Constructing it does not access the file system."""

    def __init__(self, path: PathArgument) -> None:
        self.path = Path(path)
        self.manifest = self.path / SCAN_MANIFEST_NAME
        self.json_table = self.path / "results.json"
        self.csv_table = self.path / "results.csv"
        self.report = self.path / "report.html"
        self.warm_starts = Path(os.path.abspath(path), ".warm-starts")

    def has_manifest(self) -> bool:
        """Return whether a scan has started in `path`."""
        return os.path.isfile(self.manifest)

    def read_manifest(self) -> tuple[str, dict[str, dict[str, Any]]]:
        """Return the latest job's command, and its points' overrides by directory name."""
        try:
            manifest = json.loads(self.manifest.read_bytes())
            return manifest["command"], dict(manifest["points"])
        except (OSError, KeyError, TypeError, ValueError) as error:
            remedy = "Run `lattice-flows scan` again, which rewrites it."
            raise create_corruption_error(self.manifest, str(error), remedy) from None

    def plan_scan(self, scan: Scan, index: int | None = None) -> Scan:
        """Return `scan` with the directory names and `train.start` that its points have here.

        A point keeps the directory that already has its seed. Raise `InputError` if `index` is out
        of range, or if a point differs from its existing run. Nothing is written.
        """
        if index is not None and not 0 <= index < len(scan.points):
            raise InputError(
                f"--index {index}: the scan has {len(scan.points)} points. "
                f"Give an index from 0 to {len(scan.points) - 1}."
            )
        self._require_compatible_directory(scan.command)
        stored_configs = self._read_stored_configs()
        names_by_seed = {config.seed: name for name, config in stored_configs.items()}
        seeds, points = {point.config.seed for point in scan.points}, []
        keys = [
            compute_warm_start_key(scan.plan_point(point.config), point.overrides.get("seed"))
            for point in scan.points
        ]
        key_counts = Counter(keys if scan.command == "run" and scan.warm_start else ())
        for point_index, (overrides, config, name) in enumerate(scan.points):
            stored_seed = stored_configs[name].seed if name in stored_configs else None
            if stored_seed != config.seed:
                unused_name = f"{name}_{config.seed:x}" if stored_seed in seeds else name
                name = names_by_seed.get(config.seed, unused_name)
            stored, key = stored_configs.get(name), keys[point_index]
            # A point that has started keeps its initial weights.
            if key and stored:
                key = os.path.basename(getattr(stored.train, "start", None) or "")
            if key and (stored or key_counts[key] > 1):
                config = load_config(config, {"train.start": str(self.warm_starts / key)})
            try:
                if stored:
                    run_directory = open_run_directory(self.path / name)
                    run_directory.require_same_settings(stored, scan.plan_point(config, stored))
            except InputError as error:
                raise InputError(f"{describe_point(point_index, overrides)}: {error}") from None
            points.append(ScanPoint(overrides, config, name))
        return scan._replace(points=points)

    def _require_compatible_directory(self, command: str) -> None:
        reject_other_run_types(self.path, SCAN_MANIFEST_NAME, "Choose another --out.")
        require_outside_run_data("--out", self.path)
        # The manifest is written first, so it is tested last: another task may be starting.
        for path in (self.json_table, self.csv_table, self.report):
            if os.path.lexists(path) and not self.has_manifest():
                raise InputError(
                    f"{path} exists, but {self.path} is not a scan. Choose another --out."
                )
        with contextlib.suppress(CorruptFileError):
            if (stored_command := self.read_manifest()[0]) != command:
                raise InputError(
                    f"{self.path} holds a scan with scan.command = {stored_command!r}, not "
                    f"{command!r}. Choose another --out."
                )

    def _read_stored_configs(self) -> dict[str, Config]:
        """Return the configs of the runs in `path`. A corrupt run fails later, as one point."""
        configs = {}
        for path in sorted(self.path.glob("*/")):
            with contextlib.suppress(CorruptFileError):
                configs[path.name] = open_run_directory(path).read_settings()
        return configs


def format_manifest(scan: Scan) -> str:
    """Return the text that `ScanDirectory.read_manifest` reads."""
    points = {point.name: point.overrides for point in scan.points}
    return json.dumps({"command": scan.command, "points": points})


def expand_scan_directories(paths: Iterable[PathArgument]) -> list[PathArgument]:
    """Replace each scan in `paths` by those of its points that have samples."""
    expanded_paths: list[PathArgument] = []
    for path in paths:
        if not (directory := ScanDirectory(path)).has_manifest():
            expanded_paths.append(path)
            continue
        runs = [directory.path / name for name in directory.read_manifest()[1]]
        sampled_runs = [run for run in runs if any(open_run_directory(run).blocks.glob("*.h5"))]
        if not sampled_runs:
            raise InputError(f"{path} has no samples yet. Run `lattice-flows scan` on it.")
        if omitted_count := len(runs) - len(sampled_runs):
            log_message(f"{omitted_count} of the {len(runs)} points of {path} have no samples yet.")
        expanded_paths += sampled_runs
    return expanded_paths
