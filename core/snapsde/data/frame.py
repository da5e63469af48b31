"""The units that the kernel works in, so that nothing in it depends on the user's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsde._accel.kernels import sort_
from snapsde.data.snapshots import Array, Snapshots
from snapsde.errors import InputError


@dataclass(frozen=True, eq=False)
class Frame:
    """z = (x - centre) / scale and τ = (t - origin) / span. The tensors are (d, 1), in double precision.

    Noise spreads as the time to the power 1/α, where 2 stands for Brownian motion.
    """

    columns: tuple[str, ...]
    centre: Tensor
    scale: Tensor
    origin: float
    span: float
    alpha: float = 2.0

    @classmethod
    def around(cls, data: Snapshots, device: torch.device) -> Self:
        """The frame in which the data have about unit size, and run from time 0 to 1."""
        each = [location(uploaded(x, device) for x in cloud.T) for cloud in data.clouds]
        centres, spreads = torch.stack(each, 1)[..., None]
        scale = (spreads.square().mean(0) + centres.var(0, correction=0)).sqrt()
        for column, size in zip(data.columns, scale[:, 0].tolist(), strict=True):
            if size == 0:
                raise InputError(f"Column {column!r} has the same value in every row. Leave it out.")
        return cls(data.columns, centres.mean(0), scale, data.times[0], data.times[-1] - data.times[0])

    @classmethod
    def identity(cls, columns: tuple[str, ...], device: torch.device) -> Self:
        """The data's own units."""
        zero = torch.zeros(len(columns), 1, dtype=torch.float64, device=device)
        return cls(columns, zero, zero + 1, 0.0, 1.0)

    @property
    def dim(self) -> int:
        return len(self.columns)

    @property
    def device(self) -> torch.device:
        return self.centre.device

    @property
    def jumps(self) -> bool:
        return self.alpha < 2

    def power(self, role: str) -> float:
        """A term in this role is a length, or for growth a pure number, over this power of a time."""
        return {"drift": 1, "growth": 1, "diffusion": 1 / self.alpha}.get(role, 0)

    def unit(self, role: str) -> Tensor:
        """A field of 1 in the frame, in the data's units."""
        return (torch.ones_like(self.scale[:1]) if role == "growth" else self.scale) / self.span ** self.power(role)

    def time(self, t: float) -> float:
        return (t - self.origin) / self.span

    def date(self, time: float) -> float:
        """The inverse of `time`."""
        return self.origin + self.span * time

    def inward(self, x: Array) -> Tensor:
        """Points (n, d) in the data's units -> (d, n) in the frame."""
        return (uploaded(x, self.device).T - self.centre) / self.scale

    def outward(self, z: Tensor) -> Array:
        """Points (d, n) in the frame -> (n, d) in the data's units."""
        return (self.centre + self.scale * z).T.contiguous().cpu().numpy()


def uploaded(x: ArrayLike, device: torch.device) -> Tensor:
    return torch.tensor(np.ascontiguousarray(x), device=device)


def location(rows: Iterable[Tensor]) -> Tensor:
    """Each row's median and spread, (2, rows): the standard deviation for a Gaussian, yet unmoved by outliers."""
    found = []
    for row in rows:
        ordered, last = sort_(row.clone(memory_format=torch.contiguous_format)), len(row) - 1
        places = row.new_tensor([0.05, 0.5, 0.95], dtype=torch.float64) * last
        below, above = (ordered[near.long()].double() for near in (places.floor(), places.ceil()))
        low, median, high = below.lerp(above, places.frac())
        spread = (high - low) / 3.29 if high > low else (row.double() - median).std(correction=0)  # Nearly all equal.
        found.append(torch.stack([median, spread]))
    return torch.stack(found, 1)
