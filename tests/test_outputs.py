"""Equations in words, predictions, validation, and saves that are cut short."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.mathtext import MathTextParser
from scipy.stats import wasserstein_distance
from typer.testing import CliRunner

import snapsde
from conftest import equation, ornstein_uhlenbeck, shared_data
from snapsde import SDE, InputError, Snapshots
from snapsde.folds import folds
from snapsde.model.naming import written
from snapsde.model.symbolic import latex
from snapsde.problems import problem
from snapsde_cli.main import app

HOSTILE = "=cmd|'/c' <b>$\\input{x}; `a`"


@given(st.text(min_size=1, max_size=12).filter(lambda name: name not in ("k", "K", "exp")))
def test_any_column_can_be_named_in_a_formula(name):
    known = equation(f"potential:k*{written(name)}^2", "1", (name,), [1.5])
    assert known.drift([2.0]).item() == -6


@pytest.mark.parametrize("spelling", ["`gene A`", "'gene A'", '"gene A"', "gene_A"])
def test_a_column_with_spaces_has_several_spellings(spelling):
    assert equation(f"-2*{spelling}", "1", ("gene A",)).drift([3.0]).item() == -6


@pytest.mark.parametrize(
    ("drift", "columns", "meant"),
    [
        ("a*x - b*X^3", ["x"], "x"),
        ("-k*Nanogg", ["Nanog"], "Nanog"),
        ("a*x - b*x^3", ["position"], "position"),
        ("-x1; -y", ["x1", "x2"], "x2"),
        ("-k*`gene a`", ["gene A"], "gene A"),
        ("potential:x^2 + Y^2", ["x", "y"], "y"),
    ],
)
def test_a_mistyped_column_is_not_taken_for_a_parameter(drift, columns, meant):
    with pytest.raises(InputError, match=f"Did you mean '?{meant}"):
        equation(drift, "1", tuple(columns))


@pytest.mark.parametrize(
    ("text", "typeset"),
    [
        ("2 - (x - 1)*(-3)", r"2 + 3 \left(x - 1\right)"),
        ("(x/2)^2 - -x", r"\left(\frac{x}{2}\right)^{2} + x"),
        ("-(x + alpha)^3", r"- \left(x + \alpha\right)^{3}"),
        ("(-x)^2 - (1 - x)", r"\left(- x\right)^{2} - 1 + x"),
        ("x/(2*y)/3 + 2*3*abs(x)", r"\frac{x}{2 \cdot 3 y} + 2 \cdot 3 \left|{x}\right|"),
        ("tanh(x)^2*log(x) - x + x", r"\tanh^{2}{\left(x \right)} \log{\left(x \right)} - x + x"),
    ],
)
def test_latex_keeps_the_order_of_operations(text, typeset):
    assert latex(text) == typeset
    MathTextParser("path").parse(f"${typeset}$")


def test_a_hostile_name_stays_text_everywhere(relaxing, tmp_path):
    fit = snapsde.fit(Snapshots(relaxing.times, relaxing.clouds, [HOSTILE]), SDE("linear"))
    fit.save(tmp_path / "fit")
    page = (tmp_path / "fit" / "report.html").read_text()
    assert "<b>" not in page + fit._repr_html_(figures=False)
    assert page.count("data:image/png") == 7
    assert r"\input" not in fit.latex()
    assert json.loads((tmp_path / "fit" / "result.json").read_text())["equation"]["latex"] == fit.latex()
    predict = ["predict", str(tmp_path / "fit"), "--times", "2", "--n", "5", "--out"]
    assert [CliRunner().invoke(app, [*predict, str(tmp_path / "p.csv")]).exit_code for _ in range(2)] == [0, 0]
    assert [*pd.read_csv(tmp_path / "p.csv")] == ["time", f" {HOSTILE}", "draw"]
    assert CliRunner().invoke(app, [*predict, str(tmp_path / "fit" / "result.json")]).exit_code
    assert snapsde.load(tmp_path / "fit").params == fit.params


def test_the_deepest_formula_can_be_fitted_and_shown(relaxing):
    fit = snapsde.fit(
        Snapshots(relaxing.times, [x[:50] for x in relaxing.clouds], ["x"]), SDE("-" * 198 + "k*x", "1"), steps=1
    )
    assert fit.summary().count("-" * 50) > 0
    assert f"{abs(fit.params['k']):.4g} x" in fit.latex()
    for deeper in ("-" * 201 + "x", "sin(" * 250 + "x" + ")" * 250):
        with pytest.raises(InputError, match="limit is 200"):
            SDE(deeper)


def test_the_potential_is_found_where_there_is_one():
    points = np.random.default_rng(0).normal(size=(5, 2))
    x, y = points.T
    assert equation("potential:x^2*y + y^4", "1", ("x", "y")).potential(points) == pytest.approx(x**2 * y + y**4)
    assert equation("-x + 0.01*y; -y", "1", ("x", "y")).potential(points) is None


@pytest.mark.slow
def test_predictions_carry_the_error_of_the_parameters():
    """Far ahead, each draw's mean lies at its own velocity times the time."""
    rng = np.random.default_rng(0)
    fit = snapsde.fit(Snapshots([0, 1], [rng.normal(0, 1, 200), rng.normal(2, 1.1, 200)]), SDE("v", "0.5"))
    means = fit.predict([40, 1], n=20_000).groupby(["time", "draw"]).x1.mean()[40]
    assert means.mean() == pytest.approx(40 * fit.params["v"], abs=0.3)
    assert means.std() == pytest.approx(40 * fit.stderr["v"], rel=0.25)


