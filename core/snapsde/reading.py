"""Snapshots from a long table: one row for each particle and time."""

import csv
import logging
import re
import warnings
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from snapsde.errors import InputError, unknown
from snapsde.snapshots import MAX_SNAPSHOTS, Array, Snapshots

log = logging.getLogger("snapsde")

DELIMITERS = ",;\t|"
HEAD_LINES = 50
"""The header must be among the first this many lines."""
_IDENTIFIER = re.compile(r"(.*[ _.])?(id|index|idx|row|barcode|label|cluster|batch|replicate)|#|no\.?", re.IGNORECASE)


def read(
    source: str | Path | pd.DataFrame, time: str = "time", columns: Sequence[str] | None = None, id: str | None = None
) -> Snapshots:
    """Reads delimited UTF-8 text, or a DataFrame. By default every column but the time is a coordinate.

    The column `id` labels particles that were followed. Names match without regard to letter case and outer spaces.
    """
    table, decimal = (source, ".") if isinstance(source, pd.DataFrame) else _table(Path(source).expanduser(), time)
    names = [str(name).strip() for name in table.columns]
    table = table.set_axis(range(len(names)), axis=1).dropna(how="all")
    if table.empty:
        raise InputError("The table has no rows of data.")
    clock = _find(time, names, "Name the time column with --time (in Python, time=).")
    label = None if id is None else _find(id, names)
    if columns is None:
        chosen = [i for i, name in enumerate(names) if i not in (clock, label) and _is_coordinate(name, table[i])]
    else:
        chosen = [_find(name, names) for name in ([columns] if isinstance(columns, str) else columns)]
    if not chosen or clock in chosen or label in chosen:
        raise InputError(f"Choose at least one coordinate, besides any time or id, from: {', '.join(names)}.")

    row = "row" if isinstance(source, pd.DataFrame) else "line"
    when = _numbers(table[clock], names[clock], row, decimal)
    points = np.column_stack([_numbers(table[i], names[i], row, decimal) for i in chosen])
    times, counts = np.unique(when, return_counts=True)
    if len(times) > MAX_SNAPSHOTS:
        raise InputError(
            f"Column {names[clock]!r} has {len(times):,} different times and the limit is {MAX_SNAPSHOTS}."
        )
    order, cuts, ids = np.argsort(when, kind="stable"), counts.cumsum()[:-1], None
    if label is not None:
        if (blank := table[label].isna()).any():
            raise InputError(f"The id in {row} {table.index[blank][0]} has no value.")
        ids = np.split(table[label].astype(str).str.strip().to_numpy(object)[order], cuts)
    return Snapshots(times, np.split(points[order], cuts), [names[i] for i in chosen], ids=ids)


def to_table(data: Snapshots) -> pd.DataFrame:
    """The table that `read` turns into `data`."""
    table = pd.DataFrame(np.concatenate(data.clouds), columns=list(data.columns))
    table.insert(0, "time", np.repeat(data.times, data.counts))
    if data.labelled:
        table.insert(1, "id", np.concatenate(data.ids))
    return table


def _table(path: Path, time: str) -> tuple[pd.DataFrame, str]:
    """The file's cells under its header, indexed by line number, and its decimal mark."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = list(islice(file, HEAD_LINES))
        skip, delimiter, header = _header(head, time)
        decimal = "." if delimiter == "," else _decimal_mark(head[skip + 1 :])
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(
                path,
                sep=delimiter,
                decimal=decimal,
                skiprows=skip + 1,
                names=range(len(header)),
                index_col=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save the table as CSV UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise InputError(f"The rows of {path} do not match its header: {str(error).strip()}") from error
    return table.set_axis(header, axis=1).set_axis(table.index + skip + 2), decimal


def _header(lines: list[str], time: str) -> tuple[int, str, list[str]]:
    """The first line that names the time column (failing that, that has two cells), its delimiter and its cells."""
    splits = [
        (number, delimiter, cells)
        for number, line in enumerate(lines)
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True)
        if sum(map(bool, cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))) > 1
    ]
    if not splits:
        raise InputError("The file is not a table. It needs a header, and columns split by commas, semicolons or tabs.")
    return next((split for split in splits if _fold(time) in map(_fold, split[2])), splits[0])


def _decimal_mark(lines: list[str]) -> str:
    commas = re.findall(r"[\d.]*\d,[\d.,]*\d", "".join(lines))
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", number) for number in commas):
        raise InputError(f"{commas[0]} may have a decimal comma or a thousands comma. Save it with decimal points.")
    return "," if any(re.fullmatch(r"[\d.]+,\d+", number) for number in commas) else "."


def _fold(name: str) -> str:
    return name.strip().casefold()


def _find(name: str, names: list[str], advice: str = "") -> int:
    found = [i for i, other in enumerate(names) if other == name] or [
        i for i, other in enumerate(names) if _fold(other) == _fold(name)
    ]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are named {name!r}. Give them different names.")
    if not found:
        raise InputError(f"{unknown('column', name, names)} {advice}".strip())
    return found[0]


def _is_coordinate(name: str, values: pd.Series) -> bool:
    """For a column that the user did not choose. Row numbers and labels must not become coordinates by default."""
    if not name or name.startswith("Unnamed: "):
        if values.notna().any():
            log.warning("Left out a column with no name, taking it for an index.")
        return False
    numeric = pd.api.types.is_numeric_dtype(values)
    if not numeric and values.dropna().astype(str).str.match(r"[^\W\d]").all():
        log.warning("Left out the column %r, which holds text.", name)
        return False
    if _IDENTIFIER.fullmatch(name) or (numeric and (values.astype(float).diff() == 1).mean() > 0.8):
        raise InputError(
            f"Column {name!r} seems to hold labels or row numbers. Choose the coordinates with --columns "
            "(in Python, columns=)."
        )
    return True


def _numbers(values: pd.Series, name: str, row: str, decimal: str) -> Array:
    if values.dtype.kind in "mM":
        raise InputError(f"Column {name!r} holds dates or durations. Convert them to numbers, such as days.")
    cells = values
    if not pd.api.types.is_numeric_dtype(values):  # Beside decimal commas a point is ambiguous, so it must not parse.
        cells = values.astype(str).str.translate(str.maketrans("−.,", "-?." if decimal == "," else "-.,"))
    converted = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if len(bad := np.flatnonzero(~np.isfinite(converted))):
        cell = values.iloc[bad[0]]
        what = "has no value" if pd.isna(cell) else f"has {str(cell)[:40]!r}, which is not a finite number"
        raise InputError(
            f"Column {name!r}, {row} {values.index[bad[0]]}, {what}"
            + f" ({len(bad):,} such cells)" * (len(bad) > 1)
            + "."
        )
    return converted
