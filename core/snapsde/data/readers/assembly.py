"""`read`: from sheets to snapshots."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from snapsde.data import embeddings
from snapsde.data.conditions import MAX_CONDITIONS, Covariates, untreated
from snapsde.data.preparation import Preparation
from snapsde.data.readers import clock, coordinates, formats, text, timing
from snapsde.data.readers.sheet import Sheet, Wanted, check_size, find, fold
from snapsde.data.snapshots import MAX_DIMENSION, Array, Snapshots
from snapsde.errors import InputError, number, whole

Source = Any
"""A path, a DataFrame or an AnnData; or a list of those, or a folder of files, with one for each snapshot."""
MAX_COLUMNS = 100_000
"""Before principal components are taken."""
UNTRACKED = ("", "none", "nan")

MOST_IDENTIFIERS = 10


def read(
    source: Source,
    time: str = "time",
    columns: Sequence[str] | None = None,
    id: str | None = None,
    *,
    times: Sequence[float | str] | None = None,
    part: str | None = None,
    weight: str | None = None,
    replicate: str | None = None,
    log1p: bool = False,
    pca: int | None = None,
    standardize: bool = False,
    sizes: Sequence[float] | str | None = None,
    growth_prior: str | None = None,
    condition: Sequence[str] | str | None = None,
    shared_start: bool | None = None,
    arcsinh: float | None = None,
    sep: str | None = None,
    decimal: str | None = None,
) -> Snapshots:
    """Reads any format of docs/data.md. By default every column of numbers is a coordinate.

    `times` are those of files with no time column, if their names do not tell. `part` is a sheet, an array, or an
    AnnData's "raw" or a key of its `obsm` or `layers`. `arcsinh` is a cofactor. `sep` and `decimal` are a text's marks.
    `id`, `weight`, `replicate` and `growth_prior` name columns. `sizes` are the
    population's at each time, the earliest first, or "rows" if the counts of rows are in proportion to those.
    `condition` names columns that are constant within a population, and `shared_start` is as for `Snapshots`.
    """
    pca = None if pca is None else whole("pca", pca, 1, MAX_DIMENSION)
    factors = [name.strip() for name in condition.split(",")] if isinstance(condition, str) else list(condition or ())
    if factors and sizes is not None and str(sizes).strip().lower() != "rows":
        raise InputError("With conditions, a list of sizes has no clear order. Use 'rows', or give it to Snapshots.")
    columns = [columns] if isinstance(columns, str) else columns
    roles = _Roles(time, columns, id, weight, replicate, pca, growth_prior, factors)
    if arcsinh is not None and (log1p or not number("arcsinh", arcsinh, 0)):
        raise InputError("Give arcsinh a cofactor above zero, such as 150, and not together with log1p.")
    if decimal not in (None, ".", ",") or (len(sep or ",") > 1 and sep not in text.SPELLED):
        raise InputError("sep is one character, tab or space; and decimal is a point or a comma.")
    named = [name for name in (id, weight, replicate, growth_prior, *factors) if name is not None]
    wanted = Wanted(time, part, roles.columns, bool(pca), roles.vet, named, sep, decimal)
    sheets = [_tracked(sheet, id) if id else sheet for sheet in formats.sheets(source, wanted)]
    if not sheets or all(not len(sheet.cells) for sheet in sheets):
        raise InputError("The table has no rows of data.")
    sheets, when, unit = timing.timed(sheets, wanted, None if times is None else [*times])
    names, points, notes = _points(sheets, roles)
    if columns is None and sheets[0].matrix is None:
        coordinates.check(names, points, when)
    if columns is None and not pca:
        coordinates.check_independent(names, points, when)
    preparation = Preparation(names, time, unit, sheets[0].key, log1p, standardize, notes, arcsinh=arcsinh)
    preparation = replace(preparation, sep=sep, decimal=decimal)
    preparation = preparation.reduced(points, pca) if pca else preparation
    others = [name for sheet in sheets for name in (*sheet.names, *sheet.variables)]
    preparation = replace(preparation, others=tuple(sorted({*others} - {*preparation.coordinates})))

    codes, moments = pd.factorize(when, sort=True)
    conditions = None
    if factors:
        levels, kinds = _conditions(sheets, factors)
        codes, pairs = pd.factorize(levels * len(moments) + codes, sort=True)
        moments, conditions = moments[pairs % len(moments)], [kinds[k] for k in pairs // len(moments)]
    narrow = codes.astype(np.min_scalar_type(len(moments)))  # These sort in linear time.
    order, cuts = narrow.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1]

    def each(name: str | None, convert: Callable[[Sheet, pd.Series], np.ndarray]) -> list[np.ndarray] | None:
        if name is None:
            return None
        values = [convert(sheet, sheet.column(name)) for sheet in sheets]
        return np.split(np.concatenate(values)[order], cuts)

    unreduced, points = points if pca else None, preparation.apply(points)
    if picture := _embedding(sheets, names):
        rows = embeddings.landmarks(picture[1])
        preparation = replace(
            preparation, embedding=picture[0], embedded=np.c_[points[rows], when[rows], picture[1][rows]]
        )
    clouds = np.split(points[order], cuts)
    return Snapshots(
        moments,
        clouds,
        preparation.coordinates,
        ids=each(id, Sheet.labels),
        weights=each(weight, _weights),
        replicates=each(replicate, Sheet.labels),
        preparation=preparation,
        sizes=sizes,
        growth_prior=each(growth_prior, Sheet.numbers),
        conditions=conditions,
        shared_start=shared_start,
        unreduced=unreduced,
        places=np.split(order, cuts) if pca else None,
    )


def _tracked(sheet: Sheet, id: str) -> Sheet:
    """Less the spots that a tracker has left with no track."""
    codes, known = pd.factorize(sheet.column(id))
    kept = np.array([*(fold(str(label)) not in UNTRACKED for label in known), False])[codes]
    if kept.all() or not kept.any():
        return sheet
    note = f"{(~kept).sum():,} row(s) with no {id} were left out, as spots on no track."
    matrix = None if sheet.matrix is None else sheet.matrix[kept]
    return replace(sheet, cells=sheet.cells[kept], matrix=matrix, embedding=None, notes=(*sheet.notes, note))


def _embedding(sheets: list[Sheet], coordinates: tuple[str, ...]) -> tuple[str, Array] | None:
    """One table's own, or two of its columns such as UMAP_1 and UMAP_2, unless they are what is fitted."""
    sheet, found = sheets[0], sheets[0].embedding
    spelled = {
        re.sub(r"[\W_]|^x_", "", name.lower()): i for i, name in enumerate(sheet.names) if name not in coordinates
    }
    for name in embeddings.NAMES:
        if not found and {f"{name}1", f"{name}2"} <= spelled.keys():
            found = name, np.column_stack([sheet.parsed(sheet.at(spelled[f"{name}{k}"])) for k in (1, 2)])
    usable = found and len(sheets) == 1 and sheet.key != f"X_{found[0]}" and np.isfinite(found[1]).all(1).any()
    return found if usable else None


