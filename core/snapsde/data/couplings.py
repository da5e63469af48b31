"""Straight lines of optimal transport from each snapshot to the next: where particles may have passed, unseen."""

import torch
from torch import Tensor

from snapsde.data.series import Series

LINES = (64, 320)
"""The fewest and the most in one gap."""
ALL_LINES = 1600
SHARES = 5
"""Places along each line."""


def straight_lines(series: Series) -> tuple[Tensor, Tensor]:
    """Points (d, n) along them, on the CPU, and the velocity there (McCann, 1997). Each gap has as many, in turn."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    turn = torch.arange(min(max(ALL_LINES // len(series.gaps), LINES[0]), LINES[1]))
    clouds = [z.cpu()[:, (turn * max(z.shape[1], len(turn)) // len(turn)) % z.shape[1]].double() for z in series.points]
    shares, points, velocities = torch.linspace(0, 1, SHARES, dtype=torch.float64), [], []
    for a, b in series.gaps:
        moves = clouds[b] - clouds[a].T[..., None]
        moves = series.domain.nearest(moves) if series.domain else moves
        move = moves[turn, :, linear_sum_assignment(moves.square().sum(1).numpy())[1]].T
        points.append((clouds[a][..., None] + move[..., None] * shares).flatten(1))
        velocities.append(move.repeat_interleave(SHARES, 1) / (series.times[b] - series.times[a]))
    return torch.cat(points, 1), torch.cat(velocities, 1)
