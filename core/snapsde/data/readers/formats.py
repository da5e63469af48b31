"""Each kind of file or object, as sheets. Libraries that only one format needs are imported for that format."""

import bz2
import datetime
import gzip
import lzma
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from snapsde.data.readers import annotated, arrays, text
from snapsde.data.readers.sheet import HEAD_LINES, Sheet, Wanted, check_size, fold, header_rows
from snapsde.data.snapshots import MAX_SNAPSHOTS
from snapsde.errors import InputError, unknown

MAX_BYTES = 2**34
"""Of a file, once it is unpacked."""
MAX_FILES = 20 * MAX_SNAPSHOTS
EXCEL_EPOCH = 1901
"""Excel keeps a duration as a date before this year."""

Reader = Callable[[Path, Wanted], list[Sheet]]


def sheets(source: Any, wanted: Wanted) -> list[Sheet]:
    if isinstance(source, list | tuple):
        if len(source) > MAX_FILES:
            raise InputError(f"There are {len(source):,} files and the limit is {MAX_FILES:,}.")
        return [sheet for each in source for sheet in sheets(each, wanted)]
    if isinstance(source, pd.DataFrame):
        return [_frame(source)]
    if hasattr(source, "obsm"):
        return [annotated.sheet(source, wanted)]
    if not isinstance(source, str | Path):
        raise InputError(f"The data must be a file's path, a DataFrame or an AnnData, not {type(source).__name__}.")
    path = Path(source).expanduser()
    try:
        with warnings.catch_warnings(action="ignore"):
            found = _reader(path)(path, wanted)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    packed = path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip")
    return [replace(found[0], name=Path(path.stem).stem if packed else path.stem)] if len(found) == 1 else found


def _reader(path: Path) -> Reader:
    if path.is_dir():
        if (path / ".zgroup").exists() or (path / "zarr.json").exists():
            return annotated.zarr
        return _parquet if any(part.is_dir() for part in path.glob("*=*")) else _folder
    with path.open("rb") as file:  # Any extension may hold text, so a file's first bytes tell its format.
        start = file.read(16)
    _check_bytes(path.stat().st_size)
    return next((reader for mark, reader in _FORMATS.items() if start.startswith(mark)), text.sheets)


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"The file holds over {MAX_BYTES >> 30} GiB, which is the limit.")


def _folder(path: Path, wanted: Wanted) -> list[Sheet]:
    inside = sorted(path.glob("[!.~_]*"))
    if not (files := [each for each in inside if each.is_file() or each.suffix == ".zarr"]) and inside:
        raise InputError(f"{path} holds only folders. Name the files in them, with --times if their names do not tell.")
    return sheets(files, wanted)


def _frame(table: pd.DataFrame) -> Sheet:
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    return Sheet((table.reset_index(named) if named else table).dropna(how="all"))


def _parquet(path: Path, wanted: Wanted) -> list[Sheet]:
    """A file, or a folder that is partitioned as in time=3/part-0.parquet."""
    from pyarrow.dataset import dataset

    found = dataset(path, partitioning="hive")
    check_size(found.count_rows() * len(found.schema))
    wanted.vet(_frame(found.head(text.PREVIEW).to_pandas()))
    return [_frame(pd.read_parquet(path))]


def _compressed(opener: Callable[[Path], Any], path: Path, wanted: Wanted) -> list[Sheet]:
    with tempfile.TemporaryDirectory() as folder, opener(path) as packed:
        with (plain := Path(folder, path.stem)).open("wb") as file:
            while part := packed.read(2**24):
                _check_bytes(file.write(part) + file.tell())
        return _unpacked(path, plain, wanted)


def _unpacked(path: Path, plain: Path, wanted: Wanted) -> list[Sheet]:
    try:
        return sheets(plain, wanted)
    except InputError as error:
        raise InputError(str(error).replace(str(plain), str(path))) from error


def _archive(path: Path, wanted: Wanted) -> list[Sheet]:
    with zipfile.ZipFile(path) as archive:
        _check_bytes(sum(member.file_size for member in archive.infolist()))
        if "xl/workbook.xml" in (names := archive.namelist()):
            return _workbook(path, wanted)
        if all(name.endswith(".npy") for name in names):
            return arrays.npz(path, wanted)
        if "mimetype" in names:
            raise InputError(f"{path} is an OpenDocument file. Save it as xlsx or CSV.")
        with tempfile.TemporaryDirectory() as folder:
            archive.extractall(folder)
            inside = [*Path(folder).glob("[!.~_]*")]
            return _unpacked(path, inside[0] if len(inside) == 1 else Path(folder), wanted)


