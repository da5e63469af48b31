"""Problems from outside the papers, on which error bars and the test are checked."""

import numpy as np

from snapsde.data.snapshots import Array
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem


class Oscillator(Problem):
    """Van der Pol's, over two thirds of a turn."""

    dims = range(2, 3)
    times = (0.0, 0.5, 1.2, 2.0, 3.0)
    model = SDE("x2; m*(1 - x1^2)*x2 - k*x1", "diagonal")
    step = 0.01

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal([1, 0], 0.3, (n, 2))

    def drift(self, x: Array) -> Array:
        return np.stack([x[:, 1], (1 - x[:, 0] ** 2) * x[:, 1] - 2 * x[:, 0]], 1)

    def diffusion(self) -> Array:
        return np.diag([0.2, 0.4])

    def drift_parameters(self) -> dict[str, float]:
        return {"m": 1.0, "k": 2.0}


class ToggleSwitch(Problem):
    """Two genes that repress each other, after Gardner, Cantor and Collins (2000). The population splits in two."""

    dims = range(2, 3)
    times = (0.0, 0.5, 1.5, 4.0)
    model = SDE("a/(1 + (x2/K)^n) - g*x1; a/(1 + (x1/K)^n) - g*x2", "scalar")
    step = 0.01

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(0.6, 0.15, (n, 2))

    def drift(self, x: Array) -> Array:
        return 4 / (1 + (x[:, ::-1].clip(0) / 1.5) ** 3) - x

    def diffusion(self) -> Array:
        return 0.3 * np.eye(2)

    def drift_parameters(self) -> dict[str, float]:
        return {"a": 4.0, "K": 1.5, "n": 3.0, "g": 1.0}


class SquareRoot(Problem):
    """dX = 1.2 (2 - X) dt + 0.8 √X dB, which stays positive: Cox, Ingersoll and Ross (1985). Its data are exact."""

    dims = range(1, 2)
    times = (0.0, 0.3, 0.8, 2.0)
    model = SDE("k*(m - x1)", "s*sqrt(x1)")
    step = np.inf

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.gamma(8, 0.05, (n, 1))

    def drift(self, x: Array) -> Array:
        return 1.2 * (2 - x)

    def noise(self, x: Array) -> Array:
        return 0.8 * np.sqrt(x.clip(0))[..., None]

    def drift_parameters(self) -> dict[str, float]:
        return {"k": 1.2, "m": 2.0}

    def _noise_parameters(self, sde: SDE) -> dict[str, float]:
        return {"s": 0.8} if sde.diffusion == self.model.diffusion else {}

    def known_diffusion(self) -> str:
        return "0.8*sqrt(x1)"

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        unit = 0.8**2 * -np.expm1(-1.2 * h) / (4 * 1.2)
        return unit * rng.noncentral_chisquare(4 * 1.2 * 2 / 0.8**2, x * np.exp(-1.2 * h) / unit)
