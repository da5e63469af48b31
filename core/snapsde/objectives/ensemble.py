"""Feature means of simulated particles, on fixed noise and in chunks, with their sampling covariance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice, product
from typing import Self

import torch
from torch import Tensor

from snapsde._accel import kernels
from snapsde._accel.threads import shared
from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.linalg import Covariance, any_whitener
from snapsde.losses.features import FeatureLoss, Features, means
from snapsde.model.sparsity import Sparsity
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.initial import Previous, Several
from snapsde.simulation.propagator import Grid, step_control

COVARIANCE_PATHS = 2**18
TOGETHER = 12
"""The values of θ that are stepped at once, on one draw of noise."""
SMALLEST_CHUNK = 2**11
"""Dividing a chunk further would leave threads waiting for Python's lock."""
JUMPING = 4
"""Times a usual chunk, for several values of θ with jumps. Each pays for the sub-steps of a few far particles."""
LARGE, PARTS = 2**20, 8
"""On a CPU, a simulation of so many paths × coordinates is split into so many parts, which the threads share."""
LEVEL_PILOT = 2**13
LEVEL_NOISE = 0.02
"""The share of the sampling variance that each correction for the step may add."""
LEVEL_NEGLIGIBLE = 0.5
"""A correction's χ². All later ones sum to a third of its size, so they move no estimate by 0.25 standard errors."""
MOST_LEVELS = 6
SHAPE, SHAPE_PILOT = 0.003, 2**11
"""The χ², for each point of a snapshot, by which halving the step may change the means; and the paths that show it."""
SYSTEM, SYSTEMS, SYSTEM_REPEATS = 64, (512, 2048), 2
"""Particles that interact fluctuate together. That is measured on small populations: their size, the fewest and the
most of them, and the runs from each one's start."""
SYSTEMS_PER_FEATURE = 16
ROBUST = 0.25
"""The share of the data's own covariance in a test, so that no single point far out can reject a model."""


def feature_loss(experiment: Experiment, series: Series, order: int) -> FeatureLoss:
    """Of what the experiment must match."""
    dynamics, pairs = experiment.dynamics, experiment.pairs
    d, matched, design = dynamics.frame.measured, experiment.matched(series), series.design
    linked = Sparsity.of(dynamics).linked[:d, :d] | bool(dynamics.frame.hidden)
    links = linked.tile(1 + pairs, 1 + pairs).triu(1).nonzero().tolist()
    given, firsts = d if pairs and not experiment.start.learned else 0, [design.starts[k] for k in design.origins]
    grown = [expected_weight(experiment, series, firsts[k], k) for k in matched if series.sizes and dynamics.growth]
    tapers, kind = [series.tapers[k] for k in matched if series.tapers], partial(Features, domain=series.domain)
    return FeatureLoss(experiment.targets(series), order, given, tapers, [*map(tuple, links)], series.same, grown, kind)


def expected_weight(experiment: Experiment, series: Series, first: int, last: int) -> float:
    """The mean weight in the `last` snapshot of particles that set out from the `first`, by the population's sizes."""
    equal = experiment.start.learned or isinstance(experiment.start, Several)
    return (
        (1.0 if equal else float(series.clouds[first].weight.double().mean()))
        * series.sizes[last]
        / series.sizes[first]
    )


@dataclass(frozen=True, eq=False)
class Correction:
    """What shorter steps add to the feature means, that estimate's covariance, and the finest grid used."""

    change: Tensor
    covariance: Tensor
    grid: Grid
    resolved: bool


@dataclass(frozen=True, eq=False)
class Forecast:
    """The model's feature means, and the whiteners of their difference from the data's: for a fit, and for a test."""

    means: Tensor
    white: Tensor
    robust: Tensor
    correction: Correction

    def chi2(self, loss: FeatureLoss) -> float:
        return float((self.white @ (self.means - loss.target)).square().sum())


