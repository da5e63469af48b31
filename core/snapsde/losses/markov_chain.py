"""Pairings drawn in proportion to their weights, by a Markov chain that moves many links at once.

Belief propagation is blind to short loops: of two particles that may have swapped, it is sure of the likelier way. In
few dimensions most doubt is of that kind, so its diffusion comes out several per cent too small. The chain is exact.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snapsde.losses.pairings import LARGEST, Links

BALANCING = 30
"""Rounds of Sinkhorn's scaling, for the proposals. Any scaling is exact, and a good one mixes faster."""

Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class _Side:
    """Rows, or columns. Each point proposes one of its links, or none, which is numbered after them all.

    `own` and `other` are each link's ends, with one more point for none. A proposal's chance is the link's odds times
    the `scale` of its other end. Point i's `entries` are those whose `ladder` lies between i and i + 1.
    """

    own: Indices
    other: Indices
    scale: NDArray[np.float64]
    entries: Indices
    ladder: NDArray[np.float64]

    @classmethod
    def of(cls, own: Indices, other: Indices, n: int, odds: NDArray[np.float64], scale: NDArray[np.float64]) -> Self:
        points, weights = np.r_[own, np.arange(n)], np.r_[odds * scale[other], np.ones(n)]
        order = points.argsort(kind="stable")
        ladder = (weights / np.bincount(points, weights)[points])[order].cumsum()
        ladder[order >= len(own)] = np.arange(1, n + 1)  # Rounding must not lead a point to another's link.
        ladder = ladder.clip(points[order], points[order] + 1)
        return cls(np.r_[own, n], np.r_[other, len(scale)], np.r_[scale, 1], order.clip(max=len(own)), ladder)

    def sweep(self, held: Indices, theirs: Indices, rng: np.random.Generator) -> None:
        """Changes the link that each point of this side has `held`, and those of the other side.

        Points trade their link for their proposal. Where each one's proposal takes the next one's partner, round a
        cycle, that leaves the joint weight of links and proposals as it was. Where neither touches any other point's,
        Metropolis's rule decides.
        """
        n, every = len(held), np.arange(len(held))
        proposed = self.entries[self.ladder.searchsorted(every + rng.random(n) * (1 - 1e-9), "right")]
        old, new = self.other[held], self.other[proposed]
        follows = np.append(self.own[theirs], n)[new]
        cycles, count = np.flatnonzero(follows != every), -1
        while count != (count := len(cycles)):
            reached = np.zeros(n + 1, bool)
            reached[follows[cycles]] = True
            cycles = cycles[reached[cycles]]
        claims = np.bincount(np.concatenate([old, new]), minlength=len(theirs) + 1)
        claims[-1] = 1
        alone = np.flatnonzero((claims[old] == 1) & (claims[new] == 1))
        alone = alone[rng.random(len(alone)) * self.scale[new[alone]] < self.scale[old[alone]]]
        moved = np.concatenate([cycles, alone])
        left, taken = moved[old[moved] < len(theirs)], moved[new[moved] < len(theirs)]
        theirs[old[left]] = len(self.own) - 1
        held[moved], theirs[new[taken]] = proposed[moved], proposed[taken]


def draws(links: Links, log_odds: Tensor, first: Tensor, count: int, sweeps: int, rng: np.random.Generator) -> Tensor:
    """`count` pairings, so many `sweeps` apart, from the links `first`: each row's link, or the number of links."""
    odds, (n, m) = log_odds.clamp(max=LARGEST).exp(), links.shape
    columns = links.by_column(odds).add_(1).rsqrt()
    for _ in range(BALANCING):
        rows = 1 / links.by_row(odds * columns[links.columns]).add_(1)
        columns = 1 / links.by_column(odds * rows[links.rows]).add_(1)
    ends, weights = (links.rows.numpy(), links.columns.numpy()), odds.numpy()
    sides = _Side.of(*ends, n, weights, columns.numpy()), _Side.of(*ends[::-1], m, weights, rows.numpy())
    held, found = [np.full(size, len(odds)) for size in (n, m)], np.empty((count, n), np.int32)
    for own, end in zip(held, ends, strict=True):
        own[end[first.numpy()]] = first.numpy()
    for draw in found:
        for turn in range(sweeps):
            sides[turn % 2].sweep(held[turn % 2], held[1 - turn % 2], rng)
        draw[:] = held[0]
    return torch.from_numpy(found)
