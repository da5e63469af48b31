"""Gene circuits whose states, fates, links and knock-outs are known, and how well a fit answers for those."""

import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from snapsde.analysis.destinations import NoAttractor
from snapsde.analysis.fit import Fit
from snapsde.data.snapshots import Array, Snapshots
from snapsde.problems.formless import Formless, GeneRing
from snapsde.problems.problem import Problem

SCORES = (
    "states_right",
    "fate_error",
    "fate_coverage",
    "link_precision",
    "knockout_error",
    "knockout_coverage",
    "slowest_question",
)
CELLS, PATHS, STEP = 40, 2000, 0.05
"""Of the true fates: the cells of each early snapshot, the paths of each, and their step."""
EARLY = 2
KNOCKED = 20_000


class Circuit(Formless):
    """It has so many `states` that are stable, if those are asked about. Its first coordinate is `held` at a value."""

    states: ClassVar[int] = 0
    held: ClassVar[float | None] = None

    def carried(self, x: Array, span: float, rng: np.random.Generator, held: float | None = None) -> Array:
        """By Heun's scheme, with the first coordinate at any value that is `held`."""
        x, count = x.astype(np.float32), max(round(span / STEP), 1)
        free = np.arange(self.dim) >= (held is not None)
        x = np.where(free, x, np.float32(held or 0))
        for _ in range(count):
            kicked = x + free * rng.standard_normal(x.shape, np.float32) * np.float32(
                self.level * (span / count) ** 0.5
            )
            slope = free * self.drift(x) * (span / count)
            x = kicked + (slope + free * self.drift(kicked + slope) * (span / count)) / 2
        return x

    def settled(self, x: Array, steps: int = 40) -> Array:
        for _ in range(steps):
            x = x + 0.2 * self.drift(x)
        return x

    def attractors(self) -> Array:
        """(states, d)."""
        rng = np.random.default_rng(0)
        ends = self.settled(self.carried(self.start(500, rng), self.times[-1], rng).astype(float), 1000)
        return np.unique(ends.round(3), axis=0)

    def fates(self, cells: Array, t: float) -> Array:
        """For cells (n, d) at time t, the chance of being in each attractor's basin at the last time."""
        ends = self.carried(cells.repeat(PATHS, 0), self.times[-1] - t, np.random.default_rng(0))
        basins = _nearest(self.settled(ends, 15), self.attractors())
        return np.eye(self.states)[basins].reshape(len(cells), PATHS, -1).mean(1)

    def links(self) -> NDArray[np.bool_]:
        """(target, source)."""
        x = self.start(20, np.random.default_rng(0)).clip(0.1)
        return np.array([(self.drift(x + 0.1 * step) != self.drift(x)).any(0) for step in np.eye(self.dim)]).T


def _hill(x: Array, half: float | Array = 1.0) -> Array:
    """Of the third order."""
    cube = (u := x.clip(0) / half) * u * u
    return cube / (1 + cube)


class LopsidedSwitch(Circuit):
    """Two genes that repress each other unequally. Each further one follows one of them."""

    dims, usual_dim, states, held = range(2, 65), 2, 2, 0.6
    times, level, first = (0.0, 0.75, 1.5, 3.0, 5.0), 0.25, (0.6, 0.25)

    def drift(self, x: Array) -> Array:
        on = _hill(x[:, :2])
        return np.c_[np.array([2.2, 2.0], x.dtype) * (1 - on[:, ::-1]), 1.5 * on[:, np.arange(self.dim - 2) % 2]] - x


class ThreeFates(Circuit):
    """Three genes that each repress the other two, beside others that take no part."""

    dims, usual_dim, states, held = range(3, 65), 3, 3, 0.4
    times, level, first = (0.0, 1.0, 2.0, 4.0, 6.0), 0.25, (0.7, 0.3)

    def drift(self, x: Array) -> Array:
        powers = np.square(np.square(x[:, :3] / 0.7))
        return np.c_[2.5 / (1 + powers.sum(1, keepdims=True) - powers), np.ones_like(x[:, 3:])] - x


class TurnedSwitch(Circuit):
    """A tilted double well along a direction that is no coordinate's, and decay across it."""

    dims, usual_dim, states = range(2, 65), 6, 2
    times, level, first = (0.0, 0.5, 1.0, 2.0, 4.0), 0.3, (0, 0.4)

    def drift(self, x: Array) -> Array:
        axis = np.random.default_rng(self.dim).normal(size=self.dim)
        u = x @ (axis := (axis / np.linalg.norm(axis)).astype(x.dtype))
        return np.outer(2 * u - u * u * u + 0.05, axis) - x


