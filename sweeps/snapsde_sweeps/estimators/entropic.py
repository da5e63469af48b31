"""Straight lines, along the entropic transport to the next snapshot (Cuturi, 2013; Schiebinger et al., 2019)."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import ot
from scipy.special import softmax

from snapsde import Snapshots
from snapsde.data.snapshots import Array
from snapsde_sweeps.couplings import moved, samples

STEPS, TOLERANCE = 1000, 1e-3

Model = tuple[tuple[float, ...], list[tuple[Array, Array, float]]]
"""The times; and for each gap, the points at its end, the logarithms of their scalings, and the entropy's weight."""


def fit(data: Snapshots, seed: int, epsilon: float = 0.05) -> Iterator[Model]:
    """A step is one of Sinkhorn's. `epsilon` is the entropy's weight, as a share of the mean cost."""
    gaps = [*pairwise(samples(data, seed))]
    kernels, heats = [], []
    for (x, _), (y, _) in gaps:
        heats.append(epsilon * (cost := ot.dist(x, y)).mean())
        kernels.append(np.exp(-((cost - cost.min(1, keepdims=True)) / heats[-1]).clip(max=300)))
    scalings = [shares for _, (_, shares) in gaps]
    for _ in range(STEPS):
        missed = 0.0
        for k, (((_, a), (_, b)), kernel) in enumerate(zip(gaps, kernels, strict=True)):
            arriving = (a / (kernel @ scalings[k])) @ kernel
            missed, scalings[k] = max(missed, abs(arriving * scalings[k] - b).sum()), b / arriving
        yield data.times, [(y, np.log(v), heat) for (_, (y, _)), v, heat in zip(gaps, scalings, heats, strict=True)]
        if missed < TOLERANCE:
            return


def push(model: Model, x: Array, t0: float, t1: float, seed: int) -> Array:
    def plan(k: int, x: Array) -> tuple[Array, Array]:
        ends, log_scalings, heat = model[1][max(k - 1, 0)]
        return ends, softmax(log_scalings - ot.dist(x, ends) / heat, 1)

    return moved(model[0], x, t0, t1, seed, plan)
