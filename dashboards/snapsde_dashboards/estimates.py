"""A fit's findings as figures: its intervals, where it misses, and how it converged."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from snapsde.results.findings import Findings
from snapsde_dashboards.images import COLOURS, GREY, literal

MOST_ROWS = 40
SURPRISE = 6
"""The colours end at a p-value of 10 to minus this."""


def intervals(findings: Findings) -> Iterator[tuple[str, Figure]]:
    """Each on its own scale, since their units differ."""
    every = findings.estimates
    rows = [(name, p.value, ends) for name, p in every.items() if p.value and (ends := findings.interval(name))]
    if not (shown := rows[:MOST_ROWS]):
        return
    figure = Figure(figsize=(7, 0.9 + 0.3 * len(shown)), layout="constrained")
    plot = figure.add_subplot(
        xticks=[0], xlim=(-1.1, 1.1), ylim=(len(shown) - 0.5, -0.5), xlabel="each on its own scale"
    )
    plot.axvline(0, color=GREY)
    for row, (_, value, ends) in enumerate(shown):
        unit = max(abs(end) if np.isfinite(end) else 2 * abs(value) for end in ends) or 1
        plot.plot(np.divide(ends, unit).clip(-2, 2), [row, row], "|-", value / unit, row, ".", color=COLOURS[0])
    plot.set_yticks(range(len(shown)), [literal(name) for name, _, _ in shown])
    plot.secondary_yaxis("right").set_yticks(
        range(len(shown)), [f"{value:.4g} ({low:.4g} to {high:.4g})" for _, value, (low, high) in shown]
    )
    yield "Estimates, with 95% intervals" + f" (the first {MOST_ROWS})" * (len(rows) > MOST_ROWS), figure


def misfit(findings: Findings) -> Iterator[tuple[str, Figure]]:
    if not findings.misfits:
        return
    places = {name: i for i, name in enumerate([*findings.columns, None])}
    table = (
        pd.Series({(places[name], k): p for k, name, p in findings.places}).sort_index().unstack().sort_index(axis=1)
    )
    design = findings.conditions
    labels = [
        f"{findings.times[k]:g}" + f"\n{design.label(design.covariates(design.members[k]))}" * bool(design.names)
        for k in map(int, table.columns)
    ]
    table = table.loc[table.min(axis=1).nsmallest(MOST_ROWS).index].sort_index()
    (rows, columns), names = table.shape, [*findings.columns, "(together)"]
    figure = Figure(figsize=(min(3.5 + 0.8 * columns, 13), max(2.2, 1 + 0.35 * rows)), layout="constrained")
    plot, surprise = (
        figure.add_subplot(xlabel=literal(", and ".join(["time", *design.names]))),
        -np.log10(table.to_numpy().clip(10.0**-SURPRISE)),
    )
    image = plot.imshow(surprise, cmap="OrRd", vmin=0, vmax=SURPRISE, aspect="auto")
    plot.set_xticks(ticks := range(0, columns, 1 + columns // 25), [literal(labels[k]) for k in ticks])
    plot.set_yticks(range(rows), [literal(names[i]) for i in table.index])
    for (i, k), p in np.ndenumerate(table.to_numpy() if columns <= 12 else np.empty((0, 0))):
        text = "" if np.isnan(p) else f"{p:.1g}" if p > 1e-99 else "<1e-99"
        plot.text(k, i, text, ha="center", va="center", size="small", color="white" if surprise[i, k] > 4 else "black")
    figure.colorbar(image, ticks=[0, 2, 4, SURPRISE], label="p-value").set_ticklabels(["1", "0.01", "1e-4", "1e-6"])
    yield "Where the model misses: a test of each time and column", figure


def convergence(findings: Findings) -> Iterator[tuple[str, Figure]]:
    if len(findings.losses) > 1:
        steps, losses = np.array(findings.losses).T
        figure, searched = Figure(figsize=(6.5, 2.8), layout="constrained"), findings.method.optimiser == "gauss-newton"
        plot = figure.add_subplot(xlabel="step", ylabel="loss", yscale="log" if losses.min() > 0 else "linear")
        plot.plot(steps, losses, ".-" if searched else "-", color=COLOURS[0])
        yield "Convergence" + ". The loss jumps where a search restarts, or grows more exact" * searched, figure
