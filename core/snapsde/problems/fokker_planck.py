"""The law of a one-dimensional diffusion, exact in time and second order in space."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import eigh_tridiagonal

from snapsde.data.snapshots import Array

DECAYED = 50.0
"""A mode that has decayed by this many e-folds at the first time is left out."""


def distributions(
    potential: Callable[[Array], Array],
    sigma: float,
    density: Callable[[Array], Array],
    edges: Array,
    times: Sequence[float],
) -> Array:
    """The cumulative distribution at equally spaced `edges` for each time, (len(times), len(edges)).

    The equation is dX = -V'(X) dt + σ dB between reflecting walls, from `density` at time 0. Cells exchange mass at
    rates in detailed balance with exp(-2V/σ²). Scaled by that density's root, the generator is symmetric, and its
    modes decay independently.
    """
    x = (edges[1:] + edges[:-1]) / 2
    root, hop = np.exp(-potential(x) / sigma**2), sigma**2 / (2 * (x[1] - x[0]) ** 2)
    leaving = hop * (np.append(root[1:], 0) + np.append(0, root[:-1])) / root
    rates, modes = eigh_tridiagonal(
        leaving, np.full(len(x) - 1, -hop), select="v", select_range=(-1, DECAYED / min(times))
    )
    amplitudes = (density(x) / root) @ modes
    mass = (np.exp(-np.outer(times, rates)) * amplitudes) @ modes.T * root
    cumulative: Array = np.pad(mass.clip(min=0).cumsum(1), ((0, 0), (1, 0)))
    return cumulative / cumulative[:, -1:]
