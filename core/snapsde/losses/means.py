"""The distance between clouds' means alone. It leads a search towards snapshots that are too tight to see from afar."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from snapsde.data.domain import Domain
from snapsde.data.particles import Particles
from snapsde.data.series import Taper
from snapsde.losses.features import FeatureLoss, Features, Room

BROAD = 3.0
"""In the frame: the width of the bounded map."""


class _Means(Features):
    def __init__(self, like: Tensor, given: int, domain: Domain | None) -> None:
        super().__init__(like, Room(2, 2 * len(like), linked=[]), given, domain=domain)
        self.gain, self.kept = torch.full_like(self.gain, 1 / BROAD), self.kept[self.kept < len(like)]
        self.left = self.right = self.products = self.kept[:0]
        self.size, self.coordinates = len(self.kept), self.kept.expand(2, -1)


class MeanLoss(FeatureLoss):
    """Every mean counts alike."""

    def __init__(self, data: Sequence[Particles], domain: Domain | None) -> None:
        def kind(like: Tensor, room: Room, given: int, taper: Taper | None, counted: bool) -> Features:
            return _Means(like, given, domain)

        super().__init__(data, 2, kind=kind)
        self.white = BROAD * torch.eye(len(self.target)).to(self.target)

    def regularised(self, paths: float) -> Self:
        return self
