"""The stepper against closed forms. Expectations over one step come from quadrature, so they have no sampling noise."""

import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.linalg import expm

from conftest import CPU, equation, user_environment
from snapsde import Particles
from snapsde.rng import generator
from snapsde.simulation import jumps, schemes
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid


def one_step(known, transition, x, h, t=0.0):
    """Where a step from x ends (d, nodes), with each node's probability."""
    scheme, rows = schemes.select(known.dynamics, transition == "euler")
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    index = np.array(list(product(range(8), repeat=rows))).T
    z = torch.tensor(x, dtype=torch.float64)[None, :, None].repeat(1, 1, index.shape[1])
    fields = known.dynamics.bind(known.theta[None], z.dtype)
    end = scheme(*fields, z, z.new_tensor(t), z.new_tensor(h), torch.tensor(nodes[index]))
    return end[0].numpy(), (weights / weights.sum())[index].prod(0)


def weak_order(error):
    """An error of h^(p+1) in each step is an order of p over a fixed time."""
    return np.log2(abs(error(0.01) / error(0.005))) - 1


@pytest.mark.parametrize(("transition", "order"), [("euler", 1), ("platen", 2)])
class TestWeakOrder:
    def test_constant_noise(self, transition, order):
        def error(h):
            (x,), p = one_step(equation("-2*x", "0.7"), transition, [1.0], h)
            return p @ x**2 - (np.exp(-4 * h) + 0.49 / 4 * (1 - np.exp(-4 * h)))

        assert weak_order(error) == pytest.approx(order, abs=0.1)

    @pytest.mark.parametrize("power", [1, 2, 3])
    def test_geometric_brownian_motion_is_ito(self, transition, order, power):
        def error(h):
            (x,), p = one_step(equation("0.5*x", "0.8*x"), transition, [1.0], h)
            return p @ x**power - np.exp((0.5 * power + 0.32 * power * (power - 1)) * h)

        assert weak_order(error) == pytest.approx(order, abs=0.1)

    def test_noise_that_does_not_commute(self, transition, order):
        """For dX = AX dt + Σ B_j X dW_j, the second moments solve a linear equation."""
        a = np.array([[-1, 0.5], [0, -0.3]])
        columns = np.array([[[0, 0.8], [0.3, 0]], [[0.5, 0], [0.6, -0.7]]])
        flow = np.kron(a, np.eye(2)) + np.kron(np.eye(2), a) + sum(np.kron(b, b) for b in columns)
        known = equation("-x + 0.5*y; -0.3*y", "[[0.8*y, 0.5*x], [0.3*x, 0.6*x - 0.7*y]]", ("x", "y"))

        def error(h):
            x, p = one_step(known, transition, [1.0, 2.0], h)
            return np.linalg.norm(((x * p) @ x.T).ravel() - expm(flow * h) @ np.kron([1, 2], [1, 2]))

        assert weak_order(error) == pytest.approx(order, abs=0.1)

    def test_time_dependence(self, transition, order):
        def error(h):
            (x,), p = one_step(equation("cos(t)", "exp(t)"), transition, [1.0], h, t=0.5)
            return p @ x**2 - (1 + np.sin(0.5 + h) - np.sin(0.5)) ** 2 - (np.exp(1 + 2 * h) - np.exp(1)) / 2

        assert weak_order(error) == pytest.approx(order, abs=0.1)


def test_step_control_resolves_a_stiff_drift():
    """The first step tried, 1/16, is unstable here."""
    x = equation("-200*x", "2").simulate(np.ones(20_000), [0, 0.25])[-1]
    assert x.var() == pytest.approx(4 / 400, rel=0.04)


def test_simulate_follows_a_lognormal_law():
    paths = equation("0.5*x", "0.4*x").simulate(np.ones(50_000), [0, 1, 2], seed=1)
    assert paths.shape == (3, 50_000, 1)
    assert np.log(paths[2]).mean() == pytest.approx(2 * (0.5 - 0.08), abs=0.01)
    assert np.log(paths[2] / paths[1]).std() == pytest.approx(0.4, abs=0.006)


