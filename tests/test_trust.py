"""Answers that hold by default: in any units, within bounds, with weights and batches, or not at all."""

import numpy as np
import pytest
import torch
from scipy import stats

import snapsde
from conftest import assert_recovers, equation, estimator, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.inference.error_bars import standard_errors
from snapsde.inference.uncertainty import SIGNAL_TO_NOISE, signal_to_noise
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.problems import problem

RELAXING = SDE("k*(m - x)", "s")


def simulated(drift, noise, start, times, n=2000):
    rng, clouds = np.random.default_rng(0), []
    for t in times:
        x, h = start(rng, n), t / 200
        for _ in range(200):
            guess = x + h * drift(x) + noise * h**0.5 * rng.normal(size=x.shape)
            x = guess + h / 2 * (drift(guess) - drift(x))
        clouds.append(x)
    return Snapshots(times, clouds, ["x", "y"][: x.ndim])


def in_units(data, length, duration, offset=0):
    return Snapshots(duration * np.array(data.times), [length * x + offset for x in data.clouds], data.columns)


@pytest.mark.slow
def test_a_fast_double_well_is_found_even_far_from_the_origin():
    data = simulated(lambda x: 400 * x - x**3, 200, lambda rng, n: rng.normal(0, 4, n), [0, 0.001, 0.0025, 0.006])
    assert_recovers(near := snapsde.fit(data, SDE("a*x - b*x**3", "s")), a=400, b=1, s=200)
    far = snapsde.fit(in_units(data, 1, 1, 1e6), SDE("a*(x - c) - b*(x - c)^3", "s"))
    assert far.params["a"] == pytest.approx(near.params["a"], abs=0.3 * near.stderr["a"])
    assert abs(far.params["c"] - 1e6) < 3.5 * far.stderr["c"] < 1
    assert f"{far.params['c']:.1f}"[:-1] in far.summary()


@pytest.mark.parametrize(("length", "duration"), [(1e-8, 86_400), (1e6, 1e-3)])
@pytest.mark.slow
def test_a_hill_function_is_found_in_any_units(length, duration):
    data = simulated(
        lambda x: 10 + 100 * x**4 / (50**4 + x**4) - x, 6, lambda rng, n: rng.normal(45, 9, n), [0, 0.5, 1, 2, 4]
    )
    fit = snapsde.fit(in_units(data, length, duration), SDE("v + a*x^n/(K^n + x^n) - d*x", "s"))
    assert_recovers(fit, n=4)
    assert abs(fit.params["K"] - 50 * length) < 3.5 * fit.stderr["K"] < 5 * length


@pytest.mark.slow
def test_restarts_find_a_rotation_that_turns_far_between_snapshots():
    turn = np.array([[-0.2, -5], [5, -0.2]])
    data = simulated(lambda x: x @ turn, 0.3, lambda rng, n: rng.normal([2, 0], 0.3, (n, 2)), [0, 0.7, 1.2], n=300)
    assert_recovers(snapsde.fit(data, SDE("-g*x + w*y; -w*x - g*y", "s")), g=0.2, w=5)


@pytest.mark.parametrize(
    ("drift", "times", "known", "value", "advice"),
    [
        ("a*b*(m - x)", (0, 0.4, 1), "a*b", 1.5, "no snapshot can help"),
        ("(a + b)*(m - x)", (0, 0.4, 1), "a + b", 1.5, "no snapshot can help"),
        ("k*(m - x)", (20, 20.5, 21), "k/s^2", 1.5 / 0.36, "while it relaxes"),
    ],
)
def test_what_is_determined_is_shown(drift, times, known, value, advice):
    fit = snapsde.fit(ornstein_uhlenbeck(3000, 5, times), SDE(drift, "s"))
    ((name, found),) = fit.findings.combinations.items()
    assert name == known
    assert abs(found.value - value) < 3.5 * found.stderr < 0.15 * value
    assert advice in fit.findings.verdicts[-1]
    assert_recovers(fit, m=1)


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.slow
def test_two_gaussian_snapshots_do_not_give_three_parameters(seed):
    fit = snapsde.fit(ornstein_uhlenbeck(3000, seed, (0, 0.5)), RELAXING)
    assert set(fit.params.values()) == {None}
    when = float(fit.findings.advice[0].partition("near t = ")[2].split()[0])
    assert not snapsde.fit(ornstein_uhlenbeck(3000, seed, (0, when, 0.5)), RELAXING).findings.undetermined


