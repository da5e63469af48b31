"""Where particles start."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.model.network import Architecture, Perceptron


@dataclass(frozen=True, eq=False)
class Start(ABC):
    """A law at `time` in the frame. Some of its `pool` is drawn, and `place` then makes clouds of that."""

    time: float
    learned: ClassVar[bool] = False

    @abstractmethod
    def pool(self, paths: int) -> Particles:
        """What so many paths can set out from, along its last axis."""

    def draw(self, n: int, rng: torch.Generator) -> Particles:
        """A batch of the pool, with equal weights."""
        return Particles(self.pool(n).draw(n, rng))

    def place(self, weights: Tensor, drawn: Particles, rng: torch.Generator) -> list[Particles]:
        """A propagator's starts, for each row of a learned law's `weights`."""
        return [drawn]

    def sample(self, n: int, rng: torch.Generator) -> list[Particles]:
        """Those starts, as n equal points (d, n)."""
        return self.place(torch.zeros(()), self.draw(n, rng), rng)

    def after(self, theta: Tensor) -> Tensor:
        """A model's parameters, and then any of its own."""
        return theta

    def at(self, weights: Tensor, anchored: bool = False) -> Self:
        """With these as its own weights."""
        return self


@dataclass(frozen=True, eq=False)
class Empirical(Start):
    """A snapshot."""

    cloud: Particles

    def pool(self, paths: int) -> Particles:
        return self.cloud


@dataclass(frozen=True, eq=False)
class Previous(Start):
    """Each of the `clouds` in turn, for the gap after it. They may show the `same` particles.

    A loss that sets a batch's distance to itself against that to the data needs those drawn with `replacement`, since
    the data hold each start's own particle.
    """

    clouds: tuple[Particles, ...]
    same: bool
    replacement: bool

    @cached_property
    def _stacked(self) -> Particles:
        turn = torch.arange(max(cloud.count for cloud in self.clouds), device=self.clouds[0].x.device)
        return Particles(torch.stack([cloud.resampled[:, turn % cloud.count] for cloud in self.clouds]))

    def pool(self, paths: int) -> Particles:
        return self._stacked

    def draw(self, n: int, rng: torch.Generator) -> Particles:
        if self.same:
            return Particles(self._stacked.draw(n, rng, self.replacement))
        return Particles(torch.stack([cloud.draw(n, rng) for cloud in self.clouds]))

    def place(self, weights: Tensor, drawn: Particles, rng: torch.Generator) -> list[Particles]:
        return [*map(Particles, drawn.x)]


@dataclass(frozen=True, eq=False)
class Learned(Start):
    """A function of some `weights`. It places its own points, so its pool is only a count: (0, paths)."""

    weights: Tensor
    dim: int
    anchored: bool = field(default=False, kw_only=True)
    learned = True

    def pool(self, paths: int) -> Particles:
        return Particles(self.weights.new_empty(0, paths))

    def draw(self, n: int, rng: torch.Generator) -> Particles:
        return self.pool(n)

    def sample(self, n: int, rng: torch.Generator) -> list[Particles]:
        return [Particles(self.place(self.weights[None], self.pool(n), rng)[0].x[0])]

    def after(self, theta: Tensor) -> Tensor:
        return torch.cat([theta, self.weights])

    def at(self, weights: Tensor, anchored: bool = False) -> Self:
        return replace(self, weights=weights, anchored=anchored)

    def _noise(self, n: int, rng: torch.Generator) -> Tensor:
        return torch.randn(self.dim, n, generator=rng, device=self.weights.device, dtype=torch.float32)


