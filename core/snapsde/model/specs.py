"""The model's options that hold lists. Each is text as on the command line, or a mapping or a sequence."""

import csv
import io
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from snapsde.data.frame import Ranges
from snapsde.errors import InputError
from snapsde.lists import items
from snapsde.model import syntax
from snapsde.model.hidden import Hidden


def _items(spec: Any, option: str) -> list[Any]:
    if isinstance(spec, str):
        return items(" ".join(spec.split()))
    if spec is not None and not isinstance(spec, Iterable):
        raise InputError(f"{option} must be text, a list or a mapping, not {spec!r}.")
    return [*spec.items()] if isinstance(spec, Mapping) else [*(spec or ())]


def _once(found: list[str], option: str) -> None:
    for name in (name for name in found if found.count(name) > 1 or not name):
        raise InputError(f"{option} names {name!r} twice." if name else f"{option} has an empty name.")


def names(spec: Any, option: str) -> tuple[str, ...]:
    _once(found := [str(item).strip() for item in _items(spec, option)], option)
    return tuple(found)


def hidden(spec: Any) -> Hidden:
    """
    >>> hidden("p=0.05, q")
    (('p', '0.05'), ('q', None))
    """
    found = []
    for item in _items(spec, "hidden"):
        name, *start = item.split("=", 1) if isinstance(item, str) else item
        name, formula = str(name).strip(), None if start in ([], [None]) else str(start[0]).strip()
        if not name.isidentifier() or name in ("t", "pi", "gp", *syntax.FUNCTIONS):
            raise InputError(f"A hidden coordinate needs a name of its own, as in 'p=0.05,q', not {name!r}.")
        if formula is not None and [*map(len, syntax.parse(formula))] != [1]:
            raise InputError(f"The start of {name} is one formula. Separate hidden coordinates with commas.")
        found.append((name, formula))
    _once([name for name, _ in found], "hidden")
    return tuple(found)


def ranges(spec: Any, option: str, closed: bool) -> Ranges:
    """Unless they must be `closed`, one end may be left out.

    >>> ranges("x=0:1, y=-pi:", "walls", False)
    (('x', 0.0, 1.0), ('y', -3.141592653589793, None))
    """
    found = []
    for item in _items(spec, option):
        if isinstance(item, str):
            item = item.rpartition("=")[::2]
        name, *ends = item
        ends = ends if len(ends) != 1 else ends[0].split(":") if isinstance(ends[0], str) else _items(ends[0], option)
        low, high = map(_end, ends) if len(ends) == 2 else (None, None)
        given = [end for end in (low, high) if end is not None]
        if not name or len(given) < 1 + closed or given != sorted({*given}):
            example = "theta=0:2*pi" if closed else "x=0:1,y=0:"
            raise InputError(
                f"{option} takes a column with a lower end and a higher one, as in {example}, not {spec!r}."
            )
        found.append((str(name).strip(), low, high))
    _once([name for name, _, _ in found], option)
    return tuple(found)


def text(found: tuple[Any, ...]) -> str:
    """What one of those would be typed as.

    >>> text(ranges({"x": (0, None)}, "walls", False)), text(hidden(["p=2*x", "q"]))
    ('x=0.0:', 'p=2*x,q')
    """
    typed, line = [], io.StringIO()
    for name, *rest in ((item,) if isinstance(item, str) else item for item in found):
        typed.append(
            name if rest in ([], [None]) else f"{name}=" + ":".join("" if end is None else str(end) for end in rest)
        )
    csv.writer(line, lineterminator="").writerow(typed)
    return line.getvalue()


def _end(value: Any) -> float | None:
    """A number, or a formula of numbers and pi."""
    if value is None or str(value).strip().lstrip("+-") in ("", "inf"):
        return None
    (tree, *_), one = syntax.trees(str(value)), torch.ones((), dtype=torch.float64)
    if {*syntax.names(tree)} - {"pi"} or syntax.averages(tree):
        raise InputError(f"The end of a range is a number, not {value!r}.")
    if not math.isfinite(number := float(syntax.build(tree)({"1": one, "pi": math.pi * one}))):
        raise InputError(f"The end of a range is a number, not {value!r}.")
    return number