@pytest.mark.slow
def test_the_profile_likelihood_withholds_what_the_curvature_alone_would_give(monkeypatch):
    """Two Gaussian snapshots leave k and m open. On some data, the curvature at the estimate hides that."""

    def fit(seed):
        return snapsde.fit(ornstein_uhlenbeck(3000, seed, (0, 0.5)), RELAXING, seed=seed)

    monkeypatch.setattr("snapsde.estimators.moments.helpful_snapshot", lambda *given: None)  # For speed.
    with monkeypatch.context() as patched:
        patched.setattr("snapsde.estimators.moments.profiled", lambda found, *rest: found)
        misleading = [seed for seed in (1, 4, 8, 10, 29, 30) if fit(seed).params["k"] is not None]
    assert sum(fit(seed).params["k"] is None for seed in misleading) >= len(misleading) / 2 > 0


def test_no_product_is_claimed_where_only_a_sum_is_determined(relaxing):
    assert not snapsde.fit(relaxing, SDE("1.5 - a*x - 2*b*x", "s")).findings.combinations


@pytest.mark.slow
def test_checks_that_are_skipped_among_many_parameters_are_named(relaxing_fit, tmp_path, monkeypatch):
    """There are 42 parameters. The clouds never change, and in one of them a linear drift misses a second hump."""
    rng, sde = np.random.default_rng(0), SDE("linear", "1")
    clouds, options = rng.normal(size=(3, 400, 6)), {"steps": 30, "settings": {"order": 4}}
    resting = snapsde.fit(Snapshots([0, 1, 2], clouds), SDE("linear"), **options)
    clouds[1, :200, 0] += 6
    monkeypatch.setattr("snapsde.objectives.affine_slopes.FEWEST_COORDINATES", 99)
    wrong = snapsde.fit(Snapshots([0, 1, 2], clouds), sde, **options)
    wrong.save(tmp_path, figures=False)
    assert snapsde.load(tmp_path).findings.skipped == wrong.findings.skipped
    assert "Not checked: other starting values, because there are over 40" in (tmp_path / "report.html").read_text()
    assert "Not checked: whether the Jacobian needs smoothing" in wrong.summary()
    assert "Not checked: the profile likelihood" in wrong.summary()
    assert "Not checked: which combinations are determined" in resting.summary()
    assert relaxing_fit.findings.skipped == ()


@pytest.mark.slow
def test_two_networks_give_no_answer_at_rest():
    fit = snapsde.fit(ornstein_uhlenbeck(500, 0, (20, 21)), SDE("neural", "neural"), steps=20)
    assert not fit.converged
    assert fit.summary().startswith("A population at rest")


def test_a_network_says_how_much_rests_on_simplicity():
    """A round cloud hides every swirl about its centre. In 1D there are none."""
    rng, times = np.random.default_rng(0), [0, 0.5, 1]
    line, plane = (Snapshots(times, [rng.normal(0, 1 + t, (4000, d)) for t in times]) for d in (1, 2))
    unseen = [snapsde.fit(data, SDE("neural", "0.3"), method="transport", steps=60) for data in (line, plane)]
    assert unseen[0].findings.unseen == 0
    assert 3 / 42 <= unseen[1].findings.unseen < 0.6
    assert "preference for a simple field" in " ".join(unseen[1].summary().split())


@pytest.mark.slow
def test_the_misfit_is_placed_at_its_time_and_column():
    x, y = (ornstein_uhlenbeck(3000, seed, (0, 0.3, 0.6, 1, 1.5)) for seed in (0, 1))
    clouds = [np.hstack(pair) for pair in zip(x.clouds, y.clouds, strict=True)]
    clouds[2][:300, 1] += 0.8
    fit = snapsde.fit(Snapshots(x.times, clouds, "xy"), SDE("k*(m - x); k*(m - y)", "s"))
    worst, *rest = fit.findings.misfits
    assert worst[:2] == (0.6, "y")
    assert worst[2] < 1e-20 < 1e-5 < min(p for *_, p in rest)
    assert "misses most at t = 0.6, in y" in fit.findings.verdicts[0]


