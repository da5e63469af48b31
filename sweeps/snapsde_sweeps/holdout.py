"""A score that needs no truth: how well a fit forecasts data that it was not given."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from snapsde import Fit, InputError, Snapshots
from snapsde.data.snapshots import Array
from snapsde.results.equation import Equation
from snapsde.validation import on_scale, pooled_scale

POINTS = 2000
"""In each cloud that is compared. A distance costs their square."""


def split(data: Snapshots, share: float, same: bool, seed: int) -> tuple[Snapshots, Snapshots]:
    """The data to fit, and those held out: a share of each snapshot, or of the labelled particles.

    Taking points from the `same` unlabelled particles would orphan their partners, so those lose their last times.
    """
    if same and not data.labelled:
        if data.conditions.names:
            raise InputError("With conditions, unlabelled particles have no last times to hold out. Set holdout to 0.")
        if (kept := len(data.times) - max(1, round(share * (len(data.times) - 1)))) < 2:
            raise InputError(
                "Holding out the last snapshots would leave fewer than two. Lower holdout, or set it to 0."
            )
        return _times(data, slice(kept)), _times(data, slice(kept - 1, None))
    places = _places(data, seed)
    held = [place < share * (1 + max(map(np.max, places)) if data.labelled else len(place)) for place in places]
    return _rows(data, [~rows for rows in held]), _rows(data, held)


def thinned(data: Snapshots, n: int, seed: int) -> Snapshots:
    """At most n points of each snapshot or, with labels, n particles."""
    return _rows(data, [place < n for place in _places(data, seed + 1)])


def _places(data: Snapshots, seed: int) -> list[NDArray[np.intp]]:
    """Each point's place in a random order, which is one order for all sightings of a labelled particle."""
    rng = np.random.default_rng([seed, *data.counts])
    if not data.labelled:
        return [rng.permutation(count) for count in data.counts]
    order = rng.permutation(1 + max(map(np.max, data.ids)))
    return [order[own] for own in data.ids]


def _times(data: Snapshots, which: slice) -> Snapshots:
    return Snapshots(data.times[which], data.clouds[which], data.columns)


def _rows(data: Snapshots, chosen: Sequence[NDArray[np.bool_]]) -> Snapshots:
    if sum(bool(rows.any()) for rows in chosen) < 2:
        raise InputError("There are too few points to hold some out. Set holdout to 0.")
    return data.rows(chosen)


def energy(x: Array, y: Array) -> float:
    """The energy distance between clouds (n, d) and (m, d): 2 E|X - Y| - E|X - X'| - E|Y - Y'|."""
    from scipy.spatial.distance import cdist  # Slow to import.

    return float(2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean())


def carried(equation: Equation, held: Snapshots) -> float:
    """Each snapshot is carried to the next. With labels, the clouds are of each particle's start and move."""
    pairs, rng = [], np.random.default_rng(0)
    for k, (a, b) in enumerate(held.conditions.gaps):
        before, after, condition = (
            held.clouds[a],
            held.clouds[b],
            held.conditions.covariates(held.conditions.members[b]),
        )
        if held.labelled:
            _, i, j = np.intersect1d(held.ids[a], held.ids[b], return_indices=True)
            before, after = before[i], after[j]
        if not len(before):
            continue
        starts = before[np.resize(rng.permutation(len(before)), POINTS)]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            pushed = equation.push(starts, held.times[a], held.times[b], k, condition)
        ends, shares = pushed.points, np.nan_to_num(pushed.weights, nan=1)
        if equation.dynamics.growth:
            ends = ends[rng.choice(POINTS, POINTS, p=shares / shares.sum())]
        pairs += [(np.c_[starts, ends - starts], np.c_[before, after - before]) if held.labelled else (ends, after)]
    return _mean_energy(pairs)


def observed(fit: Fit, held: Snapshots) -> float:
    """For noisy or partial snapshots, which cannot be carried: each is compared with the fit's own."""
    design = held.conditions
    conditions = [design.covariates(design.acting(member)) for member in design.members]
    return _mean_energy(
        (fit.observe(t, POINTS, 0, own), x) for t, x, own in zip(held.times, held.clouds, conditions, strict=True)
    )


def _mean_energy(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Between made clouds and seen ones, in columns scaled to the pooled spread of those seen."""
    made, seen = zip(*pairs, strict=True)
    (centre, spread), rng = pooled_scale(seen), np.random.default_rng(0)

    def scaled(cloud: Array) -> Array:
        return on_scale(cloud[rng.permutation(len(cloud))[:POINTS]], centre, spread)

    return float(np.mean([energy(scaled(x), scaled(y)) for x, y in zip(made, seen, strict=True)]))
