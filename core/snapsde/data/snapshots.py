"""The data: one cloud of points for each time."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from snapsde.data.conditions import Conditions, Covariates
from snapsde.data.preparation import Preparation
from snapsde.errors import InputError

Array = NDArray[np.floating]

MAX_DIMENSION = 200
MAX_SNAPSHOTS, MAX_FRAMES = 500, 100_000
"""The second is for a film of the same particles, which only a likelihood can fit."""
MOST_DESCRIBED = 40
FRESH_ONLY = (
    "Weights, replicates and growth are for independent snapshots, so they cannot be used with --id or "
    "--same-particles."
)


class Snapshots:
    """Clouds of shape (n_k, d) at distinct times, kept in time order. A flat array is one coordinate.

    If they are `labelled`, row i of every cloud is the same particle. Where particles come and go, `ids` has each
    cloud's labels instead. Rows are then kept in the order of those. The rows of independent snapshots may have
    relative `weights`, and labels of the `replicates` that they come from. `sizes` are the whole population's at each
    time, or "rows" if the counts are in proportion to those. A `growth_prior` is a rough rate for each row.

    `conditions` has a mapping for each cloud, such as {"dose": 3}. The clouds are then kept by condition, and by time
    within each. `shared_start` says whether those that begin later set out from the earliest snapshot.

    If the clouds are principal components, `unreduced` may be the table's columns, and each cloud's `places` among
    its rows. A validation takes the components again from those.

    >>> Snapshots([1, 0], [[2.0, 3.0], [0.0, 1.0, 0.5]])
    Snapshots of x1 at t = 0 (3 points), 1 (2 points)
    """

    def __init__(
        self,
        times: ArrayLike,
        arrays: Sequence[ArrayLike],
        columns: Sequence[str] | None = None,
        labelled: bool = False,
        ids: Sequence[ArrayLike] | None = None,
        weights: Sequence[ArrayLike] | None = None,
        replicates: Sequence[ArrayLike] | None = None,
        preparation: Preparation | None = None,
        sizes: ArrayLike | str | None = None,
        growth_prior: Sequence[ArrayLike] | None = None,
        conditions: Sequence[Covariates] | None = None,
        shared_start: bool | None = None,
        unreduced: Any = None,
        places: Sequence[ArrayLike] | None = None,
    ) -> None:
        when = numbers(times, "The times")
        if when.ndim != 1 or len(when) != len(arrays) or not len(when):
            raise InputError(f"There are {when.size} times and {len(arrays)} arrays: give one array for each time.")
        if len(when) > MAX_FRAMES:
            raise InputError(
                f"There are {len(when):,} times and the limit is {MAX_FRAMES:,}. Is the time column right?"
            )
        self.conditions, order = Conditions.single(len(when)), np.argsort(when)
        self.shared_start = shared_start if ids is None and not labelled else False
        if conditions is not None and any(conditions):
            self.conditions, arranged = Conditions.of(when.tolist(), conditions, self.shared_start)
            order = np.array(arranged)
        if any(when[order[a]] == when[order[b]] for a, b in self.conditions.gaps):
            raise InputError("A time appears twice. Join its arrays into one snapshot.")
        self.times = tuple(float(when[k]) for k in order)
        self.clouds = tuple(_cloud(arrays[k], when[k]) for k in order)
        widths = sorted({cloud.shape[1] for cloud in self.clouds})
        if len(widths) > 1:
            raise InputError(f"The snapshots differ in their number of coordinates: {widths}.")
        self.dim: int = widths[0]
        if self.dim > MAX_DIMENSION:
            raise InputError(
                f"There are {self.dim:,} coordinates and the limit is {MAX_DIMENSION}. Choose some columns."
            )
        self.columns = unnamed(self.dim) if columns is None else tuple(map(str, columns))
        if len(self.columns) != self.dim or len(set(self.columns)) != self.dim:
            raise InputError(f"{self.dim} coordinates need {self.dim} different names, not {list(self.columns)}.")
        self.preparation = preparation or Preparation(self.columns)

        def by_row(values: Sequence[ArrayLike], what: str) -> list[NDArray[np.generic]]:
            if [np.size(each) for each in values] != np.take(self.counts, order.argsort()).tolist():
                raise InputError(f"The {what} must be an array for each snapshot, with a value for each of its rows.")
            return [np.ravel(values[k]) for k in order]

        self.unreduced = unreduced
        self.places: tuple[NDArray[Any], ...] = () if places is None else (*by_row(places, "places"),)
        self.ids: tuple[NDArray[np.intp], ...] = ()
        if ids is not None:
            self._label(by_row(ids, "ids"))
        elif labelled:
            if any(len(self.clouds[a]) != len(self.clouds[b]) for a, b in self.conditions.gaps):
                raise InputError(f"Snapshots of {list(self.counts)} rows cannot be labelled by row. Give ids.")
            self._label([np.arange(count) for count in self.counts])
        if self.ids and any(each is not None for each in (weights, replicates, sizes, growth_prior)):
            raise InputError(FRESH_ONLY)
        self.weights = (
            () if weights is None else tuple(numbers(each, "The weights") for each in by_row(weights, "weights"))
        )
        for t, each in zip(self.times, self.weights, strict=False):
            if each.min() < 0 or not each.any():
                raise InputError(f"The weights at t = {t:g} must not be negative, nor all zero.")
        self.replicates = () if replicates is None else self._codes(by_row(replicates, "replicates"), "replicate")[0]
        rates = () if growth_prior is None else by_row(growth_prior, "growth prior")
        self.growth_prior = tuple(numbers(each, "The growth prior's rates") for each in rates)
        self.sizes = () if sizes is None else self._sizes(sizes, order)

    def _sizes(self, given: ArrayLike | str, order: NDArray[np.intp]) -> tuple[float, ...]:
        if isinstance(given, str) and given.strip().lower() == "rows":
            return tuple(map(float, self.counts))
        sizes = numbers(given.split(",") if isinstance(given, str) else given, "The sizes, unless they are 'rows',")
        if sizes.shape != order.shape or sizes.min() <= 0:
            raise InputError(
                f"There are {sizes.size} size(s) for {len(order)} snapshots. Give a positive one for each, or 'rows'."
            )
        return tuple(sizes[order].tolist())

    def _codes(self, labels: list[NDArray[np.generic]], what: str) -> tuple[tuple[NDArray[np.intp], ...], Any]:
        """Each label's place among them all, and those."""
        codes, known = pd.factorize(np.concatenate(labels), sort=True)
        if (codes < 0).any():
            raise InputError(f"One {what} has no value.")
        return tuple(np.split(codes, np.cumsum(self.counts)[:-1])), known

    def _label(self, labels: list[NDArray[np.generic]]) -> None:
        each, known = self._codes(labels, "id")
        for t, own in zip(self.times, each, strict=True):
            if len(found := np.unique(own)) < len(own):
                seen = np.bincount(found.searchsorted(own))
                raise InputError(f"Particle {str(known[found[seen.argmax()]])!r} has {seen.max()} rows at t = {t:g}.")
        if not all((np.diff(own) > 0).all() for own in each):
            self.clouds = tuple(cloud[own.argsort()] for cloud, own in zip(self.clouds, each, strict=True))
            self.places = tuple(rows[own.argsort()] for rows, own in zip(self.places, each, strict=False))
        # Each condition has particles of its own, whose labels may repeat another's.
        self.ids = tuple(np.sort(own) + c * len(known) for own, c in zip(each, self.conditions.members, strict=True))

    def rows(self, chosen: Sequence[NDArray[np.bool_]]) -> "Snapshots":
        """Those marked in each cloud. A snapshot with none is left out."""
        kept = [k for k, marks in enumerate(chosen) if marks.any()]

        def some(values: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
            return [values[k][chosen[k]] for k in kept] if values else None

        extras = some(self.ids), some(self.weights), some(self.replicates), self.preparation
        growth = [self.sizes[k] for k in kept] if self.sizes else None, some(self.growth_prior)
        design = [self.conditions.covariates(self.conditions.members[k]) for k in kept], self.shared_start
        times = [self.times[k] for k in kept]
        table = self.unreduced, some(self.places)
        return Snapshots(times, some(self.clouds) or [], self.columns, False, *extras, *growth, *design, *table)

    def reduced_without(self, gone: Collection[int]) -> "Snapshots":
        """Every snapshot, on the principal components of those that are not `gone`."""
        rows = np.sort(np.concatenate([own for k, own in enumerate(self.places) if k not in gone]))
        how = replace(self.preparation, embedding="", embedded=None).reduced(self.unreduced[rows], self.dim)
        new, points = copy.copy(self), how.apply(self.unreduced)
        new.preparation, new.clouds = how, tuple(points[own] for own in self.places)
        return new

    def light(self) -> "Snapshots":
        """Without the `unreduced` table, which may be large: to send to a worker that only fits."""
        new = copy.copy(self)
        new.unreduced, new.places = None, ()
        return new

    def with_one_start(self) -> "Snapshots":
        """Rows that were copied to the start of every condition are one sample, which must count once."""
        starts = self.conditions.starts
        firsts = [np.sort(self.clouds[k], axis=0) for k in starts] if starts[1:] and not self.labelled else []
        alike = all(
            np.array_equal(x, firsts[0]) and self.times[k] == self.times[0]
            for k, x in zip(starts, firsts, strict=False)
        )
        if not (firsts and alike and firsts[0].std(0).any()) or self.shared_start is False:
            return self
        (once := copy.copy(self)).shared_start = True
        return once.rows([np.full(count, k not in starts[1:]) for k, count in enumerate(self.counts)])

    @property
    def labelled(self) -> bool:
        return bool(self.ids)

    @property
    def ragged(self) -> bool:
        """Whether some labelled particle is missing from some snapshot."""
        return self.labelled and any(not np.array_equal(self.ids[a], self.ids[b]) for a, b in self.conditions.gaps)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(cloud) for cloud in self.clouds)

    def __repr__(self) -> str:
        return f"Snapshots of {describe(self.columns, self.times, self.counts, self.conditions)}"


