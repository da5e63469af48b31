"""Gauss-Newton fits of data drawn from exact laws."""

import numpy as np
import pytest
from scipy.linalg import expm, solve_continuous_lyapunov

import snapsde
from conftest import assert_recovers, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.data.readers import to_table
from snapsde.problems import problem


def test_ornstein_uhlenbeck(relaxing_fit):
    assert_recovers(relaxing_fit, k=1.5, m=1.0, s=0.6)
    assert relaxing_fit.p_value > 0.001
    later = relaxing_fit.sample(5, 20_000)
    assert (later.mean(), later.var()) == pytest.approx((1, 0.12), abs=0.04)


def test_error_bars_of_brownian_motion_equal_the_closed_form():
    """The velocity is a difference of two means, and s² a difference of two variances."""
    rng, n = np.random.default_rng(1), 20_000
    fit = snapsde.fit(Snapshots([0, 1], [rng.normal(0, 1, n), rng.normal(2, 2, n)]), SDE("v", "s"))
    assert_recovers(fit, v=2, s=3**0.5)
    assert fit.stderr["v"] == pytest.approx((5 / n) ** 0.5, rel=0.07)
    assert fit.stderr["s"] == pytest.approx((34 / n) ** 0.5 / (2 * 3**0.5), rel=0.1)


def test_double_well_error_bars_are_near_the_cramer_rao_bound():
    truth, sde, n = problem("double-well", 2), SDE("cubic"), 100_000
    fit = snapsde.fit(truth.observe(n, 7), sde)
    assert_recovers(fit, **truth.parameters(sde))
    found = [fit.stderr[f"{name}_x1"] * n**0.5 for name in ("a0", "a1", "a2", "a3", "sigma")]
    assert found == pytest.approx(1.08 * np.array([1.89, 3.27, 2.06, 4.66, 2.96]), rel=0.1)


def test_state_dependent_noise_is_read_as_ito():
    """Read as Stratonovich, mu would be lower by 0.125."""
    rng, times = np.random.default_rng(2), [0, 0.5, 1]
    data = Snapshots(times, [rng.lognormal((0.4 - 0.125) * t, (0.01 + 0.25 * t) ** 0.5, 10_000) for t in times], ["x"])
    fit = snapsde.fit(data, SDE("mu*x", "s*x"))
    assert_recovers(fit, mu=0.4, s=0.5)
    assert fit.stderr["mu"] < 0.01


def test_coupled_linear_drift_with_correlated_noise():
    a, g, rng = np.array([[-1, 1.5], [-1, -0.5]]), np.array([[0.5, 0], [-0.3, 0.4]]), np.random.default_rng(3)
    steady, times = solve_continuous_lyapunov(a, -g @ g.T), [0, 0.3, 0.7, 1.2]
    flows = [expm(a * t) for t in times]
    clouds = [rng.multivariate_normal(f @ [2, 1], steady + f @ (0.05 * np.eye(2) - steady) @ f.T, 5000) for f in flows]
    fit = snapsde.fit(Snapshots(times, clouds), SDE("linear", "[[s0, 0], [s1, s2]]"))
    assert_recovers(fit, s0=0.5, s1=-0.3, s2=0.4, **{"f_x1[x2]": 1.5, "f_x2[x1]": -1, "f_x2[1]": 0})


@pytest.mark.parametrize(("length", "duration"), [(1e-6, 1e-3), (1e4, 3600)])
def test_the_answer_does_not_depend_on_units(relaxing, relaxing_fit, length, duration):
    data = Snapshots(duration * (np.array(relaxing.times) + 50), [length * (x + 100) for x in relaxing.clouds], ["x"])
    k, m, s = snapsde.fit(data, relaxing_fit.sde).params.values()
    back = {"k": k * duration, "m": m / length - 100, "s": s / length * duration**0.5}
    for name, value in back.items():
        assert value == pytest.approx(relaxing_fit.params[name], abs=0.2 * relaxing_fit.stderr[name])


def test_the_answer_does_not_depend_on_the_order_of_rows(relaxing, relaxing_fit):
    data = Snapshots(relaxing.times[::-1], [np.sort(x, 0) for x in relaxing.clouds[::-1]], ["x"])
    assert snapsde.fit(data, relaxing_fit.sde).params == pytest.approx(relaxing_fit.params, rel=1e-9)


def test_a_dataframe_fits_as_its_snapshots_do(relaxing, relaxing_fit):
    assert snapsde.fit(to_table(relaxing), relaxing_fit.sde).params == pytest.approx(relaxing_fit.params, rel=1e-9)


def test_a_wrong_model_is_rejected_first_of_all(relaxing):
    fit = snapsde.fit(relaxing, SDE("v", "s"))
    assert fit.converged
    assert fit.p_value < 1e-10
    assert fit.summary().startswith("The model does not fit")


def test_redundant_parameters_get_no_number(relaxing):
    fit = snapsde.fit(relaxing, SDE("a*b*(m - x)", "s"))
    assert (fit.params["a"], fit.params["b"], fit.stderr["a"]) == (None, None, None)
    assert_recovers(fit, m=1.0, s=0.6)
    assert "cannot determine a, b" in fit.summary()


@pytest.mark.parametrize("seed", range(4))
def test_a_stationary_population_does_not_give_its_speed(seed):
    fit = snapsde.fit(ornstein_uhlenbeck(3000, seed, times=(20, 20.5, 21)), SDE("k*(m - x)", "s"))
    assert (fit.params["k"], fit.params["s"]) == (None, None), fit.summary()


def test_running_out_of_steps_is_reported(relaxing):
    fit = snapsde.fit(relaxing, SDE("k*(m - x)", "s"), steps=1)
    assert not fit.converged
    assert "did not converge" in fit.summary()


