"""moscot's TemporalProblem (Klein et al., Nature 2025), with its defaults. It needs the extra `moscot`."""

from typing import Any

import anndata
import numpy as np
import pandas as pd
from moscot.problems.time import TemporalProblem
from scipy.spatial import KDTree

from snapsde import Snapshots
from snapsde.data.snapshots import Array
from snapsde_sweeps.couplings import moved, samples

Model = tuple[tuple[float, ...], list[Array], list[Array]]
"""The times, the snapshots, and each gap's coupling."""


def fit(data: Snapshots, seed: int, **options: Any) -> Model:
    """`options` go to its `solve`."""
    clouds, shares = zip(*samples(data, seed), strict=True)
    cells = anndata.AnnData(np.concatenate(clouds))
    cells.obs["time"] = pd.Categorical(np.repeat(data.times, [*map(len, clouds)]))
    cells.obs["share"], cells.obsm["state"] = np.concatenate(shares), cells.X
    problem = TemporalProblem(cells).prepare("time", joint_attr="state", a="share", b="share").solve(**options)
    solutions = (problem.solutions[data.times[k : k + 2]] for k in range(len(clouds) - 1))
    return data.times, [*clouds], [np.asarray(own.transport_matrix, float) for own in solutions]


def push(model: Model, x: Array, t0: float, t1: float, seed: int) -> Array:
    """A coupling knows only the cells that it was made from, so any other point follows the nearest of them."""
    times, clouds, couplings = model

    def plan(k: int, x: Array) -> tuple[Array, Array]:
        return clouds[k], couplings[k - 1][KDTree(clouds[k - 1]).query(x)[1]]

    return moved(times, x, t0, t1, seed, plan)
