"""What every estimator does: it makes the method's experiment, keeps to bounds, and says what is left open."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.estimators.method import LOSSES, Method
from snapsde.estimators.starting import starts
from snapsde.inference import visibility
from snapsde.inference.estimate import Estimate
from snapsde.inference.identifiability import explained
from snapsde.inference.stationarity import stationary
from snapsde.objectives.space import ParameterSpace
from snapsde.objectives.training import Setting
from snapsde.optimize.adam import Adam
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Seed
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.fokker_planck import FokkerPlanck
from snapsde.simulation.gaussian import GaussianMoments
from snapsde.simulation.initial import Empirical, Previous, Start, together
from snapsde.simulation.jumps import FAR
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid, Propagator

LONGEST_STEP = 1 / 8
"""As a share of the time that the snapshots span. Step control only shortens it."""
MAX_STEPS = 100_000
AT_BOUND = "At a bound: {}. The data would go further, so error bars that ignore the bound are only a guide."
INDEPENDENT = (
    "The particles interact, and the error bars and the test take them as independent, so both are only a guide."
)


@dataclass(frozen=True, eq=False)
class Estimator(ABC):
    """The `space` holds the model and the data. `t0` is a learned law's time, in the frame, and `init` is `fit`'s.

    A `pilot` fits a simpler model with the same named parameters.
    """

    method: Method
    space: ParameterSpace
    monitor: Monitor
    seed: Seed
    t0: float
    init: Mapping[str, float]
    pilot: Callable[[], Estimate] | None = None
    slack = 1e-9
    """How far beyond a bound a parameter must lie to have left it."""

    @abstractmethod
    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        """From some starting values of the model's parameters, the most promising first."""

    def threads(self) -> AbstractContextManager[None]:
        """How its fits use them."""
        return nullcontext()

    @torch.no_grad()
    def estimate(self) -> Estimate:
        dynamics, series = self.space.dynamics, self.space.series
        with self.threads():
            found = self.explained(self.within_bounds(self.attempt(self.starts)))
        if found.uncertainty and dynamics.names:
            named = found.uncertainty.complexity(
                self.space.metric(found.theta), float(self.space.fields(found.theta).norm())
            )
            found = replace(found, complexity=(found.complexity or 0) + named)
        if dynamics.interacts and found.test and dynamics.priors:
            found = found.warned(INDEPENDENT)
        if not dynamics.drift.circulates or series.same or found.undetermined or found.draws is not None:
            return found
        if dynamics.frame.dim > visibility.MOST_DIMENSIONS:
            return found.without(
                f"how much of the drift the data fix, in over {visibility.MOST_DIMENSIONS} coordinates"
            )
        return replace(found, unseen=visibility.unseen_share(dynamics, series, found.theta))

    @cached_property
    def starts(self) -> list[Tensor]:
        return starts(self.space, self.init, self.seed)

    def attempt(self, first: Sequence[Tensor]) -> Estimate:
        """With the method's whole budget."""
        self.monitor.begin(self.method.steps + self.method.polish * (self.method.optimiser == "adam"))
        return replace(self.minimise(first), steps=self.monitor.steps, losses=tuple(self.monitor.losses))

    def pinning(self, pinned: Sequence[int]) -> Self:
        return replace(self, space=replace(self.space, pinned=tuple(pinned)))

    def within_bounds(self, found: Estimate) -> Estimate:
        """An active-set method: what has left the bounds is held there, with no error bar, and the rest refitted."""
        if not (bounds := self.space.bounds):
            return found
        pinned: list[int] = []
        while not found.refusal and (
            new := {*bounds.outside(found.theta, self.slack).nonzero()[:, 0].tolist()} - {*pinned}
        ):
            pinned += sorted(new)
            found = self.pinning(pinned).attempt([bounds.clipped(found.theta)])
        if found.errors is not None:
            found.errors[pinned] = torch.nan
        found = replace(found, theta=bounds.clipped(found.theta))
        held = [*compress(self.space.dynamics.names, bounds.outside(found.theta, -1e-6))]
        return found.warned(AT_BOUND.format(", ".join(held))) if held and not found.refusal else found

    @cached_property
    def resting(self) -> Tensor:
        """The coordinates that do not change, and whose speed the method cannot then see."""
        like = self.space.series.clouds[0].x
        blind = not (self.method.pairs or self.method.likelihood)
        return stationary(self.space.series) if blind else like.new_zeros(len(like), dtype=torch.bool)

    def explained(self, found: Estimate) -> Estimate:
        return explained(found, self.space, self.resting, lambda weak: None)

    def experiment(self, law: Start | None = None) -> Experiment:
        """From a learned `law`, or else from the snapshots."""
        method, dynamics, series = self.method, self.space.dynamics, self.space.series
        times, debiased = series.times, method.loss in LOSSES and LOSSES[method.loss].debiased
        previous = Previous(times[0], tuple(series.clouds[k] for k, _ in series.gaps), series.same, debiased)
        first = together([Empirical(times[k], series.clouds[k]) for k in series.design.starts])
        kind = "learned" if law else "previous" if method.start == "previous" else "first"
        start = law or (previous if kind == "previous" else first)
        step = method.step / dynamics.frame.span if method.step else LONGEST_STEP * (max(times) - times[0])
        grid = Grid.through(series, kind, start.time, step, fixed=bool(method.step))
        if grid.steps > MAX_STEPS:
            raise InputError(
                f"A path would take {grid.steps:,} steps and the limit is {MAX_STEPS:,}. Check the step and t0."
            )
        return Experiment(dynamics, start, grid, self.propagator, pairs=method.pairs)

    @cached_property
    def propagator(self) -> Propagator:
        dynamics, clouds, kind = self.space.dynamics, self.space.series.clouds, self.method.transition
        reach = float(torch.stack([extreme for cloud in clouds for extreme in cloud.x.aminmax()]).abs().max())
        frame = dynamics.frame
        wall = FAR if frame.jumps or frame.hidden or frame.periodic else 2 * reach + 3
        if kind == "fokker-planck":
            every = torch.cat([cloud.x for cloud in clouds], 1)
            return FokkerPlanck.around(every, self.method.cells, dynamics.diffusion.matrix, wall)
        return GaussianMoments(wall, kind == "refined") if self.method.gaussian else Paths(wall, kind == "euler")

    def training(self, steps: int, stage: int) -> tuple[Adam, Setting]:
        """The method's settings for Adam, and for its objective."""
        own = self.method
        adam = Adam(
            steps, stage, own.learning_rate, (own.momentum, own.memory), own.schedule == "one-cycle", not own.published
        )
        penalties = own.simplicity, own.effort, own.smoothness
        return adam, Setting(self.space.series, self.seed, steps, own.batch, own.whiten, *penalties)
