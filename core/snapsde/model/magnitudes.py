"""The natural size of each parameter of some formulas, by dimensional analysis on the data's scales.

Terms of a sum are alike in size, a function's argument is about 1, and the whole is about a unit of the frame. Those
are linear equations in the parameters' logarithms, so a change of units changes the guess just as it does the truth.
"""

import ast
import math
from collections.abc import Sequence

import numpy as np
import torch

from snapsde.data.snapshots import Array
from snapsde.model import naming, syntax
from snapsde.model.dynamics import Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.pairs import PairFormula
from snapsde.model.term import START_NOISE

START_MEASUREMENT_NOISE = 0.3
"""In the frame."""
PAIR_RANGE = 0.5
"""A usual distance between particles that act on each other, in spreads."""
BRISK = 6.0
"""In the frame: a usual speed of a system that is followed over several turns or relaxations."""
FAINT = 0.01
"""The weight of a hidden coordinate's first guess, beside the formulas."""


class Balance:
    """One guess. Fields are `speed` units of the frame. With `rng`, exponents and places are drawn at random.

    A size is the coefficients of the parameters' logarithms, and then a constant. Zero has none. With `sizing`, the
    hidden coordinates' sizes are unknown too.
    """

    def __init__(
        self, dynamics: Dynamics, speed: float, rng: np.random.Generator | None = None, sizing: bool = False
    ) -> None:
        frame, self.rng = dynamics.frame, rng
        every = [term.force if isinstance(term, PairFormula) else term for term in dynamics.terms]
        terms = [term for term in every if isinstance(term, Formulas) and term.rows]
        self.copies = {name: own for term in terms for name, own in term.variation.spelled.items()}
        sizes = zip(frame.columns[frame.measured :], frame.centre[frame.measured :, 0].tolist(), strict=True)
        hidden = dict(sizes) if sizing else {}
        self.names = [*self.copies, *hidden]
        self.units = np.eye(len(self.names) + 1)
        larger = {
            name: self.units[self.names.index(name)] - self.units[-1] * math.log(size) for name, size in hidden.items()
        }
        self.equations: list[Array] = [np.zeros(len(self.names) + 1), *(FAINT * each for each in larger.values())]
        self.chosen: dict[str, float] = {}
        self.places = {"t": (frame.date(0.5), frame.span / 3)}
        self.places |= {
            naming.identifier(name): _usual(frame.conditions.values(name)) for name in frame.conditions.numeric
        }
        for term in (term for term in terms if not (sizing and term.role.startswith("start"))):
            own, reach = term.frame, 1 if term in dynamics.terms else PAIR_RANGE
            places = zip(own.centre[:, 0].tolist(), (reach * own.scale[:, 0]).tolist(), strict=True)
            self.places |= {name: place for name, place in zip(term.columns, places, strict=True) if name not in hidden}
            levels = {"drift": speed, "growth": speed, "diffusion": START_NOISE * speed**0.5, "start": 1}
            level = levels.get(term.role, START_MEASUREMENT_NOISE)
            columns = [""] if term.role == "growth" else own.columns[own.rows(term.role)]
            for row, column, unit in zip(term.rows, columns, own.unit(term.role)[:, 0].tolist(), strict=True):
                for entry in row:
                    self._equal(self._size(entry), self.units[-1] * math.log(level * unit) + larger.get(column, 0))

    def solved(self) -> dict[str, float]:
        system = np.array(self.equations)
        logarithms = np.linalg.lstsq(system[:, :-1], -system[:, -1], rcond=None)[0].clip(-600, 600)
        return dict(zip(self.names, np.exp(logarithms).tolist(), strict=True)) | self.chosen

    def values(self) -> list[tuple[list[str], float, bool]]:
        """For each parameter: its names in the conditions, its size, and whether that is a place or an exponent."""
        return [(self.copies[name], value, name in self.chosen) for name, value in self.solved().items()]

    def _known(self, value: float) -> Array | None:
        return self.units[-1] * math.log(abs(value)) if value else None

    def _equal(self, a: Array | None, b: Array | None) -> None:
        if a is not None and b is not None:
            self.equations.append(a - b)

    def _size(self, node: ast.expr) -> Array | None:
        if (number := syntax.literal(node)) is not None:
            return self._known(number)
        match node:
            case ast.Name(name) if name in self.names:
                return self._known(self.chosen[name]) if name in self.chosen else self.units[self.names.index(name)]
            case ast.Name(name):
                return self._known(math.hypot(*self.places.get(name, (math.pi, 0))))
            case ast.UnaryOp(_, operand) | ast.Call(ast.Name("abs" | "mean"), [operand]):
                return self._size(operand)
            case ast.Call(ast.Name("sqrt"), [operand]):
                return None if (size := self._size(operand)) is None else size / 2
            case ast.Call(ast.Name(function), [operand]):
                self._equal(self._size(operand), None if function == "sign" else self._known(1))
                return self._known(1)
            case ast.BinOp(left, ast.Pow(), right):
                return None if (size := self._size(left)) is None else size * self._exponent(right)
            case ast.BinOp(left, ast.Mult() | ast.Div() as sign, right):
                a, b = self._size(left), self._size(right)
                return None if a is None or b is None else a + b if isinstance(sign, ast.Mult) else a - b
        assert isinstance(node, ast.BinOp)
        if isinstance(node.op, ast.Sub) and (
            distance := self._offset(node.left, node.right) or self._offset(node.right, node.left)
        ):
            return self._known(distance)
        self._equal(a := self._size(node.left), b := self._size(node.right))
        return a if b is None or (a is not None and not a[:-1].any()) else b

    def _offset(self, x: ast.expr, c: ast.expr) -> float | None:
        """The size of x - c, if c is a place among the data. That is their spread, however far off they lie."""
        if not (isinstance(x, ast.Name) and x.id in self.places):
            return None
        centre, spread = self.places[x.id]
        if syntax.averages(c):
            return spread
        if isinstance(c, ast.Name) and c.id in self.copies:  # Equal places can be a saddle, by symmetry.
            shift = self.rng.normal() if self.rng else 0.7 * math.cos(2.4 * len(self.chosen))
            self.chosen.setdefault(c.id, centre + spread * shift)
            return spread
        return None if (place := syntax.literal(c)) is None else math.hypot(centre - place, spread)

    def _exponent(self, node: ast.expr) -> float:
        for name in (name for name in syntax.names(node) if name in self.names):
            self.chosen.setdefault(name, math.exp(self.rng.uniform(-0.7, 1.8)) if self.rng else 2)
        if syntax.averages(node):
            return 1.0
        values = {name: torch.tensor(float(self.chosen.get(name, 1))) for name in ("1", *syntax.names(node))}
        return float(syntax.build(node)(values).nan_to_num(1, 1, 1).clamp(-20, 20))


def _usual(levels: Sequence[float | str]) -> tuple[float, float]:
    """A condition's place and spread. A dose acts about the middle of its dilutions."""
    values = np.array(levels, float)
    size = float(np.exp(np.log(abs(values[values != 0])).mean())) if values.any() else 1.0
    return math.copysign(size, values.mean()), min(float(values.std()) or math.inf, size / 2)


def hidden_sizes(dynamics: Dynamics) -> list[float]:
    """As a velocity's follows from its position's. Where the formulas leave one open, it is the columns' own."""
    sizes = Balance(dynamics, BRISK, sizing=True).solved()
    return [sizes[name] for name in dynamics.frame.columns[dynamics.frame.measured :]]
