"""The squared sliced Wasserstein-2 distance: Yang et al., Appendix B."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from snapsde._accel import kernels
from snapsde._accel.threads import shared
from snapsde.losses.loss import Loss

BLOCK = 2**17
"""Projected points that a CPU takes at once, so that they stay in its cache, and their memory is used again."""
HUGE = 1e30
"""The projection of a point within this is finite."""


def sliced_wasserstein(x: Tensor, y: Tensor, directions: Tensor) -> Tensor:
    """Eq. 25 between clouds (K, d, n), averaged over unit `directions` (K, m, d). Differentiable once, in x.

    Each block's part of the gradient is taken with it, so no projection is kept.
    """
    (count, m, _), n, y = directions.shape, x.shape[2], y.detach()
    fixed, rows = x.detach().nan_to_num().clamp_(-HUGE, HUGE), max(1, BLOCK // n) if kernels.tuned(x) else count * m
    clouds = max(1, rows // m)
    blocks = [(slice(k, k + clouds), slice(j, j + rows)) for k in range(0, count, clouds) for j in range(0, m, rows)]

    def matched(block: tuple[slice, slice]) -> tuple[Tensor, Tensor]:
        own, some = block[0], directions[block]
        v = kernels.sort_(kernels.product(some, y[own]))
        u = kernels.product(some, fixed[own])
        gaps = u.sub_(torch.empty_like(v).scatter_(2, kernels.argsort(u), v))
        return gaps.view(-1) @ gaps.view(-1), kernels.product(some.mT, gaps)

    squares, pull = x.new_zeros(()), torch.zeros_like(fixed)
    for (own, _), (square, part) in zip(blocks, shared(matched, blocks), strict=True):
        squares += square
        pull[own].add_(part)
    return (squares + 2 * ((x - fixed) * pull).sum()) / (count * m * n)


class SlicedLoss(Loss):
    """On a fresh batch of data and fresh directions at each call."""

    settings = ("projections",)

    def __init__(self, data: Sequence[Tensor], projections: int) -> None:
        super().__init__(data)
        self.projections = projections if len(data[0]) > 1 else 1  # In 1D, every direction gives the same value.

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        x = torch.stack(list(clouds))
        normal = partial(torch.randn, self.projections, x.shape[1], generator=rng, device=x.device, dtype=x.dtype)
        y, directions = zip(*((self.batch(k, x.shape[2], rng), normal()) for k in range(len(x))), strict=True)
        units = torch.nn.functional.normalize(torch.stack(directions), dim=2)
        return len(x) * sliced_wasserstein(x, torch.stack(y), units)
