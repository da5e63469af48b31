"""A sum over the pairings of two clouds, in which each point has at most one partner.

A pairing's weight is the product of its links' odds. If every point must be paired, the sum is a permanent.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

SETTLED = 2e-5
"""The mean change, in one round, of a point's chances."""
MOST_ROUNDS = 100
CHECK_EVERY = 4
LARGEST = 650
"""Log odds whose sums do not overflow."""
DOUBTFUL = 2e-4
"""The variance below which a link counts as certain, in `covariance`."""
WEAK = 0.1
"""The chance below which a link's messages follow at once from those of its two ends, in `covariance`."""


@dataclass(frozen=True, eq=False)
class Links:
    """The pairs that may be: point `rows[e]`, in rising order, with point `columns[e]`.

    `groups` has a number for each row, and for each column. No link joins two groups.
    """

    rows: Tensor
    columns: Tensor
    groups: tuple[Tensor, Tensor]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.groups[0]), len(self.groups[1])

    def __getitem__(self, which: Tensor) -> Self:
        return type(self)(self.rows[which], self.columns[which], self.groups)

    @cached_property
    def _firsts(self) -> Tensor:
        """Where each row's links begin, and where the last one's end."""
        return torch.searchsorted(self.rows, torch.arange(self.shape[0] + 1))

    def matrix(self, values: Tensor) -> Any:
        """SciPy's sparse one."""
        from scipy.sparse import csr_array  # Slow to import.

        return csr_array((values.numpy(), self.columns.numpy(), self._firsts.numpy()), self.shape)

    def products(self, of_rows: Tensor, of_columns: Tensor) -> Tensor:
        """For each link, the inner product of its row's vector and its column's."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That sparse tensors are in beta.
            pattern = torch.sparse_csr_tensor(
                self._firsts, self.columns, of_rows.new_zeros(len(self.rows)), self.shape, check_invariants=False
            )
        return torch.sparse.sampled_addmm(pattern, of_rows, of_columns.T).values()

    def by_row(self, values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", offsets=self._firsts, unsafe=True)

    def by_column(self, values: Tensor) -> Tensor:
        if values.ndim == 1:
            return values.new_zeros(self.shape[1]).scatter_add_(0, self.columns, values)
        return values.new_zeros(self.shape[1], *values.shape[1:]).index_add_(0, self.columns, values)


@dataclass(frozen=True, eq=False)
class Beliefs:
    """The logarithm of the sum, each link's chance, and the `messages` from which a similar sum can begin."""

    log_sum: float
    chances: Tensor
    messages: Tensor


def bethe(links: Links, log_odds: Tensor, messages: Tensor | None = None) -> Beliefs:
    """By belief propagation. Unlike in Sinkhorn's scaling, a message leaves out its receiver.

    Messages are measured against a level at which rows and columns are about equally likely to go unpaired.
    """
    odds, last = log_odds.clamp(max=LARGEST).exp(), None
    level = links.by_column(odds).add_(1).rsqrt().index_select(0, links.columns)
    free = level if messages is None else (messages * level).clamp_(max=1)
    for turn in range(MOST_ROUNDS + 1):
        offers = odds * free
        rows = links.by_row(offers).add_(1)
        totals = rows.index_select(0, links.rows)
        bids = odds / (totals - offers).clamp_(min=1)
        columns = links.by_column(bids).add_(1)
        if turn % CHECK_EVERY == 0:
            chances = offers / totals
            change = torch.inf if last is None else (chances - last).abs().sum() / (CHECK_EVERY * links.shape[0])
            if change < SETTLED or turn == MOST_ROUNDS:
                break
            last = chances
        free = columns.index_select(0, links.columns).sub_(bids).clamp_(min=1).reciprocal_()
        if turn % CHECK_EVERY == 0:
            free = free.mul_(_balance(links, 1 / rows, 1 / columns)).clamp_(max=1)
    # In this form the messages' errors count only squared.
    log_sum = rows.log().sum() + columns.log().sum() - (bids * free).log1p().sum()
    return Beliefs(float(log_sum + chances @ (log_odds - LARGEST).clamp(min=0)), chances, free / level)


