import numpy as np
import pytest
from scipy import stats

from conftest import equation
from snapsde.problems import problem
from snapsde.problems.fokker_planck import distributions
from snapsde.problems.scores import scores


def test_fokker_planck_gives_the_ornstein_uhlenbeck_law():
    edges, times = np.linspace(-4, 4, 2001), np.array([0.2, 1.0])
    found = distributions(lambda x: x**2 / 2, 0.8, stats.norm(1, 0.3).pdf, edges, times)
    decay = np.exp(-times)[:, None]
    np.testing.assert_allclose(
        found, stats.norm.cdf(edges, decay, (0.09 * decay**2 + 0.32 * (1 - decay**2)) ** 0.5), atol=2e-5
    )


def test_double_well_data_match_brute_force():
    rng = np.random.default_rng(0)
    x, data = rng.normal(0, 0.2, 50_000), problem("double-well", 2).observe(50_000, 0)
    for steps, cloud in zip((100, 150, 250), data.clouds, strict=True):
        for _ in range(steps):
            x += (x - x * x * x) * 0.002 + rng.normal(0, 0.002**0.5, len(x))
        assert stats.ks_2samp(x, cloud[:, 1]).pvalue > 0.001
        assert abs(np.corrcoef(np.abs(cloud.T))[0, 1]) < 0.02


def test_data_of_different_seeds_and_sizes_share_no_points():
    first, *others = (problem("double-well", 1).observe(n, seed).clouds[0] for n, seed in [(50, 0), (50, 1), (60, 0)])
    assert not np.isin(first, np.concatenate(others)).any()


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_scores_against_integrals_by_hand(dim):
    """The drift is off by 0.1 x. On [0, L], x² integrates to L³/3, and (x - x³)² to L³/3 - 2L⁵/5 + L⁷/7."""
    truth = problem("double-well", dim)
    wrong = equation(";".join(f"1.1*{c} - {c}^3" for c in truth.columns), "0.8", truth.columns)
    found = scores(wrong, truth, np.full((3, dim), 2.0))
    share = {size: 0.01 / 3 / (1 / 3 - 2 * size**2 / 5 + size**4 / 7) for size in (2, 3)}
    expected = [share[2], 0.04 / 36, share[3] ** 0.5, share[3] ** 0.5, 0.04, 0.2, 0.2]
    assert list(found.values()) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("name", ["lopsided-switch", "three-fates", "turned-switch"])
def test_a_switch_has_as_many_stable_states_as_it_says(name):
    truth = problem(name)
    assert len(truth.attractors()) == truth.states
