"""The mean and covariance of a particle between reflecting walls, from those that it would have without them.

They are exact for a constant drift and noise beside one wall, and with no drift between two.
"""

import math

import torch
from torch import Tensor

from snapsde.data.domain import Domain

REACH = 9.0
"""In standard deviations. A wall that is farther from both ends of a path is never met."""
SLOWEST = 1e-3
"""In standard deviations. The closed form divides by the drift, so it is interpolated across a smaller one."""
IMAGES = 4
"""Of each wall in the other. So many serve until one gap's spread is the whole width, when nothing is remembered."""


def reflected(domain: Domain, z: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """For a particle that set out from z, (..., d). Its coordinates keep their correlations."""
    if not domain.walled:
        return mean, covariance
    d = mean.shape[-1]
    low, high, spread = domain.low[:d, 0], domain.high[:d, 0], covariance.diagonal(0, -2, -1).clamp(min=1e-24).sqrt()
    inside, move = torch.stack([z - low, high - z]).clamp(min=0), (mean - z) / spread
    real, inward = inside.isfinite(), torch.stack([move, -move])
    distance = inside.where(real, 0) / spread
    near = (real & (distance + inward.clamp(max=0) < REACH)).nonzero(as_tuple=True)
    push, square = (torch.zeros_like(inward).index_put(near, part) for part in _met(distance[near], inward[near]))
    if (boxed := real.all(0) & ((width := distance.sum(0)) < REACH)).any():
        images = (distance.flip(0) if k % 2 else distance for k in range(1, IMAGES + 1))
        push = push + boxed * sum(2 * _beyond(image + k * width) for k, image in enumerate(images, 1))
    shift = push[0] - push[1]
    narrowing = (1 + (square - 2 * (distance + inward) * push).sum(0) - shift**2).sqrt()
    return mean + spread * shift, covariance * narrowing[..., None] * narrowing[..., None, :]


def log_density(domain: Domain, z: Tensor, mean: Tensor, spread: Tensor, end: Tensor) -> Tensor:
    """Of each coordinate's `end`, (n, d), for a particle that is unlikely to meet both walls (Smoluchowski, 1916)."""
    low, high, move = domain.low[:, 0], domain.high[:, 0], (mean - z) / spread
    start, y = (torch.stack([x - low, high - x]).clamp(min=0) / spread for x in (z, end))
    m = torch.stack([move, -move])
    image = y + start + m
    tail = 2 * m * (2 * m * y + torch.special.log_ndtr(-image)).exp()
    returned = ((2 * m * y - image**2 / 2).exp() / math.sqrt(2 * math.pi) - tail).nan_to_num(0, 0, 0)
    return ((_bell((end - mean) / spread) + returned.sum(0)).clamp(min=1e-300) / spread).log()


def pushed(domain: Domain, before: Tensor, after: Tensor, variance: Tensor, rng: torch.Generator) -> Tensor:
    """The end (..., d, n) of a free step, moved back by as far as its Brownian bridge passed a wall."""
    chance = 1 - torch.rand(after.shape, generator=rng, dtype=after.dtype)
    middle, reach = (before + after) / 2, ((after - before).square() - 2 * variance * chance.log()).sqrt() / 2
    below, above = domain.low.to(after) - middle + reach, middle + reach - domain.high.to(after)
    return domain.reflected(after + below.clamp(min=0) - above.clamp(min=0))


def _met(distance: Tensor, drift: Tensor) -> Tensor:
    """What a wall at zero adds to the mean and to the mean square of a path of unit variance, (2, n).

    The path ends beyond y with the chance Φ(u - y) + exp(2 drift y) Φ(-u - y), where u is distance + drift.
    """
    slow = drift.abs() < SLOWEST
    m = torch.stack([drift.where(~slow, -SLOWEST), drift.where(~slow, SLOWEST)])
    u, tail = distance + m, torch.special.ndtr(-distance - m)
    image = (torch.special.log_ndtr(m - distance) - 2 * distance * m).exp()
    first = (image - tail) / (2 * m)
    second = (_bell(u) - (distance - m) * image - first) / m
    both = torch.stack([_beyond(u) + first, second - tail + u * _beyond(u)])
    return both[:, 0].lerp(both[:, 1], (drift.where(slow, 0) / SLOWEST + 1) / 2)


def _bell(u: Tensor) -> Tensor:
    return (-u * u / 2).exp() / math.sqrt(2 * math.pi)


def _beyond(u: Tensor) -> Tensor:
    """The mean excess of a standard Gaussian over u."""
    return _bell(u) - u * torch.special.ndtr(-u)
