"""A formula as LaTeX. Users' names stay text."""

import ast
import re

from snapsde.model import naming, syntax

GREEK = r"alpha|kappa|(b|z|th)?eta|gamma|delta|epsilon|lambda|[mn]u|(x|p|ph|ch|ps)i|rho|sigma|tau|omega"
_ESCAPES = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", **{c: "\\" + c for c in "{}$&#%_"}}
_SUM, _PRODUCT, _POWER, _ATOM = range(4)


def latex(text: str) -> str:
    r"""`text` is as a term shows itself.

    >>> print(latex("-2e-08*x1^3 + `50% B`/(1 + sqrt(x1)) dB1"))
    -2 \cdot 10^{-8} \, x_{1}^{3} + \frac{\text{50\% B}}{1 + \sqrt{x_{1}}} \, dB_{1}
    >>> print(latex("0.5*(1000000.25 - x)"))
    0.5 \, \left(1000000.25 - x\right)
    """
    return _typeset(syntax.tree(re.sub(r" (d[BL]\d*)\b", r"*\1", naming.unquoted(text))), _SUM)


def _name(name: str) -> str:
    name = naming.decoded(name)
    if not (found := re.fullmatch(r"([A-Za-z]+)(\d*)", name)):
        return rf"\text{{{name.translate(str.maketrans(_ESCAPES))}}}"
    word, number = found.groups()
    word = (
        word if re.fullmatch(r".|d[BL]", word) else f"\\{word}" if re.fullmatch(GREEK, word) else rf"\mathrm{{{word}}}"
    )
    return word + f"_{{{number}}}" * bool(number)


def _number(value: float) -> str:
    """With every digit that it was given."""
    return next(text for digits in range(6, 18) if float(text := f"{value:.{digits}g}") == float(value))


def _typeset(node: ast.expr, needed: int) -> str:
    """In brackets, if it binds less tightly than is `needed`."""
    match node:
        case ast.Constant():
            digits, _, power = _number(ast.literal_eval(node)).partition("e")
            text, binds = (rf"{digits} \cdot 10^{{{int(power)}}}", _PRODUCT) if power else (digits, _ATOM)
        case ast.UnaryOp(sign, operand):
            text, binds = "-" * isinstance(sign, ast.USub) + _typeset(operand, _PRODUCT), _SUM
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
            plus = isinstance(sign, ast.Add)
            text = f"{_typeset(left, _SUM)} {'-+'[plus]} {_typeset(right, _SUM if plus else _PRODUCT)}"
            text, binds = text.replace(" + -", " - "), _SUM
        case ast.BinOp(left, ast.Mult(), right):
            first, second = (
                _typeset(
                    left, _PRODUCT if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Add | ast.Sub) else _SUM
                ),
                _typeset(right, _PRODUCT),
            )
            text = first + (r" \cdot " if second[0].isdigit() else r" \, ") + second
            binds = _SUM if first.startswith("-") else _PRODUCT
        case ast.BinOp(left, ast.Div(), right):
            text, binds = rf"\frac{{{_typeset(left, _SUM)}}}{{{_typeset(right, _SUM)}}}", _POWER
        case ast.BinOp(left, ast.Pow(), right):
            text, binds = f"{_typeset(left, _ATOM)}^{{{_typeset(right, _SUM)}}}", _POWER
        case ast.Call(ast.Name(function), [argument]):
            inner, binds = _typeset(argument, _SUM), _ATOM
            own = {"sqrt": rf"\sqrt{{{inner}}}", "abs": rf"\left|{inner}\right|"}
            text = own.get(function, rf"{_name(function)}\left({inner}\right)")
        case _:
            text, binds = _name(ast.unparse(node)), _ATOM
    return text if binds >= needed else rf"\left({text}\right)"
