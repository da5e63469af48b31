"""A Jacobian that uses the model's structure, against one simulation for each parameter."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snapsde
from conftest import CPU
from snapsde.losses.features import Room
from snapsde.methods.ensemble import Ensemble
from snapsde.methods.finite_differences import perturbed_means
from snapsde.methods.geometry import Geometry
from snapsde.methods.losses import feature_loss
from snapsde.model.stepping import Grid, Stepper, generator
from snapsde.problems import problem
from snapsde.problems.double_well import CoupledWells
from snapsde.request import Request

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


def task_of(drift, diffusion, dim=4, n=1000, labelled=False, noise="brownian"):
    """With parameters that are all different."""
    data = problem("double-well", dim).observe(n, 0)
    data = snapsde.Snapshots(data.times, data.clouds, labelled=labelled)
    with patch.object(Request, "run", lambda self, method: self.task(method)):
        task = snapsde.fit(data, snapsde.SDE(drift, diffusion, noise), method="moments", device="cpu")
    return task, 0.1 + 0.3 * torch.rand(task.dynamics.size, generator=generator(0, CPU), dtype=torch.float64)


def both_ways(task, theta):
    """The means after a nudge along each move, shared and plain; and the shared way's rows of θ."""
    nudges = torch.cat([0 * theta[None], 0.05 * Geometry(task).basis(theta, gentle=True).moves.T])
    ensemble, grid = Ensemble(task, feature_loss(task), task.origins(0), 2000, 5), Grid.over(task.times, 0.2)
    with patch.object(Stepper, "march", side_effect=Stepper.march, autospec=True) as march:
        shared = perturbed_means(ensemble, theta, nudges, grid, 5)
    simulated = {tuple(row.tolist()) for call in march.call_args_list for row in call.args[1]}
    return shared, ensemble.means(theta + nudges, grid, 5), len(simulated)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(("drift", "diffusion"), MODELS)
def test_shared_simulations_give_each_nudges_own_means(drift, diffusion, labelled, monkeypatch):
    monkeypatch.setattr("snapsde.methods.finite_differences.WORTH", 1)
    task, theta = task_of(drift, diffusion, labelled=labelled)
    shared, plain, simulated = both_ways(task, theta)
    assert (plain - plain[0])[1:].abs().amax(1).min() > 2e-5, "each nudge must show far above the tolerance"
    torch.testing.assert_close(shared, plain, atol=2e-6, rtol=0)
    assert (simulated == len(plain)) == (drift == "linear")


def test_paths_do_not_jump_as_a_diagonal_entry_of_g_passes_zero():
    task, theta = task_of("cubic", "bidiagonal")
    theta[pivot := task.dynamics.names.index("sigma_x2")] = -1e-3
    shared, plain, _ = both_ways(task, theta)
    torch.testing.assert_close(shared, plain, atol=2e-6, rtol=0)
    nudged = theta + 2e-3 * (torch.arange(len(theta)) == pivot)
    grid, rng = Grid.over(task.times, 0.2), generator(0, CPU)
    *_, (below, above) = task.stepper.march(torch.stack([theta, nudged]), task.clouds[0], grid, rng)
    assert (above - below).abs().median(1).values.max() < 0.01


@pytest.mark.parametrize(("diffusion", "simulations"), [("diagonal", 6), ("bidiagonal", 7)])
@pytest.mark.parametrize("dim", [3, 30])
def test_the_simulations_do_not_grow_with_the_dimension(diffusion, simulations, dim):
    assert both_ways(*task_of("cubic", diffusion, dim))[2] == simulations


@pytest.mark.parametrize(
    ("drift", "diffusion", "noise"), [*((*m, "brownian") for m in MODELS), (*MODELS[0], "levy:1.5")]
)
def test_a_parameter_reaches_just_the_coordinates_that_it_moves(drift, diffusion, noise):
    task, theta = task_of(drift, diffusion, noise=noise)
    thetas = torch.cat([theta[None], theta + 0.1 * torch.eye(len(theta))])
    *_, ends = task.stepper.march(thetas, task.clouds[0].double(), Grid.over(task.times, 0.2), generator(0, CPU))
    assert ((ends[1:] - ends[0]).abs().amax(2) > 1e-10).equal(task.sparsity.reach)


@pytest.mark.parametrize(("drift", "diffusion"), MODELS)
def test_the_geometry_agrees_with_finite_differences(drift, diffusion):
    task, theta = task_of(drift, diffusion)
    geometry, steps = Geometry(task), 1e-6 * torch.eye(len(theta)).double()
    slopes = torch.stack([geometry.fields(theta + step) - geometry.fields(theta - step) for step in steps], 1) / 2e-6
    torch.testing.assert_close(geometry.jacobian(theta), slopes)
    torch.testing.assert_close(geometry.metric(theta), slopes.T @ slopes)
    for pinned in ((), (1, len(theta) - 1)):
        moves = Geometry(replace(task, pinned=pinned)).basis(theta).moves
        torch.testing.assert_close((slopes @ moves).T @ slopes @ moves, torch.eye(len(theta) - len(pinned)).double())
        assert (task.dynamics.report_jacobian(theta)[list(pinned)] @ moves).norm() < 1e-9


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
