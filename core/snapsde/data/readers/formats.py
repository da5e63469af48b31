"""Each kind of file or object, as sheets. Libraries that only one format needs are imported for that format."""

import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snapsde.data import embeddings
from snapsde.data.readers import text
from snapsde.data.readers.sheet import HEAD_LINES, Sheet, check_size, fold, header_row
from snapsde.data.snapshots import MAX_DIMENSION, unnamed
from snapsde.errors import InputError, unknown

MAX_BYTES = 2**34
"""Of a file, once it is unpacked."""


@dataclass(frozen=True)
class Wanted:
    """What a reader must know to find the data. `part` is a workbook's sheet, or a key of `obsm` or `layers`."""

    time: str
    part: str | None
    columns: Sequence[str] | None
    reduced: bool
    vet: Callable[[Sheet], object]


def sheets(source: Any, wanted: Wanted) -> list[Sheet]:
    if isinstance(source, pd.DataFrame):
        return [_frame(source)]
    if hasattr(source, "obsm"):
        return [_anndata(source, wanted)]
    if not isinstance(source, str | Path):
        raise InputError(f"The data must be a file's path, a DataFrame or an AnnData, not {type(source).__name__}.")
    path = Path(source).expanduser()
    try:
        with path.open("rb") as file:  # Any extension may hold text, so a file's first bytes tell its format.
            start = file.read(4)
        _check_bytes(path.stat().st_size)
        if start not in _FORMATS:
            return [text.sheet(path, wanted.time, wanted.vet)]
        with warnings.catch_warnings(action="ignore"):
            found = _FORMATS[start](path, wanted)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    return [replace(found[0], name=path.stem)] if len(found) == 1 else found


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"The file holds {size / 2**30:,.1f} GiB and the limit is {MAX_BYTES >> 30} GiB.")


def _frame(table: pd.DataFrame) -> Sheet:
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    return Sheet((table.reset_index(named) if named else table).dropna(how="all"))


def _parquet(path: Path, wanted: Wanted) -> list[Sheet]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path)
    check_size(file.metadata.num_rows * file.metadata.num_columns)
    for batch in file.iter_batches(text.PREVIEW):
        wanted.vet(_frame(batch.to_pandas()))
        break
    return [_frame(pd.read_parquet(path))]


def _archive(path: Path, wanted: Wanted) -> list[Sheet]:
    with zipfile.ZipFile(path) as archive:
        _check_bytes(sum(member.file_size for member in archive.infolist()))
        names = archive.namelist()
    if all(name.endswith(".npy") for name in names):
        return _arrays(path, wanted)
    if "xl/workbook.xml" not in names:
        raise InputError(f"{path} is an archive, but neither xlsx nor npz. Unpack it, or save the table as CSV.")
    return _workbook(path, wanted)


def _workbook(path: Path, wanted: Wanted) -> list[Sheet]:
    """The one sheet with a time column. With no such sheet, each is a snapshot."""
    with path.open("rb") as file, pd.ExcelFile(file, engine="openpyxl") as book:
        names = list(map(str, book.sheet_names))
        if wanted.part is not None and wanted.part not in names:
            raise unknown("sheet", wanted.part, names)
        grids = {name: pd.read_excel(book, name, header=None) for name in ([wanted.part] if wanted.part else names)}
    heads = {
        name: grid.head(2 * HEAD_LINES).fillna("").astype(str).to_numpy().tolist()
        for name, grid in grids.items()
        if grid.size
    }
    timed = [name for name, rows in heads.items() if any(fold(wanted.time) in map(fold, row) for row in rows)]
    if len(timed) > 1:
        raise InputError(f"{len(timed)} sheets have a time column. Choose one with --part: {', '.join(timed)}.")
    found = []
    for name in timed or heads:
        top = header_row(heads[name], wanted.time)
        cells = grids[name][top + 1 :].dropna(how="all").infer_objects().set_axis(heads[name][top], axis=1)
        found.append(Sheet(cells.set_axis(cells.index + 1), name))
    return found


