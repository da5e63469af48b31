"""Delimited text."""

import csv
import re
import warnings
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import pandas as pd

from snapsde.data.readers.sheet import HEAD_LINES, Sheet, Wanted, fold, header_rows, is_number
from snapsde.errors import InputError

DELIMITERS = "\t;|,"
"""In order of preference: a comma that splits the rows as well as another mark does is a decimal one."""
SPELLED = {"tab": "\t", r"\t": "\t", "space": r"\s+", " ": r"\s+"}
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "utf_16_le", "cp1252"]
"""Among more, a table's few letters cannot decide."""
PREVIEW = 200
WORD = r"[^\W\d_eE]|^[eE]"
"""A letter that is no exponent's."""


def sheets(path: Path, wanted: Wanted) -> list[Sheet]:
    from charset_normalizer import from_path

    found = from_path(path, cp_isolation=ENCODINGS, threshold=10, preemptive_behaviour=False)
    if not (text := next((own for own in found if own.encoding == "utf_8"), found.best())):  # None is valid by chance.
        raise InputError(f"{path} is not a table in UTF-8, UTF-16 or Windows text. Save it as CSV UTF-8.")
    encoding = text.encoding
    del found, text
    try:
        with path.open(encoding=encoding) as file:
            head = _uncommented([line.lstrip("\ufeff") for line in islice(file, HEAD_LINES + PREVIEW)])
        delimiter = SPELLED.get(wanted.sep, wanted.sep) if wanted.sep else _delimiter(head)
        rows = [_cells(line, delimiter) for line in head]
        top, skip, notes = header_rows(rows[: 2 * HEAD_LINES], wanted.time)
        header, body = rows[top], [row for row in rows[skip:] if any(row)]
        decimal = wanted.decimal or _decimal_mark([cell for row in body for cell in row])
        if body and all(len(row) == len(header) + 1 for row in body):
            # R leaves row names without a heading. After a number, a comma more may be a decimal one.
            named = len({row[0] for row in body}) == len(body) and not is_number(head[skip].partition(",")[0])
            if not any(row[-1].strip() for row in body):
                header = [*header, ""]
            elif delimiter != "," or named:
                header = ["", *header]
            else:
                raise InputError(
                    f"The rows of {path} do not match its header: each has one cell more. If the first is a row's "
                    "name, add a heading for it. If commas are decimal marks, save it with semicolons."
                )

        def rows_of(count: int | None) -> Sheet:
            with path.open(encoding=encoding) as file, warnings.catch_warnings(action="ignore"):
                warnings.simplefilter("error", pd.errors.ParserWarning)
                for _ in range(skip):
                    next(file)
                options = {"index_col": False, "skip_blank_lines": False, "skipinitialspace": True}
                table = pd.read_csv(
                    file,
                    sep=delimiter,
                    decimal=decimal,
                    thousands={",": ".", ".": ","}.get(wanted.decimal or ""),
                    names=range(len(header)),
                    dtype=dict.fromkeys(_codes(header, body, wanted), str),
                    nrows=count,
                    low_memory=False,
                    keep_default_na=False,
                    na_values=["", "NA", "NaN", "nan", "#N/A"],
                    **options,
                )  # type: ignore[call-overload]
            table = table.set_axis(header, axis=1).set_axis(table.index + skip + 1)
            return Sheet(table.dropna(how="all"), path.stem, "line", decimal, notes=notes)

        wanted.vet(rows_of(PREVIEW))
        return [rows_of(None)]
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        cause = re.sub(r"(?<=in line )\d+", lambda line: str(int(line[0]) + skip), str(error).strip())
        raise InputError(f"The rows of {path} do not match its header: {cause}") from error


def _codes(header: list[str], body: list[list[str]], wanted: Wanted) -> set[int]:
    """The places of the `labels` that have leading zeros."""
    padded = {i for row in body if wanted.labels for i, cell in enumerate(row) if re.fullmatch(r"0\d+", cell)}
    numeric = {*map(fold, (wanted.time, *(wanted.columns or ())))}
    return {i for i, name in enumerate(header) if i in padded and fold(name) not in numeric}


def _uncommented(lines: list[str]) -> list[str]:
    """NumPy's savetxt writes the header as the last of the comments above the numbers."""
    for k, (line, below) in enumerate(pairwise(lines)):
        if line.lstrip('"').startswith(("#", "% ")) and not below.startswith(("#", "%")):
            if any(map(is_number, re.split(r'[\s,;|"]', below))):
                lines[k] = re.sub(r'^("?)[#%]+ *', r"\1", line)
            break
    return lines


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(
            csv.reader([line.strip(" \n")], delimiter=delimiter if len(delimiter) == 1 else " ", skipinitialspace=True),
            [],
        )
    except csv.Error as error:
        raise InputError(f"The file is not a table: {error}.") from error


def _delimiter(lines: list[str]) -> str:
    """One that splits both the rows and some line of words. Failing that spaces do, or there is one column."""
    lines = [line for line in lines if line.strip()]
    for delimiter in DELIMITERS:
        rows = [_cells(line, delimiter) for line in lines]
        widths = Counter(len(row) > 1 for row in rows)
        if widths[True] >= max(widths[False], 1) and any(
            len(row) > 1 and re.search(WORD, "".join(row)) for row in rows
        ):
            return delimiter
    if lines and not re.search(WORD, "".join(lines)):
        raise InputError("The table has no header. Its first row must name the columns.")
    return r"\s+" if lines and len(lines[-1].split()) > 1 else "\t"


def _decimal_mark(cells: list[str]) -> str:
    commas = [
        found[1]
        for cell in cells
        if (found := re.fullmatch(r"[-+−]?([\d.]*\d,[\d.,]*\d)([eE][-+]?\d+)?", cell.strip()))
    ]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", number) for number in commas):
        raise InputError(
            f"{commas[0]} may have a decimal comma or a thousands comma. Give --decimal , or --decimal . to say."
        )
    return "," if any(re.fullmatch(r"[\d.]+,\d+", number) for number in commas) else "."
