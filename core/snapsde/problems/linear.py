"""One-dimensional equations whose laws are Gaussian."""

import numpy as np

from snapsde.data.snapshots import Array
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem


class DriftingBrownian(Problem):
    """dX = dt + dB, with the law N(t - 0.5, t + 0.5): Yang et al., Appendix B."""

    dims = range(1, 2)
    times = (0.5, 1.5)
    model = SDE("a", "scalar")
    step = 1.0  # Any step is exact.

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(-0.5, 0.5**0.5, (n, 1))

    def drift(self, x: Array) -> Array:
        return np.ones_like(x)

    def drift_parameters(self) -> dict[str, float]:
        return {"a": 1.0}


class StationaryOU(Problem):
    """dX = -X dt + √2 dB, at rest in N(0, 1): Yang et al., section 5. The paper gives no times, so these are ours."""

    dims = range(1, 2)
    times = (0.0, 0.25, 0.5, 0.75, 1.0)
    model = SDE("a*x1", "scalar")

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, 1))

    def drift(self, x: Array) -> Array:
        return -x

    def diffusion(self) -> Array:
        return 2**0.5 * np.eye(1)

    def drift_parameters(self) -> dict[str, float]:
        return {"a": -1.0}
