"""The units that the kernel works in, so that nothing in it depends on the user's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsde._accel.kernels import sort_
from snapsde.data.conditions import Conditions
from snapsde.data.domain import Domain
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array, Snapshots
from snapsde.errors import InputError

Ranges = tuple[tuple[str, float | None, float | None], ...]
"""Some coordinates, each with its two ends in the data's units. None is no end."""


@dataclass(frozen=True, eq=False)
class Frame:
    """z = (x - centre) / scale and τ = (t - origin) / span. The tensors are (d, 1), in double precision.

    Noise spreads as the time to the power 1/α, where 2 stands for Brownian motion. The last so many `columns` are
    `hidden`. The parameters in `vary` have a value in each of the `conditions`. The rest give the `domain`: `floors`
    are the coordinates that stay at or above zero, and `counts` those that are measured as small whole numbers.
    """

    columns: tuple[str, ...]
    centre: Tensor
    scale: Tensor
    origin: float
    span: float
    alpha: float = 2.0
    conditions: Conditions = Conditions()  # noqa: RUF009
    vary: tuple[str, ...] = ()
    hidden: int = 0
    walls: Ranges = ()
    periodic: Ranges = ()
    floors: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()

    @classmethod
    def around(cls, data: Snapshots, device: torch.device) -> Self:
        """The frame in which the data have about unit size, and run from time 0 to 1."""
        clouds = data.clouds if len(data.clouds) <= MAX_SNAPSHOTS else [np.concatenate(data.clouds)]
        each = [location(uploaded(x, device) for x in cloud.T) for cloud in clouds]
        centres, spreads = torch.stack(each, 1)[..., None]
        scale = (spreads.square().mean(0) + centres.var(0, correction=0)).sqrt()
        for column, size in zip(data.columns, scale[:, 0].tolist(), strict=True):
            if size == 0:
                raise InputError(f"Column {column!r} has the same value in every row. Leave it out.")
        span = max(data.times) - data.times[0]
        return cls(data.columns, centres.mean(0), scale, data.times[0], span, conditions=data.conditions)

    @classmethod
    def identity(cls, columns: tuple[str, ...], device: torch.device) -> Self:
        """The data's own units."""
        zero = torch.zeros(len(columns), 1, dtype=torch.float64, device=device)
        return cls(columns, zero, zero + 1, 0.0, 1.0)

    @property
    def dim(self) -> int:
        return len(self.columns)

    @property
    def measured(self) -> int:
        return self.dim - self.hidden

    @cached_property
    def visible(self) -> Self:
        """Of the measured coordinates alone."""
        if (m := self.measured) == self.dim:
            return self
        return replace(self, columns=self.columns[:m], centre=self.centre[:m], scale=self.scale[:m], hidden=0)

    @cached_property
    def domain(self) -> Domain:
        def placed(values: dict[str, float | None], default: float) -> Tensor:
            each = [default if (value := values.get(column)) is None else value for column in self.columns]
            return (self.centre.new_tensor(each)[:, None] - self.centre) / self.scale

        low, high = ({wall[0]: wall[side] for wall in self.walls} for side in (1, 2))
        seam, end = (placed({own[0]: own[side] for own in self.periodic}, 0) for side in (1, 2))  # type: ignore[misc]
        floor, lattice = (dict.fromkeys(names, value) for names, value in ((self.floors, 0.0), (self.counts, 1.0)))
        walls = placed(low, -math.inf), placed(high, math.inf)  # type: ignore[arg-type]
        return Domain(*walls, seam, end - seam, placed({**floor}, -math.inf), placed({**lattice}, 0) - placed({}, 0))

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
        scale = torch.ones_like(self.scale[:1]) if role == "growth" else self.scale[self.rows(role)]
        return scale / self.span ** self.power(role)

    def rows(self, role: str) -> slice:
        """The coordinates that a term in this role has a row for."""
        if role in ("observation", "measurement noise"):
            return slice(self.measured)
        return slice(self.measured if role.startswith("start") else 0, None)

    def time(self, t: float) -> float:
        return (t - self.origin) / self.span

    def date(self, time: float) -> float:
        """The inverse of `time`."""
        return self.origin + self.span * time

    def inward(self, x: Array) -> Tensor:
        """Points (n, d) in the data's units -> (d, n) in the frame. Hidden coordinates may be left out."""
        return (uploaded(x, self.device).T - self.centre[: x.shape[1]]) / self.scale[: x.shape[1]]

    def outward(self, z: Tensor) -> Array:
        """Points (d, n) in the frame -> (n, d) in the data's units."""
        return (
            (self.centre[: len(z)] + self.scale[: len(z)] * self.domain.wrapped(z.double()))
            .T.contiguous()
            .cpu()
            .numpy()
        )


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
