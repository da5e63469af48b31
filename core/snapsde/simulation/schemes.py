"""One time step of dZ = f dt + G dB. `noise` is standard normal, (rows, n), and shared by the B parameter vectors."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from snapsde.data.domain import Domain
from snapsde.model.dynamics import Dynamics
from snapsde.model.positivity import nonnegative
from snapsde.model.term import Field, apply, as_matrix, kicked
from snapsde.simulation import jumps

Scheme = Callable[[Field, Field, Tensor, Tensor, Tensor, Tensor], Tensor]


def euler(f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """Weak order 1: Yang et al., eq. 5."""
    return kicked(z, g(z, t) * h.sqrt(), noise).addcmul(h, f(z, t))


def heun(f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """What `platen` reduces to for a constant G. For any other G it would solve the Stratonovich equation."""
    slope = f(z, t)
    guess = kicked(z, g(z, t) * h.sqrt(), noise).addcmul(h, slope)
    return guess.addcmul(h / 2, f(guess, t + h) - slope)


def platen(f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """The explicit weak order 2 Itô scheme for any G: Kloeden and Platen (1992), chapter 15.

    The first d rows of `noise` are the increments. The signs of the rest stand in for the Lévy areas.
    """
    d, root = z.shape[1], h.sqrt()
    w = noise[:d] * root
    area = dict(zip(combinations(range(d), 2), noise[d:].sign() * h, strict=True))
    slope, here = f(z, t), as_matrix(g(z, t))
    ahead = z + h * slope
    guess = ahead + apply(here, w)
    out = guess + h / 2 * (f(guess, t + h) - slope)
    for r in range(d):
        shift = here[:, :, r] * root
        up, down = (as_matrix(g(ahead + side, t + h))[:, :, r] for side in (shift, -shift))
        out = out + (up + down - 2 * here[:, :, r]) * w[r] / 4 + (up - down) * (w[r] ** 2 - h) / (4 * root)
        if d > 1:  # How the other columns of G change along column r.
            others = [j for j in range(d) if j != r]
            up, down = (_without(as_matrix(g(z + side, t)), r, 2) for side in (shift, -shift))
            twice = torch.stack([w[r] * w[j] + (area[r, j] if r < j else -area[j, r]) for j in others])
            out = out + apply(up + down - 2 * _without(here, r, 2), _without(w, r, 0)) / 4
            out = out + apply(up - down, twice) / (4 * root)
    return out


def separate(f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """What `platen` reduces to where each coordinate has its own noise, which depends on no other."""
    slope, here = f(z, t), g(z, t) * (root := h.sqrt())
    ahead = z + h * slope
    guess = ahead + here * noise
    up, down = (g(ahead + side, t + h) * root for side in (here, -here))
    return (
        guess + h / 2 * (f(guess, t + h) - slope) + ((up + down - 2 * here) * noise + (up - down) * (noise**2 - 1)) / 4
    )


def _without(x: Tensor, index: int, dim: int) -> Tensor:
    """Indexing by a list would copy that list to the device at every step."""
    before, _, after = x.tensor_split([index, index + 1], dim)
    return torch.cat([before, after], dim)


def floored(domain: Domain, f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """Half the drift, the noise, and half the drift. No coordinate passes its floor, and the noise keeps its mean."""
    floor, rows = domain.floor.to(z), slice(None) if len(domain.floored) == len(domain.floor) else domain.floored

    def drifted(z: Tensor, t: Tensor) -> Tensor:
        return z.addcmul(h / 2, f(z.addcmul(h / 4, f(z, t)).maximum(floor), t + h / 4)).maximum(floor)

    z = drifted(z, t)
    level = g(z, t + h / 2) * h.sqrt()
    kick, variance = apply(level, noise), level.square() if level.ndim == 3 else level.square().sum(2)
    normal = noise[rows] if level.ndim == 3 else (kick * variance.clamp(min=1e-24).rsqrt())[:, rows]
    moved = z + kick
    moved[:, rows] = floor[rows] + nonnegative(z[:, rows] - floor[rows], variance[:, rows], normal)
    return drifted(moved, t + h / 2)


def reflecting(
    domain: Domain, scheme: Scheme, f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor
) -> Tensor:
    """The method of images: a step in the field and its mirror images, which is then folded back."""

    def drift(z: Tensor, t: Tensor, population: object = None) -> Tensor:
        image, sign = domain.mirror(z)
        return sign * f(image, t)

    return domain.reflected(scheme(drift, lambda z, t, population=None: g(domain.reflected(z), t), z, t, h, noise))


def select(dynamics: Dynamics, first_order: bool = False) -> tuple[Scheme, int]:
    """The scheme, and how many rows of noise it takes."""
    (scheme, rows), domain = _unbounded(dynamics, first_order), dynamics.frame.domain
    return held(dynamics, partial(reflecting, domain, scheme) if domain.walled else scheme), rows


def held(dynamics: Dynamics, scheme: Scheme) -> Scheme:
    """With each step's end put back where any clamp holds it."""
    clamp = dynamics.clamp
    return (lambda *arguments: clamp(scheme(*arguments))) if clamp else scheme


def _unbounded(dynamics: Dynamics, first_order: bool) -> tuple[Scheme, int]:
    d, alpha = dynamics.frame.dim, dynamics.frame.alpha
    if dynamics.frame.jumps:
        together = dynamics.interacts or bool(dynamics.processes)
        return partial(jumps.clipped_euler, alpha) if first_order else partial(jumps.split, alpha, together), d
    if first_order:
        return euler, d
    if dynamics.frame.floors:
        return partial(floored, dynamics.frame.domain), d
    noise = dynamics.diffusion
    if noise.constant:
        return heun, d
    apart = noise.sparsity and all({*row.reads} <= {i} for i, row in enumerate(noise.sparsity))
    return (separate, d) if apart and not (noise.matrix or noise.interacts) else (platen, d * (d + 1) // 2)
