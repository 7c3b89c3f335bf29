"""Reading and writing other codes' gauge files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gauge import formats
from lattice_flows.config import Config, TargetConfig
from lattice_flows.config.imports import validate_field_keys
from lattice_flows.config.loading import Overrides
from lattice_flows.config.theory import Theory
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.outputs import (
    create_file_exists_error,
    has_file_prefix,
    prepare_output_directory,
)
from lattice_flows.runtime.progress import track_progress
from lattice_flows.storage.atomic_files import create_atomic_file
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.field_files import FieldFile
from lattice_flows.storage.run_directory import PathArgument

if TYPE_CHECKING:
    from lattice_flows.analysis.means import Mean


@dataclass(frozen=True)
class MeasuredField:
    """A validated field, with the names of the `checks` that it passed."""

    format: str
    group: str
    lattice: tuple[int, ...]
    precision: int
    plaquette: float
    link_trace: float
    checks: list[str]
    warnings: list[str]
    observables: "dict[str, Mean]"
    """Empty unless some were requested. Each has a `value`, and NaN as its `error`."""
    _file: FieldFile = field(repr=False)

    def links(self) -> np.ndarray:
        """Read the links in the stored layout, `[μ, x₀, …, *element]`, in 64 bits."""
        return self._file.read_configurations(slice(1))[0]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        values = {key: value for key, value in vars(self).items() if key != "_file"}
        if observables := values.pop("observables"):
            from lattice_flows.analysis.means import serialise_mean

            values["observables"] = {
                name: serialise_mean(each) for name, each in observables.items()
            }
        return values | {"lattice": list(self.lattice)}


def measure(
    file: str | os.PathLike[str],
    group: str | None = None,
    lattice: Sequence[int] | None = None,
    overrides: Overrides | None = None,
) -> MeasuredField:
    """Validate the field in `file`, and measure its plaquette and the observables of `overrides`.

    `group` and `lattice`, or `theory.group` and `theory.lattice` in `overrides`, are required only
    if the file leaves them open.
    """
    overrides = dict(overrides or {})
    validate_field_keys(overrides)
    group, lattice = overrides.pop("theory.group", group), overrides.pop("theory.lattice", lattice)
    field_file = FieldFile(file, group, lattice)
    if (count := field_file.configuration_count) > 1:
        raise InputError(
            f"{file} holds {count} configurations, and `measure` takes one. "
            "Use `lattice-flows import`, and then `analyze`."
        )
    source = field_file.source
    observables: dict[str, Mean] = {}
    if overrides or not isinstance(source, formats.GaugeFile):
        # A gauge file's own checks need no JAX.
        from lattice_flows.postprocessing.field_measurement import measure_field

        observables, link_trace = measure_field(field_file, overrides)
        plaquette = float(observables["plaquette"].value)
    else:
        plaquette, link_trace = source.plaquette, source.link_trace
    return MeasuredField(
        *(source.format, source.group, source.lattice, source.precision, plaquette, link_trace),
        *(source.checks, source.warnings, observables if overrides else {}, field_file),
    )


def read_gauge_file(
    file: str | os.PathLike[str], group: str, lattice: Sequence[int], mismatch_remedy: str
) -> formats.GaugeFile:
    """Validate the gauge file `file`. `mismatch_remedy` ends the error for another theory."""
    source = FieldFile(file, group, lattice, mismatch_remedy).source
    if not isinstance(source, formats.GaugeFile):
        raise InputError(f"{file} is an array. Make a run of it with `lattice-flows import`.")
    return source


def export(
    run: PathArgument, format: str, out: PathArgument, precision: int = 64, label: str | None = None
) -> list[Path]:
    """Write one `format` file per stored configuration of `run` into `out`; return the paths.

    `precision` is 32 or 64 bits, and `label` is the ensemble label in the headers. A repeated call
    writes only the missing files.
    """
    if (format := str(format).lower()) not in formats.WRITERS:
        raise InputError(f"Cannot export as {format!r}. Choose {' or '.join(formats.WRITERS)}.")
    ensemble, output_directory = Ensemble(run), Path(out)
    theory, configurations = (
        _require_exportable_theory(ensemble.config, run, format),
        ensemble.configurations,
    )
    if not len(configurations):
        raise InputError(f"{run} stores no configurations. Set sample.save_every in a new run.")
    label = label or _format_default_label(theory, ensemble.config.seed)
    steps = ensemble.steps[:].tolist()
    # Interleaved chains fill the rows in turn. Each position is (step within the chain, chain).
    positions = [
        divmod(step, ensemble.chain_count) if ensemble.chain_count > 1 else (step, None)
        for step in steps
    ]
    paths = [
        output_directory / _format_file_name(theory, format, *position) for position in positions
    ]
    missing_paths = {path for path in paths if not os.path.lexists(path)}
    unnamed_chain_path = output_directory / _format_file_name(theory, format, steps[0], None)
    if ensemble.chain_count > 1 and os.path.lexists(unnamed_chain_path):
        raise InputError(
            f"{output_directory} contains an export whose files name no chain, such as "
            f"{unnamed_chain_path.name}. Choose another --out."
        )

    def encode_row(row: int, links: np.ndarray) -> Iterator[bytes]:
        return formats.WRITERS[format](links, precision, label, *positions[row])

    try:
        # Validate the arguments and the existing files before the first write.
        file_byte_count = sum(map(len, encode_row(0, configurations[0])))
        for row, path in enumerate(paths):
            if path not in missing_paths and not has_file_prefix(
                path, encode_row(row, configurations[row]), is_whole_file=True
            ):
                raise create_file_exists_error(path)
        prepare_output_directory(output_directory, file_byte_count * len(missing_paths))
        with track_progress("export", 0, len(paths)) as update_progress:
            for row, (path, links) in enumerate(zip(paths, configurations, strict=True)):
                if path in missing_paths:
                    with create_atomic_file(path) as file:
                        file.writelines(encode_row(row, links))
                update_progress(row + 1, "")
    except formats.FormatError as error:
        raise InputError(f"The export of {run} {error}") from None
    return paths


def _format_default_label(theory: Theory, seed: int) -> str:
    shape = "x".join(map(str, theory.lattice))
    action = f"-rectangle{theory.rectangle_coefficient:g}" if theory.is_improved else ""
    action += "".join(f"-twist{mu}{nu}k{k}" for mu, nu, k in theory.twist)
    action += "-open" * (theory.boundary == "open")
    action += f"-anisotropy{theory.anisotropy}" * (theory.anisotropy != 1)
    return f"{theory.group}-{shape}-beta{theory.beta}{action}-seed{seed}"


def _format_file_name(theory: Theory, format: str, step: int, chain: int | None) -> str:
    """Put `step` first, so that the names sort in the order of the ensemble's rows."""
    chain_name = "" if chain is None else f"-chain{chain:04d}"
    return f"{theory.group}-{step:012d}{chain_name}.{format}"


def _require_exportable_theory(config: Config, run: PathArgument, format: str) -> Theory:
    if isinstance(config, TargetConfig):
        kind = "points of a [target]"
    elif config.theory.group in formats.COLOURS and len(config.theory.lattice) == 4:
        return config.theory
    else:
        kind = f"{len(config.theory.lattice)}D {config.theory.group} fields"
    raise InputError(
        f"{format.upper()} cannot store the {kind} of {run}: the format is for 4D su2 and su3. "
        "Use `lattice-flows pack` for one HDF5 file."
    )
