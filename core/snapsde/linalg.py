"""Covariances of many numbers, their inverse roots, and subspaces."""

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

    def __add__(self, other: "Covariance") -> "Covariance":
        both = Covariance(blocks=self.blocks or other.blocks)
        both.count, both._total, both._upper = (
            self.count + other.count,
            self._total + other._total,
            self._upper + other._upper,
        )
        return both

    @property
    def mean(self) -> Tensor:
        return self._total / self.count

    @property
    def products(self) -> Tensor:
        """The sum of the outer products, about zero."""
        return self._upper.triu() + self._upper.triu(1).T

    @property
    def scatter(self) -> Tensor:
        return self.products - self._total.outer(self.mean)

    @property
    def value(self) -> Tensor:
        return self.scatter / (self.count - 1)


def whitener(omega: Tensor, floor: float = 1e-11, scaled: bool = False) -> Tensor:
    """W with |W r|² = rᵀ Ω⁻¹ r. It leaves out combinations whose variance is under `floor` of the largest.

    Its rows are at right angles, unless Ω is first `scaled` to a unit diagonal, as entries in unlike units need.
    """
    scale = omega.diagonal().abs().clamp(min=1e-300).rsqrt() if scaled else omega.new_ones(len(omega))
    variances, axes = torch.linalg.eigh(omega * scale * scale[:, None] if scaled else omega)
    keep = variances > floor * variances[-1:]
    return (axes[:, keep] / variances[keep].sqrt()).T * scale


def colouring(white: Tensor) -> Tensor:
    """The pseudo-inverse of a `whitener` that was not scaled."""
    return white.T / white.square().sum(1)


def complement(rows: Tensor) -> Tensor:
    """Orthonormal columns that span whatever is at right angles to the rows."""
    _, strengths, axes = torch.linalg.svd(torch.nn.functional.normalize(rows, dim=1, eps=1e-300))
    return axes[int((strengths > 1e-9).sum()) :].T


def closure(links: Tensor) -> Tensor:
    """Whether any chain of the `links` (n, n) leads from i to j. Each must be linked to itself."""
    while not (further := links.float() @ links.float() > 0).equal(links):
        links = further
    return links


def ridge_regression(design: Tensor, values: Tensor, ridge: float) -> Tensor:
    """The weights (m, p) that make |weights @ design - values|² + ridge |weights|² least, for (p, n) and (m, n)."""
    gram = design @ design.T
    return torch.linalg.solve(gram + ridge * torch.eye(len(gram)).to(gram), design @ values.T).T
