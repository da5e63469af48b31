"""How measured particles differ from true ones."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.model.formula import Formulas
from snapsde.model.term import Covariates, Field, Term
from snapsde.rng import generator


class Observation(Term):
    """It works in the data's units, and may have parameters to learn, in `names`."""

    role, interacts = "observation", False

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


class MeasurementNoise(Formulas, Observation):
    """Gaussian noise, whose standard deviation is the formulas' field: Yang et al., eq. 11."""

    role = "measurement noise"

    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        x = cloud.x
        noise = torch.randn(x.shape[1:], generator=rng, device=x.device, dtype=torch.float32)
        return cloud.moved(x + self.bind(theta, {})(x, x.new_full((1, 1, 1), t)) * noise)

    def text(self, values: Sequence[str]) -> list[str]:
        levels = super().text(values)
        return [f"measured with Gaussian noise of {'; '.join(levels[:1] if len({*levels}) == 1 else levels)}"]
