"""Fates and perturbations, beside closed forms and an independent simulator."""

import json
import math
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import integrate, stats
from typer.testing import CliRunner

import snapsde
from known import cloud, known
from snapsde import SDE, InputError
from snapsde.data.readers import to_table
from snapsde.problems import problem
from snapsde.problems.circuits import question_scores
from snapsde_cli.main import app
from snapsde_dashboards import animation, fit_figures
from snapsde_dashboards.plane import Plane

SIDES = {"up": "x > 0", "down": "x <= 0"}
pytestmark = pytest.mark.filterwarnings("ignore:.*lies outside the data")


@pytest.fixture(scope="module")
def drifting():
    return known(SDE("v; -y", "1"), cloud([0, 0], 1), v=(0.3, 0.05))


@pytest.mark.parametrize("n", [3, 100, 20_000])
def test_a_brownian_particles_fate_and_its_interval(drifting, n):
    x, when = cloud([0, 0], 1, n), np.resize([0.0, 1.0], n)
    found = drifting.fate_map(x, when, 2, SIDES)
    true, low, high = (stats.norm.cdf((x[:, 0] + v * (2 - when)) / (2 - when) ** 0.5) for v in (0.3, 0.202, 0.398))
    assert abs(found.probabilities.up - true).mean() < 0.01
    assert found.probabilities.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)
    assert 0.85 < (found.high.up - found.low.up).sum() / (high - low).sum() < 1.7
    assert ((found.low.up <= true) & (true <= found.high.up)).mean() > 0.99


def test_only_the_coordinate_that_decides_is_a_driver(drifting):
    x = cloud([0, 0], 1, 2000)
    drivers = drifting.fate_map(x, 0, 2, SIDES).drivers.set_index(["fate", "gene"])
    spread = np.concatenate([drifting.places(k) for k in (0, 1)])[:, 0].std()
    assert drivers.effect["up", "x"] == pytest.approx(stats.norm.pdf(0.6, scale=3**0.5) * spread, rel=0.06)
    assert abs(drivers.effect["up", "y"]) < 0.01


def test_the_time_to_commitment_is_that_of_brute_force():
    fit, x = known(SDE("0", "1"), cloud(0, 1), (0.0, 1.0)), np.array([0, 0.6, 3])
    t, rng = np.arange(8) / 8, np.random.default_rng(0)
    paths = x[:, None, None] + np.pad(rng.normal(0, 8**-0.5, (3, 4000, 7)).cumsum(2), ((0, 0), (0, 0), (1, 0)))
    waiting = (abs(paths) < stats.norm.ppf(0.9) * (1 - t) ** 0.5).cumprod(2).sum(2).mean(1) / 8
    found = fit.fate_map(x, 0, 1, SIDES).commitment
    assert found[2] == 0 and [*found[:2]] == pytest.approx(waiting[:2] - 1 / 16, abs=0.05)


def test_a_double_wells_fates_are_its_splitting_probabilities():
    fit, x = known(SDE("x - x^3 + 0.05", "0.3"), cloud(0, 0.3), (0.0, 3.0, 8.0)), np.linspace(-0.5, 0.5, 9)

    def scale(end):
        return integrate.quad(lambda u: math.exp(-(u * u - u**4 / 2 + 0.1 * u) / 0.09), -0.97, end)[0]

    found = fit.fates(x, 0, 8)
    assert [*found] == ["attractor 1", "attractor 2"]
    assert [*found["attractor 2"]] == pytest.approx([scale(end) / scale(1.02) for end in x], abs=0.025)


def test_with_growth_a_fate_is_a_share_of_the_descendants():
    """Weights exp(g ∫x dt) shift the end of a Brownian path by g t²/2, and a cell at x has exp(g x t) of them."""
    fit, x = known(SDE("0", "1", growth="0.5*x"), cloud(0, 0.5)), cloud(0, 0.5, 500)[:, 0]
    found, true = fit.fate_map(x, 0, 2, SIDES), stats.norm.cdf((x + 1) / 2**0.5)
    assert abs(found.probabilities.up - true).mean() < 0.012
    assert abs(fit.fates(x, 0, 2, SIDES, descendants=False).up - stats.norm.cdf(x / 2**0.5)).mean() < 0.01
    ancestry = true * np.exp(x) / (true * np.exp(x)).sum()
    assert abs(found.ancestors.up - ancestry).sum() < 0.06
    assert found.shares.share[0] == pytest.approx(np.average(true, weights=np.exp(x)), abs=0.01)
    assert found.low.isna().all(axis=None)


