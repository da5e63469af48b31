"""Figures for a choice: between models, among a polynomial's terms, and of the next snapshot."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from snapsde import Comparison, Design, Fit
from snapsde_dashboards.images import COLOURS, GREY, literal

MOST_MODELS, MOST_COLUMNS = 4, 4
SURE = 5
"""The colours end at so many standard errors."""
LONGEST = 60


def _short(name: str) -> str:
    return literal(name if len(name) <= LONGEST else f"{name[: LONGEST - 1]}…")


def of_comparison(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    models = comparison.models
    figure = Figure(figsize=(9, 1.1 + 0.4 * len(models)), layout="constrained")
    plot = figure.add_subplot(
        xlim=(0, 1.25), xticks=np.linspace(0, 1, 5), xlabel="weight", ylim=(len(models) - 0.5, -0.5)
    )
    colours = [COLOURS[1] if own.rejected else COLOURS[0] for own in models]
    bars = plot.barh(range(len(models)), [own.weight for own in models], color=colours)
    plot.bar_label(bars, [f"{own.weight:.3f}" + ", rejected" * own.rejected for own in models], padding=4)
    plot.set_yticks(range(len(models)), [_short(own.name) for own in models])
    yield "The weight of each model", figure
    for name, table in [*comparison.differences.items()][:MOST_MODELS]:
        yield f"Where {name} differs from the Gaussian process", _differences(table)


def _differences(table: pd.DataFrame) -> Figure:
    """For the columns whose drifts differ most."""
    worst = table.z.abs().groupby(table["column"], sort=False).mean()
    shown = [name for name in worst.index if name in worst.nlargest(MOST_COLUMNS)]
    figure = Figure(figsize=(max(4.4 * len(shown), 7), 3.8), layout="constrained")
    plots = figure.subplots(1, len(shown), squeeze=False)[0]
    for plot, name in zip(plots, shown, strict=True):
        own = table[table["column"] == name]
        points = own.iloc[:, :-4]
        if points.shape[1] == 1:
            x, y, labels = points.iloc[:, 0], own.formula, [name, "drift"]
            plot.plot(x, own.gp, ".", color="black", markersize=2, label="Gaussian process")
        else:
            telling = points.corrwith(own.z).abs() + points.corrwith(own.z.abs()).abs()
            axes = [axis for axis in points if axis in telling.fillna(0).nlargest(2)]
            x, y, labels = points[axes[0]], points[axes[1]], [str(axis).removeprefix("at ") for axis in axes]
        style = {"s": 12, "cmap": "coolwarm", "vmin": -SURE, "vmax": SURE, "label": "formula"}
        dots = plot.scatter(x, y, c=own.z, **style)
        plot.set(xlabel=literal(labels[0]), ylabel=literal(labels[1]), title=literal(f"The drift of {name}"))
        if points.shape[1] == 1:
            plot.legend(frameon=False)
    figure.colorbar(dots, ax=plots, label="formula less process, in standard errors", extend="both")
    return figure


def of_design(design: Design) -> Iterator[tuple[str, Figure]]:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    gains, errors = figure.subplots(1, 2)
    groups: dict[str, list[int]] = {}
    for k, plan in sorted(enumerate(design.plans), key=lambda pair: pair[1].time):
        groups.setdefault(plan.name.partition(", ")[2], []).append(k)
    for turn, (condition, own) in enumerate(groups.items()):
        plans = [design.plans[k] for k in own]
        times, colour = [plan.time for plan in plans], COLOURS[turn % len(COLOURS)]
        gains.plot(times, [plan.gain for plan in plans], "o-", color=colour, label=literal(condition))
        if 0 in own:
            errors.set_title(literal(f"With {condition}" * bool(condition)), size="medium")
            for i, name in enumerate(design.names):
                sizes = np.array([plan.errors[name] for plan in plans], float)
                unit = design.now[name] or np.nanmax(sizes)
                errors.plot(times, sizes / unit, "o-", color=COLOURS[i % len(COLOURS)], label=literal(name))
    gains.set(xlabel="time of the next snapshot", ylabel="gain, in bits", ylim=(0, None))
    errors.set(xlabel="time of the next snapshot", ylabel="error, over the present one", ylim=(0, None))
    errors.axhline(1, color=GREY, zorder=0)
    for plot in [errors, *[gains] * (len(groups) > 1)]:
        plot.legend(frameon=False, fontsize="small")
    yield "What one more snapshot would add", figure


def inclusion(fit: Fit) -> Iterator[tuple[str, Figure]]:
    if not (names := [*fit.inclusion]):
        return
    chances = np.reshape([*fit.inclusion.values()], (len(fit.columns), -1))
    rows, columns = chances.shape
    figure = Figure(figsize=(min(3 + 0.55 * columns, 13), 1.6 + 0.32 * rows), layout="constrained")
    plot: Axes = figure.add_subplot(xlabel="term", ylabel="in the drift of")
    image = plot.imshow(chances, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    terms = [name.partition("[")[2].removesuffix("]") or f"power {k}" for k, name in enumerate(names[:columns])]
    ticks = range(0, columns, 1 + columns // 60)
    plot.set_xticks(ticks, [literal(terms[k]) for k in ticks], rotation=45, ha="right")
    plot.set_yticks(range(rows), [*map(literal, fit.columns)])
    figure.colorbar(image, label="probability", ticks=MaxNLocator(2))
    yield "The probability that each term belongs", figure
