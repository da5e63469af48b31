"""What a CUDA graph needs of a training step, checked without a GPU. `make gpu-check` runs the real thing."""

import subprocess
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import snapsde
from conftest import ROOT
from snapsde.methods import adam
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
def test_a_step_that_is_replayed_never_waits_and_names_its_device(name, drift, method, waits, monkeypatch):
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
    monkeypatch.setattr("snapsde.model.kernels.tuned", lambda x: False)
    truth = problem(name)
    sde = replace(truth.model, diffusion="neural") if drift == "neural noise" else replace(truth.model, drift=drift)
    settings = snapsde.preset(method, sde.parametric).suited(sde, False, False, False)
    snapsde.fit(
        truth.observe(300, 0), sde, method=replace(settings, steps=21, batch=16, step=0.3, polish=0), device="cpu"
    )
    assert len(recorder.names) > 100
    assert bool({*recorder.names} & {*WAITS}) == waits
    assert promises == {not waits}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_fails_without_a_gpu():
    done = subprocess.run(["make", "gpu-check"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode
    assert "finds no GPU" in done.stderr
