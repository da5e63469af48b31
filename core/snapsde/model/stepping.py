"""Carrying particles through time: the grid, the loop over steps, and the choice of step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from snapsde.errors import say_once
from snapsde.model import jumps, schemes
from snapsde.model.dynamics import Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.kernels import keep_freed_memory
from snapsde.model.term import Field

COMPILE_ABOVE = {"cpu": 1e10, "cuda": 2e11}
"""Coordinate-steps in one simulation. Compiling takes seconds, which less work would not repay."""
FORMULA_GAIN = 20
"""A formula makes a pass in double precision for each operation, so on a CPU it repays that much sooner."""
CPU_OPTIONS: dict[str, Any] = {"cpp.threads": 1, "cpp.enable_floating_point_contract_flag": "fast"}
"""With one thread, a kernel does not depend on the size for which it was first compiled."""

keep_freed_memory()


@dataclass(frozen=True)
class Grid:
    """`counts[k]` equal steps lead from `times[k]` to `times[k + 1]`.

    Each step sums `merge` draws of noise, so that on one seed a grid follows the Brownian paths of its `halved()`.
    """

    times: tuple[float, ...]
    counts: tuple[int, ...]
    merge: int = 1

    @classmethod
    def over(cls, times: Sequence[float], step: float) -> Self:
        """The fewest steps that are no longer than `step`."""
        return cls(tuple(times), tuple(math.ceil((b - a) / step * (1 - 1e-9)) for a, b in pairwise(times)))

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
        return max((b - a) / max(count, 1) for (a, b), count in zip(pairwise(self.times), self.counts, strict=True))


def generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def chunk_size(dim: int, device: torch.device) -> int:
    """Particles to step at once: few enough to stay in a CPU's cache, or enough to fill a GPU."""
    return max(1024, (2**16 if device.type == "cpu" else 2**23) // dim)


@dataclass(frozen=True, eq=False)
class Stepper:
    """Steps `dynamics`. Coordinates are held within ±`wall`, so that a fit survives trying an explosive drift."""

    dynamics: Dynamics
    transition: str = "platen"
    wall: float = math.inf

    @property
    def regular(self) -> bool:
        """Whether every step is the same work. Sub-steps after jumps vary in number and size."""
        return self.transition == "euler" or not self.dynamics.frame.jumps

    def repays_compiling(self, paths: int, grid: Grid) -> bool:
        """Of a simulation with no gradient. On a CPU, a network's time goes into products, which gain nothing."""
        dynamics, kind = self.dynamics, self.dynamics.frame.device.type
        gain = FORMULA_GAIN if any(isinstance(term, Formulas) for term in (dynamics.drift, dynamics.diffusion)) else 1
        gain = 1 if kind == "cuda" else 0 if dynamics.has_weights else gain
        return paths * grid.steps * dynamics.frame.dim * gain > COMPILE_ABOVE[kind]

    def carry(self, draws: Tensor, z: Tensor, grid: Grid, rng: torch.Generator) -> list[Tensor]:
        """Any number of points z (d, n) -> the same at `grid.times[1:]`. Equal shares follow each row of `draws`."""
        size, large = chunk_size(len(z), z.device), self.repays_compiling(z.shape[1], grid)
        chunks = [
            list(self.march(theta[None], part, grid, rng, large and part.shape[1] == size))
            for theta, share in zip(draws, z.tensor_split(len(draws), 1), strict=True)
            for part in share.split(size, 1)
        ]
        return [torch.cat(parts, 2)[0] for parts in zip(*chunks, strict=True)]

    def march(self, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator, fused: int = 0) -> Iterator[Tensor]:
        """From points z (d, n), the clouds (B, d, n) at `grid.times[1:]` for each row of `theta`, (B, size).

        Given points (intervals, d, n), each interval sets out afresh from its own; given (1, B, d, n), each row does.
        If `fused` is not 0, that many steps at a time are compiled into one kernel.
        """
        scheme, rows = schemes.select(self.transition, self.dynamics)
        f, g = self.dynamics.bind(theta, z.dtype)
        frame, wall, fused = self.dynamics.frame, z.new_full((), self.wall), fused * self.regular
        normal = partial(torch.randn, generator=rng, device=z.device, dtype=torch.float32)
        draw: Callable[..., Tensor] = partial(jumps.stable, frame.alpha, rng=rng) if frame.jumps else normal
        starts = iter(z if z.ndim > 2 else [z])
        for (begin, end), count in zip(pairwise(grid.times), grid.counts, strict=True):
            z = next(starts, z).expand(len(theta), -1, -1).contiguous()
            h = z.new_full((), (end - begin) / max(count, 1))
            clock = begin + h * torch.arange(count, device=z.device)
            for first in range(0, count, fused or 1):
                times = clock[first : first + (fused or 1)]
                noise = draw(shape := (len(times), rows, z.shape[-1]))
                noise = (noise if grid.merge == 1 else (noise + draw(shape)) / 2 ** (1 / frame.alpha)).to(z.dtype)
                if len(times) == fused:
                    z = _compiled_steps(z.is_cpu)(scheme, self.dynamics, theta, z, times, h, noise, wall)
                else:
                    z = _steps(scheme, f, g, z, times, h, noise, self.wall)
            yield z

    @torch.no_grad()
    def resolve(self, theta: Tensor, z: Tensor, grid: Grid, tolerance: float, most: int) -> tuple[Grid, bool]:
        """Step control: halve until halving moves no mean or spread by `tolerance` of the cloud's spread.

        Also says whether that was reached within `most` steps.
        """
        while True:
            coarse, fine = (self.march(theta[None], z, part, generator(0, z.device)) for part in grid.coupled())
            resolved = all(_gap(a[0], b[0]) <= tolerance for a, b in zip(coarse, fine, strict=True))
            if resolved or 2 * grid.steps > most:
                return grid, resolved
            grid = grid.halved()


def _gap(coarse: Tensor, fine: Tensor) -> float:
    """The largest change in a bounded first or second moment that chance does not explain. NaN if a path blew up."""
    if not (coarse.isfinite().all() and fine.isfinite().all()):
        return math.nan
    centre = fine.median(1, keepdim=True).values
    width = 3 * (fine - centre).abs().mean(1, keepdim=True).clamp(min=0.01)
    a, b = (((cloud - centre) / width).tanh() for cloud in (coarse, fine))
    change = 2.4 * torch.cat([a - b, a * a - b * b])  # In standard deviations, for a Gaussian.
    return float((change.mean(1).abs() - 2 * change.std(1, correction=0) / change.shape[1] ** 0.5).max())


def _steps(
    scheme: schemes.Scheme, f: Field, g: Field, z: Tensor, times: Tensor, h: Tensor, noise: Tensor, wall: Any
) -> Tensor:
    for k in range(len(times)):
        z = scheme(f, g, z, times[k], h, noise[k]).clamp(-wall, wall)
    return z


def _bound_steps(scheme: schemes.Scheme, dynamics: Dynamics, theta: Tensor, z: Tensor, *rest: Tensor) -> Tensor:
    return _steps(scheme, *dynamics.bind(theta, z.dtype), z, *rest)


@cache
def _compiled_steps(cpu: bool) -> Callable[..., Tensor]:
    """`_bound_steps` as one fused kernel; or as it stands, for dynamics that fail to compile.

    The two round differently. So which one runs must not depend on what this process has compiled before.
    PyTorch keeps the kernel on disk. It serves every seed and, on a CPU, every number of points.
    """
    step: Callable[..., Tensor] = torch.compile(_bound_steps, dynamic=False, options=CPU_OPTIONS if cpu else None)
    step = torch._dynamo.config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30)(step)
    failed: WeakSet[Dynamics] = WeakSet()

    def guarded(scheme: schemes.Scheme, dynamics: Dynamics, theta: Tensor, *rest: Tensor) -> Tensor:
        if dynamics not in failed:
            for points in (part for part in rest if cpu and part.ndim == 3):
                torch._dynamo.maybe_mark_dynamic(points, 2)
            try:
                return step(scheme, dynamics, theta, *rest)
            except Exception as error:
                cause = str(error).partition("\n")[0]
                say_once(f"Could not compile the simulation, so it runs more slowly: {cause}")
                failed.add(dynamics)
        return _bound_steps(scheme, dynamics, theta, *rest)

    return guarded
