"""Fate maps, and what drives each fate."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from snapsde import FateMap, Fit
from snapsde.analysis import destinations
from snapsde.analysis.ensemble import Ensemble
from snapsde.analysis.fates import Fates
from snapsde.analysis.states import States
from snapsde_dashboards.images import COLOURS, literal, scattered
from snapsde_dashboards.plane import POINTS, Plane

MOST_FATES, GENES = 6, 6
EFFORT, MOST_TIMES = 0.25, 12
"""For the map in a fit's own report, which has no intervals."""
Z = 1.96


def of_fit(fit: Fit, plane: Plane, states: States) -> Iterator[tuple[str, Figure]]:
    """If the cells have a choice of attractors."""
    table = states.fixed_points()
    if not 2 <= (table.stable & ~table.outside).sum() <= MOST_FATES:
        return
    times = np.unique(plane.times)
    kept = np.isin(plane.times, times[:: 1 + len(times) // MOST_TIMES])
    z, ensemble = fit.dynamics.frame.inward(plane.points[kept]).double(), Ensemble.of(fit, 0)
    try:
        fates = Fates.of(
            ensemble, z, plane.times[kept], float(times[-1]), destinations.attractors(states), True, EFFORT
        )
    except destinations.NoAttractor:
        return
    figure = _maps(
        plane, plane.places[kept], dict(zip(fates.destinations.names, fates.probabilities.T.numpy(), strict=True))
    )
    yield (
        f"Each cell's fate at t = {times[-1]:g}{plane.words}. For intervals and other fates, run snapsde fates",
        figure,
    )


def of_map(found: FateMap) -> Iterator[tuple[str, Figure]]:
    fates, fit = found.fates, found.fates.ensemble.fit
    plane, some = Plane.of(fit), np.random.default_rng(0).permutation(len(fates.when))[:POINTS]
    places = plane(fit.dynamics.frame.outward(fates.z[:, some.tolist()]), fates.when[some])
    shown = found.probabilities.mean().nlargest(MOST_FATES).index.sort_values()
    each = {name: found.probabilities[name].to_numpy()[some] for name in shown}
    yield f"Each cell's fate at t = {fates.until:g}{plane.words}", _maps(plane, places, each)
    panels = {
        "time to commitment": found.commitment,
        "widest 95% interval of a fate": (found.high - found.low).max(axis=1),
    }
    panels = {label: values for label, values in panels.items() if values.notna().any()}
    figure = Figure(figsize=(5.4 * len(panels), 4.3), layout="constrained")
    for k, (label, values) in enumerate(panels.items(), 1):
        plot = plane.plot(figure, 1, len(panels), k)
        figure.colorbar(scattered(plot, places, values.to_numpy()[some], s=8, vmin=0, cmap="magma_r"), label=label)
    yield "When cells commit" + ", and how sure their fates are" * (len(panels) > 1), figure
    if len(found.names) > 1:
        yield "What raises each fate's probability, with 95% intervals", _drivers(found, [*shown])


def _grid(count: int) -> tuple[int, int]:
    return (1, count) if count < 4 else (2, (count + 1) // 2)


def _maps(plane: Plane, places: np.ndarray, probabilities: dict[str, np.ndarray]) -> Figure:
    rows, columns = _grid(len(probabilities))
    figure = Figure(figsize=(1 + 4.2 * columns, 4 * rows), layout="constrained")
    for k, (name, values) in enumerate(probabilities.items(), 1):
        plot = plane.plot(figure, rows, columns, k)
        dots = scattered(plot, places, values, s=8, vmin=0, vmax=1, cmap="coolwarm")
        plot.set_title(literal(name))
    figure.colorbar(dots, ax=figure.axes, label="probability")
    return figure


def _drivers(found: FateMap, names: list[str]) -> Figure:
    rows, columns = _grid(len(names))
    figure = Figure(figsize=(1 + 3.6 * columns, 2.7 * rows), layout="constrained")
    for k, name in enumerate(names, 1):
        own = found.drivers[found.drivers.fate == name][:GENES]
        plot = figure.add_subplot(rows, columns, k, title=literal(name), ylim=(len(own) - 0.4, -0.6))
        plot.barh(range(len(own)), own.effect, xerr=Z * own.stderr.fillna(0), color=COLOURS[4])
        plot.set_yticks(range(len(own)), [*map(literal, own.gene)])
        plot.axvline(0, color="black", linewidth=0.6)
    figure.supxlabel("change in probability, for one standard deviation more", size="medium")
    return figure
