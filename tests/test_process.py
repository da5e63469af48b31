"""A drift with no formula: its parts against independent references, and whole fits against known equations."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

import snapsde
from conftest import estimator, ornstein_uhlenbeck
from snapsde import SDE, InputError, Snapshots
from snapsde.data.structure import correlated, independent_components
from snapsde.estimators.mixtures import mixtures
from snapsde.objectives import adjoint
from snapsde.objectives.priors import Unknowns
from snapsde.objectives.shooting import Fidelity, Shooting
from snapsde.optimize.evidence import Hyperprior, LinearModel, denoised
from snapsde.problems import problem
from snapsde.problems.formless import Wells
from snapsde.problems.problem import followed
from snapsde.problems.scores import final_scores, pooled
from snapsde.rng import Seed


def scored(fit, truth, data):
    x = pooled(data)[::3]
    error = fit.drift(x) - truth.drift(x)
    return np.square(error).sum() / np.square(truth.drift(x)).sum(), np.mean(abs(error) < 1.96 * fit.drift_stderr(x))


def relaxed(fit, x):
    """The error and the coverage for conftest's Ornstein-Uhlenbeck process."""
    error = fit.drift(x)[:, 0] - 1.5 * (1 - x)
    return np.mean(error**2) / np.mean((1.5 * (1 - x)) ** 2), np.mean(abs(error) < 1.96 * fit.drift_stderr(x)[:, 0])


TIMES, ALONG = (0, 0.3, 0.7, 1.2, 2), np.linspace(0.8, 3, 23)


@pytest.fixture(scope="module")
def tristable():
    truth = problem("tristable")
    return snapsde.fit(data := truth.observe(1500, 0)), truth, data


@pytest.mark.parametrize(
    ("sde", "extras"),
    [
        (SDE(growth="gp"), {"sizes": [1, 2, 3]}),
        (SDE("gp-potential", "s*sqrt(1 + x1^2); r", measurement_noise="e", growth="g*x1"), {}),
        (SDE("gp - k*x1; a*x1", "full", "levy:1.7", window="x1 < 1.5", growth="none"), {}),
        (SDE(growth="none"), {"labelled": True}),
    ],
)
def test_the_backward_pass_gives_what_finite_differences_do(sde, extras, monkeypatch):
    monkeypatch.setattr(Seed, "of", lambda self, *stream: self)  # The same noise for both.
    data = problem("tristable").observe(400, 0, "labelled" in extras)
    fitter = estimator(Snapshots(data.times[::2], data.clouds[::2], **extras), sde)
    experiment = fitter.experiment(next(mixtures(fitter.space.series, 0)) if sde.distorted else None)
    shooting, unknowns = (
        Shooting.of(experiment, fitter.space.series, 4, Seed(0), Fidelity(400, 1600, 1600, 1)),
        Unknowns(fitter.space),
    )
    theta, rng = experiment.start.after(fitter.starts[0]), torch.Generator().manual_seed(0)
    theta[unknowns.weights] = 0.01 * torch.randn(len(unknowns.weights), generator=rng).double()
    directions = unknowns.directions(theta)
    jacobian, q = (
        torch.cat(shooting.jacobians(theta, directions), 1).mean(0),
        directions.shape[1],
    )
    for own in (slice(q), *(slice(q + each.start, q + each.stop) for each in unknowns.columns.values())):
        along = torch.zeros(jacobian.shape[1])
        along[own] = 3e-3 * torch.nn.functional.normalize(torch.randn(len(along[own]), generator=rng), dim=0)
        change = (directions @ along[:q].double()).index_copy(0, unknowns.weights, along[q:].double())
        up, down = (shooting.residual(shooting.shoot(theta + sign * change)) for sign in (1, -1))
        assert ((up - down) / 2 - jacobian @ along).norm() < 0.04 * (up - down).norm() / 2


@pytest.mark.parametrize("dim", [1, 3, 9])
def test_the_basis_has_the_gradient_that_autograd_finds(dim):
    basis = estimator(problem("wells", dim).observe(200, 0), SDE()).space.dynamics.basis
    rng = torch.Generator().manual_seed(0)
    weights, z = (
        torch.randn(1, 2, len(basis.mix), generator=rng).double(),
        3 * torch.randn(1, dim, 7, generator=rng).double(),
    )
    expected = torch.autograd.functional.jacobian(lambda at: basis.combined(weights)(at).sum(2)[0], z)[:, 0]
    torch.testing.assert_close(basis.gradient(weights)(z)[0], expected)


