"""Formulas differentiated and typeset by SymPy. It is given checked trees, node by node, and never any text."""

import ast
import operator
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from snapsde.errors import InputError
from snapsde.model import naming, syntax

EXACT_POWER = 64
"""A higher power of a whole number is taken in floating point, because its digits could fill the memory."""
GREEK = r"alpha|kappa|(b|z|th)?eta|gamma|delta|epsilon|lambda|[mn]u|(x|p|ph|ch|ps)i|rho|sigma|tau|omega"
_ESCAPES = str.maketrans({"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"} | {c: "\\" + c for c in "{}$&#%_"})


@cache
def _functions() -> dict[str, Any]:
    """Some have only a slope. SymPy's own are of complex numbers, and its hyperbolic ones take exponential time."""
    import sympy  # Slow to import.

    slopes = {
        "sqrt": lambda u: 1 / (2 * own["sqrt"](u)),
        "log": lambda u: 1 / u,
        "sinh": lambda u: own["cosh"](u),
        "cosh": lambda u: own["sinh"](u),
        "tanh": lambda u: 1 - own["tanh"](u) ** 2,
        "abs": lambda u: own["sign"](u),
        "sign": lambda u: sympy.S.Zero,
        "softplus": lambda u: own["sigmoid"](u),
        "sigmoid": lambda u: own["sigmoid"](u) * own["sigmoid"](-u),
    }
    own: dict[str, Any] = {
        name: type(name, (sympy.Function,), {"fdiff": lambda self, argindex=1, slope=slope: slope(*self.args)})
        for name, slope in slopes.items()
    }
    return {name: own.get(name) or getattr(sympy, name) for name in syntax.FUNCTIONS}


def _expression(node: ast.expr, leaf: Callable[[ast.expr], Any], call: Callable[[str, Any], Any]) -> Any:
    found: Any
    match node:
        case ast.UnaryOp(sign, operand):
            found = syntax.OPERATORS[type(sign)](_expression(operand, leaf, call))
        case ast.BinOp(left, symbol, right):
            a, b, power = _expression(left, leaf, call), _expression(right, leaf, call), isinstance(symbol, ast.Pow)
            b = b.evalf() if power and b.is_Number and abs(b) > EXACT_POWER else b
            found = (operator.pow if power else syntax.OPERATORS[type(symbol)])(a, b)
        case ast.Call(ast.Name(name), [argument]):
            found = call(name, _expression(argument, leaf, call))
        case _:
            return leaf(node)
    for factor in found.as_coeff_Mul():
        if factor.is_number and factor.is_comparable and abs(factor.evalf()) > 1e308:
            raise InputError(f"{naming.requoted(ast.unparse(node))[:80]!r} holds a number that is too large.")
    return found


@lru_cache
def force(potential: str, columns: tuple[str, ...], conditions: tuple[str, ...] = ()) -> str:
    """Minus the gradient, split by ';'.

    >>> force("k*(x - c)^2 + abs(y)/4", ("x", "y", "z"))
    '-2*k*(x - c); -sign(y)/4; 0'
    """
    import sympy

    class Printer(sympy.StrPrinter):  # type: ignore[misc]
        def _print_Float(self, number: Any) -> str:
            return repr(float(number))

        _print_Exp1 = _print_Pi = _print_Float

        def _as_ordered_terms(self, expr: Any, order: object = None) -> list[Any]:
            """So that x - c stays a difference, from which c gets its starting value."""
            return sorted(expr.as_ordered_terms(), key=lambda term: term.could_extract_minus_sign())

    def leaf(node: ast.expr) -> Any:
        if (number := syntax.literal(node)) is None:
            return sympy.Symbol(ast.unparse(node))
        return sympy.Integer(int(number)) if number.is_integer() and abs(number) < 2**53 else sympy.Float(number)

    rows, coordinates = syntax.parse(potential), [*map(naming.identifier, columns)]
    if [len(row) for row in rows] != [1]:
        raise InputError("A potential is one formula, as in 'potential:a*x^2 + b*y^4'.")
    used = syntax.names(tree := naming.resolved(rows[0][0], (*columns, *conditions)))
    if syntax.averages(tree):
        raise InputError("A potential cannot hold mean(...). Write the drift itself, or give --pair-potential.")
    unused = [column for column, name in zip(columns, coordinates, strict=True) if name not in used]
    for name in {*used} - {*coordinates, *map(naming.identifier, conditions), "t", "pi"}:
        naming.check_parameter(name, columns, unused, "drift")
    if len(unused) == len(columns):
        raise InputError(f"The potential depends on none of the columns: {', '.join(columns)}.")
    try:
        with sympy.core.parameters.distribute(False):
            height = _expression(tree, leaf, lambda name, argument: _functions()[name](argument))
            slopes = [-height.diff(sympy.Symbol(name)) for name in coordinates]
        if any(slope.has(sympy.I, sympy.zoo, sympy.nan, sympy.oo, -sympy.oo) for slope in slopes):
            raise InputError("The potential's gradient is not a finite, real number.")
        if any(not power.exp.is_Number for power in height.atoms(sympy.Pow)):  # n x^n / x is not finite at zero.
            slopes = [sympy.powsimp(slope, deep=True, combine="exp") for slope in slopes]
        return "; ".join(map(Printer().doprint, slopes))
    except RecursionError as error:
        raise InputError("The potential is nested too deep to differentiate.") from error


