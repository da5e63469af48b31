"""A table of any format, before it is known which columns mean what."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from snapsde.data.snapshots import Array
from snapsde.errors import InputError, unknown

HEAD_LINES = 50
"""The header must be among the first this many lines."""
MAX_VALUES = 2 * 10**9
"""Rows × columns, or the stored entries of a sparse matrix."""
MOST_HEADINGS = 4
_UNIT = re.compile(r"[(\[].*[)\]]|a\.u\.?|[ar]f?u", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    """What a reader must know to find the data. `part` is a sheet, an array, or a key of `obsm` or `layers`.

    `roles` are the other columns that were named. `vet` sees a file's first rows, to refuse a large one at once.
    With `labels`, the remaining columns are copied out again, so a code such as 007 must stay text.
    """

    time: str
    part: str | None
    columns: Sequence[str] | None
    reduced: bool
    vet: Callable[["Sheet"], object]
    roles: Sequence[str] = ()
    sep: str | None = None
    decimal: str | None = None
    labels: bool = False


@dataclass(frozen=True, eq=False)
class Sheet:
    """`cells` are indexed as a user would find them, by the `row` of that number. Columns' names may repeat.

    If there is a `matrix`, dense or sparse, it holds the coordinates, and `variables` name its columns. `name` is the
    file's or the sheet's, which may tell its time. `key` is the part of an AnnData that the matrix is.
    """

    cells: pd.DataFrame
    name: str = ""
    row: str = "row"
    decimal: str = "."
    matrix: Any = None
    variables: tuple[str, ...] = ()
    key: str | None = None
    notes: tuple[str, ...] = ()
    embedding: tuple[str, Array] | None = None
    """The name of a picture that the user made of the rows, and their places (n, 2) in it."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names for its columns, folded."""

    def __post_init__(self) -> None:
        """A column that repeats an earlier one, name and all, is dropped: pandas writes an index twice."""
        cells, names = self.cells, [str(name).strip() for name in self.cells.columns]
        if len({*names}) < len(names):
            firsts = [*map(names.index, names)]
            kept = [i == k or not cells.iloc[:, i].equals(cells.iloc[:, k]) for i, k in enumerate(firsts)]
            object.__setattr__(self, "cells", cells.loc[:, kept])

    @cached_property
    def names(self) -> list[str]:
        return [str(name).strip() for name in self.cells.columns]

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.names)

    def column(self, name: str, advice: str = "") -> pd.Series:
        return self.at(find(name, self.names, advice))

    def at(self, i: int) -> pd.Series:
        return self.cells.iloc[:, i].rename(self.names[i])

    def parsed(self, values: pd.Series) -> Array:
        """NaN where a cell is no number."""
        if not pd.api.types.is_numeric_dtype(values):  # Beside decimal commas a point is ambiguous, so it must fail.
            marks = "-?." if self.decimal == "," else "-.,"
            values = values.astype(str).str.strip().str.translate(str.maketrans("−.,", marks))
        return pd.to_numeric(values, errors="coerce").to_numpy(np.float64, na_value=np.nan)

    def numbers(self, values: pd.Series) -> Array:
        if values.dtype.kind in "mMc":
            raise InputError(f"Column {values.name!r} holds {values.dtype} values. Convert them to real numbers.")
        good = np.isfinite(found := self.parsed(values))
        marked = self.row == "line" and not good.all() and is_number(str(values.iloc[good.argmin()]))
        self.check(values, good, "needs --decimal to say which mark is which" if marked else "is not a finite number")
        return found

    def labels(self, values: pd.Series) -> np.ndarray:
        codes, known = pd.factorize(values)
        text = np.array([*(str(label).strip().removesuffix(".0") for label in known), ""], object)[codes]
        self.check(values, text != "", "is no label")
        return text

    def check(self, values: pd.Series, good: np.ndarray, fault: str) -> None:
        if len(bad := np.flatnonzero(~good)):
            cell = values.iloc[bad[0]]
            what = "has no value" if pd.isna(cell) else f"has {str(cell)[:40]!r}, which {fault}"
            more = f" ({len(bad):,} such cells)" * (len(bad) > 1)
            raise InputError(f"Column {values.name!r}, {self.row} {values.index[int(bad[0])]}, {what}{more}.")


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def find(name: str, names: Sequence[str], advice: str = "") -> int:
    """Letter case and spaces count only where they tell two columns apart."""
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if fold(other) == fold(name)]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are named {name!r}. Give them different names.")
    if not found:
        raise InputError(f"{unknown('column', name, names)} {advice}".strip())
    return found[0]


def header_rows(rows: Sequence[Sequence[str]], time: str) -> tuple[int, int, tuple[str, ...]]:
    """The places of the header and of the first row of data, and a note on any further headings between them.

    The header is the row that names the time column. With none, it is among the rows of words just above the numbers.
    """
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    numeric = [any(map(is_number, row)) for row in filled]
    usual = np.median([len(row) for row in filled if row] or [0])
    wide = [i for i, row in enumerate(filled) if len(row) > usual / 2 and not row[0].startswith("# ")]
    named = (
        i
        for i, row in enumerate(filled)
        if len(row) > 1 and fold(time) in map(fold, row)
        if len(row) >= usual - 1 and not (len(row) < usual and any(cell[0].isdigit() for cell in row))
    )
    if (top := next(named, None)) is None:
        data = next((i for i in wide if numeric[i]), len(rows))
        if not (above := [i for i in wide if i < data]):
            raise InputError("The file is not a table with a header. Its first row must name the columns.")
        full = [i for i in above[-MOST_HEADINGS:] if len({*filled[i]}) >= usual > 2]
        top = [*full, *(i for i in above[::-1] if not any(map(_UNIT.fullmatch, filled[i]))), above[-1]][0]
    first = next((i for i in range(top + 1, min(top + 1 + MOST_HEADINGS, len(rows))) if numeric[i]), top + 1)
    skipped = [", ".join(row) for row in filled[top + 1 : first] if row]
    return top, first, tuple(f"The row {text[:60]!r} was left out, as a heading." for text in skipped)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell.strip()))


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(f"The data have {values:,} values and the limit is {MAX_VALUES:,}.")