def test_cells_that_interact_feel_the_population_and_not_each_other():
    fit = known(SDE("mean(x) - x", "0.2"), cloud(2, 0.3), (0.0, 4.0))
    assert fit.fates([-3.0, -2.0], 0, 4, {"with the rest": "1 < x < 3"}).to_numpy().min() > 0.99


def test_cell_types_are_learned_from_the_last_snapshot(drifting):
    x = np.concatenate([cloud([0, 0], 1, 200), drifting.sample(2, 2000)])
    table = pd.DataFrame(x, columns=["x", "y"]).assign(time=np.repeat([0, 2], [200, 2000]))
    table["type"] = pd.Series(np.where(table.x > 0, "B cell", "T cell")).where(table.time > 0)
    found = drifting.fates(table, types="type")
    assert abs(found["B cell"][:200] - stats.norm.cdf((x[:200, 0] + 0.6) / 2**0.5)).mean() < 0.02
    assert (found["B cell"][200:].round() == (x[200:, 0] > 0)).mean() > 0.98


def test_what_has_no_fate_gets_a_clear_message(drifting):
    with pytest.warns(RuntimeWarning, match="No path from these cells is in 'far'"):
        assert not drifting.fates([[0, 0]], 0, 1, {"far": "x > 50", "near": "x < 1"}).far.any()
    for arguments, message in [
        (([[0, 0]], 0, 1), "no attractor"),
        (([[0, 0]], 0, 1, {"A": "z > 0"}), "Unknown column or gene 'z'"),
        (([[0, 0]], 0, 1, {"A": "x"}), "inequalities"),
        (([[0, 0]], 0, 1, ["x > 0"]), "by name"),
        (([[0, 0]], 3, 1, SIDES), "before the cells' own"),
        (([[0, 0]], None, 1, SIDES), "Give the cells' time"),
        (([[0, np.nan]], 0, 1, SIDES), "finite"),
        ((None, None, None, None, "type"), "Give the cells too"),
    ]:
        with pytest.raises(InputError, match=message):
            drifting.fates(*arguments)


@pytest.fixture(scope="module")
def cascade():
    return known(SDE("2 - x; k*x - y", "0.3"), cloud([2, 1], 0.3, 2000), k=(1.0, 0.1))


def test_a_clamp_shifts_what_lies_downstream_with_the_parameters_band(cascade):
    shift = cascade.shift([1, 2], {"x": 0.5}, fates={"high": "y > 1"}).set_index(["name", "time"])
    true = -1.5 * (1 - np.exp([-1, -2]))
    assert [*shift["shift"]["y"]] == pytest.approx(true, abs=0.02)
    assert [*(shift.high - shift.low)["y"]] == pytest.approx(-2 * 0.196 * true, rel=0.1)
    assert [*shift.after["x"]] == pytest.approx([0.5, 0.5]) and shift["shift"]["high", 2] < -0.9
    held = cascade.perturb({"x": 0.5})
    assert held.predict([0, 1], 200).x.to_numpy() == pytest.approx(0.5)
    assert held.drift([[7, 0]])[0] == pytest.approx([0, 0.5]) and not held.diffusion([[7, 0]])[0, 0].any()
    ((_, state),) = held.fixed_points().iterrows()
    assert [state.x, state.y, state.y_stderr, *state.rates] == pytest.approx([0.5, 0.5, 0.05, -1], rel=0.1)
    assert cascade.drift([[7, 0]])[0] == pytest.approx([-5, 7])


@pytest.mark.parametrize(("drift", "name", "value"), [("a - k*x", "a", 3.0), ("linear", "f_x[1]", 3.0)])
def test_a_changed_parameter_leaves_the_rest_and_survives_saving(relaxing, drift, name, value, tmp_path):
    fit = snapsde.fit(relaxing, SDE(drift))
    fit.perturb(params={name: value}).save(tmp_path, figures=False)
    changed, rate = snapsde.load(tmp_path), -fit.jacobian([0]).item()
    assert changed.values == pytest.approx(fit.values | {name: value})
    assert f"with {name} set to 3" in changed.summary()
    assert changed.drift_stderr([0]) == pytest.approx(0, abs=1e-6) and changed.drift_stderr([2]) > 0.01
    assert changed.fixed_points().x.item() == pytest.approx(value / rate, rel=1e-4)
    assert fit.shift(9, params={name: value})["shift"].item() == pytest.approx(
        (value - fit.params[name]) / rate, rel=0.01
    )
    for change, message in [
        ({"params": {"q": 1}}, "Unknown parameter"),
        ({"clamp": {"x": "low"}}, "a number"),
        ({}, "Give a change"),
    ]:
        with pytest.raises(InputError, match=message):
            fit.perturb(**change)


