"""Particles that divide and die. Brownian motion with the rate g x stays Gaussian, which gives closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import snapsde
from conftest import assert_recovers, estimator, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.objectives.priors import Unknowns
from snapsde.objectives.shooting import Fidelity, Shooting
from snapsde.problems import problem
from snapsde.problems.scores import final_scores, pooled
from snapsde.rng import Seed
from snapsde_cli.main import app

TIMES = np.array([0, 0.5, 1, 1.5, 2])
G, S, M, FIRST = 0.6, 0.5, 0.2, 0.16


def law(t):
    """The mean, the variance and the size, for dx = S dB from N(0, FIRST), with the rate M + G x."""
    mean = G * (FIRST * t + S**2 * t**2 / 2)
    return mean, FIRST + S**2 * t, np.exp(M * t + G**2 * (FIRST * t**2 / 2 + S**2 * t**3 / 6))


def selected(n, seed, **extras):
    rng = np.random.default_rng(seed)
    return Snapshots(TIMES, [rng.normal(law(t)[0], law(t)[1] ** 0.5, n) for t in TIMES], "x", **extras)


@pytest.fixture(scope="module")
def known():
    return snapsde.fit(selected(4000, 0), SDE("0", "s", growth=f"{M} + {G}*x"))


def test_pushed_points_carry_their_expected_descendants(known):
    x, s = np.random.default_rng(0).normal(0, FIRST**0.5, 200_000), known.params["s"]
    pushed = known.push(x, 0, 2)
    assert_recovers(known, s=S)
    assert pushed.weights.mean() == pytest.approx(np.exp(2 * M + G**2 * (2 * FIRST + s**2 * 8 / 6)), rel=0.005)
    assert np.average(pushed.points[:, 0], weights=pushed.weights) == pytest.approx(
        G * (2 * FIRST + 2 * s**2), abs=0.01
    )
    np.testing.assert_array_equal(known.simulate(x[:9], [0, 2])[1], known.push(x[:9], 0, 2).points)
    np.testing.assert_allclose(known.growth([0, 1]), [M, M + G])
    assert not known.growth_stderr([0, 1]).any()


def test_a_prediction_has_equal_rows_even_where_weights_would_have_collapsed(known):
    later, s = known.sample(8, 40_000), known.params["s"]
    assert later.mean() == pytest.approx(G * (8 * FIRST + 32 * s**2), rel=0.05)
    assert later.var() == pytest.approx(FIRST + 8 * s**2, rel=0.15)
    assert known.predict([2], 20_000).x.mean() == pytest.approx(law(2)[0], abs=0.04)


def test_a_formulas_level_needs_the_sizes():
    sde = SDE("0", "s", growth="m + g*x")
    blind, sized = snapsde.fit(selected(3000, 1), sde), snapsde.fit(selected(3000, 1, sizes=7 * law(TIMES)[2]), sde)
    assert blind.findings.undetermined == ["m"]
    assert blind.params["g"] == pytest.approx(G, abs=3.5 * blind.stderr["g"])
    assert blind.growth(pooled(selected(3000, 1))).mean() == pytest.approx(0, abs=0.01)
    assert "relative to the population's mean" in " ".join(blind.summary().split())
    assert_recovers(sized, m=M, g=G, s=S)
    assert sized.p_value > 0.001
    assert sized.growth([0.0])[0] == pytest.approx(sized.params["m"])
    assert sized.growth_stderr([0.0])[0] == pytest.approx(sized.stderr["m"], rel=1e-3)


def test_a_rate_with_no_formula_beside_a_drift_with_one():
    fit = snapsde.fit(selected(3000, 2, sizes=law(TIMES)[2]), SDE("0", "s", growth="gp"))
    x = np.linspace(-0.6, 1.2, 10)
    assert (abs(fit.growth(x) - M - G * x) < 3.5 * fit.growth_stderr(x)).all()
    assert fit.growth_stderr(x).max() < 0.2
    assert_recovers(fit, s=S)


def test_without_sizes_even_a_jacobian_from_few_paths_knows_nothing_of_the_level():
    fitter = estimator(selected(500, 0), SDE("0", "0.5", growth="gp"))
    shooting = Shooting.of(fitter.experiment(), fitter.space.series, 4, Seed(0), Fidelity(500, 1000, 64, 1))
    theta = fitter.starts[0]
    sizes = shooting.jacobians(theta, Unknowns(fitter.space).directions(theta))[0].norm(dim=(0, 1))
    assert sizes[0] < 1e-4 * sizes[1]


def test_the_evidence_finds_growth_and_the_drift_is_then_right():
    truth = problem("dividing")
    fit = snapsde.fit(data := truth.observe(3000, 0))
    scores, x = final_scores(fit, truth, pooled(data)), pooled(data)
    assert fit.findings.grows
    assert scores["drift_rel_mse_data"] < 0.03
    assert scores["growth_correlation"] > 0.7
    assert scores["band_coverage"] > 0.9
    assert fit.growth(x).mean() == pytest.approx(0, abs=0.01)
    assert "the data need it" in fit.summary()


@pytest.mark.parametrize("unit", [1, 200])
@pytest.mark.slow
def test_a_growth_prior_in_any_unit_decides_what_the_snapshots_cannot(unit):
    data, rng = selected(1500, 3), np.random.default_rng(0)
    scores = [unit * (G * x[:, 0] + rng.normal(0, 0.3, len(x))) for x in data.clouds]
    fit, x = snapsde.fit(Snapshots(TIMES, data.clouds, growth_prior=scores)), np.linspace(-0.5, 1, 9)
    slope = np.polyfit(x, fit.growth(x), 1)[0]
    assert slope == pytest.approx(G, abs=0.2)
    assert (abs(fit.drift(x)) < 3 * fit.drift_stderr(x)).all()


def test_every_summary_says_what_it_assumed(relaxing_fit, known):
    assert "Growth: assumed to be none" in relaxing_fit.summary()
    assert not relaxing_fit.growth([1.0, 2]).any()
    assert (relaxing_fit.push([1.0, 2], 0, 1).weights == 1).all()
    np.testing.assert_allclose(
        relaxing_fit.drift_stderr([relaxing_fit.params["m"]])[0],
        relaxing_fit.params["k"] * relaxing_fit.stderr["m"],
        rtol=0.01,
    )
    assert "Growth: as given" in known.summary()
    assert "growth rate = 0.2 + 0.6*x" in known.summary()
    assert "sizes are not used" in snapsde.fit(selected(200, 0, sizes="rows"), SDE("v", "s")).summary()


@pytest.mark.slow
def test_the_command_reads_sizes_and_validates_with_weights(tmp_path):
    rng, counts = np.random.default_rng(0), (1500 * law(TIMES)[2]).round().astype(int)
    x = np.concatenate([rng.normal(law(t)[0], law(t)[1] ** 0.5, n) for t, n in zip(TIMES, counts, strict=True)])
    pd.DataFrame({"time": TIMES.repeat(counts), "x": x}).sample(frac=1, random_state=0).to_csv(
        tmp_path / "x.csv", index=False
    )
    model = [str(tmp_path / "x.csv"), "--drift", "0", "--diffusion", "0.5", "--growth", "m + g*x", "--sizes", "rows"]
    for command in ("fit", "validate"):
        done = CliRunner().invoke(app, [command, *model, "--out", str(tmp_path / "out")])
        assert done.exit_code == 0, done.output
    assert_recovers(snapsde.load(tmp_path / "out"), m=M, g=G)
    held = json.loads((tmp_path / "out" / "validation.json").read_text())
    assert held["mean_w1"] < 0.4 * held["mean_w1_previous"]


def test_sizes_follow_their_times_and_a_prior_its_rows():
    table = pd.DataFrame({"time": [2, 0, 2, 0, 2], "x": [0.1, 0.2, 0.3, 0.4, 0.5], "score": [1.5, 2.5, 3.5, 4.5, 5.5]})
    data = snapsde.read(table, sizes="1, 3", growth_prior="Score")
    assert (data.columns, data.sizes) == (("x",), (1, 3))
    assert [each.tolist() for each in data.growth_prior] == [[2.5, 4.5], [1.5, 3.5, 5.5]]
    assert snapsde.read(table, columns="x", sizes="rows").sizes == (2, 3)
    assert Snapshots([2, 0], [[1.0], [2.0]], sizes=[5, 1]).sizes == (1, 5)


@pytest.mark.parametrize(
    ("data", "model", "options", "cause"),
    [
        ({"sizes": [1, 2]}, {}, {}, "2 size"),
        ({"sizes": [1, 0, 2]}, {}, {}, "positive"),
        ({"sizes": "many"}, {}, {}, "'rows'"),
        ({"sizes": [1, 2, 3]}, {"window": "x < 9"}, {}, "window"),
        ({"sizes": [1, 2, 3]}, {}, {"same_particles": True}, "independent snapshots"),
        ({}, {"growth": "gp"}, {"same_particles": True, "method": "moments"}, "independent snapshots"),
        ({}, {"growth": "g*x"}, {"method": "sliced"}, "does not weigh"),
        ({}, {"drift": "neural", "growth": "gp"}, {}, "beside a network"),
        ({}, {"growth": "g; h"}, {}, "one formula"),
        ({}, {"growth": "None"}, {}, "Did you mean 'none'"),
        ({}, {"growth": "gp + x"}, {}, "not both"),
        ({"growth_prior": [np.ones(50)] * 3}, {"growth": "g*x"}, {}, "--growth gp"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(data, model, options, cause):
    plain = ornstein_uhlenbeck(50, 0)
    with pytest.raises(InputError, match=cause):
        snapsde.fit(Snapshots(plain.times, plain.clouds, "x", **data), SDE(**model), **options)
