"""The simplest of the drifts that snapshots cannot tell apart.

Motion along the contours of the density leaves every snapshot unchanged, so nothing in a loss stops a network from
inventing it. Of the drifts that give the same snapshots, one alone has no such motion: D times a gradient.
"""

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics, as_matrix
from snapsde.model.term import apply

POINTS = 384
PATHS, STRIDES = 64, 3
"""For `restraint`, in each gap."""
REACH = 0.3
"""The size of the loops, in the frame."""
SLIGHT = 0.2
"""A curl that turns a cloud by 4° over the whole span of the snapshots."""
ONSET = 0.25
SMOOTHING = 1e-4
"""Keeps the root differentiable at zero."""


def penalty(curl: Tensor, progress: Tensor) -> Tensor:
    """Steep at zero, which removes circulation that the data barely see; nearly flat where they have shown it.

    It sets in gradually, so that training can find real circulation first.
    """
    return (progress / ONSET).clamp(max=1) ** 2 * SLIGHT * (curl / SLIGHT).log1p()


def restraint(
    dynamics: Dynamics, theta: Tensor, z: Tensor, t: Tensor, gaps: Tensor, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """∫|f|² dt and ∫|∇f|² dt, summed over rough paths from points z (d, n) at times t (1, n), each for its gap.

    The least of the first is optimal transport (Benamou and Brenier, 2000), or with noise a Schrödinger bridge.
    """
    f, g = dynamics.bind(theta[None], z.dtype)
    z, h, effort, roughness = z[None], gaps / STRIDES, z.new_zeros(()), z.new_zeros(())
    for k in range(STRIDES + 1):
        kick, aside = torch.randn(2, *z.shape[1:], generator=rng, device=z.device, dtype=z.dtype)
        v, there = f(torch.cat([z, z + REACH * aside], 2), (t + k * h).repeat(1, 2)).chunk(2, 2)
        share = h if 0 < k < STRIDES else h / 2
        effort, roughness = (
            effort + (v.square() * share).sum(),
            roughness + (((there - v) / REACH).square() * share).sum(),
        )
        z = z + h * v + apply(g(z, t + k * h), kick) * h.sqrt()
    return effort, roughness


def circulation(dynamics: Dynamics, theta: Tensor, z: Tensor, t: Tensor, rng: torch.Generator) -> Tensor:
    """The root mean square of the drift's curl at points z (d, n), in units where each coordinate's noise is alike."""
    f, g = dynamics.bind(theta[None], z.dtype)
    level = as_matrix(g(z[None], t))[0].detach().square().sum(1).mean(1, keepdim=True).sqrt()
    level = (level / (level.mean() + 1e-30)).clamp(min=0.2)
    a, b = REACH * torch.randn(2, *z.shape, generator=rng, device=z.device, dtype=z.dtype)
    corners = torch.cat([z + level * side for side in (a, -a, b, -b)], 1)
    east, west, north, south = (f(corners[None], t)[0].expand_as(corners) / level).chunk(4, 1)
    curl = ((east - west) * b - (north - south) * a).sum(0) / (2 * REACH**2)
    return (curl.square().mean() + SMOOTHING).sqrt()
