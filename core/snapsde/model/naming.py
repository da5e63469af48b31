"""Columns' names inside formulas. Any text can be one, and it never reaches the parser as it stands."""

import ast
import keyword
import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from unicodedata import normalize

from snapsde.errors import InputError, unknown

MISTYPED = 0.8
_QUOTED = re.compile(r"`(?:[^`]|``)+`|'[^']+'" + '|"[^"]+"')
_NUMBER = re.compile(r"[\W\d_]*(\d\.?[eE][-+]?\d+)?|and|or")
_ENCODED = re.compile(r"\b_q_((?:[0-9a-f]{2})*)\b")


def _encoded(name: str) -> str:
    return f"_q_{name.encode(errors='replace').hex()}"


def decoded(name: str) -> str:
    return bytes.fromhex(found[1]).decode(errors="replace") if (found := _ENCODED.fullmatch(name)) else name


def identifier(column: str) -> str:
    """The name that a column has in a tree, once that is `resolved`."""
    plain = column.isidentifier() and not keyword.iskeyword(column) and normalize("NFKC", column) == column
    return column if plain and not _ENCODED.fullmatch(column) else _encoded(column)


def unquoted(text: str) -> str:
    return _QUOTED.sub(lambda found: _encoded(found[0][1:-1].replace("``", "`")), text)


def quoted(text: str, columns: Sequence[str]) -> str:
    """With the columns that need backticks in them, for a formula in which nothing else can be a name.

    >>> quoted("c-Kit > PU.1 - `PU.1` and CD4+>PU.10", ["c-Kit", "PU.1", "CD4+"])
    '`c-Kit` > `PU.1` - `PU.1` and `CD4+`>PU.10'
    """
    odd = [name for name in columns if name in text and identifier(name) != name and not _NUMBER.fullmatch(name)]
    names = "|".join(map(re.escape, sorted(odd, key=len, reverse=True))) or "(?!)"
    pattern = rf"{_QUOTED.pattern}|(?<![\w.])({names})(?![\w.])"
    return re.sub(pattern, lambda found: written(found[1]) if found[1] else found[0], text)


def requoted(text: str) -> str:
    """For people to read.

    >>> requoted(unquoted("k*'CD4+' - `gene A`"))
    'k*`CD4+` - `gene A`'
    """
    return _ENCODED.sub(lambda found: f"`{decoded(found[0]).replace('`', '``')}`", text)


def written(column: str) -> str:
    return requoted(identifier(column))


def leaves(node: ast.AST) -> list[ast.Name]:
    """A tree's names, but for those of the functions that it calls."""
    called = {id(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)}
    return [leaf for leaf in ast.walk(node) if isinstance(leaf, ast.Name) and id(leaf) not in called]


def resolved(node: ast.expr, columns: Sequence[str]) -> ast.expr:
    """The tree, with each column under its `identifier`, whether it was quoted or had _ for its spaces and signs."""
    spellings = [normalize("NFKC", re.sub(r"\W+", "_", column)) for column in columns]
    counts = Counter(spellings)
    known = {word: column for word, column in zip(spellings, columns, strict=True) if counts[word] == 1}
    known |= {name: column for column in columns for name in (identifier(column), _encoded(column))}
    for leaf in leaves(node):
        if leaf.id in known:
            leaf.id = identifier(known[leaf.id])
        elif decoded(leaf.id) != leaf.id:
            raise unknown("column", decoded(leaf.id), columns)
    return node


def check_parameter(name: str, columns: Sequence[str], unused: Sequence[str], role: str) -> None:
    """A mistyped column would be fitted as a parameter. Near misses count only where a column is `unused`."""
    meant = [column for column in columns if re.sub(r"\W+", "_", column).casefold() == name.casefold()]
    if len(name) > 2:
        meant += [c for c in get_close_matches(name, unused, cutoff=MISTYPED) if c not in name.split("_")]
    if role == "drift" and name in ("x", "y", "z"):
        meant += [column for column in columns["xyz".index(name) :][:1] if column in unused]
    if meant:
        raise InputError(
            f"The {role} has {name!r}, and the column is {meant[0]!r}. Did you mean {written(meant[0])}? If it is a "
            "parameter, rename it."
        )