def _conditions(sheets: list[Sheet], names: list[str]) -> tuple[np.ndarray, list[Covariates]]:
    """Each row's place among the conditions, and those."""
    table = pd.DataFrame({str(sheets[0].column(name).name): _condition(sheets, name) for name in names})
    codes, kinds = pd.MultiIndex.from_frame(table).factorize()
    if len(kinds) > MAX_CONDITIONS:
        raise InputError(
            f"{', '.join(names)} has {len(kinds):,} values and the limit is {MAX_CONDITIONS}. A condition is constant "
            "within a population, as a dose is."
        )
    return codes, [dict(zip(map(str, table), kind, strict=True)) for kind in kinds]


def _condition(sheets: list[Sheet], name: str) -> np.ndarray:
    """Numbers, if most cells are; an untreated one is then 0. Labels differ by letter case, as genotypes do."""
    parts = []
    for sheet in sheets:
        codes, known = pd.factorize(sheet.labels(values := sheet.column(name)))
        labels = pd.Series([" ".join(normalize("NFKC", label).split()) for label in known], dtype=object)
        numbers = sheet.parsed(values if values.dtype.kind in "iuf" else labels[codes])
        parts.append((sheet, values, labels.to_numpy()[codes], numbers, labels.map(untreated).to_numpy(bool)[codes]))
    if np.isfinite(np.concatenate([part[3] for part in parts])).mean() <= 0.5:
        return np.concatenate([part[2] for part in parts])
    for sheet, values, _, numbers, control in parts:
        sheet.check(values, np.isfinite(numbers) | control, "is no number, though most of the conditions are")
    return np.concatenate([np.where(control, 0, numbers) for *_, numbers, control in parts])


def _weights(sheet: Sheet, values: pd.Series) -> Array:
    sheet.check(values, (found := sheet.numbers(values)) >= 0, "is negative")
    return found


def to_table(data: Snapshots) -> pd.DataFrame:
    """The table that `read` turns into `data`."""
    table = pd.DataFrame(np.concatenate(data.clouds), columns=list(data.columns))
    table.insert(0, "time", np.repeat(data.times, data.counts))
    for name in data.conditions.names:
        values = [data.conditions.covariates(c)[name] for c in data.conditions.members]
        table[name] = np.repeat(values, data.counts)
    for name, column in (("id", data.ids), ("replicate", data.replicates), ("weight", data.weights)):
        if column:
            table.insert(1, name, np.concatenate(column))
    return table


@dataclass(frozen=True, eq=False)
class Cells:
    """A table's rows in its own order: their `points` in a fit's coordinates, and any `times` and `labels`.

    The `identifiers` are its other columns of text or whole numbers.
    """

    points: Array
    times: Array | None
    index: pd.Index
    labels: pd.Series | None = None
    identifiers: pd.DataFrame | None = None


