"""A second device on a machine with none. It computes on the CPU, but refuses what CUDA would refuse."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from snapsde.optimize import adam

CUDA = torch.device("cuda")
PROPERTIES = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}


def away(tensor):
    return tensor.__dict__.get("away", False)


def is_cuda(value):
    return value == "cuda" if isinstance(value, str) else isinstance(value, torch.device) and value.type == "cuda"


def marked(result, where):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor.away = where
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.where = torch.device(device)

    @property
    def device(self):
        return self.where


class TwoDevices(TorchFunctionMode):
    """Marks the tensors that would be on the GPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        there = any(map(away, tensors))
        if function in PROPERTIES and there:
            return PROPERTIES[function]
        if name in ("numpy", "__array__") and there:
            raise TypeError("A tensor on the GPU cannot be a NumPy array.")
        if name == "_has_compatible_shallow_copy_type":  # By these two, a module moves its weights.
            return True
        if function == Tensor.data.__set__:
            return function(marked(arguments[0], away(arguments[1])), arguments[1])
        if name in ("to", "cpu"):
            return self.moved(function, *arguments, **options)
        if options.get("device") is not None:
            there, options["device"] = is_cuda(options["device"]), "cpu"
        elif name in ("copy_", "__getitem__", "__setitem__", "expand_as", "view_as", "new_tensor", "__set__"):
            there = away(tensors[0])  # A copy may cross, and so may an index on the CPU.
            if name == "__getitem__" and not there and any(away(each) and each.ndim for each in tensors):
                raise RuntimeError("An index on the GPU cannot pick from a tensor on the CPU.")
            if name == "__setitem__" and isinstance(arguments[1], Tensor):
                self.check(name, [tensors[0], *(each for each in arguments[2:] if isinstance(each, Tensor))])
        else:
            self.check(name, tensors)
        if (rng := options.get("generator")) and is_cuda(rng.device) != there:
            raise RuntimeError(f"The generator of {name} is on another device.")
        result = function(*arguments, **options)
        return result if name == "__get__" and function == Tensor.grad.__get__ else marked(result, there)

    def check(self, name, tensors):
        if any(map(away, tensors)) and any(each.ndim and not away(each) for each in tensors):
            raise RuntimeError(f"{name} has tensors on both devices.")

    def moved(self, function, tensor, *places, **options):
        there = function.__name__ == "to" and away(tensor)
        for place in (*places, options.pop("device", None)):
            if isinstance(place, Tensor | torch.device | str):
                there = away(place) if isinstance(place, Tensor) else is_cuda(place)
        result = function(tensor, *("cpu" if is_cuda(place) else place for place in places), **options)
        return marked(result.clone() if there != away(tensor) else result, there)


@contextmanager
def gpu():
    """Steps run one by one, since there are no CUDA graphs."""
    with (
        patch("snapsde.fitting.find_device", torch.device),
        patch.object(torch, "Generator", Generator),
        patch.object(adam, "repeated", lambda step, rng, on_device: iter(step, None)),
        TwoDevices(),
    ):
        yield