def test_validation_agrees_with_scipy_in_one_dimension(tmp_path):
    data = ornstein_uhlenbeck(400, 0, times=(0, 0.2, 0.6, 1.5))
    found = snapsde.validate(data, SDE("k*(m - x)", "s"))
    x = [np.sort(cloud[:, 0]) for cloud in data.clouds]
    assert [row.time for row in found.held_out] == [0.2, 0.6]
    assert found.held_out[0].w1_previous == pytest.approx(wasserstein_distance(x[0], x[1]))
    assert found.held_out[0].w1_transport == pytest.approx(wasserstein_distance((2 * x[0] + x[2]) / 3, x[1]))
    assert found.mean_w1 < found.mean("w1_transport") / 2
    found.save(tmp_path)
    assert json.loads((tmp_path / "validation.json").read_text())["mean_w1"] == found.mean_w1


def test_validation_never_shows_a_fit_the_snapshot_that_it_must_predict():
    rng = np.random.default_rng(0)
    data = Snapshots([0, 1, 2], [rng.normal(centre, 1, 500) for centre in (0, 6, 2)])
    assert snapsde.validate(data, SDE("v", "0.1")).mean_w1 == pytest.approx(5, abs=0.2)
    windowed = snapsde.validate(data, SDE("v", "0.1", window="all; x1 > 1; all"))
    assert windowed.mean_w1 == pytest.approx(5 - (2 / np.pi) ** 0.5, abs=0.25)


@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"id": "cell"}])
def test_a_fold_takes_its_components_from_the_rest_and_is_scored_on_those_of_all(options):
    """The snapshot that is left out lies far along an axis of its own."""
    rng, times = np.random.default_rng(0), np.repeat([0, 1, 2], 200)
    x = rng.normal(size=(600, 3)) + np.outer(times, [3, 2, 1]) + np.outer(times == 1, [0, 9, 0])
    table = (
        pd.DataFrame(x, columns=[*"abc"]).assign(time=times, cell=np.tile(range(200), 3)).sample(frac=1, random_state=0)
    )
    data, rest = (snapsde.read(own, columns=[*"abc"], pca=1, **options) for own in (table, table[table.time != 1]))
    (fold,) = folds(data, SDE("v", "1"), "time", 0, False)
    np.testing.assert_allclose(fold.rest.clouds, rest.clouds, atol=1e-9)
    before = data.preparation.apply(rest.preparation.undo(rest.clouds[0]))
    unit = np.concatenate(data.clouds).std() if data.preparation.standardize else 1
    expected = wasserstein_distance(before[:, 0], data.clouds[1][:, 0]) / unit
    assert (fold.baselines(1)[0], fold.w1(fold.sample(0), 1)) == pytest.approx((expected, expected))


def test_a_condition_that_is_left_out_has_no_part_in_the_components():
    rng, (times, doses) = np.random.default_rng(0), np.mgrid[:2, 1:4].reshape(2, -1).repeat(50, 1)
    x = rng.normal(size=(300, 2)) + np.column_stack([3 * times, 9 * (doses == 2)])
    table = pd.DataFrame(x, columns=["a", "b"]).assign(time=times, dose=doses)
    data, rest = (snapsde.read(own, condition="dose", pca=1) for own in (table, table[table.dose != 2]))
    fold = folds(data, SDE("v", "1"), "condition", 0, False)[1]
    np.testing.assert_allclose(fold.rest.clouds, rest.clouds, atol=1e-9)


@pytest.mark.slow
def test_the_default_beats_straight_lines_on_real_cells():
    found = snapsde.validate(snapsde.read(shared_data("emt.csv"), "samples", standardize=True))
    assert found.mean("w1_previous") == pytest.approx(2.303, abs=0.001)
    assert found.mean_w1 < 1.982


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_is_cut_short_anywhere_leaves_a_whole_fit(relaxing_fit, tmp_path, monkeypatch, killed):
    """A process that is killed cannot tidy up, so then every later change of the folder fails too."""
    new, rename = replace(relaxing_fit, theta=relaxing_fit.theta + 1), os.replace
    for last in range(6):
        relaxing_fit.save(tmp_path, figures=False)
        (tmp_path / "notes.txt").write_text("mine")
        before, calls = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}, []

        def failing(source, target, last=last, calls=calls):
            calls.append(Path(target).name)
            if len(calls) > last:
                raise KeyboardInterrupt
            rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            if killed:
                patch.setattr("snapsde.results.folders._settle", lambda folder: None)
            try:
                new.save(tmp_path, figures=False)
            except KeyboardInterrupt:
                calls.pop()
        whole = new if "result.json" in calls else relaxing_fit
        assert snapsde.load(tmp_path).theta.equal(whole.theta)
        assert killed or whole is new or {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert whole is new
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_another_programs_result_is_not_taken_for_a_fit(relaxing_fit, tmp_path):
    (tmp_path / "result.json").write_text('{"accuracy": 0.9}')
    (tmp_path / "model.safetensors").write_text("theirs")
    with pytest.raises(InputError, match="something other than a fit"):
        relaxing_fit.save(tmp_path)


def test_a_report_is_drawn_for_coordinates_that_do_not_act_on_each_other(tmp_path, few_paths):
    snapsde.fit(problem("double-well", 2).observe(300, 0), snapsde.SDE("cubic")).save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") > 5 and "link(s)" not in page
