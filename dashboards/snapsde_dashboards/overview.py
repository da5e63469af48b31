"""Two figures that suit any study, and need nothing but its table."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from snapsde_dashboards.images import COLOURS, GREY, literal
from snapsde_dashboards.view import View, label, legend

MOST_SERIES = 2 * len(COLOURS)
MOST_PANELS = 3
"""In each direction."""
MOST_TICKS = 8
_NAMES = {"n": "points per snapshot, N", "dim": "dimension"}


def scaling(view: View) -> Figure:
    """The first scores against each numeric axis of the grid or, if it has none, against its first."""
    done, scores = _finished(view)
    whole = done[done.stopped_at.isna()]
    numeric = [axis for axis in view.varied if _numeric(view.trials[axis]) and view.trials[axis].nunique() > 1]
    along = (numeric or view.varied or ["seed"])[:MOST_PANELS]
    figure, pooled = Figure(figsize=(12, 1.4 + 3 * len(along)), layout="constrained"), set[str]()
    for plots, axis in zip(figure.subplots(len(along), len(scores), squeeze=False), along, strict=True):
        by, rest = _series(view, [other for other in view.varied if other != axis])
        pooled |= {*rest}
        x = done[axis] if _numeric(view.trials[axis]) else done[axis].map(lambda value: literal(str(value)[:24]))
        for plot, score in zip(plots, scores, strict=True):
            if len(stopped := done[done.stopped_at.notna()]):
                plot.plot(x[stopped.index], stopped[score], "x", color=GREY, label="stopped early")
            for i, (point, group) in enumerate(whole.groupby(by, dropna=False) if by else [((), whole)]):
                runs, style = group[score].groupby(x, sort=_numeric(x)), _style(i)
                joined = _numeric(x) and x.nunique() <= 3 * MOST_TICKS
                plot.plot(runs.mean(), **style | ({} if joined else {"ls": ""}), label=label(by, point) or "mean")
                if joined:
                    plot.fill_between(runs.min().index, runs.min(), runs.max(), color=style["color"], alpha=0.15, lw=0)
                else:
                    plot.vlines(runs.min().index, runs.min(), runs.max(), color=style["color"], alpha=0.5)
            plot.set(xlabel=_NAMES.get(axis, axis), ylabel=score)
            _scales(plot, x, done[score])
        if len(along) > 1 and len(done):
            plots[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    if len(along) == 1:
        legend(figure)
    figure.suptitle(view.heading(f"Means, and the range over {' and '.join(['seeds', *sorted(pooled)])}."))
    return figure


def cost(view: View) -> Figure:
    """Where each trial ended: its first scores against its wall time."""
    done, scores = _finished(view)
    by = _series(view, [axis for axis in view.varied if not _numeric(view.trials[axis])] or view.varied)[0]
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for plot, score in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores, strict=True):
        for i, (point, group) in enumerate(done.groupby(by, dropna=False) if by else [((), done)]):
            whole, short = (group[group.converged == state] for state in (True, False))
            plot.plot(whole.seconds, whole[score], **_style(i) | {"ls": ""}, label=label(by, point) or "trials")
            plot.plot(short.seconds, short[score], "x", color=_style(i)["color"])
        plot.set(xlabel="wall time of the fit, in seconds", ylabel=score)
        _scales(plot, done.seconds, done[score], ticks=False)
    legend(figure)
    figure.suptitle(view.heading("Each marker is a trial, × if not converged."))
    return figure


def _finished(view: View) -> tuple[pd.DataFrame, list[str]]:
    done = view.trials[view.trials.status == "finished"].infer_objects()
    return done, ([score for score in view.scores if done[score].count() and score != "p_value"] or [*view.scores[:1]])[
        :MOST_PANELS
    ]


def _numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and not values.isna().any()


def _series(view: View, axes: list[str]) -> tuple[list[str], list[str]]:
    """The axes that get a series each, and those that are pooled to keep the series few."""
    kept = list(axes)
    while kept and len(view.trials[kept].drop_duplicates()) > MOST_SERIES:
        kept.remove(max(kept, key=lambda axis: view.trials[axis].nunique()))
    return kept, [axis for axis in axes if axis not in kept]


def _style(i: int) -> dict[str, object]:
    turn, colour = divmod(i, len(COLOURS))
    return {"color": COLOURS[colour], "ls": ["-", "--"][turn % 2], "marker": "os"[turn % 2], "markersize": 4}


def _scales(plot: Axes, x: pd.Series, y: pd.Series, ticks: bool = True) -> None:
    """Logarithmic, where the values are positive and span a wide range."""
    for values, scale, axis in ((x, plot.set_xscale, plot.xaxis), (y.dropna(), plot.set_yscale, plot.yaxis)):
        if len(values) and _numeric(values) and 0 < 5 * values.min() <= values.max():
            scale("log")
            if values.max() > 30 * values.min() or (ticks and values is x):
                axis.set_minor_formatter(NullFormatter())
    if not _numeric(x):
        plot.tick_params("x", labelrotation=90 * (x.nunique() > 3), labelsize=8)
    elif ticks and 0 < x.nunique() <= MOST_TICKS:
        places = plot.xaxis.get_transform().transform(marks := np.sort(x.unique()))
        if (np.diff(places) > np.ptp(places) / (2 * MOST_TICKS)).all():
            plot.set_xticks(marks, [f"{mark:g}" for mark in marks])
    plot.grid(alpha=0.25)