@pytest.mark.parametrize(
    ("name", "fits", "wrong"),
    [
        ("square-root", 24, SDE("k*(m - x1)", "s")),
        ("oscillator", 4, SDE("x2; -m*x2 - k*x1")),
    ],
)
@pytest.mark.slow
def test_right_models_pass_and_are_covered_and_wrong_ones_are_rejected(name, fits, wrong, monkeypatch):
    """The rates are held to what chance allows so few fits. benchmarks/intervals.py measures them closely."""
    truth, scores, p_values = problem(name), [], []
    for seed in range(fits):
        fit = snapsde.fit(data := truth.observe(1000, seed), truth.model, seed=seed)
        scores += [(fit.params[p] - value) / fit.stderr[p] for p, value in truth.parameters(truth.model).items()]
        p_values.append(fit.p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.005
    assert (np.array(p_values) < 0.05).sum() <= stats.binom.ppf(0.995, fits, 0.05)
    assert (np.abs(scores) > 1.96).sum() <= stats.binom.ppf(0.998, len(scores), 0.05)
    assert 0.2 < np.mean(np.square(scores)) < 2.5
    monkeypatch.setattr("snapsde.estimators.matching.Matching.restarts", lambda self, guesses: ())  # For speed.
    assert snapsde.fit(data, wrong, steps=60).p_value < 1e-6


@pytest.mark.slow
def test_near_a_separatrix_only_a_smoothed_jacobian_determines_the_parameters():
    """The toggle switch's paths split between two fates. At the truth, its features are those of its data."""
    truth = problem("toggle-switch")
    own = estimator(truth.observe(1000, 0), truth.model)
    space, true = own.space, truth.parameters(truth.model)
    theta = space.dynamics.reporting(own.starts[0], torch.tensor([*map(true.get, space.dynamics.names)]).double())
    experiment = own.experiment().resolved(theta)
    loss = feature_loss(experiment, space.series, own.method.order)
    forecast = Ensemble.of(experiment, loss, 2**15, own.seed).forecast(theta, None)
    assert 0.005 < stats.chi2.sf(forecast.chi2(loss), len(forecast.white)) < 0.995
    model = LowFidelity(experiment, loss, space, theta, 2**15, own.seed)
    assert signal_to_noise(forecast.white @ model.slopes(theta).halves, 9)[0][0] < SIGNAL_TO_NOISE
    model.smooth_if_rough(theta, forecast.white)
    assert signal_to_noise(forecast.white @ model.slopes(theta).halves, 9)[0][0] > 10 * SIGNAL_TO_NOISE
    assert standard_errors(model, theta, forecast.white)[1].all()


def test_a_bound_gives_the_best_fit_along_it(relaxing):
    held = snapsde.fit(relaxing, RELAXING, bounds={"k": (0, 1.4), "s": (0, None)})
    fixed = snapsde.fit(relaxing, SDE("1.4*(m - x)", "s"))
    assert held.params == pytest.approx({"k": 1.4, **fixed.params}, abs=2e-3)
    assert held.findings.interval("k")[1] == 1.4
    assert "At a bound: k." in held.summary()


def test_bounds_choose_among_equal_answers_and_change_no_other(relaxing):
    for limits, answer in (((4, None), 5), ((-9, 4), 3)):
        fit = snapsde.fit(relaxing, SDE("1.5*((c - 4)^2 - x)", "s"), bounds={"c": limits})
        assert (fit.params["c"], fit.findings.warnings) == (pytest.approx(answer, abs=0.02), ())


@pytest.mark.parametrize("method", ["sliced", "pairings"])
def test_every_optimiser_gives_the_best_fit_along_a_bound(method):
    """A weaker pull needs a farther centre, which least squares gives. A free fit that is merely clipped has m = 1."""
    times, x0 = np.arange(5) / 8, np.random.default_rng(0).normal(3, 0.2, (500, 1))
    x, paired = equation("1.5*(1 - x)", "0.6").simulate(x0, times), method == "pairings"
    options = {"method": method, "steps": 150, "settings": {} if paired else {"start": "first", "batch": 256}}
    held = snapsde.fit(Snapshots(times, x, ["x"], labelled=paired), RELAXING, bounds={"k": (0, 0.7)}, **options)
    means, decays = x.mean((1, 2)), np.exp(-0.7 * (np.diff(times) if paired else times[1:]))
    rest = means[1:] - decays * (means[:-1] if paired else means[0])
    assert held.values["k"] == pytest.approx(0.7)
    assert held.values["m"] == pytest.approx(rest @ (1 - decays) / ((1 - decays) ** 2).sum(), abs=0.1)
    assert "At a bound: k." in held.summary()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bounds": {"q": (0, 1)}}, "Unknown parameter"),
        ({"bounds": {"k": (2, 1)}}, "lower number"),
        ({"bounds": {"k": (0, 1)}, "init": {"k": 2}}, "outside its bounds"),
    ],
)
def test_bad_bounds_name_their_cause(relaxing, options, cause):
    with pytest.raises(InputError, match=cause):
        snapsde.fit(relaxing, RELAXING, **options)


