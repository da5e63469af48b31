"""A weighted cloud of points: the one form of every snapshot, measured or simulated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

MOST_GROWTH = {torch.float32: 25.0, torch.float64: 300.0}
"""The logarithm of the largest weight whose square can be summed. A trial growth rate may be absurd."""


@dataclass(frozen=True, eq=False)
class Particles:
    """Points x (..., d, n), and the logarithms of their relative weights (..., n). With none, all count alike."""

    x: Tensor
    log_weight: Tensor | None = None

    @staticmethod
    def joined(parts: Sequence["Particles"]) -> "Particles":
        logarithms = [part.log_weight for part in parts if part.log_weight is not None]
        return Particles(torch.cat([part.x for part in parts], -1), torch.cat(logarithms, -1) if logarithms else None)

    @property
    def count(self) -> int:
        return self.x.shape[-1]

    @property
    def weight(self) -> Tensor:
        return self.x.new_ones(self.count) if self.log_weight is None else self.log_weight.exp()

    @property
    def shares(self) -> Tensor:
        """The weights, which sum to 1."""
        return self.weight / self.count if self.log_weight is None else self.log_weight.softmax(-1)

    @property
    def effective_count(self) -> float:
        """So many equal points would give a mean as precisely (Kish, 1965)."""
        if self.log_weight is None:
            return self.count
        return float((weight := self.weight.double()).sum() ** 2 / weight.square().sum())

    def moved(self, x: Tensor) -> "Particles":
        return Particles(x, self.log_weight)

    def weighted(self, factor: Tensor) -> "Particles":
        """With each weight multiplied by a `factor` (..., n), which may be zero."""
        logarithm = factor.clamp(min=1e-30).log().where(factor > 0, -torch.inf)
        return Particles(self.x, logarithm if self.log_weight is None else self.log_weight + logarithm)

    def grown(self, gain: Tensor) -> "Particles":
        """With each weight multiplied by exp(gain)."""
        most, total = MOST_GROWTH[gain.dtype], gain if self.log_weight is None else self.log_weight + gain
        return Particles(self.x, total.clamp(-most, most))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Particles":
        """With the same change to the points and to their weights, such as a choice along the last axis."""
        return Particles(change(self.x), None if self.log_weight is None else change(self.log_weight))

    def __getitem__(self, which: Tensor | slice) -> "Particles":
        return self.map(lambda values: values[..., which])

    def split(self, size: int) -> Iterator["Particles"]:
        return (self[first : first + size] for first in range(0, self.count, size))

    def halves(self) -> tuple["Particles", "Particles"]:
        return self[: (self.count + 1) // 2], self[(self.count + 1) // 2 :]

    def single(self) -> "Particles":
        """The cloud of the only parameter vector: (1, d, n) -> (d, n)."""
        return Particles(self.x.squeeze(0), None if self.log_weight is None else self.log_weight.flatten())

    def draw(self, n: int, rng: torch.Generator, replace: bool = False) -> Tensor:
        """n points in proportion to their weights.

        Equal points, which must be shuffled, are a run from a random place: none repeats before all are used.
        """
        options = {"generator": rng, "device": self.x.device}
        if self.log_weight is not None:
            return self._at(torch.rand(n, dtype=torch.float64, **options))  # type: ignore[call-overload]
        index = torch.randint(self.count, (n if replace else 1,), **options)  # type: ignore[call-overload]
        index = index if replace else (index + torch.arange(n, device=index.device)) % self.count
        return self.x.gather(-1, index.expand(*self.x.shape[:-1], n))

    def thinned(self, rng: torch.Generator) -> Tensor:
        """The points that are kept, if each one's weight is its chance of that."""
        if self.log_weight is None:
            return self.x
        return self.x[:, torch.rand(self.count, generator=rng, device=self.x.device) < self.weight]

    @cached_property
    def resampled(self) -> Tensor:
        """As many equal points with the same law, by systematic resampling, for what cannot take weights."""
        return self.x if self.log_weight is None else self.systematic(0.5)

    def systematic(self, shift: Tensor | float) -> Tensor:
        """The points at evenly spaced shares of the total weight, from `shift` of one space."""
        return self._at((torch.arange(self.count, device=self.x.device, dtype=torch.float64) + shift) / self.count)

    @cached_property
    def _cumulative(self) -> Tensor:
        return self.weight.detach().double().cumsum(0)

    def _at(self, shares: Tensor) -> Tensor:
        index = torch.searchsorted(self._cumulative, shares * self._cumulative[-1], right=True)
        return self.x.index_select(-1, index.clamp(max=self.count - 1))
