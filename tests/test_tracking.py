"""Writing to a real MLflow store, and reading it back."""

import math
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name
from packaging.requirements import Requirement

from snapsde_dashboards import publishing, results
from snapsde_dashboards.records import Plan
from snapsde_dashboards.tracking import database, store
from snapsde_dashboards.tracking.tracker import Tracker, _metric_name
from snapsde_dashboards.tracking.update import RunUpdate
from snapsde_dashboards.tracking.writer import BackgroundWriter

POINTS = [(step, 1e9 + step, {"loss": 1 / step, "drift_rel_ise": 2 / step}) for step in range(1, 501)]
SCORES = {"drift_rel_ise": 0.001, "converged": True, "seconds": 3.0}
BEGUN = RunUpdate("ab", "c1", "a run", {"dim": 2, "step": None}, {"host": "here"}, 1e9, points=POINTS[:50])
ENDED = replace(BEGUN, status="FINISHED", ended=1e9 + 500, points=POINTS, scores=SCORES, files={"curves.csv": b"step"})


@pytest.fixture(scope="module")
def out(tmp_path_factory, with_store):
    return with_store(tmp_path_factory.mktemp("runs"))


def steps(tracker, name):
    (run,) = tracker.store.runs()
    return sorted(point.step for point in tracker.mlflow.get_metric_history(run.info.run_id, name))


@pytest.mark.parametrize("lost", ["create_run", "log_batch", "log_artifacts", "set_terminated"])
def test_a_write_whose_reply_is_lost_is_repeated_with_no_duplicate(out, lost):
    tracker = Tracker(out, lost, "c1")
    tracker.reader = tracker.store  # As for a server.
    real = getattr(tracker.mlflow, lost)

    def unanswered(*arguments):
        real(*arguments)
        setattr(tracker.mlflow, lost, real)
        raise OSError

    setattr(tracker.mlflow, lost, unanswered)
    with pytest.raises(OSError):
        tracker.write(ENDED)
    tracker.write(ENDED)
    assert (steps(tracker, "loss"), steps(tracker, "seconds")) == (list(range(1, 501)), [0])
    assert steps(tracker, "drift_rel_ise") == list(range(1, 502))
    assert [(run.info.status, run.data.metrics["drift_rel_ise"]) for run in tracker.store.runs()] == [
        ("FINISHED", 0.001)
    ]


def test_a_later_driver_takes_up_a_failed_run_and_what_was_left_in_the_outbox(out, tmp_path):
    Tracker(out, "later", "c1").write(replace(BEGUN, status="FAILED", ended=1e9, tags={"error": "no"}))
    replace(ENDED, points=[(step, time.time(), values) for step, _, values in POINTS]).save(tmp_path)
    BackgroundWriter(tracker := Tracker(out, "later", "c1"), tmp_path, print).close()
    assert steps(tracker, "loss") == list(range(1, 501))
    assert [(run.info.status, "error" in run.data.tags) for run in tracker.store.runs()] == [("FINISHED", False)]
    assert not list(tmp_path.iterdir())


