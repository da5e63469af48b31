"""Limits on named parameters, in the data's units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Self

import torch
from torch import Tensor

from snapsde.errors import InputError, unknown
from snapsde.model.dynamics import Dynamics

Limits = Mapping[str, tuple[float | None, float | None]]
ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Bounds:
    """For every named parameter. They are infinite where none was given."""

    dynamics: Dynamics
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, dynamics: Dynamics, limits: Limits) -> Self:
        ends = [[-math.inf, math.inf] for _ in dynamics.names]
        for name, given in limits.items():
            if name not in dynamics.names:
                raise unknown("parameter", name, dynamics.names)
            own = ends[dynamics.names.index(name)]
            if isinstance(given, tuple | list) and len(given) == 2:
                own[:] = (free if end is None else end for end, free in zip(given, own, strict=True))
                if all(isinstance(end, Real) for end in own) and own[0] < own[1]:
                    continue
            raise InputError(f"The bounds of {name} must be a lower number and a higher one, not {given!r}.")
        low, high = torch.tensor(ends, dtype=torch.float64, device=dynamics.frame.device).view(-1, 2).T
        return cls(dynamics, low, high)

    def outside(self, theta: Tensor, margin: float = ROUNDING) -> Tensor:
        """Which parameters lie beyond a bound by more than `margin`, in the frame's units or as a share of them."""
        values = self.dynamics.report(theta)
        scale = self.dynamics.report_jacobian(theta).abs() @ theta[: len(values)].abs()
        return (self.low - values).maximum(values - self.high) >= margin * scale

    def clipped(self, theta: Tensor) -> Tensor:
        values = self.dynamics.report(theta)
        return (
            theta
            if (within := values.clamp(self.low, self.high)).equal(values)
            else self.dynamics.reporting(theta, within)
        )

    def room(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """A and b, such that a change c of the named part of θ stays within the bounds if A c <= b."""
        values, slopes = self.dynamics.report(theta), self.dynamics.report_jacobian(theta)
        slack = torch.cat([values - self.low, self.high - values])
        return torch.cat([-slopes, slopes])[slack.isfinite()], slack[slack.isfinite()].clamp(min=0)
