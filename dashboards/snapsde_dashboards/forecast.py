"""The population long after the last snapshot: Yang et al.'s Figures 5c and 6."""

import warnings
from functools import cache

import numpy as np
from matplotlib.figure import Figure

from snapsde.problems import Problem
from snapsde.snapshots import Array
from snapsde_dashboards.view import COLOURS, View, legend, mark_short, truth

TIME = 5
POINTS = 20_000
EDGES = np.linspace(-3, 3, 41)


def draw(view: View) -> Figure:
    figure = Figure(layout="constrained")
    for plot, trials in view.panels(figure, across="method"):
        for trial in trials[:1]:
            plot.stairs(_true_density(truth(trial)), EDGES, fill=True, color="#c5ced6", label="truth")
        for trial in trials:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Escapes show as missing area.
                density = _density(view.fit(trial).sample(TIME, POINTS))
            plot.plot((EDGES[1:] + EDGES[:-1]) / 2, density, color=COLOURS[0], linewidth=1, label="fitted")
        plot.set(xlabel="x1", ylabel="density")
        mark_short(plot, trials)
    legend(figure)
    figure.suptitle(f"{view.heading} The density at t = {TIME}.")
    return figure


def _density(cloud: Array) -> Array:
    return np.histogram(cloud[:, 0], EDGES)[0] / len(cloud) / np.diff(EDGES)


@cache
def _true_density(true: Problem) -> Array:
    return _density(true.follow(POINTS, [TIME], np.random.default_rng(0))[0])
