"""Intervals and predictions where parameters trade off; a test and error bars for every method."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import snapsde
from conftest import equation, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.optimize.levenberg import Levenberg
from snapsde.problems import problem
from snapsde.rng import Seed, even_normals

SLOW = problem("slow-relaxation")


def both_ways(seed):
    data = SLOW.observe(1000, seed)
    return snapsde.fit(data, SLOW.model), snapsde.fit(data, SDE("a - k*x", "s"))


@pytest.fixture(scope="module")
def bounded():
    return both_ways(0)


@pytest.fixture(scope="module")
def unbounded():
    return next(pair for pair in map(both_ways, range(1, 30)) if 1.1 < pair[1].params["k"] / pair[1].stderr["k"] < 1.8)


def fieller(fit):
    """The ratios m at which a - m k is 1.96 standard errors from zero. The drift at x = m is just that."""

    def excess(m):
        return abs(fit.drift([m])[0, 0]) - 1.96 * fit.drift_stderr([m])[0, 0]

    ratio = fit.params["a"] / fit.params["k"]
    return [optimize.brentq(excess, ratio, far) if excess(far) > 0 else math.inf for far in (0, 1e6)]


def test_a_ratio_has_fiellers_interval(bounded, unbounded):
    for ratio, linear in (bounded, unbounded):
        assert 1 / np.array(ratio.intervals["m"]) == pytest.approx(1 / np.array(fieller(linear)), abs=0.008)
        assert ratio.intervals["k"] == pytest.approx(linear.intervals["k"], abs=0.006)
    assert bounded[0].intervals["m"][1] < unbounded[0].intervals["m"][1] == math.inf
    assert "on one side only" in unbounded[0].summary()


def test_a_prediction_does_not_depend_on_how_the_model_is_written(bounded, unbounded):
    for pair in (bounded, unbounded):
        ratio, linear = (fit.bands([3, 20]) for fit in pair)
        width = (linear.high - linear.low).to_numpy()
        assert width[0] < 0.3
        for end in ("low", "high"):
            assert (abs(ratio[end] - linear[end]) < 0.1 * width).all()


def test_a_band_is_that_of_the_closed_form(bounded):
    fit = bounded[1]
    a, k, _ = np.array([fit.dynamics.report(theta).tolist() for theta in fit.drawn(256, 0)]).T
    start = SLOW.observe(1000, 0).clouds[0].mean()
    low, high = np.quantile(a / k + (start - a / k) * np.exp(-10 * k), [0.025, 0.975], method="hazen")
    (band,) = fit.bands([10]).itertuples()
    assert (band.low, band.high) == pytest.approx((low, high), abs=0.05 * (high - low))


def test_open_ends_and_draws_are_stored(unbounded, tmp_path):
    (fit := unbounded[0]).save(tmp_path, figures=False)
    stored = json.loads((tmp_path / "result.json").read_text())["parameters"]["m"]["interval"]
    assert stored == [fit.intervals["m"][0], None]
    assert snapsde.load(tmp_path).intervals == fit.intervals
    assert snapsde.load(tmp_path).predict([2], 200).equals(fit.predict([2], 200))


@pytest.mark.parametrize("bounds", [None, {"K": (0, None)}])
def test_draws_stay_in_a_curved_valley(bounds):
    truth = problem("saturating")
    fit = snapsde.fit(data := truth.observe(1500, 1), truth.model, bounds=bounds)
    later, last = fit.predict([4], 20_000), data.clouds[-1]
    assert (later.x.mean(), later.x.std()) == pytest.approx((last.mean(), last.std()), abs=0.04)
    assert later.groupby("draw").x.mean().sub(last.mean()).abs().max() < 0.15
    assert all(fit.intervals[name][0] <= true <= fit.intervals[name][1] for name, true in truth.truth.items())
    assert not bounds or fit.intervals["K"][0] >= 0


@pytest.mark.slow
def test_a_rate_that_the_snapshots_miss_has_a_lower_limit_alone(monkeypatch):
    """At t = 1 the mean is within 2 exp(-k) of its level, and its error is about 0.025."""
    monkeypatch.setattr("snapsde.estimators.moments.helpful_snapshot", lambda *given: None)  # For speed.
    fit = snapsde.fit(problem("fast-relaxation").observe(1000, 0), SLOW.model)
    assert 2.5 < fit.intervals["k"][0] < 4.5
    assert fit.intervals["k"][1] == math.inf
    assert np.diff(fit.intervals["m"]) < 0.1


def test_a_well_determined_fit_keeps_its_symmetric_bars(relaxing_fit):
    for name, ends in relaxing_fit.intervals.items():
        reach = (np.array(ends) - relaxing_fit.params[name]) / relaxing_fit.stderr[name]
        assert reach == pytest.approx([-1.96, 1.96], abs=0.2)


def test_a_prediction_says_how_much_has_left_the_data(bounded, recwarn):
    fit, edge = bounded[0], max(cloud.max() for cloud in SLOW.observe(1000, 0).clouds)
    fit.predict([2], 2000)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="at t = 40 lies outside the data"):
        x = fit.predict([2, 40], 4000).query("time == 40").x
    assert (x > edge + 2).mean() - 0.03 < fit.bands([40]).outside[0] < (x > edge).mean() + 0.03


def test_a_parameter_cannot_be_set(relaxing_fit):
    for values in (relaxing_fit.params, relaxing_fit.stderr, relaxing_fit.intervals, relaxing_fit.values):
        with pytest.raises(TypeError, match="write its number in the formula"):
            values["k"] = 0
        with pytest.raises(TypeError):
            values.update(k=0)
        assert pickle.loads(pickle.dumps(values)) == dict(values)
    assert json.loads(json.dumps(relaxing_fit.params | {"k": 0}))["k"] == 0


def test_levenberg_agrees_with_scipy_within_bounds():
    def residual(x):
        return torch.stack([10 * (x[:, 1] - x[:, 0] ** 2), 1 - x[:, 0], x[:, 0] * x[:, 1] / 5], 1)

    targets, (low, high) = (
        torch.randn(6, 3, generator=torch.manual_seed(0)).double(),
        torch.tensor([[-9, -9], [1.2, 9]]),
    )
    ones = torch.ones(2).double()
    _, costs = Levenberg(residual, ones, ones).solve(ones.repeat(6, 1) / 2, targets, low.double(), high.double())
    for target, cost in zip(targets, costs, strict=True):
        best = optimize.least_squares(
            lambda x, t=target: (residual(torch.tensor(x)[None])[0] - t).numpy(), [0.5, 0.5], bounds=(low, high)
        )
        assert cost == pytest.approx(2 * best.cost, abs=5e-3)


def test_even_normals_have_the_right_quantiles():
    for seed in range(5):
        ends = np.quantile(even_normals(100, 4, Seed(seed)), [0.025, 0.975], 0, method="hazen")
        assert abs(stats.norm.cdf(ends) - [[0.025], [0.975]]).max() < 0.012


@pytest.fixture(scope="module")
def small():
    return ornstein_uhlenbeck(600, 0)


@pytest.mark.parametrize("method", ["sliced", "mmd"])
def test_a_method_with_no_test_of_its_own_gets_one(small, method):
    options = {"method": method, "steps": 150, "settings": {"batch": 128, "start": "first"}}
    wrong = snapsde.fit(small, SDE("v", "s"), **options)
    assert wrong.p_value < 1e-6
    assert wrong.summary().startswith("The model does not fit")
    assert "give --bootstrap" in " ".join(wrong.summary().split())


def test_an_estimate_far_from_the_best_fit_has_not_converged(small, monkeypatch):
    """So small a rate leaves Adam where it began, with a loss that is level."""
    monkeypatch.setattr("snapsde.estimators.regression.EnsembleRegression._settled", lambda *given: True)
    options = {"method": "sliced", "steps": 5, "settings": {"learning_rate": 1e-9, "start": "first"}}
    right, off = (snapsde.fit(small, SLOW.model, init={"k": 1.5, "m": 1, "s": s}, **options) for s in (0.6, 0.34))
    assert min(right.p_value, off.p_value) > 0.01
    assert (right.converged, off.converged) == (True, False)
    assert "s is 0.34, where moments gives 0.6" in " ".join(off.summary().split())


@pytest.mark.parametrize("particles", ["fresh", "labelled", "same"])
@pytest.mark.slow
def test_the_bootstrap_gives_the_errors_of_the_closed_form(particles, tmp_path):
    """A steady drift over a time of 1 has the error of a difference of two means, or of the mean of the moves."""
    rng, n = np.random.default_rng(0), 200
    first = rng.normal(0, 1 if particles == "fresh" else 300, (2, n, 1))
    later = equation("2", "0.5").simulate(first[int(particles == "fresh")], [0, 1])[1]
    data = Snapshots([0, 1], [first[0], later], labelled=particles == "labelled")
    options = {"method": "assignment", "same_particles": True, "init": {"v": 2}} if particles == "same" else {}
    fit = snapsde.fit(data, SDE("v", "0.5"), bootstrap=16, **options)
    expected = (2.25 / n) ** 0.5 if particles == "fresh" else 0.5 / n**0.5
    assert 0.6 < fit.stderr["v"] / expected < 1.6
    assert fit.drift_stderr([0.0])[0, 0] == pytest.approx(fit.stderr["v"], rel=1e-6)
    assert fit.p_value is not None
    fit.save(tmp_path, figures=False)
    assert "from 16 refits" in snapsde.load(tmp_path).summary()
    with pytest.raises(InputError, match="bootstrap"):
        snapsde.fit(data, SDE("v", "0.5"), bootstrap=2)
