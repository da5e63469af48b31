"""Means over the population, and pair potentials."""

import numpy as np
import pytest
import torch

import snapsde
from conftest import CPU, assert_recovers, equation, estimator
from snapsde import SDE, InputError
from snapsde.data.frame import Frame
from snapsde.model.network import Architecture
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.problems import problem
from snapsde.results.equation import Equation
from snapsde.rng import Seed

FLOCK = problem("mean-field")


def test_a_mean_is_over_the_population_and_a_parameter_may_still_be_called_mean():
    x = np.random.default_rng(0).normal(size=50)
    known = equation("mean*mean((x - mean(x))^2) - x", "0", theta=[3.0])
    np.testing.assert_allclose(known.drift(x)[:, 0], 3 * x.var() - x)
    np.testing.assert_allclose(known.among(x).drift([1.0])[:, 0], 3 * x.var() - 1)


@pytest.mark.parametrize(
    ("d", "n", "size", "periodic", "tolerance"),
    [
        (1, 900, 1, "", 0.01),
        (2, 900, 1, "", 0.03),
        (2, 900, 1, "a=0:4", 0.03),
        (1, 900, 9, "", 0.03),
        (3, 40, 1, "", 1e-9),
    ],
)
def test_the_pair_force_is_the_sum_over_every_pair(d, n, size, periodic, tolerance):
    x = np.random.default_rng(0).normal(3, 0.7 * size, (n, d))
    sde = SDE("; ".join("0" * d), "0", pair_potential="2*exp(-(r/0.4)^2/2) + 0.02*r^2", periodic=periodic)
    apart = x[:, None] - x
    apart[..., 0] -= 4 * (apart[..., 0] / 4).round() * bool(periodic)
    exact = (apart * (2 / 0.16 * np.exp(-np.square(apart).sum(2, keepdims=True) / 0.32) - 0.04)).mean(1)
    found = Equation(sde.build(Frame.identity(tuple("abc"[:d]), CPU), Architecture()), torch.zeros(0).double()).drift(x)
    assert np.linalg.norm(found - exact) < tolerance * np.linalg.norm(exact)


def test_random_partners_give_the_pair_force_on_average():
    x = np.random.default_rng(0).normal(size=(400, 3))
    dynamics = SDE("0; 0; 0", "0", pair_potential="r^2/2").build(Frame.identity(tuple("abc"), CPU), Architecture())
    found = np.mean([Equation(dynamics, torch.zeros(0).double()).drift(x, t) for t in range(16)], 0)
    assert np.std(found - (x.mean(0) - x)) < 1.2 / (16 * 64) ** 0.5


def test_the_mean_of_a_population_that_holds_together_wanders_as_theory_says():
    """It is an Ornstein-Uhlenbeck process of rate k, where independent particles would relax at k + c."""
    fitter, theta = estimator(FLOCK.observe(1000, 0), FLOCK.model), torch.tensor([0.3, 1.0, 0.5], dtype=torch.float64)
    experiment = fitter.experiment().resolved(theta)
    loss = feature_loss(experiment, fitter.space.series, 2)
    phi, scale = loss.features[-1], float(fitter.space.dynamics.frame.scale)
    phi.gain = torch.full_like(phi.gain, 0.05)  # Its first feature is then the position.
    omega = Ensemble.of(experiment, loss, 2**16, Seed(0)).covariances(theta)[0]
    kept = np.exp(-2 * 0.3 * 3)
    expected = (2 * kept + 0.25 * (1 - kept) / 0.6) / 1000
    assert float(omega[-2, -2]) * (scale / 0.05) ** 2 == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("name", ["mean-field", "repulsion"])
@pytest.mark.slow
def test_an_interaction_is_recovered(name):
    truth = problem(name)
    assert_recovers(fit := snapsde.fit(truth.observe(700, 1), truth.model), **truth.truth)
    assert fit.p_value > 0.01


@pytest.mark.slow
def test_a_pair_potential_with_no_formula_finds_the_force(tmp_path):
    snapsde.fit(problem("repulsion").observe(700, 2), SDE("-k*x; -k*y", "s", pair_potential="gp")).save(tmp_path, False)
    r = np.array([0.2, 0.3, 0.5, 0.8])
    force, error = snapsde.load(tmp_path).pair_force(r)
    assert (abs(force - 2 / 0.09 * r * np.exp(-(r**2) / 0.18)) < 3.5 * error).all()
    assert force[1] > 4 * error[1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"pair_potential": "A*exp(-x^2)"}, {}, "distance r alone"),
        ({"pair_potential": "r; r"}, {}, "one formula"),
        ({"pair_potential": "gp"}, {"method": "sliced"}, "needs --method moments"),
        ({"drift": "potential:(x - mean(x))^2"}, {}, "cannot hold mean"),
        ({"measurement_noise": "mean(x)"}, {}, "not in the measurement noise"),
        ({"window": "x < mean(x)"}, {}, "cannot hold mean"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        snapsde.fit(FLOCK.observe(20, 0), SDE(**{"drift": "-k*x"} | model), **options)
