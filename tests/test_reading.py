import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapsde import InputError, Snapshots, read
from snapsde.data.readers import to_table

CLEAN = "time,a,b\n0,1.5,-2\n1,0.25,4\n0,7,0.5\n"
SAME = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Cells, plate 3\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n1,", "\n\n,,\n1,") + "\n\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "quotes and capitals": CLEAN.replace("time,a", '"Time","a"').replace("1.5", '"1.5"'),
    "remarks": CLEAN.replace("b\n", "b,remarks\n").replace("4\n", "4,plate 2\n"),
    "typeset minus": CLEAN.replace("-", "−"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows text": ("Größe in µm\n" + CLEAN).encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "aligned": CLEAN.replace(",", "   "),
    "R's row names": "time\ta\tb\nu\t0\t1.5\t-2\nv\t1\t0.25\t4\nw\t0\t7\t0.5\n",
    "a comma after each row": "time,a,b\n0,1.5,-2,\n1,0.25,4,\n0,7,0.5,\n",
    "barcodes": "barcode,time,a,b\n10X_AAACCTG-1,0,1.5,-2\n10X_AAAGATG-1,1,0.25,4\n10X_AAATGCC-1,0,7,0.5\n",
    "days": CLEAN.replace("\n0", "\nday 0").replace("\n1", "\nDay 1"),
    "dates": CLEAN.replace("\n0", "\n2024-02-29").replace("\n1", "\n2024-03-01"),
    "a title that names the time": "Time,10:45\n" + CLEAN,
    "NumPy's header": "# made today\n# " + CLEAN.replace(",", " "),
    "NumPy's header, with commas": "#" + CLEAN,
    "a title above NumPy's header": "Plate A\n# " + CLEAN,
    "a comment": "# time is in hours\n" + CLEAN,
    "units": CLEAN.replace("b\n", "b\nh,a.u.,1/s\n"),
    "three more headings": CLEAN.replace("b\n", "b\nTime,A,B\nT,A,B\n(sec),,(micron)\n"),
    "R's row names, with commas": '"time","a","b"\n"1",0,1.5,-2\n"2",1,0.25,4\n"3",0,7,0.5\n',
    "the time twice": "time,a,time,b\n0,1.5,0,-2\n1,0.25,1,4\n0,7,0,0.5\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode()),
    "pandas index": ",time,a,b\n0,0,1.5,-2\n1,1,0.25,4\n2,0,7,0.5\n",
}


