"""The verified list of an ensemble's files: from its index, or else from the blocks themselves."""

import hashlib
import json
import os
import secrets
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from lattice_flows.errors import InputError
from lattice_flows.storage.atomic_files import CorruptFileError, create_corruption_error
from lattice_flows.storage.blocks import (
    Part,
    PartName,
    Schema,
    describe_part,
    read_layout,
    read_part_attributes,
    read_schema,
)
from lattice_flows.storage.hdf5 import ATTRIBUTES, FORMAT_VERSION, load_json, open_hdf5
from lattice_flows.storage.locking import delete_file
from lattice_flows.storage.run_directory import RunDirectory

_ID_BYTES = 8


class Catalog(NamedTuple):
    """The parts and schema of an ensemble. A pack has no parts."""

    parts: list[Part]
    schema: Schema | None
    """None without a readable index, unless a block of format version 2 repeats it."""
    is_packed: bool = False
    index_error: CorruptFileError | None = None
    """Why the index could not be read, if the catalog comes from the blocks."""

    @property
    def ensemble_id(self) -> str:
        """Empty for a new ensemble, and in format version 1."""
        return self.schema.attributes.get("ensemble_id", "") if self.schema else ""


def choose_ensemble_id(parts: list[Part]) -> str:
    """Return a random id, or for `parts` of format version 1 one that is equal in every job."""
    if not parts:
        return secrets.token_hex(_ID_BYTES)
    entry = json.dumps(parts[0].serialise_entry(), sort_keys=True)
    return hashlib.sha256(entry.encode()).hexdigest()[: 2 * _ID_BYTES]


def read_catalog(run_directory: RunDirectory, index_path: Path) -> Catalog:
    """Read the index or pack at `index_path` and verify every part. Nothing is written.

    If the run's own index is missing or corrupt, the catalog is reconstructed from the blocks.
    """
    try:
        catalog = _read_index(index_path)
    except CorruptFileError as error:
        if os.path.realpath(index_path) != os.path.realpath(run_directory.ensemble):
            raise
        parts, _ = _scan_blocks(run_directory, [], None)
        parts_with_schema = [part for part in parts if part.steps and part.ensemble_id]
        schema = (
            read_schema(run_directory.blocks / parts_with_schema[-1].name)
            if parts_with_schema
            else None
        )
        if schema:
            schema.attributes["format_version"] = FORMAT_VERSION
        return Catalog(parts, schema, index_error=error)
    for part in catalog.parts:
        _verify_part(run_directory.blocks / part.name, part, index_path)
    return catalog


def summarise_index(run_directory: RunDirectory) -> tuple[int, bool]:
    """Return the row count without opening the blocks, and whether the format version is 1."""
    try:
        with open_hdf5(run_directory.ensemble) as file:
            step_count = sum(entry["steps"] for entry in load_json(file, "blocks"))
            return step_count, bool(file.attrs["format_version"] == 1)
    except CorruptFileError:
        parts, _ = _scan_blocks(run_directory, [], None)
        return sum(part.steps for part in parts), False


def read_extendable_catalog(run_directory: RunDirectory) -> Catalog:
    """Read the catalog of `run_directory`. Raise `InputError` if its index is a pack."""
    catalog = read_catalog(run_directory, run_directory.ensemble)
    if catalog.is_packed:
        raise InputError(
            f"{run_directory.ensemble} is a packed file, which a job cannot extend. "
            f"Move it out of {run_directory.path}."
        )
    return catalog


def recover_catalog(run_directory: RunDirectory) -> Catalog:
    """Return the indexed parts, then any complete blocks written after the last index.

    A last block that lacks some rank's part is deleted, as are files that a merge has replaced.
    """
    catalog = read_extendable_catalog(run_directory)
    ensemble_id = None if catalog.index_error else catalog.ensemble_id
    parts, obsolete_paths = _scan_blocks(run_directory, catalog.parts, ensemble_id)
    for path in obsolete_paths:
        delete_file(path)
    return catalog._replace(parts=parts)


