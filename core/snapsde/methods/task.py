"""What an optimiser is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.methods.bounds import Bounds
from snapsde.methods.checkpoint import Checkpoint
from snapsde.methods.goodness import GoodnessOfFit
from snapsde.methods.presets import Method
from snapsde.methods.uncertainty import Spread
from snapsde.model.dynamics import Dynamics
from snapsde.model.initial import Empirical, InitialLaw, Learned, Mixture, resample
from snapsde.model.jumps import FAR
from snapsde.model.mesh import Mesh
from snapsde.model.module import UserModule
from snapsde.model.sparsity import Sparsity
from snapsde.model.stepping import Grid, Stepper, generator
from snapsde.model.transitions import CARRIED, Carrier
from snapsde.model.window import Weight

LONGEST_STEP = 1 / 8
"""As a share of the time that the snapshots span. Step control only shortens it."""
STEP_TOLERANCE = 0.01
"""For the grid on which an optimiser steers, in standard deviations of a cloud."""
MOST_HALVINGS = 4
PILOT_PATHS = 2048
MAX_STEPS = 100_000


@dataclass(frozen=True, eq=False)
class Task:
    """Snapshots in the frame, as shuffled clouds (d, n), with the model and the method to fit them by.

    `report(step, loss, theta)` is told of progress. `same` says that every snapshot shows the same particles, and
    `fades` are their windows' weights. The weights of a learned initial `law` follow the equation's in θ. `ids` label
    each cloud's points, and `score` is the weights of the network that the probability flow needs.

    Weighted rows are repeated, and `sample_weights` are the share of its snapshot that each row has. `groups`
    number the independent replicates. Named parameters stay within `bounds`, and those `pinned` do not move.
    """

    dynamics: Dynamics
    times: tuple[float, ...]
    clouds: tuple[Tensor, ...]
    method: Method
    seed: int
    report: Callable[[int, float, Tensor], None]
    same: bool = False
    fades: tuple[Weight, ...] = ()
    law: Learned | None = None
    ids: tuple[Tensor, ...] = ()
    score: Tensor | None = None
    checkpoint: Checkpoint | None = None
    sample_weights: tuple[Tensor, ...] = ()
    groups: tuple[Tensor, ...] = ()
    bounds: Bounds | None = None
    pinned: tuple[int, ...] = ()

    @cached_property
    def stepper(self) -> Stepper:
        reach = max(float(extreme.abs()) for cloud in self.clouds for extreme in cloud.aminmax())
        return Stepper(self.dynamics, self.method.transition, wall=FAR if self.dynamics.frame.jumps else 2 * reach + 3)

    @cached_property
    def carrier(self) -> Carrier | None:
        """What takes the stepper's place, if the method's transition needs no paths."""
        if (kind := self.method.transition) not in CARRIED:
            return None
        correlated, mesh = self.dynamics.diffusion.matrix, None
        if kind == "fokker-planck":
            mesh = Mesh.around(torch.cat(self.clouds, 1), self.method.cells, correlated)
        return Carrier(self.dynamics, kind, self.stepper.wall, mesh, self.score)

    @cached_property
    def sparsity(self) -> Sparsity:
        return Sparsity.of(self.dynamics)

    def stream(self, *path: int) -> int:
        """A seed for the purpose that `path` numbers, independent of those for all others."""
        return int(np.random.SeedSequence(self.seed, spawn_key=path).generate_state(1)[0])

    @property
    def on_device(self) -> bool:
        """Whether a GPU can simulate without waiting for the CPU. A user's module may do anything."""
        modules = any(isinstance(term, UserModule) for term, _ in self.dynamics.terms)
        return self.stepper.regular and not (modules or self.carrier)

    @property
    def weighted(self) -> bool:
        """Whether `seen` and `march` give clouds one more row, which is each point's weight."""
        return bool(self.fades) or isinstance(self.law, Mixture)

    def with_law(self, theta: Tensor) -> Tensor:
        return theta if self.law is None else torch.cat([theta, self.law.weights])

    def apart(self, theta: Tensor) -> tuple[Tensor, InitialLaw]:
        """The equation's parameters, and the initial law."""
        size = self.dynamics.size
        return theta[:size], self._snapshots if self.law is None else replace(self.law, weights=theta[size:])

    @cached_property
    def _snapshots(self) -> Empirical:
        if self.method.start != "previous":
            return Empirical(self.times[0], self.clouds[0])
        turn = torch.arange(max(cloud.shape[1] for cloud in self.clouds[:-1]), device=self.clouds[0].device)
        return Empirical(self.times[0], torch.stack([cloud[:, turn % cloud.shape[1]] for cloud in self.clouds[:-1]]))

    def origins(self, paths: int) -> Tensor:
        """The points that particles set out from. A learned law places its own, so it has only a count: (0, paths)."""
        return self._snapshots.points if self.law is None else self.clouds[0].new_empty(0, paths)

    def draw(self, n: int, rng: torch.Generator) -> Tensor:
        """n of the `origins`."""
        if self.law is not None:
            return self.origins(n)
        if self.same and self.method.start == "previous" and self.method.loss in ("sinkhorn", "mmd"):
            # These set a cloud's distance to itself against that to the data, which hold each start's own particle.
            points = self._snapshots.points
            return points.index_select(2, torch.randint(points.shape[2], (n,), generator=rng, device=points.device))
        if self.method.start == "previous" and self.method.loss == "transport" and not self.same:
            return torch.stack([resample(cloud, n, rng) for cloud in self.clouds[:-1]])  # Their sizes differ.
        return self._snapshots.draw(n, rng)

    @cached_property
    def seen(self) -> list[Tensor]:
        """What the model must match: each snapshot that particles do not merely start from, as `march` gives them."""
        clouds = starmap(_pair, pairwise(self.clouds)) if self.method.pairs else self.clouds[self.law is None :]
        return [self._weigh(k, cloud, cloud.new_ones(())) for k, cloud in enumerate(clouds)]

    def march(
        self, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator, fused: int = 0, anchor: Tensor | None = None
    ) -> Iterator[Tensor]:
        """As the stepper's, but as observed: with measurement noise, in pairs if the method says so, and weighted.

        Under `anchor`, by default θ's first row, a learned law's points all count once.
        """
        if self.law is None:
            if self.carrier:
                clouds = iter(self.carrier.carry(theta[0], z, grid, rng)[:, None])
            else:
                clouds = self.stepper.march(theta, z, grid, rng, fused)
            return map(_pair, z, clouds) if self.method.pairs else clouds
        own, weights = theta.tensor_split([self.dynamics.size], 1)
        anchor = weights[0] if anchor is None else anchor[self.dynamics.size :]
        z, counts = self.law.place(weights, z.shape[-1], rng, anchor)
        states = zip(self.stepper.march(own, z[None], grid, rng, fused), self.times, strict=True)
        clouds = (self.dynamics.measured(own, state, t, rng) for state, t in states)
        clouds = starmap(_pair, pairwise(clouds)) if self.method.pairs else clouds
        return (self._weigh(k, cloud, counts) for k, cloud in enumerate(clouds))

    def _weigh(self, k: int, cloud: Tensor, counts: Tensor) -> Tensor:
        if not self.weighted:
            return cloud
        weight = counts * self.fades[k](cloud)[..., None, :] if self.fades else counts
        return torch.cat([cloud, weight.expand_as(cloud[..., :1, :])], -2)

    def pooled(self, n: int) -> Tensor:
        """About n points (d, n), from each snapshot in turn."""
        share = min(n // len(self.clouds) + 1, *(cloud.shape[1] for cloud in self.clouds))
        return torch.stack([cloud[:, :share] for cloud in self.clouds], 2).flatten(1)

    def grid(self, theta: Tensor, tolerance: float = STEP_TOLERANCE) -> Grid:
        """Steps from the start through each later snapshot: the method's own, or the longest that resolve `theta`."""
        initial = self.apart(theta)[1]
        times = [initial.time, *self.times[self.law is None :]]
        if self.method.step is not None:
            grid = Grid.over(times, self.method.step / self.dynamics.frame.span)
        else:
            grid = Grid.over(times, LONGEST_STEP * (self.times[-1] - self.times[0]))
        if grid.steps > MAX_STEPS:
            raise InputError(
                f"A path would take {grid.steps:,} steps and the limit is {MAX_STEPS:,}. Check the step and t0."
            )
        if self.method.step is not None:
            return grid
        pilot = initial.draw(PILOT_PATHS, generator(self.seed, theta.device))
        return self.stepper.resolve(theta, pilot, grid, min(tolerance, STEP_TOLERANCE), grid.steps << MOST_HALVINGS)[0]


def _pair(before: Tensor, after: Tensor) -> Tensor:
    """(d, n) and (..., d, n) -> (..., 2d, n). The move stands for the end, which is nearly a copy of the start."""
    return torch.cat([before.expand_as(after), after - before], -2)


@dataclass(frozen=True, eq=False)
class Tracks:
    """Links between points, which are numbered through all the clouds, and the share of points that are seen again."""

    starts: Tensor
    ends: Tensor
    chances: Tensor
    linked: float


@dataclass(frozen=True, eq=False)
class Estimate:
    """`errors` are the named parameters' standard errors, in the data's units. `step` is in the frame.

    A `refusal` says why there is no answer. `strained` says that the gaps are too long for a Gaussian transition.
    `combinations` of undetermined parameters have a value and an error, and `advice` says what would help those.
    `unseen` is the share of the ways of changing a network's drift that the data would not notice. `losses` are
    (step, loss), from an optimiser that may have gone on from a checkpoint.
    """

    theta: Tensor
    initial: InitialLaw
    converged: bool
    steps: int
    step: float
    test: GoodnessOfFit | None = None
    errors: Tensor | None = None
    undetermined: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    refusal: str = ""
    strained: bool = False
    tracks: Tracks | None = None
    spread: Spread | None = None
    combinations: tuple[tuple[str, float, float], ...] = ()
    advice: tuple[str, ...] = ()
    unseen: float | None = None
    losses: tuple[tuple[int, float], ...] = ()
