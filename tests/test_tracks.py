"""The likelihoods with a measurement error, hidden coordinates, walls, angles and conditions."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import eigh_tridiagonal, expm
from scipy.stats import multivariate_normal

import snapsde
from conftest import assert_recovers, estimator
from snapsde import SDE, InputError, Snapshots
from snapsde.objectives.kalman import Steps
from snapsde.objectives.likelihood import labelled
from snapsde.objectives.track_filter import TrackFilter
from snapsde.simulation import walls
from snapsde.simulation.gaussian import GaussianMoments
from snapsde.simulation.propagator import Grid

TURN = 2 * np.pi
SHARP, BLURRED = SDE("-k*x; -k*y", "s"), SDE("-k*x; -k*y", "s", measurement_noise="e")


def film(drift, noise, start, frames, gap, error=0, missed=0, steps=10, inside=lambda x: x, columns=None, seed=1):
    """Heun's paths from the points `start`. Those `columns` are seen, with their ids."""
    rng, x, h, clouds, ids = np.random.default_rng(seed), start, gap / steps, [], []
    for _ in range(frames):
        ids.append(np.flatnonzero(rng.random(len(x)) >= missed))
        clouds.append(rng.normal(x, error)[ids[-1], :columns])
        for _ in range(steps):
            kick, slope = noise * h**0.5 * rng.normal(size=x.shape), drift(x)
            x = inside(x + h / 2 * (slope + drift(x + h * slope + kick)) + kick)
    return Snapshots(gap * np.arange(frames), clouds, "xy"[: clouds[0].shape[1]], ids=ids)


def cloud(n, d, spread):
    return np.random.default_rng(0).normal(0, spread, (n, d))


def even(n, d, width):
    return np.random.default_rng(0).uniform(0, width, (n, d))


def beads():
    return film(lambda x: -0.02 * x, 0.5, cloud(100, 2, 2.5), 30, 1, 0.3, 0.1, 2)


def fitted(data, sde, ids=True):
    return snapsde.fit(data if ids else Snapshots(data.times, data.clouds, data.columns), sde, same_particles=not ids)


def hinted(fit, option):
    return any(option in verdict for verdict in fit.findings.verdicts)


def passes(fit, **truth):
    assert_recovers(fit, **truth)
    assert (fit.findings.method.name, fit.p_value > 0.002) == ("pairings", True), fit.summary()


def test_the_filter_gives_the_dense_gaussian_likelihood_of_positions_with_hidden_velocities():
    """So few tracks have no population, so each first position has a flat prior: here, a very wide one."""
    rng, times, wide = np.random.default_rng(0), np.cumsum([0, 0.3, 0.1, 0.5, 0.2, 0.2, 0.4, 0.1, 0.3]), 1e7
    seen = rng.random((len(times), 3)) < 0.75
    seen[:, 0], y = True, rng.normal(size=seen.shape)
    ids = [*map(np.flatnonzero, seen)]
    data = Snapshots(times, [row[own] for row, own in zip(y, ids, strict=True)], ["x"], ids=ids)
    sde = SDE("v; -k*x - 0.5*v", "0.3; 1.1", measurement_noise=0.4, hidden="v=0.7 + 0.2*x")
    space = estimator(data, sde, "pairings").space
    a, g, expected = np.array([[0, 1], [-4, -0.5]]), np.diag([0.3, 1.1]), 0
    for own, values in zip(seen.T, y.T, strict=True):
        t, first = times[own] - times[own][0], wide * np.outer([1, 0.2], [1, 0.2])
        loans = [expm(np.block([[-a, g @ g], [0 * a, a.T]]) * s) for s in t]  # Van Loan's integral.
        states = [m[2:, 2:].T @ (first @ m[2:, 2:] + m[:2, 2:]) for m in loans]
        lower = np.tril([[(expm(a * (s - r)) @ p)[0, 0] for r, p in zip(t, states, strict=True)] for s in t], -1)
        whole = lower + lower.T + np.diag([p[0, 0] + 0.16 for p in states])
        expected += multivariate_normal([m[3, 2] * 0.7 for m in loans], whole).logpdf(values[own])
        expected -= multivariate_normal(0, whole[0, 0]).logpdf(values[own][0])
    frame, theta = space.dynamics.frame, torch.tensor([4.0]).double()
    density = TrackFilter(space.dynamics, GaussianMoments(), Grid((0, 1), (256,)))
    tracks = labelled(space.series, frame).transitions
    found = density.log_likelihood(theta, tracks) - len(tracks) * frame.scale[0, 0].log()
    assert float(found) == pytest.approx(expected, abs=2e-3)


