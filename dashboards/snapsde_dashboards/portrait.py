"""The drift as a phase portrait: streamlines over the cells, with its fixed points and limit cycles."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.spatial import KDTree

from snapsde import Fit
from snapsde.analysis.states import States
from snapsde.data.snapshots import Array
from snapsde_dashboards.images import COLOURS, GREY, literal, scattered, spanned
from snapsde_dashboards.plane import Plane

SIDE, NEIGHBOURS, REACH = 48, 24, 0.04
"""Of the mesh; and the cells that a node averages, of which a few must lie within this share of the plot's side."""
THINNEST, THICKEST = 0.4, 1.9
INK = LinearSegmentedColormap.from_list("ink", [(0, 0, 0, 0.22), (0, 0, 0, 0.9)])
MARKERS = {"attractor": ("o", COLOURS[1]), "saddle": ("X", "white"), "repeller": ("o", "white")}
MOST_MARKED, MOST_LABELLED = 30, 9


def figures(fit: Fit, plane: Plane, states: States) -> Iterator[tuple[str, Figure]]:
    t, x = states.t, plane.points
    when = f" at t = {t:g}" if not np.array_equal(fit.drift(x[:100], t), fit.drift(x[:100])) else ""
    unsure = ". Some of its parameters are not determined" * bool(fit.findings.undetermined)
    if x.shape[1] == 1:
        yield f"The drift{when}, with any 95% band and its fixed points{unsure}", _line(fit, plane, states)
        return
    figure = Figure(figsize=(8.2, 6.6), layout="constrained")
    plot = plane.plot(figure)
    dots = scattered(plot, plane.places, plane.times, s=12, alpha=0.6, cmap="viridis")
    figure.colorbar(dots, label="time of the cell", shrink=0.8).solids.set_alpha(1)  # type: ignore[union-attr]
    handles = [*_streams(fit, plane, plot, t), *_mark(states, plot, plane)]
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 5), frameon=False)
    averaged = ", averaged over nearby cells" * (x.shape[1] > 2)
    fading = ". Lines fade where it is unsure" * bool(len(states.ensemble.thetas) > 1)
    yield f"The drift{when}{plane.words}{averaged}{fading}{unsure}", figure


def _streams(fit: Fit, plane: Plane, plot: Axes, t: float | None) -> list[Line2D]:
    """Only where there are cells. Returns the key to their widths."""
    (low, high), flat = plane.limits, plane.points.shape[1] == 2
    axes = np.linspace(low, high, SIDE).T
    nodes = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    tree = KDTree(plane.places / (high - low))
    distances, near = tree.query(nodes / (high - low), [*range(1, min(NEIGHBOURS, len(plane.places)) + 1)])
    reach = max(REACH, float(np.quantile(tree.query(tree.data, [5])[0], 0.8)))
    x = nodes if flat else plane.points
    drift, errors, own_times = np.empty(x.shape), np.empty(x.shape), bool(fit.dynamics.breaks) and not flat
    for then in np.unique(plane.times).tolist() if own_times else [t]:
        rows = plane.times == then if own_times else slice(None)
        drift[rows], errors[rows] = fit.drift(x[rows], then), np.nan_to_num(fit.drift_stderr(x[rows], then))
    shown = plane.axes or slice(None)
    both = (np.linalg.norm((own / plane.scale)[:, shown], axis=1) for own in (drift, errors))
    values = np.column_stack([drift if flat else plane.moves(drift), *both])
    if not flat:
        weights = np.exp(-np.square(distances / distances[:, -1:].clip(1e-9)))[..., None]
        values = (weights * values[near]).sum(1) / weights.sum(1)
    values[distances[:, :5][:, -1] > reach] = np.nan
    u, v, size, error = np.ma.masked_invalid(values.T.reshape(4, SIDE, SIDE))
    if not (speed := np.ma.hypot(u, v)).count() or not (usual := float(f"{np.quantile(speed.compressed(), 0.9):.1g}")):
        return []

    def width(speed: Array) -> Array:
        return THINNEST + (THICKEST - THINNEST) * np.minimum(speed / usual, 1)

    sure = (size**2 / (size**2 + 2 * error**2 + 1e-300)).filled(0)
    options: dict[str, Any] = {
        "color": sure,
        "cmap": INK,
        "norm": Normalize(0, 1),
        "density": 1.1,
        "arrowsize": 1.1,
        "minlength": 0.05,
    }
    plot.streamplot(axes[0], axes[1], u, v, linewidth=width(speed.filled(0)), **options)
    return [
        Line2D([], [], color="black", lw=float(width(np.asarray(own))), label=f"speed {own:.2g}")
        for own in usual * np.array([0.2, 1])
    ]


