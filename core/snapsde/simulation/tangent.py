"""Paths under many nearby values of θ, to first order, from the paths of one and a backward pass along them.

It is the discrete adjoint of Heun's step, for a polynomial drift and constant noise. Its steps cost the same for any
number of values, so finite differences then pay only for their features.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde._accel.kernels import product
from snapsde.data.particles import Particles
from snapsde.model.dynamics import Dynamics
from snapsde.model.polynomial import Polynomial
from snapsde.model.term import Field
from snapsde.simulation import schemes
from snapsde.simulation.propagator import Grid, Propagator

STEEPEST = 1e3
"""Of a path's end, by anything. In a trial field, paths can part so fast that their derivatives overflow."""


def bounded(derivatives: Tensor) -> Tensor:
    return derivatives.nan_to_num_(0, 0, 0).clamp_(-STEEPEST, STEEPEST)


@dataclass(frozen=True, eq=False)
class Tangent(Propagator):
    """The first row of θ is the one that is stepped, on the same noise as `Paths` would give it."""

    all_at_once = True

    @staticmethod
    def suits(dynamics: Dynamics) -> bool:
        alone = not (dynamics.mean or dynamics.pair or dynamics.growth or dynamics.interacts or dynamics.frame.periodic)
        return alone and isinstance(dynamics.drift, Polynomial) and schemes.select(dynamics)[0] is schemes.heun

    def march(
        self, dynamics: Dynamics, theta: Tensor, starts: Sequence[Particles], grid: Grid, rng: torch.Generator
    ) -> Iterator[Particles]:
        starts = [dynamics.completed(theta, each, grid.times[0], rng) for each in starts]
        cloud = starts[0]
        for k, ((way, end), count) in enumerate(zip(grid.ways, grid.counts, strict=True)):
            cloud = cloud if (source := grid.source(k, len(starts))) is None else starts[source]
            z = cloud.x.expand(len(theta), -1, -1)
            if count:
                z = self._across(dynamics.under(way.condition), theta, z, end - way.begin, count, rng)
            yield (cloud := cloud.moved(z))

    def _across(
        self, dynamics: Dynamics, theta: Tensor, starts: Tensor, span: float, count: int, rng: torch.Generator
    ) -> Tensor:
        """Points (B, d, n) -> their ends. A `pull` (d, ..., n) has each coordinate of the end's derivatives."""
        drift, (_, d, n), h = dynamics.drift, starts.shape, starts.new_full((), span / count)
        assert isinstance(drift, Polynomial)
        (f, g), own = dynamics.bind(theta[:1], starts.dtype), theta[:, dynamics.slots[0]]
        z, points, noises = starts[:1], list[Tensor](), list[Tensor]()
        for _ in range(count):
            noises.append(torch.randn(d, n, generator=rng, device=z.device, dtype=torch.float32).to(z.dtype))
            z = schemes.heun(_recording(f, points), g, z, h, h, noises[-1]).clamp(-self.wall, self.wall)

        levels, slopes = dynamics.bound(dynamics.diffusion, theta, theta.dtype)(z.to(theta), h), drift.slopes(own[0])
        pull, pulls = torch.eye(d).to(z)[..., None], z.new_zeros(d, own.shape[1] + levels[0].numel(), n)
        by_drift, by_level = pulls.tensor_split([own.shape[1]], 1)
        by_drift, by_level = by_drift.unflatten(1, (d, -1)), by_level.unflatten(1, levels.shape[1:-1])

        def before(by_value: Tensor) -> Tensor:
            """Back through the last evaluation of the drift that is left."""
            by_drift.addcmul_(by_value[:, :, None], monomials := drift.monomials(points.pop())[0])
            return _times(by_value, slopes(monomials))

        for noise in reversed(noises):
            by_guess = before(by_second := pull * (h / 2))
            by_kick = pull + by_guess
            by_level.addcmul_(by_kick[:, :, None] if levels.ndim == 4 else by_kick, noise)
            pull = by_kick + before(by_second.addcmul(by_guess, h))
        changes = torch.cat([own - own[0], (levels - levels[0]).flatten(1) * h.sqrt()], 1).to(z)
        moves = _times(starts - starts[0], bounded(pull).transpose(0, 1))
        for i, own_pulls in enumerate(pulls):
            moves[:, i] += bounded(product(changes[None], own_pulls[None])[0])
        return moves.add_(z)


def _recording(f: Field, points: list[Tensor]) -> Field:
    def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
        points.append(z)
        return f(z, t)

    return field


def _times(a: Tensor, b: Tensor) -> Tensor:
    """Each point's product of two matrices, (i, j, n) and (j, k, n). Either may be the same for all points."""
    found = a[:, :1] * b[0]
    for j in range(1, len(b)):
        found.addcmul_(a[:, j : j + 1], b[j])
    return found