def test_weights_undo_a_biased_sample_with_the_error_of_a_weighted_mean():
    """Points of N(t + 0.7, 1 + t), weighted to N(t, 1 + t) at the second time alone."""
    rng, n = np.random.default_rng(0), 4000
    first, second = rng.normal(0, 1, n), rng.normal(1.7, 2**0.5, n)
    weights = [np.ones(n), 1e6 * np.exp(-0.35 * second)]
    fit = snapsde.fit(Snapshots([0, 1], [first, second], weights=weights), SDE("v", "s"))
    assert_recovers(fit, v=1, s=1)
    assert fit.p_value > 0.005
    shares = weights[1] / weights[1].sum()
    assert fit.stderr["v"] == pytest.approx((1 / n + shares**2 @ (second - 1) ** 2) ** 0.5, rel=0.2)


def test_equal_weights_and_rows_of_no_weight_change_nothing(relaxing, relaxing_fit):
    clouds = [np.r_[x, x[:50] + 0.1] for x in relaxing.clouds]
    fit = snapsde.fit(Snapshots(relaxing.times, clouds, ["x"], weights=[np.r_[[3] * 4000, [0] * 50]] * 3), RELAXING)
    assert fit.params == pytest.approx(relaxing_fit.params, abs=0.003)
    assert fit.stderr == pytest.approx(relaxing_fit.stderr, rel=0.05)


def batches(seed, shift, count=6, n=400):
    data, rng = ornstein_uhlenbeck(count * n, seed, (0, 0.3, 0.8, 2)), np.random.default_rng([seed, 1])
    labels = np.arange(count).repeat(n)
    clouds = [x + rng.normal(0, shift, (count, 1))[labels] for x in data.clouds]
    return Snapshots(data.times, clouds, ["x"], replicates=[labels] * 4)


@pytest.mark.slow
def test_replicates_widen_the_error_bars_and_calm_the_test():
    """Six replicates make each miss a Student's t with 5 degrees of freedom, whose mean square is too wild to test."""
    sets, student = [batches(seed, 0.06) for seed in range(8)], stats.t(5)
    fits = [snapsde.fit(data, RELAXING) for data in sets]
    for name, true in (("k", 1.5), ("m", 1)):
        misses = np.array([abs(fit.params[name] - true) / fit.stderr[name] for fit in fits])
        assert (misses > 1.96).sum() <= 2
        assert stats.kstest(2 * student.sf(misses * student.ppf(0.975) / 1.96), "uniform").pvalue > 0.05
    assert sum(fit.p_value < 0.05 for fit in fits) <= 2
    blind = [snapsde.fit(Snapshots(data.times, data.clouds, ["x"]), RELAXING) for data in sets[:5]]
    sampling = blind[0].stderr["k"] / blind[0].findings.test.misfit ** 0.5
    assert 1.5 < np.mean([fit.stderr["k"] for fit in fits]) / sampling < 6
    assert max(fit.p_value for fit in blind) < 0.05
    assert np.median([fit.p_value for fit in blind]) < 0.01 < fits[0].p_value
    assert snapsde.fit(sets[0], SDE("v", "s")).p_value < 1e-3


@pytest.mark.slow
def test_batches_neither_feign_a_change_nor_hide_one():
    labels, truth = np.arange(3000) % 3, problem("double-well", 1)
    for data, sde, lost in (
        (ornstein_uhlenbeck(3000, 0, (20, 21, 22)), RELAXING, ["k", "s"]),
        (truth.observe(3000, 1012), SDE("cubic"), []),
    ):
        rng = np.random.default_rng([1012, 1])
        clouds = [x + rng.normal(0, 0.1 * x.std(0), (3, 1))[labels] for x in data.clouds]
        fit = snapsde.fit(Snapshots(data.times, clouds, data.columns, replicates=[labels] * 3), sde)
        assert fit.findings.undetermined == lost


def test_weights_and_replicates_are_for_fresh_particles():
    with pytest.raises(InputError, match="independent snapshots"):
        snapsde.fit(batches(0, 0), RELAXING, same_particles=True)
    with pytest.raises(InputError, match="at most 1 replicate"):
        snapsde.fit(batches(0, 0, count=1), RELAXING)
