"""A fit's estimate beside draws from its posterior. Every answer is found for each, and their scatter is its error."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.kernels import chunk_size
from snapsde.data.particles import Particles
from snapsde.errors import InputError
from snapsde.results.equation import Condition
from snapsde.results.fit import Fitted
from snapsde.results.prediction import Support
from snapsde.rng import generator
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid

DIFFERENCE = 1e-6
"""In the frame, for derivatives in double precision."""
POPULATION, TRACER = 1000, -15.0
"""Where particles interact: how many stand for the population, and the log weight of one that only feels them."""

Flow = Callable[[Tensor], Tensor]
"""A drift at one time, in the frame: (B, d, n) -> (B, d, n)."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The `fit` is in one condition. `thetas` (1 + R, size) are its estimate, and then R draws if it has errors."""

    fit: Fitted
    thetas: Tensor
    seed: int

    @classmethod
    def of(cls, fit: Fitted, count: int, condition: Condition = None, seed: int = 0) -> Self:
        if fit.findings.refusal:
            raise InputError(fit.findings.refusal)
        fit = fit.under(condition).extrapolating()
        known = fit.draws is not None or (fit.errors is not None and not fit.findings.undetermined)
        if count and (lost := ", ".join(fit.findings.undetermined)):
            warnings.warn(
                f"These data cannot determine {lost}. An answer may rest on that.", RuntimeWarning, stacklevel=4
            )
        return cls(fit, torch.cat([fit.theta[None], *([fit.drawn(count, seed)] if known and count else [])]), seed)

    @property
    def alone(self) -> Self:
        """With no draws."""
        return replace(self, thetas=self.thetas[:1])

    @cached_property
    def support(self) -> Support:
        return Support.of(self.fit.seen)

    def points(self, count: int) -> Iterator[tuple[float, Tensor]]:
        """About so many of the data's in all, (d, n), with their times."""
        fit = self.fit
        for k in (kept := fit.snapshots[:: 1 + len(fit.snapshots) // 16]):
            yield fit.findings.times[k], fit.dynamics.frame.inward(fit.places(k)[: 1 + count // len(kept)])

    @cached_property
    def _population(self) -> Tensor | None:
        dynamics = self.fit.dynamics
        if dynamics.population or not dynamics.interacts:
            return dynamics.population.x if dynamics.population else None
        return dynamics.frame.inward(self.fit.places(self.fit.snapshots[-1])[:POPULATION])

    def drift(self, t: float | None, dtype: torch.dtype = torch.float64) -> Flow:
        """As `Fit.drift` takes `t`. Particles that interact are among the last snapshot's."""
        dynamics, rows, time = self.fit.dynamics, len(self.thetas), 0 if t is None else self.fit.dynamics.frame.time(t)
        field = dynamics.bind(self.thetas if t is None else dynamics.during(self.thetas, time), dtype)[0]
        others = None if self._population is None else Particles(self._population.to(dtype).expand(rows, -1, -1))
        size, now = max(chunk_size(dynamics.frame.dim, dynamics.frame.device) // rows, 64), torch.tensor(time).to(dtype)

        def flow(z: Tensor) -> Tensor:
            parts = z.to(dtype).expand(rows, -1, -1).split(size, 2)
            return torch.cat([field(part, now, others).expand_as(part) for part in parts], 2)

        return flow

    def steps(self, z: Tensor, t0: float, t1: float) -> Experiment:
        """Whose steps are short enough for paths from the points z (d, n). Times are the data's."""
        fit, frame = self.fit, self.fit.dynamics.frame
        experiment = fit.experiment(z, [frame.time(t0), frame.time(t1)], rough=True)[0]
        return replace(experiment, dynamics=fit.dynamics, propagator=Paths(antithetic=True)).exactly()

    @torch.no_grad()
    def follow(self, steps: Experiment, z: Tensor, times: list[float]) -> list[Particles]:
        """Points (d, n) at the first time -> clouds (1 + R, d, n) at the others, with their growth as log weights.

        All rows have the same noise, and each second path has the opposite noise to the one before.
        """
        fit, frame, rng = self.fit, self.fit.dynamics.frame, generator(self.seed, z.device)
        when = [*map(frame.time, times)]
        grid, size = Grid.over(fit.with_breaks(when), steps.grid.longest or 1), chunk_size(frame.dim, z.device)
        groups = self.thetas.split(1 if steps.dynamics.discrete else len(self.thetas))  # Events take one θ at a time.
        others, parts = z[:, :0], []
        if fit.dynamics.interacts:
            others, size = frame.inward(fit.sample(times[0], POPULATION, self.seed)).nan_to_num(), 4 * size
        for part in z.split(2 * max(size // len(groups[0]) // 2, 128), 1):
            n, state, rows = part.shape[1], rng.get_state(), []
            weights = torch.cat([torch.full((n,), TRACER), torch.zeros(others.shape[1])])
            start = Particles(torch.cat([part, others], 1).float(), weights if others.numel() else None)
            for thetas in groups:
                clouds = steps.propagator.march(steps.dynamics, thetas, [start], grid, rng.set_state(state))
                each = [cloud for cloud, t in zip(clouds, grid.times[1:], strict=True) if t in when[1:]]
                rows.append([_joined(cloud, start)[..., :n] for cloud in each])
            parts.append([torch.cat(own) for own in zip(*rows, strict=True)])
        return [
            Particles(both[:, :-1], both[:, -1]) for both in (torch.cat(own, 2) for own in zip(*parts, strict=True))
        ]


def _joined(cloud: Particles, start: Particles) -> Tensor:
    """The points, and in a last row the logarithm of their growth."""
    gain = (cloud.weight / start.weight).log().nan_to_num(0)
    return torch.cat([cloud.x, gain.expand(len(cloud.x), -1)[:, None]], 1)


def linearised(flow: Flow, z: Tensor) -> tuple[Tensor, Tensor]:
    """At points (B, d, n): the field (B, n, d) and its Jacobian (B, n, d, d), by forward differences."""
    d = z.shape[1]
    nudges = DIFFERENCE * torch.nn.functional.pad(torch.eye(d), (1, 0)).to(z)
    values = flow((z[..., None] + nudges[:, None]).flatten(2)).unflatten(2, (-1, d + 1)).transpose(1, 2)
    return values[..., 0], (values[..., 1:] - values[..., :1]) / DIFFERENCE


def scatter(values: Tensor) -> Tensor:
    """The standard error of the first row, from the rest. Any that are NaN are left out; with none, it is NaN."""
    return (values[1:] - values[0]).square().nanmean(0).sqrt()
