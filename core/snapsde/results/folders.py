"""Writing results so that nothing else is overwritten, and an interruption leaves the old ones whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from snapsde.errors import InputError

RESULT, TENSORS, REPORT, TRACKS = "result.json", "model.safetensors", "report.html", "tracks.csv"
VALIDATION, COMPARISON, DESIGN, FATES = "validation.json", "comparison.json", "design.json", "fates.json"
REPORTED = {RESULT, COMPARISON, DESIGN, FATES}
"""Each comes with a report of its own."""
FORMER = ".former"
"""Holds a copy of the old fit while its files are replaced, until the new result.json is in place."""


def inert(cell: object) -> object:
    """A spreadsheet would run `-k*x` as its own formula. A leading space keeps it text, and reads back the same."""
    return f" {cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the file's place at once."""
    draft = path.with_name(f".draft-{uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def own_files(folder: Path) -> set[str]:
    """Those in the folder that snapsde wrote, as far as its JSON files vouch for them."""

    def fields(name: str) -> dict[str, object]:
        try:
            return dict(json.loads((folder / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    own, result = {VALIDATION} if {"format", "held_out"} <= fields(VALIDATION).keys() else set(), fields(RESULT)
    if {"format", "parameters", "goodness_of_fit"} <= result.keys():
        own |= {RESULT, TENSORS, REPORT, *[TRACKS] * (result.get("linked") is not None)}
    for name, field in ((COMPARISON, "models"), (DESIGN, "candidates"), (FATES, "fates")):
        own |= {name, REPORT} if {"format", field} <= fields(name).keys() else set()
    return own


def check_free(folder: Path) -> None:
    """Refuses a folder that cannot be written, or that holds something other than results."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a writable folder.")
    if any(folder.glob("[!.]*")) and not own_files(folder) and not (folder / FORMER).is_dir():
        raise InputError(f"{folder} holds something other than a fit. Choose another folder.")


def whole_fit(folder: Path) -> Path:
    """Where the folder's fit is: in itself, unless a save was killed before its end."""
    old, new = folder / FORMER / RESULT, folder / RESULT
    return old.parent if old.exists() and new.exists() and old.read_bytes() == new.read_bytes() else folder


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """A fit's files, or a validation's. The user's own files beside them are never touched."""
    check_free(folder)
    _settle(folder)
    own = own_files(folder)
    for name in (name for name in files.keys() - own if (folder / name).exists()):
        raise InputError(f"{folder / name} is not from snapsde. Move it, or choose another folder.")
    for name in (own - files.keys()) & REPORTED if files.keys() & REPORTED else ():
        raise InputError(f"{folder} holds a {name}, whose report would be lost. Choose another folder.")
    draft = folder / f".draft-{uuid4().hex}"
    (draft / FORMER).mkdir(parents=True)
    try:
        for name, content in files.items():
            with (draft / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if RESULT in files:
            for name in (name for name in own - {VALIDATION} if (folder / name).exists()):
                shutil.copy2(folder / name, draft / FORMER)
            (draft / FORMER / ".new").write_text("\n".join(files.keys() - own))
            (draft / FORMER).replace(folder / FORMER)
            if TRACKS in own - files.keys():
                (folder / TRACKS).unlink(missing_ok=True)
        for name in sorted(files, key=lambda name: name == RESULT):
            (draft / name).replace(folder / name)
        if RESULT in files:
            (folder / FORMER).replace(draft / FORMER)
    finally:
        shutil.rmtree(draft)
        _settle(folder)


def _settle(folder: Path) -> None:
    """Takes back a save that did not reach its end."""
    if not (former := folder / FORMER).is_dir():
        return
    if whole_fit(folder) == former or not (folder / RESULT).exists():
        added = (former / ".new").read_text().split() if (former / ".new").exists() else []
        for name in (TENSORS, REPORT, TRACKS):
            if (former / name).exists():
                shutil.copy2(former / name, folder)
            elif name in added:
                (folder / name).unlink(missing_ok=True)
    shutil.rmtree(former.rename(folder / f".draft-{uuid4().hex}"))
