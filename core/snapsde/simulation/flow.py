"""The probability flow: a motion with no noise that changes the density as the equation does."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.network import Architecture, TimedNetwork
from snapsde.model.term import Field, as_matrix
from snapsde.simulation.propagator import GapPropagator, Grid, end_to_end

SCORE_NETWORK = Architecture(width=32, depth=2)
DIFFERENCE = 0.01
"""In the frame, for central differences."""


def score(weights: Tensor, dim: int, dtype: torch.dtype) -> Field:
    """∇ log P, as a network that adds to a standard Gaussian's."""
    network = TimedNetwork(dim, SCORE_NETWORK).bind(weights[None].to(dtype), {})
    return lambda z, t, population=None: network(z, t) - z


def velocity(dynamics: Dynamics, theta: Tensor, weights: Tensor, dtype: torch.dtype) -> Field:
    """f - ∇·D - D s, for one θ and the score's `weights`: the integrand of Hathcock et al.'s eq. 6."""
    (f, g), d = dynamics.bind(theta[None], dtype), dynamics.frame.dim
    s = score(weights, d, dtype)

    def diffusivity(z: Tensor, t: Tensor) -> Tensor:
        matrix = as_matrix(g(z, t))
        return torch.einsum("bikn,bjkn->bijn", matrix, matrix) / 2

    def moving(z: Tensor, t: Tensor, population: object = None) -> Tensor:
        out = f(z, t) - (diffusivity(z, t) * s(z, t)[:, None]).sum(2)
        for j, step in enumerate([] if dynamics.diffusion.constant else DIFFERENCE * torch.eye(d).to(z)[..., None]):
            out = out - (diffusivity(z + step, t) - diffusivity(z - step, t))[:, :, j] / (2 * DIFFERENCE)
        return out

    return moving


@dataclass(frozen=True, eq=False)
class ProbabilityFlow(GapPropagator):
    """By the midpoint rule, with the weights of the `score`."""

    score: Tensor = field(kw_only=True)

    def carry(self, dynamics: Dynamics, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator) -> Tensor:
        (points, t, gap), v, count = (
            end_to_end(z, grid),
            velocity(dynamics, theta, self.score, z.dtype),
            max(grid.counts),
        )
        points, h = points[None], gap / count
        for k in range(count):
            now = (t + k * h)[None]
            points = (points + h * v(points + h / 2 * v(points, now), now + h / 2)).clamp(-self.wall, self.wall)
        return points[0].unflatten(1, (len(z), -1)).transpose(0, 1)
