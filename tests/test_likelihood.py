"""Fits to the same particles, with and without their labels."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch

import snapsde
from conftest import assert_recovers, command, equation
from snapsde import SDE, InputError, Snapshots
from snapsde.optimize.adam import Run
from snapsde.problems import problem
from snapsde.problems.matrices import links_found, matrix_scores
from snapsde.problems.problem import followed
from snapsde.problems.scores import pooled

PULLED = SDE("-k*x1; -k*x2; -k*x3", "s")


def tracks(n=50, times=np.arange(20) / 25, seed=0):  # noqa: B008
    """Exact paths of dX = -2 X dt + 1.5 dB in 3D, at rest."""
    rng = np.random.default_rng(seed)
    clouds = [rng.normal(0, 0.75, (n, 3))]
    for decay in np.exp(-2 * np.diff(times)):
        clouds.append(rng.normal(decay * clouds[-1], 0.75 * (1 - decay**2) ** 0.5))
    return Snapshots(times, clouds, labelled=True)


def clustered(rng):
    """Fresh particles, of which one snapshot is a far better forecast than any Gaussian."""
    return Snapshots(range(8), rng.normal(rng.choice([-1, 1], (8, 80, 2)), 0.15))


def unlabelled(data, seed=0):
    return Snapshots(data.times, list(map(np.random.default_rng(seed).permutation, data.clouds)), data.columns)


def paired(data, sde=PULLED, **options):
    return snapsde.fit(unlabelled(data), sde, same_particles=True, **options)


@pytest.fixture(scope="module")
def resting_fit():
    return paired(tracks())


def test_known_pairs_give_the_closed_form_estimate_and_its_errors():
    data = tracks(200)
    x, y, fit = np.ravel(data.clouds[:-1]), np.ravel(data.clouds[1:]), snapsde.fit(data, PULLED)
    decay = x @ y / (x @ x)
    variance, k = np.mean((y - decay * x) ** 2), -np.log(decay) / 0.04
    assert fit.findings.method.name == "pairings"
    assert fit.params["k"] == pytest.approx(k, abs=0.2 * fit.stderr["k"])
    assert fit.params["s"] == pytest.approx((2 * k * variance / (1 - decay**2)) ** 0.5, abs=0.3 * fit.stderr["s"])
    assert fit.stderr["k"] == pytest.approx((variance / (x @ x)) ** 0.5 / decay / 0.04, rel=0.06)


def test_a_population_at_rest_shows_its_speed_without_labels(resting_fit):
    assert_recovers(resting_fit, k=2, s=1.5)
    assert resting_fit.stderr["s"] > 1.2 * 1.5 / (2 * 50 * 19 * 3) ** 0.5  # What the known pairs would give.


@pytest.mark.slow
def test_error_bars_match_the_scatter_and_a_right_model_passes():
    fits = [paired(tracks(40, np.arange(12) / 25, seed)) for seed in range(40)]
    scores = np.array(
        [[(fit.params[name] - true) / fit.stderr[name] for fit in fits] for name, true in (("k", 2), ("s", 1.5))]
    )
    assert np.abs(np.sqrt((scores**2).mean(1)) - 1).max() < 0.3
    assert sum(fit.p_value < 0.05 for fit in fits) <= 6
    assert np.mean([fit.findings.test.chi2 / fit.findings.test.dof for fit in fits]) == pytest.approx(1, abs=0.15)
    chi2, dof = np.sum([(fit.findings.test.chi2, fit.findings.test.dof) for fit in fits], 0)
    assert abs(chi2 - dof) < 3.5 * (2 * dof) ** 0.5


@pytest.mark.parametrize(("dim", "n", "gap"), [(1, 300, 4e-6), (2, 1500, 4e-4)])
@pytest.mark.slow
def test_the_diffusion_is_unbiased_where_most_doubt_is_a_swap_of_two(dim, n, gap):
    """Belief propagation alone makes it 4% to 8% too small here, and is sure of links that are wrong."""
    rng = np.random.default_rng(0)
    paths = rng.normal(size=(n, dim)) + rng.normal(0, (2 * gap) ** 0.5, (30, n, dim)).cumsum(0)
    data = Snapshots(gap * np.arange(30), list(paths))
    fit = snapsde.fit(data, SDE(";".join("0" * dim), "s"), same_particles=True, method="pairings")
    assert abs(fit.params["s"] - 2**0.5) < 3 * fit.stderr["s"] < 0.045 / dim
    links = fit.tracks.probability.dropna()
    assert (fit.tracks.point.diff() == 0)[links.index].mean() == pytest.approx(links.mean(), abs=0.02)


def test_the_paper_s_experiment_comes_near_the_known_tracks_where_the_best_pairing_does_not():
    truth = problem("circulating-ou")
    data = truth.observe(200, 7, True)
    fits = [paired(data, truth.model, method=method) for method in ("auto", "assignment")]
    fits.append(snapsde.fit(followed(data, 0, 0), truth.model))
    ours, theirs, known = (matrix_scores(fit, truth, pooled(data)) for fit in fits)
    assert (ours["drift_entry"] < 0.12, ours["diffusion_entry"] < 0.05) == (True, True)
    assert ours["drift_matrix"] < 1.25 * known["drift_matrix"] < 0.25
    assert ours["rotation_found"] == pytest.approx(known["rotation_found"], abs=0.05)
    assert ours["diffusion_matrix"] < 2 * known["diffusion_matrix"] < theirs["diffusion_matrix"]
    assert ours["diffusion_trace"] == pytest.approx(1, abs=0.04)
    assert theirs["diffusion_trace"] < 0.9


@pytest.mark.parametrize("method", ["pairings", "assignment"])
def test_noise_that_depends_on_the_state_is_ito_s(method):
    truth = problem("rough-wells", fields={"gap": 0.01, "snapshots": 60})
    fit = paired(truth.observe(25, 0, True), truth.model, method=method)
    assert {name: fit.params[name] for name in "sruv"} == pytest.approx(dict(truth.levels), abs=0.07)
    if method == "pairings":
        assert_recovers(fit, **dict(truth.levels))
        assert all(abs(fit.params[name] - 1) < 3.5 * fit.stderr[name] for name in "abwk")


@pytest.mark.slow
def test_a_network_and_a_user_s_module_learn_a_vortex():
    x0, times = np.random.default_rng(0).normal(size=(60, 2)), np.arange(12) / 10
    data = Snapshots(times, equation("-2*y; 2*x", "0.1", ("x", "y")).simulate(x0, times))
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.SiLU(), torch.nn.Linear(16, 2))
    for sde in (SDE("neural", "neural"), SDE(module)):
        fit = paired(data, sde)
        assert np.abs(fit.drift(x0) - x0[:, ::-1] * [-2, 2]).mean() < 0.1
        assert np.median(fit.diffusion(x0).sum(2)) == pytest.approx(0.1, rel=0.1)


def test_a_network_under_pairings_heeds_its_penalties_and_its_schedule(monkeypatch):
    """No linear drift follows this field, so all that Adam gains is the network's doing."""
    x0, times, steps = np.random.default_rng(0).normal(size=(100, 2)), np.arange(5) / 10, []
    data = Snapshots(times, equation("-3*sin(2*y); 3*sin(2*x)", "0.3", ("x", "y")).simulate(x0, times), labelled=True)
    advance = Run.advance
    monkeypatch.setattr(Run, "advance", lambda run: steps.append((float(run.rate), loss := advance(run))) or loss)

    def trained(**settings):
        """The rates, and how far the loss fell."""
        steps.clear()
        snapsde.fit(data, SDE("neural", "0.3"), method="pairings", steps=100, settings={"batch": 128, **settings})
        rates, losses = np.array(steps).T
        return rates, losses[:3].mean() - losses[-10:].mean()

    rates, gain = trained(learning_rate=0.01)
    assert rates[:25] == pytest.approx(0.01)
    assert gain > 0.5
    assert max(trained(**{name: 1e4})[1] for name in ("simplicity", "effort", "smoothness")) < gain / 2
    rates = trained(learning_rate=0.01, schedule="one-cycle")[0]
    assert max(rates[0], rates[-1]) < 0.001 < 0.009 < rates.max()


