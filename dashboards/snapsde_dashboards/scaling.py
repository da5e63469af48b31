"""Errors against one axis of a study's grid: means as lines, single runs as markers. Yang et al.'s Figure 14 is one."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from snapsde.problems.double_well import DIFFUSION_BOUND, DRIFT_BOUND
from snapsde_dashboards.images import literal

FIGURES = ("figure-14",)

PANELS = (
    ("drift_rel_ise", "(a) Drift on $[-2, 2]^d$", "relative integrated squared error", DRIFT_BOUND),
    ("diffusion_mse", "(b) Diffusion", "mean squared error", DIFFUSION_BOUND),
    ("drift_rel_mse_data", "(c) Drift where the data lie", "relative squared error", None),
)
COLOURS = ("#0072B2", "#D55E00", "#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#000000")
MARKERS = "os^Dv"


def draw(trials: pd.DataFrame, axes: Sequence[str], name: str | None, title: str) -> Figure:
    """`trials` has every field and score. The horizontal axis is `n` if that is swept, or else the first that is."""
    varied = [axis for axis in axes if axis != "seed"]
    along = "n" if "n" in varied or not varied or name else varied[0]
    series = [axis for axis in varied if axis != along]
    scaled = pd.api.types.is_numeric_dtype(trials[along]) and bool((trials[along] > 0).all())
    trials = trials.assign(x=trials[along] if scaled else trials[along].map(lambda value: literal(str(value))))

    figure = Figure(figsize=(12, 4.4))
    figure.subplots_adjust(left=0.065, right=0.99, top=0.85, bottom=0.22, wspace=0.27)
    for plot, (score, heading, unit, bound) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        plot.set(title=heading, ylabel=unit, xlabel="points per snapshot, N" if along == "n" else along, yscale="log")
        for i, (values, group) in enumerate(trials.groupby(series, dropna=False) if series else [(("mean",), trials)]):
            done, colour = group[group[score] > 0], COLOURS[i % len(COLOURS)]
            label = ", ".join(
                value if isinstance(value, str) else f"{axis} {value}"
                for axis, value in zip(series or [""], values, strict=True)
            )
            plot.plot(
                done.x,
                done[score],
                MARKERS[i % len(MARKERS)],
                color=colour,
                markersize=4.5,
                markerfacecolor="none",
                alpha=0.8,
            )
            means = done.groupby("x")[score].mean()
            plot.plot(means.index, means, color=colour, linewidth=2, label=literal(label))
        if scaled:
            plot.set(xscale="log", xlim=(trials.x.min() / 1.6, trials.x.max() * 1.6))
        if name == "figure-14" and bound:
            n = np.array(plot.get_xlim())
            plot.plot(n, bound / n, ":", color="black", label="Cramér-Rao bound for the cubic")
            plot.text(0.04, 0.05, f"bound: {bound:g}/N", transform=plot.transAxes)
        elif not (trials[score] > 0).any():
            plot.set_ylim(1e-4, 1)
        if along == "n":
            plot.xaxis.set_minor_locator(NullLocator())
        plot.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="lower center", ncols=5, frameon=False)
    finished = int((trials.status == "finished").sum())
    figure.suptitle(
        f"{title}: {finished} of {len(trials)} trials. Lines are means over seeds, and markers single runs."
    )
    return figure
