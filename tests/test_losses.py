import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import xlogy

from conftest import CPU
from snapsde import Particles
from snapsde.inference.goodness import GoodnessOfFit
from snapsde.linalg import whitener
from snapsde.losses.features import FeatureLoss, Features, Room, means
from snapsde.losses.mmd import mmd
from snapsde.losses.sinkhorn import sinkhorn_divergence
from snapsde.losses.sliced import SlicedLoss, sliced_wasserstein
from snapsde.losses.wasserstein import wasserstein
from snapsde.losses.wgan import CriticLoss
from snapsde.rng import generator

seeds = st.integers(0, 10**6)


def normal(seed, *shape):
    return torch.randn(*shape, generator=generator(seed, CPU), dtype=torch.float64)


@given(seeds, st.integers(1, 5), st.integers(2, 50))
def test_sliced_equals_pot(seed, d, n):
    x, y = normal(seed, 2, d, n)
    directions = torch.nn.functional.normalize(normal(seed + 1, 7, d))
    theirs = ot.sliced_wasserstein_distance(x.T.numpy(), y.T.numpy(), projections=directions.T.numpy()) ** 2
    assert float(sliced_wasserstein(x[None], y[None], directions[None])) == pytest.approx(theirs)


def test_sliced_gradient():
    x, y = normal(0, 2, 2, 3, 12)
    directions = torch.nn.functional.normalize(normal(1, 2, 4, 3), dim=2)
    assert torch.autograd.gradcheck(lambda x: sliced_wasserstein(x, y, directions), x.clone().requires_grad_())


@given(seeds, st.integers(1, 6), st.integers(10, 3000))
def test_features_are_bounded_and_their_fast_sums_are_right(seed, d, n):
    z = normal(seed, d, n)
    phi = Features(z, Room(6, 500))
    assert phi(1e6 * z).abs().max() <= 1 + 1e-9
    torch.testing.assert_close(means(phi.sums(Particles(z))), phi(z).mean(1))


def test_features_are_chebyshev_products():
    z = normal(0, 2, 1000)
    phi = Features(z, Room(4, 500))
    u, v = ((z - phi.centre) * phi.gain).tanh().numpy()
    expected = [np.cos(p * np.arccos(u)) * np.cos(q * np.arccos(v)) for p in range(5) for q in range(5 - p) if p + q]
    np.testing.assert_allclose(np.sort(phi(z).numpy(), 0), np.sort(expected, 0), atol=1e-9)


def test_the_feature_loss_of_a_small_batch_is_unbiased():
    """The plain square would be too large by 6 features × 2,000 points / 200 in a batch."""
    data = normal(0, 1, 2000)
    loss = FeatureLoss([Particles(data)], 6)
    values = [
        loss.between(lambda k, seed=seed: [Particles(normal(seed, 1, 200) + 0.3)], None) for seed in range(1, 1001)
    ]
    exact = (loss.white @ (means(loss.sums([Particles(normal(0, 1, 10**6) + 0.3)])) - loss.target)).square().sum()
    assert np.mean(values) == pytest.approx(float(exact), abs=4 * stats.sem(values) + 2)
    assert stats.sem(values) < 5


def test_the_whitener_of_a_singular_covariance_is_its_pseudo_inverse():
    root = normal(0, 5, 3)
    white = whitener(root @ root.T)
    np.testing.assert_allclose(white.T @ white, np.linalg.pinv(root @ root.T), atol=1e-9)


@given(st.floats(0.1, 300), st.integers(1, 200))
def test_p_values_equal_scipys(chi2, dof):
    assert GoodnessOfFit(chi2, dof).p_value == pytest.approx(stats.chi2.sf(chi2, dof), rel=1e-6)


@given(seeds, st.integers(1, 4), st.integers(2, 30))
def test_wasserstein_equals_pot(seed, d, n):
    x, y = normal(seed, 2, 1, d, n)
    assert float(wasserstein(x, y)) == pytest.approx(ot.emd2([], [], ot.dist(x[0].T.numpy(), y[0].T.numpy())))


@given(seeds, st.floats(1, 4))
def test_sinkhorn_equals_pot(seed, epsilon):
    def entropic(a, b):
        cost = ot.dist(a[0].T.numpy(), b[0].T.numpy())
        plan = ot.sinkhorn([], [], cost, epsilon, method="sinkhorn_log", numItermax=5000, stopThr=1e-6)
        return (plan * cost).sum() + epsilon * xlogy(plan, plan * plan.size).sum()

    x, y = normal(seed, 2, 1, 2, 16)
    (a, b), (u, v) = x.chunk(2, -1), y.chunk(2, -1)
    found = sinkhorn_divergence(x, y, torch.tensor([epsilon]).double(), rounds=400)
    assert float(found) == pytest.approx(
        (entropic(a, u) + entropic(b, v) - entropic(a, b) - entropic(u, v)) / 2, abs=1e-4
    )