def _workbook(path: Path, wanted: Wanted) -> list[Sheet]:
    """The one sheet with a time column. With no such sheet, each is a snapshot."""
    with path.open("rb") as file, pd.ExcelFile(file, engine="openpyxl") as book:
        names, epoch = list(map(str, book.sheet_names)), book.book.epoch
        if wanted.part is not None and wanted.part not in names:
            raise unknown("sheet", wanted.part, names)
        chosen = [wanted.part] if wanted.part else names
        grids = {name: pd.read_excel(book, name, header=None, dtype=object) for name in chosen}
    heads = {
        name: [["" if pd.isna(cell) else str(cell) for cell in row] for row in grid.head(2 * HEAD_LINES).to_numpy()]
        for name, grid in grids.items()
        if grid.size
    }
    timed = [name for name, rows in heads.items() if any(fold(wanted.time) in map(fold, row) for row in rows)]
    if len(timed) > 1:
        raise InputError(f"{len(timed)} sheets have a time column. Choose one with --part: {', '.join(timed)}.")
    found = []
    for name in timed or heads:
        top, first, notes = header_rows(heads[name], wanted.time)
        cells = grids[name][first:].dropna(how="all").map(partial(_duration, epoch)).infer_objects()
        found.append(Sheet(cells.set_axis(heads[name][top], axis=1).set_axis(cells.index + 1), name, notes=notes))
    return found


def _duration(epoch: datetime.datetime, cell: Any) -> Any:
    """Under a format such as h:mm, 25 hours read as one o'clock on the first day of Excel's calendar."""
    from openpyxl.utils.datetime import to_excel

    early = isinstance(cell, datetime.datetime) and cell.year <= max(EXCEL_EPOCH - 1, epoch.year)
    return pd.Timedelta(days=to_excel(cell, epoch)).round("ms") if early or isinstance(cell, datetime.time) else cell


def _fcs(path: Path, wanted: Wanted) -> list[Sheet]:
    """On a linear scale, less the cytometer's own clock. A channel also answers to its marker's name."""
    from flowio import FlowData

    events = FlowData(str(path))
    table = pd.DataFrame(events.as_array(), pd.RangeIndex(1, events.event_count + 1), events.pnn_labels)
    markers = {fold(marker): name for marker, name in zip(events.pns_labels, events.pnn_labels, strict=True) if marker}
    spills = any(name in events.text for name in ("spill", "spillover"))
    notes = ("The events are not compensated: the file's spillover matrix was not applied.",) * spills
    return [Sheet(table.loc[:, table.columns.str.lower() != "time"], row="event", notes=notes, aliases=markers)]


def _refused(what: str, path: Path, wanted: Wanted) -> list[Sheet]:
    raise InputError(f"{path} is {what}")


_FORMATS: dict[bytes | tuple[bytes, ...], Reader] = {
    b"PAR1": _parquet,
    b"PK\x03\x04": _archive,
    b"\x89HDF": annotated.h5ad,
    b"\x93NUMPY": arrays.npy,
    (b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT"): arrays.matlab,
    (b"FCS2.0 ", b"FCS3.0 ", b"FCS3.1 ", b"FCS3.2 "): _fcs,
    b"\x1f\x8b": partial(_compressed, gzip.open),
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): partial(_compressed, bz2.open),
    b"\xfd7zXZ": partial(_compressed, lzma.open),
    b"\x28\xb5\x2f\xfd": partial(_refused, "compressed by zstd. Unpack it, or use gzip."),
    b"\xd0\xcf\x11\xe0": partial(_refused, "an old or locked Excel file. Save it as xlsx or CSV, with no password."),
    (b"X\n\0\0\0", b"RDX"): partial(_refused, "an R object. Save it with write.csv, or as h5ad."),
    b"%%MatrixMarket": partial(_refused, "a bare matrix, with no times. Read it with scanpy, and save it as h5ad."),
}
