import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from conftest import CPU
from snapsde.losses.features import FeatureLoss, Features, whitener
from snapsde.losses.sliced import sliced_wasserstein
from snapsde.methods.task import GoodnessOfFit
from snapsde.model.stepping import generator

seeds = st.integers(0, 10**6)


def normal(seed, *shape):
    return torch.randn(*shape, generator=generator(seed, CPU), dtype=torch.float64)


@given(seeds, st.integers(1, 5), st.integers(2, 50))
def test_sliced_equals_pot(seed, d, n):
    x, y = normal(seed, 2, d, n)
    directions = torch.nn.functional.normalize(normal(seed + 1, 7, d))
    theirs = ot.sliced_wasserstein_distance(x.T.numpy(), y.T.numpy(), projections=directions.T.numpy()) ** 2
    assert float(sliced_wasserstein(x, y, directions)) == pytest.approx(theirs)


def test_sliced_gradient():
    x, y = normal(0, 2, 3, 12)
    directions = torch.nn.functional.normalize(normal(1, 4, 3))
    assert torch.autograd.gradcheck(lambda x: sliced_wasserstein(x, y, directions), x.clone().requires_grad_())


@given(seeds, st.integers(1, 6), st.integers(10, 3000))
def test_features_are_bounded_and_their_fast_sums_are_right(seed, d, n):
    z = normal(seed, d, n)
    phi = Features(z, 6, 500)
    assert phi(1e6 * z).abs().max() <= 1 + 1e-9
    torch.testing.assert_close(phi.sums(z), phi(z).sum(1))


def test_features_are_chebyshev_products():
    z = normal(0, 2, 1000)
    phi = Features(z, 4, 500)
    u, v = ((z - phi.centre) * phi.gain).tanh().numpy()
    expected = [np.cos(p * np.arccos(u)) * np.cos(q * np.arccos(v)) for p in range(5) for q in range(5 - p) if p + q]
    np.testing.assert_allclose(np.sort(phi(z).numpy(), 0), np.sort(expected, 0), atol=1e-9)


def test_the_feature_loss_of_a_small_batch_is_unbiased():
    """The plain square would be too large by 6 features × 2,000 points / 200 in a batch."""
    data = normal(0, 1, 2000)
    loss = FeatureLoss([data], 6)
    values = [loss([normal(seed, 1, 200) + 0.3], None) for seed in range(1, 1001)]
    exact = (loss.white @ (loss.sums([normal(0, 1, 10**6) + 0.3]) / 10**6 - loss.target)).square().sum()
    assert np.mean(values) == pytest.approx(float(exact), abs=4 * stats.sem(values) + 2)
    assert stats.sem(values) < 5


def test_the_whitener_of_a_singular_covariance_is_its_pseudo_inverse():
    root = normal(0, 5, 3)
    white = whitener(root @ root.T)
    np.testing.assert_allclose(white.T @ white, np.linalg.pinv(root @ root.T), atol=1e-9)


@given(st.floats(0.1, 300), st.integers(1, 200))
def test_p_values_equal_scipys(chi2, dof):
    assert GoodnessOfFit(chi2, dof).p_value == pytest.approx(stats.chi2.sf(chi2, dof), rel=1e-6)
