"""Every format gives the snapshots that were put in it, and preparation agrees with plain linear algebra."""

import shutil

import anndata
import flowio
import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import io, sparse

import snapsde
from snapsde import SDE, InputError, Snapshots, read
from snapsde.data.readers import to_table

DATA = Snapshots([0, 2, 10], np.random.default_rng(0).gamma(2, size=(3, 12, 2)).round(6))
TABLE = to_table(DATA)
POINTS = TABLE[["x1", "x2"]].to_numpy()


def cells(x=POINTS, times=TABLE.time, **more):
    obs = pd.DataFrame({"time": pd.Categorical([f"day {t:g}" for t in times])}, [f"c{i}" for i in range(len(times))])
    var = None if x is None else pd.DataFrame(index=[f"x{i + 1}" for i in range(x.shape[1])])
    return anndata.AnnData(x, obs, var, **more)


def workbook(path, sheets, **options):
    with pd.ExcelWriter(path) as book:
        for name, table in sheets.items():
            table.to_excel(book, sheet_name=name, index=False, **options)


def apart(path, name="run7_day{:g}_cells.csv"):
    path.mkdir()
    for k, (t, rows) in enumerate(TABLE.groupby("time")):
        rows[["x2", "x1"] if k else ["x1", "x2"]].to_csv(path / name.format(t), index=False)


def zipped(path):
    apart(path.with_name("day0"))
    shutil.make_archive(path.with_suffix(""), "zip", path.parent, "day0")


def ragged():
    found = np.empty(3, object)
    found[:] = DATA.clouds
    return found


