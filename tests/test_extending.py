"""A term, a loss and an observation from outside the package; and terms that look at their population."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import snapsde
from conftest import CPU, ROOT, assert_recovers, command, equation, ornstein_uhlenbeck
from snapsde import SDE, InputError, Particles, Snapshots
from snapsde.data.readers import to_table
from snapsde.rng import generator
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.initial import Empirical
from snapsde.simulation.propagator import Grid
from snapsde_cli.main import app
from snapsde_sweeps.study import load
from snapsde_sweeps.trial import HELD_OUT
from snapsde_sweeps.work import run

EXAMPLES = ROOT / "docs" / "examples"


def logistic():
    """The exact solution with r = 1.5 and K = 4, which has no noise."""
    rng, times = np.random.default_rng(0), [0, 0.7, 1.5]
    starts = rng.lognormal(-0.5, 0.3, (3, 1500))
    return Snapshots(times, [4 / (1 + (4 / x - 1) * np.exp(-1.5 * t)) for x, t in zip(starts, times, strict=True)], "x")


def saturated():
    data = ornstein_uhlenbeck(1500, 0)
    return Snapshots(data.times, [4 * np.tanh(x / 4) for x in data.clouds], "x")


CASES = {
    "logistic": (logistic, {"drift": "logistic:Logistic", "diffusion": "0"}, {"r": 1.5, "K": 4}),
    "energy": (
        lambda: ornstein_uhlenbeck(1500, 0),
        {"drift": "k*(1 - x)", "diffusion": "0.6", "method": "energy:Energy", "steps": 300},
        {"k": 1.5},
    ),
    "detector": (
        saturated,
        {"drift": "k*(1 - x)", "diffusion": "0.6", "observation": "detector:Saturating"},
        {"k": 1.5, "ceiling": 4},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_example_works_in_fit_validate_predict_and_a_study(name, tmp_path, monkeypatch):
    (make, fields, truth), module = CASES[name], ["--module", f"{name}.py"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snapsde.results.report.entry_points", lambda group: ())
    shutil.copy(EXAMPLES / f"{name}.py", tmp_path)
    to_table(data := make()).to_csv("x.csv", index=False)
    options = [*module, *(f"--{key}={value}" for key, value in fields.items()), "--out", "fit"]
    for verb in ("fit", "validate"):
        done = CliRunner().invoke(app, [verb, "x.csv", *options])
        assert done.exit_code in (0, 3 * (name == "energy")), (done.output, done.exception)
    fit, held = snapsde.load("fit"), json.loads((tmp_path / "fit" / "validation.json").read_text())
    assert fit.params == pytest.approx(truth, rel=0.06)
    assert held["mean_w1"] < held["mean_w1_transport"] / 2

    CliRunner().invoke(app, ["predict", "fit", *module, f"--times={data.times[-1]}", "--n=2000", "--out=later.csv"])
    true = (ornstein_uhlenbeck(1500, 1) if name == "detector" else data).clouds[-1]
    assert pd.read_csv("later.csv").x.agg(["mean", "std"]).tolist() == pytest.approx(
        [true.mean(), true.std()], abs=0.05
    )

    (tmp_path / "own.yaml").write_text(json.dumps({"modules": [f"{name}.py"], "trial": {"data": "x.csv", **fields}}))
    (trial,) = load("own.yaml").trials
    del sys.modules[name]  # As on a worker, which knows only what the trial brings.
    scores = run(trial).scores
    assert {key: scores[f"param/{key}"] for key in truth} == pytest.approx(truth, rel=0.06)
    assert scores[HELD_OUT] < 0.03


def test_a_saved_fit_names_the_module_that_it_needs_and_never_imports_it(tmp_path):
    snapsde.fit(ornstein_uhlenbeck(100, 0), SDE(Dosed, "1"), steps=1).save(tmp_path / "fit", figures=False)
    done = command("predict", "fit", "--times=1", "--out=x.csv", cwd=tmp_path, PYTHONPATH=str(ROOT / "tests"))
    assert (done.returncode, "needs the module test_extending" in done.stderr) == (2, True)


class Dosed(snapsde.Term):
    names = ("v",)

    def bind(self, theta, covariates):
        return lambda x, t, population: covariates.get("dose", 1) * theta[..., None]


class Flat(Dosed):
    def bind(self, theta, covariates):
        return lambda x, t, population: x[0]


class Attracted(snapsde.Term):
    names = ("c",)

    def bind(self, theta, covariates):
        def field(x, t, population):
            weight = population.weight[..., None, :]
            return theta[..., None] * ((population.x * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True) - x)

        return field


class Flock(torch.nn.Module):
    def __init__(self, pull):
        super().__init__()
        self.pull = torch.nn.Parameter(torch.tensor(pull))

    def forward(self, x):
        return self.pull * (x.mean(0) - x)


class Missed(snapsde.Observation):
    def observe(self, theta, cloud, t, rng):
        return cloud.weighted(torch.special.ndtr(cloud.x[:, 0] - 2))


class Threshold(snapsde.Observation):
    names = ("c",)

    def observe(self, theta, cloud, t, rng):
        return cloud.weighted(torch.special.ndtr(cloud.x[:, 0] - theta))


def test_a_loss_that_resamples_refuses_to_learn_a_chance_of_being_seen(relaxing):
    with pytest.raises(InputError, match="cannot learn their chance of being seen"):
        snapsde.fit(relaxing, SDE("k*(1 - x)", "s", observation=Threshold), method="sliced")
    assert (
        snapsde.fit(relaxing, SDE("k*(1 - x)", "s", observation=Missed), method="sliced", steps=2).findings.steps == 2
    )


def test_a_term_whose_parameters_change_or_have_no_names_is_refused(tmp_path, monkeypatch):
    snapsde.fit(ornstein_uhlenbeck(100, 0), SDE(Dosed, "s"), steps=1).save(tmp_path, figures=False)
    monkeypatch.setattr(Dosed, "names", ())
    monkeypatch.setattr(Dosed, "interacts", False)
    with pytest.raises(InputError, match="now has the parameters s, and was fitted with v, s"):
        snapsde.load(tmp_path)
    monkeypatch.setattr(Dosed, "weights", 3)
    with pytest.raises(InputError, match="weights with no names"):
        equation(Dosed, "1")


def test_a_term_of_the_wrong_shape_or_place_is_refused():
    class Local(Dosed):
        pass

    with pytest.raises(InputError, match=r"Flat turned points of shape \(1, 1, 24\) into shape \(1, 24\)"):
        equation(Flat, "1")
    with pytest.raises(InputError, match="top of its module"):
        SDE(Local)
    with pytest.raises(InputError, match="Observation's class"):
        SDE(observation=Dosed)


def test_each_experiment_gives_its_terms_its_own_covariates():
    model, start = equation(Dosed, "0").dynamics, Empirical(0, Particles(torch.zeros(1, 5)))
    for dose in (2, 5):
        own = model.given({"dose": dose})
        (end,) = Experiment(own, start, Grid.over([0, 1], 0.5)).simulate(
            torch.tensor([[0.3]]), start.cloud, generator(0, CPU)
        )
        assert end.x.flatten().tolist() == pytest.approx([0.3 * dose] * 5)


def test_a_chance_of_being_seen_is_fitted_through_and_shows_in_what_is_observed():
    rng, whole = np.random.default_rng(0), ornstein_uhlenbeck(6000, 3)
    data = Snapshots(whole.times, [x[x - 2 > rng.normal(size=x.shape)] for x in whole.clouds], "x")
    fit = snapsde.fit(data, SDE("k*(1 - x)", "s", observation=Missed))
    assert_recovers(fit, k=1.5, s=0.6)
    seen = fit.observe(1.0, 6000)
    assert len(seen) == pytest.approx(data.counts[-1], rel=0.08)
    assert (seen.mean(), fit.sample(1, 6000).mean()) == pytest.approx(
        (data.clouds[-1].mean(), whole.clouds[-1].mean()), abs=0.03
    )


@pytest.mark.parametrize("noise", ["brownian", "levy:1.5"])
@pytest.mark.parametrize("drift", [Flock(1.0), Attracted])
def test_a_term_sees_its_whole_population_however_large(drift, noise):
    """In order, so that any part of it has another mean. The two far points need sub-steps after jumps."""
    x, known = np.r_[-40, np.linspace(-1, 3, 140_000), 60], equation(drift, "0", theta=[1.0], noise=noise)
    np.testing.assert_allclose(known.drift(x)[:, 0], x.mean() - x, atol=1e-4)
    np.testing.assert_allclose(
        known.simulate(x, [0, 0.5])[1, :, 0], x.mean() + (x - x.mean()) / np.e**0.5, rtol=2e-3, atol=2e-3
    )


def flock(n, same=False):
    """Exact: the mean stays at 2, and the variance relaxes from 1 towards 0.25 / 2."""
    rng, times = np.random.default_rng(0), [0, 0.4, 1]
    clouds = [rng.normal(2, 1, n)]
    for decay in np.exp(-np.diff(times)):
        before = clouds[-1] if same else rng.normal(2, clouds[-1].std(), n)
        clouds.append(rng.normal(2 + decay * (before - 2), (0.125 * (1 - decay**2)) ** 0.5))
    return Snapshots(times, clouds, "x")


@pytest.mark.slow
def test_an_interaction_of_a_users_own_is_learned():
    fit = snapsde.fit(flock(4000), SDE(Attracted, "0.5"))
    assert_recovers(fit, c=1)
    assert "fluctuate together" in " ".join(fit.summary().split())
    later = fit.predict([30], n=1000)  # Populations of 10, one for each draw, would wander apart.
    assert later.x.std() == pytest.approx(0.125**0.5, rel=0.15)


def test_a_module_that_begins_with_no_interaction_is_still_kept_from_methods_that_part_its_population():
    data, sde = flock(300, same=True), SDE(Flock(0.0), "0.5")
    with pytest.raises(InputError, match="particles interact"):
        snapsde.fit(data, sde, method="pairings", same_particles=True)
    fit = snapsde.fit(data, sde, same_particles=True, steps=100, settings={"batch": 512, "learning_rate": 0.1})
    assert (fit.findings.method.name, fit.theta.item()) == ("moments", pytest.approx(1, abs=0.15))


def test_an_ordinary_module_is_not_taken_to_interact():
    torch.manual_seed(0)
    layers = (
        torch.nn.Linear(3, 256),
        torch.nn.BatchNorm1d(256),
        torch.nn.Tanh(),
        torch.nn.Dropout(),
        torch.nn.Linear(256, 3),
    )
    assert not equation(torch.nn.Sequential(*layers), "1", "xyz").dynamics.interacts
