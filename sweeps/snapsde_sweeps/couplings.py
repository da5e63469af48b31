"""What estimators that couple snapshots share: a point moves in a straight line to a partner in the next one."""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from snapsde import Snapshots
from snapsde.data.snapshots import Array
from snapsde.folds import MOST_POINTS, Cloud


def samples(data: Snapshots, seed: int) -> list[Cloud]:
    """Of each snapshot, as many points as a coupling can hold, with their shares."""
    rng, found = np.random.default_rng(seed), []
    for k, cloud in enumerate(data.clouds):
        weights = data.weights[k].astype(float) if data.weights else np.ones(len(cloud))
        rows = rng.permutation(weights.nonzero()[0])[:MOST_POINTS]
        found.append((cloud[rows].astype(float), weights[rows] / weights[rows].sum()))
    return found


def moved(
    times: tuple[float, ...],
    x: Array,
    t0: float,
    t1: float,
    seed: int,
    plan: Callable[[int, Array], tuple[Array, Array]],
) -> Array:
    """`plan(k, x)` gives snapshot k's points (m, d), and the odds (n, m) that each of x goes to each of them.

    Past the last snapshot, nothing moves.
    """
    rng = np.random.default_rng(seed)
    while t0 < t1 and (k := bisect_right(times, t0)) < len(times):
        ends, odds = plan(k, x)
        totals = odds.cumsum(1)
        partners = ends[(totals < rng.random((len(x), 1)) * totals[:, -1:]).sum(1)]
        x, t0 = x + (min(t1, times[k]) - t0) / (times[k] - t0) * (partners - x), times[k]
    return x