def latex(text: str) -> str:
    r"""`text` is as a term shows itself. Each number and name is a symbol of its own, so none is merged or rounded.

    >>> print(latex("-2e-08*x1^3 + `50% B`/(1 + sqrt(x1)) dB1"))
    - 2 \cdot 10^{-8} x_{1}^{3} + \frac{\text{50\% B} dB_{1}}{1 + \sqrt{x_{1}}}
    >>> print(latex("0.5*(1000000.25 - x)"))
    0.5 \left(1000000.25 - x\right)
    """
    import sympy
    from sympy.printing.latex import LatexPrinter

    shown: dict[Any, str] = {}

    def symbol(typeset: str) -> Any:
        shown[made := sympy.Symbol(f"s{len(shown):06}")] = typeset
        return made

    def leaf(node: ast.expr) -> Any:
        if (number := syntax.literal(node)) is None:
            return symbol(_name(ast.unparse(node)))
        digits, _, power = repr(number).removesuffix(".0").partition("e")
        return symbol(digits) * symbol("10") ** symbol(str(int(power))) if power else symbol(digits)

    def call(name: str, argument: Any) -> Any:
        if name in ("abs", "sqrt"):
            return {"abs": sympy.Abs, "sqrt": sympy.sqrt}[name](argument, evaluate=False)
        return _functions()[name](argument) if name in syntax.FUNCTIONS else sympy.Function(_name(name))(argument)

    def place(part: Any) -> str:
        return min(map(str, part.free_symbols), default="")

    def numeric(part: Any) -> bool:
        return all(re.match(r"-?\d", shown[each]) for each in part.free_symbols)

    class AsWritten(LatexPrinter):  # type: ignore[misc]
        def _as_ordered_terms(self, expr: Any, order: object = None) -> list[Any]:
            return sorted(expr.args, key=place)

        def _print_Mul(self, expr: Any) -> str:
            factors = sorted(expr.args, key=lambda part: (not numeric(part), place(part)))
            return super()._print_Mul(sympy.Mul(*factors, evaluate=False))

    tree = syntax.tree(re.sub(r" (d[BL]\d*)\b", r"*\1", naming.unquoted(text)))
    try:
        return AsWritten({"symbol_names": shown, "order": "none"}).doprint(_expression(tree, leaf, call))
    except RecursionError:
        return rf"\text{{{text.translate(_ESCAPES)}}}"


def _name(name: str) -> str:
    """Users' names stay text."""
    name = naming.decoded(name)
    if not (found := re.fullmatch(r"([A-Za-z]+)(\d*)", name)):
        return rf"\text{{{name.translate(_ESCAPES)}}}"
    word, number = found.groups()
    word = (
        word if re.fullmatch(r".|d[BL]", word) else f"\\{word}" if re.fullmatch(GREEK, word) else rf"\mathrm{{{word}}}"
    )
    return word + f"_{{{number}}}" * bool(number)
