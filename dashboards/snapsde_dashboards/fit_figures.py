"""The figures of the reports."""

import warnings

import numpy as np

from snapsde import Comparison, Design, Fit
from snapsde_dashboards import bands, choices, comparison, courses, estimates, landscape
from snapsde_dashboards.images import render

POPULATION = 1000


def figures(fit: Fit | Comparison | Design) -> dict[str, bytes]:
    """PNG images by caption."""
    if not isinstance(fit, Fit):
        with warnings.catch_warnings(action="ignore"):
            each = choices.of_design(fit) if isinstance(fit, Design) else choices.of_comparison(fit)
            return {caption: render(figure, "png") for caption, figure in each}
    if not fit.findings.steps and fit.errors is None:
        return {}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # Escaped paths show as missing area.
        drawn = [
            *choices.inclusion(fit),
            *courses.figures(fit),
            *comparison.figures(fit),
            *estimates.misfit(fit.findings),
        ]
        for where, own in _ends(fit):
            drawn += [(where + caption, figure) for caption, figure in (*landscape.figures(own), *bands.figures(own))]
        drawn += [*estimates.intervals(fit.findings), *estimates.convergence(fit.findings)]
        return {caption: render(figure, "png") for caption, figure in drawn}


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
