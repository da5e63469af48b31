"""Leaves out each inner time in turn, and measures how well a fit to the rest predicts it."""

import ast
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from snapsde.data.readers import Source, read
from snapsde.data.snapshots import Array, Snapshots, numbers
from snapsde.errors import InputError
from snapsde.fitting import fit
from snapsde.model import window
from snapsde.model.sde import SDE
from snapsde.results import folders

FORMAT = 1
SCORES = ("w1", "w1_previous", "w1_transport")
MOST_POINTS = 6000
"""Of a cloud, in one exact transport. Of a larger one a random sample is taken, the same for every forecast."""
ESCAPED = 1e3
"""In standard deviations: where a path that blew up is taken to be."""

Cloud = tuple[Array, Array]
"""Points (n, d), and their shares."""


@dataclass(frozen=True)
class HeldOut:
    """Wasserstein-1 distances to the snapshot at `time`: from the model's forecast, and from two baselines."""

    time: float
    w1: float
    w1_previous: float
    w1_transport: float
    points: int
    method: str
    converged: bool
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Validation:
    held_out: tuple[HeldOut, ...]
    columns: tuple[str, ...]
    standardize: bool

    def mean(self, score: str = "w1") -> float:
        return float(np.mean([getattr(row, score) for row in self.held_out]))

    @property
    def mean_w1(self) -> float:
        return self.mean()

    def __str__(self) -> str:
        rows = [(f"{row.time:.10g}", *(f"{getattr(row, score):.4g}" for score in SCORES)) for row in self.held_out]
        rows = [("left out", "model", "previous snapshot", "straight-line transport"), *rows]
        rows.append(("mean", *(f"{self.mean(score):.4g}" for score in SCORES)))
        units = "scaled to unit variance" if self.standardize else "in their own units"
        return "\n".join(
            [f"Wasserstein-1 distance to the snapshot that was left out, with the columns {units}:", ""]
            + ["".join(map(str.ljust, row, (14, 12, 20, 0))) for row in rows]
            + [f"The fit without t = {row.time:.10g} did not converge." for row in self.held_out if not row.converged]
        )

    def save(self, folder: str | Path) -> None:
        means = {f"mean_{score}": self.mean(score) for score in SCORES}
        text = json.dumps({"format": FORMAT, **asdict(self), **means}, indent=2)
        folders.write(Path(folder).expanduser(), {folders.VALIDATION: f"{text}\n".encode()})


def validate(
    data: Snapshots | Source, sde: SDE | None = None, announce: Callable[[float], None] | None = None, **options: Any
) -> Validation:
    """`options` are `fit`'s. `announce` is told each time before it is left out.

    Each row of the snapshot before is carried forward once. Noisy or truncated rows cannot be, so the fit's own
    population is then observed instead.
    """
    data, sde, seed = data if isinstance(data, Snapshots) else read(data), sde or SDE(), options.get("seed", 0)
    if len(times := data.times) < 3:
        raise InputError(f"There are {len(times)} snapshot(s). Leaving out an inner time needs at least three.")
    if each := window.regions(sde.window, data.columns, times):
        data = window.restrict(data, each, 1)
    if (weights := options.pop("snapshot_weights", None)) is not None and np.size(weights) != len(times):
        raise InputError(f"There are {np.size(weights)} weights for {len(times)} snapshots. Give one for each.")
    centre, spread = pooled_scale(data.clouds)
    found = []
    unit = spread if data.preparation.standardize else np.full_like(spread, spread.max())

    def scaled(cloud: Cloud) -> Cloud:
        return on_scale(cloud[0], centre, unit), cloud[1]

    for k in range(1, len(times) - 1):
        if announce:
            announce(times[k])
        rest = data.rows([np.full(count, j != k) for j, count in enumerate(data.counts)])
        others = None if weights is None else np.delete(numbers(weights, "The snapshots' weights"), k)
        result = fit(rest, replace(sde, window=_without(sde.window, k)), snapshot_weights=others, **options)
        before, held, after = (_sample(data, j, seed) for j in (k - 1, k, k + 1))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            if sde.distorted:
                model, known = replace(result.sde, window=sde.window), result.dynamics  # With each window.
                whole = model.build(known.frame, result.findings.method.architecture, times, known.basis)
                (seen,) = replace(result, dynamics=whole).population([times[k]], len(before[0]), seed, observed=True)
                ahead = (seen, np.full(len(seen), 1 / len(seen))) if len(seen) else (np.nan * before[0], before[1])
            else:
                pushed = result.push(before[0], times[k - 1], times[k], seed)
                shares = before[1] * np.nan_to_num(pushed.weights, nan=1)
                ahead = pushed.points, shares / shares.sum()
        share = (times[k] - times[k - 1]) / (times[k + 1] - times[k - 1])
        forecasts = scaled(ahead), scaled(before), interpolated(scaled(before), scaled(after), share)
        w1, previous, straight = (
            distance(x, scaled(held)) * (1 if data.preparation.standardize else float(unit[0])) for x in forecasts
        )
        notes = result.findings
        found.append(
            HeldOut(
                times[k], w1, previous, straight, len(held[0]), notes.method.name, notes.converged, (*notes.verdicts,)
            )
        )
    return Validation(tuple(found), data.columns, data.preparation.standardize)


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


def _plan(a: Cloud, b: Cloud, metric: str) -> tuple[Array, Array]:
    """The exact transport between two clouds, and its costs."""
    from ot import emd  # Slow to import.
    from scipy.spatial.distance import cdist

    costs = cdist(a[0], b[0], metric)
    return emd(a[1], b[1], costs, numItermax=2**31 - 1), costs


def distance(a: Cloud, b: Cloud) -> float:
    plan, costs = _plan(a, b, "euclidean")
    return float(np.vdot(plan, costs))


def interpolated(a: Cloud, b: Cloud, share: float) -> Cloud:
    """That share of the way along the straight lines of the transport of least squared length (McCann, 1997)."""
    plan, _ = _plan(a, b, "sqeuclidean")
    i, j = plan.nonzero()
    return (1 - share) * a[0][i] + share * b[0][j], plan[i, j] / plan.sum()
