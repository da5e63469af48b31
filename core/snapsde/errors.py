"""The error for input that a user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real


class InputError(ValueError):
    """Bad data, a bad model or a bad option. The message names the cause."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one if any is near."""
    choices = list(choices)
    near = get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(choices) or '(none)'}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def whole(name: str, value: object, least: int, most: float = 2**53) -> int:
    """`value` as an int within limits. Whole floats count, because people type `1e5`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most or float(value) % 1:
        limits = f"from {least:,} to {most:,.0f}" if most < 2**53 else f"of at least {least:,}"
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(float(value))
