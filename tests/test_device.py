"""What a CUDA graph needs of a training step, checked without a GPU. `make gpu-check` runs the real thing."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import gpu_check
import pretend
import snapsde
from conftest import ROOT
from snapsde import devices
from snapsde.data import series
from snapsde.optimize import adam
from snapsde.problems import problem

WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal", "is_nonzero")
"""Each of these reads a result back from the device, or sends it a constant."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("name", "drift", "method", "waits"),
    [
        ("coupled-wells", "cubic", "sliced", False),
        ("double-well", "poly:2", "wgan", False),
        ("double-well", "neural-time", "wgan-conditional", False),
        ("double-well", "neural noise", "sliced", False),
        ("double-well", "neural", "moments", False),
        ("noisy-potential", "neural-potential", "moments", False),
        ("truncated-potential", "neural-potential", "moments", False),
        ("truncated-potential", "a*x1; b*x2", "mmd", False),
        ("double-well", "cubic", "sinkhorn", False),
        ("levy-well", "cubic", "sliced", True),
    ],
)
def test_a_step_that_is_replayed_never_waits_and_names_its_device(name, drift, method, waits, monkeypatch, few_paths):
    """With meta as the default device, a tensor made without naming one cannot meet the data."""
    recorder, promises = Recorder(), set()

    def watched(step, rng, on_device):
        promises.add(on_device)
        yield step()  # The optimisers make their state.
        while True:
            with torch.device("meta"), recorder:
                value = step()
            yield value

    monkeypatch.setattr(adam, "repeated", watched)
    monkeypatch.setattr("snapsde._accel.kernels.tuned", lambda x: False)
    truth = problem(name)
    sde = replace(truth.model, diffusion="neural") if drift == "neural noise" else replace(truth.model, drift=drift)
    settings = snapsde.preset(method, sde.parametric).suited(sde, False, False, False)
    snapsde.fit(
        truth.observe(300, 0), sde, method=replace(settings, steps=21, batch=16, step=0.3, polish=0), device="cpu"
    )
    assert len(recorder.names) > 100
    assert bool({*recorder.names} & {*WAITS}) == waits
    assert promises == {not waits}


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this PyTorch's tracer takes no generator")
@pytest.mark.parametrize(("drift", "method"), [("cubic", "sliced"), ("cubic", "wgan"), ("neural", "sliced")])
def test_a_step_traces_as_one_graph_that_replays_to_the_same_fit(drift, method, monkeypatch):
    """As in a CUDA graph, a replay runs no Python, so whatever a step changes must be in a tensor."""

    def traced(step, rng, on_device):
        yield step()
        first = []
        graph = make_fx(lambda: first.append(step()) or first[0])()  # It refuses to read a value back.
        yield first[0]
        yield from iter(graph, None)

    def fit():
        settings = replace(snapsde.preset(method, True), steps=12, batch=16, step=0.3, whiten=False)
        return snapsde.fit(problem("double-well").observe(300, 0), snapsde.SDE(drift), method=settings, device="cpu")

    monkeypatch.setattr("snapsde._accel.kernels.tuned", lambda x: False)
    stepped = fit()
    monkeypatch.setattr(adam, "repeated", traced)
    torch.testing.assert_close(fit().theta, stepped.theta)


SLOW = ("a Gaussian process of the dose", "a pair potential")
"""On a pretend GPU, these would each take a quarter of a minute."""


@pytest.mark.parametrize("name", [name for name in (*gpu_check.ADAM, *gpu_check.GAUSS_NEWTON) if name not in SLOW])
def test_a_whole_fit_keeps_its_tensors_on_one_device(name, monkeypatch, few_paths):
    monkeypatch.setattr(series, "LARGE", 50 if "large" in name else series.LARGE)
    data, sde, method, same = gpu_check.prepare((gpu_check.ADAM | gpu_check.GAUSS_NEWTON)[name], 200)
    with pretend.gpu():
        fit = snapsde.fit(data, sde, method=method, budget="quick", steps=6, same_particles=same, device="cuda")
    assert fit.findings.device == "cuda"
    assert fit.theta.isfinite().all()
    assert not pretend.away(fit.theta)


@pytest.mark.slow
def test_a_profile_and_a_bootstrap_keep_their_tensors_on_one_device(few_paths):
    data, sde, *_ = gpu_check.prepare(gpu_check.GAUSS_NEWTON["a profile"], 200)
    with pretend.gpu():
        assert snapsde.fit(data, sde, device="cuda").findings.profiles
        assert snapsde.fit(data, sde, device="cuda", steps=1, bootstrap=5).findings.bootstrap == 5


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: (2 * x).numpy(),
        lambda x: torch.ones(3)[x > 0],
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_would(fault):
    with pretend.gpu():
        x = torch.ones(3, device="cuda")
        assert (x + torch.ones(3).to(x) * torch.tensor(2)).cpu().numpy().sum() == 9
        with pytest.raises((RuntimeError, TypeError), match=r"GPU|device"):
            fault(x)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_fails_without_a_gpu():
    done = subprocess.run(["make", "gpu-check", f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode
    assert "finds no GPU" in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_listed_but_does_not_work_is_passed_over_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "gpu_fault", devices.gpu_fault.__wrapped__)
    assert [devices.find_device("auto").type for _ in range(2)] == ["cpu"] * 2
    assert caplog.text.count("cannot use this GPU") == 1
    with pytest.raises(snapsde.InputError, match="cannot use this GPU"):
        devices.find_device("cuda")
