"""An AnnData: in memory, in an h5ad file, or in a zarr folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snapsde.data import embeddings
from snapsde.data.readers.sheet import Sheet, Wanted, check_size, fold
from snapsde.data.snapshots import MAX_DIMENSION
from snapsde.errors import InputError, unknown


def h5ad(path: Path, wanted: Wanted) -> list[Sheet]:
    import anndata

    data = anndata.read_h5ad(path, backed="r")
    try:
        return [sheet(data, wanted)]
    finally:
        data.file.close()


def zarr(path: Path, wanted: Wanted) -> list[Sheet]:
    import anndata

    return [sheet(anndata.read_zarr(path), wanted)]


def _variables(data: Any, key: str) -> list[str]:
    if key not in data.obsm:
        names = data.raw.var_names if key == "raw" and key not in data.layers else data.var_names
    elif isinstance(matrix := data.obsm[key], pd.DataFrame):
        names = matrix.columns
    else:
        stem = "pc" if key == "X_pca" else key.removeprefix("X_")
        names = [f"{stem}{i + 1}" for i in range(matrix.shape[1] if matrix.ndim > 1 else 1)]
    return [str(name).strip() for name in names]


def _default(data: Any, wanted: Wanted, parts: list[str]) -> str:
    """X, unless it lacks the columns that were asked for and an embedding has them, or it is too wide."""
    if wanted.columns:
        asked = {*map(fold, wanted.columns)}
        having = [key for key in parts if asked <= {*map(fold, _variables(data, key))}]
        if having == ["raw"]:
            raise InputError("Some of those columns are only in the AnnData's raw counts. Give --part raw.")
        return "X" if "X" in having or len(having) != 1 else having[0]
    if "X" in parts and (wanted.reduced or data.n_vars <= MAX_DIMENSION):
        return "X"
    return "X_pca" if "X_pca" in parts else parts[0] if len(parts) == 1 else "X"


def sheet(data: Any, wanted: Wanted) -> Sheet:
    present = "X" in data.file if data.isbacked else data.X is not None
    layers = [name for name in data.layers if name is not None]  # Since anndata 0.13, X is also the layer None.
    parts = [*["X"] * present, *data.obsm, *layers, *["raw"] * (data.raw is not None)]
    if (key := wanted.part or _default(data, wanted, parts)) not in parts:
        raise InputError(f"{unknown('part', key, parts)} Name one with --part.")
    notes = [f"The coordinates come from {key}. --part chooses among {', '.join(parts)}."] * (
        not wanted.part and parts != ["X"]
    )
    matrix: Any = (
        data.X
        if key == "X"
        else data.obsm[key]
        if key in data.obsm
        else data.layers[key]
        if key in layers
        else data.raw.X
    )
    matrix = (
        matrix.to_numpy() if isinstance(matrix, pd.DataFrame) else matrix[:, None] if len(matrix.shape) == 1 else matrix
    )
    found = Sheet(data.obs, "", "cell", ".", matrix, tuple(_variables(data, key)), key, tuple(notes))
    wanted.vet(found)
    if not (sparse := hasattr(matrix, "format")):
        check_size(matrix.shape[0] * matrix.shape[1])
    matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
    pictures = ((name, np.asarray(data.obsm[f"X_{name}"])) for name in embeddings.NAMES if f"X_{name}" in data.obsm)
    picture = next(((name, x[:, :2]) for name, x in pictures if x.ndim == 2 and x.shape[1] > 1), None)
    return replace(found, matrix=matrix.tocsr() if sparse else np.asarray(matrix), embedding=picture)