def _arrays(path: Path, wanted: Wanted) -> list[Sheet]:
    """Columns beside a time for each row; or a cloud for each time, stacked or apart."""
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    clock = next((name for name in arrays if fold(name) in (fold(wanted.time), f"{fold(wanted.time)}s")), None)

    def table(points: np.ndarray) -> pd.DataFrame:
        if points.ndim not in (1, 2):
            raise InputError(f"An array has the shape {points.shape}. It must be (points, coordinates).")
        return pd.DataFrame(points).set_axis(unnamed(points.shape[1] if points.ndim == 2 else 1), axis=1)

    if clock is None:
        return [Sheet(table(points), re.sub(r"^arr_\d+$", "(unnamed)", name)) for name, points in arrays.items()]
    when, rest = arrays.pop(clock).ravel(), list(arrays.values())
    clouds = list(rest[0]) if len(rest) == 1 and rest[0].ndim == 3 else rest
    if len(clouds) == len(when):
        return [Sheet(table(points).assign(**{wanted.time: t})) for t, points in zip(when, clouds, strict=True)]
    if [array.shape[:1] for array in rest] != [when.shape] * len(rest) or sum(array.ndim > 1 for array in rest) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"{len(when):,} times need one array with as many rows, or as many arrays, not {shapes}.")
    parts = [table(array) if array.ndim > 1 else pd.DataFrame({name: array}) for name, array in arrays.items()]
    return [Sheet(pd.concat([pd.DataFrame({wanted.time: when}), *parts], axis=1))]


def _h5ad(path: Path, wanted: Wanted) -> list[Sheet]:
    import anndata

    data = anndata.read_h5ad(path, backed="r")
    try:
        return [_anndata(data, wanted)]
    finally:
        data.file.close()


def _anndata(data: Any, wanted: Wanted) -> Sheet:
    key, notes, parts = (
        wanted.part,
        [],
        ["X", *data.obsm, *filter(None, data.layers)],
    )  # Since 0.13, X is the layer None.
    present = "X" in data.file if data.isbacked else data.X is not None
    if key is None and not wanted.columns and not (present and (wanted.reduced or data.n_vars <= MAX_DIMENSION)):
        key = "X_pca" if "X_pca" in data.obsm else parts[1] if len(parts) == 2 and not present else None
    if wanted.part is None and len(parts) > 1:
        notes.append(f"The coordinates come from {key or 'X'}. --part chooses among {', '.join(parts)}.")
    if (key := key or "X") not in parts[not present :]:
        raise InputError(f"{unknown('part', key, parts[not present :])} Name one with --part.")
    matrix = data.X if key == "X" else data.obsm[key] if key in data.obsm else data.layers[key]
    if key not in data.obsm:
        variables = list(data.var_names)
    elif isinstance(matrix, pd.DataFrame):
        variables, matrix = list(matrix.columns), matrix.to_numpy()
    else:
        stem, matrix = (
            "pc" if key == "X_pca" else key.removeprefix("X_"),
            matrix[:, None] if matrix.ndim == 1 else matrix,
        )
        variables = [f"{stem}{i + 1}" for i in range(matrix.shape[1])]
    sheet = Sheet(data.obs, "", "cell", ".", matrix, tuple(str(name).strip() for name in variables), key, tuple(notes))
    wanted.vet(sheet)
    if not (sparse := hasattr(matrix, "format")):
        check_size(matrix.shape[0] * matrix.shape[1])
    matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
    pictures = ((name, np.asarray(data.obsm[f"X_{name}"])) for name in embeddings.NAMES if f"X_{name}" in data.obsm)
    picture = next(((name, x[:, :2]) for name, x in pictures if x.ndim == 2 and x.shape[1] > 1), None)
    return replace(sheet, matrix=matrix.tocsr() if sparse else np.asarray(matrix), embedding=picture)


def _old_workbook(path: Path, wanted: Wanted) -> list[Sheet]:
    raise InputError(f"{path} is an old or locked Excel file. Save it as xlsx or CSV, with no password.")


_FORMATS = {b"PAR1": _parquet, b"PK\x03\x04": _archive, b"\x89HDF": _h5ad, b"\xd0\xcf\x11\xe0": _old_workbook}
