"""Leaves out each inner time or each condition in turn, and measures how well a fit to the rest predicts it."""

import ast
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snapsde.analysis.fit import Fit
from snapsde.data.conditions import Value, shown
from snapsde.data.frame import Frame
from snapsde.data.readers import Source, read
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array, Snapshots, numbers
from snapsde.errors import InputError, unknown
from snapsde.fitting import fit
from snapsde.model import window
from snapsde.model.sde import SDE
from snapsde.results import folders

FORMAT = 2
"""Format 1 has no conditions."""
HOLD_OUT = ("time", "condition")
SCORES = ("w1", "w1_previous", "w1_transport")
MOST_POINTS = 6000
"""Of a cloud, in one exact transport. Of a larger one a random sample is taken, the same for every forecast."""
ESCAPED = 1e3
"""In standard deviations: where a path that blew up is taken to be."""

Cloud = tuple[Array, Array]
"""Points (n, d), and their shares."""


@dataclass(frozen=True)
class HeldOut:
    """Wasserstein-1 distances to the snapshot at `time`: from the model's forecast, and from two baselines.

    If its whole `condition` was left out, the baselines are the nearest condition's snapshot at that time, and the
    straight lines between those of the two nearest.
    """

    time: float
    w1: float
    w1_previous: float
    w1_transport: float
    points: int
    method: str
    converged: bool
    warnings: tuple[str, ...]
    condition: dict[str, Value]

    @property
    def name(self) -> str:
        return ", ".join(
            [*(f"{name} = {shown(value)}" for name, value in self.condition.items()), f"t = {self.time:.10g}"]
        )


@dataclass(frozen=True)
class Validation:
    held_out: tuple[HeldOut, ...]
    columns: tuple[str, ...]
    standardize: bool
    hold_out: str = "time"

    def mean(self, score: str = "w1") -> float:
        return float(np.mean([getattr(row, score) for row in self.held_out]))

    @property
    def mean_w1(self) -> float:
        return self.mean()

    def __str__(self) -> str:
        rows = [
            (row.name if row.condition else f"{row.time:.10g}", *(f"{getattr(row, score):.4g}" for score in SCORES))
            for row in self.held_out
        ]
        nearest = "previous snapshot" if self.hold_out == "time" else "nearest condition"
        rows, width = (
            [("left out", "model", nearest, "straight-line transport"), *rows],
            max(len(row[0]) + 3 for row in rows),
        )
        rows.append(("mean", *(f"{self.mean(score):.4g}" for score in SCORES)))
        units = "scaled to unit variance" if self.standardize else "in their own units"
        return "\n".join(
            [f"Wasserstein-1 distance to the snapshot that was left out, with the columns {units}:", ""]
            + ["".join(map(str.ljust, row, (max(width, 14), 12, 20, 0))) for row in rows]
            + [f"The fit without {row.name} did not converge." for row in self.held_out if not row.converged]
        )

    def save(self, folder: str | Path) -> None:
        means = {f"mean_{score}": self.mean(score) for score in SCORES}
        text = json.dumps({"format": FORMAT, **asdict(self), **means}, indent=2)
        folders.write(Path(folder).expanduser(), {folders.VALIDATION: f"{text}\n".encode()})


def validate(
    data: Snapshots | Source,
    sde: SDE | None = None,
    announce: Callable[[float | str], None] | None = None,
    hold_out: str = "time",
    **options: Any,
) -> Validation:
    """`options` are `fit`'s. `announce` is told each time, or each condition, before it is left out.

    Each row of the snapshot before is carried forward once. Noisy or truncated rows cannot be, nor those with hidden
    coordinates, so the fit's own population is then observed instead. So it is in a condition that was left out.
    """
    data, sde, seed = data if isinstance(data, Snapshots) else read(data), sde or SDE(), options.get("seed", 0)
    if hold_out not in HOLD_OUT:
        raise unknown("thing to hold out", hold_out, HOLD_OUT)
    if each := window.regions(sde.window, data.columns, data.times):
        data = window.restrict(data, each, 1)
    data, found = data if options.get("same_particles") else data.with_one_start(), []
    times, design, folds = data.times, data.conditions, [*(_times if hold_out == "time" else _conditions)(data, sde)]
    if (weights := options.pop("snapshot_weights", None)) is not None and np.size(weights) != len(times):
        raise InputError(f"There are {np.size(weights)} weights for {len(times)} snapshots. Give one for each.")
    centre, spread = pooled_scale(data.clouds)
    unit = spread if data.preparation.standardize else np.full_like(spread, spread.max())

    periods = np.zeros(data.dim)
    for angle, low, high in sde.framed(Frame.identity(data.columns, torch.device("cpu"))).periodic:
        periods += (np.array(data.columns) == angle) * ((high or 0) - (low or 0)) / unit

    def scaled(cloud: Cloud) -> Cloud:
        return on_scale(cloud[0], centre, unit), cloud[1]

    for name, left_out in folds:
        if announce:
            announce(name)
        alone = [k for k in design.starts if all(b in left_out for a, b in design.gaps if a == k)] * (
            hold_out != "time"
        )
        rest = data.rows([np.full(count, j not in (*left_out, *alone)) for j, count in enumerate(data.counts)])
        others = None if weights is None else np.delete(numbers(weights, "The snapshots' weights"), [*left_out])
        result = fit(rest, replace(sde, window=_without(sde.window, min(left_out))), snapshot_weights=others, **options)
        for k, (a, b, share) in left_out.items():
            before, held, after = (_sample(data, j, seed) for j in (a, k, b))
            covariates = design.covariates(design.members[k])
            ahead = _forecast(result.under(covariates), sde, data, k, before if hold_out == "time" else None, seed)
            forecasts = scaled(ahead), scaled(before), interpolated(scaled(before), scaled(after), share, periods)
            scores = [
                distance(x, scaled(held), periods) * (1 if data.preparation.standardize else float(unit[0]))
                for x in forecasts
            ]
            notes = result.findings
            fitted = notes.method.name, notes.converged, (*notes.verdicts,)
            found.append(HeldOut(times[k], scores[0], scores[1], scores[2], len(held[0]), *fitted, covariates))
    return Validation(tuple(found), data.columns, data.preparation.standardize, hold_out)


