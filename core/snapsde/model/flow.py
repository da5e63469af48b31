"""The probability flow: a motion with no noise that changes the density as the equation does."""

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics, as_matrix
from snapsde.model.network import Architecture, TimedNetwork
from snapsde.model.term import Field

SCORE_NETWORK = Architecture(width=32, depth=2)
NUDGE = 0.01
"""In the frame, for central differences."""


def score(weights: Tensor, dim: int, dtype: torch.dtype) -> Field:
    """∇ log P, as a network that adds to a standard Gaussian's."""
    network = TimedNetwork(dim, SCORE_NETWORK).bind(weights[None], dtype)
    return lambda z, t: network(z, t) - z


def velocity(dynamics: Dynamics, theta: Tensor, weights: Tensor, dtype: torch.dtype) -> Field:
    """f - ∇·D - D s, for one θ and the score's `weights`: the integrand of Hathcock et al.'s eq. 6."""
    (f, g), d = dynamics.bind(theta[None], dtype), dynamics.frame.dim
    s = score(weights, d, dtype)

    def diffusivity(z: Tensor, t: Tensor) -> Tensor:
        matrix = as_matrix(g(z, t))
        return torch.einsum("bikn,bjkn->bijn", matrix, matrix) / 2

    def field(z: Tensor, t: Tensor) -> Tensor:
        out = f(z, t) - (diffusivity(z, t) * s(z, t)[:, None]).sum(2)
        for j, nudge in enumerate([] if dynamics.diffusion.constant else NUDGE * torch.eye(d).to(z)[..., None]):
            out = out - (diffusivity(z + nudge, t) - diffusivity(z - nudge, t))[:, :, j] / (2 * NUDGE)
        return out

    return field


def carry(field: Field, z: Tensor, t: Tensor, gap: Tensor, count: int, wall: float) -> Tensor:
    """Points (1, d, n), each over its own `gap` (n,) from its own `t`, by `count` steps of the midpoint rule."""
    h = gap / count
    for k in range(count):
        now = (t + k * h)[None]
        z = (z + h * field(z + h / 2 * field(z, now), now + h / 2)).clamp(-wall, wall)
    return z
