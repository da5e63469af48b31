"""What takes particles from one time to the next, in how many steps, and how that number is chosen."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.model.dynamics import Dynamics


@dataclass(frozen=True)
class Route:
    """The way to one snapshot: from the time `begin`, under a `condition`, and afresh if it has a `start`."""

    begin: float
    condition: int | None = None
    start: int | None = None


@dataclass(frozen=True)
class Grid:
    """`counts[k]` equal steps lead from `times[k]` to `times[k + 1]`. Step control leaves a `fixed` grid as it is.

    Each step sums `merge` draws of noise, so that on one seed a grid follows the Brownian paths of its `halved()`.
    With several conditions, each later time is reached by one of the `routes` instead.
    """

    times: tuple[float, ...]
    counts: tuple[int, ...]
    fixed: bool = False
    merge: int = 1
    routes: tuple[Route, ...] = ()

    @classmethod
    def over(cls, times: Sequence[float], step: float, fixed: bool = False, routes: Sequence[Route] = ()) -> Self:
        """The fewest steps that are no longer than `step`."""
        grid = cls(tuple(times), (), fixed, routes=tuple(routes))
        return replace(grid, counts=tuple(math.ceil((end - way.begin) / step * (1 - 1e-9)) for way, end in grid.ways))

    @classmethod
    def through(cls, series: Series, start: str, t0: float, step: float, fixed: bool) -> Self:
        """To each snapshot, from the `first` ones, from each `previous` one, or from laws that are `learned` at t0."""
        design, times = series.design, series.times
        if not design.names:
            return cls.over([t0, *times] if start == "learned" else times, step, fixed)
        ends, routes = list[float](), list[Route]()
        for k, (parent, condition, origin) in enumerate(
            zip(design.parents, design.members, design.origins, strict=True)
        ):
            if parent is not None or start == "learned":
                afresh = parent is None or (parent in design.starts and not (start == "learned" and parent == k - 1))
                source = len(routes) if start == "previous" else origin if afresh else None
                ends.append(times[k])
                routes.append(Route(times[k if parent is None else parent], condition, source))
        return cls.over([times[0], *ends], step, fixed, routes)

    @property
    def ways(self) -> list[tuple[Route, float]]:
        """Each with the time that it leads to."""
        return [*zip(self.routes or [*map(Route, self.times[:-1])], self.times[1:], strict=True)]

    def source(self, k: int, starts: int) -> int | None:
        """Which of so many starts way k sets out from, unless it goes on from the last snapshot."""
        return self.routes[k].start if self.routes else k if k < starts else None

    def halved(self) -> Self:
        return replace(self, counts=tuple(2 * count for count in self.counts))

    def coupled(self) -> tuple[Self, Self]:
        """This grid and the halved one, on the same Brownian paths."""
        return replace(self, merge=2), self.halved()

    @property
    def steps(self) -> int:
        return sum(self.counts)

    @property
    def longest(self) -> float:
        return max((end - way.begin) / max(count, 1) for (way, end), count in zip(self.ways, self.counts, strict=True))


def step_control(grid: Grid, accurate: Callable[[Grid], bool], most: int) -> tuple[Grid, bool]:
    """Halves the step until a grid is `accurate`. Also says whether that was reached within `most` steps."""
    while not (resolved := grid.fixed or accurate(grid)) and 2 * grid.steps <= most:
        grid = grid.halved()
    return grid, resolved


@dataclass(frozen=True, eq=False)
class Propagator(ABC):
    """Coordinates are held within ±`wall`, so that a fit survives trying an explosive drift."""

    wall: float = math.inf
    all_at_once: ClassVar[bool] = False
    """Whether many values of θ cost it little more than one."""

    @abstractmethod
    def march(
        self, dynamics: Dynamics, theta: Tensor, starts: Sequence[Particles], grid: Grid, rng: torch.Generator
    ) -> Iterator[Particles]:
        """The clouds (B, d, n) at `grid.times[1:]`, on the same noise for each row of `theta`, (B, size).

        Particles set out afresh from each of the `starts`, (d, n) or (B, d, n), and go on after the last.
        """

    def capturable(self, dynamics: Dynamics) -> bool:
        """Whether a GPU can run it without waiting for the CPU."""
        return False

    def fusing(self, steps: int) -> Self:
        """The same, with so many steps at a time compiled into one kernel, if it can do that."""
        return self


class GapPropagator(Propagator):
    """Carries each snapshot to the next by its transition, all gaps at once: Hathcock et al., eqs. 6 to 8.

    It takes one θ, and a start of equal points for every gap.
    """

    @abstractmethod
    def carry(self, dynamics: Dynamics, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator) -> Tensor:
        """Points (gaps, d, n) -> as many at the end of each gap, differentiable in θ (size,)."""

    def march(
        self, dynamics: Dynamics, theta: Tensor, starts: Sequence[Particles], grid: Grid, rng: torch.Generator
    ) -> Iterator[Particles]:
        (own,), z = theta, torch.stack([start.x for start in starts])
        return map(Particles, self.carry(dynamics, own, z, grid, rng)[:, None])


def end_to_end(z: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Points (gaps, d, n) -> (d, gaps × n), with each one's time and gap."""
    times, n = z.new_tensor(grid.times), z.shape[2]
    return z.transpose(0, 1).flatten(1), times[:-1].repeat_interleave(n), times.diff().repeat_interleave(n)