@pytest.mark.slow
def test_escaped_paths_are_nan_and_announced():
    with pytest.warns(RuntimeWarning, match="1 of 2 paths escaped"):
        end = equation("x^2", "0.001").simulate([2.0, -2.0], [0, 1])[-1, :, 0]
    assert np.isnan(end[0])
    assert end[1] == pytest.approx(-2 / 3, abs=0.01)


def test_coupled_grids_share_their_brownian_paths():
    known = equation("0*x", "1")
    coarse, fine = (
        next(
            Paths().march(known.dynamics, known.theta[None], [Particles(torch.zeros(1, 100))], grid, generator(3, CPU))
        ).x
        for grid in Grid.over([0, 1], 0.25).coupled()
    )
    assert coarse.std() > 0.5
    torch.testing.assert_close(coarse, fine)


@pytest.mark.parametrize(
    ("drift", "diffusion"), [("cubic", "diagonal"), ("poly:2", "scalar"), ("a*sin(x); -b*x*y", "s*y; r")]
)
def test_gradients_match_finite_differences(drift, diffusion):
    dynamics = equation(drift, diffusion, ("x", "y")).dynamics
    z = torch.randn(2, 5, generator=generator(0, CPU), dtype=torch.float64) / 2

    def end(theta):
        return next(Paths().march(dynamics, theta[None], [Particles(z)], Grid.over([0, 0.3], 0.1), generator(1, CPU))).x

    assert torch.autograd.gradcheck(end, torch.linspace(-0.5, 0.7, dynamics.size, dtype=torch.float64).requires_grad_())


COMPARE_COMPILED = """
import torch
from snapsde import SDE, Particles
from snapsde.data.frame import Frame
from snapsde.model.network import Architecture
from snapsde.rng import generator
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid

cpu = torch.device("cpu")
for seed, n in enumerate((64, 48, 1000)):
    model, grid = SDE("cubic").build(Frame.identity(("x", "y"), cpu), Architecture()), Grid.over([0, 0.5], 0.1)
    theta = torch.tensor([[0, 1, 0, -1, 0.2, 0.5, seed, -2, 1, 0.7]], dtype=torch.float64, requires_grad=True)
    z, found = torch.randn(2, n, generator=generator(seed, cpu), requires_grad=True), []
    for fused in (0, 2):
        (end,) = Paths(1.5, fused=fused).march(model, theta, [Particles(z * 1)], grid, generator(seed, cpu))
        found.append([end.x, *torch.autograd.grad(end.x.square().mean(), [theta, z])])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.slow
def test_compiled_steps_equal_plain_ones_with_or_without_a_compiler(compiler, tmp_path):
    if compiler and not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")
    missing = {} if compiler else {"CXX": str(tmp_path / "none"), "PATH": str(tmp_path)}
    environment = user_environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **missing)
    done = subprocess.run([sys.executable, "-c", COMPARE_COMPILED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("Could not compile" in done.stderr) != compiler
    assert done.stderr.count("Could not compile") <= 1
    assert int(done.stdout) == 1 or not compiler, "one compilation must serve every seed and size"


@pytest.mark.parametrize("alpha", [0.6, 1.0, 1.5, 1.9])
def test_stable_draws_follow_scipys_law(alpha):
    draws, points = jumps.stable(alpha, (1, 400_000), generator(0, CPU)).numpy().T, [-30, -3, -1, 0.2, 2, 10]
    assert (draws < points).mean(0) == pytest.approx(stats.levy_stable.cdf(points, alpha, 0), abs=0.003)


def test_a_linear_drift_with_jumps_has_the_stable_closed_form():
    x = equation("-2*x", "0.7", noise="levy:1.5").simulate(np.zeros(100_000), [0, 1])[1]
    scale = 0.7 * ((1 - np.exp(-3)) / 3) ** (1 / 1.5)
    assert np.cos(x * [1, 3]).mean(0) == pytest.approx(np.exp(-((scale * np.array([1, 3])) ** 1.5)), abs=0.008)


def test_a_cubic_drift_brings_back_any_jump():
    starts = np.array([0.5, -8, 100, 9000])
    end = equation("-x^3", "1e-9", noise="levy:1.5").simulate(starts, [0, 0.05])[1, :, 0]
    assert end == pytest.approx(starts / np.sqrt(1 + 0.1 * starts**2), rel=0.02)
