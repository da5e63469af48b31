"""Coordinates, or sums of them such as a gene's, that are held at fixed values."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.errors import InputError
from snapsde.model.term import Field


@dataclass(frozen=True, eq=False)
class Clamp:
    """The projection z -> `keep` z + `shift`, in the frame. They are (d, d) and (d, 1)."""

    keep: Tensor
    shift: Tensor

    @classmethod
    def of(cls, rows: Tensor, values: Tensor, frame: Frame) -> Self:
        """That holds `rows` x = `values` by the least change of x in the data's units. They are (k, d) and (k,)."""
        if torch.linalg.matrix_rank(torch.nn.functional.normalize(rows, dim=1), rtol=1e-6) < len(rows):
            raise InputError(
                f"These cannot each be held at a value of their own in the fit's {frame.dim} coordinate(s). "
                "Hold fewer, or fit more principal components."
            )
        back = torch.linalg.solve(rows @ rows.T, rows).T / frame.scale
        keep = torch.eye(frame.dim).to(rows) - back @ (rows * frame.scale.T)
        return cls(keep.where(keep.abs() > 1e-12, 0), back @ (values[:, None] - rows @ frame.centre))

    @property
    def free(self) -> Tensor:
        """(d, 1): the coordinates that can still move."""
        return self.keep.any(1, keepdim=True)

    def __call__(self, z: Tensor) -> Tensor:
        return self.keep.to(z) @ z + self.shift.to(z)

    def fields(self, f: Field, g: Field) -> tuple[Field, Field]:
        """The drift and the diffusion where the points are held. The scheme removes the noise's part."""
        return (
            lambda z, t, among=None: self.keep.to(z) @ f(self(z), t, among),
            lambda z, t, among=None: g(self(z), t, among),
        )
