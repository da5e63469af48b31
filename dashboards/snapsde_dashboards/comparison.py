"""A fit beside its data."""

import warnings

import numpy as np
from matplotlib.figure import Figure

from snapsde import Fit, Snapshots
from snapsde.model.window import restrict, windows
from snapsde_dashboards.images import literal, render
from snapsde_dashboards.view import COLOURS, GREY

MODEL_POINTS = 10_000
MOST_TIMES = 6
MOST_COLUMNS = 12


def figures(fit: Fit, data: Snapshots) -> dict[str, bytes]:
    """PNG images by caption, for the fit's report."""
    if each := windows(fit.sde.window, data.columns, data.times):
        data = restrict(data, each, 1)
    shown = np.unique(np.linspace(0, len(data.times) - 1, MOST_TIMES).round().astype(int))
    columns = data.columns[:MOST_COLUMNS]
    figure = Figure(figsize=(max(6, 2.6 * len(shown)), 0.8 + 1.5 * len(columns)), layout="constrained")
    grid = figure.subplots(len(columns), len(shown), squeeze=False, sharex="row")
    low, high = np.quantile(
        np.concatenate([cloud[:: 1 + len(cloud) // MODEL_POINTS] for cloud in data.clouds]), [0.001, 0.999], axis=0
    )
    for plots, k in zip(grid.T, shown, strict=True):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Escaped paths show as missing area.
            model = fit.observe(data.times[k], MODEL_POINTS)
        plots[0].set_title(f"t = {data.times[k]:g}")
        for i, plot in enumerate(plots):
            margin = 0.1 * (high[i] - low[i]) or 1
            edges = np.linspace(low[i] - margin, high[i] + margin, 41)
            seen, made = (np.histogram(x[:, i], edges)[0] / max(len(x), 1) for x in (data.clouds[k], model))
            plot.stairs(seen, edges, fill=True, color=GREY, label="data")
            plot.stairs(made, edges, color=COLOURS[0], linewidth=1.5, label="model")
            plot.set(yticks=[], ylabel=literal(columns[i]) if k == 0 else None)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return {
        "Data and model" + f" (the first {MOST_COLUMNS} coordinates)" * (data.dim > MOST_COLUMNS): render(figure, "png")
    }