def require_same_model(run_directory: RunDirectory, parts: list[Part], model_hash: str) -> None:
    """Raise `InputError` unless the model with `model_hash` drew all of `parts`."""
    for path in (run_directory.blocks / part.name for part in parts):
        if read_part_attributes(path)["model_hash"] != model_hash:
            raise InputError(
                f"{run_directory.model} is not the model that drew {path}. "
                "Restore the file that was replaced, or choose another --out."
            )


def create_not_an_ensemble_error(path: str | os.PathLike[str]) -> InputError:
    """Return the `InputError` for a `path` that is neither a run directory nor a pack."""
    return InputError(
        f"{path} is not an ensemble. Give a directory made by --out, or a file made by `pack`."
    )


def _read_index(path: Path) -> Catalog:
    with open_hdf5(path) as file:
        if "config" not in file.attrs:
            raise create_not_an_ensemble_error(path)
        layout = read_layout(file)
        if "blocks" not in file:
            return Catalog([], Schema(layout, load_json(file, ATTRIBUTES)), is_packed=True)
        attributes = dict(file.attrs)
        if attributes["format_version"] == 1:
            # It imports JAX, which `get_status` must not.
            from lattice_flows.storage.format_1 import validate_schema

            validate_schema(Schema(layout, attributes), path)
        elif attributes != load_json(file, ATTRIBUTES):
            raise ValueError("its attributes differ from their checksummed copy")
        parts = [Part.deserialise_entry(entry) for entry in load_json(file, "blocks")]
        return Catalog(parts, Schema(layout, attributes))


def _verify_part(path: Path, expected: Part, index_path: Path) -> None:
    """Raise `CorruptFileError` unless the file `path` matches its index entry `expected`.

    In format version 1, `seconds` distinguishes a block from that of another run.
    """
    if (size := path.stat().st_size if path.exists() else 0) != expected.bytes:
        raise create_corruption_error(
            path, f"it has {size} of the {expected.bytes} bytes that {index_path} lists"
        )
    if describe_part(path) != expected:
        raise create_corruption_error(path, f"it is not the block that {index_path} lists")


def _scan_blocks(
    run_directory: RunDirectory, indexed_parts: list[Part], ensemble_id: str | None
) -> tuple[list[Part], list[Path]]:
    """Return `indexed_parts` with the complete blocks that follow them, and the obsolete files.

    `ensemble_id` is that of the index, or None without one. Other ensembles' files are ignored.
    """
    directory, parts = run_directory.blocks, list(indexed_parts)
    indexed_names = {part.name for part in parts}
    file_names = (path.name for path in directory.glob("*.h5") if path.name not in indexed_names)
    names = list(filter(None, map(PartName.from_string, file_names)))
    accepted_ids = _select_ensemble_ids(directory, names, parts, ensemble_id)
    blocks, obsolete_paths = defaultdict(list), []
    for name in sorted(names):
        if name.ensemble_id in accepted_ids:
            blocks[name.start, -name.stop, name.part_count, name.ensemble_id].append(name)
    for (start, _, part_count, _), block_names in sorted(blocks.items()):
        paths = [directory / str(name) for name in block_names]
        step_count = sum(part.steps for part in parts)
        if start > step_count:
            raise create_corruption_error(
                directory, f"no complete block begins at step {step_count}"
            )
        if start == step_count and len(paths) == part_count:
            parts += map(describe_part, paths)
        else:
            obsolete_paths += paths
    return parts, obsolete_paths


def _select_ensemble_ids(
    directory: Path, names: list[PartName], parts: list[Part], ensemble_id: str | None
) -> set[str]:
    """Return the ids that the unindexed files `names` of this ensemble can have."""
    if ensemble_id is not None:
        # A job may have been killed while it migrated an index of format version 1.
        return {"", ensemble_id or choose_ensemble_id(parts)}
    examples = {name.ensemble_id: str(name) for name in names if name.ensemble_id}
    if len(examples) > 1:
        raise InputError(
            f"{directory} holds blocks of different runs: {', '.join(sorted(examples.values()))}. "
            "Move those of the other runs away."
        )
    return {"", *examples}
