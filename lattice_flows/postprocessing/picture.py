"""The density plot of a trained target or a fit."""

import io
import os
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from lattice_flows.analysis.densities import PLOTTABLE_SPACES, plot_densities
from lattice_flows.analysis.weights import summarise_weights
from lattice_flows.config import TargetConfig
from lattice_flows.config.fit import FitConfig
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.fit_report import plot_fit
from lattice_flows.postprocessing.outputs import (
    PICTURE_SUFFIXES,
    create_file_exists_error,
    require_suffix,
    write_output,
)
from lattice_flows.sampling.trained_model import TrainedModel
from lattice_flows.storage.fit_summary import read_fit_summary
from lattice_flows.storage.run_directory import FitDirectory, PathArgument, RunDirectory
from lattice_flows.targets import user_functions
from lattice_flows.targets.builders import build_energy_target, compute_fingerprints

_SAMPLE_COUNT = 20_000


def picture(run: PathArgument, out: PathArgument | None = None) -> Path:
    """Plot the model of `run` with its target or data, in a new file `out` or RUN/density.png."""
    model, run_directory = TrainedModel(run), RunDirectory(run)
    config, path = model.config, run_directory.path / "density.png" if out is None else Path(out)
    if not isinstance(config, TargetConfig) or not (
        isinstance(config, FitConfig)
        or (config.target.space, config.target.dim) in PLOTTABLE_SPACES
    ):
        raise InputError(
            f"{run} is not a [target] on T², S² or S³, nor a fit. `report` plots any run."
        )
    require_suffix("--out", path, *PICTURE_SUFFIXES)
    if out is not None and os.path.lexists(path):
        raise create_file_exists_error(path)
    if isinstance(config, FitConfig):
        figure = plot_fit(model, read_fit_summary(FitDirectory(run))[1])
    else:
        figure = _plot_target(model, config, run_directory)
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:], dpi=110)
    write_output("--out", path, content.getvalue())
    return path


def _plot_target(model: TrainedModel, config: TargetConfig, run_directory: RunDirectory) -> Figure:
    with jax.enable_x64(True):
        user_functions.check_functions_unchanged(run_directory, compute_fingerprints(config))
        compute_action = jax.jit(build_energy_target(config).compute_action)
        log_z = summarise_weights([model.draw(_SAMPLE_COUNT, config.seed)[1]]).log_z
        return plot_densities(
            config.target.space,
            config.target.dim,
            {
                "target": lambda points: -np.asarray(compute_action(points)) - log_z,
                "model": lambda points: model.log_q(points.T),
            },
        )