def test_the_forecasts_response_to_a_shift_is_their_slope():
    rng = torch.Generator().manual_seed(0)
    slope, half, shifts = torch.randn(3, 11, 3, 3, generator=rng, dtype=torch.float64)
    follows, error = (torch.arange(11) % 6 > 0)[:, None, None], torch.eye(2).double()

    def forecast(offset):
        steps = Steps(slope * follows, offset, half @ half.mT, error)
        mean, white = steps.after(*steps.states()).forecast()
        return steps, white @ mean

    steps, still = forecast(0 * shifts[..., :1])
    moved = torch.cat([forecast(column[..., None])[1] - still for column in shifts.unbind(-1)], -1)
    torch.testing.assert_close(steps.response(steps.states(), follows, shifts), moved)


def test_the_error_of_tracks_is_learned_with_the_option_and_named_without():
    passes(fit := fitted(data := beads(), BLURRED), k=0.02, s=0.5, e=0.3)
    assert fit.stderr["s"] < 0.012
    assert (fit := fitted(data, SHARP)).p_value < 1e-6
    assert hinted(fit, "--measurement-noise")


@pytest.mark.slow
def test_so_is_that_of_an_unlabelled_crowd_whose_missed_particles_return():
    """Taken for newcomers, they make s 15% too small."""
    data = film(lambda x: -0.01 * x, 0.5, cloud(60, 2, 3.5), 60, 1, 0.3, 0.15, 2)
    passes(fitted(data, BLURRED, ids=False), k=0.01, s=0.5, e=0.3)
    sparse = film(lambda x: 0, 0.5, cloud(40, 2, 10), 25, 1, 0.3, steps=1)
    assert hinted(fitted(sparse, SHARP, ids=False), "--measurement-noise")


def test_predictions_start_from_the_true_positions():
    data = film(lambda x: -0.5 * x, 0.5, cloud(1500, 1, 0.5), 4, 0.5, 0.4, 0.1)
    passes(fit := fitted(data, SDE("-k*x", "s", measurement_noise="e")), k=0.5, s=0.5, e=0.4)
    assert fit.sample(0, 5000).std() == pytest.approx(0.5, abs=0.04)
    assert fit.observe(0, 5000).std() == pytest.approx(0.41**0.5, abs=0.04)


def test_a_gaussian_process_learns_a_double_well_through_an_error():
    data, x = film(lambda x: x - x**3, 0.7, cloud(100, 1, 1), 40, 0.1, 0.2, 0.1), np.linspace(-1.4, 1.4, 8)[:, None]
    passes(fit := fitted(data, SDE("gp", "s", measurement_noise="e")), s=0.7, e=0.2)
    assert (abs(fit.drift(x) - (x - x**3)) < 3.5 * fit.drift_stderr(x)).all()
    assert fit.drift_stderr(x).max() < 0.2


def test_one_particle_in_ten_thousand_frames():
    data = film(lambda x: -0.02 * x, 0.5, cloud(1, 2, 2.5), 10_000, 1, 0.3, steps=1)
    passes(fitted(data, BLURRED), k=0.02, s=0.5, e=0.3)


def test_auto_keeps_a_short_film_with_an_error_from_moments():
    data = film(lambda x: -0.02 * x, 0.5, cloud(300, 1, 2.5), 10, 1, 0.4, steps=2)
    assert hinted(fitted(data, SDE()), "--measurement-noise")