def test_the_residual_scatters_as_its_covariance_says():
    """Over fresh data sets, with the true drift. A snapshot ends one gap and starts the next."""
    sde, found = SDE("1.5*(1 - x) + gp", "0.6", growth="none"), []
    with pytest.raises(InputError, match="first term"):
        sde.outline(("x",), TIMES)
    fitter = estimator(ornstein_uhlenbeck(500, 0, TIMES[:3]), replace(sde, drift="gp + 1.5*(1 - x)"))
    shooting, theta = (
        Shooting.of(fitter.experiment(), fitter.space.series, 3, Seed(0), Fidelity(500, 2000, 8, 1)),
        fitter.starts[0],
    )
    omega, frame = shooting.covariance(shooting.shoot(theta)), fitter.space.dynamics.frame
    for seed in range(1, 201):
        clouds = [snapsde.Particles(frame.inward(x).float()) for x in ornstein_uhlenbeck(500, seed, TIMES[:3]).clouds]
        legs = [
            replace(leg, experiment=replace(leg.experiment, start=replace(leg.experiment.start, cloud=cloud)))
            for leg, cloud in zip(shooting.legs, clouds, strict=False)
        ]
        shots = replace(shooting, legs=legs, seed=Seed(seed)).shoot(theta)
        seen = [leg.loss.sums([cloud]) for leg, cloud in zip(legs, clouds[1:], strict=True)]
        found.append(torch.cat([a.averages[0] - b[0] / b[1] for a, b in zip(shots, seen, strict=True)]))
    first = [block.start for block in shooting.blocks]
    scatter, said = torch.stack(found).T.cov()[first][:, first], omega[first][:, first]
    assert said[0, 1] < -0.2 * said.diag().mean()
    torch.testing.assert_close(scatter, said, rtol=0, atol=0.2 * float(said.diag().mean()))


def test_the_dual_solution_is_the_primal_one_and_its_variances_maximise_the_evidence():
    rng = torch.Generator().manual_seed(0)
    design, sizes = torch.randn(60, 40, generator=rng), torch.tensor([3.0] * 20 + [0.1] * 20)
    y = (design @ (sizes * torch.randn(40, generator=rng)) + torch.randn(60, generator=rng)).double()
    model, a = LinearModel(design, y, torch.eye(60).double()), design.double()
    prior = Hyperprior.of(torch.ones(40).double(), [[(k < 20, 1e3)] for k in range(40)])
    eta = prior.vector({})
    for _ in range(60):
        eta = prior.updated(eta, *model.at(prior.variances(eta)).statistics)
    variances = prior.variances(eta)
    primal = torch.linalg.solve(a.T @ a + variances.reciprocal().diag(), a.T @ y)
    torch.testing.assert_close(model.at(variances).mean, primal, rtol=1e-3, atol=1e-4)

    def evidence(eta):
        return multivariate_normal(cov=(a * prior.variances(eta) @ a.T + model.noise).numpy()).logpdf(y.numpy())

    assert all(evidence(eta + step) < evidence(eta) for step in 0.1 * torch.cat([torch.eye(3)[1:], -torch.eye(3)[1:]]))


def test_denoising_keeps_what_is_seen_and_takes_away_what_is_chance():
    rng = torch.Generator().manual_seed(0)
    true = torch.cat([20 * torch.randn(300, 5, generator=rng), torch.zeros(300, 15)], 1)
    groups = true + 4 * torch.randn(4, 300, 20, generator=rng)
    found = denoised(groups, torch.ones(20).double())
    assert found[:, 5:].square().sum() < 0.05 * groups.mean(0)[:, 5:].square().sum()
    assert float((found * true).sum() / true.square().sum()) == pytest.approx(1, abs=0.03)


def test_independent_components_are_the_hidden_axes_and_never_chance():
    rng = np.random.default_rng(0)
    axes, sources = np.linalg.qr(rng.normal(size=(4, 4))).Q, rng.normal(size=(4, 5000))
    for gaussian in (axes @ sources, *(np.random.default_rng(d).normal(size=(d, 2000)) for d in (10, 25, 50))):
        assert not len(independent_components(torch.tensor(gaussian))[0])
    sources[:2] = np.sign(sources[:2]) + 0.3 * rng.normal(size=(2, 5000))
    directions = torch.nn.functional.normalize(independent_components(torch.tensor(axes @ sources))[1]).numpy()
    np.testing.assert_allclose(abs(directions @ axes[:, :2]).max(0), 1, atol=0.01)
    assert len(directions) == 2


