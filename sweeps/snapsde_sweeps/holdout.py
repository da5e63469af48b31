"""A score that needs no truth: how well a fit forecasts data that it was not given."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from snapsde import SDE, Fit, InputError, Snapshots
from snapsde.data.snapshots import Array
from snapsde.errors import unknown
from snapsde.folds import Fold, folds, on_scale, pooled_scale
from snapsde.results.equation import Pushed
from snapsde_sweeps.curves import FORECAST
from snapsde_sweeps.trial import HELD_OUT, W1, Trial

POINTS = 2000
"""In each cloud that is compared. A distance costs their square."""
GLANCE_POINTS, GLANCE_GAPS = 500, 3
"""For a point of a curve."""


class Forecaster(Protocol):
    def push(self, x: Any, t0: float, t1: float, seed: int = 0, condition: Any = None) -> Pushed: ...


@dataclass(frozen=True, eq=False)
class Split:
    """The data that are `kept` for a fit of `sde`, and those `held` out: a share of them, or the time of a `fold`."""

    kept: Snapshots
    sde: SDE
    held: Snapshots | None = None
    fold: Fold | None = None

    @classmethod
    def of(cls, trial: Trial, data: Snapshots) -> Self:
        if trial.leave_out is not None:
            every = {fold.name: fold for fold in folds(data, trial.sde, "time", trial.seed, trial.particles == "same")}
            if not (fold := every.get(trial.leave_out)):
                raise unknown("inner time", trial.leave_out, map(str, every))
            ends = {end for k, (before, _, _) in fold.left_out.items() for end in (before, k)}
            held = fold.own.rows([np.full(count, k in ends) for k, count in enumerate(fold.data.counts)])
            return cls(fold.rest, fold.model, _evened(held), fold)
        if not trial.holdout:
            return cls(data, trial.sde)
        kept, held = split(data, trial.holdout, trial.particles != "fresh", trial.seed)
        return cls(kept, trial.sde, _evened(held))

    @property
    def carries(self) -> bool:
        return self.held is not None and not (self.sde.distorted or self.sde.hidden)

    def energy(self, model: Forecaster) -> float:
        assert self.held
        return observed(model, self.held) if isinstance(model, Fit) and not self.carries else carried(model, self.held)

    def glance(self, model: Forecaster) -> dict[str, float]:
        return {FORECAST: carried(model, self.held, GLANCE_POINTS, GLANCE_GAPS)} if self.held and self.carries else {}

    def scores(self, model: Forecaster) -> dict[str, float]:
        """Each estimator's, on the same points."""
        if not (fold := self.fold):
            return {HELD_OUT: self.energy(model)} | self.glance(model) if self.held else {}
        each = [
            fold.w1(fold.forecast(model, k) if isinstance(model, Fit) else fold.carried(model.push, before, k), k)
            for k, (before, _, _) in fold.left_out.items()
        ]
        energies = {HELD_OUT: self.energy(model)} | self.glance(model) if self.carries else {}
        return {W1: float(np.mean(each))} | energies


def _evened(held: Snapshots) -> Snapshots:
    """Weighted rows are drawn again by their weights, so that a distance can count each row once."""
    if not held.weights:
        return held
    rng, design = np.random.default_rng(0), held.conditions
    clouds = [rng.choice(x, POINTS, p=w / w.sum(dtype=float)) for x, w in zip(held.clouds, held.weights, strict=True)]
    conditions = [*map(design.covariates, design.members)]
    return Snapshots(held.times, clouds, held.columns, conditions=conditions, shared_start=held.shared_start)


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
    return Snapshots(data.times[which], data.clouds[which], data.columns, preparation=data.preparation)


def _rows(data: Snapshots, chosen: Sequence[NDArray[np.bool_]]) -> Snapshots:
    if sum(bool(rows.any()) for rows in chosen) < 2:
        raise InputError("There are too few points to hold some out. Set holdout to 0.")
    return data.rows(chosen)


def energy(x: Array, y: Array) -> float:
    """The energy distance between clouds (n, d) and (m, d): 2 E|X - Y| - E|X - X'| - E|Y - Y'|."""
    from scipy.spatial.distance import cdist, pdist  # Slow to import.

    return float(2 * (cdist(x, y).mean() - sum(pdist(own).sum() / len(own) ** 2 for own in (x, y))))


def carried(model: Forecaster, held: Snapshots, points: int = POINTS, gaps: int | None = None) -> float:
    """Across every gap, or so many `gaps`. With labels, the clouds are of each particle's start and move."""
    pairs, rng, every = [], np.random.default_rng(0), [*enumerate(held.conditions.gaps)]
    for k, (a, b) in every[:: -(-len(every) // gaps) if gaps else 1]:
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
        starts = before[np.resize(rng.permutation(len(before)), points)]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            pushed = model.push(starts, held.times[a], held.times[b], k, condition)
        ends, shares = pushed.points, np.nan_to_num(pushed.weights, nan=1)
        if np.ptp(shares):
            ends = ends[rng.choice(points, points, p=shares / shares.sum())]
        pairs += [(np.c_[starts, ends - starts], np.c_[before, after - before]) if held.labelled else (ends, after)]
    return _mean_energy(pairs, points)


def observed(fit: Fit, held: Snapshots) -> float:
    """For noisy or partial snapshots, which cannot be carried: each is compared with the fit's own."""
    design = held.conditions
    conditions = [design.covariates(design.acting(member)) for member in design.members]
    return _mean_energy(
        (fit.observe(t, POINTS, 0, own), x) for t, x, own in zip(held.times, held.clouds, conditions, strict=True)
    )


def _mean_energy(pairs: Iterable[tuple[Array, Array]], points: int = POINTS) -> float:
    """Between made clouds and seen ones, in columns scaled to the pooled spread of those seen."""
    made, seen = zip(*pairs, strict=True)
    (centre, spread), rng = pooled_scale(seen), np.random.default_rng(0)

    def scaled(cloud: Array) -> Array:
        return on_scale(cloud[rng.permutation(len(cloud))[:points]], centre, spread)

    return float(np.mean([energy(scaled(x), scaled(y)) for x, y in zip(made, seen, strict=True)]))