def test_starting_values_choose_among_equal_answers(relaxing):
    assert snapsde.fit(relaxing, SDE("1.5*((c - 4)^2 - x)", "s"), init={"c": 6}).params["c"] == pytest.approx(
        5, abs=0.05
    )
    assert snapsde.fit(relaxing, SDE("1.5*((c - 4)^2 - x)", "s"), init={"c": 2}).params["c"] == pytest.approx(
        3, abs=0.05
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "slised"}, "Did you mean 'sliced'"),
        ({"budget": "fast"}, "Unknown budget"),
        ({"steps": 0}, "steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"device": "tpu"}, "Unknown device"),
        ({"t0": 0.5}, "after the first snapshot"),
        ({"init": {"z": 1}}, "Unknown parameter"),
    ],
)
def test_bad_options_name_their_cause(relaxing, options, cause):
    with pytest.raises(InputError, match=cause):
        snapsde.fit(relaxing, SDE("-k*x", "s"), **options)


def test_one_snapshot_is_refused(relaxing):
    with pytest.raises(InputError, match="at least two"):
        snapsde.fit(Snapshots([0], relaxing.clouds[:1]))


def test_known_noise_gives_a_stationary_population_its_speed():
    fit = snapsde.fit(ornstein_uhlenbeck(3000, 0, times=(20, 20.5, 21)), SDE("k*(m - x)", "0.6"))
    assert_recovers(fit, k=1.5, m=1)


def test_only_the_coordinate_at_rest_is_undetermined(relaxing):
    resting = ornstein_uhlenbeck(4000, 1, times=(20, 20.4, 21))
    data = Snapshots(relaxing.times, list(map(np.hstack, zip(relaxing.clouds, resting.clouds, strict=True))), "xy")
    fit = snapsde.fit(data, SDE("k*(1 - x); c*(1 - y)", "s; r"))
    assert fit.findings.undetermined == ["c", "r"]
    assert_recovers(fit, k=1.5, s=0.6)


@pytest.mark.parametrize("diffusion", ["s", "diagonal"])
def test_a_noise_level_of_zero_is_an_answer(diffusion):
    """The cloud narrows a little faster than its drift allows, so the best level is the boundary."""
    rng = np.random.default_rng(0)
    data = Snapshots([0, 1], [rng.normal(1, 1, 5000), rng.normal(0.5, 0.49, 5000)], ["x"])
    fit = snapsde.fit(data, SDE("-k*x", diffusion))
    _, (level, error) = zip(fit.params.values(), fit.stderr.values(), strict=True)
    assert 0 <= level < 1.96 * error < 0.35, fit.summary()


def test_the_same_particles_give_error_bars_given_their_starts():
    """The velocity's variance is s²/n, where fresh particles would give (1 + 1.25)/n."""
    rng, n = np.random.default_rng(4), 20_000
    first = rng.normal(0, 1, n)
    data = Snapshots([0, 1], [first, rng.permutation(first + rng.normal(2, 0.5, n))])
    fit = snapsde.fit(data, SDE("v", "s"), same_particles=True)
    assert_recovers(fit, v=2, s=0.5)
    assert fit.stderr["v"] == pytest.approx(fit.params["s"] / n**0.5, rel=0.1)
    assert fit.p_value > 0.001


def test_snapshots_of_different_sizes_are_not_the_same_particles(relaxing):
    with pytest.raises(InputError, match="sizes differ"):
        snapsde.fit(
            Snapshots([0, 1], [relaxing.clouds[0], relaxing.clouds[1][1:]]), method="moments", same_particles=True
        )


@pytest.mark.parametrize(("name", "dim"), [("coupled-wells", 3), ("potential", 2)])
@pytest.mark.slow
def test_the_papers_coupled_problems(name, dim):
    truth = problem(name, dim)
    fit = snapsde.fit(truth.observe(10_000, 5, same_particles=True), truth.model, same_particles=True)
    found, errors = truth.relabel(fit.params), max(fit.stderr.values())
    assert fit.converged
    assert errors < 0.12
    assert found == pytest.approx(truth.parameters(truth.model), abs=3.5 * errors)
    assert fit.p_value > 1e-4


def test_jumps_in_any_unit_of_time(tmp_path):
    """Over a time 1,000 times as long, the same jumps need a level 1000^(1/1.5) = 100 times as low."""
    truth = problem("levy-well", 1)
    data = truth.observe(10_000, 3)
    fit = snapsde.fit(Snapshots(1000 * np.array(data.times), data.clouds), truth.model)
    assert_recovers(fit, sigma_x1=0.01, a1_x1=0.001, a3_x1=-0.001)
    assert fit.stderr["sigma_x1"] < 0.0005
    fit.save(tmp_path, figures=False)
    assert " dL1" in snapsde.load(tmp_path).summary()


def test_the_noise_does_not_collapse_while_the_drift_is_still_far_off():
    """On these data, the first search stalls at σ = 0."""
    truth = problem("levy-well", 1)
    fit = snapsde.fit(truth.observe(10_000, 1018), truth.model, seed=1018, steps=40)
    assert_recovers(fit, sigma_x1=1, a3_x1=-1)


def test_labels_give_a_population_at_rest_its_speed():
    """The likelihood of 4 n exact transitions gives the slope a variance of (exp(2δ) - 1) / (4 n δ²)."""
    truth = problem("stationary-ou")
    fit = snapsde.fit(
        Snapshots(truth.times, truth.observe(5000, 0, True).clouds, labelled=True), truth.model, method="moments"
    )
    assert_recovers(fit, a=-1, sigma=2**0.5)
    assert fit.stderr["a"] == pytest.approx(1.05 * (np.expm1(0.5) / (20_000 / 16)) ** 0.5, rel=0.1)
    assert fit.p_value > 0.001