def test_missed_detections_and_uneven_gaps():
    times = np.cumsum(np.random.default_rng(0).choice([0.005, 0.02, 0.06], 60))
    data = followed(tracks(50, times), 0.15, 0)
    fit = paired(data)
    assert_recovers(fit, k=2, s=1.5)
    assert fit.findings.linked == pytest.approx(0.85, abs=0.04)
    assert_recovers(snapsde.fit(data, PULLED), k=2, s=1.5)


def test_turnover_is_found_even_if_the_counts_are_equal():
    rng, data = np.random.default_rng(0), tracks(50, np.arange(25) / 100)
    fit = paired(Snapshots(data.times, [rng.permutation(cloud)[:40] for cloud in data.clouds]))
    assert_recovers(fit, s=1.5)
    assert fit.findings.linked == pytest.approx(0.8, abs=0.04)


def test_three_particles_are_enough():
    assert_recovers(paired(tracks(3, np.arange(300) / 50)), k=2, s=1.5)


def test_a_coordinate_may_have_no_noise():
    x0, times = np.random.default_rng(0).normal(0, 0.7, (30, 2)), np.arange(30) / 15
    data = Snapshots(times, equation("y; -4*x - y", "0; 1", ("x", "y")).simulate(x0, times))
    assert_recovers(snapsde.fit(followed(data, 0, 0), SDE("x2; -k*x1 - x2", "0; s")), k=4)