@dataclass(frozen=True, eq=False)
class Several(Start):
    """One of the `parts` for each population that has a start of its own. They are all snapshots, or all learned."""

    parts: tuple[Empirical | Learned, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "learned", self.parts[0].learned)

    @cached_property
    def _snapshots(self) -> Previous:
        return Previous(self.time, tuple(part.pool(0) for part in self.parts), False, False)

    def _shares(self, weights: Tensor) -> tuple[Tensor, ...]:
        return weights.split([len(part.after(weights.new_zeros(0))) for part in self.parts], -1)

    def pool(self, paths: int) -> Particles:
        return (self.parts[0] if self.learned else self._snapshots).pool(paths)

    def draw(self, n: int, rng: torch.Generator) -> Particles:
        return (self.parts[0] if self.learned else self._snapshots).draw(n, rng)

    def place(self, weights: Tensor, drawn: Particles, rng: torch.Generator) -> list[Particles]:
        if not self.learned:
            return self._snapshots.place(weights, drawn, rng)
        return [part.place(own, drawn, rng)[0] for part, own in zip(self.parts, self._shares(weights), strict=True)]

    def sample(self, n: int, rng: torch.Generator) -> list[Particles]:
        return [part.sample(n, rng)[0] for part in self.parts]

    def after(self, theta: Tensor) -> Tensor:
        return reduce(lambda joined, part: part.after(joined), self.parts, theta)

    def at(self, weights: Tensor, anchored: bool = False) -> Self:
        if not self.learned:
            return self
        each = zip(self.parts, self._shares(weights), strict=True)
        return replace(self, parts=tuple(part.at(own, anchored) for part, own in each))

    def variances(self, used: int) -> list[float]:
        """Of a mean over so many of the pool, as a multiple of that over as many independent points, for each part."""
        if self.learned:
            return [1.0] * len(self.parts)
        found = []
        for cloud in self._snapshots.clouds:  # A smaller snapshot's points take turns.
            copies, more = divmod(used, cloud.count)
            found.append(
                (cloud.count * copies**2 + more * (2 * copies + 1)) / used * cloud.count / cloud.effective_count
            )
        return found


def together(parts: Sequence[Empirical | Learned]) -> Empirical | Learned | Several:
    return Several(parts[0].time, tuple(parts)) if parts[1:] else parts[0]


@dataclass(frozen=True, eq=False)
class Generative(Learned):
    """Gaussian noise sent through a network: Yang et al., eq. 5.

    Unless published, the network adds to a small Gaussian, so that the law starts as one.
    """

    architecture: Architecture

    def place(self, weights: Tensor, drawn: Particles, rng: torch.Generator) -> list[Particles]:
        noise = self._noise(drawn.count, rng).expand(len(weights), -1, -1)
        points = Perceptron(self.dim, self.architecture).bind(weights.float(), {})(noise, noise.new_zeros(()))
        return [Particles(points if self.architecture.published else points + 0.3 * noise)]

    @classmethod
    def untrained(cls, time: float, dim: int, architecture: Architecture, seed: int, device: torch.device) -> Self:
        weights = Perceptron(dim, architecture).start(torch.Generator().manual_seed(seed))
        return cls(time, weights.to(device), dim, architecture)


@dataclass(frozen=True, eq=False)
class Mixture(Learned):
    """Gaussians. Each has the logarithm of its share, its mean, and the lower triangle of its covariance's root.

    A point keeps its Gaussian as the shares change, and counts more or less, so the result is smooth in them. Points
    are allotted by the first row of the weights or, if it is `anchored`, by its own.
    """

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

    def place(self, weights: Tensor, drawn: Particles, rng: torch.Generator) -> list[Particles]:
        n, (shares, means, roots) = drawn.count, self.parts(weights.float())
        allotted = self.parts((self.weights if self.anchored else weights[0]).detach().float())[0]
        edges = torch.rand(n, generator=rng, device=weights.device, dtype=torch.float32) > allotted.cumsum(0)[:-1, None]
        member = (edges.sum(0) == torch.arange(len(allotted), device=weights.device)[:, None]).float()
        points = ((means + roots @ self._standard(weights.float(), self._noise(n, rng))) * member[:, None]).sum(1)
        return [Particles(points).weighted(shares / allotted.clamp(min=1e-20) @ member)]

    def _standard(self, weights: Tensor, u: Tensor) -> Tensor:
        """The points of each Gaussian before it is moved and scaled, from Gaussian noise (d, n)."""
        return u