def test_screening_keeps_the_correlated_pairs_and_few_others():
    rng = np.random.default_rng(0)
    clouds = rng.standard_t(2, (3, 40, 1000))
    assert len(correlated([*torch.tensor(clouds)], 80)) <= 2
    clouds[:, 7] += clouds[:, 3]
    clouds[2, 30] -= 0.3 * clouds[2, 11]
    assert correlated([*torch.tensor(clouds)], 80).tolist()[:2] == [[3, 7], [11, 30]]
    assert correlated([*torch.tensor(clouds)], 1).tolist() == [[3, 7]]


def test_a_jacobian_from_some_of_each_paths_steps_is_that_from_all(monkeypatch):
    fitter = estimator(problem("wells", 6).observe(400, 0), SDE(growth="none"))
    shooting = Shooting.of(fitter.experiment(), fitter.space.series, 3, Seed(0), Fidelity(400, 800, 8000, 1, 8))
    shooting, unknowns = shooting.resolved(theta := fitter.starts[0], afresh=True), Unknowns(fitter.space)
    found = []
    for most in (12, 10**6):
        monkeypatch.setattr(adjoint, "SAMPLED", most)
        found.append(torch.cat(shooting.jacobians(theta, unknowns.directions(theta), 1), 1))
    assert 0 < (found[0] - found[1]).norm() < 0.1 * found[1].norm()
    assert float((found[0] * found[1]).sum() / found[1].square().sum()) == pytest.approx(1, abs=0.01)


def test_with_no_options_the_field_and_its_bands_are_right(tristable):
    fit, truth, data = tristable
    scores = final_scores(fit, truth, pooled(data))
    assert scores["drift_rel_mse_data"] < 0.016
    assert scores["band_coverage"] > 0.9
    assert scores["noise_ratio"] == pytest.approx(1, abs=0.15)
    assert fit.converged
    assert fit.findings.grows is False
    assert not fit.growth(pooled(data)).any()
    assert fit.findings.band_share < 0.25
    assert fit.findings.deviation < 0.1


def test_bands_widen_away_from_the_data(tristable):
    errors = tristable[0].drift_stderr([[1.8, 1.8], [4, 4], [8, 8], [16, 16]]).mean(1)
    assert (np.diff(errors) > 0).all()
    assert errors[1] > 10 * errors[0]


def test_its_predictions_match_the_data_and_it_opens_again(tristable, tmp_path):
    fit, _, data = tristable
    fit.save(tmp_path)
    again, x = snapsde.load(tmp_path), data.clouds[2][:50]
    for member in ("drift", "drift_stderr", "growth", "growth_stderr"):
        np.testing.assert_array_equal(getattr(again, member)(x, 1.5), getattr(fit, member)(x, 1.5))
    assert again.summary() == fit.summary()
    later = again.predict([4], 4000)
    assert later.draw.nunique() == 100
    np.testing.assert_allclose(later[["x1", "x2"]].mean(), data.clouds[-1].mean(0), atol=0.1)
    np.testing.assert_allclose(later[["x1", "x2"]].std(), data.clouds[-1].std(0), rtol=0.1)
    assert "The uncertainty of the drift" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "result.json").read_text())["model"]["drift"] == "gp"


@pytest.mark.slow
def test_the_answer_does_not_depend_on_units():
    data = ornstein_uhlenbeck(800, 0, TIMES)
    plain = snapsde.fit(data)
    other = snapsde.fit(Snapshots([5 + 3600 * t for t in data.times], [1e6 + 1e-3 * x for x in data.clouds]))
    change = other.drift(1e6 + 1e-3 * ALONG) * 3.6e6 - plain.drift(ALONG)
    assert (abs(change) < 0.3 * plain.drift_stderr(ALONG)).all()


def test_wells_along_turned_axes_are_found():
    truth = problem("turned-wells", 3)
    fit = snapsde.fit(data := truth.observe(2000, 0), SDE(growth="none"))
    assert scored(fit, truth, data)[0] < 0.4
    assert np.mean([*fit.params.values()]) == pytest.approx(0.5, rel=0.15)


