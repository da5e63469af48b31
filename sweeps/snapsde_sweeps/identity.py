"""Which code makes a trial's numbers, and where it runs."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import snapsde

PACKAGES = ("torch", "numpy", "scipy", "pandas", "ray", "mlflow")


def _fingerprint() -> str:
    digest, here = hashlib.sha256(), Path(__file__).parent
    kernel = sorted(Path(snapsde.__file__).parent.rglob("[!.]*.py"), key=Path.as_posix)
    for path in (*kernel, *(here / f"{name}.py" for name in ("trial", "work", "outside", "holdout", "curves"))):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


CODE = _fingerprint()
"""A hash of the kernel's source and of the trial's, as this process imported them."""


def check(code: str) -> None:
    """On a worker, against its driver's."""
    if code != CODE:
        raise RuntimeError(
            f"This worker has version {CODE} of snapsde's code, and its driver has {code}. Install the same on every "
            "node, and do not change it while it runs."
        )


@cache
def _versions() -> dict[str, str]:
    own = {"snapsde": snapsde.__version__, "python": platform.python_version()}
    return {f"version.{name}": number for name, number in (own | {name: version(name) for name in PACKAGES}).items()}


@cache
def _pools() -> Any:
    from threadpoolctl import ThreadpoolController  # A trial alone does not need it.

    return ThreadpoolController()


@contextmanager
def threads(count: int) -> Iterator[None]:
    """How a sum is split among threads changes its rounding."""
    before = torch.get_num_threads()
    with _pools().limit(limits=count, user_api="blas"):
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def provenance(device: torch.device) -> dict[str, str]:
    """`gpus` are those that Ray gave this process."""
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    place = {"host": platform.node(), "device": device.type, "processor": kind}
    return place | {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "")} | _versions()
