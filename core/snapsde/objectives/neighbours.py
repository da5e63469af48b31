"""What the snapshots say of each other before any sum: who may be whom, and where newcomers appear."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snapsde.data.series import Series
from snapsde.objectives.transition_density import Gaussians, Transitions
from snapsde.simulation.gaussian import root

TAIL = 1e-4
"""The chance that a particle moves farther than its links reach."""
SEARCHES = (8, 32, 256)
"""Ever more neighbours are looked at, for the particles that need them."""
BROAD = 1.5
"""The first guess has this many times the variance that nearest neighbours suggest, which is too small in a crowd."""
CENTRES = 400
BANDWIDTHS = (1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05)
NEIGHBOURHOOD = 32
ASKED = 20_000
FAMILIAR = 0.25
"""The share of particles that must stay in their neighbourhood. Fewer would need more links than `SEARCHES` allows."""


def _tree(points: Tensor, period: Tensor) -> Any:
    """A coordinate whose `period` is not 0 wraps round."""
    from scipy.spatial import KDTree  # Slow to import.

    if not period.any():
        return KDTree(points.numpy())
    # A remainder can be rounded up to the period itself.
    return KDTree(points.where(period == 0, points % period % period).numpy(), boxsize=period.numpy())


def periods(series: Series) -> Tensor:
    return series.domain.period[:, 0] if series.domain else torch.zeros(len(series.clouds[0].x))


def plausible(ahead: Gaussians, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and columns of the links from one snapshot to the next, and each row's chance of a hidden one."""
    from scipy.special import chdtrc, chdtri

    (m, d), metric = ends.shape, ahead.white.median(0).values
    if (period := ahead.domain.period[:d, 0]).any():  # The tree wraps round only along its axes.
        metric = metric.norm(dim=0).diag()
    stretch = torch.linalg.matrix_norm(metric @ torch.linalg.inv_ex(ahead.white).inverse, 2).numpy()
    tree, centres, reach = _tree(ends @ metric.T, metric @ period), (ahead.mean @ metric.T).numpy(), chdtri(d, TAIL)
    rows, found = np.arange(len(centres)), []
    for most in SEARCHES:
        distances, columns = tree.query(centres[rows], range(1, min(most, m) + 1))
        squares = (distances / stretch[rows, None]) ** 2
        more = (squares[:, -1] < reach) & (most < m)
        near, place = np.nonzero((squares < reach) & ~(more & (most < SEARCHES[-1]))[:, None])
        found.append(np.stack([rows[near], columns[near, place]]))
        rows = rows[more]
    links = torch.from_numpy(np.concatenate(found, 1))
    links = links[:, links[0].argsort(stable=True)]
    hidden = np.bincount(rows, chdtrc(d, squares[more, -1]), len(centres))
    return links[0], links[1], torch.from_numpy(hidden).double()


def aligned(before: Tensor, after: Tensor, period: Tensor) -> Tensor:
    """`before`, moved to have the mean of `after` and, as far as there are points to tell, each coordinate's spread."""
    if min(len(before), len(after)) < 10:
        return before
    moved = after.mean(0) + (before - before.mean(0)) * (after.std(0) / before.std(0)).nan_to_num(1, 1)
    return moved.where(period == 0, before)


def guess(transitions: Transitions, after: Tensor, period: Tensor) -> Transitions:
    """One gap's `transitions`, with the scatter that the nearest points `after` suggest. The cloud keeps its spread."""
    from scipy.special import chdtri

    d, ends = after.shape[1], transitions.end
    distances = _tree(after, period).query(ends[:: 1 + len(ends) // 2000].numpy())[0]
    variance = max(BROAD * float(np.median(distances) ** 2 / chdtri(d, 0.5)), 1e-12)
    pull = 1 - (1 - variance / ends.var(0, correction=0)).clamp(min=0.25).sqrt()
    scatter = (variance * torch.eye(d).to(ends)).expand_as(transitions.scatter)
    return replace(transitions, end=ends.lerp(ends.mean(0), pull * (period == 0)), scatter=scatter)


def recognisable(series: Series) -> bool:
    """Whether a particle's neighbours are more often of the next snapshot than of its own, because one is itself."""
    excess, gaps, period = [], series.gaps[:: 1 + len(series.times) // 10], periods(series)
    for before, after in ([series.clouds[k].resampled.T.double() for k in gap] for gap in gaps):
        both, n, m = torch.cat([aligned(before, after, period), after]), len(before), len(after)
        asked = torch.arange(0, n + m, 1 + (n + m) * len(gaps) // ASKED)
        near = torch.from_numpy(_tree(both, period).query(both[asked].numpy(), NEIGHBOURHOOD + 1)[1][:, 1:])
        others = ((near < n) != (asked < n)[:, None]).sum(1)
        excess.append(2 * (others - NEIGHBOURHOOD * torch.where(asked < n, m, n) / (n + m - 1)))
    return bool(torch.cat(excess).mean() > FAMILIAR)


def log_densities(clouds: Sequence[Tensor]) -> list[Tensor]:
    """Of the population at each point, from its snapshot's other points. For too few, it is all snapshots' Gaussian."""
    few = [len(own) < 5 * (own.shape[1] + 1) for own in clouds]
    pooled = _log_density(torch.cat([*clouds]), (1,)).split([*map(len, clouds)]) if any(few) else ()
    return [pooled[k] if few[k] else _log_density(own, BANDWIDTHS) for k, own in enumerate(clouds)]


def _log_density(pool: Tensor, widths: Sequence[float]) -> Tensor:
    """The kernels' centres shrink so as to keep the covariance, and the widest kernel is a single Gaussian."""
    d = pool.shape[1]
    white = torch.linalg.inv(root(pool.T.cov().view(d, d) + 1e-10 * torch.eye(d)))
    u = (pool - pool.mean(0)) @ white.T
    centres = u[:CENTRES]

    def heights(points: Tensor, width: float, among: bool) -> Tensor:
        logs = -torch.cdist(points, centres * (1 - width**2) ** 0.5).square() / (2 * width**2)
        if among:
            logs.diagonal().fill_(-math.inf)
        return logs.logsumexp(1) - math.log(len(centres) - among) - d * math.log(width * (2 * math.pi) ** 0.5)

    width = max(widths, key=lambda width: float(heights(centres, width, True).mean()))
    parts = [heights(part, width, not i) for i, part in enumerate(u.split(CENTRES))]
    flattery = d * (d + 3) / (4 * len(pool))  # Of a mean and a covariance, to the points that they came from.
    return torch.cat(parts) + white.diagonal().log().sum() - flattery
