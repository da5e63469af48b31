"""Networks: the built-in perceptron, and a user's own `torch.nn.Module`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.model.frame import Frame
from snapsde.model.term import Field, Term

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": torch.nn.functional.silu, "tanh": torch.tanh}
RIDGE = 0.003
"""In whitening, as a share of the mean variance: combinations of units with less than this are not magnified."""


@dataclass(frozen=True)
class Architecture:
    """How the terms are parametrised.

    `published` is Yang et al.'s way: the data's own units, a softplus on noise levels, and their starting values.
    """

    width: int = 32
    depth: int = 2
    activation: str = "silu"
    published: bool = False


class Perceptron(Term):
    """A map from ℝᵈ to ℝᵈ. Unless published, it starts as zero: the simplest field."""

    def __init__(self, dim: int, architecture: Architecture) -> None:
        self.architecture, self.dim = architecture, dim
        self.shapes = [
            (rows, inputs + 1) for inputs, rows in pairwise([dim, *[architecture.width] * architecture.depth, dim])
        ]
        self.sizes = [rows * columns for rows, columns in self.shapes]
        self.size = sum(self.sizes)

    def start(self, rng: torch.Generator) -> Tensor:
        layers = [torch.randn(shape, generator=rng, dtype=torch.float64) for shape in self.shapes]
        for layer in layers:
            rows, inputs = layer[:, 1:].shape
            if self.architecture.published:  # Glorot's variance, and no bias.
                layer *= (2 / (rows + inputs)) ** 0.5
                layer[:, 0] = 0
            else:
                layer *= 0 if layer is layers[-1] else inputs**-0.5
        return torch.cat([layer.flatten() for layer in layers])

    def bind(self, theta: Tensor, dtype: torch.dtype) -> Field:
        parts = theta.to(dtype).split(self.sizes, 1)
        blocks = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        *hidden, last = [(block[..., :1], block[..., 1:].contiguous()) for block in blocks]
        activation = ACTIVATIONS[self.architecture.activation]

        def field(z: Tensor, t: Tensor) -> Tensor:
            for bias, weight in hidden:
                z = activation(torch.baddbmm(bias, weight, z))
            return torch.baddbmm(*last, z)

        return field

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """Decorrelates each layer's inputs. Hidden units of so few inputs are nearly collinear, which stalls Adam."""
        maps = []
        for part, shape in zip(theta.split(self.sizes), self.shapes, strict=True):
            inputs = torch.cat([torch.ones_like(z[:1]), z]).to(theta)
            maps.append(_decorrelation(inputs))
            z = ACTIVATIONS[self.architecture.activation](part.view(shape) @ inputs)
        return lambda change: torch.cat(
            [(part.view(-1, len(to)) @ to).flatten() for part, to in zip(change.split(self.sizes), maps, strict=True)]
        )

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"network{i + 1}(x)" for i in range(self.dim)]


def _decorrelation(inputs: Tensor) -> Tensor:
    """The inverse root of the second moments of a layer's inputs (k, n), over √k so that wide layers move no faster."""
    squares, axes = torch.linalg.eigh(inputs @ inputs.T / inputs.shape[1])
    return axes / (squares + RIDGE * squares.mean()).sqrt() @ axes.T / len(inputs) ** 0.5


class UserModule(Term):
    """A module from (n, d), in the data's units, to a drift (n, d), G's diagonal (n, d) or G (n, d, d).

    The user's object is left as it is: a copy runs, in evaluation mode, with the fitted weights.
    """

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
            maps[layer] = _decorrelation(torch.cat([torch.ones_like(inputs[:1]), inputs]))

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
