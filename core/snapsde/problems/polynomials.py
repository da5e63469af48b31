"""Equations with a few terms, which are sought among all those of a polynomial."""

from functools import cache
from typing import ClassVar

import numpy as np

from snapsde.data.snapshots import Array, unnamed
from snapsde.model.sde import SDE
from snapsde.problems.experiments import Designed
from snapsde.problems.problem import Problem


class FewTerms(Designed):
    """It starts from a Gaussian with that `mean` and `spread`, and each coordinate's noise has that `level`."""

    dims = range(2, 3)
    names: ClassVar[tuple[str, ...]] = ("x", "y")
    mean: ClassVar[tuple[float, ...]]
    spread: ClassVar[float]
    level: ClassVar[float]

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(self.mean, self.spread, (n, self.dim))

    def diffusion(self) -> Array:
        return self.level * np.eye(self.dim)


class SparseVanDerPol(FewTerms):
    times, mean, spread, level = (0.0, 0.6, 1.2, 2.0, 3.0, 4.0), (1.0, 0.0), 0.4, 0.25
    model = SDE("poly:3", sparse=True)
    truth = {"f_x[y]": 1.0, "f_y[x]": -1.0, "f_y[y]": 1.5, "f_y[x^2*y]": -1.5}  # noqa: RUF012

    def drift(self, x: Array) -> Array:
        return np.c_[x[:, 1], 1.5 * (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0]]


class SparseLotkaVolterra(FewTerms):
    times, mean, spread, level = (0.0, 0.8, 1.6, 2.4, 3.2, 4.0), (4.0, 1.5), 0.25, 0.08
    model = SDE("poly:2", sparse=True)
    truth = {"f_x[x]": 1.5, "f_x[x*y]": -0.9, "f_y[y]": -1.2, "f_y[x*y]": 0.5}  # noqa: RUF012

    def drift(self, x: Array) -> Array:
        return x * (x[:, ::-1] * [-0.9, 0.5] + [1.5, -1.2])


class SparseLorenz(FewTerms):
    """Lorenz's (1963), at his own parameters, over about one turn."""

    dims, names, step = range(3, 4), ("x", "y", "z"), 0.002
    times, mean, spread, level = (0.0, 0.1, 0.2, 0.35, 0.5, 0.7), (2.0, 3.0, 20.0), 2.0, 2.0
    model = SDE("poly:2", sparse=True)
    truth = {  # noqa: RUF012
        **{"f_x[x]": -10.0, "f_x[y]": 10.0, "f_y[x]": 28.0, "f_y[y]": -1.0, "f_y[x*z]": -1.0},
        **{"f_z[z]": -8 / 3, "f_z[x*y]": 1.0},
    }

    def drift(self, x: Array) -> Array:
        u, v, w = x.T
        return np.c_[10 * (v - u), u * (28 - w) - v, u * v - 8 / 3 * w]


@cache
def _network(dim: int) -> tuple[Array, Array]:
    """The drift's matrix, with 2 links for each coordinate; and the start's mean."""
    rng, matrix = np.random.default_rng(dim), -np.eye(dim)
    links = rng.choice(np.flatnonzero(matrix == 0), 2 * dim, replace=False)
    matrix.flat[links] = rng.choice([-1, 1], len(links)) * rng.uniform(0.4, 0.9, len(links))
    return matrix, rng.normal(0, 2, dim)


class SparseNetwork(Designed):
    """Each coordinate decays, and has two links from others on average."""

    dims, usual_dim, times, step = range(4, 41), 20, (0.0, 0.3, 0.6, 1.0, 1.6, 2.5), 0.02
    model = SDE("linear", sparse=True)

    @property
    def columns(self) -> tuple[str, ...]:
        return unnamed(self.dim)

    def parameters(self, sde: SDE) -> dict[str, float]:
        names, each = self.columns, np.ndenumerate(_network(self.dim)[0])
        return {f"f_{names[i]}[{names[j]}]": float(value) for (i, j), value in each if value and sde.drift == "linear"}

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(_network(self.dim)[1], 1, (n, self.dim))

    def drift(self, x: Array) -> Array:
        return x @ _network(self.dim)[0].T

    def diffusion(self) -> Array:
        return 0.5 * np.eye(self.dim)


POLYNOMIALS: dict[str, type[Problem]] = {
    "sparse-van-der-pol": SparseVanDerPol,
    "sparse-lotka-volterra": SparseLotkaVolterra,
    "sparse-lorenz": SparseLorenz,
    "sparse-network": SparseNetwork,
}
