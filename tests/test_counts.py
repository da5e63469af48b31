"""Small whole numbers, and levels that stay above zero."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import snapsde
from conftest import assert_recovers, estimator
from snapsde import SDE, InputError, Snapshots
from snapsde.data.frame import Frame
from snapsde.model.network import Architecture
from snapsde.model.positivity import nonnegative
from snapsde.problems import problem
from snapsde.results.equation import Equation

QUANTILES = torch.special.ndtri((torch.arange(200_000, dtype=torch.float64) + 0.5) / 200_000)


def counted(drift, diffusion, columns, theta=(), counts=None):
    centre = torch.full((len(columns), 1), 1.7, dtype=torch.float64)
    frame = Frame(tuple(columns), centre, centre / 2, 0.0, 2.0, floors=tuple(columns), counts=tuple(counts or columns))
    return Equation(SDE(drift, diffusion).build(frame, Architecture()), torch.tensor(theta, dtype=torch.float64))


@given(st.floats(-3, 3), st.floats(-3, 1.5))
def test_a_draw_that_is_never_negative_has_its_mean_and_variance(log_mean, log_ratio):
    mean = torch.tensor(10.0**log_mean, dtype=torch.float64)
    draws = nonnegative(mean, variance := mean**2 * 10.0**log_ratio, QUANTILES)
    assert draws.min() >= 0
    assert (draws.mean() / mean - 1).abs() < 0.003
    assert (draws.var() / variance - 1).abs() < 0.03


@pytest.mark.parametrize(
    ("drift", "diffusion", "rates"),
    [
        ("2 - 0.8*x", "sqrt(2 + 0.8*x)", {1: lambda x: 2 + 0 * x, -1: lambda x: 0.8 * x}),
        ("4/(1 + x^2) - 2*k*x*(x - 1)", "reactions", {1: lambda x: 4 / (1 + x**2), -2: lambda x: 0.3 * x * (x - 1)}),
    ],
)
def test_counts_follow_the_master_equation(drift, diffusion, rates):
    states = np.arange(30)
    generator = sum(np.eye(30, k=jump) * rate(states)[:, None] for jump, rate in rates.items())
    exact = linalg.expm(1.5 * (generator - np.diag(generator.sum(1))))[3]
    ends = counted(drift, diffusion, "x", [0.3] * ("k" in drift)).simulate(np.full(20_000, 3.0), [0, 1.5])[1, :, 0]
    assert (ends == ends.round()).all()
    np.testing.assert_allclose(np.bincount(ends.astype(int), minlength=30) / len(ends), exact, atol=0.01)


def test_very_many_events_are_leapt_over_with_the_same_law():
    ends = counted("3000 - 2*x", "reactions", "x").simulate(np.zeros(2000), [0, 1])[1, :, 0]
    mean = 1500 * (1 - np.exp(-2))
    assert (ends.mean(), ends.var()) == (pytest.approx(mean, rel=0.005), pytest.approx(mean, rel=0.1))


def test_reactions_conserve_what_they_move_and_share_no_birth():
    moving = counted("b*y - a*x; a*x - y*b", "reactions", "xy", [0.5, 2.0])
    ends = moving.simulate(np.tile([5.0, 1.0], (4000, 1)), [0, 4])[1]
    assert (ends.sum(1) == 6).all()
    np.testing.assert_allclose(
        np.bincount(ends[:, 0].astype(int))[:4] / 4000, stats.binom(6, 0.2).pmf(range(4)), atol=0.025
    )
    (g,) = counted("k*3 - k*x + c*y; k*3 - c*y", "reactions", "xy", [2.0, 0.5]).diffusion([[1.0, 4.0]])
    np.testing.assert_allclose(g @ g.T, [[6 + 2 + 2, -2], [-2, 6 + 2]])


def test_a_gene_is_on_or_off_and_a_negative_rate_runs_backwards():
    ends = counted("2*(1 - x) - x; 1.5*(1 - y)", "reactions", "xy").simulate(np.tile([0.0, 4.0], (4000, 1)), [0, 6])[1]
    assert ({*ends[:, 0]}, ends[:, 0].mean(), {*ends[:, 1]} <= {1, 2}) == (
        {0, 1},
        pytest.approx(2 / 3, abs=0.025),
        True,
    )


def test_a_count_drives_a_level_that_diffuses():
    """With y at 0, E y = 2 (1 - exp(-t)) - 2 t exp(-t)."""
    ends = counted("2 - x; x - y", "sqrt(2 + x); 0.3*sqrt(y)", "xy", counts="x").simulate(np.zeros((8000, 2)), [0, 2])[
        1
    ]
    assert (ends[:, 0] == ends[:, 0].round()).all()
    assert ends[:, 1].mean() == pytest.approx(2 - 6 * np.exp(-2), abs=0.03)


@pytest.mark.parametrize(("name", "diffusion"), [("birth-death", None), ("rare-transcripts", "diagonal")])
@pytest.mark.slow
def test_birth_and_death_are_recovered_with_no_option(name, diffusion):
    truth = problem(name)
    fit = snapsde.fit(truth.observe(3000, 1), SDE(truth.model.drift, diffusion or truth.model.diffusion))
    assert_recovers(fit, **truth.truth)
    assert [fit.params[key] for key in "kg"] == pytest.approx([*truth.truth.values()], rel=0.15)
    later = fit.sample(30, 4000)[:, 0]
    assert (later.min(), (later == later.round()).all()) == (0, True)
    assert (later == 0).mean() == pytest.approx(np.exp(-truth.truth["k"]), abs=0.03)


@pytest.mark.slow
def test_poisson_counts_of_a_level_are_recovered():
    truth = problem("sampled-counts")
    assert_recovers(fit := snapsde.fit(truth.observe(2000, 1), truth.model), **truth.truth)
    level, seen = fit.sample(3, 6000), fit.observe(3.0, 6000)
    assert seen.var() == pytest.approx(level.var() + level.mean(), rel=0.08)


def test_noise_that_vanishes_at_zero_keeps_the_level_above_it(tmp_path):
    truth = problem("non-negative")
    snapsde.fit(truth.observe(1000, 1), truth.model).save(tmp_path, figures=False)
    assert_recovers(fit := snapsde.load(tmp_path), **truth.truth)
    later = fit.predict([8], 4000).x
    assert later.min() >= 0
    assert (later > 0.3).mean() == pytest.approx(stats.gamma(0.4, scale=0.5).sf(0.3), abs=0.035)


@pytest.mark.parametrize(
    ("shift", "model", "floors", "counts"),
    [
        (0, {}, ("x1",), ("x1",)),
        (0, {"counts": "none"}, (), ()),
        (100, {}, (), ()),
        (100, {"counts": ["x1"]}, ("x1",), ("x1",)),
        (-1, {}, (), ()),
        (0.5, {"diffusion": "s*x1^p"}, ("x1",), ()),
        (0.5, {"diffusion": "s*sqrt(abs(x1))"}, ("x1",), ()),
        (-1.5, {"diffusion": "s*sqrt(abs(x1))"}, (), ()),
        (0.5, {"diffusion": "s*sqrt(1 + x1)"}, (), ()),
    ],
)
def test_what_counts_as_a_count_and_as_a_floor(shift, model, floors, counts):
    data = Snapshots([0, 1], np.random.default_rng(0).poisson(2, (2, 50)) + shift)
    frame = estimator(data, SDE("k - g*x1", **model)).space.dynamics.frame
    assert (frame.floors, frame.counts) == (floors, counts)


def test_what_cannot_be_counts_or_reactions_is_refused():
    with pytest.raises(InputError, match="whole numbers"):
        snapsde.fit(problem("non-negative").observe(50, 0), SDE("linear", measurement_noise="Poisson"))
    with pytest.raises(InputError, match="must be formulas"):
        SDE("gp", "reactions")
