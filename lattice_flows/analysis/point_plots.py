"""Plots of a fitted density with its data. Points are `[coordinate, row]`."""

import math

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from lattice_flows.analysis import plots
from lattice_flows.analysis.densities import LogDensity

_DENSITY_RANGE, _PIXEL_COUNT = 1e4, 128
_MAX_REGION_SIZE, _REGION_MARGIN = math.pi / 2, 0.1
_MAX_PANEL_COUNT, _COLUMN_COUNT, _BIN_COUNT = 12, 3, 60


def plot_points(space: str, points: np.ndarray, log_density: LogDensity) -> Figure:
    """Plot `points` of T² or S² beside the density, on a log scale.

    S² is in Mollweide's projection, unless the points lie within 90° of longitude and latitude.
    """
    is_torus = space == "torus"
    if is_torus:
        angles, limits = points, np.array([[0, math.tau]] * 2)
    else:
        angles = np.arctan2(points[1:], [points[0], np.hypot(points[0], points[1])])
        limits = np.array([[-math.pi, math.pi], [-math.pi / 2, math.pi / 2]])
    is_region = (extent := np.ptp(angles, axis=1).max()) < _MAX_REGION_SIZE
    if is_region:
        bounds = np.quantile(angles, [0, 1], axis=1).T + extent * _REGION_MARGIN * np.array([-1, 1])
        limits = np.clip(bounds, limits[:, :1], limits[:, 1:])
    x, y = np.meshgrid(
        *(np.linspace(low, high, 2 * _PIXEL_COUNT + 1)[1::2] for low, high in limits)
    )
    grid = [x, y] if is_torus else [np.cos(y) * np.cos(x), np.cos(y) * np.sin(x), np.sin(y)]
    values = np.exp(log_density(np.reshape(grid, (-1, x.size)))).reshape(x.shape)

    is_flat = is_torus or is_region
    figure = Figure((8.8, 3.8) if is_flat else (11, 2.9), layout="constrained")
    panels = figure.subplots(1, 2, subplot_kw={"projection": None if is_flat else "mollweide"})
    scale = math.degrees(1) if is_flat and not is_torus else 1
    panels[0].plot(*scale * angles, ".", markersize=1, color=plots.PRIMARY_COLOUR, rasterized=True)
    colour_scale = LogNorm(values.max() / _DENSITY_RANGE, values.max(), clip=True)
    mesh = panels[1].pcolormesh(scale * x, scale * y, values, norm=colour_scale, rasterized=True)
    x_label, y_label = ("θ₁", "θ₂") if is_torus else ("longitude", "latitude")
    for axes, title in zip(panels, ("data", "model"), strict=True):
        axes.set_title(title, fontsize="medium")
        if is_flat:
            axes.set(xlabel=x_label, ylabel=y_label, xlim=scale * limits[0], ylim=scale * limits[1])
            axes.locator_params(nbins=4)
        else:
            axes.set(xticks=[], yticks=[])
    figure.colorbar(mesh, ax=panels[1], label="density over uniform")
    return figure


def plot_marginals(space: str, points: np.ndarray, samples: np.ndarray) -> Figure:
    """Plot histograms of the first coordinates of `points`, and of the model's `samples`."""
    panel_count = min(len(points), _MAX_PANEL_COUNT)
    column_count = min(panel_count, _COLUMN_COUNT)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((3.6 * column_count, 2.4 * row_count), layout="constrained")
    for index in range(panel_count):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        edges = np.histogram_bin_edges(points[index], _BIN_COUNT)
        for values, label, colour in (
            (points[index], "data", plots.PRIMARY_COLOUR),
            (samples[index], "model", plots.ACCENT_COLOUR),
        ):
            densities = np.histogram(values, edges)[0] / (len(values) * np.diff(edges))
            axes.stairs(densities, edges, fill=label == "data", color=colour, label=label)
        plots.label_axes(axes, f"{'θ' if space == 'torus' else 'x'}{index + 1}", "density")
    figure.axes[0].legend(frameon=False)
    return figure
