"""dX = (X - X³) dt + dB in each coordinate, from N(0, 0.2²): Yang et al., section 4.5 and Appendix C."""

from functools import cache

import numpy as np

from snapsde.data.snapshots import Array
from snapsde.model.sde import SDE
from snapsde.problems.fokker_planck import distributions
from snapsde.problems.problem import Problem

TIMES = (0.2, 0.5, 1.0)
COEFFICIENTS = (0.0, 1.0, 0.0, -1.0)

DRIFT_BOUND = 42.0
DIFFUSION_BOUND = 8.7
"""The Cramér-Rao bounds on N × drift_rel_ise and N × diffusion_mse for the cubic, with an unknown start."""
DEVIATION_BOUNDS = (1.89, 3.27, 2.06, 4.66, 2.96)
"""The same bound on √N × the standard deviation of a0 to a3, and σ."""


class _Wells(Problem):
    times = TIMES
    density_times = (5.0,)

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(0, 0.2, (n, self.dim))

    def drift(self, x: Array) -> Array:
        return x - x * x * x

    def drift_parameters(self) -> dict[str, float]:
        return {f"a{power}_{column}": value for column in self.columns for power, value in enumerate(COEFFICIENTS)}


class CoupledWells(_Wells):
    """Each coordinate also feels the noise of the one before it: eq. 22."""

    model = SDE("cubic", "bidiagonal")

    def diffusion(self) -> Array:
        return np.eye(self.dim) + np.eye(self.dim, k=-1)


class DoubleWell(_Wells):
    """The coordinates are independent, so fresh particles come from the exact distribution, with no time step."""

    model = SDE("cubic", "diagonal")

    def fresh(self, n: int, rng: np.random.Generator) -> list[Array]:
        edges, cumulative = _distributions()
        clouds: list[Array] = [np.empty((n, self.dim), np.float32) for _ in TIMES]
        for cloud, levels in zip(clouds, cumulative, strict=True):
            for part in np.array_split(cloud, 1 + cloud.size // 2**20):
                part[:] = np.interp(rng.random(part.shape), levels, edges)
        return clouds


class LevyWell(_Wells):
    """dX = (X - X³) dt + dL, with 1.5-stable L: eq. 14."""

    model = SDE("cubic", "diagonal", "levy:1.5")
    step = 0.005

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        """The drift's flow has a closed form, however far a particle has jumped."""
        from scipy.stats import levy_stable  # Slow to import.

        def half_flow(x: Array) -> Array:
            return x * np.exp(h / 2) / np.sqrt(1 + x * x * np.expm1(h))

        return half_flow(half_flow(x) + h ** (1 / 1.5) * levy_stable.rvs(1.5, 0, size=x.shape, random_state=rng))


@cache
def _distributions() -> tuple[Array, Array]:
    # The density at ±3 is below 1e-13, and cells this narrow shift no moment by 1e-5.
    edges = np.linspace(-3, 3, 4001)
    return edges, distributions(
        lambda x: x**4 / 4 - x**2 / 2, 1.0, lambda x: np.exp(-((x / 0.2) ** 2) / 2), edges, TIMES
    )
