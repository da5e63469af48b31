"""Diffusions that are the same everywhere."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.model.frame import Frame
from snapsde.model.term import START_NOISE, Field, Term


class Diagonal(Term):
    """G = diag(σ): a level for each coordinate or, if `shared`, one level in the data's units for all.

    σ is the parameter itself, whose sign cannot matter, or its softplus as in Yang et al. (eq. 15).
    """

    constant = True

    def __init__(self, frame: Frame, shared: bool, softplus: bool) -> None:
        self.names = ("sigma",) if shared else tuple(f"sigma_{column}" for column in frame.columns)
        self.size, self.dim, self.softplus = len(self.names), frame.dim, softplus
        self.unit = frame.noise_unit.amin(0, keepdim=True) if shared else frame.noise_unit
        self.into_frame = self.unit / frame.noise_unit

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.full((self.size,), 0.0 if self.softplus else START_NOISE, dtype=torch.float64)

    def _level(self, theta: Tensor) -> Tensor:
        return torch.nn.functional.softplus(theta) if self.softplus else theta.abs()

    def bind(self, theta: Tensor, dtype: torch.dtype) -> Field:
        diagonal = (self._level(theta)[..., None] * self.into_frame).to(dtype)
        return lambda z, t: diagonal

    def report(self, theta: Tensor) -> Tensor:
        return self._level(theta) * self.unit[:, 0]

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"{values[i % self.size]} dB{i + 1}" for i in range(self.dim)]
