"""Problems for a fit that is given no formula: wells, an oscillator, gene circuits, and cells that divide."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import ClassVar

import numpy as np

from snapsde.data.snapshots import Array
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem

LINEAGES = 20
"""Simulated for each cell that is measured, if cells divide. So few of those are measured twice."""
CENSUS = 20_000
FATE_CELLS, FATE_PATHS, COMMITTED = 400, 100, 0.9


class Formless(Problem):
    """Every coordinate has the same noise `level`, and starts from a Gaussian with the mean and deviation `first`."""

    model = SDE()
    step = 0.01
    separable = False
    level: ClassVar[float]
    first: ClassVar[tuple[float, float]]

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(*self.first, (n, self.dim))

    def diffusion(self) -> Array:
        return self.level * np.eye(self.dim)

    def growth(self, x: Array) -> Array | None:
        """The net rate of birth less death, (n, d) -> (n,), if there is any."""
        return None

    def _lineages(self, n: int, times: tuple[float, ...], rng: np.random.Generator) -> list[tuple[Array, Array]]:
        """At each time, n paths and their expected descendants."""
        x: Array = self.start(n, rng).astype(np.float32)
        gain, found = np.zeros(n), list[tuple[Array, Array]]()
        for begin, end in pairwise([self.t0, *times]):
            for _ in range(count := math.ceil((end - begin) / self.step - 1e-9)):
                before, x = x, self.advance(x, h := (end - begin) / count, rng)
                gain = gain + (0 if (rate := self.growth((before + x) / 2)) is None else h * rate)
            found.append((x, np.exp(gain)))
        return found

    def fresh(self, n: int, rng: np.random.Generator) -> list[Array]:
        if self.growth(np.zeros((1, self.dim))) is None:
            return super().fresh(n, rng)
        each = (self._lineages(LINEAGES * n, (t,), rng)[0] for t in self.times)
        return [x[rng.choice(len(x), n, p=weights / weights.sum())] for x, weights in each]

    def sizes(self) -> list[float]:
        """Of the population at each time."""
        return [float(weights.mean()) for _, weights in self._lineages(CENSUS, self.times, np.random.default_rng(0))]


class Wells(Formless):
    """A double well in each coordinate, which the noise nearly hides."""

    times, level, first = (0.0, 0.2, 0.5, 1.0), 1.0, (0, 0.45)

    def drift(self, x: Array) -> Array:
        return x - x * x * x


class TurnedWells(Formless):
    """The same wells, along axes that are not the coordinates."""

    dims, usual_dim = range(2, 21), 5
    times, level, first = (0.0, 0.2, 0.5, 1.0, 2.0), 0.5, (0.3, 0.8)

    def drift(self, x: Array) -> Array:
        axes = np.linalg.qr(np.random.default_rng(7).normal(size=(self.dim, self.dim))).Q.astype(x.dtype)
        return ((u := x @ axes) - u * u * u) @ axes.T


class VanDerPol(Formless):
    """Over three quarters of a turn."""

    dims = range(2, 3)
    times, level, first = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0), 0.3, (0.7, 0.4)

    def drift(self, x: Array) -> Array:
        return np.stack([x[:, 1], (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0]], 1)


class GeneRing(Formless):
    """Each gene represses the next, after Elowitz and Leibler (2000)."""

    dims, usual_dim = range(3, 65), 7
    times, level = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0), 0.2

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(np.linspace(0.5, 2, self.dim), 0.3, (n, self.dim))

    def drift(self, x: Array) -> Array:
        return 3 / (1 + np.roll(x, 1, 1).clip(0) ** 3) - x


class Tristable(Formless):
    """Two genes that each activate themselves and repress the other."""

    dims = range(2, 3)
    times, level, first = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0), 0.25, (0.6, 0.2)

    def drift(self, x: Array) -> Array:
        x = x.clip(0)
        off = 1 / (1 + np.square(x * x))
        return 2 * (1 - off) + off[:, ::-1] - x


class Dividing(Tristable):
    """The first gene also makes its cell divide."""

    def growth(self, x: Array) -> Array:
        return 0.8 * x[:, 0] ** 2 / (1 + x[:, 0] ** 2) - 0.2


class Switch(Formless):
    """Two genes that repress each other, beside others that take no part."""

    dims, usual_dim = range(2, 65), 5
    times, level, first = (0.0, 1.0, 2.0, 4.0, 6.0), 0.3, (0.5, 0.15)

    def drift(self, x: Array) -> Array:
        return np.column_stack([3 / (1 + x[:, 1::-1] ** 2), np.ones_like(x[:, 2:])]) - x


class SelectedSwitch(Switch):
    """Cells of one fate outgrow those of the other."""

    usual_dim, first = 2, (0.5, 0.2)

    def growth(self, x: Array) -> Array:
        return 0.25 * np.tanh(x[:, 0] - x[:, 1])


class GatedSwitch(Switch):
    """A third gene holds both of a switch's genes down, and decays by itself. Its gaps are long beside their rates."""

    dims, usual_dim = range(3, 4), 3
    times, level = (0.0, 2.0, 4.0, 6.0, 8.0), 0.25

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal([1, 1, 5], [0.3, 0.3, 0.5], (n, 3))

    def drift(self, x: Array) -> Array:
        made = 0.3 + 4 / (1 + (x[:, 1::-1] / 1.8) ** 4) / (1 + (x[:, 2:] / 3) ** 2)
        return np.column_stack([0.8 * (made - x[:, :2]), 0.5 * (0.5 - x[:, 2])])


def committed(carry: Callable[[Array], Array], cells: Array) -> float:
    """The share of a switch's cells whose paths nearly all end on one side, once an equation has `carry`-ed them."""
    ends = carry(cells[:FATE_CELLS].repeat(FATE_PATHS, 0))
    fates = (ends[:, 0] > ends[:, 1]).reshape(-1, FATE_PATHS).mean(1)
    return float(np.mean(np.maximum(fates, 1 - fates) > COMMITTED))