@pytest.mark.parametrize("seed", [0, 4])
@pytest.mark.slow
def test_two_fast_terms_that_nearly_cancel_are_not_taken_for_a_slow_field(seed):
    truth = problem("switch", 2)
    fit = snapsde.fit(truth.observe(3000, seed), SDE(growth="none"))
    np.testing.assert_allclose(fit.drift([0.5, 0.5]), 1.9, atol=0.25)


@pytest.mark.slow
def test_a_switch_is_found_among_many_bystanders():
    truth = problem("switch", 22)
    data = truth.observe(1000, 0)
    fit = snapsde.fit(data := Snapshots(data.times[:4], data.clouds[:4]), SDE(growth="none"))
    error, covered = scored(fit, truth, data)
    assert [0, 1] in fit.dynamics.basis.links.tolist()
    assert (error < 0.1, covered > 0.9) == (True, True)
    assert np.mean([*fit.params.values()]) == pytest.approx(0.3, rel=0.15)


def test_a_potential_has_one():
    truth = problem("wells", 2)
    fit = snapsde.fit(data := truth.observe(3000, 0), SDE("gp-potential", "scalar"))
    error, covered = scored(fit, truth, data)
    assert (error < 0.1, covered > 0.9) == (True, True)
    assert fit.potential([[1.0, 0]]) - fit.potential([[0.0, 0]]) == pytest.approx(-0.25, abs=0.1)


@pytest.mark.slow
def test_a_formula_for_one_coordinate_is_kept_and_its_parameter_found():
    truth = problem("van-der-pol")
    fit = snapsde.fit(data := truth.observe(600, 0), SDE("a*x2; gp", growth="none"))
    assert abs(fit.params["a"] - 1) < 3.5 * fit.stderr["a"] < 0.2
    assert scored(fit, truth, data)[0] < 0.01
    np.testing.assert_allclose(fit.drift([[9.0, 2]])[0, 0], 2 * fit.params["a"])
    np.testing.assert_allclose(fit.drift_stderr([[9.0, 2]])[0, 0], 2 * fit.stderr["a"], rtol=1e-3)


@pytest.mark.parametrize("kind", ["measurement noise", "window", "weights", "replicates"])
def test_it_composes_with_how_the_data_were_taken(kind):
    clouds, rng, model, extras = ornstein_uhlenbeck(3000, 0, TIMES).clouds, np.random.default_rng(1), {}, {}
    if kind == "measurement noise":
        clouds, model = [rng.normal(x, 0.25) for x in clouds], {"measurement_noise": 0.25}
    elif kind == "window":
        model = {"window": "x > 1"}
    elif kind == "weights":
        clouds = [x[rng.random(len(x)) < 1 / (1 + np.exp(2 * (x[:, 0] - x.mean())))] for x in clouds]
        centres = [x.mean() for x in ornstein_uhlenbeck(3000, 0, TIMES).clouds]
        extras = {"weights": [1 + np.exp(2 * (x[:, 0] - centre)) for x, centre in zip(clouds, centres, strict=True)]}
    else:
        extras = {"replicates": [labels := np.arange(3000) % 4] * len(TIMES)}
        clouds = [x + rng.normal(0, 0.05, (4, 1))[labels] for x in clouds]
    fit = snapsde.fit(Snapshots(TIMES, clouds, "x", **extras), SDE(**model))
    error, covered = relaxed(fit, ALONG[ALONG > 1.1])
    assert error < 0.03
    assert covered > 0.85
    assert abs(fit.params["sigma_x"] - 0.6) < 3.5 * fit.stderr["sigma_x"] < 0.4
    assert fit.p_value > 0.001


def test_a_noise_that_varies_is_learned_beside_it():
    truth = problem("square-root")
    fit = snapsde.fit(data := truth.observe(3000, 0), SDE(diffusion="s*sqrt(x1)", growth="none"))
    assert abs(fit.params["s"] - 0.8) < 3.5 * fit.stderr["s"] < 0.4
    assert scored(fit, truth, data)[0] < 0.05


@pytest.mark.parametrize("kind", ["tracks with gaps", "unlabelled", "far apart"])
def test_particles_that_are_seen_again(kind):
    truth = (
        problem("van-der-pol") if kind == "far apart" else problem("circulating-ou", 2, {"snapshots": 30, "gap": 0.05})
    )
    data = truth.observe(300 if kind == "far apart" else 60, 0, True)
    data = data if kind == "unlabelled" else followed(data, 0.1 * (kind != "far apart"), 0)
    fit = snapsde.fit(
        data, SDE(diffusion="diagonal" if kind == "far apart" else "full"), same_particles=kind == "unlabelled"
    )
    error, covered = scored(fit, truth, data)
    assert fit.findings.method.name == ("moments" if kind == "far apart" else "pairings")
    assert (fit.converged, fit.tracks is not None) == (True, kind == "unlabelled")
    assert error < (0.01 if kind == "far apart" else 0.2)
    assert covered > 0.85
    np.testing.assert_allclose(fit.diffusion([0, 0])[0], truth.diffusion(), atol=0.1 * truth.diffusion().max())