@dataclass(frozen=True, eq=False)
class Ensemble:
    """At least `paths` paths, shared equally among as many of `starts` as that allows."""

    experiment: Experiment
    loss: FeatureLoss
    starts: Particles
    paths: int
    seed: Seed

    @classmethod
    def of(cls, experiment: Experiment, loss: FeatureLoss, paths: int, seed: Seed) -> Self:
        return cls(experiment, loss, experiment.pool(paths), paths, seed)

    @property
    def used(self) -> int:
        return min(self.starts.count, self.paths)

    @property
    def repeats(self) -> int:
        return math.ceil(self.paths / self.used)

    def _parts(self) -> list[Self]:
        """Each has noise of its own, however many threads there are."""
        experiment, paths = self.experiment, self.used * self.repeats
        whole = experiment.dynamics.interacts or experiment.repays_compiling(paths) or not self.starts.x.is_cpu
        if whole or paths * experiment.dynamics.frame.dim < LARGE:
            return [self]
        return [
            replace(
                self, starts=part, paths=part.count * self.repeats, seed=replace(self.seed, path=(*self.seed.path, k))
            )
            for k, part in enumerate(self.starts[: self.used].split(-(-self.used // PARTS)))
        ]

    def _chunks(self, theta: Tensor, together: int, share: int = 1) -> Iterator[Iterator[Particles]]:
        """They fit the cache if so many rows of θ are stepped `together`."""
        frame = self.experiment.dynamics.frame
        size = kernels.chunk_size(frame.dim * together, theta.device)
        size = max(size // share, min(size, SMALLEST_CHUNK))
        size *= JUMPING if together > 1 and theta.is_cpu and frame.jumps else 1
        if system := self.experiment.dynamics.system * self.repeats:
            size = max(size // system, 1) * system
        return self.experiment.chunks(theta, self.starts[: self.used], self.seed.on(theta.device), size, self.repeats)

    def _clouds(self, theta: Tensor) -> Iterator[list[Particles]]:
        """Small chunks, whose every feature is held at once."""
        return ([cloud.single() for cloud in clouds] for clouds in self._chunks(theta[None], 1, 4))

    def averages(self, theta: Tensor, together: int = 1) -> Tensor:
        """(B, size) -> the features' `sums` for each path, (3, B, K). `together` rows of θ are stepped at a time."""

        def total(job: tuple[Tensor, Ensemble]) -> Tensor:
            return sum(map(self.loss.sums, job[1]._chunks(job[0], together)), theta.new_zeros(()))

        groups = [theta] if self.experiment.propagator.all_at_once else theta.split(together)
        each = shared(total, product(groups, parts := self._parts()))
        sums = [sum(islice(each, len(parts)), theta.new_zeros(())) for _ in groups]
        return torch.cat(sums, 1) / (self.used * self.repeats)

    def means(self, theta: Tensor, together: int = 1) -> Tensor:
        """(B, size) -> (B, K). The number stepped `together` sets the noise too."""
        return means(self.averages(theta, together))

    def crossed_means(self, theta: Tensor, together: int) -> Tensor:
        """On the noise of `means`, with θ's first row standing in as in `Features.crossed_sums`: (2, 2, B, K)."""
        found = list[Tensor]()
        for rows in theta[1:].split(together - 1):
            total = sum(
                map(self.loss.crossed_sums, self._chunks(torch.cat([theta[:1], rows]), together)), theta.new_zeros(())
            )
            found.append(total[:, :, bool(found) :])
        return torch.cat(found, 2) / (self.starts[: self.used].weight.sum(dtype=torch.float64) * self.repeats)

    def covariances(self, theta: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Ω, of the means less the data's: with the data's part from the model, and from the data themselves.

        Then the means, if it took every path to find those.

        Each start's mean over its paths is an independent draw, so the spread of those counts both the sample of starts
        and the simulation, and it correlates the times. If the data's particles set out from these very starts, only
        the variance given a start is left. If they are the same particles from a learned law, the data's part
        correlates the times too.
        """
        loss, restarts = self.loss, isinstance(self.experiment.start, Previous)
        repeats, averages, pilot = max(self.repeats, 1 + restarts), None, self
        starts = self.starts[: min(self.used, max(COVARIANCE_PATHS // repeats, 2))]
        if interacts := self.experiment.dynamics.interacts:
            (pilot, starts), repeats = self._systems(), SYSTEM_REPEATS
        joint = interacts or (loss.same and not restarts)
        pilot = replace(pilot, starts=starts, paths=starts.count * repeats)
        if loss.weighs(next(replace(pilot, starts=starts[:SYSTEM], paths=SYSTEM * repeats)._clouds(theta))):
            averages = self.averages(theta[None])[:, 0]

        def spreads(part: Ensemble) -> tuple[Covariance, Covariance]:
            dtype = torch.float64 if interacts else loss.precision  # A system's are subtracted from each other.
            per_start, per_path = Covariance(dtype=dtype), Covariance(blocks=[] if joint else loss.sizes, dtype=dtype)
            for clouds in part._clouds(theta):
                both = [loss.values(clouds)] * 2 if averages is None else loss.influences(clouds, averages)
                if interacts:  # A system stands for a path.
                    both = [each.unflatten(1, (-1, SYSTEM)).sum(2) / SYSTEM**0.5 for each in both]
                per_start.add(centres := (each := both[0].unflatten(1, (repeats, -1))).mean(1))
                per_path.add((each - centres[:, None]).flatten(1) if restarts else both[1])
            return per_start, per_path

        per_start, per_path = reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), shared(spreads, pilot._parts()))
        given = per_path.scatter / per_path.count - (0 if restarts else per_start.scatter / per_start.count)
        given = given * repeats / (repeats - 1 or 1)
        between, weighted = per_start.value, averages is not None
        whole = starts.count == self.used and not interacts
        found = means(averages) if averages is not None else per_start.mean if whole else None
        if interacts:  # As if each start had been repeated as often as in the forecast.
            variances, axes = torch.linalg.eigh(between - given * (1 / repeats - 1 / self.repeats))
            between = (axes * variances.clamp(min=0)) @ axes.T
        from_starts = self._by_origin(between) / self.used
        own = from_starts + loss.data_covariance
        if restarts:
            share = self.starts.count / self.used
            return loss.sampling_covariance(given * (1 + share / self.repeats) + between * (share - 1)), own, found
        spread = per_path.products / per_path.count if weighted and not interacts else per_path.value
        modelled = loss.sampling_covariance(spread, loss.same)
        modelled = (
            from_starts + (modelled if loss.uneven is None else loss.uneven @ modelled @ loss.uneven.T) + loss.census
        )
        return modelled, modelled.lerp(own, 0.5) if interacts else own, found

    def _systems(self) -> tuple[Self, Particles]:
        """The same, in small populations; and their starts, which are drawn at random."""
        count = min(max(SYSTEMS_PER_FEATURE * len(self.loss.target), SYSTEMS[0]), SYSTEMS[1]) * SYSTEM
        experiment, device = self.experiment, self.loss.target.device
        chosen = torch.randint(self.used, (count,), generator=self.seed.of(Stream.SYSTEMS).on(device), device=device)
        small = replace(experiment, dynamics=experiment.dynamics.in_systems(SYSTEM))
        return replace(self, experiment=small), self.starts[chosen]

    def _by_origin(self, covariance: Tensor) -> Tensor:
        """Of the means over the starts, times their number. Populations with starts of their own are independent."""
        if not isinstance(start := self.experiment.start, Several):
            return covariance
        design = self.experiment.dynamics.frame.conditions
        sources = [
            origin
            for origin, parent in zip(design.origins, design.parents, strict=True)
            if start.learned or parent is not None
        ]
        origins = torch.tensor(sources, device=covariance.device)[self.loss.snapshot]
        return covariance * covariance.new_tensor(start.variances(self.used))[origins] * (origins == origins[:, None])

    def _both(self, grid: Grid, paths: int) -> list[Self]:
        return [replace(self, experiment=self.experiment.on(each), paths=paths) for each in grid.coupled()]

    def _coupled(self, theta: Tensor, grid: Grid, paths: int) -> Covariance:
        """Of what halving the step does to each path's features."""
        pilots = [*zip(*shared(lambda each: [*each._clouds(theta)], self._both(grid, paths)), strict=True)]

        def changes(half: int) -> Covariance:
            each = (self.loss.values(fine) - self.loss.values(coarse) for coarse, fine in pilots[half::2])
            return Covariance(each, dtype=self.loss.precision)

        return reduce(Covariance.__add__, shared(changes, range(min(len(pilots), 2))))

    def _whitened(self, covariance: Tensor, white: Tensor) -> Tensor:
        own, white = (each[None].to(self.loss.precision) for each in (covariance, white))
        return kernels.product(kernels.product(white, own), white.mT)[0]

    def _halving(self, theta: Tensor, grid: Grid, white: Tensor) -> tuple[Tensor, Tensor]:
        """What halving the step adds to the means, and that estimate's covariance.

        The two grids share their Brownian paths, so few paths suffice (multilevel Monte Carlo, after Giles 2008).
        """

        change = self._coupled(theta, grid, pilot := self.experiment.on(grid).afforded(LEVEL_PILOT, LEVEL_PILOT // 4))
        needed = float(self._whitened(change.value, white).trace().nan_to_num()) / (LEVEL_NOISE * len(white))
        if needed <= pilot:
            return change.mean, change.value / pilot
        paths = math.ceil(min(needed, self.paths / 8))
        coarse, fine = shared(lambda each: each.means(theta[None])[0], self._both(grid, paths))
        return fine - coarse, change.value / paths

    def _in_shape(self, theta: Tensor) -> Self:
        """On steps that are short enough for the features' covariance, which no correction of the means mends."""
        grid, white = self.experiment.grid, self.loss.white
        change = replace(self, seed=self.seed.of(Stream.STEP_ERROR))._coupled(theta, grid, SHAPE_PILOT)
        chance = self._whitened(change.value, white).trace() / change.count
        coarse = (white @ change.mean).square().sum() - 2 * chance > SHAPE * self.loss.unit
        return replace(self, experiment=self.experiment.on(grid.halved())) if coarse and not grid.fixed else self

    def correction(self, theta: Tensor, white: Tensor) -> Correction:
        """Halves the step until that changes nothing that `white` could detect."""
        total, omega, first = (
            torch.zeros_like(self.loss.target),
            torch.zeros_like(self.loss.data_covariance),
            self.experiment.grid,
        )
        levels = iter(range(MOST_LEVELS))

        def accurate(grid: Grid) -> bool:
            seed = self.seed.of(Stream.LEVELS, int(self.seed), next(levels))
            change, noise = replace(self, seed=seed)._halving(theta, grid, white)
            total.add_(change), omega.add_(noise)
            chance = self._whitened(noise, white)
            return bool((white @ change).square().sum() < LEVEL_NEGLIGIBLE + chance.trace() + 4 * chance.norm())

        grid, resolved = step_control(first, accurate, first.steps << (MOST_LEVELS - 1))
        return Correction(total, omega, grid if grid.fixed else grid.halved(), resolved)

    def forecast(self, theta: Tensor, misfit: float | None) -> Forecast:
        """The means with the step's error taken out. `misfit` is the χ² per degree of freedom of a model that is wrong.

        Without it, the model gives the data's covariance: better than the data do, and independently of their means.
        With it, the data's own is used, and less precision is needed.
        """
        counted = bool(self.experiment.dynamics.counted.all())  # Events are simulated one by one, with no step.
        base = self if misfit or counted else self._in_shape(theta)
        modelled, own, found = replace(base, experiment=base.experiment.exactly()).covariances(theta)
        if found is None:
            base, found = self, replace(self, experiment=self.experiment.exactly()).means(theta[None])[0]
        omega = own if misfit else modelled
        if counted:
            finer = Correction(0 * found, 0 * omega, self.experiment.grid, True)
        else:
            finer = base.correction(theta, any_whitener(omega) / (misfit or 1) ** 0.5)
        white = any_whitener(omega + finer.covariance)
        robust = white if misfit or self.loss.same else any_whitener(omega.lerp(own, ROBUST) + finer.covariance)
        return Forecast(found + finer.change, white, robust, finer)
