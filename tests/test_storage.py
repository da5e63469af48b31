import json

import numpy as np
import pytest

import snapsde
from snapsde import InputError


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
    assert (result["format"], result["method"], result["converged"]) == (1, "moments", True)
    assert result["warnings"] == relaxing_fit.findings.verdicts
    k = {"value": relaxing_fit.params["k"], "stderr": relaxing_fit.stderr["k"], "identified": True}
    assert result["parameters"]["k"] == k
    assert result["goodness_of_fit"]["p_value"] == relaxing_fit.p_value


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
        ("result.json", '{"format": 2}', "Upgrade"),
    ],
)
def test_damaged_and_later_folders_are_refused(relaxing_fit, tmp_path, name, content, cause):
    relaxing_fit.save(tmp_path, figures=False)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        snapsde.load(tmp_path)
