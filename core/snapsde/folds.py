"""The protocol of a validation: what is left out, how it is forecast, and how far off a forecast is."""

import ast
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from snapsde.analysis.fit import Fit
from snapsde.data.frame import Frame
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array, Snapshots, numbers
from snapsde.errors import InputError, unknown
from snapsde.model import window
from snapsde.model.sde import SDE
from snapsde.results.equation import Pushed

HOLD_OUT = ("time", "condition")
MOST_POINTS = 6000
"""Of a cloud, in one exact transport. Of a larger one a random sample is taken, the same for every forecast."""
ESCAPED = 1e3
"""In standard deviations: where a path that blew up is taken to be."""

Cloud = tuple[Array, Array]
"""Points (n, d), and their shares."""


Places = dict[int, tuple[int, int, float]]
"""For each snapshot that is left out: the two that the baselines lie between, and how far along it is."""


@dataclass(frozen=True, eq=False)
class Fold:
    """Its `name` is the time that is left out, or the title of the condition.

    Every fold measures its distances in the coordinates of the `data`. It fits and forecasts in its `own`.
    """

    data: Snapshots
    sde: SDE
    seed: int
    name: float | str
    left_out: Places
    _samples: dict[int, tuple[NDArray[np.intp], Array]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def _gone(self) -> set[int]:
        design, gone = self.data.conditions, {*self.left_out}
        if isinstance(self.name, str):
            gone |= {k for k in design.starts if all(b in gone for a, b in design.gaps if a == k)}
        return gone

    @cached_property
    def own(self) -> Snapshots:
        """All the data, on any principal components of the rest. A window or a boundary fixes the coordinates."""
        fixed = self.sde.window or self.sde.walls or self.sde.periodic
        return self.data.reduced_without(self._gone) if self.data.places and not fixed else self.data

    @property
    def rest(self) -> Snapshots:
        return self.own.rows([np.full(count, j not in self._gone) for j, count in enumerate(self.data.counts)])

    @property
    def model(self) -> SDE:
        """For the rest."""
        parts, k = window.conditions(self.sde.window) if self.sde.window else [], min(self.left_out)
        kept = "; ".join(ast.unparse(part) for j, part in enumerate(parts) if j != k)
        return replace(self.sde, window=kept) if len(parts) > 1 else self.sde

    def weights(self, given: ArrayLike | None) -> Array | None:
        """Those of the rest, from each snapshot's."""
        if given is not None and np.size(given) != (count := len(self.data.times)):
            raise InputError(f"There are {np.size(given)} weights for {count} snapshots. Give one for each.")
        return None if given is None else np.delete(numbers(given, "The snapshots' weights"), [*self.left_out])

    def sample(self, k: int, measured: bool = False) -> Cloud:
        """In the fold's own coordinates, unless as `measured`. Its order does not depend on the rows'."""
        if k not in self._samples:  # It sorts the whole snapshot, and each score asks for it.
            cloud = self.data.clouds[k].astype(np.float64)
            weights = self.data.weights[k].astype(np.float64) if self.data.weights else np.ones(len(cloud))
            order = np.random.default_rng([self.seed, k]).permutation(np.lexsort(cloud.T))
            order = order[weights[order] > 0][:MOST_POINTS]
            self._samples[k] = order, weights[order] / weights[order].sum()
        order, shares = self._samples[k]
        return (self.data if measured else self.own).clouds[k][order].astype(np.float64), shares

    def forecast(self, result: Fit, k: int) -> Cloud:
        """Of snapshot k: from the points before it, if there are any and they can be carried."""
        times, design, sde = self.data.times, self.data.conditions, self.sde
        result, before = result.under(design.covariates(design.members[k])), design.parents[k]
        if isinstance(self.name, str):  # Only a start of its own is known of it.
            first = design.starts[design.origins[k]]
            before = first if first == design.members.index(design.members[k]) else None
        if not (sde.distorted or sde.hidden or before is None):
            return self.carried(result.push, before, k)
        model, known = replace(result.sde, window=sde.window), result.dynamics  # With each window.
        whole = model.build(known.frame, result.findings.method.architecture, times, known.basis).given(
            known.covariates
        )
        n = len(self.sample(k if before is None else before)[0])
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            (seen,) = replace(result, dynamics=whole).population([times[k]], n, self.seed, observed=True)
        return (
            (seen, np.full(len(seen), 1 / len(seen)))
            if len(seen)
            else (np.full((1, self.data.dim), np.nan), np.ones(1))
        )

    def carried(self, push: Callable[[Array, float, float, int], Pushed], before: int, k: int) -> Cloud:
        points, shares = self.sample(before)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            pushed = push(points, self.data.times[before], self.data.times[k], self.seed)
        shares = shares * np.nan_to_num(pushed.weights, nan=1)
        return pushed.points, shares / shares.sum()

    def w1(self, forecast: Cloud, k: int) -> float:
        return self._w1(self._scaled(self._common(forecast)), k)

    def baselines(self, k: int) -> tuple[float, float]:
        """The `w1` of the snapshot before, and of the straight lines from that to the one after."""
        *ends, share = self.left_out[k]
        before, after = (self._scaled(self._common(self.sample(int(j)))) for j in ends)
        return self._w1(before, k), self._w1(interpolated(before, after, share, self._periods), k)

    def _w1(self, scaled: Cloud, k: int) -> float:
        found = distance(scaled, self._scaled(self.sample(k, measured=True)), self._periods)
        return found * (1 if self.data.preparation.standardize else float(self._scale[1][0]))

    @cached_property
    def _scale(self) -> tuple[Array, Array]:
        centre, spread = pooled_scale(self.data.clouds)
        return centre, spread if self.data.preparation.standardize else np.full_like(spread, spread.max())

    @cached_property
    def _periods(self) -> Array:
        columns, periods = self.data.columns, np.zeros(self.data.dim)
        for angle, low, high in self.sde.framed(Frame.identity(columns, torch.device("cpu"))).periodic:
            periods += (np.array(columns) == angle) * ((high or 0) - (low or 0)) / self._scale[1]
        return periods

    def _common(self, cloud: Cloud) -> Cloud:
        """From the fold's own coordinates to the data's."""
        if self.own is self.data:
            return cloud
        with np.errstate(invalid="ignore"):  # Paths may have blown up.
            return self.own.preparation.converted(cloud[0], self.data.preparation), cloud[1]

    def _scaled(self, cloud: Cloud) -> Cloud:
        return on_scale(cloud[0], *self._scale), cloud[1]


def folds(data: Snapshots, sde: SDE, hold_out: str, seed: int, same: bool) -> list[Fold]:
    if hold_out not in HOLD_OUT:
        raise unknown("thing to hold out", hold_out, HOLD_OUT)
    if each := window.regions(sde.window, data.columns, data.times):
        data = window.restrict(data, each, 1)
    data = data if same else data.with_one_start()
    return [Fold(data, sde, seed, *own) for own in (_times(data) if hold_out == "time" else _conditions(data, sde))]


def _times(data: Snapshots) -> Iterator[tuple[float | str, Places]]:
    """A time is left out of every condition in which it is an inner one."""
    found, times, parents = dict[float, Places](), data.times, data.conditions.parents
    for k, after in data.conditions.gaps:
        if (before := parents[k]) is not None:
            found.setdefault(times[k], {})[k] = (
                before,
                after,
                (times[k] - times[before]) / (times[after] - times[before]),
            )
    if not found:
        each = " in a condition. Try --hold-out condition" * bool(data.conditions.names)
        raise InputError(f"There are {len(times)} snapshot(s). Leaving out an inner time needs at least three{each}.")
    if len(found) > MAX_SNAPSHOTS:
        raise InputError(
            f"Leaving out each of {len(found):,} times is a fit for each, and the limit is {MAX_SNAPSHOTS}."
        )
    yield from sorted(found.items())


def _conditions(data: Snapshots, sde: SDE) -> Iterator[tuple[float | str, Places]]:
    """A start that others share stays."""
    design, times = data.conditions, data.times
    if len(design.followed) < 3 or sde.vary or not design.numeric:
        raise InputError(
            "Leaving out a condition needs at least three, with numbers such as doses (--condition), and no --vary: a "
            "label's effect cannot be predicted from the others."
        )
    for c in design.followed:
        own, level = [k for _, k in design.gaps if design.members[k] == c], design.covariates(c)
        others = sorted(
            (other for other in design.followed if other != c), key=lambda other: design.apart(other, level)
        )
        if design.apart(others[0], level)[0]:  # No other has its labels.
            continue
        near, far = (design.apart(other, level)[1] for other in others[:2])
        between = design.apart(others[1], design.covariates(others[0]))[1] > far

        def nearest(condition: int, k: int) -> int:
            return min(
                (j for j, member in enumerate(design.members) if member == condition),
                key=lambda j: abs(times[j] - times[k]),
            )

        yield (
            design.title(c),
            {k: (nearest(others[0], k), nearest(others[1], k), between * near / (near + far)) for k in own},
        )


def pooled_scale(clouds: Sequence[Array]) -> tuple[Array, Array]:
    """Each column's mean and standard deviation over all the clouds. A constant column's is 1."""
    pooled = np.concatenate(clouds, dtype=np.float64)
    spread = pooled.std(0)
    return pooled.mean(0), np.where(spread > 0, spread, 1)


def on_scale(points: Array, centre: Array, unit: Array) -> Array:
    """Paths that blew up lie at `ESCAPED`."""
    return np.nan_to_num((points - centre) / unit, nan=ESCAPED).clip(-ESCAPED, ESCAPED)


def _shortest(apart: Array, periods: Array | float) -> Array:
    """Round the circle, in each coordinate whose period is not 0."""
    return np.array(apart - periods * np.round(apart / np.where(periods, periods, np.inf)))


def _plan(a: Cloud, b: Cloud, power: float, periods: Array | float) -> tuple[Array, Array]:
    """The exact transport between two clouds, and its costs, which are that power of the distances."""
    from ot import emd  # Slow to import.
    from scipy.spatial.distance import cdist

    each = np.broadcast_to(periods, a[0].shape[1])
    costs = cdist(a[0][:, each == 0], b[0][:, each == 0], "sqeuclidean")
    for i in np.flatnonzero(each):
        costs += _shortest(a[0][:, i, None] - b[0][:, i], each[i]) ** 2
    costs **= power / 2
    return emd(a[1], b[1], costs, numItermax=2**31 - 1), costs


def distance(a: Cloud, b: Cloud, periods: Array | float = 0.0) -> float:
    plan, costs = _plan(a, b, 1, periods)
    return float(np.vdot(plan, costs))


def interpolated(a: Cloud, b: Cloud, share: float, periods: Array | float = 0.0) -> Cloud:
    """That share of the way along the straight lines of the transport of least squared length (McCann, 1997)."""
    plan, _ = _plan(a, b, 2, periods)
    i, j = plan.nonzero()
    return a[0][i] + share * _shortest(b[0][j] - a[0][i], periods), plan[i, j] / plan.sum()
