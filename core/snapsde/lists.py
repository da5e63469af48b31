"""Lists as they are typed in an option."""

import csv

from snapsde.errors import InputError


def items(text: str) -> list[str]:
    """Split by commas. An item that has one goes in double quotes."""
    return [item.strip() for item in next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])]


def number(text: str, form: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"Expected {form}, and {text!r} is no number.") from None


def assignments(pairs: list[str]) -> dict[str, float]:
    return {name.strip(): number(value, "name=number") for name, _, value in (pair.rpartition("=") for pair in pairs)}


def limits(pairs: list[str]) -> dict[str, tuple[float | None, float | None]]:
    found, form = {}, "name=low:high, as in a=0:10 or b=0:"
    for name, _, ends in (pair.rpartition("=") for pair in pairs):
        if ends.count(":") != 1:
            raise InputError(f"Expected {form}, not {ends!r}.")
        low, high = (number(end, form) if end.strip() else None for end in ends.split(":"))
        found[name.strip()] = low, high
    return found
