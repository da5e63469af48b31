"""What a release computed and stored still holds. `released/record.py` made the fixtures."""

import importlib
import json
import shutil
import sys
from dataclasses import replace
from functools import reduce
from io import StringIO

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import snapsde
from conftest import ROOT
from released.cases import CASES, measured, module
from snapsde.results import folders
from snapsde.validation import HeldOut
from snapsde_dashboards import publishing
from snapsde_dashboards.tracking import database, store
from snapsde_sweeps import rerun, study, sweep

RELEASED = ROOT / "tests" / "released"
RESULTS = json.loads((RELEASED / "results.json").read_text())
SHARE = 0.3
"""Of a standard error."""
# Where today's answer differs on purpose, it stands in place of the release's.
# The release took the features' covariance on too long a step, and rejected this true model at p = 0.001.
RESULTS["moments, a potential with full noise"]["test"][0] = 192.3
# It widened this error bar in place of a profile interval, which is 1.96 times the new one on either side.
RESULTS["moments, a window"]["stderr"]["a"] = 0.139


@pytest.mark.parametrize("name", CASES)
def test_a_seeded_fit_gives_what_the_release_gave(name):
    fit, then = CASES[name].fit(data := CASES[name].data(0)), RESULTS[name]
    assert [fit.findings.method.name, fit.converged, sorted(fit.findings.undetermined)] == then["verdict"]
    now = measured(fit, data)
    assert now.keys() == then["values"].keys()
    for key, (value, error) in then["values"].items():
        assert now[key] == pytest.approx(value, abs=SHARE * error, rel=1e-5), key
    assert {name: error for name, error in fit.stderr.items() if error} == pytest.approx(then["stderr"], rel=0.1)
    if test := then["test"]:
        assert fit.findings.test.dof == test[1]
        assert fit.findings.test.chi2 == pytest.approx(test[0], abs=SHARE * (2 * test[1]) ** 0.5, rel=0.05)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """It lies elsewhere than where it was written."""
    shutil.unpack_archive(RELEASED / "format-1.tar.xz", root := tmp_path_factory.mktemp("stored"))
    return root


@pytest.fixture
def detector(monkeypatch):
    """It is forgotten afterwards, because another test has a module of the same name."""
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    yield importlib.import_module("detector")
    del sys.modules["detector"]


@pytest.mark.parametrize(("version", "count"), [(1, 13), (2, 3), (3, 4), (4, 5), (5, 3), (6, 2)])
def test_every_stored_fit_opens_whole_and_can_be_saved_again(version, count, tmp_path_factory, tmp_path, detector):
    shutil.unpack_archive(RELEASED / f"format-{version}.tar.xz", stored := tmp_path_factory.mktemp("fits"))
    described = json.loads((stored / "described.json").read_text())
    assert len(described) == count
    for name, then in described.items():
        written = json.loads((stored / "fits" / name / "result.json").read_text())
        assert written["format"] == version
        snapsde.load(stored / "fits" / name, drift=module()).save(tmp_path, figures=False)
        for fit in (snapsde.load(each, drift=module()).at_snapshot(-1) for each in (stored / "fits" / name, tmp_path)):
            last = fit.findings.times[-1]
            assert fit.params == {key: each["value"] for key, each in written["parameters"].items()}
            assert fit.stderr == {key: each["stderr"] for key, each in written["parameters"].items()}
            assert fit.p_value == pytest.approx(written["goodness_of_fit"]["p_value"])
            assert (len(fit.findings.verdicts), fit.tracks is None) == (len(written["warnings"]), not written["linked"])
            np.testing.assert_allclose(fit.drift(then["points"], last), then["drift"], rtol=1e-5, atol=1e-6)
            np.testing.assert_allclose(fit.diffusion(then["points"], last), then["diffusion"], rtol=1e-5, atol=1e-6)
            for member in then.keys() & {"drift_stderr", "growth", "growth_stderr"}:
                np.testing.assert_allclose(
                    getattr(fit, member)(then["points"], last), then[member], rtol=1e-4, atol=1e-6
                )
        later = {"observed": fit.observe(last, 20_000), "predicted": fit.predict([last], 20_000)[list(fit.columns)]}
        for kind, points in later.items():
            quartiles = np.nanquantile(points, [0.25, 0.5, 0.75], axis=0)
            assert (abs(quartiles - then[kind]) < 0.04 * np.ptp(quartiles, axis=0)).all(), (name, kind)
        again = json.loads((tmp_path / "result.json").read_text())
        for each in again["parameters"].values() if version < 5 else ():
            del each["interval"]
        again["preparation"] = {key: again["preparation"][key] for key in written["preparation"]}
        for key in written.keys() - {"format", "equation", "model", "goodness_of_fit", "warnings"}:
            assert again[key] == written[key], (name, key)


