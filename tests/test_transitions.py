"""The three transitions and the probability flow, against closed forms and each other."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import expm, solve_continuous_lyapunov

import snapsde
from conftest import CPU, equation
from snapsde import SDE, InputError, Snapshots
from snapsde.losses.sinkhorn import SinkhornLoss
from snapsde.losses.wasserstein import WassersteinLoss
from snapsde.model.network import TimedNetwork
from snapsde.problems import problem
from snapsde.problems.matrices import matrix_scores
from snapsde.problems.scores import pooled
from snapsde.rng import generator
from snapsde.simulation import flow, gaussian
from snapsde.simulation.fokker_planck import FokkerPlanck
from snapsde.simulation.propagator import Grid

A, G = np.array([[1.0, 0.8], [-0.6, 1.5]]), np.array([[0.9, 0], [0.4, 0.7]])
LINEAR = equation("-x - 0.8*y; 0.6*x - 1.5*y", str(G.tolist()), ("x", "y"))
ROUGH = equation("x - x^3 - y + t; x - y", "sqrt(0.5 + 0.3*x^2); 0.7*exp(0.3*x)", ("x", "y"))
START = np.array([0.8, -0.5])


def exact(gap):
    decay, rest = expm(-A * gap), solve_continuous_lyapunov(A, G @ G.T)
    return decay @ START, rest - decay @ rest @ decay.T


def moments(known, gap, count=None):
    setting_out = (
        known.dynamics,
        known.theta[None],
        torch.tensor(START)[:, None],
        *torch.tensor([[0.0], [gap]]).double(),
    )
    mean, covariance = gaussian.refined(*setting_out, count, 1e9) if count else gaussian.one_step(*setting_out)
    return mean.numpy().ravel(), covariance[0, 0].numpy()


def error(found, true):
    return np.array([np.abs(a - b).max() for a, b in zip(found, true, strict=True)])


def carried(known, transition, gap, n=200_000):
    mesh = FokkerPlanck.around(torch.tensor([[-3.0, 3], [-3, 3]]), 100, True, 1e9)
    propagator = mesh if transition == "fokker-planck" else gaussian.GaussianMoments(1e9, transition == "refined")
    z, grid = torch.tensor(START).float()[None, :, None].expand(-1, -1, n), Grid((0, gap), (8,))
    cloud = propagator.carry(known.dynamics, known.theta, z, grid, generator(0, CPU))[0].numpy()
    return cloud.mean(1), np.cov(cloud)


def test_the_refined_transition_is_of_second_order_in_the_sub_step():
    coarse, fine = (error(moments(LINEAR, 0.5, count), exact(0.5)) for count in (8, 16))
    np.testing.assert_allclose(coarse / fine, 4, rtol=0.1)
    assert fine.max() < 2e-4


def test_one_step_errs_by_the_gap_squared_and_the_refined_one_by_its_cube():
    for count, order in ((None, 2), (1, 3)):
        long, short = (error(moments(LINEAR, gap, count), exact(gap)) for gap in (0.02, 0.01))
        np.testing.assert_allclose(long / short, 2**order, rtol=0.1)


def test_the_refined_transition_follows_a_geometric_brownian_motion():
    known = equation("0.5*x; 0", "0.6*x; 1", ("x", "y"))
    variance = START[0] ** 2 * np.exp(1.0) * np.expm1(0.36)
    coarse, fine = (moments(known, 1.0, count)[1][0, 0] - variance for count in (32, 64))
    assert coarse / fine == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("transition", ["refined", "fokker-planck"])
def test_clouds_carried_by_a_linear_equation_have_its_exact_moments(transition):
    assert error(carried(LINEAR, transition, 0.5), exact(0.5)).max() < 0.005


def test_the_transitions_agree_with_simulated_paths_as_far_as_they_should():
    ends = ROUGH.simulate(np.tile(START, (200_000, 1)), [0, 0.3])[1]
    true = ends.mean(0), np.cov(ends.T)
    errors = {kind: error(carried(ROUGH, kind, 0.3), true).max() for kind in ("fokker-planck", "refined", "gaussian")}
    assert errors["fokker-planck"] < 0.005
    assert errors["refined"] < 0.012
    assert errors["gaussian"] > 0.05


def test_a_point_drawn_from_the_grid_has_the_gradient_of_its_law():
    """The variance after a time t is s² (1 - exp(-2t)) / 2."""
    known, mesh = equation("-x", "s", theta=(0.8,)), FokkerPlanck.around(torch.tensor([[-3.0, 3]]), 100, False, 9)
    theta, z = known.theta.requires_grad_(), torch.zeros(1, 1, 100_000)
    cloud = mesh.carry(known.dynamics, theta, z, Grid((0, 0.5), (1,)), generator(0, CPU))
    assert torch.autograd.grad(cloud.var(), theta)[0].item() == pytest.approx(0.8 * -np.expm1(-1), rel=0.02)


def test_the_flow_of_a_population_at_rest_stands_still():
    """With D = 1 + x² and f = x - x³ the standard Gaussian is at rest, and an untrained score is that law's."""
    known, weights = (
        equation("x - x^3", "sqrt(2 + 2*x^2)"),
        TimedNetwork(1, flow.SCORE_NETWORK).start(generator(0, CPU)),
    )
    z = torch.linspace(-2, 2, 9).double()[None, None]
    assert flow.velocity(known.dynamics, known.theta, weights, z.dtype)(z, z.new_zeros(())).abs().max() < 1e-9


