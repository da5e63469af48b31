"""A user's own `torch.nn.Module` as a drift or a diffusion."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.model.frame import Frame
from snapsde.model.network import decorrelation
from snapsde.model.term import Field, Term


class UserModule(Term):
    """A module from (n, d), in the data's units, to a drift (n, d), G's diagonal (n, d) or G (n, d, d).

    The user's object is left as it is: a copy runs, in evaluation mode, with the fitted weights.
    """

    circulates = True

    def __init__(self, module: torch.nn.Module, frame: Frame, noise: bool) -> None:
        self.module, self.frame, self.noise = copy.deepcopy(module).to(frame.device, torch.float32).eval(), frame, noise
        self.weights = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        self.sizes = [weight.numel() for weight in self.weights.values()]
        self.size = sum(self.sizes)
        n, d = frame.dim + 1, frame.dim
        try:
            shape = tuple(self.module(frame.centre.T.float().repeat(n, 1)).shape)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The module must accept points of shape (n, {d}): {error}") from error
        if shape != (n, d) and not (noise and shape == (n, d, d)):
            raise InputError(f"The module turned points of shape {(n, d)} into shape {shape}, not {(n, d)}.")
        self.matrix = len(shape) == 3

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.cat(
            [torch.zeros(0), *(weight.detach().cpu().flatten() for weight in self.weights.values())]
        ).double()

    def bind(self, theta: Tensor, dtype: torch.dtype) -> Field:
        frame = self.frame
        unit = frame.noise_unit if self.noise else frame.drift_unit

        def one(flat: Tensor, z: Tensor) -> Tensor:
            parts = zip(self.weights.items(), flat.float().split(self.sizes), strict=True)
            weights = {name: part.view_as(like) for (name, like), part in parts}
            out: Tensor = torch.func.functional_call(self.module, weights, (frame.centre + frame.scale * z).T.float())
            return (out.movedim(0, -1) / (unit if out.ndim == 2 else unit[..., None])).to(dtype)

        return lambda z, t: torch.stack([one(flat, points) for flat, points in zip(theta, z, strict=True)])

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """As for the perceptron, in each `Linear` layer that has a bias."""
        index = torch.arange(self.size, device=theta.device).split(self.sizes)
        slots = {id(weight): part.view_as(weight) for weight, part in zip(self.weights.values(), index, strict=True)}
        layers = {
            layer: torch.column_stack([slots[id(layer.bias)], slots[id(layer.weight)]])
            for layer in self.module.modules()
            if isinstance(layer, torch.nn.Linear) and {id(layer.bias), id(layer.weight)} <= slots.keys()
        }
        maps = {}

        def record(layer: torch.nn.Linear, arguments: tuple[Tensor, ...]) -> None:
            inputs = arguments[0].reshape(-1, layer.in_features).T.to(theta)
            maps[layer] = decorrelation(torch.cat([torch.ones_like(inputs[:1]), inputs]))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(record))
            self.bind(theta[None], z.dtype)(z[None], z.new_zeros(()))

        def unwhiten(change: Tensor) -> Tensor:
            for layer, to in maps.items():
                change = change.index_put((layers[layer],), change[layers[layer]] @ to)
            return change

        return unwhiten

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"module{i + 1}(x)" + " dB" * self.noise for i in range(self.frame.dim)]
