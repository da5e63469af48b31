"""Measurement noise, windows and learned initial distributions, on data from exact laws."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snapsde
from conftest import CPU, assert_recovers, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.model.window import regions
from snapsde.problems import densities, problem
from snapsde.rng import generator
from snapsde.simulation.initial import Mixture


def inside(text, points, t=0.0):
    return regions(text, "xy", [t])[0].holds(torch.tensor(points).T)


@given(st.integers(0, 10**6))
def test_windows_mean_what_numpy_does(seed):
    points = np.random.default_rng(seed).normal(size=(50, 2))
    x, y = points.T
    for text, expected in {
        "x < 0.5": x < 0.5,
        "-1 <= x < y": (x > -1) & (x < y),
        "x>0 & y>0": (x > 0) & (y > 0),
        "x^2 + y^2 > t or (x > 0 and 1 >= y)": (x**2 + y**2 > 2) | (x > 0) & (y < 1),
        " all ": x == x,
    }.items():
        np.testing.assert_array_equal(inside(text, points, t=2), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"window": "x"}, "A window is inequalities"),
        ({"window": "x == 1"}, "A window is inequalities"),
        ({"window": "X1 < 2"}, "Unknown column in the window 'X1'"),
        ({"window": "x < 2; x < 3"}, "2 windows for 3 snapshots"),
        ({"window": "x < __import__(x)"}, "Unknown function"),
        ({"window": "x < 1"}, "At t = 0, 0 of the 4,000 points"),
        ({"window": 0.5}, "must be text"),
        ({"measurement_noise": -0.1}, "standard deviation"),
        ({"measurement_noise": float("nan")}, "standard deviation"),
        ({"measurement_noise": "a; b"}, "measurement noise has 2 formula"),
    ],
)
def test_bad_observations_name_their_cause(relaxing, changes, cause):
    with pytest.raises(InputError, match=cause):
        snapsde.fit(relaxing, SDE("-k*x", "s", **changes))


def test_a_distorted_snapshot_is_no_start(relaxing):
    with pytest.raises(InputError, match="start=learned"):
        snapsde.fit(relaxing, SDE("-k*x", "s", window="x > 0"), method=snapsde.preset("moments", True))


def test_a_mixture_has_its_moments_and_reweights_to_other_shares():
    means, roots = torch.tensor([[-2.0, 0], [1, 1]]), torch.tensor([[[0.5, 0], [0.3, 0.2]], [[1, 0], [-1, 1.0]]])
    law, other = (Mixture.of(0, torch.tensor(shares), means, roots) for shares in ([0.3, 0.7], [0.5, 0.5]))
    (cloud,) = law.at(law.weights, anchored=True).place(other.weights[None], law.pool(400_000), generator(0, CPU))
    points, counts = cloud.x, cloud.weight
    second = (roots @ roots.mT + means[:, None] * means[..., None]).mean(0)
    torch.testing.assert_close(points[0].mean(1), torch.tensor([0.3, 0.7]) @ means, atol=0.01, rtol=0)
    torch.testing.assert_close((counts * points)[0] @ points[0].T / 400_000, second, atol=0.02, rtol=0)


def blurred(data, level, labelled=False):
    rng = np.random.default_rng(9)
    return Snapshots(data.times, [rng.normal(cloud, level) for cloud in data.clouds], data.columns, labelled)


def test_known_measurement_noise_is_not_taken_for_diffusion(tmp_path):
    data = blurred(ornstein_uhlenbeck(10_000, 1), 0.3)
    fit = snapsde.fit(data, SDE("k*(m - x)", "s", measurement_noise=0.3))
    assert_recovers(fit, k=1.5, m=1, s=0.6)
    assert snapsde.fit(data, SDE("k*(m - x)", "s")).params["s"] > 0.75
    fit.save(tmp_path, figures=False)
    loaded = snapsde.load(tmp_path)
    assert loaded.summary() == fit.summary()
    assert (loaded.sample(0, 20_000).std(), loaded.observe(0, 20_000).std()) == pytest.approx((0.2, 0.36), abs=0.015)


@pytest.mark.slow
def test_a_linear_equation_cannot_tell_its_noise_from_the_measurements():
    """Gaussian marginals show only e² + s²/2k."""
    fit = snapsde.fit(blurred(ornstein_uhlenbeck(10_000, 1), 0.3), SDE("k*(m - x)", "s", measurement_noise="e"))
    assert fit.findings.undetermined == ["s", "e"], fit.summary()
    assert_recovers(fit, k=1.5, m=1)


def test_noisy_tracks():
    truth = problem("stationary-ou")
    data = blurred(truth.observe(10_000, 0, same_particles=True), 0.4, labelled=True)
    fit = snapsde.fit(data, replace(truth.model, measurement_noise=0.4))
    assert_recovers(fit, a=-1, sigma=2**0.5)
    assert fit.p_value > 0.001


@pytest.mark.slow
def test_windows_that_differ_by_snapshot():
    """Each hides about half of its snapshot, and the rest of the points are left out."""
    fit = snapsde.fit(ornstein_uhlenbeck(20_000, 2), SDE("k*(m - x)", "s", window="x < 3; x > 2.1; 1.2 < x < 1.7"))
    assert_recovers(fit, k=1.5, m=1, s=0.6)
    assert fit.p_value > 0.001
    assert "points lie outside the window" in fit.summary()
    assert fit.observe(0, 1000).max() <= 3 < fit.sample(0, 1000).max()


@pytest.mark.slow
def test_a_moving_window_does_not_make_a_resting_population_move():
    data = ornstein_uhlenbeck(5000, 0, times=(20, 20.5, 21))
    fit = snapsde.fit(data, SDE("k*(m - x)", "s", window="x < 1.1; x < 1.5; all"))
    assert {"k", "s"} <= {*fit.findings.undetermined}


@pytest.mark.slow
def test_an_earlier_law_that_is_far_from_gaussian():
    rng, times = np.random.default_rng(3), [0.1, 0.4, 1]
    clouds = [rng.normal(np.exp(-t) * (1 + rng.gamma(2, 0.5, 20_000)), 0.3 * (-np.expm1(-2 * t)) ** 0.5) for t in times]
    fit = snapsde.fit(Snapshots(times, clouds, ["x"]), SDE("-k*x", "s"), t0=0)
    assert_recovers(fit, k=1, s=0.3 * 2**0.5)
    assert fit.p_value > 0.001
    assert np.quantile(fit.sample(0, 50_000), [0.1, 0.5, 0.9]) == pytest.approx([1.266, 1.839, 2.945], abs=0.05)


@pytest.mark.parametrize("seed", [3, 4])
@pytest.mark.slow
def test_a_law_with_more_weights_than_there_are_features(seed):
    rng = np.random.default_rng(seed)
    data = Snapshots([0, 1], [rng.normal(2 * t + rng.exponential(1, 10_000), 0.1) for t in (0, 1)])
    fit = snapsde.fit(data, SDE("v", "0", measurement_noise=0.1))
    assert len(fit.initial.weights) >= 12
    assert_recovers(fit, v=2)


def test_a_known_equation_pools_independent_snapshots():
    truth = problem("two-humps")
    data = truth.observe(1000, 7)
    fit = snapsde.fit(data, truth.model, t0=0)
    errors = densities.density_scores(densities.compare(fit, truth.observe(50_000, 0, True), data))
    assert fit.converged
    assert errors["density_ise"] < errors["kernel_ise"] / 2


@pytest.mark.parametrize("name", ["noisy-potential", "truncated-potential"])
@pytest.mark.slow
def test_the_papers_distorted_potentials(name):
    truth = problem(name)
    fit = snapsde.fit(truth.observe(10_000, 5, same_particles=True), truth.model, same_particles=True)
    error = max(fit.stderr.values())
    assert fit.converged
    assert error < 0.05
    assert truth.relabel(fit.params) == pytest.approx(truth.parameters(truth.model), abs=3.5 * error)


def test_the_papers_method_sees_through_noise_and_a_window():
    data = blurred(problem("drifting-brownian").observe(20_000, 0), 0.8)
    fit = snapsde.fit(data, SDE("a", "1", measurement_noise=0.8, window="x1 > -2.5"), method="sliced", steps=400)
    assert fit.params["a"] == pytest.approx(1, abs=0.06)
    assert fit.sample(0.5, 20_000).std() == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_a_mixture_that_is_too_simple_gains_a_gaussian_though_the_model_passes_its_test():
    """Two Gaussians pass with p = 0.15, and put all three parameters about four standard errors too high."""
    rng, data = np.random.default_rng([201, 1]), problem("two-humps").observe(20_000, 201)
    noisy = Snapshots(data.times, [rng.normal(x, 0.2) for x in data.clouds], "x")
    fit = snapsde.fit(noisy, SDE("a*x - b*x^3", "s", measurement_noise=0.2), seed=201)
    for name, true in {"a": 4, "b": 1, "s": 0.4}.items():
        assert fit.params[name] == pytest.approx(true, abs=3 * fit.stderr[name])