def test_the_flow_predicts_moves_with_the_bias_of_equation_12():
    truth = problem("circulating-ou", 2, {"snapshots": 4})
    data = truth.observe(2000, 0)
    fit = snapsde.fit(data, SDE("linear", truth.known_diffusion()), method="flow", steps=150)
    assert matrix_scores(fit, truth, pooled(data))["prediction_bias"] == pytest.approx(1, abs=0.3)
    assert "circulation in this drift is chance" in fit.summary()


@pytest.mark.slow
def test_the_flow_learns_a_relaxation_from_snapshots_of_any_sizes(relaxing, tmp_path):
    data = Snapshots(relaxing.times, [cloud[: 4000 - 500 * k] for k, cloud in enumerate(relaxing.clouds)], ["x"])
    fit = snapsde.fit(data, SDE("k*(m - x)", "0.6"), method="flow", steps=400)
    assert fit.params == pytest.approx({"k": 1.5, "m": 1.0}, rel=0.25)
    fit.save(tmp_path, figures=False)
    assert snapsde.load(tmp_path).score.equal(fit.score)


@pytest.mark.parametrize(
    ("transition", "k"), [("refined", 1.0), ("fokker-planck", 1.0), ("gaussian", -np.expm1(-0.5) / 0.5)]
)
def test_the_first_approach_finds_what_its_transition_implies(transition, k):
    x0 = np.random.default_rng(0).normal(2, 0.3, 2000)
    data = Snapshots([0, 0.5, 1], equation("-x", "0.8").simulate(x0, [0, 0.5, 1]))
    method = replace(snapsde.preset("wasserstein", True), steps=200, batch=128, learning_rate=0.05, cells=50)
    fit = snapsde.fit(data, SDE("-k*x1", "s"), method=method, same_particles=True, transition=transition)
    assert fit.params["k"] == pytest.approx(k, rel=0.06)
    assert "does not suit" not in fit.summary()


def test_a_grid_that_is_too_coarse_says_so():
    data, method = problem("rough-wells").observe(30, 0, True), replace(snapsde.preset("wasserstein", True), cells=10)
    fit = snapsde.fit(
        data, SDE("linear", "0.1"), method=method, same_particles=True, transition="fokker-planck", steps=2
    )
    assert "does not suit" in fit.summary()


@pytest.mark.parametrize("kind", [SinkhornLoss, WassersteinLoss])
def test_a_snapshot_counts_by_its_weight(kind):
    data, clouds = torch.randn(2, 2, 3, 40, generator=generator(0, CPU))
    first, second, both = (kind(list(data), w)(clouds, generator(1, CPU)) for w in ((1, 0), (0, 1), (2, 0.5)))
    assert first != second
    assert both.item() == pytest.approx(2 * first.item() + 0.5 * second.item(), rel=1e-5)


def test_a_snapshot_of_no_weight_is_not_fitted():
    x = np.random.default_rng(0).normal(0, 0.1, 50)
    data, sde = Snapshots([0, 1, 2], [x, x + 1, x + 4]), SDE("v", "0.01")
    for weights, speed in (([1, 1, 0], 1), ([0, 0, 1], 3)):
        method = replace(snapsde.preset("wasserstein", True), steps=300, batch=50, learning_rate=0.05)
        fit = snapsde.fit(
            data, sde, method=method, same_particles=True, transition="gaussian", snapshot_weights=weights
        )
        assert fit.params["v"] == pytest.approx(speed, rel=0.05)


@pytest.mark.parametrize(
    ("sde", "options", "cause"),
    [
        (SDE("linear"), {"method": "flow"}, "cannot learn the diffusion"),
        (SDE("linear", noise="levy:1.5"), {"method": "pairings"}, "cannot model jumps"),
        (SDE("linear"), {"method": "pairings", "transition": "euler"}, "needs the transition refined or gaussian"),
        (SDE("linear"), {"method": "sinkhorn", "transition": "refined"}, "needs --same-particles"),
        (SDE("linear"), {"method": "sinkhorn", "transition": "fokker-planck", "same_particles": True}, "1 or 2"),
        (SDE("linear"), {"method": "sinkhorn", "snapshot_weights": [1, 2]}, "2 weights for 3 snapshots"),
        (SDE("linear"), {"method": "sinkhorn", "snapshot_weights": [1, 0, 0]}, "a later one"),
        (SDE("linear"), {"snapshot_weights": [1, 2, 3]}, "only in sinkhorn"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(sde, options, cause):
    with pytest.raises(InputError, match=cause):
        snapsde.fit(problem("circulating-ou", 3, {"snapshots": 3}).observe(20, 0), sde, **options)