@pytest.mark.parametrize(("length", "duration", "offset"), [(1e-8, 1, 0), (10, 1e-3, 0), (1e6, 3600, 1e9)])
def test_units_change_only_the_units_of_the_answer(resting_fit, length, duration, offset):
    data, sde = tracks(), SDE("; ".join(f"-k*(x{i} - {offset})" for i in (1, 2, 3)), "s")
    fit = paired(Snapshots(np.array(data.times) * duration, [length * cloud + offset for cloud in data.clouds]), sde)
    for name, unit in (("k", 1 / duration), ("s", length / duration**0.5)):
        assert fit.params[name] / unit == pytest.approx(resting_fit.params[name], abs=0.1 * resting_fit.stderr[name])
        assert fit.stderr[name] / unit == pytest.approx(resting_fit.stderr[name], rel=0.03)


def test_the_order_of_rows_tells_the_fit_nothing(resting_fit):
    data = tracks()
    assert snapsde.fit(Snapshots(data.times, data.clouds), PULLED, same_particles=True).params == resting_fit.params


@pytest.mark.parametrize(
    ("data", "sde", "method"),
    [
        (problem("circulating-ou", fields={"snapshots": 6}).observe(60, 0), SDE("linear", "full"), "auto"),
        (problem("circulating-ou", fields={"snapshots": 6}).observe(60, 1), SDE("linear"), "assignment"),
        (problem("circulating-ou", 2, {"snapshots": 5}).observe(40, 2), SDE("neural", "1"), "auto"),
        (problem("circulating-ou", 2, {"snapshots": 3}).observe(3000, 3), SDE(), "auto"),
        (tracks(times=np.arange(10) * 3.0), PULLED, "auto"),
        (clustered(np.random.default_rng(1)), SDE("cubic"), "pairings"),
    ],
    ids=["fresh", "assignment", "network", "many", "long gaps", "clustered"],
)
def test_snapshots_with_no_memory_get_no_answer(data, sde, method):
    fit = paired(data, sde, method=method)
    assert (fit.converged, fit.tracks, set(fit.params.values()) - {None}) == (False, None, set())
    assert fit.summary().startswith("No memory between snapshots")


def test_fresh_particles_of_a_changing_population_are_told_from_the_same_ones():
    rng, times = np.random.default_rng(0), np.arange(5.0)
    fit = paired(Snapshots(times, [rng.normal(t, 1, 2000) for t in times]), SDE("v", "0.02"))
    assert fit.summary().startswith("These look like different particles")


def test_auto_leaves_crowds_and_long_gaps_to_moments():
    truth = problem("double-well", 1)
    data = truth.observe(2000, 0, True)
    for fit, cause in (
        (paired(data, truth.model), "so dense"),
        (snapsde.fit(followed(data, 0, 0), truth.model), "Gaussian"),
    ):
        assert (fit.findings.method.name, cause in fit.findings.why) == ("moments", True)
        assert_recovers(fit, sigma_x1=1)


def test_auto_leaves_a_changing_population_in_many_dimensions_to_moments():
    """Pairing these would take minutes before its first step."""
    truth = problem("double-well", 13)
    fit = paired(truth.observe(1000, 0, True), truth.model)
    assert (fit.findings.method.name, "so many dimensions" in fit.findings.why) == ("moments", True)
    assert_recovers(fit, sigma_x1=1, sigma_x13=1)


