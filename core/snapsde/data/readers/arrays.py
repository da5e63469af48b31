"""Arrays, from NumPy's and MATLAB's files. Nothing is unpickled."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snapsde.data.readers.sheet import Sheet, Wanted, fold
from snapsde.data.snapshots import unnamed
from snapsde.errors import InputError, unknown


def npy(path: Path, wanted: Wanted) -> list[Sheet]:
    """One snapshot, a stack of them, or a table with named fields."""
    array = np.load(path, allow_pickle=False)
    return [Sheet(_table(points), "(unnamed)") for points in (array if array.ndim == 3 else [array])]


def npz(path: Path, wanted: Wanted) -> list[Sheet]:
    with np.load(path, allow_pickle=False) as file:
        return _sheets(file, wanted)


def matlab(path: Path, wanted: Wanted) -> list[Sheet]:
    """A struct's fields count as variables, and a cell array as a stack of snapshots."""
    from pymatreader import read_mat

    found = dict[str, Any]()
    for name, value in read_mat(path).items():
        if not name.startswith("__"):
            found |= value if isinstance(value, dict) else {name: value}
    if not found or any(name in ("s0", "_TypeSystem", "#subsystem#") for name in found):
        raise InputError(f"{path} holds a MATLAB table or object, which only MATLAB reads. Save it with writetable.")
    return _sheets(
        {name: value for name, value in found.items() if np.ndim(value[:1] if isinstance(value, list) else value)},
        wanted,
    )


def _table(points: np.ndarray) -> pd.DataFrame:
    if points.ndim not in (1, 2):
        raise InputError(f"An array has the shape {points.shape}. It must be (points, coordinates).")
    table = pd.DataFrame(points)
    return table if points.dtype.names else table.set_axis(unnamed(table.shape[1]), axis=1)


def _sheets(file: Mapping[str, Any], wanted: Wanted) -> list[Sheet]:
    """Columns beside a time for each row; or a cloud for each time, stacked or apart. `part` is the points' array."""
    clock = next((name for name in file if fold(name) in (fold(wanted.time), f"{fold(wanted.time)}s")), None)
    if (part := wanted.part) is not None and part not in file:
        raise unknown("array", part, file)
    arrays = {name: file[name] for name in file if name != clock and (part in (None, name) or name in wanted.roles)}
    when = None if clock is None else np.ravel(file[clock])
    first: Any = next(iter(arrays.values()), None)
    if len(arrays) == 1 and (np.ndim(first[0]) if isinstance(first, list) else np.ndim(first) == 3):
        last = when is not None and len(first) != len(when) and not isinstance(first, list)  # As MATLAB stacks them.
        arrays = {f"arr_{k}": points for k, points in enumerate(np.moveaxis(first, -1, 0) if last else first)}
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    if when is None:
        return [Sheet(_table(points), re.sub(r"^arr_\d+$", "(unnamed)", name)) for name, points in arrays.items()]
    if len(arrays) == len(when):
        return [
            Sheet(_table(points).assign(**{wanted.time: t})) for t, points in zip(when, arrays.values(), strict=True)
        ]
    arrays = {name: x.T if x.shape[1:] == when.shape != x.shape[:1] else x for name, x in arrays.items()}
    if any(x.shape[:1] != when.shape for x in arrays.values()) or sum(x.ndim > 1 for x in arrays.values()) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"{len(when):,} times need one array with as many rows, or as many arrays, not {shapes}. "
            "Choose one with --part."
        )
    parts = [_table(array) if array.ndim > 1 else pd.DataFrame({name: array}) for name, array in arrays.items()]
    return [Sheet(pd.concat([pd.DataFrame({wanted.time: when}), *parts], axis=1))]