def _mark(states: States, plot: Axes, plane: Plane) -> list[Line2D]:
    """Returns one of each kind, for the legend."""
    fit, table, handles = states.ensemble.fit, states.fixed_points(), {}
    table = table[~(table.outside & bool(plane.embedding))][:MOST_MARKED]
    x = table.iloc[:, : len(fit.columns)].to_numpy()
    places = np.c_[x, 0 * x] if x.shape[1] == 1 else plane(x) if len(x) else x
    for (name, row), place in zip(table.iterrows(), places, strict=True):
        shape, colour = MARKERS.get(row.kind, ("s", GREY))
        label = row.kind + ", outside the data" * row.outside
        style: dict[str, Any] = {
            "ms": 10,
            "mfc": colour,
            "mec": "black",
            "alpha": 0.4 if row.outside else 1,
            "scalex": False,
            "scaley": False,
        }
        if plot.get_xlim()[0] < place[0] < plot.get_xlim()[1] and plot.get_ylim()[0] < place[1] < plot.get_ylim()[1]:
            (handles[label],) = plot.plot(*place, shape, label=label, zorder=5, **style)
            if row.stable and table.stable.sum() <= MOST_LABELLED:
                chance = f" ({row.probability:.0%} sure)" * bool(np.isfinite(row.probability))
                box = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": "none", "alpha": 0.85}
                options: dict[str, Any] = {
                    "textcoords": "offset points",
                    "ha": "center",
                    "size": "small",
                    "bbox": box,
                    "zorder": 6,
                }
                plot.annotate(f"{name}{chance}", (place[0], place[1]), (0, 10), in_layout=False, **options)
    for _, row in states.limit_cycles().iterrows() if x.shape[1] > 1 else ():
        label = f"limit cycle, period {row.period:.3g}" + f" ({row.probability:.0%} sure)" * bool(
            np.isfinite(row.probability)
        )
        line = plane(np.vstack([row.orbit, row.orbit[:1]]))
        line[1:][(abs(np.diff(line, axis=0)) > np.ptp(plane.limits, axis=0) / 2).any(1)] = np.nan  # Across a seam.
        (handles[label],) = plot.plot(*line.T, color=COLOURS[1], lw=2.5, label=label, scalex=False, scaley=False)
    return [*handles.values()]


def _line(fit: Fit, plane: Plane, states: States) -> Figure:
    """Above the cells, each of which lies at the height of its time."""
    frame, (low, high) = fit.dynamics.frame, spanned(plane.points)
    ends = (
        frame.centre + frame.scale * end for end in (frame.domain.low.maximum(frame.domain.floor), frame.domain.high)
    )
    least, most = map(float, ends)
    first, last = np.r_[low, high].clip(least, most)
    x = np.linspace(first, last, 300)
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    plot, cells = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
    values, reach = fit.drift(x, states.t)[:, 0], 1.96 * fit.drift_stderr(x, states.t)[:, 0]
    seen = ~states.ensemble.support.left(frame.inward(x[:, None])).numpy() | bool(frame.counts)
    plot.plot(x, values, color=COLOURS[0], alpha=0.2)
    plot.plot(x, np.where(seen, values, np.nan), color=COLOURS[0], linewidth=2.5)
    plot.fill_between(x, values - reach, values + reach, color=COLOURS[0], alpha=0.2, linewidth=0)
    plot.axhline(0, color=GREY, zorder=0)
    plot.set(ylabel="drift", xlim=(low[0], high[0]))
    cells.scatter(plane.points[:, 0], plane.times, c=plane.times, s=12, alpha=0.25, marker="|", cmap="viridis")
    cells.set(xlabel=literal(fit.columns[0]), ylabel="time")
    if handles := _mark(states, plot, plane):
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure
