"""Choosing among models, among a polynomial's terms, and among the next snapshots."""

import itertools
import json

import numpy as np
import pytest
import torch
from scipy import stats
from typer.testing import CliRunner

import snapsde
from conftest import equation, estimator, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.inference.selection import Selection
from snapsde.objectives.ensemble import feature_loss
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.problems import problem
from snapsde.problems.scores import selection_scores
from snapsde_cli.main import app

NESTED = ["a*x", "a*x - b*x^3", "c + a*x - b*x^3"]
RELAXING = SDE("k*(m - x)", "s")


def run(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments)])
    assert done.exit_code == 0, (done.output, done.exception)
    return " ".join(done.output.split())


@pytest.mark.slow
def test_the_true_one_of_three_nested_models_wins_and_the_process_shows_where_another_is_wrong(tmp_path):
    run("example", "bistable", "n=1000", "seed=1", "--out", data := tmp_path / "x.csv")
    said = run(
        "compare", data, *(part for own in [*NESTED, "gp"] for part in ("--drift", own)), "--out", tmp_path / "c"
    )
    models = json.loads((tmp_path / "c" / "comparison.json").read_text())["models"]
    assert [own["drift"] for own in models] == [*NESTED[1:], "gp", NESTED[0]]
    assert sum(own["weight"] for own in models) == pytest.approx(1)
    assert models[0]["p_value"] > 0.01 > 1e-9 > models[-1]["p_value"]
    assert models[0]["misfit"] > models[1]["misfit"] - 0.5
    assert "a*x lies outside the Gaussian process's band" in said
    assert "x^3 lies outside" not in said
    assert (tmp_path / "c" / "report.html").read_text().count("<img") == 4
    assert snapsde.load(tmp_path / "c" / "model-1").params == models[0]["parameters"]
    with pytest.raises(InputError, match="whose report would be lost"):
        snapsde.load(tmp_path / "c" / "model-2").save(tmp_path / "c", figures=False)


def test_one_model_written_in_two_ways_ties_and_none_may_fit(relaxing):
    tied = snapsde.compare(relaxing, [RELAXING, SDE("a - k*x", "s"), SDE("a - k*x", "s*x")], bounds={"m": (0, 9)})
    assert [own.weight for own in tied.models] == pytest.approx([0.5, 0.5, 0], abs=0.05)
    assert "do not decide" in str(tied)
    assert str(snapsde.compare(ornstein_uhlenbeck(500, 0), ["v", "-k*x"])).startswith("None of these models fits")


def test_tracks_are_compared_by_their_likelihood():
    """With a known noise, the gain of a steady drift is the square of its z score."""
    x = equation("0.2", "1").simulate(np.zeros(50), range(11))
    found = snapsde.compare(Snapshots(range(11), x, labelled=True), [SDE("0.5", "s"), SDE("v", "s")])
    moves, (free, held) = np.diff(x, axis=0), found.models
    gain = moves.size * np.log(np.mean((moves - 0.5) ** 2) / moves.var())
    assert (free.drift, held.misfit - free.misfit) == ("v", pytest.approx(gain, abs=0.1))


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        (["k*x"], {}, "from 2 to"),
        (["k*x", "k*x"], {}, "given twice"),
        (["k*x", "neural"], {}, "network"),
        (["k*x", "v"], {"method": "sliced"}, "moments or pairings"),
        (["k*x", "v"], {"init": {"q": 1}}, "parameter q"),
        (["k*x", SDE("v", window="x < 9")], {}, "same window"),
        (["k*x", SDE("v", measurement_noise="e")], {}, "all or to none"),
    ],
)
def test_what_cannot_be_compared_is_refused(relaxing, models, options, cause):
    with pytest.raises(InputError, match=cause):
        snapsde.compare(relaxing, models, **options)


@pytest.mark.parametrize("seed", range(3))
def test_inclusion_probabilities_are_those_of_enumeration(seed):
    rng, optional = np.random.default_rng(seed), np.arange(8) > 0
    design = 3 * (rng.normal(size=(30, 8)) + 4 * rng.normal(size=(30, 1)))
    y = design @ [1, 1, -0.15, 0.1, 0, 0, 0, 0] + rng.normal(size=30)
    every = np.array([(True, *own) for own in itertools.product([False, True], repeat=7)])
    logs = [
        stats.multivariate_normal(cov=np.eye(30) + design[:, own] @ design[:, own].T).logpdf(y)
        - stats.binom.logpmf(own.sum() - 1, 7, 0.5)
        for own in every
    ]
    shares = np.exp(logs - np.max(logs))
    best, chances = Selection.of(design, y, optional).sampled([~optional], rng)
    assert (best == every[shares.argmax()]).all()
    assert chances == pytest.approx(shares @ every / shares.sum(), abs=0.06)


@pytest.mark.slow
def test_the_terms_of_lotka_and_volterra_are_found(tmp_path):
    truth = problem("sparse-lotka-volterra")
    run("example", "sparse-lotka-volterra", "n=1000", "--out", data := tmp_path / "x.csv")
    said, fit = run("fit", data, "--drift", "poly:2", "--sparse", "--out", tmp_path / "f"), snapsde.load(tmp_path / "f")
    assert {name: value for name, value in fit.params.items() if name in fit.inclusion and value} == pytest.approx(
        truth.truth, rel=0.03
    )
    assert all((chance > 0.9) == (name in truth.truth) for name, chance in fit.inclusion.items())
    assert "*x^2" not in said.partition("parameter")[0]
    assert fit.drift([1, 1])[0] == pytest.approx([0.6, -0.7], abs=0.03)
    assert "each term belongs" in (tmp_path / "f" / "report.html").read_text()


@pytest.mark.parametrize("labelled", [False, True])
def test_the_links_of_a_network_are_found(labelled):
    truth = problem("sparse-network", 4)
    x = truth.follow(300, truth.times, np.random.default_rng(0))
    data = Snapshots(truth.times, x, labelled=True) if labelled else truth.observe(3000, 0)
    fit = snapsde.fit(data, truth.model)
    assert selection_scores(fit, truth.parameters(truth.model))["average_precision"] > 0.95
    assert len(fit.findings.dropped) >= 7


def test_only_a_polynomial_can_be_sparse(relaxing):
    with pytest.raises(InputError, match="--sparse needs --drift"):
        SDE("k*x", sparse=True)
    with pytest.raises(InputError, match="--sparse needs error bars"):
        snapsde.fit(relaxing, SDE("cubic", sparse=True), method="sliced")


def test_the_jacobian_of_an_affine_drift_is_that_of_finite_differences(monkeypatch):
    own = estimator(problem("sparse-network", 4).observe(400, 0), SDE("linear", "bidiagonal"))
    theta = own.starts[0] + 0.3 * torch.randn(len(own.starts[0]), generator=torch.manual_seed(0))
    experiment = own.experiment().resolved(theta)
    loss = feature_loss(experiment, own.space.series, 4)

    def jacobian():
        return LowFidelity(experiment, loss, own.space, theta, 2**14, own.seed).slopes(theta).halves.mean(0)

    closed = jacobian()
    monkeypatch.setattr("snapsde.objectives.affine_slopes.FEWEST_COORDINATES", 99)
    assert 0 < (closed - jacobian()).norm() < 0.08 * closed.norm()


def test_a_design_gives_the_errors_of_a_refit(tmp_path):
    (fit := snapsde.fit(ornstein_uhlenbeck(2000, 0, (0, 0.2, 0.5)), RELAXING)).save(tmp_path / "f", figures=False)
    assert "Measure next at t = 3." in run("design", tmp_path / "f", "--times", "0.05,0.5,3", "--n", 2000)
    plans = json.loads((tmp_path / "f-design" / "design.json").read_text())["candidates"]
    refit = snapsde.fit(ornstein_uhlenbeck(2000, 1, (0, 0.2, 0.5, 3)), RELAXING)
    assert plans[0]["errors"] == pytest.approx(refit.stderr, rel=0.2)
    assert plans[0]["errors"]["m"] < fit.stderr["m"] / 3
    assert "<img" in (tmp_path / "f-design" / "report.html").read_text()
    for times, cause in (([-1], "before the first"), ([], "from 1 to")):
        with pytest.raises(InputError, match=cause):
            snapsde.design(fit, times)


def test_a_design_gains_what_the_errors_lose_even_far_from_the_data():
    found = snapsde.design(snapsde.fit(problem("logistic").observe(500, 0), SDE("r*x", "0.25*x")), [0.5, 4], 500)
    assert found.best.time == 4
    for plan in found.plans:
        assert plan.gain == pytest.approx(np.log2(found.now["r"] / plan.errors["r"]), abs=0.05)


def test_a_design_says_when_no_time_will_do(relaxing):
    found = snapsde.design(snapsde.fit(relaxing, SDE("a*b*(m - x)", "s")), [0.2, 2])
    assert found.never == ("a", "b")
    assert "No time will separate a, b." in str(found)


def test_a_design_chooses_a_dose():
    """V is the level at a high dose, which no dose below K shows."""
    truth = problem("doses")
    data = truth.observe(500, 0)
    low = data.rows([np.full(n, c["dose"] <= 1) for n, c in zip(data.counts, truth.conditions, strict=True)])
    found = snapsde.design(snapsde.fit(low, truth.model), [4], 500, [{"dose": 0.3}, {"dose": 100}])
    assert found.best.condition == {"dose": 100}
    assert found.best.errors["V"] < found.now["V"] / 2


def test_a_design_from_draws_adds_the_information_of_the_closed_form():
    """Tracks give v to s / √(n t). A snapshot at T adds a mean whose variance is about s² T / n."""
    x = equation("0.2", "1").simulate(np.random.default_rng(0).normal(0, 0.1, 50), range(5))
    found = snapsde.design(snapsde.fit(Snapshots(range(5), x, labelled=True), SDE("v", "1")), [1, 2], 300)
    assert found.now["v"] == pytest.approx(200**-0.5, rel=0.1)
    assert [plan.errors["v"] for plan in found.plans] == pytest.approx([800**-0.5, 500**-0.5], rel=0.15)
