"""Multiple shooting: each snapshot is carried to the next, so that no error in the field builds up over the record.

Snapshots that are noisy or truncated cannot be carried. One leg then leads from a learned law through them all.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.kernels import product
from snapsde._accel.threads import shared, whole_jobs
from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.losses.features import SIZE_ERROR, FeatureLoss, Features, means
from snapsde.losses.rich import RichFeatures
from snapsde.model.dynamics import Dynamics
from snapsde.objectives.adjoint import jacobians
from snapsde.objectives.ensemble import expected_weight
from snapsde.objectives.replicates import of_snapshot
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.initial import Empirical
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid, step_control

GROUPS = 4
"""Of paths, whose Jacobians' scatter measures the noise of their mean."""
CHUNK = {"cpu": 2**12, "cuda": 2**18}
FLOOR, COMMON_FLOOR = 2e-3, 1e-2
"""Added to each feature's variance, as shares of it and of the median one. A sample cannot tell any less."""
JACOBIAN_VALUES = 800
"""Rows × coordinates of a path in the Jacobian's simulation. If it has more, there are fewer paths."""
CACHED = 2**18
"""Of all its paths together. More are simulated a group at a time."""
PILOT_PATHS, MOST_STEPS = 512, 64
"""Steps are those of one gap."""
LARGE_OFFSET = 1.0
"""The χ² for each feature, above which a step is too long to be corrected for."""
LEVEL_PATHS = 2048
"""For the error of a step; or a quarter of the starts, if that is more."""


@dataclass(frozen=True)
class Fidelity:
    """In each leg: the most `starts`, the fewest `paths` from them all, and the paths of the `jacobian`.

    Step control has that `tolerance`, and begins with so many `steps` in each gap.
    """

    starts: int
    paths: int
    jacobian: int
    tolerance: float
    steps: int = 2


@dataclass(frozen=True, eq=False)
class Leg:
    """An experiment from snapshot `first`, and the features of the snapshots that are to be `matched`."""

    experiment: Experiment
    loss: FeatureLoss
    first: int
    matched: list[int]
    targets: list[Particles]
    offset: Tensor | float = 0.0
    """What shorter steps would add to the means."""
    offset_covariance: Tensor | float = 0.0

    @property
    def stream(self) -> int:
        """Its own, among the legs' random numbers."""
        return max(self.matched[0] - 1, 0)


@dataclass(frozen=True, eq=False)
class Shot:
    """A leg's snapshots, in which each start has so many `copies` side by side, and their features' `averages`."""

    clouds: list[Particles]
    copies: int
    averages: Tensor


