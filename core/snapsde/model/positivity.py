"""Draws that have a given mean and variance, and are never negative."""

import math
from functools import cache

import torch
from torch import Tensor

SPAN, NODES = (-12.0, 10.0), 1024
"""Of the table, over the logarithm of the variance over the squared mean."""
SMALL = 1e-12


def nonnegative(mean: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """a max(b + ξ, 0)², for standard normal ξ: the quadratic scheme of Andersen (2008), with b of either sign.

    Far from zero it has the skew of square-root noise. It is continuous in the mean and the variance.
    """
    ratio = variance.clamp(min=SMALL**2).sqrt() / mean.clamp(min=SMALL)
    place = ((2 * ratio.log() - SPAN[0]) * ((NODES - 1) / (SPAN[1] - SPAN[0]))).nan_to_num().clamp(0, NODES - 1.001)
    index = place.long()
    shift, gain, rise, growth = (
        _table(mean.device, mean.dtype).index_select(0, index.flatten()).view(*index.shape, 4).unbind(-1)
    )
    share, ratio = place - index, ratio.clamp(max=math.exp(SPAN[1] / 2))
    return mean * (shift + share * rise + (gain + share * growth) * ratio * noise).clamp(min=0).square()


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """At each node, for a mean of 1: b √a, √a over the standard deviation, and their changes to the next node."""

    def moments(b: Tensor) -> tuple[Tensor, Tensor]:
        above, height = torch.special.ndtr(b), (-b * b / 2).exp() / math.sqrt(2 * math.pi)
        return (b**2 + 1) * above + b * height, (b**4 + 6 * b**2 + 3) * above + (b**3 + 5 * b) * height

    ratios = torch.linspace(*SPAN, NODES, dtype=torch.float64).exp()
    low, high = torch.full_like(ratios, -6), torch.full_like(ratios, 1e4)
    for _ in range(60):  # Bisection.
        second, fourth = moments(b := (low + high) / 2)
        wide = fourth / second**2 - 1 > ratios
        low, high = b.where(wide, low), high.where(wide, b)
    values = torch.stack([b / second.sqrt(), (second * ratios).rsqrt()], 1)
    return torch.cat([values[:-1], values.diff(dim=0)], 1).to(device, dtype)
