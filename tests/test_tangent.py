"""A polynomial's backward pass, against one simulation for each parameter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snapsde
from conftest import CPU, estimator
from snapsde.data.frame import Frame
from snapsde.estimators.mixtures import mixtures
from snapsde.model.polynomial import Polynomial
from snapsde.problems import problem
from snapsde.rng import generator
from snapsde.simulation.tangent import Tangent


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 10**6))
def test_a_polynomial_and_its_slopes_are_sums_over_its_monomials(dim, degree, seed):
    term, rng = Polynomial(Frame.identity(tuple("wxyz"[:dim]), CPU), degree), generator(seed, CPU)
    theta, z = (torch.randn(shape, generator=rng).double() for shape in ((2, term.size), (2, dim, 5)))

    def plain(theta, z):
        monomials = [math.prod((z[:, i] for i in own), start=torch.ones_like(z[:, 0])) for own in term.rows[0]]
        return theta.view(2, dim, -1) @ torch.stack(monomials, 1)

    torch.testing.assert_close(term.bind(theta, {})(z, 0), plain(theta, z))
    expected = torch.autograd.functional.jacobian(lambda z: plain(theta, z)[0].sum(1), z)[:, 0]
    torch.testing.assert_close(term.slopes(theta[0])(term.monomials(z)[0]).expand_as(expected), expected)


@pytest.mark.parametrize(
    ("drift", "model", "design"),
    [
        ("poly:3", {}, "plain"),
        ("poly:2", {"diffusion": "full"}, "plain"),
        ("poly:2", {"diffusion": "s; 2*s; r"}, "same"),
        ("linear", {"measurement_noise": "e"}, "plain"),
        ("poly:2", {"measurement_noise": "e"}, "plain"),
        ("poly:2", {"vary": "sigma_x1"}, "conditions"),
    ],
)
@torch.no_grad()
def test_the_tangent_paths_are_the_derivative_of_the_real_ones(drift, model, design):
    data = problem("double-well", 3).observe(200, 0, design == "same")
    if design == "conditions":
        doses = [{"dose": dose} for dose in (1, 2) for _ in data.times]
        data = snapsde.Snapshots(data.times * 2, [*data.clouds, *(0.9 * x for x in data.clouds)], conditions=doses)
    own = estimator(data, snapsde.SDE(drift, **model), same=design == "same")
    real = own.experiment(next(mixtures(own.space.series, 0)) if "measurement_noise" in model else None)
    assert Tangent.suits(real.dynamics)
    theta = real.start.after(own.starts[0] + 0.03 * torch.randn(real.dynamics.size, generator=generator(0, CPU)))
    rows = theta + 2e-3 * torch.cat([0 * theta[None], torch.eye(len(theta))])
    ends = [
        torch.cat([cloud.x for cloud in each.simulate(rows, real.pool(200), generator(1, CPU))], 1)
        for each in (real, replace(real, propagator=Tangent(real.propagator.wall)))
    ]
    torch.testing.assert_close(ends[0][0], ends[1][0])
    expected, found = ((each[1:] - each[0]).flatten(1) for each in ends)
    np.testing.assert_array_less((found - expected).norm(dim=1), 0.03 * expected.norm(dim=1) + 1e-5)


@pytest.mark.parametrize("model", [{"diffusion": "s*x1; r"}, {"noise": "levy:1.5"}, {"walls": "x1=-9:9"}])
def test_other_schemes_than_heuns_have_no_backward_pass(model):
    data = problem("double-well", 2).observe(100, 0)
    assert not Tangent.suits(estimator(data, snapsde.SDE("poly:2", **model)).space.dynamics)