@dataclass(frozen=True, eq=False)
class Shooting:
    legs: tuple[Leg, ...]
    series: Series
    seed: Seed
    fidelity: Fidelity

    @classmethod
    def of(cls, whole: Experiment, series: Series, order: int, seed: Seed, fidelity: Fidelity) -> Self:
        """For the `whole` experiment's model, start and steps."""
        dynamics, d, legs = whole.dynamics, len(series.clouds[0].x), []
        start, design = (
            whole.start.at(whole.start.after(dynamics.frame.scale.new_zeros(0)), anchored=True),
            series.design,
        )
        whole = replace(whole, start=start, propagator=Paths(whole.propagator.wall, antithetic=True, mean_field=True))
        kind, count = partial(RichFeatures, next(iter(dynamics.priors)).basis, series.domain), len(whole.times)
        pairs = [(i, d + j) for j in range(d) for i in range(d + j)] if whole.pairs else None
        every, given = (
            [*zip(whole.matched(series), whole.targets(series), strict=True)],
            d * (whole.pairs and not start.learned),
        )
        for j, (first, _) in enumerate(series.gaps[: 1 if start.learned else None]):
            experiment, own = whole, every if start.learned else every[j : j + 1]
            matched, targets = [k for k, _ in own], [cloud for _, cloud in own]
            if not start.learned:
                routes = tuple(replace(way, start=0) for way in whole.grid.routes[j : j + 1])
                grid = Grid(
                    (series.times[first], whole.times[j]), whole.grid.counts[j : j + 1], whole.grid.fixed, 1, routes
                )
                experiment = replace(whole, start=Empirical(series.times[first], series.clouds[first]), grid=grid)
            firsts = {k: design.starts[design.origins[k]] if start.learned else first for k in matched}
            grown = [
                expected_weight(experiment, series, firsts[k], k) for k in matched if series.sizes and dynamics.growth
            ]
            tapers = [series.tapers[k] for k in matched if series.tapers]
            loss = FeatureLoss(targets, order, given, tapers, pairs, series.same, grown, kind, count)
            legs.append(Leg(experiment, loss, first, matched, targets))
        return cls(tuple(legs), series, seed, fidelity)

    @property
    def matched(self) -> list[int]:
        return [k for leg in self.legs for k in leg.matched]

    @property
    def features(self) -> list[Features]:
        return [phi for leg in self.legs for phi in leg.loss.features]

    @property
    def blocks(self) -> list[slice]:
        """Each leg's part of the residual."""
        return [slice(*ends) for ends in pairwise(accumulate((len(leg.loss.target) for leg in self.legs), initial=0))]

    @property
    def dynamics(self) -> Dynamics:
        return self.legs[0].experiment.dynamics

    @property
    def steps(self) -> int:
        return sum(leg.experiment.grid.steps for leg in self.legs)

    @cached_property
    def plain(self) -> Tensor:
        """1 for each feature, and 0 for each size."""
        return torch.cat([~leg.loss.counted for leg in self.legs]).double()

    @property
    def unbiased(self) -> float:
        """The inverse of a sample's covariance is too large, unless it is multiplied by this (Hartlap et al., 2007)."""
        counts = [count for leg in self.legs for count in leg.loss.counts]
        shares = [(phi.size, max(1 - (phi.size + 2) / n, 0.2)) for phi, n in zip(self.features, counts, strict=True)]
        return sum(size * share for size, share in shares) / sum(size for size, _ in shares)

    def of_model(self, dynamics: Dynamics) -> Self:
        """Another model, on the same features, steps and noise."""
        legs = (replace(leg, experiment=replace(leg.experiment, dynamics=dynamics)) for leg in self.legs)
        return replace(self, legs=(*legs,))

    def corrected(self, theta: Tensor, whites: Sequence[Tensor]) -> Self:
        """With each leg's `offset` at θ, from halved steps on the same Brownian paths. Their error is of second order.

        A leg's steps are shortened until that is not large beside the errors that its `whites` stand for.
        """

        def one(job: tuple[Leg, Tensor]) -> Leg:
            (leg, white), found = job, list[Leg]()
            paths = max(LEVEL_PATHS, min(self.fidelity.starts, self.series.clouds[leg.first].count) // 4)

            def accurate(grid: Grid) -> bool:
                legs = (replace(leg, experiment=leg.experiment.on(each)) for each in grid.coupled())
                coarse, fine = (self._shot(each, theta, paths // 2, paths) for each in legs)
                change = 4 / 3 * (means(fine.averages) - means(coarse.averages)).nan_to_num()
                before, after = (_by_start(leg, shot) for shot in (coarse, fine))
                chance = (4 / 3) ** 2 * _products(after - before, after - before).nan_to_num() / after.shape[1]
                found.append(replace(leg, experiment=leg.experiment.on(grid), offset=change, offset_covariance=chance))
                return bool(
                    (white @ change).square().sum() < LARGE_OFFSET * len(white) + (white @ chance * white).sum()
                )

            step_control(grid := leg.experiment.grid, accurate, MOST_STEPS * len(grid.counts))
            return found[-1] if found else leg

        return replace(self, legs=(*shared(one, zip(self.legs, whites, strict=True)),))

    def resolved(self, theta: Tensor, afresh: bool = False) -> Self:
        """With steps that suit θ: no longer than now, unless they are chosen `afresh`. Itself, if none changes."""

        def one(leg: Leg) -> Leg:
            grid = leg.experiment.grid
            if afresh and not grid.fixed:
                grid = replace(grid, counts=tuple(self.fidelity.steps * bool(count) for count in grid.counts))
            most = MOST_STEPS * len(grid.counts)
            experiment = leg.experiment.on(grid).resolved(theta, self.fidelity.tolerance, PILOT_PATHS, most)
            same = experiment.grid == leg.experiment.grid
            return leg if same else Leg(experiment, leg.loss, leg.first, leg.matched, leg.targets)

        legs = (*shared(one, self.legs),)
        return self if legs == self.legs else replace(self, legs=legs)

    def _starts(self, leg: Leg, most: int, paths: int, multiple: int = 1, turn: int = 0) -> tuple[Particles, int]:
        """So many, each repeated for as many antithetic pairs as make up the `paths`; and those copies."""
        pool = leg.experiment.pool(max(paths // 2, multiple))
        used = max(min(pool.count, most) // multiple, 1) * multiple
        copies = 2 * max(math.ceil(paths / (2 * used) - 0.25), 1 + (self.series.same and multiple == 1))
        places = torch.arange(turn * used, (turn + 1) * used, device=pool.x.device).repeat_interleave(copies)
        return pool[places % pool.count], copies

    def _shot(self, leg: Leg, theta: Tensor, most: int, paths: int) -> Shot:
        starts, copies = self._starts(leg, most, paths)
        rng = self.seed.of(Stream.FORECAST, leg.stream).on(theta.device)
        chunks = leg.experiment.chunks(theta[None], starts, rng, CHUNK[theta.device.type])
        parts = [[cloud.single() for cloud in clouds] for clouds in chunks]
        averages = sum(map(leg.loss.sums, parts), theta.new_zeros(())) / starts.count
        return Shot([*map(Particles.joined, zip(*parts, strict=True))], copies, averages)

    def shoot(self, theta: Tensor) -> list[Shot]:
        return [*shared(lambda leg: self._shot(leg, theta, self.fidelity.starts, self.fidelity.paths), self.legs)]

    def residual(self, shots: Sequence[Shot]) -> Tensor:
        each = zip(self.legs, shots, strict=True)
        return torch.cat([means(shot.averages) + leg.offset - leg.loss.target for leg, shot in each])

    def jacobians(self, theta: Tensor, directions: Tensor, groups: int = GROUPS, turn: int = 0) -> list[Tensor]:
        """Of each leg, as `adjoint.jacobians`. Each `turn` takes other starts and other noise."""
        d = len(self.series.clouds[0].x)
        values = d * (1 + max(directions.shape[1], d))
        paths = self.fidelity.jacobian * min(values, JACOBIAN_VALUES) // values
        runs = GROUPS if theta.is_cpu and paths * values > CACHED else 1

        def one(job: tuple[int, int]) -> Tensor:
            leg, run = self.legs[job[0]], job[1]
            rng = self.seed.of(Stream.LOW_FIDELITY, leg.stream, turn * runs + run).on(theta.device)
            starts = self._starts(leg, paths // 2, paths, GROUPS, turn)[0]
            own = [*starts.split(starts.count // runs)][run]
            return jacobians(leg.experiment, leg.loss, theta, directions, own, -(groups // -runs), rng)

        with whole_jobs() if runs > 1 else nullcontext():
            parts = [*shared(one, ((k, run) for k in range(len(self.legs)) for run in range(runs)))]
        each = (torch.cat(parts[k : k + runs]) for k in range(0, len(parts), runs))
        return [own if len(own) == groups else own.mean(0, keepdim=True) for own in each]

    def covariance(self, shots: Sequence[Shot], batches: bool = True) -> Tensor:
        """Ω, of the residual. A fresh snapshot ends one leg and starts the next, so it correlates the two.
        So does a start that legs share.

        With `batches`, it also has the scatter of any replicates in each snapshot.
        """
        blocks, like = self.blocks, shots[0].averages
        omega = like.new_zeros(blocks[-1].stop, blocks[-1].stop)
        ending, leaving = {leg.matched[-1]: j for j, leg in enumerate(self.legs)}, dict[int, list[tuple[int, Tensor]]]()
        for j, (own, by_start) in enumerate(shared(partial(self._covariance, shots), range(len(blocks)))):
            omega[blocks[j], blocks[j]] += own + (leg := self.legs[j]).offset_covariance
            if by_start is None:
                continue
            used, census = by_start.shape[1], SIZE_ERROR**2 * bool(leg.loss.grown)
            related = [(i, _products(other, by_start) / used, census) for i, other in leaving.get(leg.first, ())]
            if (i := ending.get(leg.first)) is not None:
                ends, n = self.target_influences(i, used), self.series.clouds[leg.first].count
                omega[blocks[i], blocks[i]] += _products(ends, ends) / n
                related.append((i, -_products(ends, by_start) / n, -census))
            for i, between, sizes in related:
                between[-1, -1] += sizes
                omega[blocks[i], blocks[j]], omega[blocks[j], blocks[i]] = between, between.T
            leaving.setdefault(leg.first, []).append((j, by_start))
        for pulls in self._pulls(shots) if batches else ():
            omega.addmm_(pulls.T, pulls)
        return omega

    def deviations(self, shots: Sequence[Shot]) -> Tensor | None:
        """Each replicate's pull on the residual, (groups, K), if there are any."""
        return torch.stack([*self._pulls(shots)]).sum(0) if self.series.groups else None

    def _pulls(self, shots: Sequence[Shot]) -> Iterator[Tensor]:
        """Through each snapshot in turn: as what is matched, and as what particles start from."""
        series, learned = self.series, self.legs[0].experiment.start.learned
        ends = [0, *accumulate(phi.size for phi in self.features)]
        for k, (cloud, groups) in enumerate(zip(series.clouds, series.groups, strict=False)):
            found = shots[0].averages.new_zeros(series.replicates, ends[-1])
            if k in self.matched:
                j = self.matched.index(k)
                found[:, ends[j] : ends[j + 1]] = -of_snapshot(series, self.features[j], cloud, groups)
            for leg, shot, block in zip(self.legs, shots, self.blocks, strict=True):
                if leg.first == k and not learned:
                    (phi,), (carried,) = leg.loss.features, shot.clouds
                    own = groups.repeat_interleave(shot.copies)[: carried.count]
                    found[:, block] = of_snapshot(series, phi, carried, own)
            yield found

    def floor(self, omega: Tensor) -> Tensor:
        return FLOOR * omega.diag() + COMMON_FLOOR * omega.diag().median()

    def _covariance(self, shots: Sequence[Shot], k: int) -> tuple[Tensor, Tensor | None]:
        """Leg k's own; and each start's pull on its means, if other legs may feel those starts too."""
        leg, shot, learned = self.legs[k], shots[k], self.legs[k].experiment.start.learned
        simulated, sampled = leg.loss.influences(shot.clouds, shot.averages)
        each, n = simulated.unflatten(1, (-1, shot.copies)), self.series.clouds[leg.first].count
        by_start, used = torch.stack(each.unbind(2)).mean(0), each.shape[1]
        starts = _products(by_start, by_start)
        if learned:  # The model knows the features' tails better than the data do, and how they correlate the times.
            modelled = leg.loss.sampling_covariance(_products(sampled, sampled), joint=self.series.same)
            own = modelled if self.series.same else (modelled + leg.loss.census).lerp(leg.loss.data_covariance, 0.5)
            return starts / used + own, None
        if self.series.same:  # Only the variance given a start is left, and what the starts that were not used add.
            pairs = (each[..., ::2] + each[..., 1::2]).flatten(1) / 2
            chance = (_products(pairs, pairs) - starts) / (shot.copies / 2 - 1)
            given = _products(simulated, simulated) - starts + chance
            return (given + chance) / n + starts * (1 / used - 1 / n), None
        last = all(other.first != leg.matched[-1] for other in self.legs)
        return starts / used + (leg.loss.data_covariance if last else leg.loss.census), by_start

    def target_influences(self, k: int, count: int) -> Tensor:
        """Of the first so many points of the snapshot that ends leg k."""
        (phi,), (cloud,) = self.legs[k].loss.features, self.legs[k].targets
        return phi.influences(cloud[:count], phi.sums(cloud[:count]) / count)[0]


def _by_start(leg: Leg, shot: Shot) -> Tensor:
    """Each start's pull on the means, (K, starts)."""
    return torch.stack(
        leg.loss.influences(shot.clouds, shot.averages)[0].unflatten(1, (-1, shot.copies)).unbind(2)
    ).mean(0)


def _products(a: Tensor, b: Tensor) -> Tensor:
    """The mean of the outer products of their columns."""
    return product(a[None], b.T[None])[0].double() / a.shape[1]
