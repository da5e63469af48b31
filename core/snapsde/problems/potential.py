"""A potential with two valleys, and correlated noise: Yang et al., section 4.3."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from snapsde.data.snapshots import Array
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem


class Potential(Problem):
    """The paper's φ is minus this potential. Its two terms can trade places."""

    dims = range(2, 3)
    times = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0)
    model = SDE("potential:(x1 + a0)^2*(x2 + a1)^2 + (x1 + a2)^2*(x2 + a3)^2", "full")
    step = 0.001
    separable = False

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, 2))

    def drift(self, x: Array) -> Array:
        first, second = x + 1, x - 0.5
        return -2 * (first * first[:, ::-1] ** 2 + second * second[:, ::-1] ** 2)

    def diffusion(self) -> Array:
        return np.array([[1.0, 0], [1, 1]])

    def drift_parameters(self) -> dict[str, float]:
        return {"a0": 1.0, "a1": 1.0, "a2": -0.5, "a3": -0.5}

    def aliases(self, values: Mapping[str, float]) -> dict[str, str]:
        swap = {"a0": "a2", "a1": "a3", "a2": "a0", "a3": "a1"}
        return swap if swap.keys() <= values.keys() and values["a0"] < values["a2"] else {}


class NoisyPotential(Potential):
    """Each measured coordinate is off by Gaussian noise: section 4.4."""

    model = replace(Potential.model, measurement_noise="e")
    measurement_noise = 0.2

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud + self.measurement_noise * rng.standard_normal(cloud.shape, np.float32)


class TruncatedPotential(Potential):
    """Particles move everywhere, and are seen only on one side: section 4.4."""

    model = replace(Potential.model, window="x1 < 0.5")

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud[cloud[:, 0] < 0.5]
