"""Times as people write them: 3, `day 3`, `24h`, `1:30:00`, or dates."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd

from snapsde.data.readers.sheet import Sheet, fold
from snapsde.data.snapshots import MAX_FRAMES, MAX_SNAPSHOTS, Array
from snapsde.errors import InputError

SECONDS = {"milliseconds": 1e-3, "seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
SECONDS |= {"months": 2_629_800, "years": 31_557_600}
SINCE = "days since "
_SPELLINGS = (
    "ms msec",
    "s sec secs second",
    "min mins minute",
    "h hr hrs hour",
    "d day",
    "w wk wks week",
    "mo month",
    "yr yrs year",
)
_UNITS = {word: unit for unit, words in zip(SECONDS, _SPELLINGS, strict=True) for word in (unit, *words.split())}
_AFTER = re.compile(r"([hdw])(p[a-z])")
"""Hours, days or weeks after an event, as hpf and dpf are after fertilisation."""
UNIT = "|".join([*sorted(_UNITS, key=len, reverse=True), "[hdw]p[a-z]"])
_LABEL = re.compile(
    r"(?:([^\W\d_][^\d=:_-]*?)[ _=:-]?? *)??((?<![^\W\d])[-+]|)(\d+[.,]?\d*(?:e[-+]?\d+)?|\.\d+)[ _-]?([^\W\d_]*)\.?"
)
_SPAN = re.compile(r"(\d+ days?,? )?\d+:\d\d:\d\d(\.\d+)?")
_DATE = re.compile(r"\d+([-/.])\w+\1\d+|\b(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\b")
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_DOUBTFUL = {"%y%m%d": 6, "%Y%m": 6, "%d%m%Y": 8, "%m%d%Y": 8}


def times(sheet: Sheet, values: pd.Series) -> tuple[Array, str]:
    """Each row's time, and the unit of those, if the column names one."""
    codes, known = pd.factorize(values)
    sheet.check(values, codes >= 0, "is no time")
    if len(known) > (
        limit := MAX_FRAMES if known.dtype.kind in "iufmM" else 40 * MAX_SNAPSHOTS
    ):  # Text is slow to read.
        raise InputError(f"Column {values.name!r} has {len(known):,} different times and the limit is {limit:,}.")
    found, unit = sheet.parsed(pd.Series(known)), ""
    if known.dtype.kind in "mM" or not np.isfinite(found).all():
        found, unit = _read([fold(str(label)).replace("−", "-") for label in known], f"Column {values.name!r}")
    elif len(found) <= MAX_SNAPSHOTS and found.min() > 1e5 and not (found % 1).any():
        found, unit = _compact(found, f"Column {values.name!r}")
    sheet.check(
        values,
        np.isfinite(found)[codes],
        "is not a time such as 3, 'day 3', '24h' or 2024-03-01, in the style of the rest",
    )
    return found[codes], unit


def converted(when: Array, unit: str, wanted: str) -> Array:
    """Between two of the units that `times` gives. A time with no unit stays as it is."""
    if unit in SECONDS and wanted in SECONDS:
        return when * SECONDS[unit] / SECONDS[wanted]
    if unit.startswith(SINCE) and wanted.startswith(SINCE):
        ours, theirs = (pd.Timestamp(each.removeprefix(SINCE)) for each in (unit, wanted))
        return when + (ours - theirs) / pd.Timedelta(days=1)
    return when


def typed(text: str, unit: str) -> float:
    """A time that is asked about, in a fit's `unit`: a number, or a label that has a unit too, such as d6."""
    with suppress(ValueError):
        return float(text)
    when, own = _read([fold(text)], "The time")
    if np.isfinite(when[0]) and ({own, unit} <= SECONDS.keys() or (own.startswith(SINCE) and unit.startswith(SINCE))):
        return float(converted(when, own, unit)[0])
    raise InputError(f"Expected times such as 2,5{f', in {unit}' * bool(unit)}, and {text!r} is no number.")


def _compact(numbers: Array, where: str) -> tuple[Array, str]:
    """Whole numbers that may be dates, such as 20240131. Only an order that begins with the whole year is safe."""
    texts = pd.Index([f"{number:.0f}" for number in numbers])

    def dates(form: str, width: int) -> pd.DatetimeIndex | None:
        found = pd.to_datetime(texts.str.zfill(width), format=form, errors="coerce")
        return found if ((found.year > 1970) & (found.year < 2100) & (texts.str.len() <= width)).all() else None

    if (width := len(texts[0])) in _COMPACT and (moments := dates(_COMPACT[width], width)) is not None:
        return _since_the_first(moments)
    for form, width in _DOUBTFUL.items():
        if (moments := dates(form, width)) is not None:
            steps = moments.year * 12 + moments.month if form == "%Y%m" else _since_the_first(moments)[0]
            if np.ptp(numbers - steps):
                raise InputError(
                    f"{where} has {texts[0]} and {texts[-1]}, which may be dates. Write them as 2024-03-01, or if they "
                    f"are plain numbers, as t={texts[0]}."
                )
    return numbers, ""


