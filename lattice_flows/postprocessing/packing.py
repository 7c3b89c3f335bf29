"""An ensemble as one self-contained file."""

import os
from pathlib import Path

from lattice_flows.errors import InputError
from lattice_flows.postprocessing.measurement_store import MeasurementStore
from lattice_flows.postprocessing.outputs import (
    create_file_exists_error,
    prepare_output_directory,
    require_safe_output,
)
from lattice_flows.postprocessing.replicas import open_runs
from lattice_flows.storage.hdf5 import (
    create_checksummed_dataset,
    create_hdf5,
    store_array,
    store_attributes,
)
from lattice_flows.storage.import_sources import IMPORT_METHOD, ImportSources
from lattice_flows.storage.run_directory import PathArgument
from lattice_flows.storage.scan_directory import ScanDirectory


def pack(run: PathArgument, out: str | os.PathLike[str]) -> Path:
    """Copy the current ensemble of `run` to the new `out`, with all that its analysis reads."""
    if ScanDirectory(run).has_manifest():
        raise InputError(f"{run} is a scan, and a pack holds one run. Give one of its points.")
    (ensemble,), path = open_runs(run).values(), Path(out)
    if os.path.lexists(path):
        raise create_file_exists_error(path)
    require_safe_output("--out", path)
    training = ensemble.training()
    prepare_output_directory(
        path.parent, sum(len(column) * column.row_bytes for column in ensemble.columns.values())
    )
    with create_hdf5(path) as file:
        store_attributes(file, ensemble.attributes | {"sample_seconds": ensemble.seconds["sample"]})
        if path_data := ensemble.integration_data or ensemble.annealing_weights:
            path_data.write_group(file)
        if ensemble.method == IMPORT_METHOD:
            ImportSources.from_ensemble(ensemble).write_group(file)
        MeasurementStore(ensemble).write_group(file)
        training_group = file.create_group("training")
        for name, values in training.items():
            store_array(training_group, name, values)
        for name, column in ensemble.columns.items():
            dataset = create_checksummed_dataset(file, name, column.shape, column.dtype)
            for rows in column.iterate_batch_slices():
                dataset[rows] = column[rows]
    return path