def test_a_held_count_is_a_constant_rate_for_the_other():
    fit = known(SDE("2 - x; x - y", "reactions"), np.random.default_rng(0).poisson(2, (300, 2)), counts=("x", "y"))
    x, y = fit.perturb({"x": 5}).sample(8, 4000).T
    assert x == pytest.approx(5) and [y.mean(), y.var()] == pytest.approx([5, 5], rel=0.08)
    assert fit.fates([[0, 0]], 0, 1, {"none": "x <= 0"}).none.item() == pytest.approx(
        math.exp(2 / math.e - 2), abs=0.02
    )


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    """A default fit of cells in an h5ad file, which has a UMAP and cell types."""
    truth, folder = problem("lopsided-switch", 3), tmp_path_factory.mktemp("switch")
    data = truth.observe(1000, 0)
    x = np.concatenate(data.clouds)
    obs = pd.DataFrame({"time": np.repeat(data.times, data.counts), "type": np.where(x[:, 0] > x[:, 1], "=A", "B/C")})
    cells = anndata.AnnData(x, obs.set_axis([f"c{i}" for i in obs.index]), pd.DataFrame(index=[*data.columns]))
    cells.obsm["X_umap"] = x[:, :2] @ [[0, 2], [-1, 0]]
    cells.write_h5ad(folder / "cells.h5ad")
    snapsde.fit(snapsde.read(cells)).save(folder / "fit", figures=False)
    return folder, snapsde.load(folder / "fit"), truth, data


@pytest.mark.slow
def test_a_fit_with_no_formula_answers_as_the_truth_does(switch):
    scores = question_scores(*switch[1:])
    assert scores["states_right"] and scores["fate_error"] < 0.06 and scores["fate_coverage"] > 0.8, scores
    assert scores["knockout_error"] < 0.25, scores


def test_bands_widen_as_a_clamp_leaves_the_data(switch):
    near, far = (switch[1].shift(3, {"x1": value}).iloc[1] for value in (1.5, 6))
    assert near.outside < 0.2 and far.outside == 1
    assert far.high - far.low > 5 * (near.high - near.low)


def test_the_report_is_drawn_on_the_users_embedding_and_moves(switch, tmp_path):
    captions = " | ".join(images := fit_figures.figures(fit := switch[1]))
    for words in ("The drift, on the data's own umap", "Each cell's fate", "Inferred regulation"):
        assert words in captions
    (tmp_path / "film.png").write_bytes(next(png for caption, png in images.items() if "moving" in caption))
    assert Image.open(tmp_path / "film.png").n_frames >= animation.FRAMES
    plane = Plane.of(fit)
    drift = fit.drift(plane.points)
    assert np.corrcoef(plane.moves(drift).ravel(), (drift[:, :2] @ [[0, 2], [-1, 0]]).ravel())[0, 1] > 0.999


def test_the_command_writes_a_table_or_a_new_h5ad_file_and_replaces_nothing_else(switch, monkeypatch):
    monkeypatch.chdir(switch[0])
    before = (switch[0] / "cells.h5ad").read_bytes()

    def run(*arguments):
        return CliRunner().invoke(app, ["fates", "fit", *arguments])

    done = run("--until", "5", "--out", "f.csv", "--clamp", "x1=0.2")
    assert "Stable states" in done.output and "the shift" in done.output, done.exception
    table = pd.read_csv("f.csv")
    assert len(table) == 5000 and table["attractor 1"][table.time == 0].min() > 0.95
    assert run("--data", "cells.h5ad", "--types", "type", "--out", "out.h5ad", "--report", "page").exit_code == 0
    cells = anndata.read_h5ad("out.h5ad")
    assert [*cells.obsm["snapsde_fates"]] == ["=A", "B_C"] and cells.obs.term_states_fwd.count() == 60
    assert json.loads((switch[0] / "page" / "fates.json").read_text())["fates"] == ["=A", "B/C"]
    for out in ("cells.h5ad", "out.h5ad"):
        assert "Choose another file" in str(run("--data", "cells.h5ad", "--out", out).exception)
    assert run("--region", "x1 >= x2", "--out", "g.csv").exit_code == 2
    assert (switch[0] / "cells.h5ad").read_bytes() == before
    done = CliRunner().invoke(
        app, ["predict", "fit", "--times", "2", "--n", "100", "--clamp", "x2=1", "--out", "p.csv"]
    )
    assert "x2 held at 1" in done.output and pd.read_csv("p.csv").x2.to_numpy() == pytest.approx(1)


