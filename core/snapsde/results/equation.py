"""An equation with its parameters filled in, seen in the data's own units."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.snapshots import Array, numbers
from snapsde.errors import InputError, whole
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Term, as_matrix
from snapsde.rng import generator
from snapsde.simulation.experiment import PILOT_PATHS, Experiment
from snapsde.simulation.initial import Empirical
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


@dataclass(frozen=True, eq=False)
class Equation:
    """dX = f(X, t) dt + G(X, t) dB. Arrays go in and out as NumPy; in 1D, points may be a flat array."""

    dynamics: Dynamics
    theta: Tensor

    @property
    def columns(self) -> tuple[str, ...]:
        return self.dynamics.frame.columns

    @cached_property
    def values(self) -> dict[str, float]:
        """Every named parameter as the optimiser holds it, whether or not the data determine it."""
        return dict(zip(self.dynamics.names, self.dynamics.report(self.theta).tolist(), strict=True))

    def drift(self, x: ArrayLike, t: float | None = None) -> Array:
        """f at points (n, d) -> (n, d). `t` defaults to the first snapshot's time."""
        return (self._field(self.dynamics.drift, x, t)[0] * self.dynamics.frame.unit("drift")).T.cpu().numpy()

    def diffusion(self, x: ArrayLike, t: float | None = None) -> Array:
        """G at points (n, d) -> (n, d, d)."""
        g = as_matrix(self._field(self.dynamics.diffusion, x, t))[0] * self.dynamics.frame.unit("diffusion")[..., None]
        return g.permute(2, 0, 1).contiguous().cpu().numpy()

    def simulate(self, x0: ArrayLike, times: ArrayLike, seed: int = 0) -> Array:
        """Paths from the points x0 (n, d) at `times[0]` -> (len(times), n, d), with step control.

        A path that escapes to infinity is NaN from then on, with a warning.
        """
        when, frame = numbers(times, "The times"), self.dynamics.frame
        if when.ndim != 1 or not len(when) or (np.diff(when) < 0).any():
            raise InputError("The times must be a list that does not decrease.")
        points = self._points(x0)
        later = self._carry(
            frame.inward(points), [frame.time(float(t)) for t in when], generator(whole("seed", seed, 0), frame.device)
        )
        return np.stack([points.astype(np.float64), *later])

    def potential(self, x: ArrayLike, t: float | None = None) -> Array | None:
        """U at points (n, d) -> (n,), zero at the data's centre, such that f = -∇U. None if the drift has no such U."""
        points, frame = self._points(x).astype(np.float64), self.dynamics.frame
        nodes, weights = np.polynomial.legendre.leggauss(NODES)

        def work(a: Array, b: Array) -> Array:
            forces = (self.drift(a + (1 + node) / 2 * (b - a), t) for node in nodes)
            return sum(weight / 2 * force * (b - a) for weight, force in zip(weights, forces, strict=True))  # type: ignore[return-value]

        corners = [
            frame.outward(z)
            for z in torch.randn(3, frame.dim, 32, generator=generator(0, torch.device("cpu"))).to(frame.device)
        ]
        sides = np.array([work(corners[i - 1], corners[i]) for i in range(3)])
        if frame.dim > 1 and not np.median(abs(sides.sum((0, 2))) / (abs(sides).sum((0, 2)) + 1e-300)) < CURL:
            return None
        return -work(frame.centre.T.cpu().numpy(), points).sum(1)

    @torch.no_grad()
    def _carry(
        self, z: Tensor, times: list[float], rng: torch.Generator, draws: Tensor | None = None, observed: bool = False
    ) -> list[Array]:
        """Points z (d, n) in the frame, carried to each of `times[1:]`, in the data's units.

        Equal shares of them follow each row of `draws`, in place of θ. If they are `observed`, some may be missed.
        """
        start, grid, n = Empirical(times[0], Particles(z)), Grid.over(times, LONGEST_STEP), z.shape[1]
        if grid.steps > MAX_STEPS:
            raise InputError(
                f"These times need {grid.steps:,} steps and the limit is {MAX_STEPS:,}. Are they in the data's units?"
            )
        experiment = Experiment(self.dynamics, start, grid, observed=observed)
        some = torch.linspace(0, n - 1, PILOT_PATHS, dtype=torch.float64, device=z.device).long()
        pilot = start.cloud[
            torch.cat([some, z.argmin(1), z.argmax(1)])
        ]  # The extremes are the first to need a short step.
        grid, resolved = experiment.step_control(self.theta, [pilot], TOLERANCE, max(MOST_REFINED, 16 * grid.steps))
        later = experiment.on(grid).carry(self.theta[None] if draws is None else draws, start.cloud, rng)
        clouds = [self.dynamics.frame.outward(cloud.thinned(rng)) for cloud in later]
        for cloud in clouds:
            cloud[~np.isfinite(cloud).all(1)] = np.nan
        if clouds and (lost := np.isnan(clouds[-1][:, 0]).sum()):
            warnings.warn(f"{lost:,} of {n:,} paths escaped to infinity, and are NaN.", RuntimeWarning, stacklevel=4)
        elif not resolved:
            warnings.warn(
                f"The paths still depend on the time step after {grid.steps:,} steps.", RuntimeWarning, stacklevel=4
            )
        return clouds

    def _points(self, x: ArrayLike) -> Array:
        points, d = numbers(x, "The points"), len(self.columns)
        if points.ndim < 2 and (d == 1 or points.size == d):
            points = points.reshape(-1, d)
        if points.ndim != 2 or points.shape[1] != d or not len(points):
            raise InputError(f"The points must have shape (n, {d}), not {points.shape}.")
        return points

    @torch.no_grad()
    def _field(self, term: Term, x: ArrayLike, t: float | None) -> Tensor:
        """Where particles interact, the points are the population."""
        dynamics, z = self.dynamics, self.dynamics.frame.inward(self._points(x))[None]
        field = dynamics.field(term, term.canonical(self.theta[dynamics.terms[term]])[None], z.dtype)
        when = z.new_tensor(0 if t is None else dynamics.frame.time(t))
        parts = [(field(part, when), part.shape[-1]) for part in ([z] if term.interacts else z.split(2**16, -1))]
        return torch.cat([value.expand(*value.shape[:-1], n) for value, n in parts], -1)
