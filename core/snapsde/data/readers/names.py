"""Times in the names of files, sheets and columns. A number is one only if a word beside it says so."""

import re
from collections.abc import Sequence

from snapsde.data.readers.clock import UNIT
from snapsde.errors import InputError

_NUMBER = r"\d+(?:[.,]\d+)?"
_BEFORE = "days?|d|weeks?|wk|months?|hours?|hrs?|t|tp|time|timepoint|frame|e|div"
_TIME = re.compile(
    rf"(?<![a-z])(?:{_BEFORE})[ _=]?[-+]?{_NUMBER}(?:[ _-]?(?:{UNIT})(?![a-z]|[ _=-]?\d)|(?:{UNIT})(?![a-z\d]))?"
    rf"|(?:(?<![^ _])-)?{_NUMBER}(?:[ _-](?:{UNIT})(?![a-z]|[ _=-]?\d)|(?:{UNIT})(?![a-z\d]))"
    rf"|^-?{_NUMBER}$",
    re.IGNORECASE,
)
_DATE = re.compile(r"(?<!\d)(?:\d{4}-\d\d-\d\d|\d\d[-.]\d\d[-.]\d{4}|(?:19|20)\d{6})(?!\d)")
_REPLICATE = re.compile(
    r"(?<![a-z])(r|rep|replicate|repeat|batch|plate|run|well|tube|part|exp|mouse|donor)[ _-]?([a-z]?\d+|[a-z])(?![a-z])"
    r"|(?<![a-z\d])\d+(?![a-z\d])",
    re.IGNORECASE,
)


def is_time(name: str) -> bool:
    return bool(_TIME.fullmatch(name))


def split(names: Sequence[str], dates: bool = True) -> list[tuple[str, str]] | None:
    """Each name's time and the rest of it, if just one time in them differs.

    They must hold as many numbers each, since 0p5h beside 2h, or 1h30min beside 1h, is not what it seems.
    """
    if len({len(re.findall(_NUMBER, name)) for name in names}) > 1:
        return None
    for pattern in (_TIME, _DATE)[: 1 + dates]:
        found = [[*pattern.finditer(name)] for name in names]
        if all(found) and len({*map(len, found)}) == 1:
            each = [*zip(*found, strict=True)]
            differing = [own for own in each if len({match[0].lower() for match in own}) > 1] or each
            parts = [(m[0], f"{m.string[: m.start()]}{m.string[m.end() :]}".strip(" _-.")) for m in differing[0]]
            return parts if len(differing) == 1 else None
    return None


def times(names: Sequence[str], apart: bool) -> list[tuple[str, str]]:
    """`split`, or why it cannot be trusted. Those of one time may differ only as replicates do, unless kept `apart`."""
    listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    if not (parts := split(names)):
        raise InputError(
            f"There is no time column, and the names {listed} do not tell the times, as day3 or 24h would. "
            "Give one for each, in that order: --times 0,1,3 (in Python, times=)."
        )
    kinds = dict[str, set[str]]()
    for label, rest in parts:
        kinds.setdefault(label.lower(), set()).add(re.sub(r"[\W_]", "", _REPLICATE.sub("", rest)).lower())
    if len(kinds) == 1:
        raise InputError(f"The names {listed} all give one time, {parts[0][0]}. Learning dynamics needs at least two.")
    for label in (label for label, own in kinds.items() if len(own) > 1 and not apart):
        alike = ", ".join(name for name, (own, _) in zip(names, parts, strict=True) if own.lower() == label)
        raise InputError(
            f"{alike} have the same time, and may be unlike populations. Give --condition file if they are, "
            "or --replicate file if they are repeats."
        )
    return parts
