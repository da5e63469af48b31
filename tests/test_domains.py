"""Walls, and coordinates that wrap round."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snapsde
from conftest import CPU, assert_recovers, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.data.frame import Frame
from snapsde.model.inputs import Inputs
from snapsde.model.network import Architecture
from snapsde.problems import problem
from snapsde.results.equation import Equation

BOX, ROTOR = problem("box"), problem("rotor")


def frame(columns, **domain):
    return SDE(**domain).framed(Frame.identity(tuple(columns), CPU))


@given(st.floats(-30, 30))
def test_a_point_is_folded_as_by_bouncing(x):
    z = torch.full((4, 1), x, dtype=torch.float64)
    found, bounced = frame("abcd", walls={"a": (-1, 2), "b": (1, None), "c": ":1"}).domain.reflected(z), x
    while not -1 <= bounced <= 2:
        bounced = -2 - bounced if bounced < -1 else 4 - bounced
    assert found[:, 0].tolist() == pytest.approx([bounced, 1 + abs(x - 1), 1 - abs(x - 1), x], abs=1e-9)


def test_particles_settle_against_a_wall_by_boltzmanns_law():
    dynamics = SDE("-1", "1", walls="x=0:").build(Frame.identity(("x",), CPU), Architecture())
    ends = Equation(dynamics, torch.zeros(0).double()).simulate(np.full(10_000, 0.5), [0, 4])[1, :, 0]
    np.testing.assert_allclose(np.quantile(ends, [0.1, 0.5, 0.9]), -np.log([0.9, 0.5, 0.1]) / 2, atol=0.02)


def test_a_gaussian_processs_inputs_are_periodic_and_have_the_slopes_that_autograd_gives():
    inputs, z = Inputs(frame("xy", periodic="y=1:4")), torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    u, weights = inputs(z, {}), torch.randn(3, 5, dtype=torch.float64)
    torch.testing.assert_close(u, inputs(z + torch.tensor([[0.0], [3.0]]), {}))
    torch.testing.assert_close(inputs.pulled(weights, u), torch.autograd.grad(u, z, weights)[0])


@pytest.mark.parametrize("truth", [BOX, ROTOR], ids=["box", "rotor"])
def test_a_domain_is_recovered_and_kept_to(truth, tmp_path):
    snapsde.fit(truth.observe(1000, 1), truth.model).save(tmp_path, figures=False)
    assert_recovers(fit := snapsde.load(tmp_path), **truth.truth)
    ((_, low, high),), later = fit.sde.walls + fit.sde.periodic, fit.sample(20, 2000)
    assert fit.p_value > 0.01
    assert low <= later.min() < later.max() <= high


def test_a_gaussian_process_goes_round_a_circle():
    fit, theta = snapsde.fit(ROTOR.observe(600, 2), SDE(periodic=ROTOR.model.periodic, growth="none")), np.arange(7.0)
    np.testing.assert_allclose(fit.drift(theta)[:, 0], 1.5 - 0.6 * np.sin(theta), atol=0.2)
    assert fit.params["sigma_theta"] == pytest.approx(0.2, rel=0.15)


def test_validation_measures_round_the_circle():
    """A rigid turn across the seam, which straight lines follow exactly."""
    first = np.linspace(0.8, 0.95, 50)
    data = Snapshots([0, 1, 2], [(first + 0.1 * t) % 1 for t in range(3)], "x")
    (row,) = snapsde.validate(data, SDE("w", "0.001", periodic="x=0:1"), init={"w": 0.09}, steps=5).held_out
    assert (row.w1_previous, row.w1_transport, row.w1) == pytest.approx((0.1, 0, 0), abs=0.01)


@pytest.mark.slow
def test_edges_that_the_model_lacks_reject_it_with_a_hint():
    boxed = snapsde.fit(BOX.observe(600, 0), SDE(growth="none"))
    assert boxed.p_value < 1e-6
    assert "--walls x=0:1" in boxed.findings.verdicts[1]
    wrapped = snapsde.fit(ROTOR.observe(600, 0), SDE("w", "s"), steps=10)
    assert "--periodic theta=0:2*pi" in wrapped.findings.verdicts[1]
    assert not snapsde.fit(ornstein_uhlenbeck(600, 0), SDE("0", "s")).findings.hints


@pytest.mark.parametrize("walls", [True, False])
def test_a_box_is_told_from_a_window(walls):
    rng, times = np.random.default_rng(5), [0, 0.5, 1, 2]
    free = [rng.normal(0.5, np.hypot(0.1, 0.25 * t**0.5), 4000) for t in times]
    clouds = [(abs((x + 1) % 2 - 1) if walls else x[(x > 0) & (x < 1)])[:2000] for x in free]
    fit = snapsde.fit(Snapshots(times, clouds, "x"), SDE("0", "s", window="0 < x < 1"))
    assert (fit.p_value < 0.01, "--walls x=0:1" in " ".join(fit.findings.hints)) == (walls, walls)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"walls": "x=0:0.5"}, {}, "beyond its walls"),
        ({"walls": "x=1:0"}, {}, "a lower end and a higher one"),
        ({"walls": "x=0"}, {}, "a lower end and a higher one"),
        ({"walls": "x=a:1"}, {}, "is a number"),
        ({"walls": "y=0:1"}, {}, "Unknown coordinate"),
        ({"periodic": "x=0:"}, {}, "a lower end and a higher one"),
        ({"periodic": "x=0:0.5"}, {}, "other units"),
        ({"periodic": "x=0:1", "walls": "X=0:1"}, {}, "both wrap round"),
        ({"periodic": "x=0:1"}, {"method": "mmd"}, "Use moments"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        snapsde.fit(BOX.observe(50, 0), SDE("v", "s", **model), **options)
