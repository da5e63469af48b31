"""A fit's drift field and matrices beside the true ones: Hathcock et al.'s Figure 1."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from snapsde.data.snapshots import Array
from snapsde.estimators.method import LIKELIHOODS
from snapsde.problems.matrices import diffusivity, mean_jacobian
from snapsde.problems.scores import pooled
from snapsde_dashboards.view import View, truth

MOST_ROWS = 4
REACH = 3.0


def figure_1(view: View) -> Figure:
    """The truth, and below it the first seed of each likelihood that had no labels. Networks come first."""
    shown = [(name, trial) for name, trial in view.firsts() if trial.loss in LIKELIHOODS and not trial.pairs]
    shown = sorted(shown, key=lambda each: not each[1].drift.startswith("neural"))[:MOST_ROWS]
    figure = Figure(figsize=(13, 0.8 + 2.3 * (1 + len(shown))), layout="constrained")
    figure.suptitle(view.heading("The first seed. Errors are shares of the exact matrix's Frobenius norm."))
    if not shown:
        return figure
    grid, first = figure.subplots(1 + len(shown), 5), shown[0][1]
    problem = truth(first)
    points = pooled(problem.observe(first.n, first.seed, True))
    exact = -mean_jacobian(problem.drift, points), diffusivity(problem.noise(points)).mean(0)
    _slice(grid[0, 0], problem, points, "exact")
    for plots, name, matrix in zip((grid[0, 1:3], grid[0, 3:]), "AD", exact, strict=True):
        _matrix(plots[0], matrix, float(np.abs(matrix).max()), f"{name}, exact")
        plots[1].set_axis_off()
    for row, (label, trial) in zip(grid[1:], shown, strict=True):
        fit = view.fit(trial)
        _slice(row[0], fit, points, label.replace("\n", ", "))
        found = -mean_jacobian(fit.drift, points), diffusivity(fit.diffusion(points)).mean(0)
        for plots, name, fitted, true, limit in zip((row[1:3], row[3:]), "AD", found, exact, (0.1, 0.05), strict=True):
            error = (fitted - true) / np.linalg.norm(true)
            _matrix(plots[0], fitted, float(np.abs(true).max()), f"{name}, inferred")
            _matrix(plots[1], error, limit, f"its error: at most {np.abs(error).max():.1%}")
    return figure


def _slice(plot: Axes, equation: Any, points: Array, title: str) -> None:
    """The drift in the paper's plane, x2 against x4, over a histogram of the data."""
    plane, line = [1, 3] if points.shape[1] > 3 else [0, 1], np.linspace(-REACH, REACH, 11)
    x = np.zeros((len(line) ** 2, points.shape[1]))
    x[:, plane] = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
    plot.hist2d(
        points[:, plane[0]],
        points[:, plane[1]],
        bins=24,
        range=[[-REACH - 0.5, REACH + 0.5]] * 2,
        cmap="Blues",
        alpha=0.7,
    )
    plot.quiver(*x[:, plane].T, *equation.drift(x)[:, plane].T, angles="xy", scale_units="xy", scale=6, width=0.006)
    plot.set(xlabel=f"x{plane[0] + 1}", ylabel=f"x{plane[1] + 1}", aspect="equal")
    plot.set_title(title, fontsize=10)


def _matrix(plot: Axes, matrix: Array, limit: float, title: str) -> None:
    plot.figure.colorbar(plot.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit), shrink=0.8)
    plot.set(xticks=[], yticks=[])
    plot.set_title(title, fontsize=10)
