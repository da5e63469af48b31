"""Draws that have a given mean and variance, and are never negative."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

SPAN, NODES = (-12.0, 10.0), 1024
"""Of the table, over the logarithm of the variance over the squared mean."""
SKEW = 1.5
"""Square-root noise has this third central moment, times the squared variance over the mean."""
SMALL = 1e-12


def nonnegative(mean: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """a max(b + ξ, 0)^p for standard normal ξ, which also has the skew of square-root noise.

    Far from zero p is 2, as in the quadratic scheme of Andersen (2008). It is continuous in the mean and the variance.
    """
    ratio = variance.clamp(min=SMALL**2).sqrt() / mean.clamp(min=SMALL)
    place = ((2 * ratio.log() - SPAN[0]) * ((NODES - 1) / (SPAN[1] - SPAN[0]))).nan_to_num().clamp(0, NODES - 1.001)
    index, share = place.long(), place.frac()
    rows = (
        _table(mean.device, mean.dtype)
        .index_select(0, index.flatten())
        .view(*index.shape, 2, 3)
        .movedim((-2, -1), (0, 1))
    )
    shift, gain, power = rows[0].addcmul(share, rows[1])
    base = shift + gain * ratio.clamp(max=math.exp(SPAN[1] / 2)) * noise
    return mean * (base.clamp(min=SMALL).log() * power).exp()


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """At each node, for a mean of 1: b c, c over the standard deviation, and p, where a = c^p. Then their changes."""
    b = np.r_[np.linspace(-4.3, 1, 500), np.geomspace(1.02, 900, 150)][:, None]
    u = (first := (b - 8).clip(0)) + (b.clip(0) + 8 - first) * (np.arange(300) + 0.5) / 300
    chances = np.exp(-((u - b) ** 2) / 2) * (u[:, 1:2] - u[:, :1]) / math.sqrt(2 * math.pi)
    low, high, logarithms = 0 * b + 0.5, 0 * b + 2.5, np.log(u)
    for _ in range(16):  # Bisection.
        values = np.exp((power := (low + high) / 2) * logarithms)
        mean = (chances * values).sum(1, keepdims=True)
        second, third = ((chances * (values / mean) ** k).sum(1, keepdims=True) for k in (2, 3))
        steep = third - 3 * second + 2 > SKEW * (second - 1) ** 2
        low, high = np.where(steep, low, power), np.where(steep, power, high)
    ratios, unit = np.log(second - 1)[::-1, 0], mean ** (-1 / power)
    columns = b * unit, unit / np.sqrt(second - 1), power
    table = torch.tensor(np.stack([np.interp(np.linspace(*SPAN, NODES), ratios, own[::-1, 0]) for own in columns], 1))
    return torch.cat([table[:-1], table.diff(dim=0)], 1).to(device, dtype)
