"""Simulated paths of single particles: the usual propagator."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from snapsde._accel.compiled import compiled
from snapsde.data.particles import Particles
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Field
from snapsde.simulation import gillespie, jumps, schemes
from snapsde.simulation.propagator import Grid, Propagator


@dataclass(frozen=True, eq=False)
class Paths(Propagator):
    """By a scheme of weak order 2 or, as published, by `euler`'s. So many steps at a time are `fused`, if not 0.

    Growth multiplies a path's weight by exp ∫g dt. With `branching`, paths divide and die instead, and stay as many.
    If they are `antithetic`, each second path has the opposite noise to the one before. In a `mean_field`, no
    gradient passes through the population that a particle feels.
    """

    euler: bool = False
    fused: int = 0
    branching: bool = False
    antithetic: bool = False
    mean_field: bool = False

    def capturable(self, dynamics: Dynamics) -> bool:
        """Sub-steps after jumps vary in number and size."""
        plain = all(term.capturable for term in dynamics.terms) and not (dynamics.growth or dynamics.breaks)
        frame = dynamics.frame
        plain = plain and not (frame.conditions.names or frame.floors or frame.walls or frame.periodic or frame.hidden)
        return (self.euler or not frame.jumps) and plain

    def fusing(self, steps: int) -> Self:
        return replace(self, fused=steps)

    def march(
        self, dynamics: Dynamics, theta: Tensor, starts: Sequence[Particles], grid: Grid, rng: torch.Generator
    ) -> Iterator[Particles]:
        cloud, frame, fused = starts[0], dynamics.frame, self.fused if self.fused and self.capturable(dynamics) else 0
        (scheme, rows), dtype = schemes.select(dynamics, self.euler), cloud.x.dtype
        normal = partial(torch.randn, generator=rng, device=frame.device, dtype=torch.float32)
        draw: Callable[..., Tensor] = partial(jumps.stable, frame.alpha, rng=rng) if frame.jumps else normal
        draw = partial(_opposed, draw) if self.antithetic else draw
        wall, bound, lattice = (
            cloud.x.new_full((), self.wall),
            list[Field](),
            dynamics.discrete and dynamics.counted.any(),
        )
        starts = [dynamics.completed(theta, each, grid.times[0], rng) for each in starts]
        if lattice:
            starts = [each.moved(gillespie.rounded(dynamics, each.x, rng)) for each in starts]
        for k, ((way, end), count) in enumerate(zip(grid.ways, grid.counts, strict=True)):
            begin, source = way.begin, grid.source(k, len(starts))
            if dynamics.breaks or grid.routes or not bound:
                model, now = dynamics.under(way.condition), dynamics.during(theta, (begin + end) / 2)
                bound = [*model.bind(now, dtype), *(model.bound(g, now, dtype) for g in [dynamics.growth] if g)]
                scheme = gillespie.scheme(model, now, rng) if lattice else scheme
            cloud = cloud if source is None else starts[source]
            z = cloud.x.expand(len(theta), -1, -1).contiguous()
            f, g, *growth = [_among(field, cloud, self.mean_field) for field in bound] if dynamics.interacts else bound
            h = z.new_full((), (end - begin) / max(count, 1))
            clock = begin + h * torch.arange(count, device=z.device)
            gain = z.new_zeros(len(z), z.shape[2])
            for first in range(0, count, fused or 1):
                times = clock[first : first + (fused or 1)]
                if growth:  # By the trapezoidal rule.
                    gain = gain + growth[0](z, times[0])[:, 0] * (h if first else h / 2)
                    z, gain = (_branched(z, gain, rng), 0 * gain) if self.branching else (z, gain)
                noise = draw(shape := (len(times), rows, z.shape[-1]))
                noise = (noise if grid.merge == 1 else (noise + draw(shape)) / 2 ** (1 / frame.alpha)).to(z.dtype)
                if len(times) == fused:
                    z = compiled(_bound_steps, z.is_cpu)(dynamics, theta, scheme, z, times, h, noise, wall)
                else:
                    z = _steps(f, g, scheme, z, times, h, noise, self.wall)
            cloud = cloud.moved(z)
            if growth and count:
                gain = gain + growth[0](z, z.new_full((), end))[:, 0] * (h / 2)
                cloud = cloud.moved(_branched(z, gain, rng)) if self.branching else cloud.grown(gain)
            elif growth:
                cloud = cloud if self.branching else cloud.grown(gain)
            yield cloud


def _opposed(draw: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
    half = draw((*shape[:-1], (shape[-1] + 1) // 2))
    return torch.stack([half, -half], -1).flatten(-2)[..., : shape[-1]]


def _branched(z: Tensor, gain: Tensor, rng: torch.Generator) -> Tensor:
    """For one θ, by systematic resampling, so that few paths are lost or doubled in one step."""
    gain = gain[0].nan_to_num(-torch.inf).double()
    shift = torch.rand((), generator=rng, device=z.device, dtype=torch.float64)
    return Particles(z, (gain - gain.max()).nan_to_num(0, 0, -torch.inf)).systematic(shift)


def _among(field: Field, cloud: Particles, detached: bool) -> Field:
    """The points at which a scheme takes the field are the population, with this cloud's weights."""
    return lambda z, t, population=None: field(z, t, cloud.moved(z.detach() if detached else z))


def _steps(
    f: Field, g: Field, scheme: schemes.Scheme, z: Tensor, times: Tensor, h: Tensor, noise: Tensor, wall: Any
) -> Tensor:
    for k in range(len(times)):
        z = scheme(f, g, z, times[k], h, noise[k]).clamp(-wall, wall)
    return z


def _bound_steps(dynamics: Dynamics, theta: Tensor, scheme: schemes.Scheme, z: Tensor, *rest: Tensor) -> Tensor:
    return _steps(*dynamics.bind(theta, z.dtype), scheme, z, *rest)
