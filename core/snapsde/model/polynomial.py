"""Polynomial drifts. They are fitted in the frame, and expanded in the data's units for reporting."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, combinations_with_replacement

import torch
from torch import Tensor

from snapsde._accel.kernels import transformed
from snapsde.data.frame import Frame
from snapsde.model.naming import written
from snapsde.model.term import Covariates, Field, Row, ScaledTerm, plus

Monomial = tuple[int, ...]
"""Its coordinates, sorted and with repeats: (0, 0, 1) is x1² x2."""
HORNER = 60
"""Up to so many coefficients, a pass over the points for each beats one product with all the monomials."""


class _Monomials(ScaledTerm):
    """Coordinate i's drift is a combination of the monomials in `rows[i]`, which hold all their divisors."""

    def __init__(self, frame: Frame, rows: list[list[Monomial]], names: Sequence[str]) -> None:
        self.frame, self.rows, self.names = frame, rows, tuple(names)
        self.sparsity = [Row(range(i * len(row), (i + 1) * len(row)), {*chain(*row)}) for i, row in enumerate(rows)]

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64)

    def report(self, theta: Tensor) -> Tensor:
        parts = theta.view(self.frame.dim, -1) * self.frame.unit(self.role)
        return (parts[:, None] @ self._expansion).flatten()

    @cached_property
    def _expansion(self) -> Tensor:
        """Entry (i, a, b) is the coefficient of x^b in z^a, for row i's monomials, by the binomial theorem."""
        centre, scale = self.frame.centre[:, 0].tolist(), self.frame.scale[:, 0].tolist()

        def entry(a: Monomial, b: Monomial) -> float:
            powers = [(i, a.count(i), b.count(i)) for i in {*a, *b}]
            return math.prod(math.comb(p, q) * (-centre[i]) ** max(p - q, 0) / scale[i] ** p for i, p, q in powers)

        return self.frame.scale.new_tensor([[[entry(a, b) for b in row] for a in row] for row in self.rows])

    def text(self, values: Sequence[str]) -> list[str]:
        """A term whose value is empty is left out."""
        value, columns = iter(values), [*map(written, self.frame.columns)]
        return [
            plus([own + (f"*{_name(m, columns)}" if m else "") for m in row if (own := next(value))])
            for row in self.rows
        ]


class Cubic(_Monomials):
    """f_i = a0 + a1 x_i + a2 x_i² + a3 x_i³, with every coefficient starting at `first`."""

    def __init__(self, frame: Frame, first: float = 0.0) -> None:
        rows = [[(i,) * power for power in range(4)] for i in range(frame.dim)]
        super().__init__(frame, rows, [f"a{power}_{column}" for column in frame.columns for power in range(4)])
        self.first = first

    def start(self, rng: torch.Generator) -> Tensor:
        return super().start(rng) + self.first

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        a0, a1, a2, a3 = theta.view(len(theta), -1, 1, 4).unbind(-1)
        return lambda z, t, population=None: a0.addcmul(a1.addcmul((a3 * z).add_(a2), z), z)


class Polynomial(_Monomials):
    """Every coordinate's drift has every monomial up to `degree`."""

    def __init__(self, frame: Frame, degree: int) -> None:
        row = [m for k in range(degree + 1) for m in combinations_with_replacement(range(frame.dim), k)]
        names = [f"f_{column}[{_name(m, frame.columns)}]" for column in frame.columns for m in row]
        super().__init__(frame, [row] * frame.dim, names)
        self.affine = degree == 1
        self.factors = [(row.index(m[:-1]), m[-1]) for m in row[1:]]

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        coefficients = theta.view(len(theta), self.frame.dim, -1)
        if self.affine:
            offset, matrix = coefficients[..., :1], coefficients[..., 1:].contiguous()
            return lambda z, t, population=None: offset + transformed(matrix, z)

        if self.size > HORNER:
            return lambda z, t, population=None: transformed(coefficients, self.monomials(z))
        given = coefficients[..., None].unbind(2)

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            """By Horner's rule: from the highest down, each monomial's factor passes to its divisor's."""
            x, sums = z.split(1, 1), [*given]
            for k, (earlier, i) in reversed([*enumerate(self.factors, 1)]):
                if sums[earlier] is not given[earlier]:
                    sums[earlier].addcmul_(sums[k], x[i])
                else:
                    sums[earlier] = (sums[k] * x[i]).add_(given[earlier])
            return sums[0]

        return field

    def monomials(self, z: Tensor) -> Tensor:
        """(B, d, n) -> (B, monomials, n). Each degree's are x_i times the last degree's with no coordinate before i."""
        x, last = z.split(1, 1), z
        parts = [torch.ones_like(x[0]), z]
        for below in range(1, len(self.rows[0][-1])):
            tails = (math.comb(len(x) - i + below - 1, below) for i in range(len(x)))
            parts.append(last := torch.cat([last[:, -tail:] * x[i] for i, tail in enumerate(tails)], 1))
        return torch.cat(parts, 1)

    def slopes(self, theta: Tensor) -> Callable[[Tensor], Tensor]:
        """For one θ: the `monomials` (monomials, n) -> the field's derivatives (d, d, n), or (d, d, 1) if `affine`."""
        d, matrix = self.frame.dim, (theta.view(self.frame.dim, -1) @ self._lowering).transpose(0, 1).flatten(0, 1)
        lower = matrix.shape[1]
        return lambda values: (matrix.to(values) @ values[:lower, : 1 if self.affine else None]).view(d, d, -1)

    @cached_property
    def _lowering(self) -> Tensor:
        """Entry (j, a, b) is the multiple of monomial b in the derivative of monomial a by x_j."""
        places = {m: k for k, m in enumerate(self.rows[0])}
        found = torch.zeros(self.frame.dim, len(places), self.factors[-1][0] + 1, dtype=torch.float64)
        for m, a in places.items():
            for place, j in enumerate(m):
                found[j, a, places[m[:place] + m[place + 1 :]]] += 1
        return found.to(self.frame.device)


def _name(monomial: Monomial, columns: Sequence[str]) -> str:
    powers = {columns[i]: monomial.count(i) for i in monomial}
    return "*".join(column if power == 1 else f"{column}^{power}" for column, power in powers.items()) or "1"
