"""Trials drawn from a space of settings: at random, or by Optuna from the held-out scores so far."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from snapsde import Method
from snapsde.errors import InputError, number, unknown, whole
from snapsde.options import READING
from snapsde.problems import OPTIONS
from snapsde_sweeps.config import SEARCH_TRIALS
from snapsde_sweeps.fields import FIELDS
from snapsde_sweeps.trial import Trial

METHODS = ("random", "optuna")
ATTEMPTS = 100
"""Proposals in a row that are repeats, or make no sense together, after which the space counts as spent."""
_DEFAULTS: dict[str, Any] = {"method": "random", "trials": SEARCH_TRIALS, "seed": 0, "space": {}}
_WHOLE = {field.name for field in fields(Method) if field.type is int}
_FIXED = (*READING, *OPTIONS, "problem", "data", "dim", "n", "particles", "same_particles", "missing", "seed")
_FIXED_TOO = ("holdout", "leave_out", "measurement_noise", "window", "observation", "init", "weights")

Point = dict[str, Any]


@dataclass(frozen=True)
class Search:
    """So many `trials` at each point of the grid. `space` has a field's choices, or its low, high and log."""

    method: str
    trials: int
    seed: int
    space: dict[str, list[Any] | tuple[float, float, bool]]

    @classmethod
    def of(cls, written: Mapping[str, Any]) -> Self:
        for key in written.keys() - _DEFAULTS.keys():
            raise unknown("key of search", key, _DEFAULTS)
        method, trials, seed, space = (_DEFAULTS | dict(written)).values()
        if method not in METHODS:
            raise unknown("search method", method, METHODS)
        if not isinstance(space, dict) or not space:
            raise InputError("search.space must give some fields their choices, or a range with low and high.")
        for name in space:
            if name not in FIELDS:
                raise unknown("field of a trial", name, FIELDS)
            if name in (*_FIXED, *_FIXED_TOO):
                raise InputError(f"{name} cannot be searched: scores must be of the same data. Put it on the grid.")
        ranges = {name: _range(name, values) for name, values in space.items()}
        return cls(method, whole("search.trials", trials, 1), whole("search.seed", seed, 0, 2**31), ranges)

    def corners(self) -> Iterator[Point]:
        """Points that between them have every choice, and both ends of every range."""
        each = {name: values if isinstance(values, list) else values[:2] for name, values in self.space.items()}
        first = {name: values[0] for name, values in each.items()}
        return (first | {name: value} for name, values in each.items() for value in values)


def _range(name: str, values: object) -> list[Any] | tuple[float, float, bool]:
    if isinstance(values, list) and values and not any(isinstance(value, list | dict) for value in values):
        return values
    if not isinstance(values, dict):
        raise InputError(f"search.space.{name} is a list of choices, or {{low: 0.001, high: 0.1, log: true}}.")
    for key in values.keys() - {"low", "high", "log"}:
        raise unknown("key of a range", key, ("low", "high", "log"))
    low = number(f"{name}'s low", values.get("low"))
    high, log = number(f"{name}'s high", values.get("high"), low), values.get("log", False)
    if not isinstance(log, bool) or (log and low <= 0):
        raise InputError(f"{name}'s log must be true or false, and with it, low must be above 0.")
    return low, high, log


class Explorer:
    """The search at one point of the grid. `points` has what was proposed for each of its `trials`, by key."""

    def __init__(self, search: Search, make: Callable[[Point], Trial]) -> None:
        import optuna
        from optuna import distributions, samplers

        def distribution(name: str, values: Any) -> Any:
            if isinstance(values, list):
                return distributions.CategoricalDistribution(values)
            if name in _WHOLE:
                return distributions.IntDistribution(math.ceil(values[0]), math.floor(values[1]), values[2])
            return distributions.FloatDistribution(*values)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.search, self.make = search, make
        self.space = {name: distribution(name, values) for name, values in search.space.items()}
        blind = min(10, max(3, search.trials // 4))
        guided = samplers.TPESampler(seed=search.seed, n_startup_trials=blind, constant_liar=True)
        self.study = optuna.create_study(
            sampler=guided if search.method == "optuna" else samplers.RandomSampler(search.seed)
        )
        self.trials: list[Trial] = []
        self.points: dict[str, Point] = {}
        self.numbers: dict[str, int] = {}
        definition = json.dumps([make(next(search.corners())).key, search.seed, search.space])
        self.name = hashlib.sha256(definition.encode()).hexdigest()[:16]

    def recall(self, points: Iterable[Point]) -> None:
        """Takes up what an earlier run proposed."""
        for point in points:
            if len(self.trials) < self.search.trials and self.make(point).key not in self.points:
                self.study.enqueue_trial(point)
                self.propose()

    def propose(self) -> Trial | None:
        from optuna.trial import TrialState

        for _ in range(ATTEMPTS * (len(self.trials) < self.search.trials)):
            asked = self.study.ask(self.space)
            point = {name: self._rounded(name, value) for name, value in asked.params.items()}
            try:
                trial = self.make(point)
            except InputError:
                trial = None
            if trial and trial.key not in self.points:
                self.trials.append(trial)
                self.points[trial.key], self.numbers[trial.key] = point, asked.number
                return trial
            self.study.tell(asked, state=TrialState.PRUNED)  # The sampler then shuns it.
        return None

    def tell(self, key: str, score: float | None) -> None:
        """A trial that failed has no score."""
        from optuna.trial import TrialState

        self.study.tell(self.numbers[key], score, TrialState.PRUNED if score is None else None)

    def _rounded(self, name: str, value: Any) -> Any:
        """To three digits, which a run's name has room for."""
        if isinstance(values := self.search.space[name], list) or name in _WHOLE:
            return value
        return min(max(float(f"{value:.3g}"), values[0]), values[1])
