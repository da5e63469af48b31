"""The noise of the reactions that a drift's terms stand for: the chemical Langevin equation (Gillespie, 2000)."""

import ast
from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.model import syntax
from snapsde.model.formula import Formulas
from snapsde.model.term import Covariates, Field, Row

MOST_MOLECULES = 4
"""A larger whole number in front of a term is part of its rate."""

Product = tuple[int, list[ast.expr], list[ast.expr]]
"""A sign, some factors, and some divisors."""


class Reactions(Formulas):
    """Each term of the drift is the rate of one reaction, which changes the coordinates by its column of `changes`.

    A term in several formulas is one reaction if it takes from one and gives to another, or depends on each of them.
    A count's reaction runs backwards wherever its rate is negative.
    """

    def __init__(self, drift: str, frame: Frame) -> None:
        super().__init__(drift, frame, "drift")
        self.role, self.constant, terms = "diffusion", False, dict[str, dict[int, int]]()
        for i, (entry,) in enumerate(self.rows):
            for rate, change in map(self._reaction, _products(entry)):
                own = terms.setdefault(rate, {})
                own[i] = own.get(i, 0) + change
        reactions = list[tuple[str, dict[int, int]]]()
        for rate, own in terms.items():
            reactants = {*syntax.names(syntax.tree(rate))}
            one = min(own.values()) < 0 < max(own.values()) or all(self.columns[i] in reactants for i in own)
            reactions += [(rate, own)] if one else [(rate, {i: change}) for i, change in own.items()]
        self.reactions = reactions
        self.compile([syntax.tree(rate) for rate, _ in reactions])
        self.changes = frame.scale.new_tensor([[own.get(i, 0) for _, own in reactions] for i in range(frame.dim)])
        self.matrix, self.rows = any(len(own) > 1 for _, own in reactions), []
        self.sparsity = () if self.matrix else [Row(row.uses, row.reads) for row in self.sparsity]

    def _reaction(self, product: Product) -> tuple[str, int]:
        """Its rate, in one spelling, and its change. In 2*k*x^2, the 2 counts molecules."""
        sign, above, below = product
        number = syntax.literal(above[0])
        named = any(name in self.variation.base for factor in above[1:] for name in syntax.names(factor))
        if named and number in range(2, MOST_MOLECULES + 1):
            sign, above = sign * int(number or 1), above[1:]
        factors, divisors = (sorted(f"({ast.unparse(part)})" for part in parts) for parts in (above, below))
        return "/".join(["*".join(factors), *divisors]), sign

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        """A rate that is negative counts as such. That keeps the mean and the variance of linear reactions exact."""
        rates, changes = self.evaluated(theta, covariates), self.changes

        def field(x: Tensor, t: Tensor, population: object = None) -> Tensor:
            each = rates(x, t, population)
            if not self.matrix:
                return (changes.square() @ each).clamp(min=syntax.TINY).sqrt()
            return _cholesky(((changes[:, None] * changes).flatten(0, 1) @ each).unflatten(1, (len(changes), -1)))

        return field

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"reactions{i + 1}(x) dB" for i in range(self.frame.dim)]

    def described(self) -> list[str]:
        """Each reaction's changes, and its rate."""
        return [
            " and ".join(f"{self.frame.columns[i]} {change:+}" for i, change in own.items())
            + f" at {syntax.show(syntax.tree(rate), {})}"
            for rate, own in self.reactions
        ]

    def sign_groups(self) -> list[list[str]]:
        return []


def _products(node: ast.expr) -> list[Product]:
    """The terms of a formula. A bracket is one factor, as in k*(1 - x)."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return [(-sign, above, below) for sign, above, below in _products(operand)]
        case ast.BinOp(left, ast.Add() | ast.Sub() as symbol, right):
            return _products(left) + _products(right if isinstance(symbol, ast.Add) else ast.UnaryOp(ast.USub(), right))
        case ast.BinOp(left, ast.Div(), right):
            return [(sign, above, [*below, right]) for sign, above, below in _factor(left)]
        case ast.BinOp(left, ast.Mult(), right):
            return [(s * r, a + c, b + d) for s, a, b in _factor(left) for r, c, d in _factor(right)]
    return [] if syntax.literal(node) == 0 else [(1, [node], [])]


def _factor(node: ast.expr) -> list[Product]:
    return [(1, [node], [])] if len(parts := _products(node)) > 1 else parts


def _cholesky(covariance: Tensor) -> Tensor:
    """Of matrices (B, d, d, n) that may be singular, as they are where molecules are conserved."""
    columns, left = [], covariance
    for j in range(covariance.shape[1]):
        pivot = left[:, j, j].maximum(1e-12 * covariance[:, j, j] + syntax.TINY)
        columns.append(column := left[:, :, j] * pivot.rsqrt()[:, None])
        left = left - column[:, :, None] * column[:, None]
    return torch.stack(columns, 2)
