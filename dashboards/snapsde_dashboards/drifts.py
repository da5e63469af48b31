"""Fitted drifts beside the true one: Yang et al.'s Figures 8d-f, 10b, 10d, 11b and 12."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from snapsde_dashboards.images import COLOURS, GREY
from snapsde_dashboards.view import View, legend, mark_short, truth


def draw(view: View) -> Figure:
    figure = Figure(layout="constrained")
    for plot, trials in view.panels(figure, view.across):
        if trials and not truth(trials[0]).separable:
            _arrows(plot, view, trials[0])
        else:
            for trial in trials:
                _lines(plot, view, trial)
        mark_short(plot, trials)
    legend(figure)
    figure.suptitle(view.heading("Fitted drifts."))
    return figure


def _lines(plot: Axes, view: View, trial: Any) -> None:
    """Each coordinate's drift along its own axis."""
    x, fit, along = np.linspace(-3, 3, 121), view.fit(trial), np.eye(trial.dim)
    for i, axis in enumerate(along):
        plot.plot(x, fit.drift(np.outer(x, axis))[:, i], color=COLOURS[0], linewidth=0.8, alpha=0.6, label="fitted")
    plot.plot(x, truth(trial).drift(np.outer(x, along[0]))[:, 0], "k--", linewidth=1, label="truth", zorder=3)
    plot.set(xlabel="x", ylabel="drift")


def _arrows(plot: Axes, view: View, trial: Any) -> None:
    """In the plane, where the particles are."""
    true, fit = truth(trial), view.fit(trial)
    x = np.stack(np.meshgrid(np.linspace(-1.5, 1.5, 8), np.linspace(-1.5, 1.5, 8)), -1).reshape(-1, 2)
    plot.plot(*np.concatenate(true.observe(300, 0, True).clouds).T, ".", color=GREY, markersize=2, zorder=0)
    scale = 2.5 * np.median(np.linalg.norm(true.drift(x), axis=1)) / 0.6
    for field, colour, width, name in (
        (true.drift(x), "black", 0.007, "truth"),
        (fit.drift(x), COLOURS[1], 0.004, "fitted"),
    ):
        plot.quiver(*x.T, *field.T, color=colour, width=width, angles="xy", scale_units="xy", scale=scale, label=name)
    plot.set(xlim=(-2, 2), ylim=(-2, 2), xlabel="x1", ylabel="x2")
