"""An outside estimator: one file with `fit` and `push`, which gets the same data, scores and curves as snapsde."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from snapsde import InputError, Snapshots
from snapsde.data.snapshots import Array
from snapsde.folds import pooled_scale
from snapsde.results.equation import Pushed
from snapsde_sweeps.curves import Curves
from snapsde_sweeps.holdout import Split
from snapsde_sweeps.inputs import Kit
from snapsde_sweeps.trial import Outcome, Trial


@dataclass(frozen=True, eq=False)
class _Learned:
    """The estimator's `model`, of columns that were divided by their `unit`."""

    code: ModuleType
    model: object
    unit: Array

    def push(self, x: Any, t0: float, t1: float, seed: int = 0, condition: Any = None) -> Pushed:
        found = self.code.push(self.model, x / self.unit, t0, t1, seed)
        points, weights = (
            np.asarray(own, float) for own in (found if isinstance(found, tuple) else (found, [1] * len(x)))
        )
        if points.shape != x.shape or weights.shape != x.shape[:1] or (weights < 0).any() or not weights.any():
            raise InputError(
                f"push must give a point for each one given, {x.shape}, or those and a weight of at least 0 for each. "
                f"It gave {points.shape} and {weights.shape}."
            )
        return Pushed(points * self.unit, weights)


def run(trial: Trial, kit: Kit, split: Split, curves: Curves) -> Outcome:
    assert trial.outside
    module, code = kit.estimator(trial.outside.path)
    if module != trial.outside:
        raise InputError(f"{module.path} has changed since this trial was made.")
    kept, learned = split.kept, None
    unit = pooled_scale(kept.clouds)[1] if kept.preparation.standardize else np.ones(kept.dim)
    rows = {"ids": kept.ids, "weights": kept.weights, "sizes": kept.sizes, "replicates": kept.replicates}
    extras: dict[str, Any] = {name: copy.deepcopy(own) for name, own in rows.items() if own}
    data = Snapshots(kept.times, [cloud / unit for cloud in kept.clouds], kept.columns, **extras)
    found = code.fit(data, trial.seed, **trial.options)
    for step, model in enumerate(found if isinstance(found, Iterator) else [found], 1):
        learned = _Learned(code, model, unit)
        curves.add(step, 0, {}, partial(split.glance, learned))
    if not learned:
        raise InputError("fit must return a model, or yield one after each step.")
    seconds = curves.seconds
    return Outcome(split.scores(learned), True, seconds, {"curves.csv": curves.table()})
