"""An equation with its parameters filled in, seen in the data's own units."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.snapshots import Array, numbers
from snapsde.errors import InputError, ReadOnly, whole
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Field, as_matrix
from snapsde.rng import generator
from snapsde.simulation.experiment import PILOT_PATHS, STEP_TOLERANCE, Experiment
from snapsde.simulation.initial import Empirical
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid

LONGEST_STEP = 1 / 16
"""As a share of the time that the snapshots spanned."""
TOLERANCE = 1e-3
"""In standard deviations of the cloud."""
MOST_REFINED = 2**13
"""Step control gives up at this many steps, or at 16 times those it began with if that is more."""
MAX_STEPS = 10**6
NODES = 32
CURL = 1e-5
"""A drift is a gradient if its work around a triangle is under this share of that along the sides."""
VALUES = 2**22
"""Draws × coordinates × points at once."""


Condition = Mapping[str, object] | None


@dataclass(frozen=True, eq=False)
class Pushed:
    """Where some points went, (n, d), and how many descendants each is expected to have on its path, (n,)."""

    points: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Equation:
    """dX = f(X, t) dt + G(X, t) dB. Arrays go in and out as NumPy; in 1D, points may be a flat array.

    Points have the hidden coordinates too. Where there are conditions, each method needs one, as in {"dose": 3}.
    """

    dynamics: Dynamics
    theta: Tensor

    @property
    def columns(self) -> tuple[str, ...]:
        return self.dynamics.frame.columns

    @cached_property
    def values(self) -> dict[str, float]:
        """Every named parameter as the optimiser holds it, whether or not the data determine it."""
        return ReadOnly(zip(self.dynamics.names, self.dynamics.report(self.theta).tolist(), strict=True))

    def under(self, condition: Condition) -> Self:
        """The same, in one condition, which then need not be given again."""
        design = self.dynamics.frame.conditions
        if not condition and (self.dynamics.chosen or not design.names):
            return self
        return replace(self, dynamics=self.dynamics.given(design.checked(condition or {})))

    def among(self, x: ArrayLike) -> Self:
        """The same, with its fields taken in this population (n, d), where particles interact."""
        return replace(self, dynamics=self.dynamics.among(Particles(self.dynamics.frame.inward(self._points(x)))))

    def drift(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array:
        """f at points (n, d) -> (n, d). With no `t`, it is the first snapshot's time, and no gap's deviation counts."""
        return self.under(condition)._rates("drift", x, t, self.theta[None], lambda values: values[0])

    def growth(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array:
        """The net rate of birth less death at points (n, d) -> (n,)."""
        return self.under(condition)._rates("growth", x, t, self.theta[None], lambda values: values[0])[:, 0]

    def diffusion(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array:
        """G at points (n, d) -> (n, d, d)."""
        dynamics, term = self.under(condition).dynamics, self.dynamics.diffusion
        field = dynamics.field(term, term.canonical(self.theta[dynamics.terms[term]])[None], torch.float64)
        g = as_matrix(torch.cat([*self._parts(field, x, t, 1)], -1))[0]
        g = torch.einsum("ij,jkn->ikn", dynamics.clamp.keep, g) if dynamics.clamp else g
        return (g * dynamics.frame.unit("diffusion")[..., None]).permute(2, 0, 1).contiguous().cpu().numpy()

    def simulate(self, x0: ArrayLike, times: ArrayLike, seed: int = 0, condition: Condition = None) -> Array:
        """Paths from the points x0 (n, d) at `times[0]` -> (len(times), n, d), with step control. Growth is left out.

        A path that escapes to infinity is NaN from then on, with a warning.
        """
        later = self.under(condition)._follow(x0, times, seed)
        first, clamp = self._points(x0), self.dynamics.clamp
        first = self._outward(clamp(self.dynamics.frame.inward(first).double())) if clamp else first
        return np.stack([first.astype(np.float64), *map(self._outward, (cloud.x for cloud in later))])

    def push(self, x: ArrayLike, t0: float, t1: float, seed: int = 0, condition: Condition = None) -> Pushed:
        """The points x (n, d), carried from t0 to t1, with the weights that their growth gives them."""
        (cloud,), frame = (own := self.under(condition))._follow(x, [t0, t1], seed), self.dynamics.frame
        times = self.with_breaks([frame.time(float(t0)), frame.time(float(t1))])
        level = sum((b - a) * float(own._level(self.theta[None], (a + b) / 2)) for a, b in pairwise(times))
        return Pushed(self._outward(cloud.x), cloud.weight.cpu().numpy() * np.exp(-level))

    def _follow(self, x: ArrayLike, times: ArrayLike, seed: int) -> list[Particles]:
        when, frame = numbers(times, "The times"), self.dynamics.frame
        if when.ndim != 1 or not len(when) or (np.diff(when) < 0).any():
            raise InputError("The times must be a list that does not decrease.")
        rng = generator(whole("seed", seed, 0), frame.device)
        return self._carry(frame.inward(self._points(x)), [frame.time(float(t)) for t in when], rng, Paths())

    def potential(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array | None:
        """U at points (n, d) -> (n,), zero at the data's centre, such that f = -∇U. None if the drift has no such U."""
        points, frame = self._points(x).astype(np.float64), self.dynamics.frame
        nodes, weights = np.polynomial.legendre.leggauss(NODES)

        def work(a: Array, b: Array) -> Array:
            forces = (self.drift(a + (1 + node) / 2 * (b - a), t, condition) for node in nodes)
            return sum(weight / 2 * force * (b - a) for weight, force in zip(weights, forces, strict=True))  # type: ignore[return-value]

        corners = [
            frame.outward(z)
            for z in torch.randn(3, frame.dim, 32, generator=generator(0, torch.device("cpu"))).to(frame.device)
        ]
        sides = np.array([work(corners[i - 1], corners[i]) for i in range(3)])
        if frame.dim > 1 and not np.median(abs(sides.sum((0, 2))) / (abs(sides).sum((0, 2)) + 1e-300)) < CURL:
            return None
        return -work(frame.centre.T.cpu().numpy(), points).sum(1)

    def with_breaks(self, times: list[float]) -> list[float]:
        inner = [t for t in self.dynamics.breaks if times[0] < t < times[-1] and min(abs(t - s) for s in times) > 1e-9]
        return sorted([*times, *inner])

    def experiment(self, z: Tensor, times: list[float], rough: bool = False) -> tuple[Experiment, bool]:
        """From points z (d, n) in the frame, through `times`; and whether its steps are short enough.

        They are as `rough` as a fit's own if that is asked for, and for a Gaussian process, whose bands are far wider.
        """
        tolerance = STEP_TOLERANCE if rough or self.dynamics.drift in self.dynamics.processes else TOLERANCE
        start, grid = Empirical(times[0], Particles(z)), Grid.over(self.with_breaks(times), LONGEST_STEP)
        if grid.steps > MAX_STEPS:
            raise InputError(
                f"These times need {grid.steps:,} steps and the limit is {MAX_STEPS:,}. Are they in the data's units?"
            )
        experiment = Experiment(self.dynamics, start, grid, observed=False)
        if self.dynamics.counted.all():  # Events are simulated one by one. A step only holds the time still.
            return experiment.on(grid.halved()), True
        some = torch.linspace(0, z.shape[1] - 1, PILOT_PATHS, dtype=torch.float64, device=z.device).long()
        pilot = start.cloud[torch.cat([some, z.argmin(1), z.argmax(1)])]  # Extremes are the first to need a short step.
        grid, resolved = experiment.step_control(self.theta, [pilot], tolerance, max(MOST_REFINED, 16 * grid.steps))
        return experiment.on(grid), resolved

    @torch.no_grad()
    def _carry(
        self,
        z: Tensor,
        times: list[float],
        rng: torch.Generator,
        paths: Paths,
        draws: Tensor | None = None,
        observed: bool = False,
        rough: bool = False,
    ) -> list[Particles]:
        """Points z (d, n) in the frame, carried to each of `times[1:]`.

        Equal shares of them follow each row of `draws`, in place of θ. If they are `observed`, some may be missed.
        """
        (experiment, resolved), n = self.experiment(z, times, rough), z.shape[1]
        grid, experiment = experiment.grid, replace(experiment, propagator=paths, observed=observed).exactly()
        later = experiment.carry(self.theta[None] if draws is None else draws, Particles(z), rng)
        clouds = [cloud for cloud, t in zip(later, grid.times[1:], strict=True) if t in times]
        if clouds and (lost := int((~clouds[-1].x.isfinite().all(0)).sum())):
            warnings.warn(f"{lost:,} of {n:,} paths escaped to infinity, and are NaN.", RuntimeWarning, stacklevel=5)
        elif not resolved:
            warnings.warn(
                f"The paths still depend on the time step after {grid.steps:,} steps.", RuntimeWarning, stacklevel=5
            )
        return clouds

    def _outward(self, z: Tensor) -> Array:
        points = self.dynamics.frame.outward(z)
        points[~np.isfinite(points).all(1)] = np.nan
        return points

    def _points(self, x: ArrayLike) -> Array:
        points, d = numbers(x, "The points"), len(self.columns)
        if points.ndim < 2 and (d == 1 or points.size == d):
            points = points.reshape(-1, d)
        if points.ndim != 2 or points.shape[1] != d or not len(points):
            hidden = ", ".join(self.columns[self.dynamics.frame.measured :])
            raise InputError(
                f"The points must have shape (n, {d}), not {points.shape}."
                + f" They end with the hidden {hidden}." * bool(hidden)
            )
        return points

    def _level(self, theta: Tensor, time: float) -> Tensor:
        """What is taken from the growth rate in the frame, for each row of θ, because no one can know it: (B, 1, 1)."""
        return theta.new_zeros(len(theta), 1, 1)

    @torch.no_grad()
    def _rates(
        self, role: str, x: ArrayLike, t: float | None, theta: Tensor, summary: Callable[[Tensor], Tensor]
    ) -> Array:
        """The drift or the growth for each row of θ, (B, rows, n), through their `summary` -> (n, rows)."""
        dynamics, time = self.dynamics, math.inf if t is None else self.dynamics.frame.time(t)
        now, unit = dynamics.during(theta, time), dynamics.frame.unit(role)
        if role == "drift":
            field, level = dynamics.bind(now, theta.dtype)[0], theta.new_zeros(())
        elif dynamics.growth:
            field, level = dynamics.bound(dynamics.growth, now, theta.dtype), self._level(theta, time)
        else:
            return np.zeros((len(self._points(x)), 1))
        parts = [summary(part - level) for part in self._parts(field, x, t, len(theta))]
        return (torch.cat(parts, 1) * unit).T.cpu().numpy()

    def _parts(self, field: Field, x: ArrayLike, t: float | None, rows: int) -> Iterator[Tensor]:
        """Its values at a few points at a time. Where particles interact, they are by default the population."""
        dynamics, z = self.dynamics, self.dynamics.frame.inward(self._points(x))
        when = z.new_tensor(0 if t is None else dynamics.frame.time(t))
        for part in [z] if dynamics.interacts else z.split(min(2**14, VALUES // (rows * len(z)) + 1), -1):
            others = dynamics.population and Particles(dynamics.population.x.expand(rows, -1, -1))
            value = field(part.expand(rows, -1, -1), when, others)
            yield value.expand(*value.shape[:-1], part.shape[-1])
