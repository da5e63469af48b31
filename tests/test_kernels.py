"""Each fast operation against the plain one."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import snapsde
from conftest import CPU
from snapsde._accel import kernels, threads
from snapsde.data import series
from snapsde.data.frame import Frame, location
from snapsde.linalg import Covariance, any_whitener, colouring, whitener
from snapsde.losses import sliced
from snapsde.losses.features import Features, Room
from snapsde.model.network import Architecture
from snapsde.model.tabulated import tabulated
from snapsde.rng import generator

seeds = st.integers(0, 10**6)


@pytest.fixture(autouse=True, scope="module")
def onednn_on_any_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "WIDE_VECTORS", torch.backends.mkldnn.is_available())
        yield


def normal(seed, *shape):
    return torch.randn(*shape, generator=generator(seed, CPU))


def with_gradients(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    value = function(*inputs)
    return value, *torch.autograd.grad(value, inputs, normal(9, value.numel()).view_as(value).to(value))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("plus", [(64, 1), (1, 1100), (64, 1100)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_product_and_its_gradients(count, plus, transposed):
    a, b, c = normal(0, count, 64, 70), normal(1, count, 70, 1100), normal(2, count, *plus)
    a, b = (each.mT.contiguous().mT if transposed else each for each in (a, b))
    expected = with_gradients(lambda a, b, c: c + a @ b, a.double(), b.double(), c.double())
    torch.testing.assert_close(with_gradients(kernels.product, a, b, c), expected, check_dtype=False, atol=3e-4, rtol=0)


def test_a_large_product_of_slices_and_of_repeated_rows():
    a, wide = normal(0, 1, 64, 140)[..., ::2], normal(1, 1, 70, 3000)
    for b in (wide[..., 5:1105], wide[..., ::2], wide[:, :1].expand(1, 70, -1), wide[..., :1].expand(1, -1, 1100)):
        torch.testing.assert_close(kernels.product(a, b), a @ b, atol=1e-4, rtol=0)


def test_each_points_own_matrix_and_its_gradients():
    rng = torch.Generator().manual_seed(0)
    both = [torch.randn(shape, generator=rng).double().requires_grad_() for shape in ((3, 5, 7), (2, 5, 7))]
    torch.testing.assert_close(kernels.pointwise(*both), torch.einsum("ijn,bjn->bin", *both))
    assert torch.autograd.gradcheck(kernels.pointwise, both)


def test_tanh_and_its_slope():
    x = torch.cat([torch.linspace(-30, 30, 10**5), torch.tensor([0, 1e-9, 3e38, -torch.inf, torch.inf])])
    (value, slope), expected = with_gradients(kernels.tanh, x), with_gradients(torch.tanh, x.double())
    assert (value - expected[0]).abs().max() < 2e-7
    assert (slope - expected[1]).abs().max() < 2e-6


@pytest.mark.parametrize("mode", ["dual numbers", "torch.func"])
def test_forward_mode_derivatives_on_large_clouds(mode):
    """Of the features, and of a product with all of its inputs or only one of them varying."""
    z, a = normal(0, 2, 20_000), normal(1, 1, 64, 70)
    phi, b = Features(z, Room(6, 100)), normal(2, 1, 70, 1100)
    for function, x in (
        (lambda z: phi.sums(snapsde.Particles(z))[0] / 20_000, z),
        (lambda b: kernels.product(a.to(b), b), b),
        (lambda b: kernels.product(b[..., :64].mT, b, b[:, :64, :1]), b),
    ):
        along = x.cos()
        if mode == "torch.func":
            found = torch.func.jvp(function, (x,), (along,))[1]
        else:
            with forward_ad.dual_level():
                found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, along))).tangent
        up, down = (function(x.double() + step * along) for step in (1e-6, -1e-6))
        torch.testing.assert_close(found.double(), (up - down) / 2e-6, atol=2e-4, rtol=1e-4)


@given(
    st.lists(st.sampled_from([0.0, -0.0, 1.0]) | st.floats(-(2.0**120), 2.0**120, width=32), min_size=1), st.booleans()
)
def test_argsort_orders_ties_zeros_and_extremes(values, flush):
    """Some libraries make the CPU flush tiny numbers to zero, and a zero that carries its place is tiny."""
    x = torch.tensor(values * 20)[None]
    torch.set_flush_denormal(flush)
    try:
        order = kernels.argsort(x)
    finally:
        torch.set_flush_denormal(False)
    assert sorted(order[0].tolist()) == list(range(x.numel()))
    torch.testing.assert_close(x.gather(1, order), x.sort().values, atol=1e-36, rtol=0)


def plain_sliced(x, y, directions):
    return ((directions @ x).sort().values - (directions @ y).sort().values).square().mean()


@given(seeds, st.integers(1, 4), st.integers(1, 5), st.integers(1, 9), st.integers(1, 600))
def test_sliced_in_blocks_has_the_plain_loss_and_gradient(seed, count, d, m, block):
    (x, y), directions = normal(seed, 2, count, d, 50), normal(seed + 1, count, m, d)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliced, "BLOCK", block)
        ours = with_gradients(lambda x: sliced.sliced_wasserstein(x, y, directions), x)
    torch.testing.assert_close(ours, with_gradients(lambda x: plain_sliced(x, y, directions), x))


@pytest.mark.parametrize("lost", [torch.nan, torch.inf, -3e38])
def test_a_lost_path_shows_in_the_sliced_loss(lost):
    x, y = normal(0, 2, 1, 3, 1000)
    x[0, :2, 7] = lost
    assert not sliced.sliced_wasserstein(x, y, normal(1, 1, 8, 3)).isfinite()


def test_threads_share_the_sorts_without_changing_a_bit_and_are_given_back():
    (x, y), directions, before, found = normal(0, 2, 3, 4, 1000), normal(1, 3, 600, 4), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        with threads.whole_jobs():
            assert {*threads.shared(lambda _: torch.get_num_threads(), range(9))} == {1}
            found.append(with_gradients(lambda x: sliced.sliced_wasserstein(x, y, directions), x))
        assert torch.get_num_threads() == count
    torch.set_num_threads(before)
    torch.testing.assert_close(*found, atol=0, rtol=0)


@given(seeds, st.lists(st.integers(1, 150), min_size=1, max_size=3))
def test_covariance_in_tiles_is_numpys(seed, blocks):
    x = normal(seed, sum(blocks), 40) + 3
    expected, own = (
        torch.tensor(np.atleast_2d(np.cov(x.double()))),
        torch.block_diag(*(torch.ones(n, n) for n in blocks)),
    )
    torch.testing.assert_close(Covariance(x.split(17, 1)).value, expected)
    torch.testing.assert_close(Covariance(x.split(17, 1), blocks).value * own, expected * own)


def test_single_precision_keeps_a_small_variance_beside_a_large_mean():
    x = normal(0, 300, 4000) * 1e-2 + 5
    expected, halves = torch.tensor(np.cov(x.double())), x.split(2500, 1)
    first, second = (Covariance(half.split(900, 1), dtype=torch.float32) for half in halves)
    torch.testing.assert_close((first + second).value, expected, atol=1e-9, rtol=0)
    torch.testing.assert_close((first + second).products, x.double() @ x.double().T, atol=0, rtol=1e-6)


@given(seeds, st.integers(2, 300), st.booleans())
def test_any_whitener_gives_the_chi_squared_of_the_eigenvectors(seed, size, singular):
    root = normal(seed, size, size - 1 if singular else 2 * size).double()
    white, expected = any_whitener(omega := root @ root.T), whitener(omega)
    assert len(white) == len(expected) == size - singular
    torch.testing.assert_close(white.T @ white, expected.T @ expected)
    torch.testing.assert_close(colouring(white), torch.linalg.pinv(white))


@pytest.mark.parametrize(("drift", "dim"), [("neural", 1), ("neural", 2), ("neural-potential", 2)])
def test_a_table_has_its_networks_values_and_gradient_unless_that_is_too_sharp(drift, dim):
    dynamics = snapsde.SDE(drift).build(Frame.identity(tuple("xy"[:dim]), CPU), Architecture())
    theta, z = dynamics.start(generator(0, CPU)) + 0.1 * normal(1, dynamics.size), normal(2, 1, dim, 3000)
    table = tabulated(dynamics, theta, z[0])
    assert table.drift is not dynamics.drift and tabulated(dynamics, 200 * theta, 20 * z[0]) is dynamics

    def moved(model):
        field = model.bind((own := theta.clone().requires_grad_())[None], z.dtype)[0]
        ends = field(z + 0.3 * field(z, 0), 0)
        return ends.detach(), torch.autograd.grad(ends.sin().sum(), own)[0]

    for found, expected in zip(moved(table), moved(dynamics), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@given(seeds, st.integers(2, 300))
def test_location_is_from_numpys_quantiles_and_leaves_its_input(seed, n):
    x = normal(seed, 2, n).double()
    low, median, high = np.quantile(x, [0.05, 0.5, 0.95], axis=1)
    np.testing.assert_allclose(location(x), [median, (high - low) / 3.29], atol=1e-12)
    assert x.equal(normal(seed, 2, n).double())


def test_a_gpus_shuffle_is_random_and_ignores_the_order_of_rows():
    cloud, along = normal(0, 5000, 2).numpy().round(1), np.array([1.3, 2**0.5])
    first, second = (each[series.ordered_on(CPU, each, along, 4)] for each in (cloud, cloud[::-1]))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(np.sort(first, 0), np.sort(cloud, 0))
    assert abs(np.corrcoef(first @ along, np.arange(5000))[0, 1]) < 0.05


def test_rows_are_shuffled_without_copying_an_array_in_column_order():
    cloud, frame = normal(0, 2, 10**6).numpy().T, Frame.identity(("x", "y"), CPU)
    order = np.random.default_rng(0).permutation(len(cloud))
    tracemalloc.start()
    z = series.shuffled(cloud, order, frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cloud.nbytes / 4
    np.testing.assert_array_equal(z, cloud[order].T)


def test_a_fit_frees_its_copy_of_the_data_at_once(relaxing, monkeypatch):
    """A cycle of references would keep it until Python next looks for those, and a sweep would pile them up."""
    shuffled, copies = series.shuffled, []

    def watched(*arguments):
        copies.append(weakref.ref(z := shuffled(*arguments)))
        return z

    monkeypatch.setattr(series, "shuffled", watched)
    gc.disable()
    try:
        snapsde.fit(relaxing, snapsde.SDE("linear"))
        assert [copy() for copy in copies] == [None] * 3
    finally:
        gc.enable()
