"""Symmetric α-stable noise, and time steps that survive its jumps."""

import math

import torch
from torch import Tensor

from snapsde.model.term import Field, apply

FAR = 1e4
"""In the frame. No bounded feature tells a particle this far out from one that is farther."""
PACE = 0.3
"""In one sub-step, a coordinate moves by at most this share of its distance from the centre, plus 1."""
MOST_SUBSTEPS = 48
"""Enough to come back from `FAR`."""
PUBLISHED_CLIP = 100


def stable(alpha: float, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Draws whose characteristic function is exp(-|u|^α): Yang et al., eq. 24."""
    v, u = torch.rand(2, *shape, generator=rng, device=rng.device, dtype=torch.float32)
    v, w = (v - 0.5) * (math.pi - 1e-6), (-u.log()).clamp(1e-8, 20)
    draws = (alpha * v).sin() / v.cos() ** (1 / alpha) * ((v - alpha * v).cos() / w) ** ((1 - alpha) / alpha)
    return draws.clamp(-1e12, 1e12)


def clipped_euler(alpha: float, f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """Yang et al., eq. 6, with the clipping of section 4.2."""
    return z + h * f(z, t) + apply(g(z, t) * h ** (1 / alpha), noise.clamp(-PUBLISHED_CLIP, PUBLISHED_CLIP))


def split(alpha: float, together: bool, f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """Half the drift, the whole jump, half the drift. Particles that interact take their sub-steps `together`."""
    z = _flow(f, z, t + h / 4, h / 2, together)
    z = (z + apply(g(z, t + h / 2) * h ** (1 / alpha), noise)).clamp(-FAR, FAR)
    return _flow(f, z, t + 3 * h / 4, h / 2, together)


def _flow(f: Field, z: Tensor, t: Tensor, left: Tensor, together: bool, substeps: int = MOST_SUBSTEPS) -> Tensor:
    """Heun's step along f for the time `left`. The few particles where f is stiff, as after a jump, take several."""
    slope = f(z, t)
    h = left.minimum(PACE / (slope.abs() / (z.abs() + 1)).amax(1, keepdim=True).clamp(min=1e-12))
    z = (z + h / 2 * (slope + f(z + h * slope, t))).clamp(-FAR, FAR)
    left = (left - h) * (z.abs().amax(1, keepdim=True) < FAR)
    unfinished = (left[:, 0] > 0).any(0).nonzero()[:, 0]
    if not len(unfinished) or substeps == 1:
        return z
    if together:
        return _flow(f, z, t, left, True, substeps - 1)
    return z.index_copy(2, unfinished, _flow(f, z[..., unfinished], t, left[..., unfinished], False, substeps - 1))
