"""The figures that a study can name."""

from collections.abc import Callable

from matplotlib.figure import Figure

from snapsde_dashboards import arms, clouds, densities, drifts, matrices, scaling, training
from snapsde_dashboards.view import View

FIGURES: dict[str, Callable[[View], Figure]] = {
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
}