WRITERS = {
    "a.parquet": TABLE.to_parquet,
    "indexed.parquet": TABLE.set_index("time").to_parquet,
    "text.xlsx": lambda path: TABLE.to_csv(path, sep="\t", index=False),
    "titled.xlsx": lambda path: workbook(path, {"notes": pd.DataFrame({"plate": [3]}), "cells": TABLE}, startrow=2),
    "sheets.xlsx": lambda path: workbook(path, {f"{t:g} h": x.drop(columns="time") for t, x in TABLE.groupby("time")}),
    "columns.npz": lambda path: np.savez(path, **TABLE),
    "rows.npz": lambda path: np.savez(path, time=TABLE.time, X=POINTS),
    "stacked.npz": lambda path: np.savez(path, times=DATA.times, clouds=DATA.clouds),
    "listed.npz": lambda path: np.savez(path, *DATA.clouds, times=DATA.times),
    "named.npz": lambda path: np.savez(path, **{f"t{t:g}": x for t, x in zip(DATA.times, DATA.clouds, strict=True)}),
    "dense.h5ad": lambda path: cells().write_h5ad(path),
    "sparse.h5ad": lambda path: cells(sparse.csc_matrix(POINTS)).write_h5ad(path),
    "embedded.h5ad": lambda path: cells(None, obsm={"X_x": POINTS}).write_h5ad(path),
    "folder": apart,
    "folder.zip": zipped,
    "partitioned": lambda path: TABLE.to_parquet(path, partition_cols=["time"]),
    "table.tsv.gz": lambda path: TABLE.to_csv(path, sep="\t", index=False),
    "cells.zarr": lambda path: cells(sparse.csr_matrix(POINTS)).write_zarr(path),
    "records.npy": lambda path: np.save(path, TABLE.to_records(index=False)),
    "rows.mat": lambda path: io.savemat(
        path, {"time": TABLE.time.to_numpy(), "X": POINTS, "remark": "plate 3", "n": 12}
    ),
    "columns.mat": lambda path: io.savemat(path, {"time": TABLE.time.to_numpy(), "X": POINTS.T}),
    "struct.mat": lambda path: io.savemat(path, {"data": {name: own.to_numpy() for name, own in TABLE.items()}}),
    "stacked.mat": lambda path: io.savemat(path, {"times": DATA.times, "X": np.stack(DATA.clouds, -1)}),
    "cell array.mat": lambda path: io.savemat(path, {"times": DATA.times, "X": ragged()}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_snapshots(name, tmp_path):
    WRITERS[name](tmp_path / name)
    data = read(tmp_path / name)
    assert (data.times, data.columns) == (DATA.times, DATA.columns)
    np.testing.assert_allclose(data.clouds, DATA.clouds, rtol=1e-14)


def test_a_part_is_an_array_or_the_raw_counts_and_columns_find_their_embedding(tmp_path):
    np.savez(tmp_path / "two.npz", time=TABLE.time, pcs=np.c_[POINTS, POINTS**2], phate=POINTS)
    np.save(tmp_path / "stack.npy", DATA.clouds)
    whole = cells(obsm={"X_pca": np.c_[POINTS, POINTS**2]})
    whole.raw = whole
    whole[:, :1].write_h5ad(tmp_path / "a.h5ad")
    for name, options in [
        ("two.npz", {"part": "phate"}),
        ("stack.npy", {"times": DATA.times}),
        ("a.h5ad", {"part": "raw"}),
        ("a.h5ad", {"columns": ["pc1", "pc2"]}),
    ]:
        np.testing.assert_allclose(read(tmp_path / name, **options).clouds, DATA.clouds)
    for name, options, cause in [
        ("two.npz", {}, "--part"),
        ("stack.npy", {}, "--times"),
        ("a.h5ad", {"columns": ["x2"]}, "--part raw"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name, **options)


def test_a_cytometers_files_lose_their_clock_and_can_be_scaled_by_arcsinh(tmp_path):
    for t, x in zip(DATA.times, DATA.clouds, strict=True):
        with (tmp_path / f"Tube_{t:g}h.fcs").open("wb") as file:
            flowio.create_fcs(
                file, np.c_[np.arange(12), 100 * x - 50].ravel(), ["Time", "FL1-A", "FL2-A"], ["", "GFP", ""]
            )
    data = read(tmp_path, arcsinh=150)
    assert (data.times, data.columns) == (DATA.times, ("FL1-A", "FL2-A"))
    np.testing.assert_allclose(data.clouds, np.arcsinh((100 * np.array(DATA.clouds) - 50) / 150), atol=1e-6)
    np.testing.assert_allclose(data.preparation.undo(data.clouds[0]), 100 * DATA.clouds[0] - 50, rtol=1e-5)
    assert read(tmp_path, columns=["gfp"]).columns == ("FL1-A",)


@pytest.mark.parametrize("form", ["[h]:mm:ss", "h:mm", "hh:mm:ss", "d hh:mm"])
def test_excels_durations_keep_their_days(form, tmp_path):
    (book := openpyxl.Workbook()).active.append(["time", "x"])
    book.active.append(["h", "a.u."])
    for hours in (0, 6, 24, 30, 1800):
        book.active.append([hours / 24, hours + 0.5])
        book.active.cell(book.active.max_row, 1).number_format = form
    book.save(tmp_path / "a.xlsx")
    data = read(tmp_path / "a.xlsx")
    assert (data.times, data.preparation.time_unit) == ((0, 6, 24, 30, 1800), "hours")


def test_files_need_times_if_their_names_do_not_tell(tmp_path):
    paths = [tmp_path / name for name in ("late.csv", "early.csv")]
    for path, rows in zip(paths, (TABLE[12:24], TABLE[:12]), strict=True):
        rows.drop(columns="time").to_csv(path, index=False)
    with pytest.raises(InputError, match="--times"):
        read(paths)
    np.testing.assert_allclose(read(paths, times=["2h", "0h"]).clouds, DATA.clouds[:2])
    paths[1].write_text("x1,x2\n1.5,2.5\n3.5,?\n")
    with pytest.raises(InputError, match="In early: Column 'x2', line 3"):
        read(paths, times=[2, 0])


def test_arrays_are_never_unpickled_or_timed_by_their_place(tmp_path):
    np.savez(tmp_path / "a.npz", time=TABLE.time, x=np.array([{}] * len(TABLE)))
    np.savez(tmp_path / "b.npz", *DATA.clouds)
    for name, cause in (("a.npz", "pickle"), ("b.npz", "--times")):
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name)


def test_a_bad_entry_of_a_sparse_matrix_is_named():
    x = POINTS.copy()
    x[5, 1] = np.nan
    with pytest.raises(InputError, match="'x2', cell c5"):
        read(cells(sparse.csr_matrix(x)))


@pytest.mark.parametrize("width", [30, 1200])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("kind", [np.array, sparse.csr_matrix])
def test_principal_components_are_those_of_a_plain_svd(kind, standardize, width):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(1, size=(90, 3)) @ rng.gamma(1, size=(3, width))).astype(np.float32)
    data = read(cells(kind(counts), np.repeat([0, 1], 45)), log1p=True, pca=3, standardize=standardize)
    x = np.log1p(counts.astype(float))
    u, s, _ = np.linalg.svd((x - x.mean(0)) / (x.std(0) if standardize else 1), full_matrices=False)
    np.testing.assert_allclose(abs(np.concatenate(data.clouds)), abs(u * s)[:, :3], atol=1e-6)
    assert data.preparation.explained == pytest.approx((s[:3] ** 2).sum() / (s**2).sum())


def test_a_loaded_fit_prepares_new_cells_as_it_did_its_own(tmp_path):
    rng, times = np.random.default_rng(1), np.repeat([0, 1, 2], 200)
    counts = rng.poisson(np.exp(rng.normal(1 + times[:, None] * np.linspace(-0.3, 0.6, 8), 0.4))).astype(float)
    data = read(cells(sparse.csr_matrix(counts), times), log1p=True, pca=1, standardize=True)
    snapsde.fit(data, SDE("v*t", "0.3")).save(tmp_path, figures=False)
    fit, later = snapsde.load(tmp_path), cells(counts, times)[::-1, ::-1][:200].copy()
    fit.annotate(later)
    np.testing.assert_allclose(later.obsm["X_snapsde"][::-1], data.clouds[2], atol=1e-12)
    np.testing.assert_allclose(later.obsm["velocity_snapsde"], 2 * fit.params["v"])
    assert "through log1p, then unit variance, then 1 principal" in " ".join(fit.summary().split())


def test_predictions_are_in_the_datas_own_units():
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"time": (t := np.repeat([0, 1], 500)), "x": np.exp(rng.normal(5 + t, 0.1 + 0.1 * t))})
    fit = snapsde.fit(read(table, log1p=True, standardize=True), SDE("v", "s"))
    assert fit.predict([1]).x.median() == pytest.approx(np.exp(6), rel=0.05)
