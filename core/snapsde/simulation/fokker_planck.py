"""The Fokker-Planck equation on a grid, in 1D and 2D: Hathcock et al., eq. 7 and option (i).

Mass hops between neighbouring cells, at rates whose first two moments are f and G Gᵀ. That is second order in the
cell's size, and keeps the density positive.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.term import as_matrix
from snapsde.simulation.propagator import GapPropagator, Grid

MARGIN = 0.05
"""Between the data and each reflecting wall, as a share of the data's range."""
HOPPING = 0.6
"""The largest share of an occupied cell's mass that hops in one step."""
MOST_STEPS = 400
"""In one gap. Where the equation is faster than these can follow, mass moves too slowly."""
SMEARED = 0.1
"""The share by which a grid that is fine enough may raise the noise's variance."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FokkerPlanck(GapPropagator):
    """`cells` to a side, each of size `width` (d, 1), the first centred on `low` (d, 1). Masses are (K, cells, ...).

    Only `correlated` noise needs hops along the diagonals.
    """

    low: Tensor
    width: Tensor
    cells: int
    correlated: bool

    @classmethod
    def around(cls, points: Tensor, cells: int, correlated: bool, wall: float) -> Self:
        low, high = points.aminmax(dim=1, keepdim=True)
        width = (1 + 2 * MARGIN) * (high - low) / (cells - 1)
        return cls(wall, low=low - MARGIN * (high - low), width=width, cells=cells, correlated=correlated)

    def carry(self, dynamics: Dynamics, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator) -> Tensor:
        times = z.new_tensor(grid.times)
        mass = self.evolve(dynamics, theta, self.deposit(z), times[:-1], times.diff(), max(grid.counts))
        return self.sample(mass, torch.rand(z.shape, generator=rng, device=z.device))

    @cached_property
    def index(self) -> Tensor:
        """Each cell's place along each axis, (d, cells, ...)."""
        return torch.stack(torch.meshgrid([torch.arange(self.cells).to(self.low)] * len(self.low), indexing="ij"))

    def deposit(self, z: Tensor) -> Tensor:
        """Points (K, d, n), each shared between its nearest cells so as to keep its mean."""
        hats = self._hats((z - self.low) / self.width)
        return hats[:, 0].mean(1) if len(self.low) == 1 else hats[:, 0].mT @ hats[:, 1] / z.shape[2]

    def evolve(self, dynamics: Dynamics, theta: Tensor, mass: Tensor, t: Tensor, gap: Tensor, pieces: int) -> Tensor:
        """Over each `gap` (K,) from `t` (K,). The equation is taken at the middle of each of so many `pieces`."""
        axes = tuple(range(1, mass.ndim))
        for piece in range(pieces):
            rates = self._rates(*self._fields(dynamics, theta, t + gap * (piece + 0.5) / pieces))
            chances = torch.stack(list(rates.values())) * (gap / pieces).view(-1, *[1] * len(axes))
            leaving = chances.sum(0)
            steps = min(int(leaving.detach()[mass > 1e-6].nan_to_num().max() / HOPPING) + 1, MOST_STEPS // pieces + 1)
            chances = chances / leaving.clamp(min=steps)
            staying, each = 1 - chances.sum(0), list(zip(rates, chances, strict=True))
            for _ in range(steps):
                mass = sum(((mass * chance).roll(hop, axes) for hop, chance in each), mass * staying)
        return mass

    def suits(self, dynamics: Dynamics, theta: Tensor, z: Tensor, grid: Grid) -> bool:
        """Whether points (K, d, n) spread over more than a cell, within `MOST_STEPS`, and hardly more than is right."""
        mass, times = self.deposit(z), z.new_tensor(grid.times)
        pull, variance, shear = self._fields(dynamics, theta, times[:-1] + (gap := times.diff()) / 2)
        excess = (pull.abs() + shear.abs()[:, None] - variance).clamp(min=0)
        spread, extra = ((each * mass.flatten(1)[:, None]).sum(2) * gap[:, None] for each in (variance, excess))
        fine = (spread > 1).all() and (extra < SMEARED * spread).all()
        return bool(fine and spread.sum(1).max() < HOPPING * MOST_STEPS)

    def sample(self, mass: Tensor, uniform: Tensor) -> Tensor:
        """Points (K, d, n) at the quantiles `uniform`, one coordinate given the last. They are smooth in the mass."""
        for axis in range(1, mass.ndim):  # Depositing and drawing add a variance of width²/4, and this takes it out.
            mass = mass - (mass.roll(1, axis) - 2 * mass + mass.roll(-1, axis)) / 8
        mass = mass.clamp(min=1e-12)
        places = [_quantile(mass if mass.ndim == 2 else mass.sum(2), uniform[:, 0])]
        if mass.ndim == 3:
            places.append(_quantile(self._hats(places[0]) @ mass, uniform[:, 1, :, None])[..., 0])
        return self.low + self.width * torch.stack(places, 1)

    def _hats(self, places: Tensor) -> Tensor:
        return (1 - (places[..., None] - torch.arange(self.cells).to(places)).abs()).clamp(min=0)

    def _fields(self, dynamics: Dynamics, theta: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In cells: the drift and the diagonal of G Gᵀ, (K, d, cells), and the entry off it, (K, cells)."""
        f, g = dynamics.bind(theta.expand(len(t), -1), self.low.dtype)
        z = (self.low + self.width * self.index.flatten(1)).expand(len(t), -1, -1)
        pull, kick = f(z, t[:, None]) / self.width, as_matrix(g(z, t[:, None])) / self.width[..., None]
        shear = (kick[:, 0] * kick[:, -1]).sum(1) * (len(self.low) - 1)
        return pull.expand_as(z), kick.square().sum(2), shear.expand_as(z[:, 0])

    def _rates(self, pull: Tensor, variance: Tensor, shear: Tensor) -> dict[tuple[int, ...], Tensor]:
        """Of each hop. Where the noise is too weak for the drift or for its correlation, it is raised to suit."""
        (d, *shape), rates = self.index.shape, {}
        spread = torch.maximum(variance - shear.abs()[:, None], pull.abs())
        for hop in filter(any, product((-1, 0, 1), repeat=d)):
            axis, *diagonal = (i for i in range(d) if hop[i])
            if diagonal and not self.correlated:
                continue
            rate = (math.prod(hop) * shear).clamp(min=0) if diagonal else spread[:, axis] + hop[axis] * pull[:, axis]
            target = self.index + self.index.new_tensor(hop).view(d, *[1] * d)
            inside = ((target >= 0) & (target < self.cells)).all(0)
            rates[hop] = rate.unflatten(1, shape) * inside / 2
        return rates


def _quantile(mass: Tensor, uniform: Tensor) -> Tensor:
    """Where each row of `mass` has reached those shares of its total, in cells."""
    above = mass.cumsum(-1)
    wanted = uniform * above[..., -1:]
    cell = torch.searchsorted(above.detach(), wanted.detach().contiguous()).clamp(max=mass.shape[-1] - 1)
    return cell + 0.5 - (above.gather(-1, cell) - wanted) / mass.gather(-1, cell)
