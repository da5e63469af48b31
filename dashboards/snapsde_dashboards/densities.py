"""Fitted densities in 1D: Yang et al.'s Figures 3, 4, 5c and 6."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from snapsde.problems.densities import squared_errors
from snapsde_dashboards.images import COLOURS, GREY
from snapsde_dashboards.view import View, legend, mark_short

STYLES: dict[str, dict[str, Any]] = {
    "fitted": {"color": COLOURS[1], "label": "fitted"},
    "kernel": {"color": COLOURS[0], "label": "kernel estimate, bandwidth 0.1"},
    "kernel_scott": {"color": COLOURS[0], "linestyle": "--", "label": "kernel estimate, Scott's bandwidth"},
}


def forecast(view: View) -> Figure:
    """Long after the last snapshot."""
    figure, when = Figure(layout="constrained"), ""
    for plot, trials in view.panels(figure, view.across):
        for i, table in enumerate(filter(len, (_table(view, trial) for trial in trials))):
            _curves(plot, table[table.time == table.time.max()], ground=not i)
            when = f"The density at t = {table.time.max():g}."
        plot.set(xlabel="x1", ylabel="density")
        mark_short(plot, trials)
    legend(figure)
    figure.suptitle(view.heading(when))
    return figure


def over_time(view: View) -> Figure:
    figure = Figure(layout="constrained")
    rows = [(name, table) for name, trial in view.firsts() if len(table := _table(view, trial))]
    for plots, (name, table) in view.rows(figure, rows, max((table.time.nunique() for _, table in rows), default=1)):
        plots[0].set_ylabel(name)
        for plot, (t, part) in zip(plots, table.groupby("time"), strict=False):
            _curves(plot, part, ground=True)
            plot.set_title(f"t = {t:g}", fontsize=10)
    legend(figure)
    figure.suptitle(view.heading("The first seed's densities."))
    return figure


def errors(view: View) -> Figure:
    figure = Figure(layout="constrained")
    for plot, trials in view.panels(figure, view.across):
        if runs := [squared_errors(table) for trial in trials if len(table := _table(view, trial))]:
            every = pd.concat(runs)
            for name, style in STYLES.items():
                plot.plot(every[name], ".", color=style["color"], markersize=3)
                plot.plot(every[name].groupby("time").mean().dropna(), **style)
        plot.set(xlabel="t", ylabel="integrated squared error", yscale="log", ylim=(3e-5, 0.1))
        plot.grid(alpha=0.25)
        mark_short(plot, trials)
    legend(figure)
    figure.suptitle(view.heading("Lines are means over seeds."))
    return figure


def _table(view: View, trial: Any) -> pd.DataFrame:
    """Empty for a trial that has no densities."""
    return pd.read_csv(view.artifact(trial.key, "densities.csv")) if pd.notna(trial.forecast_ise) else pd.DataFrame()


def _curves(plot: Axes, table: pd.DataFrame, ground: bool) -> None:
    if ground:
        plot.fill_between(table.x, table.truth, color=GREY, linewidth=0, label="truth")
    for name, style in STYLES.items():
        if table[name].notna().any():
            plot.plot(table.x, table[name], linewidth=1, zorder=3 if name == "fitted" else 2, **style)
    plot.set_xlim(-3, 3)
