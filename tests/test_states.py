"""Fixed points, limit cycles, barriers and influence, beside their closed forms."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

import snapsde
from known import cloud, known
from snapsde import SDE, InputError
from snapsde.data.preparation import Preparation


def test_the_jacobian_is_in_the_datas_units():
    fit = known(SDE("x*y - sin(x); t*x^3", "0.1"), cloud([0, 0], 0.1), (1.0, 1.5))
    (x, y), found = (points := cloud([1, 2], 1, 5)).T, fit.jacobian(points, t=3)
    np.testing.assert_allclose(found, np.transpose([[y - np.cos(x), x], [9 * x**2, 0 * x]], (2, 0, 1)), 1e-4, 1e-4)


def test_a_double_well_has_its_states_rates_errors_and_barriers():
    fit = known(SDE("a*x - x^3; -3*y", "0.4"), cloud([0, 0], 0.5), a=(2.0, 0.1))
    points, root = fit.fixed_points(), math.sqrt(2)
    assert [*points.index] == ["attractor 1", "attractor 2", "saddle 1"]
    assert [*points.stable] == [True, True, False]
    np.testing.assert_allclose(points[["x", "y"]], [[-root, 0], [root, 0], [0, 0]], atol=1e-6)
    np.testing.assert_allclose(np.stack(points.rates), [[-3, -4], [-3, -4], [2, -3]], atol=1e-4)
    assert [*points.x_stderr] == pytest.approx([0.1 / (2 * root), 0.1 / (2 * root), 0], rel=0.1, abs=1e-6)
    assert points.rate_stderr["saddle 1"] == pytest.approx(0.1, rel=0.1)
    assert points.probability.min() == 1 and not points.outside.any()
    barriers = fit.barriers()
    assert {*zip(barriers.source, barriers.target, strict=True)} == {(*points.index[:2],), (*points.index[1::-1],)}
    np.testing.assert_allclose(barriers[["height", "stderr"]], [[1, 0.1]] * 2, rtol=0.1)
    assert barriers.height[0] == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize("sigmas", [0.3, 1.0])
def test_a_state_near_a_fold_exists_as_often_as_its_parameter_allows(sigmas):
    fit = known(SDE("r - x^2", "0.01"), cloud(1, 0.1), r=(0.2 * sigmas, 0.2))
    assert [*fit.fixed_points().probability] == pytest.approx([stats.norm.cdf(sigmas)] * 2, abs=0.06)


def test_a_state_far_from_the_data_is_marked():
    points = known(SDE("0.05*(30 - x)", "0.1"), cloud(0, 0.3)).fixed_points()
    assert points.x.item() == pytest.approx(30) and points.outside.item()
    assert np.isnan(points.probability.item())


@pytest.mark.parametrize(
    ("sde", "start", "expected"),
    [
        (SDE("1 - x/4", "0.2", walls={"x": (0, 2)}), 1, {"attractor 1": [2]}),
        (SDE("x*(1 - x)", "0.2*sqrt(x)"), 0.5, {"attractor 1": [1], "repeller 1": [0]}),
        (
            SDE("sin(x)", "0.5", periodic={"x": (1, 1 + 2 * math.pi)}),
            2,
            {"attractor 1": [math.pi], "repeller 1": [2 * math.pi]},
        ),
        (SDE("-y; x", "0.1"), [1, 0], {"centre 1": [0, 0]}),
        (SDE("1", "0.1"), 0, {}),
    ],
)
def test_walls_floors_circles_and_centres(sde, start, expected):
    fit = known(sde, cloud(start, 0.1))
    points = fit.fixed_points()
    assert [*points.index] == [*expected]
    np.testing.assert_allclose(points[[*fit.columns]].to_numpy().ravel(), np.ravel([*expected.values()]), atol=1e-5)
    assert fit.limit_cycles().empty


def test_a_line_of_fixed_points_is_listed_once():
    assert [*known(SDE("y - x; x - y", "0.2"), cloud([0, 1], 0.5)).fixed_points().kind] == ["neutral"]


def test_van_der_pols_period_is_that_of_an_independent_solver():
    def period(mu):
        solved = integrate.solve_ivp(
            lambda t, u: [u[1], mu * (1 - u[0] ** 2) * u[1] - u[0]],
            (0, 60),
            [2, 0],
            rtol=1e-9,
            events=lambda t, u: u[1],
        )
        return solved.t_events[0][-1] - solved.t_events[0][-3]

    fit = known(SDE("y; mu*(1 - x^2)*y - x", "0.2"), cloud([1, 0], 0.5), (0.0, 2.0, 5.0), mu=(1.5, 0.05))
    ((_, cycle),) = fit.limit_cycles().iterrows()
    assert cycle.period == pytest.approx(period(1.5), rel=2e-3)
    assert cycle.period_stderr == pytest.approx((period(1.55) - period(1.45)) / 2, rel=0.15)
    assert cycle.probability == 1 and np.ptp(cycle.orbit[:, 0]) == pytest.approx(4.03, abs=0.03)
    assert [*fit.fixed_points().kind] == ["repeller"]
    assert [*fit.fates([[0.5, 0.5]], 0, 3)] == ["cycle 1"]
    with pytest.raises(InputError, match="no gradient"):
        fit.barriers()


@pytest.mark.parametrize("drift", ["x*(1 - y); y*(x - 1)", "-0.001*x - y; x - 0.001*y"])
def test_closed_orbits_that_do_not_attract_are_no_limit_cycle(drift):
    assert known(SDE(drift, "0.01"), cloud([1.5, 1], 0.1), (0.0, 6.0)).limit_cycles().empty


def test_a_linear_drifts_influence_is_its_matrix_with_its_errors():
    table = known(
        SDE("-x + a*y; -2*y; b*x - z", "0.3"), cloud([1, 2, 3], 0.5), a=(0.7, 0.1), b=(-0.4, 0.02)
    ).influence()
    table = table.set_index(["source", "target"])
    assert table.effect[abs(table.effect) > 1e-5].to_dict() == pytest.approx(
        {("x", "x"): -1, ("y", "y"): -2, ("z", "z"): -1, ("y", "x"): 0.7, ("x", "z"): -0.4}, rel=1e-5
    )
    assert table.stderr[table.stderr > 1e-5].to_dict() == pytest.approx({("y", "x"): 0.1, ("x", "z"): 0.02}, rel=0.1)


def test_after_all_the_principal_components_the_genes_have_their_own_matrix_and_knock_out():
    """The components are a rotation of standardised genes, so nothing is lost and each answer is exact."""
    rng, genes, matrix = np.random.default_rng(1), ("Sox2", "Gata6"), np.array([[-1, 0], [1.5, -2]])
    how = Preparation(genes, standardize=True).reduced(rng.normal(size=(50, 2)) @ [[1, 0.5], [0, 3]] + 2, 2)
    inward = how.axes / how.spread
    a, b = inward @ matrix @ np.linalg.inv(inward), inward @ matrix @ how.mean
    drift = "; ".join(f"{p}*pc1 + {q}*pc2 + {r}" for (p, q), r in zip(a, b, strict=True))
    fit = known(SDE(drift, "0.1"), cloud([0, 0], 0.5), (0.0, 6.0), how.coordinates, how)
    table = fit.influence()
    np.testing.assert_allclose(
        table.pivot(index="target", columns="source", values="effect").loc[genes, genes], matrix, atol=1e-4
    )
    assert table.captured.min() == pytest.approx(1) and "unseen" in table.attrs["caveats"][0]
    assert fit.influence(["pc1", "pc2"]).effect[2] == pytest.approx(a[0, 1], rel=1e-4)
    held = how.undo(fit.perturb({"Sox2": 2}).sample(6, 2000))
    assert np.ptp(held[:, 0]) < 1e-9 and held.mean(0) == pytest.approx([2, 1.5], abs=0.02)
    with pytest.raises(InputError, match="Did you mean 'Sox2'"):
        fit.influence(["sox2"])
    with pytest.raises(InputError, match="Hold fewer"):
        fit.perturb({"Sox2": 0, "Gata6": 0, "pc1": 0})


def test_a_fit_with_no_answer_answers_no_question():
    fit = snapsde.fit(snapsde.Snapshots([0, 1], [cloud([0, 0], 1)] * 2), SDE("neural", "neural"), steps=2)
    assert fit.findings.refusal
    for ask in (fit.fixed_points, fit.influence, fit.fates, lambda: fit.perturb({"x1": 0})):
        with pytest.raises(InputError, match=fit.findings.refusal[:20]):
            ask()
