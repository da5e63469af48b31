"""Networks, and the sliced Wasserstein method."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import expm

import snapsde
from conftest import ornstein_uhlenbeck
from snapsde import SDE, Snapshots
from snapsde.problems import problem
from snapsde.problems.scores import pooled, scores

WELL = problem("double-well", 2)


@pytest.mark.slow
def test_a_network_learns_the_double_well():
    data = WELL.observe(30_000, 11)
    fit = snapsde.fit(data, SDE("neural"), method=replace(snapsde.preset("moments", False), steps=600, batch=1024))
    assert scores(fit, WELL, pooled(data))["drift_rel_mse_data"] < 0.08
    assert fit.p_value > 1e-4
    assert fit.stderr == {"sigma_x1": None, "sigma_x2": None}


def test_a_network_keeps_circulation_that_the_data_show():
    """An elongated cloud turns about its own centre, which no gradient can do."""
    a, times, rng = np.array([[-0.2, -1], [1, -0.2]]), [0, 0.4, 0.8, 1.2], np.random.default_rng(0)
    steady, first = 0.09 / 0.4 * np.eye(2), np.diag([1, 0.05])
    laws = [steady + expm(a * t) @ (first - steady) @ expm(a * t).T for t in times]
    data = Snapshots(times, [rng.multivariate_normal([0, 0], law, 5000) for law in laws])
    fit, x = snapsde.fit(data, SDE("neural"), steps=400), pooled(data)
    assert np.sum((fit.drift(x) - x @ a.T) ** 2) / np.sum((x @ a.T) ** 2) < 0.1


def test_sliced_learns_the_cubic_and_the_initial_law():
    data = WELL.observe(30_000, 12)
    fit = snapsde.fit(data, SDE("cubic"), method="sliced", steps=1000, t0=0)
    assert scores(fit, WELL, pooled(data))["drift_rel_ise"] < 0.04
    assert fit.findings.time_step <= 0.05  # A step of 0.1 alone leaves an error of 0.006.
    assert fit.sample(0, 5000).std() == pytest.approx(0.2, abs=0.1)
    assert fit.sample(1, 20_000).std() == pytest.approx(data.clouds[2].std(), rel=0.03)


def test_a_run_cut_short_while_its_parameters_creep_is_not_converged():
    fit = snapsde.fit(WELL.observe(10_000, 0), SDE("cubic"), method="sliced", budget="quick", t0=0)
    assert fit.params["sigma_x1"] < 0.93
    assert not fit.converged


def test_a_drift_that_oscillates_against_its_critic_is_not_converged():
    truth, slopes = problem("drifting-brownian"), []
    method = replace(snapsde.preset("wgan", True, dim=1), schedule="constant", steps=600, batch=64, critic_rate=3e-4)
    data = truth.observe(5000, 0)
    fit = snapsde.fit(data, truth.model, method=method, progress=lambda at: slopes.append(at.equation.values["a"]))
    assert min(slopes[100:]) < 0.85 < 1.15 < max(slopes[100:])
    assert not fit.converged


def test_the_paper_budget_is_the_published_recipe():
    method = snapsde.preset("sliced", True, "paper")
    assert (method.steps, method.batch, method.projections, method.learning_rate) == (200_000, 1000, 1000, 1e-4)
    fit = snapsde.fit(WELL.observe(1000, 0), SDE("cubic"), method="sliced", budget="paper", steps=2, t0=0)
    assert fit.findings.time_step == pytest.approx(0.01)
    assert fit.params["a3_x1"] == pytest.approx(-0.5, abs=3e-4)
    assert fit.params["sigma_x1"] == pytest.approx(np.log(2), abs=3e-4)
    assert not fit.converged


@pytest.mark.slow
def test_a_users_module_is_trained_as_a_copy(relaxing, tmp_path):
    module = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(module.weight), torch.nn.init.zeros_(module.bias)
    fit = snapsde.fit(relaxing, SDE(module, "s"))
    assert fit.drift([1.5, 3.0]).ravel() == pytest.approx([-0.75, -3], abs=0.15)
    assert not module.weight.any()
    fit.save(tmp_path, figures=False)
    with pytest.raises(snapsde.InputError, match="your own module"):
        snapsde.load(tmp_path)
    assert snapsde.load(tmp_path, drift=torch.nn.Linear(1, 1)).drift([2.0]) == fit.drift([2.0])


def test_a_seed_decides_the_fit_and_global_state_does_not(relaxing):
    def drift(seed, other):
        torch.manual_seed(other)
        return snapsde.fit(relaxing, method="sliced", steps=5, seed=seed).drift([2.0])

    assert drift(0, 1) == drift(0, 2) != drift(1, 1)


def test_a_stationary_population_gives_a_network_no_noise_level(few_paths):
    assert snapsde.fit(ornstein_uhlenbeck(1000, 0, times=(20, 21)), steps=20).params == {"sigma_x": None}


@pytest.mark.parametrize("method", ["wgan", "wgan-conditional", "mmd", "sinkhorn", "wasserstein", "transport"])
def test_every_loss_learns_a_drifting_brownian_motion(method):
    truth = problem("drifting-brownian")
    settings = replace(snapsde.preset(method, True, dim=1), start="first", steps=300, batch=128)
    fit = snapsde.fit(truth.observe(5000, 0), truth.model, method=settings)
    assert fit.params == pytest.approx({"a": 1, "sigma": 1}, abs=0.15)


@pytest.mark.slow
def test_polishing_a_potential_network_finds_what_a_short_run_of_adam_misses():
    """A potential of x⁴/4 - x²/2."""
    truth = problem("double-well", 1)
    data, sde = truth.observe(30_000, 13), SDE("neural-potential")
    rough, fine = (
        snapsde.fit(data, sde, method=replace(snapsde.preset("moments", False), steps=40, batch=256, polish=polish))
        for polish in (0, 15)
    )
    errors = [scores(fit, truth, pooled(data))["drift_rel_mse_data"] for fit in (rough, fine)]
    assert errors[1] < min(0.03, errors[0] / 3)
    assert fine.params == pytest.approx({"sigma_x1": 1}, abs=0.06)
    assert fine.p_value > 1e-3 > rough.p_value


@pytest.mark.slow
def test_auto_turns_to_transport_where_no_one_equation_leads_through_all_the_snapshots():
    """A population that goes out and comes back, which no steady drift in 1D can make it do."""
    rng = np.random.default_rng(0)
    data = Snapshots([0, 1, 2], [rng.normal(centre, 0.5, 300) for centre in (0, 3, 0)])
    fit = snapsde.fit(data, SDE("neural"), steps=20)
    assert (fit.findings.method.name, "moments found no one equation" in fit.findings.why) == ("transport", True)


def test_a_timed_network_turns_back_where_a_steady_one_could_not():
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 5)
    data = Snapshots(times, [rng.normal(np.sin(np.pi * t), (0.25 + 0.09 * t) ** 0.5, 3000) for t in times])
    fit = snapsde.fit(data, SDE("neural-time", "0.3"), steps=400)
    assert [fit.drift([0.7], t)[0, 0] for t in (0.25, 0.75)] == pytest.approx([2.22, -2.22], abs=0.5)


@pytest.mark.slow
def test_a_neural_diffusion_finds_noise_that_grows_with_position():
    rng, times = np.random.default_rng(0), [0, 0.5, 1]
    data = Snapshots(times, [rng.lognormal(-0.08 * t, (0.04 + 0.16 * t) ** 0.5, 20_000) for t in times], ["x"])
    fit = snapsde.fit(data, SDE("0", "neural"), method=replace(snapsde.preset("moments", False), steps=300, batch=1024))
    assert fit.diffusion([0.7, 1.4]).ravel() == pytest.approx([0.28, 0.56], abs=0.06)
