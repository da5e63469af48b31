"""The figures that a study can name."""

from collections.abc import Callable

from matplotlib.figure import Figure

from snapsde_dashboards import arms, benchmark, clouds, densities, drifts, matrices, overview, scaling, training
from snapsde_dashboards.view import View

OVERVIEW = ("scaling", "cost")
"""Every study has these."""
NEED_FITS = {"drifts", "clouds", "forecast", "densities", "density-errors", "figure-1"}
FIGURES: dict[str, Callable[[View], Figure]] = {
    "scaling": overview.scaling,
    "cost": overview.cost,
    "errors": scaling.errors,
    "figure-14": scaling.figure_14,
    "dimensions": scaling.dimensions,
    "training": training.parameters,
    "wall-time": training.wall_time,
    "drifts": drifts.draw,
    "clouds": clouds.draw,
    "forecast": densities.forecast,
    "densities": densities.over_time,
    "density-errors": densities.errors,
    "figure-1": matrices.figure_1,
    "arms": arms.scores,
    "factors": arms.factors,
    "benchmark": benchmark.draw,
}
