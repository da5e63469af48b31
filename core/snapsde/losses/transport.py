"""The energy distance between batches, where two batches are as far apart as their Wasserstein-1 distance."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss
from snapsde.losses.wasserstein import wasserstein


class TransportLoss(Loss):
    """Salimans et al. (2018), with exact transport. The distance to the data alone would favour too small a cloud."""

    on_device, pairwise = False, True

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        half = clouds[0].shape[1] // 2
        (a, b), (u, v) = (x.split(half, 2)[:2] for x in (torch.stack(list(clouds)), self.batches(2 * half, rng)))
        first, second, own = wasserstein(torch.cat([a, b, a]), torch.cat([u, v, b]), power=1).view(3, -1).sum(1)
        return (first + second - own) / 2