def test_sinkhorn_gradient():
    x, y = normal(0, 2, 1, 2, 6)
    assert torch.autograd.gradcheck(lambda x: sinkhorn_divergence(x, y, x.new_ones(1), 300), x.clone().requires_grad_())


def test_mmd_between_gaussians_is_the_closed_form():
    """For z ~ N(m, v), the mean of exp(-z² / 2w²) is w / √(w² + v) exp(-m² / 2(w² + v))."""
    x, y, w = normal(0, 4000, 1, 10), 1 + 2 * normal(1, 4000, 1, 10), 1.5
    own, other, across = (
        w / (w * w + v) ** 0.5 * np.exp(-m * m / 2 / (w * w + v)) for m, v in [(0, 2), (0, 8), (1, 5)]
    )
    assert float(mmd(x, y, x.new_full((1, 4000), w)).mean()) == pytest.approx(own + other - 2 * across, abs=0.01)


@pytest.mark.parametrize("times", [None, [0, 1]])
def test_a_trained_critic_reaches_the_penalised_optimum(times):
    """Between clouds a distance m apart, the slope s maximises s m - 0.1 (s - 1)², which gives s = 1 + 5 m."""
    rng, near = generator(0, CPU), 0.02 * normal(0, 2, 1, 2000).float()
    loss = CriticLoss(list(near + torch.tensor([0.4, -0.2])[:, None, None]), 32, 2, 5, 3e-3, 0, times)
    for _ in range(150):
        loss.adapt(lambda k: list(near[..., : 64 * k]), rng)
    assert float(loss(list(near), rng)) == pytest.approx(0.4 * 3 + 0.2 * 2, rel=0.15)


@given(seeds, st.integers(1, 4), st.integers(1, 3), st.sampled_from([None, [0.2, 1]]))
def test_the_critics_gradient_is_autograds(seed, d, depth, times):
    """Above two dimensions it has residual connections."""
    made, seen, between = normal(seed, 3, 2, d, 12)
    loss = CriticLoss(list(seen), 7, depth, 5, 1e-3, seed, times)
    loss.weights = normal(seed + 1, *loss.weights.shape)
    weights, at = loss.weights.clone().requires_grad_(), between.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss.score(weights, at).sum(), at, create_graph=True)
    value = loss.score(weights, made) - loss.score(weights, seen) + 0.1 * (slope.norm(dim=1) - 1) ** 2
    (expected,) = torch.autograd.grad(value.mean(1).sum(), weights)
    torch.testing.assert_close(loss.gradient(made, seen, between), expected)


@given(seeds, st.integers(1, 3))
def test_whole_weights_count_as_repeats(seed, d):
    z, weights = normal(seed, d, 400), torch.randint(3, (400,), generator=generator(seed, CPU))
    cloud, phi, repeated = (
        Particles(z).weighted(weights.double()),
        Features(z, Room(6, 500)),
        z.repeat_interleave(weights, 1),
    )
    torch.testing.assert_close(means(phi.sums(cloud)), phi(repeated).mean(1))
    equal = phi.influences(cloud, phi.sums(cloud) / 400)[1]
    torch.testing.assert_close(equal @ equal.T / 400, phi(repeated).cov(correction=0))


def test_the_mask_keeps_only_the_points_inside():
    cloud = Particles(torch.tensor([[1.0, 2, 3, 4, 5, 6]])).weighted(torch.tensor([0.0, 1, 0, 1, 0, 0]))
    assert cloud.resampled.tolist() == [[2, 2, 2, 4, 4, 4]]


def test_a_loss_draws_its_batches_by_the_rows_weights():
    cloud = Particles(torch.tensor([[0.0, 1, 2]])).weighted(torch.tensor([0.001, 0.299, 0.7]))
    drawn = SlicedLoss.of([cloud], None, {"projections": 1}).batches(10**6, generator(0, CPU))
    assert (drawn.flatten().long().bincount() / 10**6).tolist() == pytest.approx([0.001, 0.299, 0.7], rel=0.1)


@given(seeds, st.integers(1, 6))
def test_a_scaled_whitener_takes_entries_of_any_size(seed, n):
    root = normal(seed, n, 3 * n) * torch.logspace(-12, 12, n).double()[:, None]
    white = whitener(root @ root.T, scaled=True) @ root
    torch.testing.assert_close(white @ white.T, torch.eye(n).double())
