"""Penalties that choose the simplest of the drifts that snapshots cannot tell apart.

Motion along the contours of the density leaves every snapshot unchanged, so nothing in a loss stops a network from
inventing it. Of the drifts that give the same snapshots, one alone has no such motion: D times a gradient.
"""

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.term import apply, as_matrix

POINTS = 384
PATHS, STRIDES = 64, 3
"""For `action`, in each gap."""
REACH = 0.3
"""The size of the loops, in the frame."""
SLIGHT = 0.2
"""A curl that turns a cloud by 4° over the whole span of the snapshots."""
ONSET = 0.25
SMOOTHING = 1e-4
"""Keeps the root differentiable at zero."""


def curl_penalty(curl: Tensor, progress: Tensor) -> Tensor:
    """Steep at zero, which removes circulation that the data barely see; nearly flat where they have shown it.

    It sets in gradually, so that training can find real circulation first.
    """
    return (progress / ONSET).clamp(max=1) ** 2 * SLIGHT * (curl / SLIGHT).log1p()


def action(dynamics: Dynamics, theta: Tensor, z: Tensor, times: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """∫|f|² dt and ∫|∇f|² dt over the gaps between `times`, averaged over rough paths from points z (gaps, d, n).

    The least of the first is optimal transport (Benamou and Brenier, 2000), or with noise a Schrödinger bridge.
    """
    (gaps, d, n), t, h = z.shape, times[:-1, None], times.diff()[:, None, None] / STRIDES
    f, g = dynamics.bind(theta.expand(gaps, -1), z.dtype)
    effort, roughness = z.new_zeros(()), z.new_zeros(())
    for k in range(STRIDES + 1):
        kick, aside = torch.randn(2, d, gaps, n, generator=rng, device=z.device, dtype=z.dtype).transpose(1, 2)
        now, share = t + k * h[:, 0], (h if 0 < k < STRIDES else h / 2) / n
        v, there = f(torch.cat([z, z + REACH * aside], 2), now).expand(-1, -1, 2 * n).chunk(2, 2)
        effort, roughness = effort + (v.square() * share).sum(), roughness + ((there - v).square() * share).sum()
        z = z + h * v + apply(g(z, now), kick) * h.sqrt()
    return effort, roughness / REACH**2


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
