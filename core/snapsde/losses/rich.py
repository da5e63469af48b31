"""More features, for a field with no formula: of what single coordinates and their pairs do not show."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from snapsde._accel.kernels import tanh
from snapsde.data.domain import Domain
from snapsde.data.series import Taper
from snapsde.data.structure import centres, spacing
from snapsde.losses.features import Features, Pairs, Room
from snapsde.model.basis import MANY, Basis

USUAL = 150
"""Polynomials for one snapshot, unless it takes more to show each pair. More cost time, and gained nothing."""
SCREENED_ORDER = 4
BUMPS = (4, 32)
"""The fewest and the most."""
BROAD = 3.0
"""In the frame: the width of the features that see where a distant cloud should go."""
BROAD_DIMENSIONS = 12


class Screened(Room):
    """It has all the `linked` pairs, and as many orders as those leave room for."""

    def richest(self, d: int) -> tuple[int, int, Pairs]:
        pairs = self.linked or []
        return int(max(min(self.highest, SCREENED_ORDER, (self.utmost - len(pairs)) // d), 2)), 2, pairs


class RichFeatures(Features):
    """Also polynomials of a basis's independent components, bumps about clusters, and broad coordinates."""

    def __init__(
        self,
        basis: Basis,
        domain: Domain | None,
        like: Tensor,
        room: Room,
        given: int,
        taper: Taper | None,
        counted: bool,
    ) -> None:
        room, components = replace(room, usually=min(room.usually, USUAL)), basis.axes[basis.dim :]
        if MANY < len(like) <= basis.dim:
            links = [(i, j) for i, j in basis.links.tolist() if j < len(like)]
            room = Screened(room.highest, room.usually, room.utmost, links)
        super().__init__(like, room, given, taper, counted, domain)
        self.components = torch.nn.functional.pad(components, (0, len(like) - components.shape[1])).to(like)
        self.along = None
        if len(components) and not given:
            self.along = Features(self.components @ like, Room(self.order, self.order * len(components), linked=[]))
        places = centres(self._scaled(like), int(min(max(room.usually / 4, BUMPS[0]), BUMPS[1])))
        gain = math.log2(math.e) / spacing(places) ** 2
        self.pulls = (gain * torch.cat([places, -0.5 * torch.ones_like(places[:, :1])], 1)).to(like)
        self.heights = (-gain * places.square().sum(1, keepdim=True) / 2).to(like)
        self.broad = slice(given, given + BROAD_DIMENSIONS)
        if self.discrete:  # These would show that the data are whole numbers.
            self.along, self.pulls, self.heights, self.broad = None, self.pulls[:0], self.heights[:0], slice(0)
        self.size += sum(len(part) for part in self._more(like[:, :1]))

    def _scaled(self, z: Tensor) -> Tensor:
        return (self.offsets(z) * self.gain).clamp(-1e3, 1e3)

    def _more(self, z: Tensor) -> list[Tensor]:
        u = self._scaled(z)
        exponents = (self.pulls @ torch.cat([u, u.square().sum(-2, keepdim=True)], -2)).add_(self.heights)
        broad = BROAD * tanh(self.offsets(z)[..., self.broad, :] / BROAD)
        return [*([self.along(self.components @ z)] if self.along else []), exponents.clamp_(min=-60).exp2_(), broad]

    def _parts(self, z: Tensor) -> list[Tensor]:
        return [*super()._parts(z), *self._more(z)]

    def _totals(self, z: Tensor, weight: Tensor | None) -> list[Tensor]:
        more = [part.sum(-1) if weight is None else (part @ weight.mT)[..., 0] for part in self._more(z)]
        return [*super()._totals(z, weight), *more]
