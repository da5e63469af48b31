"""Each optimiser alone, against closed forms, SciPy and PyTorch's own."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares, lsq_linear
from scipy.sparse.linalg import LinearOperator, lsqr

from conftest import CPU
from snapsde.optimize.adam import Adam
from snapsde.optimize.bfgs import BFGS, Smooth
from snapsde.optimize.gauss_newton import FIRST_RADIUS, DenseJacobian, GaussNewton, Jacobian, LeastSquares
from snapsde.optimize.monitor import Monitor
from snapsde.optimize.stopping import EarlyStopping, Validated, creeping, levelled, swinging
from snapsde.rng import generator

EXACTLY = GaussNewton(lambda loss: 1e-14)


def dense(residual, limits=lambda theta: None):
    def jacobian(theta):
        return DenseJacobian(torch.eye(len(theta)).double(), torch.func.jacrev(residual)(theta), limits(theta))

    return LeastSquares(residual, jacobian)


def rosenbrock(x):
    return torch.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def test_gauss_newton_follows_a_curved_valley_within_its_radius_and_never_rises():
    path = [*EXACTLY.steps(dense(rosenbrock), torch.tensor([-1.2, 1]).double(), {})]
    np.testing.assert_allclose(path[-1].theta, 1, atol=1e-6)
    assert all(after.loss <= before.loss for before, after in pairwise(path))
    assert (path[1].theta - path[0].theta).norm() <= FIRST_RADIUS
    assert len(path) < 30


@given(st.integers(0, 10**6))
def test_gauss_newton_finds_scipys_minimum_past_residuals_that_are_not_finite(seed):
    t = torch.linspace(0, 3, 30).double()
    y = 2 * (-0.3 * t).exp() + 0.05 * torch.randn(30, generator=generator(seed, CPU))

    def residual(theta):
        return theta[0] * (-theta[1].sqrt() * t).exp() - y

    found = Monitor(100).run(EXACTLY, dense(residual), torch.tensor([1, 0.45]).double())
    expected = least_squares(lambda theta: residual(torch.tensor(theta)), [2, 0.09], xtol=1e-14, ftol=1e-14).x
    np.testing.assert_allclose(found.theta, expected, atol=1e-5)


@given(st.integers(0, 10**6))
def test_gauss_newton_within_bounds_is_scipys_bounded_least_squares(seed):
    rng, eye = np.random.default_rng(seed), torch.eye(3).double()
    a, b = torch.tensor(rng.normal(size=(8, 3))), torch.tensor(rng.normal(0, 2, 8))
    problem = dense(lambda x: a @ x - b, lambda x: (torch.cat([eye, -eye]), torch.cat([0.3 - x, 0.3 + x]).clamp(min=0)))
    found = Monitor(200).run(EXACTLY, problem, torch.zeros(3).double())
    np.testing.assert_allclose(found.theta, lsq_linear(a, b, (-0.3, 0.3), method="bvls").x, atol=1e-5)


def test_gauss_newton_takes_a_jacobian_that_is_only_an_operator():
    class Adjoint(Jacobian):
        def __init__(self, theta):
            self.theta, self.directions, self.back = theta, torch.eye(2).double(), torch.func.vjp(rosenbrock, theta)[1]

        def __matmul__(self, step):
            return torch.func.jvp(rosenbrock, (self.theta,), (torch.as_tensor(step).double(),))[1]

        def step(self, r, radius):
            forth, back = lambda v: (self @ v).numpy(), lambda v: self.back(torch.tensor(v))[0].numpy()
            operator = LinearOperator((2, 2), forth, back, dtype=float)
            whole = torch.tensor(lsqr(operator, -r.numpy())[0])
            return whole * min(1, radius / whole.norm())

    found = Monitor(100).run(EXACTLY, LeastSquares(rosenbrock, Adjoint), torch.tensor([-1.2, 1]).double())
    np.testing.assert_allclose(found.theta, 1, atol=1e-6)


def test_bfgs_follows_a_flat_curved_valley_past_values_that_are_not_finite():
    def function(x):
        at = x.clone().requires_grad_()
        value = (1 - at[0]) ** 2 / 100 + (at[1] - at[0] ** 2) ** 2 + 0 * (1.1 - at[0]).sqrt()
        return value.item(), torch.autograd.grad(value, at)[0]

    *path, end = BFGS(5.0, 1e-12).steps(Smooth(function, torch.eye(2).double()), torch.tensor([-1.0, 1.0]).double(), {})
    np.testing.assert_allclose(end.theta, 1, atol=1e-3)
    assert len(path) < 80


def test_the_monitor_shares_one_budget_among_runs_and_counts_on_through_attempts():
    monitor, told, first = Monitor(5), [], torch.tensor([-1.2, 1]).double()
    monitor.report = lambda step, most, loss, theta: told.append((step, most))
    monitor.run(EXACTLY, dense(rosenbrock), monitor.run(EXACTLY, dense(rosenbrock), first, most=3).theta)
    assert monitor.exhausted
    monitor.begin(2)
    monitor.run(EXACTLY, dense(rosenbrock), first)
    assert told == [(1, 5), (2, 5), (3, 5), (4, 5), (5, 5), (6, 7), (7, 7)]


class Overfitting(Validated):
    """The training data pull θ to 3, and the held-out data to 1."""

    variables = 1

    def __init__(self):
        self.rng = generator(0, CPU)

    def __call__(self, theta, progress):
        value = (theta - 3 + 0.1 * torch.randn(1, generator=self.rng)).square().sum()
        return value, value.detach()

    def validate(self, before, after):
        return float((before - 1) ** 2 - (after - 1) ** 2), 0.0


def test_adam_in_stages_is_pytorchs_adam():
    objective, theta = Overfitting(), torch.zeros(1, dtype=torch.float64, requires_grad=True)
    plain = torch.optim.Adam([theta], 0.05)
    for _ in range(50):
        plain.zero_grad()
        objective(theta, None)[0].backward()
        plain.step()
    with torch.no_grad():
        ours = Monitor(50).run(Adam(50, 7, 0.05, clip=False), Overfitting(), torch.zeros(1).double()).theta
    assert ours.item() == pytest.approx(theta.item(), abs=1e-6)


def test_early_stopping_keeps_the_stage_that_held_out_data_prefer():
    with torch.no_grad():
        best = (monitor := Monitor(500)).run(
            EarlyStopping(Adam(500, 5, 0.02), 3), Overfitting(), torch.zeros(1).double()
        )
    assert best.theta.item() == pytest.approx(1, abs=0.06)
    assert (best.since, 60 <= monitor.steps <= 75) == (3, True)


def test_a_run_has_settled_only_if_nothing_creeps_swings_or_still_gains():
    noise, ramp = torch.randn(500, generator=generator(0, CPU)) / 100, torch.linspace(0, 1, 500)
    assert [levelled(noise + (1 - ramp * pace).clamp(min=0), 1) for pace in (1, 3)] == [False, True]
    trails = [each[::25, None] for each in (noise, ramp / 10, (40 * ramp).sin())]
    assert ([*map(creeping, trails)], [*map(swinging, trails)]) == ([False, True, False], [False, False, True])
