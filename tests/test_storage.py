import json
from dataclasses import make_dataclass

import numpy as np
import pytest

import snapsde
from snapsde import InputError
from snapsde.results import storage


@pytest.mark.parametrize("kind", ["formula", "network"])
def test_a_loaded_fit_is_the_same_fit(kind, relaxing, relaxing_fit, tmp_path):
    fit = relaxing_fit if kind == "formula" else snapsde.fit(relaxing, method="sliced", steps=5)
    fit.save(tmp_path, figures=False)
    again = snapsde.load(tmp_path)
    assert (again.summary(), again.findings) == (fit.summary(), fit.findings)
    np.testing.assert_array_equal(again.sample(0.7, 50, seed=3), fit.sample(0.7, 50, seed=3))


def test_result_json_has_the_documented_fields(relaxing_fit, tmp_path):
    relaxing_fit.save(tmp_path, figures=False)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["format"], result["method"], result["converged"]) == (6, "moments", True)
    assert result["warnings"] == relaxing_fit.findings.verdicts
    k = {"value": relaxing_fit.params["k"], "stderr": relaxing_fit.stderr["k"], "identified": True}
    k["interval"] = [*relaxing_fit.intervals["k"]]
    assert result["parameters"]["k"] == k
    assert result["goodness_of_fit"]["p_value"] == relaxing_fit.p_value


def test_a_fit_still_opens_after_its_records_gain_a_field(relaxing_fit, tmp_path, monkeypatch):
    relaxing_fit.save(tmp_path, figures=False)
    for name in ("Findings", "Method", "Parameter", "GoodnessOfFit", "Preparation"):
        grown = make_dataclass(name, [("added", int, 7)], bases=(getattr(storage, name),), frozen=True)
        monkeypatch.setattr(storage, name, grown)
    again = snapsde.load(tmp_path)
    assert again.summary() == relaxing_fit.summary()
    assert {each.added for each in (again.findings, again.findings.method, again.findings.test, again.preparation)} == {
        7
    }


def test_a_row_keeps_its_exact_weight_in_a_saved_fit(tmp_path):
    x = np.r_[np.random.default_rng(0).normal(size=200), 50]
    data = snapsde.Snapshots([0, 1], [x, x + 1], weights=[np.r_[[1] * 200, 0.02]] * 2)
    snapsde.fit(data, snapsde.SDE("v", "0.1"), steps=1).save(tmp_path, figures=False)
    assert (snapsde.load(tmp_path).sample(0, 10**6) > 40).sum() == pytest.approx(100, abs=35)


def test_other_files_are_never_replaced(relaxing_fit, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="something other than a fit"):
        relaxing_fit.save(tmp_path, figures=False)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", "x", "damaged"),
        ("result.json", "{", "not a whole"),
        ("result.json", '{"format": 7}', "Upgrade"),
    ],
)
def test_damaged_and_later_folders_are_refused(relaxing_fit, tmp_path, name, content, cause):
    relaxing_fit.save(tmp_path, figures=False)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        snapsde.load(tmp_path)
