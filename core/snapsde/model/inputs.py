"""What a Gaussian process is a function of: the measured coordinates, each angle's circle, and the conditions."""

import math

import torch
from torch import Tensor

from snapsde.data.conditions import Covariates, Value
from snapsde.data.frame import Frame

RADIUS = 1.5
"""Of an angle's circle, and half the range of a condition: each then has about the spread of a coordinate."""
DILUTIONS = 5.0
"""Numbers that span more than this factor are taken by their logarithm, as doses are."""


class Inputs:
    """The measured coordinates, with a sine in place of each angle; the angles' cosines; and then the conditions."""

    def __init__(self, frame: Frame) -> None:
        self.frame, design = frame, frame.conditions
        self.angles = frame.domain.period[: frame.measured, 0].nonzero()[:, 0]
        self.rates = 2 * math.pi / frame.domain.period[self.angles]
        self.levels = {name: design.values(name) for name in design.names if len(design.values(name)) > 1}
        self.conditions = len(self.encoded(design.covariates(design.followed[0])))
        self.dim = frame.measured + len(self.angles) + self.conditions
        self.plain = self.dim == frame.measured == frame.dim

    def encoded(self, covariates: Covariates) -> list[float]:
        return [RADIUS * own for name, levels in self.levels.items() for own in _encoded(covariates[name], levels)]

    def __call__(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Points (..., d, n), with or without their hidden coordinates -> (..., dim, n)."""
        if self.plain:
            return z
        z = z[..., : self.frame.measured, :]
        phases = z.index_select(-2, angles := self.angles.to(z.device)) * self.rates.to(z)
        fixed = z.new_tensor(self.encoded(covariates))[:, None].expand(*z.shape[:-2], -1, z.shape[-1])
        return torch.cat([z.index_copy(-2, angles, RADIUS * phases.sin()), RADIUS * phases.cos(), fixed], -2)

    def pulled(self, slopes: Tensor, u: Tensor) -> Tensor:
        """Derivatives (..., dim, n) by the inputs u (dim, n) -> those by the coordinates, (..., d, n)."""
        if self.plain:
            return slopes
        m, cosines = self.frame.measured, self.frame.measured + torch.arange(len(self.angles), device=u.device)
        along = slopes[..., self.angles, :] * u[..., cosines, :] - slopes[..., cosines, :] * u[..., self.angles, :]
        found = slopes[..., :m, :].index_copy(-2, self.angles, along * self.rates.to(u))
        return torch.nn.functional.pad(found, (0, 0, 0, self.frame.hidden))

    def anywhere(self, z: Tensor) -> Tensor:
        """Points (d, n), each under conditions from all over their range, so that a basis also suits those between."""
        design = self.frame.conditions
        u = self(z, design.covariates(design.followed[0])).clone()
        if self.conditions:
            spread = torch.quasirandom.SobolEngine(self.conditions, scramble=True, seed=0).draw(z.shape[1]).T
            u[-self.conditions :] = RADIUS * (2 * spread.to(u) - 1)
        return u


def _encoded(value: Value, levels: list[Value]) -> list[float]:
    """From -1 to 1 over the levels. Of several labels, each has its own input."""
    if isinstance(value, str):
        return [2.0 * (value == level) - 1 for level in levels[len(levels) == 2 :]]
    low, high, positive = float(levels[0]), float(levels[-1]), [float(level) for level in levels if float(level) > 0]
    if low >= 0 and high > DILUTIONS * positive[0]:
        value, low, high = (math.asinh(2 * own / positive[0]) for own in (value, low, high))
    return [2 * (value - low) / (high - low) - 1]