def saved(folder, text):
    (folder / "cells.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "cells.csv"


@pytest.mark.parametrize("kind", SAME)
def test_files_as_people_save_them(kind, tmp_path):
    data = read(saved(tmp_path, SAME[kind]))
    assert (data.times, data.columns) == ((0, 1), ("a", "b"))
    assert [cloud.tolist() for cloud in data.clouds] == [[[1.5, -2], [7, 0.5]], [[0.25, 4]]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a table"),
        ("time,a\n", "no rows"),
        (CLEAN.replace("time", "day"), "--time"),
        (CLEAN.replace("0.25", ""), "'a', line 3, has no value"),
        (CLEAN.replace("0.25", "low"), "'a', line 3, has 'low'"),
        (CLEAN.replace("0.25", "inf"), "not a finite number"),
        (CLEAN.replace("0.25", "0,25"), "do not match its header"),
        (CLEAN.replace("b", "cell_id"), "labels or row numbers"),
        (CLEAN.replace("b", "time"), "2 columns are named"),
        ("time\ta\n0\t1,250\n1\t900\n", "decimal comma or a thousands comma"),
        ("time;a;b\n0;0,5;1.250\n1;2;900\n", "'b', line 2, has '1.250', which needs --decimal"),
        ("time,a,b\n0,1,2 mm\n1,5,3 mm\n", "'b', line 2, has '2 mm'"),
        (bytes(range(256)) * 9, "not a table"),
        ("0,1.5\n1,2.5\n", "must name the columns"),
        (CLEAN.replace("\n1,", "\nlate,"), "'time', line 3, has 'late'"),
        (CLEAN.replace("\n1,", "\n,"), "'time', line 3, has no value"),
        ("time,a\n01/02/2024,1\n01/03/2024,2\n", "first or second"),
        ("time,a\nday 1,1\nstage 2,2\n", "mixes times"),
        ("time,a\n1,1\n24h,2\n", "mixes times"),
        (CLEAN.replace("b", "weight"), "--weight"),
        ("time," + ",".join(f"g{i}" for i in range(201)) + "\n" + "0.5," * 201 + "1", "limit is 200"),
        ("time,a\nday-10,1\nday 2,2\n", "may be a minus sign"),
        ("time,a\n240131,1\n240201,2\n", "may be dates"),
        ("time,a\n31012024,1\n01022024,2\n", "may be dates"),
        ("time,a\n202412,1\n202501,2\n", "may be dates"),
        ("time,a\n12hpf,1\n2dpi,2\n", "mixes times"),
        ("time,a\n0,1,5\n1,2,5\n", "one cell more"),
        ("ID,X,FRAME\nSpot,Position,Frame\n,(micron),\n1,2,0\n", "Choose from: ID, X, FRAME"),
        ("hour,x\n(h),(a.u.)\n1,2\n", "Choose from: hour, x"),
        (gzip.compress(b"X\n\0\0\0\3"), r"cells.csv is an R object"),
        (gzip.compress(CLEAN.encode())[:-9], "Cannot read"),
        (b"PK\x03\x04 damaged", "Cannot read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_name_their_cause(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("labels", "times", "unit"),
    [
        (["day 10", "day 2", "Day 0"], [10, 2, 0], "days"),
        (["D10", "d2", "D0.5"], [10, 2, 0.5], "days"),
        (["120h", "24 h", "0"], [120, 24, 0], "hours"),
        (["2h", "30min", "1h"], [2, 0.5, 1], "hours"),
        (["E10.5", "E9.5", "E8"], [10.5, 9.5, 8], ""),
        (["t=10", "t=-2", "t=1e-1"], [10, -2, 0.1], ""),
        (["day-10", "day-2", "Day-0"], [10, 2, 0], "days"),
        (["day_10", "day 2", "day -1"], [10, 2, -1], "days"),
        (["D-1", "D0", "d+2"], [-1, 0, 2], "days"),
        (["t-30min", "t0", "t30min"], [-30, 0, 30], "minutes"),
        ([20231230, 20240102, 20240301], [0, 3, 62], "days since 2023-12-30"),
        (["202401312300", "202402010500"], [0, 0.25], "days since 2024-01-31 23:00:00"),
        ([240101, 240105, 240131], [240101, 240105, 240131], ""),
        ([120000, 180000, 86400000], [120000, 180000, 86400000], ""),
        (["1 month", "3 months", "1 year"], [1, 3, 12], "months"),
        (["12hpf", "2 dpf", "5dpf"], [12, 48, 120], "hours"),
        (["0 dpi", "3 dpi", "2 wpi"], [0, 3, 14], "days"),
        (["13/02/2024", "01/03/2024", "01/02/2024"], [12, 29, 0], "days since 2024-02-01"),
        (["02/13/2024", "03/01/2024", "02/01/2024"], [12, 29, 0], "days since 2024-02-01"),
        (["3 Apr 2024", "March 30, 2024", "2024-03-30T12:00"], [4, 0, 0.5], "days since 2024-03-30"),
        (["10:00:00", "2:00:00", "0:30:00"], [600, 120, 30], "minutes"),
        (pd.to_timedelta([48, 0, 24], "h"), [2, 0, 1], "days"),
        (pd.to_datetime(["2024-01-03", "2024-01-01", "2024-01-02"]), [2, 0, 1], "days since 2024-01-01"),
        (pd.Categorical(["10", "9", "100"]), [10, 9, 100], ""),
    ],
)
def test_times_are_in_numeric_order(labels, times, unit):
    data = read(pd.DataFrame({"time": labels, "x": np.add(times, 0.25)}))
    assert (data.times, data.preparation.time_unit) == (tuple(sorted(times)), unit)
    assert [cloud.item() - 0.25 for cloud in data.clouds] == pytest.approx(data.times)


@pytest.mark.parametrize("kind", ["counting", "shuffled", "within times", "codes", "hours"])
def test_numbers_that_are_not_measurements_never_become_coordinates(kind):
    rng, times = np.random.default_rng(0), np.repeat([0, 1, 2], 50)
    values = {
        "counting": np.arange(150),
        "shuffled": rng.permutation(150),
        "within times": np.concatenate([rng.permutation(50) for _ in range(3)]),
        "codes": rng.integers(0, 6, 150),
        "hours": 24.5 * times,
    }
    table = pd.DataFrame({"time": times, "x": rng.normal(size=150), "n": values[kind]})
    with pytest.raises(InputError, match=r"'n' seems to hold.*--columns"):
        read(table)
    assert read(table, columns=["x", "n"]).dim == 2


def test_counts_are_measurements():
    counts = np.random.default_rng(0).poisson([2, 300], (200, 2))
    assert read(pd.DataFrame(counts, columns=["a", "b"]).assign(time=np.arange(200) % 2)).dim == 2


def test_columns_are_chosen_from_a_dataframe():
    table = pd.DataFrame({"kind": ["u", "v"], "a": [1.0, 2], "day": [3, 5], "b": [4.0, 6]})
    data = read(table, time="day", columns=["b", "a"])
    assert (data.times, data.clouds[1].tolist()) == ((3, 5), [[6, 2]])


@given(st.integers(0, 1000), st.lists(st.integers(3, 9), min_size=1, max_size=4), st.integers(1, 3))
def test_a_table_round_trips(seed, counts, dim):
    rng = np.random.default_rng(seed)
    data = Snapshots(rng.normal(size=len(counts)), [rng.normal(size=(n, dim)) for n in counts])
    again = read(to_table(data))
    assert again.times == data.times
    assert all(map(np.array_equal, again.clouds, data.clouds))


TRACKS = "cell,time,x\nb,0,1\na,1,20\na,0,10\nb ,1,2\n"


def test_ids_line_up_the_rows(tmp_path):
    data = read(saved(tmp_path, TRACKS), id="cell")
    assert (data.labelled, np.hstack(data.clouds).tolist()) == (True, [[10, 20], [1, 2]])


def test_a_particle_may_be_missing_at_some_times(tmp_path):
    data = read(saved(tmp_path, TRACKS + "aa,0,5"), id="cell")
    assert [cloud.ravel().tolist() for cloud in data.clouds] == [[10, 5, 1], [20, 2]]
    assert (data.ragged, [ids.tolist() for ids in data.ids]) == (True, [[0, 1, 2], [0, 2]])


def test_a_particle_in_two_places_is_named_and_a_spot_on_no_track_is_left_out(tmp_path):
    with pytest.raises(InputError, match="'a' has 2 rows"):
        read(saved(tmp_path, TRACKS + "a,1,5"), id="cell")
    data = read(saved(tmp_path, TRACKS + ",1,5\nNone,1,6\n"), id="cell")
    assert np.hstack(data.clouds).tolist() == [[10, 20], [1, 2]]
    assert data.preparation.notes == ("2 row(s) with no cell were left out, as spots on no track.",)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("time\ta\n0\t1,250\n1\t900\n", {"decimal": "."}),
        ("time;a\n0;1.250,0\n1;900\n", {"decimal": ","}),
        ("time:a\n0:1250\n1:900\n", {"sep": ":"}),
        ("time a\n0   1250\n1 900\n", {"sep": "space"}),
    ],
)
def test_the_marks_can_be_named(text, options, tmp_path):
    assert np.ravel(read(saved(tmp_path, text), **options).clouds).tolist() == [1250, 900]


