"""Where particles start."""

from abc import ABC, abstractmethod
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
class Learned(ABC):
    """A law at `time` in the frame, which is a function of some `weights`."""

    time: float
    weights: Tensor
    dim: int

    @abstractmethod
    def place(self, weights: Tensor, n: int, rng: torch.Generator, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """Points (B, d, n) on the same noise for each row of `weights`, and how much each counts, (B, 1, n).

        Under the weights `anchor`, each counts once.
        """

    def draw(self, n: int, rng: torch.Generator) -> Tensor:
        return self.place(self.weights[None], n, rng, self.weights)[0][0]

    def _noise(self, n: int, rng: torch.Generator) -> Tensor:
        return torch.randn(self.dim, n, generator=rng, device=self.weights.device, dtype=torch.float32)


@dataclass(frozen=True, eq=False)
class Generative(Learned):
    """Gaussian noise sent through a network: Yang et al., eq. 5.

    Unless published, the network adds to a small Gaussian, so that the law starts as one.
    """

    architecture: Architecture

    def place(self, weights: Tensor, n: int, rng: torch.Generator, anchor: Tensor) -> tuple[Tensor, Tensor]:
        noise = self._noise(n, rng).expand(len(weights), -1, -1)
        points = Perceptron(self.dim, self.architecture).bind(weights, noise.dtype)(noise, noise.new_zeros(()))
        return points if self.architecture.published else points + 0.3 * noise, torch.ones_like(noise[:, :1])

    @classmethod
    def untrained(cls, time: float, dim: int, architecture: Architecture, seed: int, device: torch.device) -> Self:
        weights = Perceptron(dim, architecture).start(torch.Generator().manual_seed(seed))
        return cls(time, weights.to(device), dim, architecture)


@dataclass(frozen=True, eq=False)
class Mixture(Learned):
    """Gaussians. Each has the logarithm of its share, its mean, and the lower triangle of its covariance's root."""

    @staticmethod
    def width(dim: int) -> int:
        """The weights of one Gaussian."""
        return 1 + dim + dim * (dim + 1) // 2

    @classmethod
    def of(cls, time: float, shares: Tensor, means: Tensor, roots: Tensor) -> Self:
        """From (K,), (K, d) and (K, d, d)."""
        rows, columns = torch.tril_indices(*roots.shape[1:], device=roots.device)
        return cls(time, torch.cat([shares.log()[:, None], means, roots[:, rows, columns]], 1).flatten(), len(means[0]))

    def parts(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., size) -> shares (..., K), means (..., K, d, 1) and roots (..., K, d, d)."""
        d, each = self.dim, weights.unflatten(-1, (-1, self.width(self.dim)))
        rows, columns = torch.tril_indices(d, d, device=weights.device)
        roots = each.new_zeros(*each.shape[:-1], d * d).index_copy(-1, rows * d + columns, each[..., 1 + d :])
        return each[..., 0].softmax(-1), each[..., 1 : 1 + d, None], roots.unflatten(-1, (d, d))

    def place(self, weights: Tensor, n: int, rng: torch.Generator, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """A point keeps its Gaussian as the shares change, and counts more or less. So the result is smooth in them."""
        shares, means, roots = self.parts(weights.float())
        allotted = self.parts(anchor.detach().float())[0]
        edges = torch.rand(n, generator=rng, device=weights.device, dtype=torch.float32) > allotted.cumsum(0)[:-1, None]
        member = (edges.sum(0) == torch.arange(len(allotted), device=weights.device)[:, None]).float()
        points = ((means + roots @ self._noise(n, rng)) * member[:, None]).sum(1)
        return points, (shares / allotted.clamp(min=1e-20))[:, None] @ member


InitialLaw = Empirical | Learned


def resample(points: Tensor, n: int, rng: torch.Generator) -> Tensor:
    """n of the shuffled `points` (..., N): a run from a random place, so that none repeats before all are used."""
    first = torch.randint(points.shape[-1], (1,), generator=rng, device=points.device)
    return points.index_select(-1, (first + torch.arange(n, device=points.device)) % points.shape[-1])
