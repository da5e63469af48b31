"""Covariances of many numbers, their inverse roots, and subspaces."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from snapsde._accel.kernels import product

TILE = {torch.float64: 64, torch.float32: 256}
"""Rows of the upper triangle that a CPU multiplies at once. The lower one is not computed."""
FLOOR = 1e-11
"""A combination whose variance is under this share of the largest has only rounding error."""


class Covariance:
    """The mean and covariance of vectors that arrive in chunks (size, n). The sums are in double precision.

    Given the sizes of some `blocks` along the diagonal, the entries between them are not computed, and mean nothing.
    Each chunk is multiplied about its own mean, in that `dtype`. Single precision is four times as fast.
    """

    def __init__(
        self, chunks: Iterable[Tensor] = (), blocks: Sequence[int] = (), dtype: torch.dtype = torch.float64
    ) -> None:
        self.count, self.blocks, self.dtype, self._upper = 0, blocks, dtype, torch.zeros(())
        self._means, self._counts = list[Tensor](), list[int]()
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: Tensor) -> None:
        x = chunk.to(self.dtype)
        x = x - (mean := x.mean(1, keepdim=True))
        if not self.count:
            self._upper = x.new_zeros(len(x), len(x), dtype=torch.float64)
        self._means.append(mean.double())
        self._counts.append(x.shape[1])
        self.count, tile = self.count + x.shape[1], TILE[self.dtype] if x.is_cpu else len(x)
        for begin, end in pairwise([0, *accumulate(self.blocks or [len(x)])]):
            for first in range(begin, end, tile):
                rows = slice(first, min(first + tile, end))
                self._upper[rows, first:end].add_(product(x[None, rows], x[first:end].T[None])[0])

    def __add__(self, other: "Covariance") -> "Covariance":
        both = Covariance(blocks=self.blocks or other.blocks, dtype=self.dtype)
        both.count, both._upper = self.count + other.count, self._upper + other._upper
        both._means, both._counts = self._means + other._means, self._counts + other._counts
        return both

    @property
    def mean(self) -> Tensor:
        return torch.cat(self._means, 1) @ self._upper.new_tensor(self._counts) / self.count

    @property
    def scatter(self) -> Tensor:
        between = (torch.cat(self._means, 1) - self.mean[:, None]) * self._upper.new_tensor(self._counts).sqrt()
        return (self._upper.triu() + self._upper.triu(1).T).addmm_(between, between.T)

    @property
    def products(self) -> Tensor:
        """The sum of the outer products, about zero."""
        return self.scatter.addr_(mean := self.mean, mean, alpha=self.count)

    @property
    def value(self) -> Tensor:
        return self.scatter / (self.count - 1)


def whitener(omega: Tensor, floor: float = FLOOR, scaled: bool = False) -> Tensor:
    """W with |W r|² = rᵀ Ω⁻¹ r. It leaves out combinations whose variance is under `floor` of the largest.

    Its rows are at right angles, unless Ω is first `scaled` to a unit diagonal, as entries in unlike units need.
    """
    scale = omega.diagonal().abs().clamp(min=1e-300).rsqrt() if scaled else omega.new_ones(len(omega))
    variances, axes = torch.linalg.eigh(omega * scale * scale[:, None] if scaled else omega)
    keep = variances > floor * variances[-1:]
    return (axes[:, keep] / variances[keep].sqrt()).T * scale


def triangular_inverse(lower: Tensor) -> Tensor:
    """By halves, which takes a third of the products of solving against the identity."""
    if len(lower) <= 2 * TILE[torch.float64]:
        return torch.linalg.solve_triangular(lower, torch.eye(len(lower)).to(lower), upper=False)
    half, found = len(lower) // 2, torch.zeros_like(lower)
    found[:half, :half] = first = triangular_inverse(lower[:half, :half])
    found[half:, half:] = second = triangular_inverse(lower[half:, half:])
    found[half:, :half] = -second @ (lower[half:, :half] @ first)
    return found


def any_whitener(omega: Tensor) -> Tensor:
    """A `whitener`, up to a rotation. Where that would leave nothing out, Cholesky's root gives one far sooner."""
    root, failed = torch.linalg.cholesky_ex(omega)
    if not failed and FLOOR * omega.norm() * (white := triangular_inverse(root)).square().sum() < 1:
        return white
    return whitener(omega)


def colouring(white: Tensor) -> Tensor:
    """The pseudo-inverse of `any_whitener`, or of a `whitener` that was not scaled."""
    if white.shape[0] == white.shape[1] and not white.triu(1).any():
        return triangular_inverse(white)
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
