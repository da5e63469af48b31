"""Covariances of many features, and their inverse roots."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

TILE = 64
"""Rows of the upper triangle that a CPU multiplies at once. The lower one is not computed."""


class Covariance:
    """The mean and covariance of vectors that arrive in chunks (size, n), in double precision.

    Given the sizes of some `blocks` along the diagonal, the entries between them are not computed, and mean nothing.
    """

    def __init__(self, chunks: Iterable[Tensor] = (), blocks: Sequence[int] = ()) -> None:
        self.count, self.blocks, self._total, self._upper = 0, blocks, torch.zeros(()), torch.zeros(())
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: Tensor) -> None:
        x = chunk.double()
        if not self.count:
            self._upper = x.new_zeros(len(x), len(x))
        self.count, self._total = self.count + x.shape[1], self._total + x.sum(1)
        for begin, end in pairwise([0, *accumulate(self.blocks or [len(x)])]):
            tile = TILE if x.is_cpu else len(x)
            for first in range(begin, end, tile):
                rows = slice(first, min(first + tile, end))
                self._upper[rows, first:end].addmm_(x[rows], x[first:end].T)

    @property
    def mean(self) -> Tensor:
        return self._total / self.count

    @property
    def scatter(self) -> Tensor:
        return self._upper.triu() + self._upper.triu(1).T - self._total.outer(self.mean)

    @property
    def value(self) -> Tensor:
        return self.scatter / (self.count - 1)


def weighted_covariance(values: Tensor, sample_weights: Tensor) -> Tensor:
    """Of the mean of a snapshot with repeated rows, from the values (size, n) at its first n points."""
    centred = (values - values.mean(1, keepdim=True)).double()
    return centred * sample_weights[: centred.shape[1]] @ centred.T / centred.shape[1]


def whitener(omega: Tensor) -> Tensor:
    """W with |W r|² = rᵀ Ω⁻¹ r. Combinations with no variance to speak of, as discrete data have, are left out."""
    variances, axes = torch.linalg.eigh(omega)
    keep = variances > 1e-11 * variances[-1]
    return (axes[:, keep] / variances[keep].sqrt()).T