class AskedRing(GeneRing, Circuit):
    held = 0.5


@cache
def _wiring(dim: int) -> tuple[NDArray[np.intp], Array, Array]:
    """For each gene: its two regulators, whether each one represses, and its mean at the start."""
    rng = np.random.default_rng(dim)
    regulators = np.array([rng.choice(np.delete(np.arange(dim), i), 2, replace=False) for i in range(dim)])
    regulators[1] = 0, 2  # The gene that is held has a target.
    return regulators, (rng.random((dim, 2)) < 0.5).astype(np.float32), rng.uniform(0.5, 2, dim)


class GeneNetwork(Circuit):
    """Each gene is activated or repressed by each of two others, which were chosen at random."""

    dims, usual_dim, held = range(4, 65), 10, 0.5
    times, level = (0.0, 0.5, 1.0, 2.0, 3.0, 5.0), 0.25

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(_wiring(self.dim)[2], 0.35, (n, self.dim))

    def drift(self, x: Array) -> Array:
        regulators, represses, _ = _wiring(self.dim)
        return 0.2 + 1.2 * abs(represses - _hill(x, 1.2)[:, regulators]).sum(2) - x


def _nearest(x: Array, places: Array) -> NDArray[np.intp]:
    return (np.square(places).sum(1) - 2 * x @ places.T).argmin(1)


def average_precision(scores: Array, true: NDArray[np.bool_]) -> float:
    """Of ranking by the scores. A tie counts against it."""
    right = true[np.lexsort((true, -scores))]
    return float((right.cumsum() / (1 + np.arange(len(right))))[right].mean())


def question_scores(fit: Fit, truth: Circuit, data: Snapshots) -> dict[str, float]:
    """docs/sweeps.md defines each."""
    found, seconds = dict[str, float](), [0.0]

    def timed[Answer](ask: Callable[[], Answer]) -> Answer:
        began, answer = time.perf_counter(), ask()
        seconds.append(time.perf_counter() - began)
        return answer

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if truth.states:
            found["states_right"] = float(timed(fit.fixed_points).stable.sum() == truth.states)
            stable = fit.fixed_points(least=0).query("stable")
            same = dict(zip(stable.index, _nearest(stable[[*fit.columns]].to_numpy(), truth.attractors()), strict=True))
            each = [_fate_scores(fit, truth, data, k, same, timed) for k in range(EARLY)]
            found["fate_error"], found["fate_coverage"] = np.mean(each, 0).tolist()
        else:
            effects, apart = timed(fit.influence).effect.to_numpy().reshape(truth.dim, -1).T, np.eye(truth.dim) == 0
            found["link_precision"] = average_precision(abs(effects[apart]), truth.links()[apart])
        if truth.held is not None:
            shift = timed(lambda: fit.shift(truth.times[-1], {fit.columns[0]: truth.held or 0}))[1:]
            start = truth.start(KNOCKED, np.random.default_rng(1))
            before, after = (
                truth.carried(start, truth.times[-1], np.random.default_rng(2), held).mean(0, np.float64)[1:]
                for held in (None, truth.held)
            )
            found["knockout_error"] = float(np.linalg.norm(shift.after - after) / np.linalg.norm(after - before))
            found["knockout_coverage"] = float(((shift.low <= after - before) & (after - before <= shift.high)).mean())
    return found | {"slowest_question": max(seconds)}


def _fate_scores(
    fit: Fit,
    truth: Circuit,
    data: Snapshots,
    k: int,
    same: dict[str, int],
    timed: Callable[[Callable[[], tuple[Array, ...]]], tuple[Array, ...]],
) -> tuple[float, float]:
    """Of snapshot k. Each of the fit's attractors stands for the true one that is the `same`, or the nearest."""

    def ask() -> tuple[Array, ...]:
        own = fit.fate_map(data.clouds[k], data.times[k])
        merged = np.equal.outer([same.get(name, -1) for name in own.names], np.arange(truth.states))
        return (*(table.to_numpy()[:CELLS] @ merged for table in (own.probabilities, own.low, own.high)),)

    true = truth.fates(data.clouds[k][:CELLS], data.times[k])
    try:
        p, low, high = timed(ask)
    except NoAttractor:
        return float(true.mean()), 0.0
    return float(abs(p - true).mean()), float(((low <= true) & (true <= high)).mean())


CIRCUITS: dict[str, type[Problem]] = {
    "lopsided-switch": LopsidedSwitch,
    "three-fates": ThreeFates,
    "turned-switch": TurnedSwitch,
    "asked-ring": AskedRing,
    "gene-network": GeneNetwork,
}