def test_a_column_for_each_time_may_be_of_any_length(tmp_path):
    data = read(saved(tmp_path, ",0 h,30min,2h\n0,1.5,2.5,3.5\n1,4.5,,5.5\n"))
    assert (data.times, [cloud.ravel().tolist() for cloud in data.clouds]) == (
        (0, 0.5, 2),
        [[1.5, 4.5], [2.5], [3.5, 5.5]],
    )
    followed = read(saved(tmp_path, "cell,t0,t1\nb,1.5,2.5\na,4.5,5.5\n"), id="cell")
    assert np.hstack(followed.clouds).tolist() == [[4.5, 5.5], [1.5, 2.5]]


@pytest.mark.parametrize(
    ("weights", "said"), [([1, 1, 0], "total = a . b,"), ([0, -0.5, 2], r"total = -0.5\*b . 2\*c,")]
)
def test_a_column_that_is_a_sum_of_others_is_refused_with_that_sum(weights, said):
    x, times = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2
    table = pd.DataFrame(x, columns=[*"abc"]).assign(time=times, total=(x @ weights + 7).round(3))
    with pytest.raises(InputError, match=said):
        read(table)
    assert read(table.assign(total=table.total + x[::-1, 0] / 10)).dim == 4
    assert read(table.assign(a=table.a + 1e4 * times, b=table.b + 1e4 * times).drop(columns="total")).dim == 3


