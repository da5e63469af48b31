"""The error for input that a user can correct, and warnings that are given once."""

import logging
import math
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from numbers import Real
from typing import Any, NoReturn

MOST_LISTED = 60


class ReadOnly[Value](dict[str, Value]):
    """A result's numbers by name. Setting one could change nothing in the result, so it is refused."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A fit's values cannot be set. To hold a parameter, write its number in the formula and fit again. "
            "For a copy to change, use dict(...)."
        )

    __setitem__ = __ior__ = update = setdefault = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class InputError(ValueError):
    """Bad data, a bad model or a bad option. The message names the cause."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one if any is near."""
    choices = list(choices)
    near = get_close_matches(str(name), choices, n=1)
    listed = ", ".join(choices[:MOST_LISTED]) + ", ..." * (len(choices) > MOST_LISTED)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {listed or '(none)'}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def own_class(name: str, base: type) -> Any:
    """The subclass of `base` that `module:Class` names. It imports nothing, because a name may come from a file."""
    module, _, wanted = name.partition(":")
    if module not in sys.modules:
        raise InputError(f"{name} needs the module {module}. Import it, or give its file to --module or modules.")
    members = vars(sys.modules[module]).items()
    found = {key: kind for key, kind in members if isinstance(kind, type) and issubclass(kind, base) and kind != base}
    if wanted not in found:
        raise unknown(f"{base.__name__} in {module},", wanted, found)
    return found[wanted]


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most or math.isinf(value):
        limits = f", at least {least:g}" * (least > -math.inf) + f", at most {most:g}" * (most < math.inf)
        raise InputError(f"{name} must be a number{limits}, not {value!r}.")
    return float(value)


def whole(name: str, value: object, least: int, most: float = 2**53) -> int:
    """`value` as an int within limits. Whole floats count, because people type `1e5`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most or float(value) % 1:
        limits = f"from {least:,} to {most:,.0f}" if most < 2**53 else f"of at least {least:,}"
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(float(value))


@cache
def say_once(warning: str) -> None:
    logging.getLogger("snapsde").warning(warning)