def unnamed(dim: int) -> tuple[str, ...]:
    return tuple(f"x{i + 1}" for i in range(dim))


def describe(columns: Sequence[str], times: Sequence[float], counts: Sequence[int], conditions: Conditions) -> str:
    """Which columns, times and counts some data have, in one line."""
    if len(times) > MOST_DESCRIBED:
        span = f"{sum(counts):,} points in {len(times):,} snapshots from t = {min(times):.10g} to {max(times):.10g}"
        return f"{', '.join(columns)}: {span}" + f", in {len(conditions.levels)} conditions" * bool(conditions.names)
    parts: dict[int, list[str]] = {}
    for t, n, condition in zip(times, counts, conditions.members, strict=True):
        parts.setdefault(condition, []).append(f"{t:.10g} ({n:,} points)")
    each = (
        f"with {conditions.title(c)} " * bool(conditions.names) + f"at t = {', '.join(own)}" for c, own in parts.items()
    )
    return f"{', '.join(columns)} {'; '.join(each)}"


def numbers(values: ArrayLike, what: str) -> Array:
    """`values` as finite floats. Single precision is kept, so that large data are not copied."""
    try:
        array = np.asarray(values)
        if array.dtype != np.float32:
            array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numbers: {error}") from error
    if not np.isfinite(array).all():
        raise InputError(f"{what} must be finite, and {(~np.isfinite(array)).sum():,} of the values are not.")
    return array


def _cloud(values: ArrayLike, time: float) -> Array:
    cloud = numbers(values, f"The points at t = {time:g}")
    if cloud.ndim not in (1, 2) or not cloud.size:
        raise InputError(f"The snapshot at t = {time:g} has shape {cloud.shape}; it must be (points, coordinates).")
    return cloud.reshape(len(cloud), -1)
