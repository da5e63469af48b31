"""These need a GPU."""

import pytest
import torch

import snapsde

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_moments_agrees_with_the_cpu(relaxing):
    cpu, cuda = (snapsde.fit(relaxing, snapsde.SDE("k*(m - x)", "s"), device=name) for name in ("cpu", "auto"))
    assert cuda.findings.device == "cuda"
    for name, value in cpu.params.items():
        assert cuda.params[name] == pytest.approx(value, abs=cpu.stderr[name])


@pytest.mark.parametrize("method", ["moments", "sliced"])
def test_a_network_trained_on_cuda_loads_on_the_cpu(relaxing, method, tmp_path):
    snapsde.fit(relaxing, method=method, device="cuda").save(tmp_path)
    assert snapsde.load(tmp_path).sample(1, 5000).mean() == pytest.approx(relaxing.clouds[2].mean(), abs=0.05)
