"""How measured particles differ from true ones."""

from abc import abstractmethod
from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.model.formula import Formulas
from snapsde.model.positivity import nonnegative
from snapsde.model.term import Covariates, Field, Row, Term
from snapsde.rng import generator

MOST_COUNTED = 1e15


class Observation(Term):
    """It works in the data's units, and may have parameters to learn, in `names`."""

    role, interacts = "observation", False
    covariates: Covariates = MappingProxyType({})
    """The condition in which it observes."""
    discrete = False
    """Whether what it gives may jump as θ changes."""

    @abstractmethod
    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        """True particles (B, d, n) -> measured ones, for each row of `theta`, (B, size).

        A particle that may be missed is `weighted` by its chance of being seen. All rows must share any random numbers.
        """

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        """What it does to each point, on fixed noise. An optimiser sizes its steps by how much this changes."""

        def field(x: Tensor, t: Tensor, population: object = None) -> Tensor:
            seen = self.observe(theta, Particles(x), float(t.mean()), generator(0, x.device))
            return seen.x - x + self.frame.scale * seen.weight[..., None, :]

        return field

    @torch.enable_grad()
    def learns_chances(self) -> bool:
        """Whether its parameters change the particles' weights."""
        rng, x = generator(0, torch.device("cpu")), self.frame.centre.cpu()[None]
        seen = self.observe(self.start(rng).double()[None].requires_grad_(), Particles(x), self.frame.origin, rng)
        return seen.weight.requires_grad

    def text(self, values: Sequence[str]) -> list[str]:
        """Lines for the summary."""
        return [f"measured through {self.label}"]


class PoissonCounts(Observation):
    """Each column is a Poisson count of its coordinate.

    Unless it is `discrete`, it draws a smooth stand-in with the same mean and variance, which has slopes.
    """

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.sparsity = [Row((), [i]) for i in range(frame.dim)]

    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        level = cloud.x.clamp(min=0)
        if self.discrete:
            return cloud.moved(torch.poisson(level.nan_to_num(0, MOST_COUNTED), rng).where(level.isfinite(), level))
        noise = torch.randn(level.shape[1:], generator=rng, device=level.device, dtype=torch.float32)
        return cloud.moved(nonnegative(level, level, noise))

    def text(self, values: Sequence[str]) -> list[str]:
        return ["measured as Poisson counts"]


class MeasurementNoise(Formulas, Observation):
    """Gaussian noise, whose standard deviation is the formulas' field: Yang et al., eq. 11."""

    role = "measurement noise"

    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        x = cloud.x
        noise = torch.randn(x.shape[1:], generator=rng, device=x.device, dtype=torch.float32)
        return cloud.moved(x + self.bind(theta, self.covariates)(x, x.new_full((1, 1, 1), t)) * noise)

    def text(self, values: Sequence[str]) -> list[str]:
        levels = super().text(values)
        return [f"measured with Gaussian noise of {'; '.join(levels[:1] if len({*levels}) == 1 else levels)}"]
