import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conftest import CPU, equation
from snapsde import SDE, InputError
from snapsde.data.frame import Frame
from snapsde.model.network import Architecture
from snapsde.model.symbolic import latex
from snapsde.model.syntax import FUNCTIONS
from snapsde.objectives.penalties import circulation
from snapsde.results.equation import Equation
from snapsde.rng import generator


def in_odd_units(sde, seed):
    rng = np.random.default_rng(seed)
    centre, scale = torch.tensor(rng.uniform(0.3, 4, (2, 2, 1)))
    dynamics = sde.build(Frame(("x", "y"), centre, scale, 2.0, 7.0), Architecture())
    return Equation(dynamics, torch.tensor(rng.normal(size=dynamics.size))), rng.normal(size=(6, 2))


@given(st.integers(0, 1000), st.integers(1, 4))
def test_reported_polynomials_are_the_drift_in_the_datas_units(seed, degree):
    fitted, points = in_odd_units(SDE(f"poly:{degree}"), seed)
    expected = np.zeros_like(points)
    for name, value in fitted.values.items():
        if name.startswith("f_"):
            factors = [(*factor.split("^"), 1)[:2] for factor in name[4:-1].split("*") if factor != "1"]
            monomial = np.prod([points[:, "xy".index(c)] ** int(power) for c, power in factors], axis=0)
            expected[:, "xy".index(name[2])] += value * monomial
    np.testing.assert_allclose(fitted.drift(points), expected, rtol=1e-7, atol=1e-9)


