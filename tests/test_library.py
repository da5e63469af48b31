"""A library call leaves its caller's process as it found it."""

import platform
import subprocess
import sys

import pytest

from conftest import user_environment

SHOWING = """
import os, sys
import numpy as np
import torch

torch.optim.Adam([torch.zeros(1)])  # PyTorch sets a variable of its own here.
before = dict(os.environ)
import snapsde

rng = np.random.default_rng(0)
fit = snapsde.fit(snapsde.Snapshots([0, 1], [rng.normal(0, 1, 50), rng.normal(1, 2, 50)]), snapsde.SDE("v", "s"))
assert "data:image/png" in fit._repr_html_()
fit.save(sys.argv[1], figures=False)
assert dict(os.environ) == before, set(os.environ.items()) ^ set(before.items())
assert "mlflow" not in sys.modules
"""
ALLOCATING = """
import ctypes
import pandas, safetensors.torch, torch

class Usage(ctypes.Structure):
    _fields_ = [(f"field{k}", ctypes.c_size_t) for k in range(10)]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Usage

def mapped_apart():
    before = libc.mallinfo2().field3
    kept.append(torch.empty(2**24, dtype=torch.uint8))
    return libc.mallinfo2().field3 > before

kept = []
from snapsde import *
print(mapped_apart())
import snapsde._accel.kernels
snapsde._accel.kernels.keep_freed_memory()
print(mapped_apart())
"""


def python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=user_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_fitting_showing_and_saving_change_no_environment_variable(tmp_path):
    python(SHOWING, tmp_path)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")
def test_importing_leaves_the_allocator_alone_and_our_commands_tune_it():
    """Untuned, glibc maps a block of 16 MB apart from its heap."""
    assert python(ALLOCATING).split() == ["True", "False"]
