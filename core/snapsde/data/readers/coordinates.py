"""Which columns are coordinates, where the user did not say. Labels and row numbers must never become some."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from snapsde.data.readers.sheet import Sheet, find
from snapsde.data.snapshots import Array
from snapsde.errors import InputError

FEW = 30
"""Whole numbers with at most this many values, beside measurements with fractions, may be codes."""
DEPENDENT = 1e-4
"""The share of their variance that columns leave in some direction if one is a sum of the rest, but for rounding."""
TRACKERS = {
    "trackpy": ("x y z", "x y mass ecc", "x y mass raw_mass", "x y mass size", "x y mass frame"),
    "TrackMate": ("POSITION_X POSITION_Y POSITION_Z", "POSITION_X POSITION_Y"),
}
"""Each one's positions, and then the sets of columns by which its table is known."""
_INDEX = re.compile(r"|Unnamed: \d+|\.\.\.\d+|__index_level_\d+__")
_LABEL = re.compile(
    r"(.*[ _.])?(id|index|idx|row|barcode|label|cluster|batch|rep|replicate|plate|well|sample|donor|condition|leiden|"
    r"louvain|cellid|track|particle)s?|cell([ _.]?(type|number|no))?|#|no\.?",
    re.IGNORECASE,
)
_QUANTITY = re.compile(r"[^\w\s]?\s*[-+−]?\d[\d.,' ]*([eE][-+]?\d+)?\s*\D{0,5}")


def candidates(sheet: Sheet, others: Sequence[int]) -> tuple[list[int], list[str]]:
    """The columns that hold numbers, and a note on each of the rest. Of a tracker's table, they are its positions."""
    if found := _positions(sheet, others):
        return found
    chosen, notes = [], []
    for i in (i for i in range(len(sheet.names)) if i not in others):
        values = sheet.at(i)
        if _INDEX.fullmatch(sheet.names[i]):
            notes += ["A column with no name was left out, as an index."] * bool(values.notna().any())
        elif _holds_numbers(values):
            chosen.append(i)
        else:
            notes.append(f"The column {sheet.names[i]!r} was left out, as it holds no numbers.")
    return chosen, notes


def _positions(sheet: Sheet, others: Sequence[int]) -> tuple[list[int], list[str]] | None:
    """A flat film's z is left out."""
    for tracker, (axes, *marks) in TRACKERS.items():
        if any(all(map(sheet.has, names.split())) for names in marks):
            places = [
                i for i in (find(axis, sheet.names) for axis in axes.split() if sheet.has(axis)) if i not in others
            ]
            chosen = [i for i in places if sheet.at(i).nunique() > 1] or places
            left = [
                name for i, name in enumerate(sheet.names) if i not in (*chosen, *others) and not _INDEX.fullmatch(name)
            ]
            note = f"This is a table from {tracker}, so the coordinates are its positions. Left out: {', '.join(left)}."
            return chosen, [note] * bool(left)
    return None


def _holds_numbers(values: pd.Series) -> bool:
    """Even if some cells are wrong: those get their own error."""
    if values.dtype.kind in "bmM" or not values.notna().any():
        return False
    if pd.api.types.is_numeric_dtype(values):
        return True
    some = values.dropna().head(1000).astype(str).str.strip()
    return bool(some.str.fullmatch(_QUANTITY.pattern).mean() >= 0.2)


def check_independent(names: Sequence[str], points: Any, when: Array) -> None:
    """Refuses a column that is a sum of others, which leaves the noise no room. Each snapshot's mean is taken out."""
    step = 1 + len(when) // 20_000
    x = pd.DataFrame(points[::step].toarray() if hasattr(points, "toarray") else points[::step])
    groups = x.groupby(when[::step])
    x = (x - groups.transform("mean")).loc[:, lambda table: table.std() > 1e-9 * x.abs().max()]
    if x.shape[1] < 2 or len(x) - groups.ngroups < 2 * x.shape[1] + 20:
        return
    variances, axes = np.linalg.eigh(x.corr())
    if variances[0] < DEPENDENT:
        *others, last = x.columns[abs(axes[:, 0]) > 0.02 * abs(axes[:, 0]).max()].astype(int).tolist()
        slopes = np.linalg.lstsq(x[others].to_numpy(), x[last].to_numpy(), rcond=None)[0]
        terms = " + ".join(f"{slope:.3g}*{names[i]}" for i, slope in zip(others, slopes, strict=True))
        terms = re.sub(r"(?<![\d.])1\*", "", terms).replace("+ -", "- ")
        raise InputError(
            f"In each snapshot {names[last]} = {terms}, but for a constant, so it adds nothing and leaves "
            "the noise no room. Leave one of them out with --columns (in Python, columns=)."
        )


def check(names: Sequence[str], points: Array, when: Array) -> None:
    """Refuses a column that may be something other than a measurement."""
    points, when = points[:100_000], when[:100_000]
    whole = (points == points.round()).all(0)
    for name, values, integral in zip(names, points.T, whole, strict=True):
        pairs, kinds = len(pd.DataFrame({"t": when, "x": values}).drop_duplicates()), len(pd.unique(values))
        many = len(values) >= 4 * len(pd.unique(when)) + 2
        counting = many and (np.diff(values) == 1).mean() > 0.8
        unique = len(values) > FEW and pairs == len(values) and (np.ptp(values) < 2 * kinds or not whole.all())
        if re.fullmatch(r"(?i)weights?", name):
            doubt = "weights. Name it with --weight, or choose"
        elif _LABEL.fullmatch(name) or (integral and (counting or unique)):
            doubt = "labels or row numbers. Choose"
        elif integral and not whole.all() and 1 < kinds <= min(FEW, len(values) / 4):
            doubt = f"labels: it has only {kinds} whole numbers. Choose"
        elif many and len(names) > 1 and 1 < kinds <= pairs == len(pd.unique(when)):
            doubt = "another time, or a condition: it has one value in each snapshot. Choose"
        else:
            continue
        raise InputError(f"Column {name!r} seems to hold {doubt} the coordinates with --columns (in Python, columns=).")
