"""A drift, a diffusion, a growth rate or a measurement noise, written as formulas in the data's own units."""

import ast
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.errors import InputError
from snapsde.model import naming, syntax
from snapsde.model.term import NOISES, Covariates, Field, Row, Term, plus


class Formulas(Term):
    """A column's name is that coordinate, `t` is time, `pi` is known, and any other name is a parameter.

    They are evaluated in double precision, because the data's units may have a large offset.
    """

    interacts, capturable = False, True

    def __init__(self, text: str, frame: Frame, role: str | None = None) -> None:
        super().__init__(frame, role)
        self.columns = [*map(naming.identifier, frame.columns)]
        self.rows = [[naming.resolved(entry, frame.columns) for entry in row] for row in syntax.parse(text)]
        used = list(dict.fromkeys(name for row in self.rows for entry in row for name in syntax.names(entry)))
        self.names = tuple(name for name in used if name not in (*self.columns, "t", "pi"))
        self.constant = not {*self.columns, "t"} & {*used}
        if self.role in NOISES and self.constant and [len(row) for row in self.rows] == [1]:
            self.rows *= frame.dim  # One noise level serves every coordinate.
        self.matrix = any(len(row) != 1 for row in self.rows)
        self._check(used)
        self.entries = [syntax.build(entry) for row in self.rows for entry in row]
        self.sparsity = () if self.role == "growth" else [*map(self._sparsity, self.rows)]  # It reweights them all.

    def _sparsity(self, row: list[ast.expr]) -> Row:
        used = {name for entry in row for name in syntax.names(entry)}
        uses, reads = ([i for i, name in enumerate(among) if name in used] for among in (self.names, self.columns))
        return Row(uses, reads, [j for j, entry in enumerate(row) if self.matrix and syntax.literal(entry) != 0])

    def _check(self, used: list[str]) -> None:
        role, d, columns = self.role, self.frame.dim, ", ".join(self.frame.columns)
        if role == "growth" and len(self.rows) != 1:
            raise InputError("The growth rate is one formula, as in 'g*x/(1 + x) - m'.")
        if role != "growth" and len(self.rows) != d:
            raise InputError(
                f"The {role} has {len(self.rows)} formula(s) for {d} column(s) ({columns}). Give one each, with ';'."
            )
        if self.matrix and not (role == "diffusion" and all(len(row) == d for row in self.rows)):
            raise InputError(f"Only the diffusion may be a matrix, and it must be {d} by {d}.")
        unused = [column for column in self.frame.columns if naming.identifier(column) not in used]
        for name in self.names:
            naming.check_parameter(name, self.frame.columns, unused, role)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        one = theta.new_ones(len(theta), 1)
        known = {"1": one, "pi": one * math.pi, **dict(zip(self.names, theta[..., None].unbind(1), strict=True))}

        def field(x: Tensor, t: Tensor, population: object = None) -> Tensor:
            values = known
            if not self.constant:
                values = {**known, "t": t[:, 0] * one, **dict(zip(self.columns, x.unbind(1), strict=True))}
            out = torch.stack(torch.broadcast_tensors(*(entry(values) for entry in self.entries)), 1)
            return out.unflatten(1, (self.frame.dim, -1)) if self.matrix else out

        return field

    def text(self, values: Sequence[str]) -> list[str]:
        named = dict(zip(self.names, values, strict=True))
        if self.role != "diffusion":
            return [syntax.show(row[0], named) for row in self.rows]

        def kick(entry: ast.expr, j: int) -> str:
            shown = syntax.show(entry, named)
            return f"({shown}) dB{j + 1}" if " " in shown else f"{shown} dB{j + 1}"

        return [
            plus([kick(entry, j) for j, entry in enumerate(row, 0 if self.matrix else i) if ast.unparse(entry) != "0"])
            for i, row in enumerate(self.rows)
        ]

    def sign_groups(self) -> list[list[str]]:
        """Each alone, and each column of a matrix, diagonal first."""
        groups = super().sign_groups()
        for j in range(self.frame.dim if self.matrix else 0):
            column = [
                name for row in self.rows[j:] + self.rows[:j] for name in syntax.names(row[j]) if name in self.names
            ]
            groups += [list(dict.fromkeys(column))] if column else []
        return groups
