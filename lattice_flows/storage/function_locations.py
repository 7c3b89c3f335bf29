"""The paths of user functions after a project has been moved or copied. No JAX is imported."""

import json
import os
from pathlib import Path
from typing import Any

from lattice_flows.config import Config, TargetConfig
from lattice_flows.config.loading import load_config
from lattice_flows.errors import InputError
from lattice_flows.storage.atomic_files import create_corruption_error
from lattice_flows.storage.source_digests import compute_legacy_digests

_ENERGY_KEY, _FACTORY_KEY, _LOSS_KEY = "target.energy", "model.factory", "train.loss"


def read_function_record(path: Path) -> tuple[list[Any], dict[str, str]]:
    """Return the fingerprints and the `compute_relative_paths` in the functions.json at `path`."""
    try:
        record = json.loads(path.read_bytes())
        if isinstance(record, list):
            return record, {}
        return list(record["fingerprints"]), dict(record["relative_paths"])
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise create_corruption_error(path, str(error)) from None


def compute_relative_paths(config: Config, run_directory: Path) -> dict[str, str]:
    """Map the absolute path of each user file in `config` to its path from `run_directory`."""
    return {
        source: os.path.relpath(_resolve_parent(Path(source)), run_directory.resolve())
        for source in (location.rpartition(":")[0] for location in _list_locations(config))
        if source.endswith(".py")
    }


def relocate_functions(config: Config, record_path: Path) -> Config:
    """Return `config` with user files resolved relative to the functions.json `record_path`.

    A file that has not moved with the run keeps its absolute path.
    """
    if not (_list_locations(config) and record_path.exists()):
        return config
    try:
        fingerprints, relative_paths = read_function_record(record_path)
    except InputError:
        # Reading a run needs no user code. A job reports the corrupt record itself.
        return config
    run_directory = record_path.parent.resolve()

    def relocate_function(location: str) -> str:
        source, _, name = location.rpartition(":")
        if source in relative_paths:
            path = Path(os.path.normpath(run_directory / relative_paths[source]))
        else:
            path = _search_ancestors(Path(source), run_directory, fingerprints)
        has_moved = os.path.isfile(path) and path != _resolve_parent(Path(source))
        return f"{path}:{name}" if source.endswith(".py") and has_moved else location

    locations = _get_locations_by_key(config)
    relocated = {key: tuple(map(relocate_function, each)) for key, each in locations.items()}
    if relocated == locations:
        return config
    scalar_keys = _ENERGY_KEY, _FACTORY_KEY, _LOSS_KEY
    return load_config(
        config, {key: each[0] if key in scalar_keys else each for key, each in relocated.items()}
    )


def _get_locations_by_key(config: Config) -> dict[str, tuple[str, ...]]:
    training = {_FACTORY_KEY: config.model.factory, _LOSS_KEY: config.train.loss_function}
    locations: dict[str, tuple[str, ...]] = {key: (each,) for key, each in training.items() if each}
    if isinstance(config, TargetConfig):
        target = config.target
        return locations | {_ENERGY_KEY: (target.energy,), "target.observables": target.observables}
    start_terms = config.path.start_keys.get("terms")
    return locations | {
        "theory.terms": config.theory.terms,
        **({"path.from.terms": start_terms} if start_terms else {}),
        "observables.functions": config.observables.functions,
        "observables.derived": config.observables.derived,
    }


def _list_locations(config: Config) -> list[str]:
    return [location for each in _get_locations_by_key(config).values() for location in each]


def _resolve_parent(path: Path) -> Path:
    """Resolve only the directory of `path`: a linked file imports the modules next to the link."""
    return path.parent.resolve() / path.name


def _search_ancestors(original: Path, run_directory: Path, fingerprints: list[Any]) -> Path:
    """Return the nearest file with a path suffix of `original`, if no relative path is recorded.

    While `original` exists, only a file with a digest of `fingerprints` replaces it.
    """
    for directory in (run_directory, *run_directory.parents):
        for start in range(1, len(original.parts)):
            candidate = directory.joinpath(*original.parts[start:])
            if os.path.isfile(candidate) and (
                not os.path.isfile(original) or _matches_digest(candidate, fingerprints)
            ):
                return _resolve_parent(candidate)
    return _resolve_parent(original)


def _matches_digest(path: Path, fingerprints: list[Any]) -> bool:
    try:
        digests = compute_legacy_digests(path.read_bytes())
        return any(code in digests for code, *_ in fingerprints)
    except (OSError, SyntaxError, TypeError, ValueError):
        return False
