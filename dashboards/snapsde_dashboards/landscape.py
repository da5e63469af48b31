"""A fit's potential, faded where there are no data, with its barriers."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from snapsde import Fit
from snapsde.analysis.states import States
from snapsde_dashboards.images import COLOURS, literal, spanned
from snapsde_dashboards.plane import Plane

NEIGHBOURS = 4
REACH = 0.05
"""As a share of the plot's side. A place is shown in full if it has `NEIGHBOURS` points this near."""
FAINTEST = 0.1
MOST_BARRIERS = 4


def figures(fit: Fit, plane: Plane, states: States) -> Iterator[tuple[str, Figure]]:
    frame, points, axes = fit.dynamics.frame, plane.points, plane.axes or [0, 1]
    if fit.potential(points[:1], states.t) is None:
        return
    places = plane.places if len(plane.axes) == 2 else points[:, axes]
    lowest, highest = (
        (frame.centre + frame.scale * end)[axes, 0].numpy()
        for end in (frame.domain.low.maximum(frame.domain.floor), frame.domain.high)
    )
    (low, high), side = np.clip(spanned(places), lowest, highest), 300 if len(axes) == 1 else 70
    shares = np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * len(axes)), -1).reshape(-1, len(axes))
    distances = KDTree((places - low) / (high - low)).query(shares, [min(NEIGHBOURS, len(points))])[0][:, 0]
    clear = (2 - distances / (REACH if axes[1:] else REACH / 3)).clip(FAINTEST, 1)
    x = np.tile(np.median(points, 0), (len(shares), 1))
    x[:, axes] = low + shares * (high - low)
    near = KDTree(shares).query((places - low) / (high - low))[1]  # The colours span the heights at the data.
    heights, names = np.asarray(fit.potential(x, states.t)), [literal(fit.columns[i]) for i in axes]
    figure = Figure(figsize=(6.5, 5.4 if axes[1:] else 3.2), layout="constrained")
    plot = figure.add_subplot(xlabel=names[0], ylabel=[*names, "potential"][1])
    if axes[1:]:
        limits, mesh = np.nanquantile(heights[near], [0, 0.9]), heights.reshape(side, side)
        image = plot.imshow(
            mesh,
            alpha=clear.reshape(side, side),
            vmin=limits[0],
            vmax=limits[1],
            extent=(low[0], high[0], low[1], high[1]),
            origin="lower",
            aspect="auto",
            interpolation="bilinear",
        )
        levels = np.unique(np.linspace(limits[0], limits[1], 10))
        plot.contour(*x[:, axes].T.reshape(2, side, side), mesh, levels, colors="white", linewidths=0.5)
        figure.colorbar(image, label="potential", extend="max")
    else:
        plot.plot(x, heights, color=COLOURS[0], alpha=0.2)
        plot.plot(x, np.where((clear > 0.5) | bool(frame.counts), heights, np.nan), color=COLOURS[0], linewidth=2.5)
    barriers = [
        f"{row.height:.3g}" + f" ± {row.stderr:.2g}" * bool(np.isfinite(row.stderr)) + f" from {row.source}"
        for _, row in states.barriers()
        .loc[lambda table: ~(table.probability < 0.5)]
        .nsmallest(MOST_BARRIERS, "height")
        .iterrows()
    ]
    if barriers:
        plot.set_title(f"Barriers: {'; '.join(barriers)}", size="small", wrap=True)
    others = ", with the other columns at their medians" * (points.shape[1] > 2)
    yield f"The potential{others}, faded where there are no data", figure
