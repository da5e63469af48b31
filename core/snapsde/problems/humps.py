"""A known equation, whose initial distribution is sought: Yang et al., section 4.1."""

import numpy as np

from snapsde.data.snapshots import Array
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem


class TwoHumps(Problem):
    """dX = (4X - X³) dt + 0.4 dB, from N(-0.5, 0.3²) and N(0.5, 0.3²) in equal shares: eq. 13."""

    dims = range(1, 2)
    times = (0.05, 0.1, 0.15, 0.2, 0.25)
    density_times = (0.0, *times, 0.5)
    model = SDE("4*x1 - x1^3", "0.4")

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(rng.choice([-0.5, 0.5], (n, 1)), 0.3)

    def drift(self, x: Array) -> Array:
        return 4 * x - x * x * x

    def diffusion(self) -> Array:
        return 0.4 * np.eye(1)

    def drift_parameters(self) -> dict[str, float]:
        return {}
