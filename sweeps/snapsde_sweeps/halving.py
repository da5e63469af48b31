"""Asynchronous successive halving (Li et al., 2020), in which a trial competes only with those on the same data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from snapsde_dashboards.records import DATA, Record
from snapsde_sweeps.trial import Trial

TAG = "rung."
"""With the rung's ninths, the tag of a run that holds its score there."""
KEPT = 1 / 3


class Rungs:
    """They begin with the scores that the `records` of some `trials` have, so a sweep that resumes has lost none."""

    def __init__(self, trials: Iterable[Trial], records: Mapping[str, Record]) -> None:
        self.scores = defaultdict[tuple[object, ...], dict[str, float]](dict)
        for trial in trials:
            for name, score in records[trial.key].tags.items() if trial.stop and trial.key in records else ():
                if name.startswith(TAG):
                    self._rung(trial, int(name.removeprefix(TAG)))[trial.key] = float(score)

    def _rung(self, trial: Trial, ninths: int) -> dict[str, float]:
        return self.scores[ninths, *map(trial.config.get, (*DATA, "seed"))]

    def promotes(self, trial: Trial, ninths: int, score: float) -> bool:
        rung = self._rung(trial, ninths)
        others = [value for key, value in rung.items() if key != trial.key]
        rung[trial.key] = score
        return not others or not score > np.nanquantile(others, KEPT)