def files(folder, names, clock=False):
    for k, name in enumerate(names):
        table = pd.DataFrame({"GFP": k + np.array([0.25, 0.5])} | ({"Time": [0, 9]} if clock else {}))
        table.to_csv(folder / f"{name}.csv", index=False)
    return [folder / f"{name}.csv" for name in names]


@pytest.mark.parametrize(
    ("names", "times"),
    [
        (["D-1", "D0", "D2"], [-1, 0, 2]),
        (["cells-day-1", "cells-day-3"], [1, 3]),
        (["rep1_day0", "rep2_day0", "rep1_day_3"], [0, 0, 3]),
        (["Day0Rep1", "Day0Rep2", "Day2Rep1"], [0, 0, 2]),
        (["CD4 0h_1", "CD4 0h_2", "CD4 24h_1"], [0, 0, 24]),
        (["Specimen_001_A01_30min", "Specimen_002_B07_2h", "Specimen_003_B08_4h"], [0.5, 2, 4]),
        (["d2_0.5h", "d2_6h"], [0.5, 6]),
        (["plate3_2024-01-31", "plate4_2024-02-02"], [0, 2]),
        (["20240131_run", "20240202_run"], [0, 2]),
        (["20240301_E8.5", "20240102_E10.5"], [8.5, 10.5]),
        (["0", "2.5", "10"], [0, 2.5, 10]),
    ],
)
def test_times_in_the_names_of_files(names, times, tmp_path):
    data = read(files(tmp_path, names))
    assert [
        next(t for t, x in zip(data.times, data.clouds, strict=True) if k + 0.25 in x) for k in range(len(names))
    ] == times


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["day3_rep1", "day3_rep2"], "all give one time, day3"),
        (["sample1", "sample2"], "--times"),
        (["dose_0", "dose_10"], "--times"),
        (["S1", "S2"], "--times"),
        (["0p5h", "2h"], "--times"),
        (["day1_6h", "day2_12h"], "--times"),
        (["WT_day0", "KO_day0", "WT_day1", "KO_day1"], "--condition file"),
    ],
)
def test_names_that_leave_a_doubt_are_not_guessed(names, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(files(tmp_path, names))


def test_the_rest_of_a_name_is_a_condition_or_a_replicate(tmp_path):
    paths = files(tmp_path, ["WT_day0", "KO_day0", "WT_day1", "KO_day1"])
    data = read(paths, condition="file")
    assert data.conditions.values("file") == ["KO", "WT"] and data.counts == (2,) * 4
    assert [sorted(own.tolist()) for own in read(paths, replicate="file").replicates] == [[0, 0, 1, 1]] * 2


def test_an_instruments_clock_never_overrides_the_names_unasked(tmp_path):
    paths = files(tmp_path, ["0h", "6h"], clock=True)
    with pytest.raises(InputError, match="give --times 0h,6h"):
        read(paths)
    data = read(paths, times=["0h", "6h"])
    assert (data.times, data.columns, read(paths, times=["column"]).times) == ((0, 6), ("GFP",), (0, 9))
    assert read(files(tmp_path, ["first", "second"], clock=True)).times == (0, 9)
