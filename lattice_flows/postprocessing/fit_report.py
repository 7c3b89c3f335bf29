"""The picture and the report of a fit to points."""

import numpy as np
from matplotlib.figure import Figure

from lattice_flows.analysis import plots
from lattice_flows.analysis.point_plots import plot_marginals, plot_points
from lattice_flows.config.fit import FIT_KEYS, FitConfig
from lattice_flows.postprocessing import html
from lattice_flows.sampling.trained_model import TrainedModel
from lattice_flows.storage.fit_summary import read_fit_summary
from lattice_flows.storage.run_directory import FitDirectory, PathArgument
from lattice_flows.storage.training_history import read_history

_SAMPLE_COUNT = 40_000


def plot_fit(model: TrainedModel, points: np.ndarray) -> Figure:
    """Plot the density of `model` above `points` `[coordinate, row]` on S² or T².

    On any other space, plot the marginal distributions of both.
    """
    assert isinstance(model.config, FitConfig)
    space, dim = model.config.target.space, model.config.target.dim
    if dim != 2:
        samples, _ = model.draw(_SAMPLE_COUNT, model.config.seed)
        return plot_marginals(space, points, samples.T)
    return plot_points(space, points, lambda grid: model.log_q(grid.T))


def render_fit_report(run: PathArgument) -> str:
    """Return the HTML page of the fit in the directory `run`."""
    result, points = read_fit_summary(run_directory := FitDirectory(run))
    model, history = TrainedModel(run), read_history(run_directory)
    config = model.config
    assert isinstance(config, FitConfig)
    header, *rows = result.format_rows()
    curves = []
    if history and result.steps:
        axes = plots.create_axes()
        plots.plot_training_curve(axes, history["step"], history["loss"], "validation loss, −log q")
        curves.append(html.render_figure(axes, "The validation loss"))
    values, defaults = config.flatten_values(), config.resolved_defaults._asdict()
    settings = {
        key: defaults.get(key.partition(".")[2], "auto") if values[key] is None else values[key]
        for key in ("data.rows", "data.sha256", *FIT_KEYS)
        if key != "train.minutes" or values[key]
    }
    sections = {
        "Fit": [html.render_paragraph(result.describe_model()), html.render_table(rows, header)],
        "Density": [html.render_figure(plot_fit(model, points).axes[0], "The model and the data")],
        "Training": curves,
        "Settings": [html.render_table(settings.items())],
    }
    title = f"A density on {'S' if result.space == 'sphere' else 'T'}^{result.dim}"
    return html.render_document(title, sections)