def test_velocities_behind_blurred_positions():
    def drift(z):
        return np.c_[z[:, 1], -2 * np.sin(2 * z[:, 0]) - 0.5 * z[:, 1]]

    data = film(drift, np.array([0, 1]), cloud(30, 2, 0.7), 40, 0.2, 0.05, 0.1, columns=1)
    sde = SDE("v; -k*sin(2*x) - g*v", "0; s", measurement_noise="e", hidden="v")
    passes(fitted(data, sde), k=2, g=0.5, s=1, e=0.05)
    assert hinted(fitted(data, SDE("-k*x", "s")), "--hidden")


@pytest.mark.parametrize(("drift", "width"), [(0, 1.2), (4e-4, 8), (0.7, 8), (-1.5, 8), (-0.3, 4)])
def test_the_reflected_law_is_that_of_the_fokker_planck_equation(drift, width):
    """Over a unit of time and with a noise of 1. The cells' rates obey detailed balance, so they can be symmetric."""
    n = 600
    y, up, down = (
        (np.arange(n) + 0.5) * width / n,
        *np.exp([drift * width / n, -drift * width / n]) * n**2 / width**2 / 2,
    )
    rates, modes = eigh_tridiagonal(-np.r_[up, np.full(n - 2, up + down), down], np.full(n - 1, (up * down) ** 0.5))
    chances = (modes * np.exp(rates)) @ modes.T * np.exp(drift * (y - y[:, None]))
    frame = estimator(Snapshots([0, 1], [y, y], ["x"]), SDE("v", "s", walls=f"x=0:{width}")).space.dynamics.frame
    z, unit = frame.inward(y[:, None]).T, float(frame.scale)
    free = z + drift / unit, torch.full((n, 1, 1), unit**-2).double()
    mean, variance = walls.reflected(frame.domain, z, *free)
    np.testing.assert_allclose(frame.outward(mean.T)[:, 0], chances @ y, atol=3e-4)
    np.testing.assert_allclose(variance.ravel() * unit**2, chances @ y**2 - (chances @ y) ** 2, atol=5e-4)
    if width > 2:
        density = walls.log_density(frame.domain, z[20:21], free[0][20:21], free[1][0].sqrt(), z).exp() / unit
        np.testing.assert_allclose(density.ravel(), chances[20] * n / width, atol=1e-3)