def _balance(links: Links, idle_rows: Tensor, idle_columns: Tensor) -> Tensor:
    """The factor on each link's message that pairs as many rows as columns in its group, given who is unpaired.

    Propagation alone finds it slowly, because it hardly changes any link's chance.
    """
    (a, linked_rows), (b, linked_columns) = (
        (groups.bincount(idle * (1 - idle)) + 1e-9, groups.bincount(1 - idle**2))
        for groups, idle in zip(links.groups, (idle_rows, idle_columns), strict=True)
    )
    excess = linked_rows - linked_columns  # It is to equal a / factor - b * factor.
    large = (excess.abs() + (excess**2 + 4 * a * b).sqrt()) / 2
    return torch.where(excess > 0, a / large, large / b).clamp(0.1, 10)[links.groups[0]].index_select(0, links.rows)


def doubtful(chances: Tensor) -> Tensor:
    return chances * (1 - chances) > DOUBTFUL


def covariance(links: Links, chances: Tensor, scores: Tensor) -> Tensor:
    """Over pairings, of the sum of their links' `scores` (links, p): the response of `bethe`'s chances to those.

    It is given only the `doubtful` links. Those that are `WEAK` are solved for, which leaves a sparse matrix.
    """
    # Unsettled chances can overfill a column, and then these messages would grow without end.
    rooms = torch.maximum(1 - chances, links.by_column(chances)[links.columns] - chances).to(scores)
    weak, few, chances = links[faint := chances < WEAK], links[~faint], chances.to(scores)
    (v, space, s), (w, room, own) = ((chances[kind], rooms[kind], scores[kind]) for kind in (faint, ~faint))
    w, room, k = w[:, None], room[:, None], v / space
    gain = 1 / (1 - v - v * k)

    def sums(ends: Tensor, count: int, weights: Tensor) -> Tensor:
        by_end = Links(torch.arange(len(ends)), ends, (ends, ends.new_empty(count))).matrix(weights)
        return torch.from_numpy(by_end.T @ s.numpy())

    ends, both = [*zip((weak.rows, weak.columns), weak.shape, strict=True)], (1 + k) * gain
    offered, bid = sums(*ends[0], v * (k * gain + 1)), sums(*ends[1], v * gain)
    by_rows, by_columns = sums(*ends[0], v * (1 - v) * both), sums(*ends[1], v * (1 - v) * (both * k + 1 / space))
    to_rows, to_columns = weak.matrix(v * (k * k * gain + 1 / space)), weak.matrix(v * gain).T
    row_scale, column_scale = (1 / (1 + total(v * k * gain))[:, None] for total in (weak.by_row, weak.by_column))
    direct, weighted = ((s * (v * (1 - v) * both)[:, None]).T @ s).double(), own * w * (1 - w)
    free, columns, last = torch.zeros_like(own), torch.zeros_like(bid), None
    for turn in range(MOST_ROUNDS):
        offers = free.add_(own).mul_(w)
        rows = (offered - torch.from_numpy(to_rows @ columns.numpy()) + few.by_row(offers)) * row_scale
        bids = offers.sub_(rows.index_select(0, few.rows)).div_(1 - w).add_(own)
        columns = (bid - torch.from_numpy(to_columns @ rows.numpy()) + few.by_column(free := bids * w)) * column_scale
        free.sub_(columns.index_select(0, few.columns)).div_(room)
        if turn % CHECK_EVERY == 0:
            parts = (weighted, bids + free), (by_rows, -rows), (by_columns, -columns)
            variances = direct.diagonal() + sum((a * b).sum(0) for a, b in parts)
            if last is not None and (variances - last).abs().sum() <= 50 * SETTLED * variances.abs().sum():
                break
            last = variances
    found = direct + weighted.T @ (bids + free) - by_rows.T @ rows - by_columns.T @ columns
    return (found + found.T) / 2


def likeliest(links: Links, chances: Tensor) -> Tensor:
    """The indices of links that share no point, taken in order of their chances. Each is likelier than no link."""
    left = (chances > 1 - links.by_row(chances)[links.rows]).nonzero()[:, 0]
    left, taken = left[chances[left].argsort(descending=True, stable=True)], [left[:0]]
    while len(left):
        rank, ends = (
            torch.arange(len(left)),
            list(zip((links.rows[left], links.columns[left]), links.shape, strict=True)),
        )
        first = torch.stack(
            [rank.new_full((n,), len(left)).scatter_reduce(0, end, rank, "amin")[end] == rank for end, n in ends]
        ).all(0)
        taken.append(left[first])
        left = left[~torch.stack([torch.isin(end, end[first]) for end, _ in ends]).any(0)]
    return torch.cat(taken)
