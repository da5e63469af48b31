"""Where a fit runs."""

import warnings
from functools import cache

import torch

from snapsde.errors import InputError, say_once, unknown

DEVICES = ("auto", "cpu", "cuda")
NO_GPU = "PyTorch finds no GPU here"


@cache
def gpu_fault() -> str | None:
    """Why no GPU can be used. PyTorch may list a card for which it has no kernels, so one operation is tried."""
    with warnings.catch_warnings(record=True, action="always") as caught:  # It warns of a driver that is too old.
        try:
            if torch.cuda.is_available():
                (torch.ones(2, device="cuda") + 1).sum().item()
                return None
            causes: list[object] = [each.message for each in caught]
        except (RuntimeError, AssertionError) as error:
            causes = [error]
    return (
        f"PyTorch {torch.__version__} cannot use this GPU: {causes[0]}".splitlines()[0].rstrip(".")
        if causes
        else NO_GPU
    )


def find_device(name: str) -> torch.device:
    """`auto` is CUDA where a GPU works, and otherwise the CPU."""
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    if name != "cpu" and not (fault := gpu_fault()):
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(f"The device cuda was asked for, and {fault}. Use auto or cpu.")
    if name == "auto" and fault != NO_GPU:
        say_once(f"{fault}. The CPU is used instead.")
    return torch.device("cpu")
