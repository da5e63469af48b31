"""What a drift, a diffusion or any other part of a model with parameters provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from snapsde.data.conditions import Covariates as Covariates
from snapsde.data.frame import Frame
from snapsde.model.variation import Variation

NOISES = ("diffusion", "measurement noise", "start spread")
"""The roles of terms whose field multiplies a symmetric random number."""
START_NOISE = 0.7
"""In the frame. Large enough that its gradient does not vanish, and about what spreads a cloud to unit size."""


class Field(Protocol):
    def __call__(self, x: Tensor, t: Tensor, population: Any = None, /) -> Tensor:
        """Points (B, d, n) -> a drift (B, d, n), G's diagonal (B, d, n) or all of G (B, d, d, n).

        B counts parameter vectors. A field that is the same everywhere may return 1 in place of n. In the frame, t is
        one number, or one for each vector (B, 1) or each point (1, n), and with no `population` the points are it.
        """


@dataclass(frozen=True)
class Row:
    """One coordinate's part of a term: which of its numbers it `uses`, and which coordinates it `reads`.

    In a matrix, `kicks` are the columns that are not zero.
    """

    uses: Collection[int]
    reads: Collection[int] = ()
    kicks: Collection[int] = ()


class Term(ABC):
    """A field in the data's units, in double precision, as a function of the parameters in `names`.

    Its field is always given the `population`, as `Particles`, and a time that broadcasts against the points.
    """

    names: tuple[str, ...] = ()
    role = "drift"
    scaled = False
    """True for a term that works in the frame instead, in the precision of its points."""
    interacts: bool | None = None
    """Whether a particle's field depends on the others. Unless it is stated, it is found by trial."""
    capturable = False
    """True if it is known to be plain tensor operations, which can be compiled and replayed on a GPU."""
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
    weights = 0
    """How many numbers a term with no names has, such as a network."""
    variation: Variation | None = None
    """For a term whose parameters can have a value in each condition."""
    breaks: tuple[float, ...] = ()
    """Times in the frame at which its field may jump. Between them, it is bound to the parameters `during` that."""

    def __init__(self, frame: Frame, role: str | None = None) -> None:
        self.frame, self.role = frame, role or self.role

    @property
    def size(self) -> int:
        return len(self.names) or self.weights

    @abstractmethod
    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        """The field at parameters `theta`, (B, size)."""

    def start(self, rng: torch.Generator) -> Tensor:
        """Starting values, (size,), on the CPU."""
        return torch.ones(self.size, dtype=torch.float64)

    def during(self, theta: Tensor, time: float) -> Tensor:
        """For a term with `breaks`: the parameters (..., size) that hold at that time."""
        return theta

    def canonical(self, theta: Tensor) -> Tensor:
        """Of the parameters (size,) that give the same law as these, the ones to show."""
        return theta

    def report(self, theta: Tensor) -> Tensor:
        """The named parameters in the data's units: (size,) -> (len(names),)."""
        return theta[: len(self.names)]

    def sign_groups(self) -> list[list[str]]:
        """Parameters whose joint sign may not matter."""
        return [] if self.scaled else [[name] for name in self.names]

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """A linear map onto changes of the weights, whose inputs alter the field at points z (d, n) about alike."""
        return lambda change: change

    def text(self, values: Sequence[str]) -> list[str]:
        """A formula for each coordinate, with `values` in place of the named parameters."""
        return [f"{self.label}{i + 1}(x)" + " dB" * (self.role == "diffusion") for i in range(self.frame.dim)]

    @property
    def label(self) -> str:
        return type(self).__name__


class ScaledTerm(Term):
    """A built-in term, whose parameters and field are of about unit size."""

    scaled, interacts, capturable = True, False, True


def plus(parts: Sequence[str]) -> str:
    """The sum of some formulas."""
    return " + ".join(parts).replace("+ -", "- ") or "0"


def apply(g: Tensor, w: Tensor) -> Tensor:
    """G w, from G or its diagonal. The noise w is (d, n), or (B, d, n)."""
    if g.ndim == 3:
        return g * w
    return g[..., 0] @ w if g.shape[-1] == 1 else (g * w.unsqueeze(-3)).sum(2)


def kicked(z: Tensor, g: Tensor, w: Tensor) -> Tensor:
    """z + G w, in one pass where G allows. The noise w is (d, n)."""
    if g.ndim == 3:
        return z.addcmul(g, w)
    return z.baddbmm(g[..., 0], w.expand(len(z), -1, -1)) if g.shape[-1] == 1 else z + apply(g, w)


def as_matrix(g: Tensor) -> Tensor:
    """A diffusion field's value as all of G, (B, d, d, n)."""
    return g if g.ndim == 4 else torch.diag_embed(g.mT, dim1=1, dim2=2)
