"""Simulated paths of single particles: the usual propagator."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from snapsde._accel.compiled import compiled
from snapsde.data.particles import Particles
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Field
from snapsde.simulation import jumps, schemes
from snapsde.simulation.propagator import Grid, Propagator


@dataclass(frozen=True, eq=False)
class Paths(Propagator):
    """By a scheme of weak order 2 or, as published, by `euler`'s. So many steps at a time are `fused`, if not 0."""

    euler: bool = False
    fused: int = 0

    def capturable(self, dynamics: Dynamics) -> bool:
        """Sub-steps after jumps vary in number and size."""
        return (self.euler or not dynamics.frame.jumps) and all(term.capturable for term in dynamics.terms)

    def fusing(self, steps: int) -> Self:
        return replace(self, fused=steps)

    def march(
        self, dynamics: Dynamics, theta: Tensor, starts: Sequence[Particles], grid: Grid, rng: torch.Generator
    ) -> Iterator[Particles]:
        cloud, frame, fused = starts[0], dynamics.frame, self.fused if self.fused and self.capturable(dynamics) else 0
        (scheme, rows), (f, g) = schemes.select(dynamics, self.euler), dynamics.bind(theta, cloud.x.dtype)
        normal = partial(torch.randn, generator=rng, device=frame.device, dtype=torch.float32)
        draw: Callable[..., Tensor] = partial(jumps.stable, frame.alpha, rng=rng) if frame.jumps else normal
        wall, remaining = cloud.x.new_full((), self.wall), iter(starts)
        for (begin, end), count in zip(pairwise(grid.times), grid.counts, strict=True):
            cloud = next(remaining, cloud)
            z = cloud.x.expand(len(theta), -1, -1).contiguous()
            fields = (_among(f, cloud), _among(g, cloud)) if dynamics.interacts else (f, g)
            h = z.new_full((), (end - begin) / max(count, 1))
            clock = begin + h * torch.arange(count, device=z.device)
            for first in range(0, count, fused or 1):
                times = clock[first : first + (fused or 1)]
                noise = draw(shape := (len(times), rows, z.shape[-1]))
                noise = (noise if grid.merge == 1 else (noise + draw(shape)) / 2 ** (1 / frame.alpha)).to(z.dtype)
                if len(times) == fused:
                    z = compiled(_bound_steps, z.is_cpu)(dynamics, theta, scheme, z, times, h, noise, wall)
                else:
                    z = _steps(*fields, scheme, z, times, h, noise, self.wall)
            yield (cloud := cloud.moved(z))


def _among(field: Field, cloud: Particles) -> Field:
    """The points at which a scheme takes the field are the population, with this cloud's weights."""
    return lambda z, t, population=None: field(z, t, cloud.moved(z))


def _steps(
    f: Field, g: Field, scheme: schemes.Scheme, z: Tensor, times: Tensor, h: Tensor, noise: Tensor, wall: Any
) -> Tensor:
    for k in range(len(times)):
        z = scheme(f, g, z, times[k], h, noise[k]).clamp(-wall, wall)
    return z


def _bound_steps(dynamics: Dynamics, theta: Tensor, scheme: schemes.Scheme, z: Tensor, *rest: Tensor) -> Tensor:
    return _steps(*dynamics.bind(theta, z.dtype), scheme, z, *rest)
