"""The figures of a fit's report."""

import warnings

import numpy as np

from snapsde import Fit
from snapsde_dashboards import bands, comparison, estimates, landscape
from snapsde_dashboards.images import render


def figures(fit: Fit) -> dict[str, bytes]:
    """PNG images by caption."""
    if not fit.findings.steps and fit.errors is None:
        return {}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # Escaped paths show as missing area.
        drawn = [*comparison.figures(fit), *estimates.misfit(fit.findings), *landscape.figures(fit)]
        drawn += [*bands.figures(fit), *estimates.intervals(fit.findings), *estimates.convergence(fit.findings)]
        return {caption: render(figure, "png") for caption, figure in drawn}
