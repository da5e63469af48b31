"""The forward model. Fitting, validating and predicting all run it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.kernels import chunk_size
from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.model.dynamics import Dynamics
from snapsde.rng import generator
from snapsde.simulation.initial import Empirical, Start
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid, Propagator, step_control

STEP_TOLERANCE = 0.01
"""For the grid on which an optimiser steers, in standard deviations of a cloud."""
MOST_HALVINGS = 4
PILOT_PATHS = 2048
COMPILE_ABOVE = {"cpu": 1e10, "cuda": 2e11}
"""Coordinate-steps in one simulation. Compiling takes seconds, which less work would not repay."""
USUAL_WORK = 96
"""Coordinate-steps of one path. Formulas that take more get fewer paths in proportion."""
HARDER = (2.5, 4)
"""What a step counts for if its noise depends on the state, and with a pair potential."""
FORMULA_GAIN = 20
"""A formula makes a pass in double precision for each operation, so on a CPU it repays that much sooner."""


@dataclass(frozen=True, eq=False)
class Experiment:
    """Particles set out from `start`, the `propagator` takes them over the `grid`, and at its times they are seen.

    They are seen through the model's observations, if `observed`; and with `pairs`, as each one's start and move.
    θ is the model's parameters, and then the start's.
    """

    dynamics: Dynamics
    start: Start
    grid: Grid
    propagator: Propagator = field(default_factory=Paths)
    observed: bool = True
    pairs: bool = False

    def simulate(self, theta: Tensor, drawn: Particles, rng: torch.Generator) -> Iterator[Particles]:
        """The snapshots (B, d, n) for each row of θ, from points `drawn` from the start. Differentiable in θ."""
        dynamics, (own, weights) = self.dynamics, theta.tensor_split([self.dynamics.size], 1)
        starts = self.start.place(weights, drawn, rng)
        clouds = self.propagator.march(dynamics, own, starts, self.grid, rng)
        if self.observed:
            each = zip(clouds, self.grid.ways, strict=True)
            clouds = (dynamics.under(way.condition).observe(own, cloud, t, rng) for cloud, (way, t) in each)
        if not self.pairs:
            return clouds
        return starmap(_pair, pairwise(clouds) if self.start.learned else zip(starts, clouds, strict=True))

    @property
    def times(self) -> tuple[float, ...]:
        return self.grid.times[1:]

    def targets(self, series: Series) -> list[Particles]:
        """What `simulate` must match: each snapshot that particles do not merely start from."""
        if self.pairs:
            return [_pair(series.clouds[a], series.clouds[b]) for a, b in series.gaps]
        return [series.clouds[k] for k in self.matched(series)]

    def matched(self, series: Series) -> list[int]:
        """Those snapshots' places in the series."""
        return [*range(len(series.times))] if self.start.learned and not self.pairs else [k for _, k in series.gaps]

    def from_only(self, cloud: Particles) -> Self:
        """With this cloud in place of every start."""
        routes = tuple(way if way.start is None else replace(way, start=0) for way in self.grid.routes)
        return replace(self, start=Empirical(self.start.time, cloud), grid=replace(self.grid, routes=routes))

    def exactly(self) -> Self:
        """With counts that are whole numbers."""
        return replace(self, dynamics=self.dynamics.exactly())

    def pool(self, paths: int) -> Particles:
        """All that particles can start from. Where they interact, each must stand for as much of the population."""
        pool = self.start.pool(paths)
        return Particles(pool.resampled) if self.dynamics.interacts else pool

    def chunks(
        self, theta: Tensor, drawn: Particles, rng: torch.Generator, size: int, repeats: int = 1
    ) -> Iterator[Iterator[Particles]]:
        """`simulate`, with so many `repeats` of each start, for about `size` paths at a time.

        Particles that interact are simulated all together, and only handed over in parts.
        """
        width = max(1, size // repeats)
        if self.dynamics.interacts and not self.dynamics.system:
            whole = [*self.simulate(theta, drawn.map(lambda x: x.tile(repeats)), rng)]
            for part in torch.arange(repeats * drawn.count, device=theta.device).view(repeats, -1).split(width, 1):
                yield iter([cloud[part.flatten()] for cloud in whole])
            return
        fast = self.fusing(self.repays_compiling(drawn.count * repeats))
        for part in drawn.split(width):
            yield (fast if part.count == width else self).simulate(theta, part.map(lambda x: x.tile(repeats)), rng)

    def carry(self, draws: Tensor, drawn: Particles, rng: torch.Generator) -> list[Particles]:
        """Any number of equal points (d, n) -> the snapshots (d, n). Equal shares follow each row of `draws`."""
        size, parts = chunk_size(self.dynamics.frame.dim, draws.device), []
        for theta, share in zip(draws, drawn.x.tensor_split(len(draws), 1), strict=True):
            n = share.shape[1]
            if self.dynamics.interacts and n < min(PILOT_PATHS, drawn.count):  # So few would be no population.
                among = Particles(torch.cat([share, drawn.draw(PILOT_PATHS - n, rng)], 1))
                parts.append([cloud.single()[:n] for cloud in self.simulate(theta[None], among, rng)])
            else:
                chunks = self.chunks(theta[None], Particles(share), rng, size)
                parts += [[cloud.single() for cloud in clouds] for clouds in chunks]
        return [*map(Particles.joined, zip(*parts, strict=True))]

    def afforded(self, paths: int, fewest: int) -> int:
        """In place of a usual number."""
        dynamics = self.dynamics
        if dynamics.frame.device.type != "cpu" or all(
            term.scaled for term in dynamics.terms if term.role in ("drift", "diffusion")
        ):
            return paths
        harder = (
            HARDER[1] if dynamics.pair else HARDER[0] if dynamics.frame.floors or not dynamics.diffusion.constant else 1
        )
        return min(
            max(round(paths * USUAL_WORK / (harder * max(self.grid.steps, 1) * dynamics.frame.dim)), fewest), paths
        )

    def on(self, grid: Grid) -> Self:
        return replace(self, grid=grid)

    def fusing(self, steps: int) -> Self:
        return replace(self, propagator=self.propagator.fusing(steps)) if steps else self

    def resolved(
        self, theta: Tensor, tolerance: float = STEP_TOLERANCE, paths: int = PILOT_PATHS, most: int = 0
    ) -> Self:
        """With the longest steps that suit θ, for a fit. They are judged on so many `paths`."""
        start = self.start.at(theta[self.dynamics.size :])
        pilot = start.sample(paths, generator(0, theta.device))
        return self.on(self.step_control(theta, pilot, tolerance, most or self.grid.steps << MOST_HALVINGS)[0])

    @torch.no_grad()
    def step_control(self, theta: Tensor, pilot: Sequence[Particles], tolerance: float, most: int) -> tuple[Grid, bool]:
        """Until halving moves no mean or spread of paths from the `pilot` by `tolerance` of their spread."""
        paths = self.propagator if isinstance(self.propagator, Paths) else Paths(self.propagator.wall)
        seen = self.dynamics.frame.measured

        def accurate(grid: Grid) -> bool:
            both = (
                paths.march(self.dynamics, theta[None], pilot, g, generator(0, theta.device)) for g in grid.coupled()
            )
            return all(_gap(a.x[0, :seen], b.x[0, :seen]) <= tolerance for a, b in zip(*both, strict=True))

        return step_control(self.grid, accurate, most)

    def repays_compiling(self, paths: int) -> bool:
        """Of a simulation with no gradient. On a CPU, a network's time goes into products, which gain nothing."""
        dynamics, kind = self.dynamics, self.dynamics.frame.device.type
        gain = 1 if dynamics.drift.scaled and dynamics.diffusion.scaled else FORMULA_GAIN
        gain = 1 if kind == "cuda" else 0 if dynamics.networks else gain
        return paths * self.grid.steps * dynamics.frame.dim * gain > COMPILE_ABOVE[kind]


def _pair(before: Particles, after: Particles) -> Particles:
    """Each (..., d, n) -> (..., 2d, n). The move stands for the end, which is nearly a copy of the start."""
    return after.moved(torch.cat([before.x.expand_as(after.x), after.x - before.x], -2))


def _gap(coarse: Tensor, fine: Tensor) -> float:
    """The largest change in a bounded first or second moment that chance does not explain. NaN if a path blew up."""
    if not (coarse.isfinite().all() and fine.isfinite().all()):
        return math.nan
    centre = fine.median(1, keepdim=True).values
    width = 3 * (fine - centre).abs().mean(1, keepdim=True).clamp(min=0.01)
    a, b = (((cloud - centre) / width).tanh() for cloud in (coarse, fine))
    change = 2.4 * torch.cat([a - b, a * a - b * b])  # In standard deviations, for a Gaussian.
    return float((change.mean(1).abs() - 2 * change.std(1, correction=0) / change.shape[1] ** 0.5).max())
