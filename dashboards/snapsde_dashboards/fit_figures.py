"""The figures of the reports."""

import warnings
from collections.abc import Iterable

import numpy as np
from matplotlib.figure import Figure

from snapsde import Comparison, Design, FateMap, Fit
from snapsde_dashboards import (
    animation,
    bands,
    choices,
    comparison,
    courses,
    estimates,
    fates,
    landscape,
    network,
    portrait,
)
from snapsde_dashboards.images import render
from snapsde_dashboards.plane import Plane

POPULATION = 1000


def figures(result: Fit | Comparison | Design | FateMap) -> dict[str, bytes]:
    """PNG images by caption."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # Escaped paths show as missing area.
        if isinstance(result, Fit):
            return _of_fit(result) if result.findings.steps or result.errors is not None else {}
        if isinstance(result, FateMap):
            return _rendered(fates.of_map(result))
        return _rendered(choices.of_design(result) if isinstance(result, Design) else choices.of_comparison(result))


def _rendered(drawn: Iterable[tuple[str, Figure]], prefix: str = "") -> dict[str, bytes]:
    return {prefix + caption: render(figure, "png") for caption, figure in drawn}


def _of_fit(fit: Fit) -> dict[str, bytes]:
    found = _rendered(
        [*choices.inclusion(fit), *courses.figures(fit), *comparison.figures(fit), *estimates.misfit(fit.findings)]
    )
    for where, own in (ends := _ends(fit)):
        plane = Plane.of(own)
        # With deviations, it shows the field that they share.
        states = own.states(None if fit.dynamics.breaks else float(plane.times.min() + plane.times.max()) / 2)
        for part in (portrait.figures, landscape.figures, fates.of_fit):
            found |= _rendered(part(own, plane, states), where)
        found |= _rendered(bands.figures(own, plane), where)
    found |= {ends[-1][0] + caption: png for caption, png in animation.images(own, plane).items()}
    return found | _rendered(
        [*network.figures(fit), *estimates.intervals(fit.findings), *estimates.convergence(fit.findings)]
    )


def _ends(fit: Fit) -> list[tuple[str, Fit]]:
    """In its first condition and its last, each after the words for it. Particles that interact are the last ones."""
    design, found = fit.findings.conditions, []
    for c in dict.fromkeys([design.followed[0], design.followed[-1]]):
        own, words = fit.under(design.covariates(c)), f"With {design.title(c)}. " * bool(design.names)
        if fit.dynamics.interacts:
            own = own.among(own.places(last := own.snapshots[-1])[:POPULATION])
            words += f"Among the particles at t = {fit.findings.times[last]:g}. "
        found.append((words, own))
    return found