@pytest.mark.parametrize(
    ("n", "gap", "error", "ids"), [(60, 0.3, 0, True), (60, 0.2, 0.05, True), (4, 0.015, 0, False)]
)
def test_a_box_with_a_drift(n, gap, error, ids):
    data = film(lambda x: -0.3, 0.25, even(n, 1, 1), 1200 // n, gap, error, 0, 50, lambda x: 1 - abs(x % 2 - 1))
    noise = {"e": error} if error else {}
    passes(
        fitted(data, SDE("v", "s", walls="x=0:1", measurement_noise=next(iter(noise), None)), ids),
        v=-0.3,
        s=0.25,
        **noise,
    )
    if not error:
        assert hinted(fitted(data, SDE("v", "s"), ids), "--walls x=")


@pytest.mark.parametrize(("n", "error", "ids"), [(30, 0, True), (30, 0.08, True), (8, 0, False)])
def test_an_angle_that_wraps_round(n, error, ids):
    data = film(lambda x: 1 - 0.5 * np.sin(x), 0.2, even(n, 1, TURN), 800 // n, 0.2, error, 0.1 * ids)
    data = Snapshots(data.times, [x % TURN for x in data.clouds], ["x"], ids=data.ids)
    noise = {"e": error} if error else {}
    sde = SDE("w - a*sin(x)", "s", periodic=f"x=0:{TURN}", measurement_noise=next(iter(noise), None))
    passes(fit := fitted(data, sde, ids), w=1, a=0.5, s=0.2, **noise)
    assert ids or fit.findings.linked > 0.995
    if not error:
        assert hinted(fitted(data, SDE("w - a*sin(x)", "s"), ids), "--periodic x=")


@pytest.mark.parametrize(("ids", "error"), [(True, 0.05), (False, 0)])
def test_conditions_share_one_likelihood_and_their_ids_may_repeat(ids, error):
    doses = {0: 0.3, 0.5: 0.4, 4: 0.5}
    parts = {
        dose: film(lambda x, u=dose: 0.7 * (4 * u / (1 + u) - x), s, cloud(6, 2, 3), 60 + k, 0.05, error, 0.1, seed=k)
        for k, (dose, s) in enumerate(doses.items())
    }
    rows = [
        (t, x, own, {"dose": u}) for u, d in parts.items() for t, x, own in zip(d.times, d.clouds, d.ids, strict=True)
    ]
    times, clouds, labels, conditions = zip(*rows, strict=True)
    data = Snapshots(times, clouds, "xy", ids=labels if ids else None, conditions=conditions)
    drift = "; ".join(f"k*(V*dose/(K + dose) - {x})" for x in "xy")
    fit = snapsde.fit(data, SDE(drift, "s", vary="s", measurement_noise=error), same_particles=not ids)
    passes(fit, k=0.7, V=4, **{f"s[{dose}]": s for dose, s in doses.items()})
    assert ids or (fit.tracks.groupby("track").dose.nunique() == 1).all()


def test_a_linear_drift_has_each_condition_s_own_noise():
    parts = [film(lambda x: -x, s, cloud(40, 1, 1), 20, 0.1, seed=k) for k, s in enumerate((0.3, 0.6))]
    kinds = [{"kind": kind} for kind in "ab" for _ in range(20)]
    data = Snapshots(parts[0].times * 2, parts[0].clouds + parts[1].clouds, ["x"], True, conditions=kinds)
    passes(fitted(data, SDE("linear", "scalar", vary="sigma")), **{"sigma[a]": 0.3, "sigma[b]": 0.6})


@pytest.mark.parametrize(
    ("sde", "options", "cause"),
    [
        (SDE("linear", noise="levy:1.5"), {}, "Only pairings takes tracks with gaps, and pairings cannot model jumps"),
        (SDE("neural", measurement_noise="e"), {}, "it can beside --drift gp"),
        (SDE("-k*(x - mean(x)); 0"), {"method": "pairings"}, "leave out --id"),
        (BLURRED, {"method": "assignment"}, "Use pairings"),
    ],
)
def test_what_no_filter_can_fit_is_refused_with_a_way_out(sde, options, cause):
    with pytest.raises(InputError, match=cause):
        snapsde.fit(beads(), sde, **options)


def test_two_sightings_cannot_tell_an_error_from_diffusion():
    data = beads()
    data = Snapshots(data.times[:2], data.clouds[:2], data.columns, ids=data.ids[:2])
    with pytest.raises(InputError, match="Give one of the two in numbers"):
        fitted(data, BLURRED)
    assert_recovers(fitted(data, SDE("-k*x; -k*y", "s", measurement_noise=0.3)), s=0.5)


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        ("y x mass size ecc signal raw_mass ep", ("x", "y")),
        ("QUALITY POSITION_X POSITION_Y POSITION_Z POSITION_T RADIUS", ("POSITION_X", "POSITION_Y")),
        ("x y size", ("x", "y", "size")),
    ],
)
def test_a_tracker_s_table_has_its_positions_for_coordinates(names, kept):
    table = pd.DataFrame(cloud(60, len(names.split()), 1), columns=names.split())
    table = table.assign(**dict.fromkeys({"POSITION_Z"} & {*table}, 0), frame=np.arange(60) // 3, n=np.arange(60) % 3)
    data = snapsde.read(table, "frame", id="n")
    assert data.columns == kept
    assert any(names.split()[-1] in note for note in data.preparation.notes) == (len(kept) == 2)
