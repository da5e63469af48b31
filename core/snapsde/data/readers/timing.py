"""Where each row's time comes from: a column, the name of its file or sheet, `--times`, or its column's heading."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from snapsde.data.readers import clock, coordinates, names
from snapsde.data.readers.sheet import Sheet, Wanted, find, fold
from snapsde.data.snapshots import Array
from snapsde.errors import InputError

FILE = "file"
"""For --replicate and --condition, a column that holds each file's name, less its time."""
COLUMN = "column"
"""As --times, it says that the time column counts, whatever the names are."""
ADVICE = "Name the time column with --time (in Python, time=)."


def timed(sheets: list[Sheet], wanted: Wanted, given: Sequence[float | str] | None) -> tuple[list[Sheet], Array, str]:
    """The sheets, each row's time, and the unit. They are read together, so that they share that and a first date."""
    time, labels, by_column = wanted.time, [sheet.name for sheet in sheets], list(given or ()) == [COLUMN]
    has, asked = [sheet.has(time) for sheet in sheets], FILE in map(fold, wanted.roles)
    parts = names.split(labels, dates=False) if sheets[1:] else None
    if given is not None and not by_column:
        if len(given) != len(sheets) or has == [True]:
            cause = f"a column {time!r}" if has == [True] else f"{len(sheets)} file(s), sheet(s) or array(s)"
            raise InputError(f"--times gives {len(given)} time(s), one for each file, and the data have {cause}.")
        sheets = [_without(sheet, time) if own else sheet for sheet, own in zip(sheets, has, strict=True)]
    elif any(has) or len(sheets) == 1:
        sheets, given = sheets if any(has) else [_long(sheets[0], wanted)], None
    else:
        parts = names.times(labels, asked)
        given = [label for label, _ in parts]
    if asked:
        rests = [rest for _, rest in parts] if parts else labels
        each = zip(sheets, rests, strict=True)
        sheets = [
            own if own.has(FILE) else replace(own, cells=own.cells.assign(**{FILE: rest or "-"})) for own, rest in each
        ]
    counts = [len(sheet.cells) for sheet in sheets]
    if given is None or by_column:
        columns = [sheet.column(time, ADVICE) for sheet in sheets]
        if parts and not by_column:
            _check_clock(sheets, columns, [label for label, _ in parts])
        return sheets, *clock.times(sheets[0], pd.concat(columns) if columns[1:] else columns[0])
    when, unit = clock.times(
        replace(sheets[0], row="from the name", decimal="."), pd.Series([*given], labels, name=time)
    )
    if len({*when}) < len(when) and not asked:
        note = "Files of the same time were pooled. To count their variation, give --replicate file."
        sheets = [replace(sheets[0], notes=(*sheets[0].notes, note)), *sheets[1:]]
    return sheets, np.repeat(when, counts), unit


def _without(sheet: Sheet, time: str) -> Sheet:
    kept = np.arange(len(sheet.names)) != (place := find(time, sheet.names))
    note = f"The column {sheet.names[place]!r} was left out, since --times gives the times."
    return replace(sheet, cells=sheet.cells.loc[:, kept], notes=(*sheet.notes, note))


def _check_clock(sheets: list[Sheet], columns: list[pd.Series], labels: list[str]) -> None:
    """A column that runs over the same values in files of different times may be an instrument's own clock."""
    each = [sheet.parsed(column) for sheet, column in zip(sheets, columns, strict=True) if len(column)]
    if len({*labels}) > 1 and max(own.min() for own in each) < min(own.max() for own in each):
        raise InputError(
            f"The names give the times {', '.join(labels)}, but each file has a column {columns[0].name!r} that varies "
            f"within it. If that is the instrument's clock, give --times {','.join(labels)}. If it is the time, give "
            f"--times {COLUMN}."
        )


def _long(sheet: Sheet, wanted: Wanted) -> Sheet:
    """A table with a column for each time, such as 0min and 4min, as one with a row for each value. Any other stays."""
    roles = [find(name, sheet.names) for name in wanted.roles if sheet.has(name)]
    places = [] if sheet.matrix is not None else coordinates.candidates(sheet, roles)[0]
    if wanted.columns or len(places) < 2 or not all(names.is_time(sheet.names[i]) for i in places):
        return sheet
    parts = []
    for i in places:
        rows = sheet.at(i).notna().to_numpy()
        parts.append(
            sheet.cells.iloc[rows, roles].assign(**{wanted.time: sheet.names[i]}, x=sheet.numbers(sheet.at(i)[rows]))
        )
    return replace(sheet, cells=pd.concat(parts), notes=(*sheet.notes, "Each column is one time's snapshot of x."))
