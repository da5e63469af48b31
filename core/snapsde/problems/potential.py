"""A potential with two valleys, and correlated noise: Yang et al., section 4.3."""

import numpy as np

from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem
from snapsde.snapshots import Array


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

    def relabel(self, values: dict[str, float]) -> dict[str, float]:
        if values.get("a0", 0) >= values.get("a2", 0):
            return values
        return values | {f"a{i}": values[f"a{(i + 2) % 4}"] for i in range(4) if f"a{(i + 2) % 4}" in values}
