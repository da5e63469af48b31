"""What a drift or a diffusion must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]
"""Points z (B, d, n) and a time -> a drift (B, d, n), G's diagonal (B, d, n) or all of G (B, d, d, n).

B counts parameter vectors. The time is one number, or one for each vector (B, 1) or each point (1, n).
A field that is the same everywhere may return 1 in place of n.
"""

START_NOISE = 0.7
"""In the frame. Large enough that its gradient does not vanish, and about what spreads a cloud to unit size."""


@dataclass(frozen=True)
class Row:
    """One coordinate's part of a term: which of its numbers it `uses`, and which coordinates it `reads`.

    In a matrix, `kicks` are the columns that are not zero.
    """

    uses: Collection[int]
    reads: Collection[int] = ()
    kicks: Collection[int] = ()


class Term(ABC):
    """A drift or a diffusion in a `Frame`, as a function of `size` numbers."""

    size: int
    names: tuple[str, ...] = ()
    """One for each number, or none for a network's weights."""
    constant = False
    """True if the field depends on neither position nor time."""
    affine = False
    """True for a drift that is known to be of degree one in position, and free of time."""
    matrix = False
    """True for a diffusion that gives all of G."""
    circulates = False
    """True for a drift so flexible that it can circulate in ways that no snapshot shows."""
    sparsity: Sequence[Row] = ()
    """A row for each coordinate. With none, every number and coordinate may act on every other."""

    @abstractmethod
    def start(self, rng: torch.Generator) -> Tensor:
        """Starting values, (size,), on the CPU."""

    @abstractmethod
    def bind(self, theta: Tensor, dtype: torch.dtype) -> Field:
        """The field at parameters `theta`, (B, size)."""

    def upright(self, theta: Tensor) -> Tensor:
        """Of the parameters (size,) that give the same law as these, the ones to show."""
        return theta

    def report(self, theta: Tensor) -> Tensor:
        """The named parameters in the data's units: (size,) -> (len(names),)."""
        return theta[: len(self.names)]

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """A linear map onto changes of the weights, whose inputs alter the field at points z (d, n) about alike."""
        return lambda change: change

    @abstractmethod
    def text(self, values: Sequence[str]) -> list[str]:
        """A formula for each coordinate, with `values` in place of the named parameters."""


def plus(parts: Sequence[str]) -> str:
    """The sum of some formulas."""
    return " + ".join(parts).replace("+ -", "- ") or "0"


def apply(g: Tensor, w: Tensor) -> Tensor:
    """G w, from G or its diagonal."""
    if g.ndim == 3:
        return g * w
    return g[..., 0] @ w if g.shape[-1] == 1 else (g * w).sum(2)


def kicked(z: Tensor, g: Tensor, w: Tensor) -> Tensor:
    """z + G w, in one pass where G allows. The noise w is (d, n)."""
    if g.ndim == 3:
        return z.addcmul(g, w)
    return z.baddbmm(g[..., 0], w.expand(len(z), -1, -1)) if g.shape[-1] == 1 else z + apply(g, w)
