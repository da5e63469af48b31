"""What only some fits have: each condition's or hidden coordinate's course in time, and a pair potential's force."""

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from snapsde import Fit
from snapsde_dashboards.images import COLOURS, GREY, literal

PATHS, TIMES = 2000, 30
MOST_CONDITIONS, MOST_COLUMNS = 12, 8
Z = 1.96


def figures(fit: Fit) -> Iterator[tuple[str, Figure]]:
    frame = fit.dynamics.frame
    if frame.conditions.names or frame.hidden:
        some = f", in {MOST_CONDITIONS} of the conditions" * (len(frame.conditions.followed) > MOST_CONDITIONS)
        yield f"Means over time{some}: the data's with 95% intervals, and the model's", _means(fit)
    if fit.dynamics.pair:
        yield "The force between two particles, with any 95% band. Above zero, it pushes them apart", _force(fit)


def _means(fit: Fit) -> Figure:
    frame, times, design = fit.dynamics.frame, np.array(fit.findings.times), fit.findings.conditions
    shown, count = design.followed[:: 1 + (len(design.followed) - 1) // MOST_CONDITIONS], min(frame.dim, MOST_COLUMNS)
    rows = -(-count // 4)
    figure = Figure(figsize=(max(7, 3.3 * min(count, 4)), 0.9 + 2.7 * rows), layout="constrained")
    plots = figure.subplots(rows, -(-count // rows), squeeze=False).flatten()
    ordered = design.numeric == [*design.names] and len(shown) > 2
    for j, c in enumerate(shown):
        colour = colormaps["viridis"](0.9 * j / (len(shown) - 1)) if ordered else COLOURS[j % len(COLOURS)]
        own = [k for k, member in enumerate(design.members) if member == c]
        own = sorted({*own, design.starts[design.origins[own[0]]]})
        when = np.linspace(times[own].min(), times[own].max(), TIMES)
        made = [np.nanmean(x, 0) for x in fit.at_snapshot(own[-1]).population(when.tolist(), PATHS, 0)]
        own = own[:: 1 + len(own) // TIMES]
        seen = [frame.outward(fit.seen[k]) for k in own]
        for i, plot in enumerate(plots[:count]):
            plot.plot(when, np.array(made)[:, i], color=colour, label=literal(design.title(c)))
            if i < frame.measured:
                errors = [Z * x[:, i].std() / len(x) ** 0.5 for x in seen]
                plot.errorbar(times[own], [x[:, i].mean() for x in seen], errors, fmt="o", ms=4, color=colour)
            plot.set(xlabel="time", ylabel=literal(frame.columns[i]) + " (hidden)" * (i >= frame.measured))
    for plot in plots[count:]:
        plot.set_axis_off()
    if design.names:
        lines = plots[0].get_legend_handles_labels()
        figure.legend(*lines, loc="outside lower center", ncols=min(len(shown), 4), frameon=False)
    return figure


def _force(fit: Fit) -> Figure:
    points = fit.dynamics.frame.outward(fit.seen[-1])[:500]
    apart = np.linalg.norm(points[:, None] - points, axis=2)[np.triu_indices(len(points), 1)]
    r = np.linspace(0, np.quantile(apart, 0.99), 201)[1:]
    figure = Figure(figsize=(6.5, 3.2), layout="constrained")
    plot, (force, error) = figure.add_subplot(xlabel="distance, r", ylabel="-U'(r)"), fit.pair_force(r)
    plot.plot(r, force, color=COLOURS[0])
    plot.fill_between(r, force - Z * error, force + Z * error, color=COLOURS[0], alpha=0.2, linewidth=0)
    plot.axhline(0, color=GREY, zorder=0)
    return figure
