"""A drift, a diffusion, a growth rate or a measurement noise, written as formulas in the data's own units."""

import ast
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.errors import InputError
from snapsde.model import naming, syntax
from snapsde.model.term import NOISES, Covariates, Field, Row, Term, plus
from snapsde.model.variation import Variation


class Formulas(Term):
    """A column's name is that coordinate or condition, `t` is time, `pi` is known, and any other name is a parameter.

    They are evaluated in double precision, because the data's units may have a large offset.
    """

    capturable = True
    variation: Variation

    def __init__(self, text: str, frame: Frame, role: str | None = None, own: Sequence[str] = ()) -> None:
        """Its `own` parameters were not typed by a user."""
        super().__init__(frame, role)
        self.columns = [*map(naming.identifier, frame.columns)]
        self.factors = {naming.identifier(name): name for name in frame.conditions.names}
        known = (*frame.columns, *frame.conditions.names)
        self.rows = [[naming.resolved(entry, known) for entry in row] for row in syntax.parse(text)]
        used = list(dict.fromkeys(name for row in self.rows for entry in row for name in syntax.names(entry)))
        self.variation = Variation(
            [name for name in used if name not in (*self.columns, *self.factors, "t", "pi")], frame
        )
        self.factors = {name: column for name, column in self.factors.items() if name in used}
        self.names, self.constant = self.variation.names, not {*self.columns, "t"} & {*used}
        self.interacts = any(syntax.averages(entry) for row in self.rows for entry in row)
        self.height = len(frame.unit(self.role))
        if self.role in NOISES and self.constant and [len(row) for row in self.rows] == [1]:
            self.rows *= self.height  # One noise level serves every coordinate.
        self.matrix = any(len(row) != 1 for row in self.rows)
        self.own = own
        self._check(used, own)
        self.compile([entry for row in self.rows for entry in row])
        if self.role != "growth":  # That reweights them all.
            self.sparsity = [*[Row(())] * (frame.rows(self.role).start or 0), *map(self._sparsity, self.rows)]

    def compile(self, entries: Sequence[ast.expr]) -> None:
        """What is the same at every point and time is worked out once, when it is bound."""
        fixed: dict[str, ast.expr] = {}
        self.entries = [syntax.build(syntax.hoisted(entry, (*self.columns, "t"), fixed)) for entry in entries]
        self.fixed = {name: syntax.build(part) for name, part in fixed.items()}

    def _sparsity(self, row: list[ast.expr]) -> Row:
        used = {name for entry in row for name in syntax.names(entry)}
        own, reads = (
            [i for i, name in enumerate(among) if name in used] for among in (self.variation.base, self.columns)
        )
        uses = [k for i in own for k in self.variation.copies[i]]
        return Row(uses, reads, [j for j, entry in enumerate(row) if self.matrix and syntax.literal(entry) != 0])

    def _check(self, used: list[str], own: Sequence[str]) -> None:
        role, d, columns = self.role, self.height, ", ".join(self.frame.columns[self.frame.rows(self.role)])
        if role == "growth" and len(self.rows) != 1:
            raise InputError("The growth rate is one formula, as in 'g*x/(1 + x) - m'.")
        if role != "growth" and len(self.rows) != d:
            raise InputError(
                f"The {role} has {len(self.rows)} formula(s) for {d} column(s) ({columns}). Give one each, with ';'."
            )
        if self.matrix and not (role == "diffusion" and all(len(row) == d for row in self.rows)):
            raise InputError(f"Only the diffusion may be a matrix, and it must be {d} by {d}.")
        if self.interacts and role not in ("drift", "diffusion", "growth"):
            raise InputError(f"mean(...) can stand in a drift, a diffusion or a growth rate, and not in the {role}.")
        for name in {*self.factors.values()} - {*self.frame.conditions.numeric}:
            raise InputError(f"The condition {name} has labels, so it cannot stand in a formula. Use --vary.")
        hidden = [name for name in self.frame.columns[self.frame.measured :] if name not in used and role == "drift"]
        known = (*self.frame.visible.columns, *hidden, *self.frame.conditions.names)
        unused = [column for column in known if naming.identifier(column) not in used]
        for name in (name for name in self.variation.base if name not in own):
            naming.check_parameter(name, known, unused, role)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        values = self.evaluated(theta, covariates)
        if self.matrix:
            return lambda x, t, population=None: values(x, t, population).unflatten(1, (self.height, -1))
        return values

    def evaluated(self, theta: Tensor, covariates: Covariates) -> Field:
        """The compiled formulas, as (B, entries, n)."""
        one, own = theta.new_ones(len(theta), 1), self.variation.chosen(theta, covariates)[..., None].unbind(1)
        known: dict[str, Any] = {"1": one, "pi": one * math.pi, **dict(zip(self.variation.base, own, strict=True))}
        known |= {name: one * float(covariates[column]) for name, column in self.factors.items()}
        known |= {name: part(known) for name, part in self.fixed.items()}

        def at(x: Tensor, t: Tensor) -> dict[str, Any]:
            return (
                known
                if self.constant
                else {**known, "t": t[:, 0] * one, **dict(zip(self.columns, x.unbind(1), strict=True))}
            )

        def field(x: Tensor, t: Tensor, population: Particles | None = None) -> Tensor:
            values = at(x, t)
            if self.interacts:
                others = population or Particles(x)
                values = {**values, syntax.POPULATION: (at(others.x, t), others.shares)}
            return torch.stack(torch.broadcast_tensors(*(entry(values) for entry in self.entries)), 1)

        return field

    def text(self, values: Sequence[str]) -> list[str]:
        named = self.variation.shown(values)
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
