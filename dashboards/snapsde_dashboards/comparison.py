"""A fit beside its data."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from matplotlib.figure import Figure

from snapsde import Fit
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array
from snapsde.results.fit import Fitted
from snapsde_dashboards.images import COLOURS, GREY, literal, spanned

MODEL_POINTS = 8000
DOTS = 1200
MOST_TIMES = 12
MOST_COLUMNS = 10


def figures(fit: Fit) -> Iterator[tuple[str, Figure]]:
    """Of many times or columns, a few are shown, and the worst misfit is among them."""
    frame, design, worst = fit.dynamics.frame, fit.findings.conditions, fit.findings.places[:1]
    times, d = fit.findings.times, frame.measured
    shown = {*np.linspace(0, len(times) - 1, MOST_TIMES).round().astype(int), *(k for k, _, _ in worst)}
    columns = sorted({*range(min(d, MOST_COLUMNS)), *(fit.columns.index(name) for _, name, _ in worst if name)})
    clouds, made = {}, dict[int, Array]()
    for _, group in groupby(sorted(shown), lambda k: design.members[k] if design.names else 0):
        own = [*group]
        when = [times[k] for k in own]
        made |= zip(
            own, fit.at_snapshot(own[0]).population(when, MODEL_POINTS, 0, observed=True, rough=True), strict=True
        )
    for k in sorted(shown):
        title = f"t = {times[k]:g}" + f"\n{design.label(design.covariates(design.members[k]))}" * bool(design.names)
        clouds[literal(title)] = frame.outward(fit.seen[k]), made[k]
    low, high = spanned(np.concatenate([seen for seen, _ in clouds.values()]))
    some = f", at {len(shown)} of the {len(times)} snapshots" * (len(shown) < len(times))
    some += f", under each {', '.join(design.names)}" * bool(design.names)
    yield (
        f"Data and model{some}" + f", in {len(columns)} of the {d} columns" * (len(columns) < d),
        _histograms(fit, clouds, columns, low, high),
    )
    if d > 1:
        yield f"Data and model, in the plane of the first two columns{some}", _planes(fit, clouds, low, high)


def pooled(fit: Fitted) -> tuple[Array, Array]:
    """Points of the snapshots in the fit's condition, and each one's time."""
    own = fit.snapshots[:: 1 + len(fit.snapshots) // (MOST_TIMES if fit.dynamics.frame.hidden else MAX_SNAPSHOTS + 1)]
    clouds = [fit.places(k) for k in own]
    return np.concatenate(clouds), np.repeat([fit.findings.times[k] for k in own], [*map(len, clouds)])


def _histograms(
    fit: Fit, clouds: dict[str, tuple[Array, Array]], columns: list[int], low: Array, high: Array
) -> Figure:
    figure = Figure(figsize=(max(6, min(2.4 * len(clouds), 13)), 0.9 + 1.25 * len(columns)), layout="constrained")
    grid = figure.subplots(len(columns), len(clouds), squeeze=False)
    for plots, (title, both) in zip(grid.T, clouds.items(), strict=True):
        plots[0].set_title(title)
        for i, plot in zip(columns, plots, strict=True):
            edges = np.linspace(low[i], high[i], 41 if len(both[0]) > 500 else 21)
            if fit.columns[i] in fit.dynamics.frame.counts:  # Each bin has as many whole numbers.
                width = np.ceil(edges[1] - edges[0])
                edges = np.arange(np.floor(max(low[i], 0)), high[i] + 1 + width, width) - 0.5
            seen, made = (np.histogram(x[:, i], edges)[0] / max(len(x), 1) for x in both)
            plot.stairs(seen, edges, fill=True, color=GREY, label="data")
            plot.stairs(made, edges, color=COLOURS[0], linewidth=1.5, label="model, from its initial distribution")
            plot.set(yticks=[], ylabel=literal(fit.columns[i]) if plot in grid[:, 0] else None)
            plot.locator_params(axis="x", nbins=3)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _planes(fit: Fit, clouds: dict[str, tuple[Array, Array]], low: Array, high: Array) -> Figure:
    figure = Figure(
        figsize=(max(6, width := min(2.4 * len(clouds), 13)), 1 + 1.8 * width / len(clouds)), layout="constrained"
    )
    grid = figure.subplots(2, len(clouds), squeeze=False, sharex=True, sharey=True)
    for plots, (title, both) in zip(grid.T, clouds.items(), strict=True):
        plots[0].set_title(title)
        for plot, x, colour in zip(plots, both, ("#55606b", COLOURS[0]), strict=True):
            plot.plot(*x[: min(DOTS, len(both[0])), :2].T, ".", color=colour, markersize=2, alpha=0.5)
    grid[0, 0].set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), ylabel="data")
    grid[1, 0].set_ylabel("model")
    figure.supxlabel(literal(fit.columns[0]), size="medium")
    figure.supylabel(literal(fit.columns[1]), size="medium")
    return figure