def test_error_bars_count_the_bias_of_a_gaussian_transition():
    truth = problem("double-well", 1)
    fit = snapsde.fit(followed(truth.observe(5000, 0, True), 0, 0), truth.model, method="pairings")
    assert 0.1 < abs(fit.params["a3_x1"] + 1) < 3 * fit.stderr["a3_x1"]


def test_a_wrong_model_is_rejected_and_a_redundant_parameter_gets_no_number():
    assert paired(problem("rough-wells").observe(60, 0, True), SDE("linear")).p_value < 1e-4
    fit = paired(tracks(), SDE("-a*b*x1; -k*x2; -k*x3", "s"))
    assert fit.findings.undetermined == ["a", "b"]


def test_tracks_hold_every_point_once_with_calibrated_probabilities():
    data = followed(tracks(80, np.arange(30) / 40), 0.05, 0)
    fit = snapsde.fit(Snapshots(data.times, data.clouds), PULLED, same_particles=True)
    table = fit.tracks
    k = np.searchsorted(data.times, table.time)
    assert (len(table), table.duplicated(["time", "point"]).any()) == (sum(data.counts), False)
    np.testing.assert_array_equal(
        table[["x1", "x2", "x3"]], [data.clouds[a][b] for a, b in zip(k, table.point, strict=True)]
    )
    linked = table.probability.notna()
    assert linked.equals(table.track.diff() == 0)
    assert (np.diff(k)[linked[1:]] == 1).all()
    right = pd.Series([data.ids[a][b] for a, b in zip(k, table.point, strict=True)]).diff() == 0
    for _, part in table[linked].groupby(pd.cut(table.probability[linked], [0, 0.5, 0.8, 1.01]), observed=True):
        assert right[part.index].mean() == pytest.approx(part.probability.mean(), abs=0.08)
    true = sum(len(np.intersect1d(*pair)) for pair in pairwise(data.ids))
    assert links_found(fit, data) == (right & linked).sum() / true


def test_a_folder_keeps_its_own_tracks_and_no_others(tmp_path, relaxing_fit):
    data = tracks(20)
    fit = paired(Snapshots(data.times, data.clouds, ["=1+1", "Track", "z"]), SDE("linear"))
    fit.save(tmp_path, figures=False)
    assert (tmp_path / "tracks.csv").read_text().startswith("track,time,point,probability, =1+1,Track (coordinate),z\n")
    pd.testing.assert_frame_equal(snapsde.load(tmp_path).tracks, fit.tracks)
    relaxing_fit.save(tmp_path, figures=False)
    assert not (tmp_path / "tracks.csv").exists()
    (tmp_path / "tracks.csv").write_text("mine")
    relaxing_fit.save(tmp_path, figures=False)
    with pytest.raises(InputError, match="not from snapsde"):
        fit.save(tmp_path, figures=False)
    assert (tmp_path / "tracks.csv").read_text() == "mine"


@pytest.mark.slow
def test_the_command_writes_tracks_or_exits_with_status_3(tmp_path):
    example = "example", "circulating-ou", "n=40", "snapshots=8", "missing=0.05"
    for name, flags, status in (("same", ["--same-particles"], 0), ("fresh", [], 3)):
        assert command(*example, *flags, "--out", f"{name}.csv", cwd=tmp_path).returncode == 0
        done = command("fit", f"{name}.csv", "--same-particles", "--drift", "linear", cwd=tmp_path)
        result = json.loads((tmp_path / f"{name}-fit" / "result.json").read_text())
        assert (done.returncode, result["method"], done.stderr) == (status, "pairings", "")
        assert (tmp_path / f"{name}-fit" / "tracks.csv").exists() == result["converged"] == (not status)
        assert ("No memory" in done.stdout) == bool(status)


def test_ids_need_moves_and_only_a_likelihood_takes_ragged_ones():
    data = tracks(12, np.arange(3.0))
    with pytest.raises(InputError, match="0 move"):
        snapsde.fit(Snapshots(data.times, data.clouds, ids=np.arange(36).reshape(3, 12)), PULLED)
    with pytest.raises(InputError, match="every particle at every time"):
        snapsde.fit(followed(tracks(), 0.1, 0), PULLED, method="moments")
