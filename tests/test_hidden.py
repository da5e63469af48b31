"""Coordinates that are not measured."""

import numpy as np
import pytest
from scipy.linalg import expm

import snapsde
from conftest import assert_recovers
from snapsde import SDE, InputError, Snapshots
from snapsde.problems import problem

TIMES = (0, 0.5, 1, 1.6, 2.3, 3, 4)


def first_of(matrix, noise, mean, spread, n=2000):
    """Exact snapshots of the first coordinate of a linear equation, by Van Loan's integral."""
    rng, matrix, clouds = np.random.default_rng(0), np.array(matrix), []
    for t in TIMES:
        block = expm(t * np.block([[-matrix, np.diag(noise) ** 2], [0 * matrix, matrix.T]]))
        flow = block[2:, 2:].T
        variance = flow @ np.diag(spread) ** 2 @ flow.T + flow @ block[:2, 2:]
        clouds.append(rng.normal((flow @ mean)[0], variance[0, 0] ** 0.5, n))
    return Snapshots(TIMES, clouds, "x")


@pytest.mark.slow
def test_a_repressilators_rates_are_found_from_its_mrna_with_no_starting_values():
    truth = problem("repressilator")
    fit = snapsde.fit(truth.observe(300, 1), truth.model)
    assert (fit.converged, fit.params) == (True, pytest.approx(truth.truth, rel=0.05))


@pytest.mark.slow
def test_a_velocity_and_its_start_are_learned_from_positions(tmp_path):
    data = first_of([[0, 1], [-2, -0.5]], [0, 0.4], [1.5, 0.8], [0.3, 0.4])
    snapsde.fit(data, SDE("v; -k*x - g*v", "0; s", hidden="v")).save(tmp_path, figures=False)
    assert_recovers(fit := snapsde.load(tmp_path), k=2, g=0.5, s=0.4)
    first = fit.predict([0], 4000)
    assert (first.v.mean(), first.v.std()) == pytest.approx((0.8, 0.4), abs=0.06)
    assert fit.observe(4.0, 10).shape == (10, 1)
    # Gaussian snapshots show only one combination of the two noises.
    assert snapsde.fit(data, SDE("v; -k*x - g*v", hidden="v")).findings.undetermined == ["sigma_x", "sigma_v"]


def test_a_hidden_coordinates_scale_is_named_as_unknown():
    data, drift = first_of([[-0.4, -1.5], [1, -0.6]], [0.3, 0], [2, 0], [0.3, 0]), "-g*x - a*p; b*x - d*p"
    fit = snapsde.fit(data, SDE(drift, "s; 0", hidden="p=0"))
    assert_recovers(fit, g=0.4, d=0.6, s=0.3)
    product = fit.findings.combinations["a*b"]
    assert (fit.findings.undetermined, product.value) == (["a", "b"], pytest.approx(1.5, abs=3.5 * product.stderr))
    assert "the scale of the hidden p" in fit.findings.verdicts[-1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"hidden": "v"}, {}, "Only a formula"),
        ({"drift": "-x", "hidden": "v"}, {}, "1 formula"),
        ({"drift": "-x; x", "hidden": "x"}, {}, "is measured"),
        ({"drift": "v; -x", "hidden": "v,v"}, {}, "twice"),
        ({"drift": "v; w; -x", "hidden": "v=w,w"}, {}, "not on a hidden one"),
        ({"drift": "v; -v_start*x", "hidden": "v"}, {}, "belongs to the learned start"),
        ({"drift": "v; -k*x", "hidden": "v"}, {"method": "transport"}, "Use moments"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        snapsde.fit(problem("box").observe(20, 0), SDE(**model), **options)