@given(st.integers(0, 1000))
def test_reported_cubics_and_noise_levels_are_in_the_datas_units(seed):
    fitted, points = in_odd_units(SDE("cubic", "scalar"), seed)
    y = np.polyval([fitted.values[f"a{power}_y"] for power in (3, 2, 1, 0)], points[:, 1])
    np.testing.assert_allclose(fitted.drift(points)[:, 1], y, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(fitted.diffusion(points)[3], fitted.values["sigma"] * np.eye(2))


@given(st.integers(0, 1000))
def test_formulas_mean_what_they_say(seed):
    fitted, points = in_odd_units(SDE("e*x - y^3/2 + sin(pi*t); -x**2*exp(-e)", "[[s, 0], [e*x, 2]]"), seed)
    (x, y), e, s = points.T, fitted.values["e"], fitted.values["s"]
    np.testing.assert_allclose(fitted.drift(points, t=0.5).T, [e * x - y**3 / 2 + 1, -(x**2) * np.exp(-e)])
    np.testing.assert_allclose(fitted.diffusion(points)[0], [[s, 0], [e * x[0], 2]])


@pytest.mark.parametrize(
    ("drift", "cause"),
    [
        ("__import__('os').getcwd()", "not allowed"),
        ("x.real", "not allowed"),
        ("x if a else b", "not allowed"),
        ("a x", r"products with \*"),
        ("a*x # - b", "Cannot read"),
        ("", "Cannot read"),
        ("sinn(x)", "Did you mean 'sin'"),
        ("a*x; b*x", "2 formula"),
        ("a*X", "the column is 'x'"),
        ("poly:0", "degree"),
        ("Cubic", "Did you mean 'cubic'"),
        ("x+" * 20_000, "limit"),
        ("sigma_x*x", "built-in term"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_formulas_name_their_cause(drift, cause):
    with pytest.raises(InputError, match=cause):
        equation(drift, "diagonal")


@given(st.text("xab12.+-*/^()[],; e_'", max_size=14))
def test_any_text_is_a_formula_or_bad_input(text):
    try:
        dynamics = equation(text, "1").dynamics
    except InputError:
        return
    assert Equation(dynamics, torch.ones(dynamics.size, dtype=torch.float64)).drift([1.5, 2.0]).shape == (2, 1)


@pytest.mark.parametrize(
    ("drift", "diffusion", "curl"),
    [("-x + y/2; -y + x/2", "1", 0), ("-x + 2*y; -y + x/2", "2; 1", 0), ("-y; x", "1", 2)],
)
def test_circulation_vanishes_in_detailed_balance_alone(drift, diffusion, curl):
    known, z = equation(drift, diffusion, ("x", "y")), torch.zeros(2, 20_000)
    found = circulation(known.dynamics, known.theta, z, z.new_zeros(()), generator(0, CPU))
    assert float(found) == pytest.approx(curl * 2**0.5, rel=0.04, abs=0.011)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_potentials_force_matches_finite_differences(function):
    potential = f"a*{function}(x*y/3 + 1)/(2 + y^2) - (-x)^3 + (1 + x^2)^(a*y)"
    points, h = np.random.default_rng(0).uniform(-0.9, 0.9, (8, 2)), 1e-6
    value = equation(f"{potential}; 0", "1", ("x", "y"), [0.7])
    expected = [(value.drift(points - step) - value.drift(points + step))[:, 0] / (2 * h) for step in h * np.eye(2)]
    np.testing.assert_allclose(
        equation(f"potential:{potential}", "1", ("x", "y"), [0.7]).drift(points).T, expected, atol=1e-6
    )


@pytest.mark.parametrize(
    ("potential", "x", "force"),
    [
        ("x^a", 0, 0),
        ("E*x + I*x + oo*x + S*x", 1, -8),
        ("exp(1)*x + pi*x/0.1", 1, -np.e - 10 * np.pi),
        ("x^2/4", -3, 1.5),
        ("sqrt(x)^4", -3, 0),
        ("k*(x - 1e9)^4/3", 1e9 + 0.3, -8 / 3 * 0.3**3),
    ],
)
def test_a_potential_keeps_its_meaning_through_sympy(potential, x, force):
    """Every parameter is 2. Some have the names of SymPy's constants."""
    model = equation(f"potential:{potential}", "1").dynamics
    assert Equation(model, torch.full((model.size,), 2.0).double()).drift([x]).item() == pytest.approx(force, rel=1e-6)


@pytest.mark.parametrize(
    ("potential", "cause"),
    [
        ("x*9^9^9^9", "too large"),
        ("(" * 20 + "x + x" + ")^64" * 20, "too large"),
        ("x/0", "not a finite"),
        ("(-1)^x", "not a finite"),
        ("tanh(" * 190 + "x" + ")" * 190, "too deep|limit"),
    ],
    ids=range(5),
)
def test_a_potential_that_sympy_cannot_take_is_refused_at_once(potential, cause):
    with pytest.raises(InputError, match=cause):
        equation(f"potential:{potential}", "1")


def test_no_text_of_a_users_reaches_sympys_parser(monkeypatch):
    monkeypatch.setattr("sympy.parsing.sympy_parser.parse_expr", lambda *given, **options: pytest.fail(str(given)))
    name = "__import__('os').getcwd()"
    model = equation(f"potential:k*sin(`{name}`)^2/3", "1", (name,)).dynamics
    assert "getcwd" in latex(model.drift.text(["2.5"])[0])


def test_a_neural_potential_has_no_curl_in_the_datas_units():
    fitted, points = in_odd_units(SDE("neural-potential"), 0)
    along_x, along_y = (fitted.drift(points + step) - fitted.drift(points - step) for step in 1e-5 * np.eye(2))
    assert np.abs(along_x[:, 1]).max() > 1e-7
    np.testing.assert_allclose(along_x[:, 1], along_y[:, 0], rtol=1e-4)


@given(st.integers(0, 1000))
def test_a_reported_triangle_has_a_positive_diagonal_and_the_same_covariance(seed):
    fitted, points = in_odd_units(SDE("linear", "full"), seed)
    a, b, c = (fitted.values[name] for name in ("sigma_x", "sigma_y[x]", "sigma_y"))
    g = fitted.diffusion(points)[0]
    np.testing.assert_allclose([[a, 0], [b, c]], np.linalg.cholesky(g @ g.T), rtol=1e-6)
    np.testing.assert_allclose(g, [[a, 0], [b, c]])
