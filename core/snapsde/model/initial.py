"""Where particles start."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from snapsde.model.network import Architecture, Perceptron


@dataclass(frozen=True, eq=False)
class Empirical:
    """The points (d, n) of a snapshot at `time` in the frame, or (intervals, d, n) of each from then on."""

    time: float
    points: Tensor

    def draw(self, n: int, rng: torch.Generator) -> Tensor:
        return resample(self.points, n, rng)


@dataclass(frozen=True, eq=False)
class Generative:
    """Gaussian noise sent through a network (Yang et al., eq. 5), at `time` in the frame.

    Unless published, the network adds to a small Gaussian, so that the law starts as one.
    """

    time: float
    network: Perceptron
    weights: Tensor

    def draw(self, n: int, rng: torch.Generator) -> Tensor:
        noise = torch.randn(1, self.network.dim, n, generator=rng, device=self.weights.device, dtype=torch.float32)
        points = self.network.bind(self.weights[None], noise.dtype)(noise, noise.new_zeros(()))
        return (points if self.network.architecture.published else points + 0.3 * noise)[0]

    @classmethod
    def untrained(cls, time: float, dim: int, architecture: Architecture, seed: int, device: torch.device) -> Self:
        network = Perceptron(dim, architecture)
        return cls(time, network, network.start(torch.Generator().manual_seed(seed)).to(device))


InitialLaw = Empirical | Generative


def resample(points: Tensor, n: int, rng: torch.Generator) -> Tensor:
    """n of the shuffled `points` (..., N): a run from a random place, so that none repeats before all are used."""
    first = torch.randint(points.shape[-1], (1,), generator=rng, device=points.device)
    return points[..., (first + torch.arange(n, device=points.device)) % points.shape[-1]]
