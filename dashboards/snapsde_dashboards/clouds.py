"""Snapshots in the plane, true and fitted: Yang et al.'s Figure 7."""

import warnings

from matplotlib.figure import Figure

from snapsde_dashboards.images import COLOURS
from snapsde_dashboards.view import View, truth

POINTS = 1000


def draw(view: View) -> Figure:
    figure, firsts = Figure(layout="constrained"), view.firsts()
    data = truth(view.trials.iloc[0]).observe(POINTS, 0, same_particles=True)
    rows = [("truth", data.clouds)]
    for name, trial in firsts:
        fit = view.fit(trial)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Paths that escape are not drawn.
            rows.append((name, tuple(fit.observe(t, POINTS) for t in fit.findings.times)))
    for plots, (name, clouds) in view.rows(figure, rows, len(data.times)):
        plots[0].set_ylabel(name)
        for plot, t, cloud in zip(plots, data.times, clouds, strict=False):
            colour = COLOURS[name != "truth"]
            plot.plot(cloud[:, 0], cloud[:, -1], ".", color=colour, markersize=1.5, rasterized=True)
            plot.set(xlim=(-4, 4), ylim=(-4, 4), title=f"t = {t:g}" if name == "truth" else "")
    figure.suptitle(view.heading("Snapshots from the truth, and from the first seed's fits."))
    return figure
