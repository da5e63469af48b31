"""Problems in which the same few particles are seen many times: Hathcock et al., section 3."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
from scipy.linalg import expm, solve_continuous_lyapunov

from snapsde.data.snapshots import MAX_SNAPSHOTS, Array
from snapsde.errors import InputError, whole
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem


@dataclass(frozen=True)
class Followed(Problem):
    """So many `snapshots`, a `gap` apart. `speed` multiplies the drift."""

    snapshots: int = 20
    gap: float = 0.1
    speed: float = 1.0
    separable = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "snapshots", whole("snapshots", self.snapshots, 2, MAX_SNAPSHOTS))
        for name in ("gap", "speed"):
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) <= 100:
                raise InputError(f"{name} must be a positive number up to 100, not {value!r}.")
            object.__setattr__(self, name, float(value))
        object.__setattr__(self, "times", tuple(float(f"{k * self.gap:.12g}") for k in range(self.snapshots)))


class CirculatingOU(Followed):
    """dX = -A X dt + G dB, at rest and out of equilibrium. Its matrices stand in for the paper's, which we lack."""

    dims = range(2, 21)
    usual_dim = 6
    model = SDE("linear", "full")
    step = math.inf

    @cached_property
    def matrix(self) -> Array:
        """A: the identity, with 0.6 on the cyclic superdiagonal and -0.3 on the subdiagonal. In 2D they do not wrap."""
        above = np.roll(np.eye(self.dim), 1, 1) if self.dim > 2 else np.eye(2, k=1)
        return self.speed * (np.eye(self.dim) + 0.6 * above - 0.3 * above.T)

    @cached_property
    def covariance(self) -> Array:
        """Σ, of the population at rest."""
        return np.array(solve_continuous_lyapunov(self.matrix, self.diffusion() @ self.diffusion().T))

    def diffusion(self) -> Array:
        couplings = np.diag([0.25, 0, 0, -0.3, *[0] * self.dim][: self.dim - 1], 1)
        return np.linalg.cholesky(2 * (np.diag(np.linspace(0.6, 1.4, self.dim)) + couplings + couplings.T))

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, self.dim)) @ np.linalg.cholesky(self.covariance).T

    def drift(self, x: Array) -> Array:
        return -x @ self.matrix.T

    def drift_parameters(self) -> dict[str, float]:
        rows = zip(self.columns, np.c_[np.zeros(self.dim), -self.matrix].tolist(), strict=True)
        return {f"f_{i}[{j}]": value for i, row in rows for j, value in zip(["1", *self.columns], row, strict=True)}

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        """Exact."""
        decay = expm(-self.matrix * h)
        kick = np.linalg.cholesky(self.covariance - decay @ self.covariance @ decay.T)
        return np.array(x @ decay.T + rng.standard_normal(x.shape) @ kick.T)


@dataclass(frozen=True)
class RoughWells(Followed):
    """A double well with a swirl, from N(0, 1). Each coordinate's noise depends on x1."""

    snapshots: int = 30
    gap: float = 0.05
    dims = range(2, 3)
    model = SDE("a*x1 - b*x1^3 - w*x2; w*x1 - k*x2", "sqrt(s^2 + (r*x1)^2); u*exp(v*x1)")
    step = 0.0002
    levels = (("s", 0.4), ("r", 0.3), ("u", 0.5), ("v", 0.3))

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, 2))

    def drift(self, x: Array) -> Array:
        x1, x2 = x.T
        return self.speed * np.stack([x1 - x1 * x1 * x1 - x2, x1 - x2], 1)

    def drift_parameters(self) -> dict[str, float]:
        return dict.fromkeys("abwk", self.speed)

    def noise(self, x: Array) -> Array:
        s, r, u, v = dict(self.levels).values()
        return np.stack([np.hypot(s, r * x[:, 0]), u * np.exp(v * x[:, 0])], 1)[..., None] * np.eye(2)

    def _noise_parameters(self, sde: SDE) -> dict[str, float]:
        return dict(self.levels) if sde.diffusion == self.model.diffusion else {}

    def known_diffusion(self) -> str:
        return "sqrt({s}^2 + ({r}*x1)^2); {u}*exp({v}*x1)".format_map(dict(self.levels))

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        """Euler's step, which is Itô's."""
        return x + h * self.drift(x) + h**0.5 * self.noise(x).sum(2) * rng.standard_normal(x.shape)
