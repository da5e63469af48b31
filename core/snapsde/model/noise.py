"""The built-in diffusions that have named levels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.model.naming import written
from snapsde.model.term import START_NOISE, Covariates, Field, Row, ScaledTerm, plus
from snapsde.model.variation import Variation


class Diagonal(ScaledTerm):
    """G = diag(σ): a level for each coordinate or, if `shared`, one level in the data's units for all.

    σ is the parameter itself, whose sign cannot matter, or its softplus as in Yang et al. (eq. 15).
    """

    role, constant = "diffusion", True
    variation: Variation

    def __init__(self, frame: Frame, shared: bool, softplus: bool) -> None:
        self.variation = Variation(["sigma"] if shared else [f"sigma_{column}" for column in frame.columns], frame)
        self.names = self.variation.names
        self.dim, self.softplus, unit = frame.dim, softplus, frame.unit(self.role)
        self.unit = unit.amin(0, keepdim=True) if shared else unit
        self.into_frame = self.unit / unit
        self.sparsity = [Row(self.variation.copies[0 if shared else i]) for i in range(frame.dim)]

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.full((self.size,), 0.0 if self.softplus else START_NOISE, dtype=torch.float64)

    def _level(self, theta: Tensor) -> Tensor:
        return torch.nn.functional.softplus(theta) if self.softplus else theta.abs()

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        diagonal = (self._level(self.variation.chosen(theta, covariates))[..., None] * self.into_frame).to(theta.dtype)
        return lambda z, t, population=None: diagonal

    def report(self, theta: Tensor) -> Tensor:
        return self._level(theta) * self.unit[self.variation.bases, 0]

    def text(self, values: Sequence[str]) -> list[str]:
        levels = [*self.variation.shown(values).values()]
        return [f"{levels[i % len(levels)]} dB{i + 1}" for i in range(self.dim)]


class ShotNoise(Diagonal):
    """Each count's variance also grows with it, G² = σ² + shot² x, as it does where molecules decay one by one."""

    constant = False

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, shared=False, softplus=False)
        self.frame, self.rows = frame, [*map(frame.columns.index, frame.counts)]
        self.variation = Variation([*self.variation.base, *(f"shot_{column}" for column in frame.counts)], frame)
        self.names, copies = self.variation.names, self.variation.copies
        self.unit = torch.cat([self.unit, (self.unit / frame.scale.sqrt())[self.rows]])
        shots = dict(zip(self.rows, copies[frame.dim :], strict=True))
        self.sparsity = [Row([*copies[i], *shots.get(i, ())], [i] * (i in shots)) for i in range(frame.dim)]

    def start(self, rng: torch.Generator) -> Tensor:
        return super().start(rng) / 2**0.5

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        steady, shot = self.variation.chosen(theta, covariates).square()[..., None].tensor_split([self.dim], 1)
        shot = torch.zeros_like(steady).index_copy(1, torch.tensor(self.rows, device=theta.device), shot)
        zero = (self.frame.centre / self.frame.scale).to(theta)
        return lambda z, t, population=None: steady.addcmul(shot, (z + zero).clamp(min=0)).clamp(min=1e-12).sqrt()

    def text(self, values: Sequence[str]) -> list[str]:
        levels = [*self.variation.shown(values).values()]
        for i, shot in zip(self.rows, levels[self.dim :], strict=True):
            levels[i] = f"sqrt({levels[i]}^2 + {shot}^2*{written(self.frame.columns[i])})"
        return [f"{level} dB{i + 1}" for i, level in enumerate(levels[: self.dim])]


def band_entries(columns: Sequence[str], band: int) -> dict[str, tuple[int, int]]:
    """The row and column of each entry of G, by its name, down to `band` diagonals below the main one."""
    entries = [(i, j) for i in range(len(columns)) for j in range(max(0, i - band), i + 1)]
    return {f"sigma_{columns[i]}" + f"[{columns[j]}]" * (i != j): (i, j) for i, j in entries}


class Triangular(ScaledTerm):
    """A lower triangular G, with `band` diagonals below the main one. Every G Gᵀ has one root of the full kind.

    A column's sign cannot matter, so each is reported with a positive diagonal entry. The field itself turns no
    column over, because that would make a path jump as the entry passes zero.
    """

    role, constant, matrix = "diffusion", True, True

    def __init__(self, frame: Frame, band: int, softplus: bool) -> None:
        self.frame, self.softplus, named = frame, softplus, band_entries(frame.columns, band)
        self.names, self.entries = tuple(named), list(named.values())
        self.rows, self.columns = torch.tensor(self.entries, device=frame.device).T
        self.pivots = (self.rows == self.columns).nonzero()[self.columns, 0]
        uses = [[k for k, (row, _) in enumerate(self.entries) if row == i] for i in range(frame.dim)]
        self.sparsity = [Row(own, kicks=[self.entries[k][1] for k in own]) for own in uses]

    def start(self, rng: torch.Generator) -> Tensor:
        return (self.rows == self.columns).cpu().double() * (0 if self.softplus else START_NOISE)

    def canonical(self, theta: Tensor) -> Tensor:
        return theta if self.softplus else torch.where(theta[self.pivots] < 0, -theta, theta)

    def _matrix(self, theta: Tensor) -> Tensor:
        """(..., size) -> (..., d, d)."""
        if self.softplus:
            theta = torch.where(self.rows == self.columns, torch.nn.functional.softplus(theta), theta)
        d = self.frame.dim
        return (
            theta.new_zeros(*theta.shape[:-1], d * d)
            .index_copy(-1, self.rows * d + self.columns, theta)
            .unflatten(-1, (d, d))
        )

    def levels(self, theta: Tensor) -> Tensor:
        """Each coordinate's whole noise in the frame, (..., d)."""
        return self._matrix(theta).norm(dim=-1)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        matrix = self._matrix(theta)[..., None]
        return lambda z, t, population=None: matrix

    def report(self, theta: Tensor) -> Tensor:
        return (self._matrix(self.canonical(theta)) * self.frame.unit(self.role))[self.rows, self.columns]

    def text(self, values: Sequence[str]) -> list[str]:
        kicks = [(i, f"{value} dB{j + 1}") for (i, j), value in zip(self.entries, values, strict=True)]
        return [plus([kick for row, kick in kicks if row == i]) for i in range(self.frame.dim)]