def test_results_of_other_code_are_kept_apart_unless_reused_and_then_the_page_says_so(out, tmp_path):
    Tracker(out, "versions", "c1").write(ENDED)
    tracker = Tracker(out, "versions", "c2")
    plan = Plan("versions", "quick", ["drift"], ["drift_rel_ise"], [], "c2", False, {})
    plan = replace(plan, trials={"ab": {"drift": "=<i>$x$", "method": "moments", "steps": 9}})
    tracker.announce(plan)
    assert list(plan.table(tracker.store.state().records).status) == ["pending"]
    tracker.announce(replace(plan, reuse=True))
    publishing.report(tracker.store, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ["1 of these results are reused" in page, "&lt;i&gt;" in page, "<i>" in page] == [True, True, False]
    assert b", =<i>$x$," in results.csv(plan.table({}))
    tracker.write(replace(ENDED, code="c2", scores=SCORES | {"seconds": 4.0}))
    assert tracker.store.state().records["ab"].scores["seconds"] == 4
    parents = {parent.run: parent.code for parent in tracker.store.parents()}
    assert sorted(parents[run.data.tags["mlflow.parentRunId"]] for run in tracker.store.runs()) == ["c1", "c2"]


def test_pyfunc_loads_a_runs_model_and_predicts_its_drift(out, relaxing_fit, tmp_path, monkeypatch):
    relaxing_fit.save(tmp_path)
    tracker, files = (
        Tracker(out, "model", "c1"),
        {f"model/{path.name}": path.read_bytes() for path in tmp_path.iterdir()},
    )
    tracker.write(replace(ENDED, files=files, scores=SCORES | {"param/a": math.nan}))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.store_uri(out))
    model, x = (
        mlflow.pyfunc.load_model(f"runs:/{tracker.records['ab', 'c1'].run}/model"),
        np.array([[0.0], [2.0], [3.0]]),
    )
    expected = relaxing_fit.params["k"] * (relaxing_fit.params["m"] - x)
    np.testing.assert_allclose(model.predict(x), expected)
    needs = Path(mlflow.pyfunc.get_model_dependencies(f"runs:/{tracker.records['ab', 'c1'].run}/model")).read_text()
    needs = {need.name: need for need in map(Requirement, needs.splitlines())}
    assert needs["snapsde"].url and version("torch") in needs["torch"].specifier
    assert model.metadata.flavors["python_function"]["env"]["virtualenv"] == "python_env.yaml"
    np.testing.assert_allclose(model.predict(pd.DataFrame({"time": [1, 0, 1], "x": x[:, 0]}, [7, 7, 2])), expected)


@pytest.mark.parametrize("name", ["what?", "100%25", "a b#c"])
def test_any_folder_holds_its_own_store_and_an_infinite_score(name, with_store, tmp_path):
    with_store(out := tmp_path / name)
    (tracker := Tracker(out, "odd", "c1")).write(replace(ENDED, scores={"up": math.inf, "down": -math.inf}))
    (run,) = store.Store(store.client(out), "odd").runs()
    assert store.record(run).scores.items() >= {("up", math.inf), ("down", -math.inf)}
    tracker.upload(run.info.run_id, {"note.txt": b"kept"})
    assert Path(tracker.store.artifact(run.info.run_id, "note.txt")).read_text() == "kept"
    assert [*tmp_path.iterdir()] == [out] and any(out.rglob("note.txt"))


def test_the_tables_read_as_mlflows_client_does(out):
    tracker = Tracker(out, "both", "c1")
    for key, update in {"a": BEGUN, "b": replace(ENDED, scores={"x": math.nan, "y": -math.inf}), "c": ENDED}.items():
        tracker.write(replace(update, key=key, began=ord(key)))
    tracker.mlflow.delete_run(tracker.records["c", "c1"].run)
    ours, theirs = (
        [(own.status, own.run, dict(own.tags), repr(sorted(own.scores.items()))) for own in reader.records()]
        for reader in (database.Database(out / "mlflow.db", "both"), tracker.store)
    )
    assert (ours, len(ours)) == (theirs, 2)


@pytest.mark.parametrize("writable", [True, False])
def test_a_store_that_was_moved_finds_its_artifacts(with_store, tmp_path, monkeypatch, writable):
    (tracker := Tracker(with_store(tmp_path / "a%20"), "moved", "c1")).write(ENDED)
    tracker.end("FINISHED")
    before = ((out := (tmp_path / "a%20").rename(tmp_path / "b é")) / "mlflow.db").read_bytes()
    monkeypatch.setattr(database, "os", SimpleNamespace(access=lambda path, mode: writable, W_OK=2))
    for reader in (database.opened(out, "moved"), store.Store(store.client(out), "moved")):
        assert Path(reader.artifact(tracker.records["ab", "c1"].run, "curves.csv")).read_text() == "step"
    assert ((out / "mlflow.db").read_bytes() != before) == writable


@given(st.text(max_size=300))
def test_any_parameter_has_a_name_that_mlflow_takes(name):
    _validate_metric_name(_metric_name(f"param/{name}"))