Fold = tuple[float | str, dict[int, tuple[int, int, float]]]
"""What is left out; and for each of its snapshots, the two that the baselines lie between, and how far along."""


def _times(data: Snapshots, sde: SDE) -> Iterator[Fold]:
    """A time is left out of every condition in which it is an inner one."""
    folds, times, parents = dict[float, dict[int, tuple[int, int, float]]](), data.times, data.conditions.parents
    for k, after in data.conditions.gaps:
        if (before := parents[k]) is not None:
            folds.setdefault(times[k], {})[k] = (
                before,
                after,
                (times[k] - times[before]) / (times[after] - times[before]),
            )
    if not folds:
        each = " in a condition. Try --hold-out condition" * bool(data.conditions.names)
        raise InputError(f"There are {len(times)} snapshot(s). Leaving out an inner time needs at least three{each}.")
    if len(folds) > MAX_SNAPSHOTS:
        raise InputError(
            f"Leaving out each of {len(folds):,} times is a fit for each, and the limit is {MAX_SNAPSHOTS}."
        )
    yield from sorted(folds.items())


def _conditions(data: Snapshots, sde: SDE) -> Iterator[Fold]:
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


def _forecast(result: Fit, sde: SDE, data: Snapshots, k: int, before: Cloud | None, seed: int) -> Cloud:
    """Of snapshot k: from the points `before` it, if those are given and can be carried."""
    times, design, n = data.times, data.conditions, min(data.counts[k], MOST_POINTS)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if before is None and (first := design.starts[design.origins[k]]) == design.members.index(design.members[k]):
            before, begin = _sample(data, first, seed), times[first]  # It has a start of its own.
        else:
            begin = times[design.parents[k] or 0]
        if sde.distorted or sde.hidden or before is None:
            model, known = replace(result.sde, window=sde.window), result.dynamics  # With each window.
            whole = model.build(known.frame, result.findings.method.architecture, times, known.basis).given(
                known.covariates
            )
            (seen,) = replace(result, dynamics=whole).population(
                [times[k]], len(before[0]) if before else n, seed, observed=True
            )
            return (
                (seen, np.full(len(seen), 1 / len(seen))) if len(seen) else (np.full((1, data.dim), np.nan), np.ones(1))
            )
        pushed = result.push(before[0], begin, times[k], seed)
    shares = before[1] * np.nan_to_num(pushed.weights, nan=1)
    return pushed.points, shares / shares.sum()


def pooled_scale(clouds: Sequence[Array]) -> tuple[Array, Array]:
    """Each column's mean and standard deviation over all the clouds. A constant column's is 1."""
    pooled = np.concatenate(clouds, dtype=np.float64)
    spread = pooled.std(0)
    return pooled.mean(0), np.where(spread > 0, spread, 1)


def on_scale(points: Array, centre: Array, unit: Array) -> Array:
    """Paths that blew up lie at `ESCAPED`."""
    return np.nan_to_num((points - centre) / unit, nan=ESCAPED).clip(-ESCAPED, ESCAPED)


def _without(windows: str | None, k: int) -> str | None:
    parts: Sequence[ast.expr] = window.conditions(windows) if windows else ()
    return "; ".join(ast.unparse(part) for j, part in enumerate(parts) if j != k) if len(parts) > 1 else windows


def _sample(data: Snapshots, k: int, seed: int) -> Cloud:
    """In an order that does not depend on the rows'."""
    cloud = data.clouds[k].astype(np.float64)
    weights = data.weights[k].astype(np.float64) if data.weights else np.ones(len(cloud))
    order = np.random.default_rng([seed, k]).permutation(np.lexsort(cloud.T))
    order = order[weights[order] > 0][:MOST_POINTS]
    return cloud[order], weights[order] / weights[order].sum()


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
