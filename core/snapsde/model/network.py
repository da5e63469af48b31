"""The built-in networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from snapsde._accel.kernels import product, tanh
from snapsde.data.frame import Frame
from snapsde.linalg import whitener
from snapsde.model.term import Covariates, Field, ScaledTerm

LEAK = 0.2
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "tanh": tanh,
    "leaky-relu": partial(torch.nn.functional.leaky_relu, negative_slope=LEAK),
}
SLOPED: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "silu": lambda a: (h := a * (s := a.sigmoid()), h.lerp(h.new_ones(()), s)),
    "tanh": lambda a: (h := tanh(a), 1 - h * h),
    "leaky-relu": lambda a: (a * (s := torch.where(a > 0, 1, LEAK).to(a)), s),
}
"""Each activation with its slope."""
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
    residual: bool = False


class Perceptron(ScaledTerm):
    """A map from ℝᵈ to ℝᵈ, or to `outputs` numbers. Unless published, it starts as zero: the simplest field."""

    circulates = True

    def __init__(self, dim: int, architecture: Architecture, outputs: int | None = None) -> None:
        self.architecture, self.dim = architecture, dim
        widths = [dim, *[architecture.width] * architecture.depth, outputs or dim]
        self.shapes = [(rows, inputs + 1) for inputs, rows in pairwise(widths)]
        self.sizes = [rows * columns for rows, columns in self.shapes]
        self.weights = sum(self.sizes)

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

    def layers(self, theta: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's bias (B, rows, 1) and weights (B, rows, inputs)."""
        blocks = [part.unflatten(1, shape) for part, shape in zip(theta.split(self.sizes, 1), self.shapes, strict=True)]
        return [(block[..., :1], block[..., 1:].contiguous()) for block in blocks]

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        *hidden, last = self.layers(theta)
        activation = ACTIVATIONS[self.architecture.activation]

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            for layer, (bias, weight) in enumerate(hidden):
                change = activation(product(weight, z, bias))
                z = z + change if layer and self.architecture.residual else change
            return product(last[1], z, last[0])

        return field

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """Decorrelates each layer's inputs. Hidden units of so few inputs are nearly collinear, which stalls Adam."""
        maps = []
        for part, shape in zip(theta.split(self.sizes), self.shapes, strict=True):
            inputs = torch.cat([torch.ones_like(z[:1]), z]).to(theta)
            maps.append(decorrelation(inputs))
            z = ACTIVATIONS[self.architecture.activation](part.view(shape) @ inputs)
        return lambda change: torch.cat(
            [(part.view(-1, len(to)) @ to).flatten() for part, to in zip(change.split(self.sizes), maps, strict=True)]
        )

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"network{i + 1}(x)" for i in range(self.dim)]


class TimedNetwork(Perceptron):
    """A drift of position and time."""

    def __init__(self, dim: int, architecture: Architecture) -> None:
        super().__init__(dim + 1, architecture, outputs=dim)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        network = super().bind(theta, covariates)
        return lambda z, t, population=None: network(
            torch.cat([z, torch.atleast_2d(t)[:, None].expand_as(z[:, :1])], 1), t
        )

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        return super().whitening(theta, torch.cat([z, torch.linspace(0, 1, z.shape[1]).to(z)[None]]))

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"network{i + 1}(x, t)" for i in range(self.dim - 1)]


class PotentialNetwork(Perceptron):
    """Minus the gradient of a network. The gradient is by the data's own coordinates, which the frame stretches."""

    circulates = False

    def __init__(self, frame: Frame, architecture: Architecture) -> None:
        super().__init__(frame.dim, architecture, outputs=1)
        self.metric = (frame.scale.log().mean().exp() / frame.scale) ** 2

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        """Back-propagates by hand, so that training differentiates only once."""
        first, *hidden, (_, last) = self.layers(theta)
        activation = SLOPED[self.architecture.activation]
        back = [-self.metric.to(theta) * first[1].mT, *(weight.mT for _, weight in hidden)]
        back[-1] = back[-1] * last

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            slopes = []
            for bias, weight in (first, *hidden):
                z, slope = activation(torch.baddbmm(bias, weight, z))
                slopes.append(slope)
            pull = back[-1].bmm(slopes.pop())
            for weight, slope in zip(back[-2::-1], slopes[::-1], strict=True):
                pull = weight.bmm(pull * slope)
            return pull

        return field

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"-gradient{i + 1}(network(x))" for i in range(self.dim)]


class NoiseNetwork(Perceptron):
    """G's diagonal, as the softplus of a network."""

    role = "diffusion"

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        network = super().bind(theta, covariates)
        return lambda z, t, population=None: torch.nn.functional.softplus(network(z, t))

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"noise{i + 1}(x) dB{i + 1}" for i in range(self.dim)]


def decorrelation(inputs: Tensor) -> Tensor:
    """The symmetric whitener of a layer's inputs (k, n), over √k so that wide layers move no faster."""
    moments = inputs @ inputs.T / inputs.shape[1]
    white = whitener(moments + RIDGE * moments.diagonal().mean() * torch.eye(len(moments)).to(moments), 0)
    return torch.nn.functional.normalize(white, eps=0).T @ white / len(inputs) ** 0.5
