"""`summary.h5`: the result of a fit and a sample of its points, for pictures and reports."""

import dataclasses

import numpy as np

from lattice_flows.analysis.fit_result import FitResult
from lattice_flows.errors import InputError
from lattice_flows.storage.hdf5 import load_json, open_hdf5, store_array, store_json
from lattice_flows.storage.identity import create_run_file
from lattice_flows.storage.run_directory import FitDirectory

_MAX_POINT_COUNT = 10_000


def write_fit_summary(run_directory: FitDirectory, result: FitResult, points: np.ndarray) -> None:
    """Store `result`, and the first of `points` `[coordinate, row]`."""
    with create_run_file(run_directory.summary, run_directory.path) as file:
        store_json(file, "result", dataclasses.asdict(result))
        store_array(file, "points", points.T[:_MAX_POINT_COUNT])


def read_fit_summary(run_directory: FitDirectory) -> tuple[FitResult, np.ndarray]:
    """Return the result and the points `[coordinate, row]` that `write_fit_summary` stored."""
    if not run_directory.summary.exists():
        raise InputError(f"{run_directory.path} is incomplete. Repeat `lattice-flows fit`.")
    with open_hdf5(run_directory.summary) as file:
        return FitResult.from_fields(load_json(file, "result")), file["points"][...].T
