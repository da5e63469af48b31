"""The squared maximum mean discrepancy, with a sum of Gaussian kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss, squared_distances

WIDTHS = (0.5, 1.4)
"""In root mean square distances from a snapshot's centre: one kernel sees its shape, and one where it is."""


def mmd(x: Tensor, y: Tensor, widths: Tensor) -> Tensor:
    """The unbiased estimate between clouds (K, d, n), for the kernels exp(-r² / 2w²) with `widths` (kernels, K)."""

    def total(a: Tensor, b: Tensor) -> Tensor:
        return (squared_distances(a, b) * (-0.5 / widths[..., None, None] ** 2)).exp().sum((0, 2, 3))

    n = x.shape[-1]
    return (total(x, x) + total(y, y) - 2 * n * len(widths)) / (n * (n - 1)) - 2 * total(x, y) / n**2


class MMDLoss(Loss):
    pairwise = debiased = True

    def __init__(self, data: Sequence[Tensor]) -> None:
        super().__init__(data)
        radii = torch.stack([cloud.var(1).sum().sqrt() for cloud in data]).clamp(min=0.01)
        self.widths = radii.new_tensor(WIDTHS).outer(radii)

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        return mmd(torch.stack(list(clouds)), self.batches(clouds[0].shape[1], rng), self.widths).sum()