def test_a_stored_validation_has_todays_fields_and_is_known_as_ours(stored):
    then, case = json.loads((stored / "validation" / "validation.json").read_text()), CASES["moments, weights"]
    snapsde.validate(case.data(0), snapsde.SDE("linear")).save(stored / "validation")
    now = json.loads((stored / "validation" / "validation.json").read_text())
    assert now.keys() - {"hold_out"} == then.keys()
    assert now["held_out"][0].keys() - {"condition"} == then["held_out"][0].keys()
    assert now["mean_w1_transport"] == pytest.approx(then["mean_w1_transport"])


def test_a_stored_validation_of_conditions_is_known_as_ours(tmp_path):
    shutil.unpack_archive(RELEASED / "format-4.tar.xz", tmp_path)
    then = json.loads((tmp_path / "validation" / "validation.json").read_text())
    assert (then["format"], folders.own_files(tmp_path / "validation")) == (2, {"validation.json"})
    assert then["held_out"][0].keys() == HeldOut.__dataclass_fields__.keys()


def test_a_stored_comparison_and_design_are_known_as_ours(tmp_path):
    shutil.unpack_archive(RELEASED / "format-5.tar.xz", tmp_path)
    for kind in ("comparison", "design"):
        assert folders.own_files(tmp_path / kind) == {f"{kind}.json", "report.html"}
    for model in json.loads((tmp_path / "comparison" / "comparison.json").read_text())["models"]:
        assert snapsde.load(tmp_path / "comparison" / model["folder"]).params == model["parameters"]


def test_a_stored_fate_map_is_known_as_ours_and_a_stored_clamp_holds(tmp_path):
    shutil.unpack_archive(RELEASED / "format-6.tar.xz", tmp_path)
    assert folders.own_files(tmp_path / "fates") == {"fates.json", "report.html"}
    fit = snapsde.load(tmp_path / "fits" / "a gene held")
    assert fit.preparation.undo(fit.sample(1, 20))[:, 0] == pytest.approx(0.5)
    assert (fit.preparation.embedding, fit.preparation.embedded.shape) == ("umap", (750, 5))


def as_pandas_2_read(text):
    """It summed the first 17 digits in double precision, and then scaled. A key is a hash of the numbers as read."""
    whole, _, fraction = text.lstrip("-").partition(".")
    digits = (whole + fraction)[:17]
    value = reduce(lambda total, digit: total * 10 + int(digit), digits, 0.0) / 10.0 ** (len(digits) - len(whole))
    return -value if text.startswith("-") else value


def test_a_trial_whose_file_was_read_by_pandas_2_runs_again(tmp_path):
    shutil.unpack_archive(RELEASED / "store-2.tar.xz", tmp_path)
    keys, said = pd.read_csv(tmp_path / "runs/small/trials.csv", dtype=str).set_index("estimator").key, []
    trial, record = rerun.in_store(keys["previous"], tmp_path / "runs")
    moved = replace(trial, table=replace(trial.table, path=str(tmp_path / "wells.csv")))
    scores = rerun.run(moved, record, said.append).scores
    assert "last digits" in said[1]
    assert scores["w1"] == pytest.approx(record.scores["w1"], rel=1e-9)


def test_a_stored_benchmark_is_reported_and_its_trials_are_todays(tmp_path):
    shutil.unpack_archive(RELEASED / "store-2.tar.xz", tmp_path)
    publishing.report(database.opened(tmp_path / "runs", "small"), tmp_path / "report.html")
    assert "theirs 0.250" in (tmp_path / "report.html").read_text()
    pd.read_csv(tmp_path / "wells.csv", dtype=str).map(as_pandas_2_read).to_csv(tmp_path / "wells.csv", index=False)
    for trial in study.load(str(tmp_path / "small.yaml")).trials:
        assert rerun.in_store(trial.key, tmp_path / "runs")[0].config == trial.config


def test_a_stored_sweep_is_reported_reused_and_given_what_its_outbox_held(stored, monkeypatch):
    runs, before = stored / "runs", pd.read_csv(stored / "runs/small/trials.csv", dtype={"key": str})
    publishing.report(store.Store(store.client(runs), "small"), stored / "report.html")
    assert "2 finished" in (stored / "report.html").read_text()

    monkeypatch.setattr(sweep, "connect", lambda workers: pytest.fail("No trial should run again."))
    for asked in (["grid.seed=[1]", "grid.method=[moments]"], []):
        again = study.load(str(stored / "small.yaml"), [f"out={runs}", "reuse=true", *asked])
        assert set(sweep.run(again, Console(file=StringIO())).status) == {"finished"}
    after = pd.read_csv(runs / "small/trials.csv", dtype={"key": str})
    pd.testing.assert_frame_equal(after[before.columns], before)
    assert not list(runs.glob("small/.outbox/*"))

    trial, record = rerun.in_store(before.key[0], runs)
    assert trial == again.trials[0]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.store_uri(runs))
    model = mlflow.pyfunc.load_model(f"runs:/{record.run}/model")
    assert model.predict(np.zeros((1, 1))).item() == pytest.approx(record.scores["param/a0_x1"])
