"""Errors against one axis of a study's grid: means as lines, single runs as markers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from snapsde.problems.double_well import DIFFUSION_BOUND, DRIFT_BOUND
from snapsde_dashboards.images import COLOURS, literal
from snapsde_dashboards.view import View, cut_short, label, legend

SQUARED = (
    ("drift_rel_ise", "(a) Drift on $[-2, 2]^d$", "relative integrated squared error"),
    ("diffusion_mse", "(b) Diffusion", "mean squared error"),
    ("drift_rel_mse_data", "(c) Drift where the data lie", "relative squared error"),
)
PER_COORDINATE = (
    ("drift_rel_l2_mean", "(a) Drift on $[-3, 3]$", "mean relative $L_2$ error"),
    ("diffusion_abs_mean", "(b) Diffusion", "mean absolute error"),
    ("seconds", "(c) Time", "seconds on one core or GPU"),
)
PUBLISHED_20D = ({"double-well": 0.03, "coupled-wells": 0.02}, {"double-well": 0.03, "coupled-wells": 0.03})
"""The first two of those, by WGAN-GP after 200,000 steps: Yang et al., section 4.5."""
AXIS_NAMES = {"n": "points per snapshot, N", "dim": "dimension"}
MARKERS = "os^Dv"


def errors(view: View) -> Figure:
    return _draw(view, "n" if "n" in view.varied or not view.varied else view.varied[0], SQUARED)


def figure_14(view: View) -> Figure:
    return _draw(view, "n", SQUARED, bounds=(DRIFT_BOUND, DIFFUSION_BOUND))


def dimensions(view: View) -> Figure:
    return _draw(view, "dim", PER_COORDINATE, published=PUBLISHED_20D if 20 in set(view.trials.dim) else ())


def _draw(
    view: View,
    along: str,
    panels: Sequence[tuple[str, str, str]],
    bounds: Sequence[float] = (),
    published: Sequence[dict[str, float]] = (),
) -> Figure:
    series, values = [axis for axis in view.varied if axis != along], view.trials[along]
    scaled = pd.api.types.is_numeric_dtype(values) and bool((values > 0).all())
    trials = view.trials.assign(x=values if scaled else values.map(lambda value: literal(str(value))))

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    for plot, (score, heading, unit) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        plot.set(title=heading, ylabel=unit, xlabel=AXIS_NAMES.get(along, along), yscale="log")
        for i, (point, group) in enumerate(trials.groupby(series, dropna=False) if series else [((), trials)]):
            done, colour = group[group[score] > 0], COLOURS[i % len(COLOURS)]
            whole, short = (done[done.converged == state] for state in (True, False))
            plot.plot(whole.x, whole[score], MARKERS[i % len(MARKERS)], color=colour, markersize=4.5, fillstyle="none")
            plot.plot(short.x, short[score], "x", color=colour)
            style = "--" if cut_short(group).any() else "-"
            plot.plot(
                done.groupby("x")[score].mean(), style, color=colour, linewidth=2, label=label(series, point) or "mean"
            )
        if scaled:
            plot.set(xscale="log", xlim=(trials.x.min() / 1.6, trials.x.max() * 1.6))
            plot.xaxis.set_minor_locator(NullLocator())
            if along != "n":
                plot.set_xticks(ticks := trials.x.unique(), [f"{tick:g}" for tick in ticks])
        if not (trials[score] > 0).any():
            plot.set_ylim(1e-4, 1)
        plot.grid(alpha=0.25)
    for plot, bound in zip(figure.axes, bounds, strict=False):
        n = np.array(plot.get_xlim())
        plot.plot(n, bound / n, ":", color="black", label="Cramér-Rao bound for the cubic")
        plot.text(0.04, 0.05, f"bound: {bound:g}/N", transform=plot.transAxes)
    for plot, results in zip(figure.axes, published, strict=False):
        plot.plot([20] * len(results), list(results.values()), "k*", markersize=9, label="the paper's WGAN-GP")
    legend(figure)
    figure.suptitle(view.heading("Lines are means, dashed if cut short. Markers are runs, × if not converged."))
    return figure
