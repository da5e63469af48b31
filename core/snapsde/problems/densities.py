"""Densities in 1D, estimated and compared as in Yang et al.'s Figures 3 to 6."""

import warnings

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d

from snapsde.analysis.fit import Fit
from snapsde.data.snapshots import Array, Snapshots

EDGES = np.linspace(-4, 4, 401)
BANDWIDTH = 0.1
KERNELS = ("kernel", "kernel_scott")
"""Estimates from one snapshot alone: with that bandwidth, and with the one that Scott's rule gives."""


def density(cloud: Array, bandwidth: float = BANDWIDTH) -> Array:
    """A Gaussian kernel estimate between the `EDGES`. Paths that escaped show as missing area."""
    cell = EDGES[1] - EDGES[0]
    return gaussian_filter1d(np.histogram(cloud[:, 0], EDGES)[0] / len(cloud) / cell, bandwidth / cell, mode="constant")


def compare(fit: Fit, truth: Snapshots, data: Snapshots) -> pd.DataFrame:
    """The columns `time`, `x`, `truth`, `fitted` and, at the data's times, the `KERNELS`."""
    tables, seen = [], dict(zip(data.times, data.clouds, strict=True))
    for t, cloud in zip(truth.times, truth.clouds, strict=True):
        if fit.dynamics.frame.time(t) < fit.initial.time:
            continue
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            curves = {"truth": density(cloud), "fitted": density(fit.sample(t, len(cloud)))}
        if t in seen:
            widths = (BANDWIDTH, seen[t].std() * len(seen[t]) ** -0.2)
            curves |= {name: density(seen[t], width) for name, width in zip(KERNELS, widths, strict=True)}
        tables.append(pd.DataFrame({"time": t, "x": (EDGES[1:] + EDGES[:-1]) / 2, **curves}))
    return pd.concat(tables).reindex(columns=["time", "x", "truth", "fitted", *KERNELS])


def squared_errors(table: pd.DataFrame) -> pd.DataFrame:
    """Each estimate's integrated squared error, by time."""
    errors = table[["fitted", *KERNELS]].sub(table.truth, axis=0) ** 2
    return errors.groupby(table.time).sum(min_count=1) * (EDGES[1] - EDGES[0])


def density_scores(table: pd.DataFrame) -> dict[str, float]:
    errors = squared_errors(table)
    found = {"forecast_ise": errors.fitted.iloc[-1]}
    if len(seen := errors.dropna()):
        found |= {"density_ise": seen.fitted.mean(), "kernel_ise": seen[list(KERNELS)].mean().min()}
    return found
