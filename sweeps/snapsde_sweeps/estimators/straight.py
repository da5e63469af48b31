"""Straight lines, along the exact transport of least squared length to the next snapshot (McCann, 1997)."""

import ot

from snapsde import Snapshots
from snapsde.data.snapshots import Array
from snapsde_sweeps.couplings import moved, samples


def fit(data: Snapshots, seed: int) -> Snapshots:
    return data


def push(data: Snapshots, x: Array, t0: float, t1: float, seed: int) -> Array:
    def plan(k: int, x: Array) -> tuple[Array, Array]:
        ends, shares = samples(data, seed)[k]
        return ends, ot.emd(ot.unif(len(x)), shares, ot.dist(x, ends), numItermax=2**31 - 1)

    return moved(data.times, x, t0, t1, seed, plan)
