"""One time step of dZ = f dt + G dB. `noise` is standard normal, (rows, n), and shared by the B parameter vectors."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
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


def _without(x: Tensor, index: int, dim: int) -> Tensor:
    """Indexing by a list would copy that list to the device at every step."""
    before, _, after = x.tensor_split([index, index + 1], dim)
    return torch.cat([before, after], dim)


def select(dynamics: Dynamics, first_order: bool = False) -> tuple[Scheme, int]:
    """The scheme, and how many rows of noise it takes."""
    d, alpha = dynamics.frame.dim, dynamics.frame.alpha
    if dynamics.frame.jumps:
        return partial(jumps.clipped_euler, alpha) if first_order else partial(
            jumps.split, alpha, dynamics.interacts or bool(dynamics.processes)
        ), d
    if first_order:
        return euler, d
    return (heun, d) if dynamics.diffusion.constant else (platen, d * (d + 1) // 2)
