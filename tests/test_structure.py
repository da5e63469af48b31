"""A Jacobian that uses the model's structure, against one simulation for each parameter."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snapsde
from conftest import CPU, estimator
from snapsde.losses.features import Room
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.objectives.finite_differences import perturbed_means
from snapsde.problems import problem
from snapsde.problems.double_well import CoupledWells
from snapsde.rng import Seed, generator
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid

MODELS = [
    ("cubic", "diagonal"),
    ("cubic", "scalar"),
    ("cubic", "bidiagonal"),
    ("cubic", "full"),
    ("linear", "diagonal"),
    ("a*x1 + m; b*x1 - c*x2; k*x3 - u*x3^3; v*sin(9*w*x4) - p*x4", "diagonal"),
    ("a*x1; a*x2 + b; c*x2 - k*x3; u - v*x4", "s + r*x1^2; q; g*cos(x4); h"),
    ("cubic", "[[s, 0, 0, 0], [r*x1, q, 0, 0], [0, 0, g, h], [0, 0, 0, h]]"),
]


def case(drift, diffusion, dim=4, rows="plain", noise="brownian"):
    """An experiment and its space, with parameters that are all different."""
    data = problem("double-well", dim).observe(1000, 0)
    weights = [*np.random.default_rng(0).uniform(size=(3, 1000))] if rows == "weighted" else None
    data = snapsde.Snapshots(data.times, data.clouds, labelled=rows == "labelled", weights=weights)
    space = (found := estimator(data, snapsde.SDE(drift, diffusion, noise))).space
    theta = 0.1 + 0.3 * torch.rand(space.dynamics.size, generator=generator(0, CPU), dtype=torch.float64)
    return found.experiment().on(Grid.over(space.series.times, 0.2)), space, theta


def both_ways(experiment, space, theta):
    """The means after a change along each direction, shared and plain; and the shared way's rows of θ."""
    changes = torch.cat([0 * theta[None], 0.05 * space.basis(theta, within_curvature=True).directions.T])
    ensemble = Ensemble.of(experiment, feature_loss(experiment, space.series, 6), 2000, Seed(5))
    with patch.object(Paths, "march", side_effect=Paths.march, autospec=True) as march:
        shared = perturbed_means(ensemble, space.sparsity, theta, changes, 5)
    simulated = {tuple(row.tolist()) for call in march.call_args_list for row in call.args[2]}
    return shared, ensemble.means(theta + changes, 5), len(simulated)


def ends(experiment, thetas):
    *_, last = experiment.simulate(thetas, experiment.pool(0).map(torch.Tensor.double), generator(0, CPU))
    return last.x


@pytest.mark.parametrize("rows", ["plain", "labelled", "weighted"])
@pytest.mark.parametrize(("drift", "diffusion"), MODELS)
def test_shared_simulations_give_each_changes_own_means(drift, diffusion, rows, monkeypatch):
    monkeypatch.setattr("snapsde.objectives.finite_differences.WORTH", 1)
    shared, plain, simulated = both_ways(*case(drift, diffusion, rows=rows))
    assert (plain - plain[0])[1:].abs().amax(1).min() > 2e-5, "each change must show far above the tolerance"
    torch.testing.assert_close(shared, plain, atol=2e-6, rtol=0)
    assert (simulated == len(plain)) == (drift == "linear")


def test_paths_do_not_jump_as_a_diagonal_entry_of_g_passes_zero():
    experiment, space, theta = case("cubic", "bidiagonal")
    theta[pivot := space.dynamics.names.index("sigma_x2")] = -1e-3
    shared, plain, _ = both_ways(experiment, space, theta)
    torch.testing.assert_close(shared, plain, atol=2e-6, rtol=0)
    below, above = ends(experiment, torch.stack([theta, theta + 2e-3 * (torch.arange(len(theta)) == pivot)]))
    assert (above - below).abs().median(1).values.max() < 0.01


@pytest.mark.parametrize(("diffusion", "simulations"), [("diagonal", 6), ("bidiagonal", 7)])
@pytest.mark.parametrize("dim", [3, 30])
def test_the_simulations_do_not_grow_with_the_dimension(diffusion, simulations, dim):
    assert both_ways(*case("cubic", diffusion, dim))[2] == simulations


@pytest.mark.parametrize(
    ("drift", "diffusion", "noise"), [*((*m, "brownian") for m in MODELS), (*MODELS[0], "levy:1.5")]
)
def test_a_parameter_reaches_just_the_coordinates_that_it_moves(drift, diffusion, noise):
    experiment, space, theta = case(drift, diffusion, noise=noise)
    thetas = torch.cat([theta[None], theta + 0.1 * torch.eye(len(theta))])
    last = ends(experiment, thetas)
    assert ((last[1:] - last[0]).abs().amax(2) > 1e-10).equal(space.sparsity.reach)


@pytest.mark.parametrize(("drift", "diffusion"), MODELS)
def test_the_metric_agrees_with_finite_differences(drift, diffusion):
    _, space, theta = case(drift, diffusion)
    steps = 1e-6 * torch.eye(len(theta)).double()
    slopes = torch.stack([space.fields(theta + step) - space.fields(theta - step) for step in steps], 1) / 2e-6
    torch.testing.assert_close(space.jacobian(theta), slopes)
    torch.testing.assert_close(space.metric(theta), slopes.T @ slopes)
    for pinned in ((), (1, len(theta) - 1)):
        moves = replace(space, pinned=pinned).basis(theta).directions
        torch.testing.assert_close((slopes @ moves).T @ slopes @ moves, torch.eye(len(theta) - len(pinned)).double())
        assert (space.dynamics.report_jacobian(theta)[list(pinned)] @ moves).norm() < 1e-9


@given(st.integers(1, 200), st.integers(2, 12), st.floats(1, 400), st.floats(1, 3))
def test_features_keep_within_their_room(d, highest, usually, more):
    order, joint, pairs = Room(highest, usually, usually * more, [(i, i + 1) for i in range(d - 1)]).richest(d)
    assert order <= highest
    assert (order, joint) == (2, 1) or d * order + len(pairs) * joint * (joint - 1) / 2 <= usually * more
    if highest >= 4 and 5 * d <= usually * more:
        assert order >= 4
        assert len(pairs) >= d - 1


def test_coupled_noise_is_found_where_not_every_pair_fits():
    class Loose(CoupledWells):
        def diffusion(self):
            return np.eye(self.dim) + np.eye(self.dim, k=-1) / 2

    truth = Loose(30)
    fit = snapsde.fit(truth.observe(4000, 0, True), truth.model, method="moments", same_particles=True)
    assert fit.converged
    assert not fit.findings.undetermined
    misses = np.array(
        [(fit.params[name] - true) / fit.stderr[name] for name, true in truth.parameters(fit.sde).items()]
    )
    assert np.sqrt(np.mean(misses**2)) == pytest.approx(1, abs=0.3)
    assert max(error for name, error in fit.stderr.items() if "[" in name) < 0.1