def test_annotating_replaces_only_its_own_entries(drifting):
    x = cloud([0, 0], 1, 50)
    cells = anndata.AnnData(x, pd.DataFrame({"time": 0.0}, [*map(str, range(50))]), pd.DataFrame(index=["x", "y"]))
    with pytest.warns(RuntimeWarning, match="No fates were written"):
        drifting.annotate(cells)
    np.testing.assert_allclose(cells.layers["snapsde_velocity"], np.c_[[0.3] * 50, -x[:, 1]], atol=1e-6)
    np.testing.assert_allclose(cells.obsm["velocity_snapsde_stderr"], [[0.05, 0]] * 50, atol=1e-6)
    cells.obsm["lineages_fwd"], cells.obs["mine_growth"], fates = x, 7, drifting.fate_map(cells, regions=SIDES)
    with pytest.warns(RuntimeWarning, match=r"lineages_fwd.*were kept"):
        drifting.annotate(cells, fates=fates)
    with pytest.raises(InputError, match=r"already have obs..mine_growth"):
        drifting.annotate(cells, "mine", fates=False)
    assert (cells.obsm["lineages_fwd"] == x).all() and "X_mine" not in cells.obsm and "snapsde_fate_up" in cells.obs
    with warnings.catch_warnings(action="error"):
        drifting.annotate(cells, fates=fates, overwrite=True)
    np.testing.assert_allclose(cells.obsm["lineages_fwd"], fates.probabilities, atol=1e-6)


def test_scanpy_plots_the_result_and_cellrank_computes_the_same_fates_from_it(switch):
    """It needs the extra `cells`: `make test-cells` runs it."""
    scanpy, cellrank = (pytest.importorskip(name) for name in ("scanpy", "cellrank"))
    switch[1].annotate(cells := anndata.read_h5ad(switch[0] / "cells.h5ad"))
    keys = ["snapsde_fate", "snapsde_fate_attractor 1", "snapsde_commitment", "term_states_fwd"]
    assert len(scanpy.pl.embedding(cells, "umap", color=keys, show=False)) == len(keys)
    ours = cellrank.Lineage.from_adata(cells, backward=False)
    assert [*ours.names] == ["attractor 1", "attractor 2"]
    scanpy.pp.neighbors(cells, use_rep="X_snapsde", transformer="sklearn")
    kernel = cellrank.kernels.VelocityKernel(cells, attr="obsm", xkey="X_snapsde", vkey="velocity_snapsde")
    estimator = cellrank.estimators.GPCCA(
        kernel.compute_transition_matrix(similarity="cosine", show_progress_bar=False)
    )
    estimator.set_terminal_states(cells.obs.term_states_fwd)
    estimator.compute_fate_probabilities(solver="direct", use_petsc=False, show_progress_bar=False)
    assert np.corrcoef(estimator.fate_probabilities["attractor 1"].X.ravel(), ours["attractor 1"].X.ravel())[0, 1] > 0.9


def test_a_labs_table_keeps_its_rows_barcodes_markers_and_days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = to_table(problem("double-well", 2).observe(150, 0)).set_axis(["Day", "c-Kit", "PU.1"], axis=1)
    table = table.assign(Day=table.Day.map("d{:g}".format), Barcode=[f"=A{i}" for i in table.index], Plate="007")
    (table := table.sample(frac=1, random_state=0)).to_csv("cells.csv", index=False)
    snapsde.fit(snapsde.read("cells.csv", time="Day", columns=["c-Kit", "PU.1"]), SDE("cubic")).save("fit", False)

    def run(*arguments):
        return CliRunner().invoke(app, ["fates", "fit", "--region", "A=c-Kit>PU.1", "--out", "f.csv", *arguments])

    assert run("--data", "cells.csv", "--until", "24h").exit_code == 0
    found, last = pd.read_csv("f.csv", dtype={"Plate": str}), (table.Day == "d1").to_numpy()
    assert [*found.Barcode] == [*" " + table.Barcode] and {*found.Plate} == {"007"}
    assert [*found.A[last]] == [*(table["c-Kit"] > table["PU.1"])[last]]
    assert "shuffled sample" in run().output and pd.read_csv("f.csv").cell.str.startswith("sampled-").all()
    assert "in days" in str(run("--until", "2x").exception)
