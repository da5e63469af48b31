"""Formulas as syntax trees. Only whitelisted syntax is accepted, and no text is ever executed."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snapsde.errors import InputError, unknown
from snapsde.model.naming import leaves, requoted, unquoted

MAX_LENGTH = 20_000
MAX_DEPTH = 200
TOO_DEEP = f"The formula is nested too deep. The limit is {MAX_DEPTH}, and each term of a sum counts."

POPULATION = "the population"
TINY = 1e-100
"""Roots, logarithms and fractional powers see this in place of anything smaller: a step can overshoot zero."""


def _power(base: Tensor, exponent: Tensor | float) -> Tensor:
    integral = isinstance(exponent, float) and exponent.is_integer()
    return (base if integral else base.clamp(min=TINY)) ** exponent


def _of_positive(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x.clamp(min=TINY))


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrt": partial(_of_positive, Tensor.sqrt),
    "log": partial(_of_positive, Tensor.log),
    "softplus": torch.nn.functional.softplus,
    **{
        name: getattr(torch, name)
        for name in ("exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "atan", "abs", "sign", "sigmoid")
    },
}
OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}

Compiled = Callable[[Mapping[str, Any]], Tensor]
"""A formula, as a function of its names' values. The name "1" holds the number one, as a tensor."""


def parse(text: str) -> list[list[ast.expr]]:
    """Rows of checked formulas: one to a row from "f; g", or a matrix from "[[a, b], [c, d]]"."""
    rows = [[part] for part in trees(text)]
    if len(rows) == 1 and isinstance(matrix := rows[0][0], ast.List):
        rows = [row.elts if isinstance(row, ast.List) else [row] for row in matrix.elts]
    for row in rows:
        for entry in row:
            build(entry)
    return rows


def trees(text: str) -> list[ast.expr]:
    """The parts of `text` between semicolons, not yet checked."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula has {len(text):,} characters and the limit is {MAX_LENGTH:,}.")
    return [tree(part) for part in unquoted(text).strip().removesuffix(";").split(";")]


def tree(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(" ".join(text.split()).replace("^", "**").replace("#", "?"), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if "nested" in str(error) or isinstance(error, RecursionError | MemoryError):
            raise InputError(TOO_DEEP) from error
        raise InputError(
            f"Cannot read the formula {requoted(text).strip()[:80]!r}. Write products with *, as in 'a*x - b*x^3', "
            "close every bracket, put a name that has spaces or signs in backticks, as in `gene A` or `PU.1`, and "
            "avoid Python's keywords, such as lambda, as names."
        ) from error


def build(node: ast.expr, depth: int = 0) -> Compiled:
    """The function that a tree describes. It has no closure, so a fit can be pickled."""
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if (number := literal(node)) is not None:
        return partial(_fixed, operator.mul, operator.itemgetter("1"), number)
    match node:
        case ast.Name(name) if name not in FUNCTIONS:
            return operator.itemgetter(name)
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return partial(_unary, OPERATORS[type(sign)], build(operand, depth + 1))
        case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
            binary, first = OPERATORS[type(symbol)], build(left, depth + 1)
            second, fixed = build(right, depth + 1), literal(right)
            return partial(_binary, binary, first, second) if fixed is None else partial(_fixed, binary, first, fixed)
        case ast.Call(ast.Name("mean"), [argument], []):
            return partial(_mean, build(argument, depth + 1))
        case ast.Call(ast.Name(name), [argument], []):
            if name not in FUNCTIONS:
                raise unknown("function", requoted(name), [*FUNCTIONS, "mean"])
            return partial(_unary, FUNCTIONS[name], build(argument, depth + 1))
    raise InputError(
        f"{requoted(ast.unparse(node))[:80]!r} is not allowed in a formula. Use numbers, names, + - * / ^ and these "
        f"functions of one argument: {', '.join(FUNCTIONS)}. Separate formulas with ';'."
    )


def _unary(function: Callable[..., Tensor], inner: Compiled, values: Mapping[str, Any]) -> Tensor:
    return function(inner(values))


def _binary(function: Callable[..., Tensor], first: Compiled, second: Compiled, values: Mapping[str, Any]) -> Tensor:
    return function(first(values), second(values))


def _fixed(function: Callable[..., Tensor], first: Compiled, second: float, values: Mapping[str, Any]) -> Tensor:
    return function(first(values), second)


def _mean(inner: Compiled, values: Mapping[str, Any]) -> Tensor:
    """`values` has the population's own under `POPULATION`, with each particle's share."""
    others, shares = values[POPULATION]
    return (inner({**others, POPULATION: (others, shares)}) * shares).sum(-1, keepdim=True)


def hoisted(node: ast.expr, moving: Collection[str], fixed: dict[str, ast.expr]) -> ast.expr:
    """With each largest part that has none of the `moving` names as a name of its own, which is added to `fixed`."""
    if isinstance(node, ast.Name) or literal(node) is not None:
        return node
    if not ({*names(node)} & {*moving} or averages(node)):
        fixed[name := f"({ast.unparse(node)})"] = node
        return ast.Name(name)
    match node:
        case ast.UnaryOp(sign, operand):
            return ast.UnaryOp(sign, hoisted(operand, moving, fixed))
        case ast.BinOp(left, symbol, right):
            return ast.BinOp(hoisted(left, moving, fixed), symbol, hoisted(right, moving, fixed))
    assert isinstance(node, ast.Call)
    return ast.Call(node.func, [hoisted(node.args[0], moving, fixed)], [])


def averages(node: ast.AST) -> bool:
    """Whether a tree has a mean over the population."""
    return any(isinstance(call, ast.Call) and ast.unparse(call.func) == "mean" for call in ast.walk(node))


def literal(node: ast.expr) -> float | None:
    """The value of a plain number, with its sign."""
    sign, node = (-1, node.operand) if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else (1, node)
    value = node.value if isinstance(node, ast.Constant) else None
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e308:
        return math.copysign(value, sign)
    return None


def names(node: ast.AST) -> list[str]:
    """The names in a checked tree, from left to right."""
    return list(dict.fromkeys(leaf.id for leaf in sorted(leaves(node), key=lambda leaf: leaf.col_offset)))


def show(node: ast.expr, values: Mapping[str, str]) -> str:
    """The formula with `values` in place of those names."""
    node = tree(ast.unparse(node))  # A copy.
    for leaf in leaves(node):
        if leaf.id in values:
            leaf.id = f"({values[leaf.id]})" if values[leaf.id].startswith("-") else values[leaf.id]
    return requoted(re.sub(r" (\*\*|\*|/) ", r"\1", ast.unparse(node)).replace("**", "^"))