def prepared(source: Source, preparation: Preparation, label: str | None = None) -> Cells:
    """One table, as the fit's own was prepared. `label` names a column."""
    how = preparation
    wanted = Wanted(how.time, how.part, how.columns, True, lambda sheet: None, (), how.sep, how.decimal, labels=True)
    sheet, *others = formats.sheets(source, wanted)
    if others:
        raise InputError("The cells must be in one table, with a column of times.")
    roles = _Roles(preparation.time, preparation.columns, None, None, None, pca=1)
    when = clock.converted(*clock.times(sheet, sheet.column(how.time)), how.time_unit) if sheet.has(how.time) else None
    labels = None if label is None else sheet.column(label)
    used = {*map(fold, (how.time, *how.columns))}
    kinds = {name: sheet.at(i).dtype.kind for i, name in enumerate(sheet.names) if name and fold(name) not in used}
    names = [name for wanted in ("OUS", "iu") for name in kinds if kinds[name] in wanted][:MOST_IDENTIFIERS]
    each = {name: sheet.at(sheet.names.index(name)) for name in kinds if name in names}
    identifiers = pd.DataFrame({name: own.astype("string").array for name, own in each.items()}, sheet.cells.index)
    return Cells(preparation.apply(_points([sheet], roles)[1]), when, sheet.cells.index, labels, identifiers)


@dataclass(frozen=True)
class _Roles:
    time: str
    columns: Sequence[str] | None
    id: str | None
    weight: str | None
    replicate: str | None
    pca: int | None
    growth_prior: str | None = None
    conditions: Sequence[str] = ()

    def vet(self, sheet: Sheet) -> None:
        """On a file's first rows, which lack the column of its name."""
        if sheet.has(timing.FILE) or timing.FILE not in map(fold, (self.replicate or "", *self.conditions)):
            self.chosen(sheet)

    def chosen(self, sheet: Sheet) -> tuple[list[int], list[str]]:
        """The places of the coordinates among the sheet's columns, or its matrix's; and notes on those left out."""
        named = (self.time if sheet.has(self.time) else None, self.id, self.weight, self.replicate, self.growth_prior)
        others, notes = (
            [find(name, sheet.names) for name in (*named, *self.conditions) if name is not None],
            [*sheet.notes],
        )
        names, others = (sheet.names, others) if sheet.matrix is None else (list(sheet.variables), [])
        if self.columns is not None and tuple(self.columns) != tuple(names):
            chosen = [
                find(name if sheet.has(name) else sheet.aliases.get(fold(name), name), names) for name in self.columns
            ]
        elif self.columns is None and sheet.matrix is None and len(names) <= MAX_COLUMNS:
            chosen, more = coordinates.candidates(sheet, others)
            notes += more
        else:
            chosen = list(range(len(names)))
        if len(chosen) > (limit := MAX_COLUMNS if self.pca else MAX_DIMENSION):
            advice = "Choose some with --columns" + ", or reduce them with --pca" * (not self.pca)
            raise InputError(f"There are {len(chosen):,} coordinates and the limit is {limit:,}. {advice}.")
        if {*chosen} & {*others}:
            raise InputError(
                "A column of times, ids, weights, replicates, conditions or growth rates is no coordinate."
            )
        return chosen, notes


def _points(sheets: list[Sheet], roles: _Roles) -> tuple[tuple[str, ...], Any, tuple[str, ...]]:
    """The coordinates' names, all their rows, dense or sparse, and notes. Later sheets follow the first one's order."""
    first: list[str] = []
    parts, notes = [], []
    for sheet in sheets:
        try:
            chosen, more = roles.chosen(sheet)
            every = sheet.names if sheet.matrix is None else sheet.variables
            if not (names := [every[i] for i in chosen]) or not len(sheet.cells):
                raise InputError(f"There are no rows with coordinates. The columns are: {', '.join(every)}.")
            if not roles.pca:
                names = [names[find(name, names)] for name in names]  # It refuses names that repeat.
            if names != (first := first or names):
                if sorted(map(fold, names)) != sorted(map(fold, first)):
                    raise InputError(f"Its coordinates are {', '.join(names)}, and the first one's {', '.join(first)}.")
                chosen = [chosen[find(name, names)] for name in first]
            parts.append(_values(sheet, chosen))
        except InputError as error:
            if len(sheets) == 1:
                raise
            raise InputError(f"In {sheet.name or 'one of the tables'}: {error}") from error
        notes += more
    if len(parts) > 1 and any(hasattr(part, "toarray") for part in parts):
        from scipy.sparse import csr_array, vstack

        parts = [vstack([*map(csr_array, parts)]).tocsr()]
    return tuple(first), np.concatenate(parts) if parts[1:] else parts[0], tuple(dict.fromkeys(notes))


def _values(sheet: Sheet, chosen: list[int]) -> Any:
    if sheet.matrix is None:
        check_size(len(sheet.cells) * len(chosen))
        return np.column_stack([sheet.numbers(sheet.at(i)) for i in chosen])
    matrix = sheet.matrix[:, chosen].astype(np.float64)
    for j in np.flatnonzero(~np.isfinite(np.asarray(matrix.sum(0)).ravel()))[:1]:
        values = matrix[:, [j]].toarray() if hasattr(matrix, "toarray") else matrix[:, j]
        sheet.numbers(pd.Series(values.ravel(), sheet.cells.index, name=sheet.variables[chosen[j]]))
    return matrix
