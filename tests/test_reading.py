import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapsde import InputError, Snapshots, read
from snapsde.reading import to_table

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
        ("time;a;b\n0;0,5;1.250\n1;2;900\n", "'b', line 2, has '1.250'"),
        ("time,a,b\n0,1,2 mm\n1,5,3 mm\n", "'b', line 2, has '2 mm'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_name_their_cause(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, text))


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


@pytest.mark.parametrize(
    ("extra", "cause"),
    [("a,1,5", "'a' has 2 rows"), (",1,5", "line 6 has no value")],
)
def test_broken_tracks_name_their_particle(extra, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, TRACKS + extra), id="cell")
