"""dX = (X - X³) dt + dB in each coordinate, from N(0, 0.2²): Yang et al., eq. 19 and Appendix C."""

from functools import cache

import numpy as np

from snapsde.model.sde import SDE
from snapsde.problems.fokker_planck import distributions
from snapsde.problems.problem import Problem
from snapsde.snapshots import Array, Snapshots

TIMES = (0.2, 0.5, 1.0)
COEFFICIENTS = (0.0, 1.0, 0.0, -1.0)

DRIFT_BOUND = 42.0
DIFFUSION_BOUND = 8.7
"""The Cramér-Rao bounds on N × drift_rel_ise and N × diffusion_mse for the cubic, when the initial law is unknown."""


class DoubleWell(Problem):
    """The coordinates are independent, so each is drawn from its exact distribution, with no time step at all."""

    def observe(self, n: int, seed: int) -> Snapshots:
        rng = np.random.default_rng([seed, n, self.dim])
        edges, cumulative = _distributions()
        clouds = [np.empty((n, self.dim), np.float32) for _ in TIMES]
        for cloud, levels in zip(clouds, cumulative, strict=True):
            for part in np.array_split(cloud, 1 + cloud.size // 2**20):
                part[:] = np.interp(rng.random(part.shape), levels, edges)
        return Snapshots(TIMES, clouds)

    def drift(self, x: Array) -> Array:
        return x - x * x * x

    def diffusion(self) -> Array:
        return np.eye(self.dim)

    def parameters(self, sde: SDE) -> dict[str, float]:
        cubic = {f"a{power}_{column}": value for column in self.columns for power, value in enumerate(COEFFICIENTS)}
        levels = {"diagonal": [f"sigma_{column}" for column in self.columns], "scalar": ["sigma"]}.get(
            str(sde.diffusion), []
        )
        return (cubic if sde.drift == "cubic" else {}) | dict.fromkeys(levels, 1.0)


@cache
def _distributions() -> tuple[Array, Array]:
    # The density at ±3 is below 1e-13, and cells this narrow shift no moment by 1e-5.
    edges = np.linspace(-3, 3, 4001)
    return edges, distributions(
        lambda x: x**4 / 4 - x**2 / 2, 1.0, lambda x: np.exp(-((x / 0.2) ** 2) / 2), edges, TIMES
    )