def test_a_field_that_changes_is_said_to_and_each_gap_gets_its_own():
    rng, speeds = np.random.default_rng(0), np.array([1.0, -0.8, 0.6])
    clouds = [rng.normal(mean, (0.09 + 0.04 * t) ** 0.5, 2000) for t, mean in enumerate([0, *speeds.cumsum()])]
    fit = snapsde.fit(Snapshots(range(4), clouds), SDE(growth="none"))
    np.testing.assert_allclose([fit.drift([0.55], t)[0, 0] for t in (0.5, 1.5, 2.5)], speeds, atol=0.1)
    np.testing.assert_allclose([fit.sample(t, 5000).mean() for t in (1, 2, 3)], speeds.cumsum(), atol=0.05)
    assert "no one field explains every gap" in fit.summary()
    assert fit.drift_stderr([0.55]) > 5 * fit.drift_stderr([0.55], 0.5)


def test_data_that_cannot_support_a_field_get_wide_bands_or_a_refusal():
    truth = problem("switch", 2)
    data = truth.observe(1000, 0)
    two = snapsde.fit(ends := Snapshots(data.times[::4], data.clouds[::4]))
    assert scored(two, truth, ends)[1] > 0.9
    assert two.findings.undetermined == ["sigma_x1", "sigma_x2"]
    assert "Two snapshots cannot determine a drift" in two.summary()
    few = snapsde.fit(some := Snapshots(data.times, [x[:30] for x in data.clouds]))
    assert scored(few, truth, some)[1] > 0.85
    resting = snapsde.fit(problem("stationary-ou", 1).observe(2000, 0))
    assert "no more than chance" in resting.findings.refusal
    with pytest.raises(InputError, match="at most 64 coordinates"):
        snapsde.fit(problem("wells", 65).observe(20, 0))


@pytest.mark.slow
def test_a_network_takes_its_noise_from_a_gaussian_process():
    fit = snapsde.fit(problem("switch", 4).observe(1000, 0), SDE("neural"), steps=20)
    assert fit.findings.method.name == "transport"
    np.testing.assert_allclose([*fit.params.values()], 0.3, rtol=0.15)


class SharedWells(Wells):
    def diffusion(self):
        return np.linalg.cholesky([[1, 0.8], [0.8, 1]])


def test_noise_that_coordinates_share_is_not_taken_for_drift(tmp_path):
    """A diagonal diffusion passes the test on these data, with an error of about 1."""
    truth = SharedWells(2)
    fit = snapsde.fit(data := truth.observe(3000, 0))
    error, coverage = scored(fit, truth, data)
    assert error < 0.15 and coverage > 0.85
    fit.save(tmp_path, figures=False)
    (g,) = snapsde.load(tmp_path).diffusion(np.zeros((1, 2)))
    assert g @ g.T == pytest.approx(truth.diffusion() @ truth.diffusion().T, abs=0.2)
    assert (fit.sde.diffusion, [*fit.params]) == ("full", ["sigma_x1", "sigma_x2[x1]", "sigma_x2"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [13, 14, 18])
def test_unequal_growth_is_not_taken_for_shared_noise(seed):
    """On these data a full diffusion beats a diagonal one, as long as neither has growth."""
    truth = problem("selected-switch")
    fit = snapsde.fit(data := truth.observe(3000, seed), seed=seed)
    found = final_scores(fit, truth, pooled(data))
    assert [*fit.params] == ["sigma_x1", "sigma_x2"] and fit.findings.grows
    assert found["drift_rel_mse_data"] < 0.02 and found["band_coverage"] > 0.85


def test_noise_that_is_not_shared_gives_the_diagonal_fit():
    data = Wells(2).observe(1000, 0)
    fit, diagonal = (snapsde.fit(data, SDE(diffusion=kind, growth="none")) for kind in ("auto", "diagonal"))
    assert (fit.sde, fit.params) == (diagonal.sde, diagonal.params)
