"""Leaves out each inner time or each condition in turn, and measures how well a fit to the rest predicts it."""

import json
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snapsde.data.conditions import Value, shown
from snapsde.data.readers import Source, read
from snapsde.data.snapshots import Snapshots
from snapsde.fitting import fit
from snapsde.folds import Fold, folds
from snapsde.model.sde import SDE
from snapsde.results import folders

FORMAT = 2
"""Format 1 has no conditions."""
SCORES = ("w1", "w1_previous", "w1_transport")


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
            + ["", f"Smaller is better. On average, {self._verdict}"]
            + [f"The fit without {row.name} did not converge." for row in self.held_out if not row.converged]
        )

    @property
    def _verdict(self) -> str:
        nearest = "the previous snapshot" if self.hold_out == "time" else "the nearest condition"
        each = {"the model": "w1", nearest: "w1_previous", "straight-line transport": "w1_transport"}
        return f"{min(each, key=lambda name: self.mean(each[name]))} comes closest."

    def save(self, folder: str | Path) -> None:
        means = {f"mean_{score}": self.mean(score) for score in SCORES}
        text = json.dumps({"format": FORMAT, **asdict(self), **means}, indent=2)
        folders.write(Path(folder).expanduser(), {folders.VALIDATION: f"{text}\n".encode()})


def validate(
    data: Snapshots | Source,
    sde: SDE | None = None,
    announce: Callable[[float | str], None] | None = None,
    hold_out: str = "time",
    *,
    executor: Executor | None = None,
    **options: Any,
) -> Validation:
    """`options` are `fit`'s. `announce` is told each time, or each condition, before it is left out.
    An `executor` does the fits side by side.

    Each row of the snapshot before is carried forward once. Noisy or truncated rows cannot be, nor those with hidden
    coordinates, so the fit's own population is then observed instead. So it is in a condition that was left out.
    """
    data, sde, seed = data if isinstance(data, Snapshots) else read(data), sde or SDE(), options.get("seed", 0)
    every, found = folds(data, sde, hold_out, seed, bool(options.get("same_particles"))), []
    ahead = executor.map(partial(_scored, options=options | {"progress": None}), every) if executor else None
    for fold in every:
        if announce:
            announce(fold.name)
        found += next(ahead) if ahead else _scored(fold, options)
    return Validation(tuple(found), data.columns, data.preparation.standardize, hold_out)


def _scored(fold: Fold, options: dict[str, Any]) -> list[HeldOut]:
    options = options | {"snapshot_weights": fold.weights(options.get("snapshot_weights"))}
    result, design, rows = fit(fold.rest, fold.model, **options), fold.data.conditions, []
    fitted = result.findings.method.name, result.converged, (*result.findings.verdicts,)
    for k in fold.left_out:
        scores = fold.w1(fold.forecast(result, k), k), *fold.baselines(k)
        condition = design.covariates(design.members[k])
        rows.append(HeldOut(fold.data.times[k], *scores, len(fold.sample(k)[0]), *fitted, condition))
    return rows
