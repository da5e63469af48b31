"""The force of a potential that is given as a formula, as formulas."""

import ast
from collections.abc import Sequence

from snapsde.errors import InputError
from snapsde.model import naming, syntax

SLOPES = {
    "sqrt": "0.5/sqrt{u}",
    "log": "1/{u}",
    "exp": "exp{u}",
    "softplus": "sigmoid{u}",
    "sigmoid": "sigmoid{u}*sigmoid(-{u})",
    "sin": "cos{u}",
    "cos": "-sin{u}",
    "tan": "1/cos{u}**2",
    "sinh": "cosh{u}",
    "cosh": "sinh{u}",
    "tanh": "1 - tanh{u}**2",
    "atan": "1/(1 + {u}**2)",
    "abs": "sign{u}",
    "sign": "0",
}
PARTIALS = {
    ast.Add: ("1", "1"),
    ast.Sub: ("1", "-1"),
    ast.Mult: ("{v}", "{u}"),
    ast.Div: ("1/{v}", "-{u}/{v}**2"),
    ast.Pow: ("{v}*{u}**({v} - 1)", "{u}**{v}*log{u}"),
}


def force(potential: str, columns: Sequence[str]) -> str:
    """Minus the gradient, split by ';'.

    >>> force("k*x^2", ["x", "y"])
    '-(((k))*(2*(x))); -(0)'
    """
    rows = syntax.parse(potential)
    if [len(row) for row in rows] != [1]:
        raise InputError("A potential is one formula, as in 'potential:a*x^2 + b*y^4'.")
    slopes = [_derivative(naming.resolved(rows[0][0], columns), naming.identifier(column)) for column in columns]
    unused = [column for column, slope in zip(columns, slopes, strict=True) if not slope]
    for name in {*syntax.names(rows[0][0])} - {*map(naming.identifier, columns), "t", "pi"}:
        naming.check_parameter(name, columns, unused, "drift")
    if not any(slopes):
        raise InputError(f"The potential depends on none of the columns: {', '.join(columns)}.")
    return "; ".join(f"-({slope or 0})" for slope in slopes)


def _derivative(node: ast.expr, name: str) -> str:
    """By the chain rule. It is empty where the formula does not hold `name`."""
    match node:
        case ast.UnaryOp(sign, operand):
            links = [("-1" if isinstance(sign, ast.USub) else "1", operand)]
        case ast.BinOp(base, ast.Pow(), exponent) if (power := syntax.literal(exponent)) is not None:
            # A literal exponent stays one, because only a whole literal may have a negative base.
            links = [(f"{power:.17g}*{_bracketed(base)}" + f"**{power - 1:.17g}" * (power != 2), base)]
        case ast.BinOp(left, symbol, right):
            partials = [text.format(u=_bracketed(left), v=_bracketed(right)) for text in PARTIALS[type(symbol)]]
            links = list(zip(partials, (left, right), strict=True))
        case ast.Call(ast.Name(function), [argument]):
            links = [(SLOPES[function].format(u=_bracketed(argument)), argument)]
        case _:
            return "1" if isinstance(node, ast.Name) and node.id == name else ""
    products = [(outer, inner) for outer, child in links if (inner := _derivative(child, name))]
    return " + ".join(a if b == "1" else b if a == "1" else f"({a})*({b})" for a, b in products)


def _bracketed(node: ast.expr) -> str:
    return f"({ast.unparse(node)})"