def _since_the_first(moments: pd.DatetimeIndex) -> tuple[Array, str]:
    first = str(moments.min().tz_localize(None)).removesuffix(" 00:00:00")
    return ((moments - moments.min()) / pd.Timedelta(days=1)).to_numpy(), SINCE + first


def _signed(labels: list[str], where: str) -> list[str]:
    """A hyphen after a word is a minus in D-1 beside D0, and only a space in day-1 beside day-3."""
    joints = {label: found[1] for label in labels if (found := re.match(r"[^\W\d_]+([-+ _=:]*)\.?\d", label))}
    kinds = {*joints.values()}
    if kinds == {"-"}:
        return labels
    if "-" not in kinds or kinds <= {"-", "", "+"}:
        return [
            re.sub("([-+])", r" \1", label, count=1) if joints.get(label) in ("-", "+") else label for label in labels
        ]
    label = next(label for label, joint in joints.items() if joint == "-")
    raise InputError(
        f"{where} has {label!r}, whose hyphen may be a minus sign. Write it as {label.replace('-', ' -', 1)!r} if it "
        f"is, and otherwise as {label.replace('-', ' ', 1)!r}."
    )


def _read(labels: list[str], where: str) -> tuple[Array, str]:
    """NaN for a label that is no time."""
    if any(map(_DATE.search, labels)):
        return _since_the_first(_dates(labels, where))
    if any(map(_SPAN.fullmatch, labels)):
        spans = pd.to_timedelta([label if _SPAN.fullmatch(label) else "" for label in labels], errors="coerce")
        seconds = spans.total_seconds().to_numpy()
        unit = next((unit for unit in ("days", "hours", "minutes") if not (seconds % SECONDS[unit]).any()), "seconds")
        return seconds / SECONDS[unit], unit
    matches = [_LABEL.fullmatch(label) for label in _signed(labels, where)]
    values = np.array([float(found[2] + found[3].replace(",", ".")) if found else np.nan for found in matches])
    words = [[word.strip() for word in (found[1], found[4]) if word] if found else [] for found in matches]
    events = {after[2] for each in words for word in each if (after := _AFTER.fullmatch(word))}
    if len(events) == 1:
        words = [[word[0] if _AFTER.fullmatch(word) else word for word in each] for each in words]
    styles = [next((_UNITS[word] for word in each[::-1] if word in _UNITS), " ".join(each)) for each in words]
    used = {
        style for style, value in zip(styles, values, strict=True) if np.isfinite(value) and (style in SECONDS or value)
    }
    if len(used) <= 1:
        return values, "".join(used & SECONDS.keys())
    if not used <= SECONDS.keys():
        shown = ", ".join(repr(labels[styles.index(style)]) for style in sorted(used))
        raise InputError(f"{where} mixes times such as {shown}. Write them all in one way.")
    unit = max(
        used, key=lambda unit: (len({v for v, s in zip(values, styles, strict=True) if s == unit}), SECONDS[unit])
    )
    unit = min(used, key=SECONDS.__getitem__) if events else unit
    return values * [SECONDS.get(style, 0) for style in styles] / SECONDS[unit], unit


def _dates(labels: list[str], where: str) -> pd.DatetimeIndex:
    """Day and month may come in either order, if only one order suits them all."""
    labels, readings = [label.upper() for label in labels], []
    numeric = [re.match(r"(\d\d?)([-/.])(\d\d?)\2\d+", label) for label in labels]
    fields = [(int(found[1]), int(found[3])) for found in numeric if found]
    for day_first in (False, True) if fields else (False,):
        if all(pair[day_first] <= 12 for pair in fields):
            with warnings.catch_warnings(action="ignore"), suppress(ValueError):
                dated = [label if _DATE.search(label.lower()) else "" for label in labels]
                moments = [
                    pd.to_datetime(label, dayfirst=day_first and bool(own), errors="coerce", utc=True)
                    for label, own in zip(dated, numeric, strict=True)
                ]
                readings.append(pd.DatetimeIndex(moments))
    if not readings or not readings[0].equals(readings[-1]):
        shown = next((label for label, own in zip(labels, numeric, strict=True) if own and own[1] != own[3]), labels[0])
        raise InputError(
            f"{where} has dates such as {shown}, whose day may come first or second. Write them as 2024-03-01."
        )
    return readings[0]
