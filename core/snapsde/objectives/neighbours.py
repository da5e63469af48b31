"""What the snapshots say of each other before any sum: who may be whom, and where newcomers appear."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snapsde._accel.kernels import product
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
ASKED, BATCH = 20_000, 128
"""The most points whose neighbours are looked at, and how many at a time."""
TREE_DIMENSIONS, SLAB = 4, 50_000
"""In more dimensions, a tree looks at nearly every point. In no more, a slab of so many points stands for them all."""
GROUPS = 512
"""Without a tree, each of so many groups of a snapshot's points offers only its nearest. Few hold two neighbours."""
CACHED = 2**19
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
        nearest, bound = range(1, min(most, m) + 1), math.sqrt(reach) * stretch[rows].max(initial=0)
        distances, columns = tree.query(centres[rows], nearest, 0, 2, bound)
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
    """Whether a particle's neighbours are more often of the next snapshot than of its own, because one is itself.

    It stops asking once they clearly are not.
    """
    gaps, period, excess = series.gaps[:: 1 + len(series.times) // 10], periods(series), torch.zeros(0)
    clouds = ([series.clouds[k].resampled.T for k in gap] for gap in gaps)
    for batches in zip(*(_excesses(aligned(a, b, period).float(), b, period) for a, b in clouds), strict=False):
        excess = torch.cat([excess, *batches])
        if len(excess) >= ASKED or excess.mean() + 2 * excess.std() / len(excess) ** 0.5 < FAMILIAR:
            break
    return bool(excess.mean() > FAMILIAR)


def _excesses(before: Tensor, after: Tensor, period: Tensor) -> Iterator[Tensor]:
    """For batches of points: twice as many as their neighbours in the other snapshot exceed chance."""
    if (few := after.shape[1] <= TREE_DIMENSIONS) and len(after) > SLAB:
        width = after[:, 0].abs().kthvalue(SLAB).values
        before, after = (cloud[cloud[:, 0].abs() <= width] for cloud in (before, after))
    both, n, m = torch.cat([before, after]), len(before), len(after)
    size = 1 if few or period.any() else max(min(n, m) // GROUPS, 1)
    if size == 1:
        tree = _tree(both.double(), period)
    else:  # Less the square of a point's own length, its squared distances are one product.
        n, m = n // size * size, m // size * size
        both = torch.cat([before[:n], after[:m]])
        table = torch.column_stack([-2 * both, both.square().sum(1)])
    for asked in torch.randperm(n + m, generator=torch.Generator().manual_seed(0))[:ASKED].split(BATCH):
        if size == 1:
            near = torch.from_numpy(tree.query(both[asked].numpy(), NEIGHBOURHOOD + 1)[1][:, 1:])
        else:
            own = torch.nn.functional.pad(both[asked], (0, 1), value=1)
            least = []
            for k, part in enumerate(table.split(size * (step := 1 + CACHED // (size * BATCH)))):
                squares, places = product(own[None], part.T[None])[0], asked - k * size * step
                inside = ((places >= 0) & (places < len(part))).nonzero()[:, 0]
                squares[inside, places[inside]] = math.inf
                least.append(squares.unflatten(1, (-1, size)).amin(2))
            near = size * torch.cat(least, 1).topk(NEIGHBOURHOOD, largest=False).indices
        others = ((near < n) != (asked < n)[:, None]).sum(1)
        yield 2 * (others - NEIGHBOURHOOD * torch.where(asked < n, m, n) / (n + m - 1))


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
