"""Straight lines of optimal transport from each snapshot to the next: where particles may have passed, unseen."""

from itertools import pairwise

import torch
from torch import Tensor

from snapsde.data.series import Series

LINES = (64, 320)
"""The fewest and the most in one gap."""
ALL_LINES = 1600
SHARES = 5
"""Places along each line."""


def straight_lines(series: Series) -> tuple[Tensor, Tensor]:
    """Points (d, n) along them, on the CPU, and the velocity there (McCann, 1997)."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    turn = torch.arange(min(max(ALL_LINES // (len(series.times) - 1), LINES[0]), LINES[1]))
    clouds = [z.cpu()[:, (turn * max(z.shape[1], len(turn)) // len(turn)) % z.shape[1]].double() for z in series.points]
    shares, points, velocities = torch.linspace(0, 1, SHARES, dtype=torch.float64), [], []
    for k, (before, after) in enumerate(pairwise(clouds)):
        move = after[:, linear_sum_assignment(-(before.T @ after).numpy())[1]] - before
        points.append((before[..., None] + move[..., None] * shares).flatten(1))
        velocities.append(move.repeat_interleave(SHARES, 1) / (series.times[k + 1] - series.times[k]))
    return torch.cat(points, 1), torch.cat(velocities, 1)
