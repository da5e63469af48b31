"""A Gaussian process's drift with its bands, what those leave open, and the growth rate."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure

from snapsde import Fit
from snapsde.data.snapshots import Array
from snapsde_dashboards.images import COLOURS, GREY, literal, scattered, spanned
from snapsde_dashboards.plane import Plane

POINTS = 2000
ARROWS = 250
BINS = 16
MOST_COLUMNS = 10
MOST_BARS = 30
DRAWS = 64
Z = 1.96


def figures(fit: Fit, plane: Plane) -> Iterator[tuple[str, Figure]]:
    points, times = plane.points[:POINTS], plane.times[:POINTS]
    if fit.findings.bands and points.shape[1] > 1:
        shown = f", for the first {MOST_COLUMNS} columns" * (points.shape[1] > MOST_COLUMNS)
        yield f"Each column's drift along that column, at any time, with its 95% band{shown}", _slices(fit, points)
        yield "The uncertainty of the drift", _open(fit, plane, points, times)
    if fit.dynamics.growth and (fit.growth(points).any() or fit.growth_stderr(points).any()):
        relative = ", relative to the population's mean" * bool(fit.dynamics.growth.size and not fit.findings.sizes)
        unsure = ". The estimate assumes equal growth, and the data cannot rule out differences" * (
            fit.findings.grows is False
        )
        what = "The standard error of the growth rate" if fit.findings.grows is False else "The growth rate"
        yield f"{what}{relative}{plane.words}{unsure}", _growth(fit, plane)


def _curve(points: Array, i: int) -> Array:
    """A path through the data along column i: in each of some bins, the point nearest their middle."""
    middles, scale = [], points.std(0)
    for part in np.array_split(points[points[:, i].argsort()], min(BINS, len(points))):
        middles.append(part[(((part - np.median(part, 0)) / scale) ** 2).sum(1).argmin()])
    return np.array(middles)


def _slices(fit: Fit, points: Array) -> Figure:
    count = min(points.shape[1], MOST_COLUMNS)
    rows = -(-count // 5)
    figure = Figure(figsize=(min(max(2.7 * count, 8), 13), 0.7 + 2.4 * rows), layout="constrained")
    plots, drift = figure.subplots(rows, -(-count // rows), squeeze=False).flatten(), fit.drift(points)
    for i, plot in enumerate(plots[:count]):
        x = _curve(points, i)
        plot.plot(points[:, i], drift[:, i], ".", color=GREY, markersize=2, label="at each point")
        label = "at typical points, with the band"
        plot.errorbar(
            x[:, i], fit.drift(x)[:, i], Z * fit.drift_stderr(x)[:, i], fmt="o", color=COLOURS[0], ms=3, label=label
        )
        plot.axhline(0, color="black", linewidth=0.6)
        plot.set(xlabel=literal(fit.columns[i]), xlim=[end[i] for end in spanned(points)])
    for plot in plots[count:]:
        plot.set_axis_off()
    figure.supylabel("drift", size="medium")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _open(fit: Fit, plane: Plane, points: Array, times: Array) -> Figure:
    """Each column's error beside its drift; where the errors are; and the change that the draws most disagree on."""
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    cells = figure.add_gridspec(1, 3, width_ratios=(0.7, 1.15, 1))
    bars, where, way = figure.add_subplot(cells[0]), plane.plot(figure, cells[1]), figure.add_subplot(cells[2])
    sizes, errors = np.array(fit.findings.bands).T
    shown = np.sort(np.argsort(-sizes - errors)[:MOST_BARS])
    bars.barh(range(len(shown)), sizes[shown], color=GREY, label="drift")
    bars.barh(range(len(shown)), errors[shown], 0.35, color=COLOURS[1], label="standard error")
    bars.set_yticks(range(len(shown)), [literal(fit.columns[i]) for i in shown], size="small")
    bars.set(
        title="By column",
        xlabel="standard deviations moved in the experiment",
        ylim=(len(shown) - 0.4, -1.2 - len(shown) / 8),
    )
    bars.legend(frameon=False, ncols=2, loc="upper center", fontsize="small", columnspacing=0.8)

    unit = fit.dynamics.frame.unit("drift")[:, 0].numpy()
    shares, deviates = np.empty(len(points)), bool(fit.dynamics.breaks)
    for t in np.unique(times) if deviates else times[:1]:
        now = (times == t) | (not deviates)
        shares[now] = np.linalg.norm(fit.drift_stderr(points[now], t) / unit, axis=1)
    shares *= 100 / max(float(np.linalg.norm(sizes)), 1e-300)
    dots = scattered(where, plane.places[:POINTS], shares, s=6, vmin=0, vmax=np.quantile(shares, 0.99))
    figure.colorbar(dots, label="standard error, % of the usual drift")
    where.set_title("By place, when it was measured")

    assert fit.draws is not None
    x = points[:ARROWS]
    changes = np.stack([replace(fit, theta=draw.double()).drift(x) for draw in fit.draws[:DRAWS]]) - fit.drift(x)
    _, strengths, modes = np.linalg.svd((changes / unit).reshape(len(changes), -1), full_matrices=False)
    mode = modes[0].reshape(x.shape)
    i, j = np.sort(np.argsort(-np.square(mode).sum(0))[:2])
    _plane(fit, way, points, i, j).plot(points[:, i], points[:, j], ".", color=GREY, markersize=2, zorder=0)
    way.quiver(x[:, i], x[:, j], *(mode * unit)[:, [i, j]].T, color=COLOURS[1], angles="xy", pivot="middle")
    way.set_title(f"Least known motion ({strengths[0] ** 2 / np.square(strengths).sum():.0%} of variance)")
    return figure


def _growth(fit: Fit, plane: Plane) -> Figure:
    points = plane.points[:POINTS]
    rates, errors = fit.growth(points), fit.growth_stderr(points)
    figure = Figure(figsize=(11, 4.2) if points.shape[1] > 1 else (6.5, 3.2), layout="constrained")
    if points.shape[1] == 1:
        order, plot = points[:, 0].argsort(), figure.add_subplot(xlabel=literal(fit.columns[0]), ylabel="growth rate")
        plot.plot(points[order, 0], rates[order], color=COLOURS[0])
        plot.fill_between(points[order, 0], *(rates + Z * errors * [[-1], [1]])[:, order], color=COLOURS[0], alpha=0.2)
        return figure
    norm: Normalize = CenteredNorm(halfrange=float(np.quantile(abs(rates), 0.99)) or 1)
    panels = [(rates, "birth less death, per unit of time", "coolwarm", norm)] * bool(rates.any())
    if np.isfinite(errors).all() and errors.any():
        panels.append((errors, "standard error", "viridis", Normalize(0, float(np.quantile(errors, 0.99)) or 1)))
    figure.set_figwidth(5.5 * len(panels))
    for k, (values, label, colours, scale) in enumerate(panels, 1):
        plot = plane.plot(figure, 1, len(panels), k)
        dots = scattered(plot, plane.places[:POINTS], values, s=8, cmap=colours, norm=scale)
        figure.colorbar(dots, label=label)
    return figure


def _plane(fit: Fit, plot: Axes, points: Array, i: int, j: int) -> Axes:
    low, high = spanned(points)
    plot.set(xlabel=literal(fit.columns[i]), ylabel=literal(fit.columns[j]))
    plot.set(xlim=(low[i], high[i]), ylim=(low[j], high[j]))
    return plot
