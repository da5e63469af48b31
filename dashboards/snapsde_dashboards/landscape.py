"""A fit's drift and its potential, faded where there are no data."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from snapsde import Fit
from snapsde.data.snapshots import Array
from snapsde_dashboards.comparison import pooled
from snapsde_dashboards.images import COLOURS, GREY, literal, spanned

POINTS = 10_000
NEIGHBOURS = 8
REACH = 0.05
"""As a share of the plot's side. A place is shown in full if it has `NEIGHBOURS` points this near."""
FAINTEST = 0.1


def figures(fit: Fit) -> Iterator[tuple[str, Figure]]:
    points, times = pooled(fit)
    points = points[:: 1 + len(points) // POINTS]
    t = (
        None if fit.dynamics.breaks else float(times[0] + times[-1]) / 2
    )  # With deviations, it shows the field they share.
    d, timed = points.shape[1], not np.array_equal(fit.drift(points[:100], t), fit.drift(points[:100]))
    frame, (low, high) = fit.dynamics.frame, spanned(points[:, :2])
    lowest, highest = (
        (frame.centre + frame.scale * end)[:2, 0].numpy()
        for end in (frame.domain.low.maximum(frame.domain.floor), frame.domain.high)
    )
    low, high = np.maximum(low, lowest), np.minimum(high, highest)
    whole = np.isin(frame.columns, frame.counts)  # Counts fill the space between them.
    points = abs(points + whole * np.random.default_rng(0).uniform(-0.5, 0.5, points.shape)) * whole + points * ~whole
    tree = KDTree((points[:, :2] - low) / (high - low))
    where = (f" at t = {t:g}" if timed else "") + ", faded where there are no data"
    where += ". Some of its parameters are not determined" * bool(fit.findings.undetermined)

    def mesh(side: int) -> tuple[Array, Array, np.ndarray]:
        """Places, how clearly to show each, and the nearest points."""
        shares = np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * len(low)), -1).reshape(-1, len(low))
        distances, near = tree.query(shares, [*range(1, min(NEIGHBOURS, len(points)) + 1)])
        return (
            low + shares * (high - low),
            (2 - distances[:, -1] / (REACH if d > 1 else REACH / 3)).clip(FAINTEST, 1),
            near,
        )

    if d == 1:
        x, clear, _ = mesh(300)
        for name, values in (("drift", fit.drift(x, t)[:, 0]), ("potential", np.asarray(fit.potential(x, t)))):
            figure, plot = _axes(fit, name)
            plot.plot(x, values, color=COLOURS[0], alpha=0.2)
            plot.plot(x, np.where(clear > 0.5, values, np.nan), color=COLOURS[0], linewidth=2.5)
            if name == "drift" and np.isfinite(reach := 1.96 * fit.drift_stderr(x, t)[:, 0]).all() and reach.any():
                plot.fill_between(x[:, 0], values - reach, values + reach, color=COLOURS[0], alpha=0.2, linewidth=0)
                name += " and its 95% band"
            plot.axhline(0, color=GREY, zorder=0)
            yield f"The {name}{where}", figure
        return
    x, clear, near = mesh(23)
    arrows = (fit.drift(x, t) if d == 2 else fit.drift(points, t)[near, :2].mean(1)) / (high - low)
    lengths = np.hypot(*arrows.T)
    usual = np.quantile(lengths[clear >= np.quantile(clear, 0.9)], 0.9) + 1e-300
    figure, plot = _axes(fit)
    plot.plot(*points[:, :2].T, ".", color=GREY, markersize=2, zorder=0)
    arrows = arrows / np.maximum(lengths, usual)[:, None] * (high - low) / 20
    plot.quiver(*x.T, *arrows.T, alpha=clear, color=COLOURS[0], angles="xy", scale_units="xy", scale=1)
    plot.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    yield "The drift" + " in the first two columns, averaged over nearby points" * (d > 2) + where, figure

    x, clear, _ = mesh(side := 70)
    if (heights := fit.potential(np.c_[x, np.tile(np.median(points[:, 2:], 0), (len(x), 1))], t)) is not None:
        figure, plot = _axes(fit)
        limits = np.nanquantile(heights[clear >= np.quantile(clear, 0.9)], [0, 1])
        image = plot.imshow(
            heights.reshape(side, side),
            alpha=clear.reshape(side, side),
            vmin=limits[0],
            vmax=limits[1],
            extent=(low[0], high[0], low[1], high[1]),
            origin="lower",
            aspect="auto",
            interpolation="bilinear",
        )
        plot.contour(
            *x.T.reshape(2, side, side),
            heights.reshape(side, side),
            np.unique(np.linspace(limits[0], limits[1], 10)),
            colors="white",
            linewidths=0.5,
        )
        figure.colorbar(image, label="potential")
        yield "The potential" + ", with the other columns at their medians" * (d > 2) + where, figure


def _axes(fit: Fit, height: str | None = None) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.5, 3.2 if height else 5.4), layout="constrained")
    return figure, figure.add_subplot(xlabel=literal(fit.columns[0]), ylabel=height or literal(fit.columns[1]))
