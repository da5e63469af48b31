"""The distance between clouds' means of bounded features, weighted by the inverse of its sampling covariance."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.kernels import tanh
from snapsde._accel.threads import shared
from snapsde.data.domain import Domain
from snapsde.data.frame import location
from snapsde.data.particles import Particles
from snapsde.data.series import Taper
from snapsde.linalg import Covariance, any_whitener

WIDTH = 1.3
"""Of the bounded map, in spreads. Wider, and the whitened features have heavy tails, which spoil the error bars and
the test; at this width, order 6 keeps 99% of the double well's Fisher information."""
COUNT_WIDTH, COUNT_ORDERS = (4.0, 3.0), (1.5, 3.0, 6.0)
"""For counts, features must not tell a diffusion from the whole numbers that it stands for. So the map is wider, by so
many spreads and so many counts; and it has two orders, with one more above each of these spreads but the last."""
FLOOR_DEPTH, FLOOR_WIDTH, FLOOR_ORDER = 0.1, 4.0, 3
"""Where a tenth of a snapshot lies within this many spreads of a floor, its shape there is finer than a time step
shows. The map then has that width in spreads, and that order."""
RICH = (*((k, k) for k in range(12, 4, -1)), (6, 4), (4, 4), (6, 3), (4, 3), (6, 2), (4, 2))
"""Sets of features, richest first: (the highest order in one coordinate, the highest total order of a pair)."""
POINTS_PER_FEATURE = 8
"""With fewer, the features' covariance cannot be estimated."""
MAX_FEATURES = 1500
"""Over four snapshots or more. The weight matrix is this size squared."""
UTMOST_FEATURES = 2400
"""Over all snapshots, where that is what it takes to show the shape of each coordinate."""
RIDGE = 0.03
"""Added to the features' variances, as a share of their mean. It mutes the tails, which mislead far from the answer."""
COVARIANCE_POINTS = 200_000
MAGNIFIED = 5e4
"""The trace of the inverse of the features' correlations. Up to this, single precision errs by under 1% in any χ²."""
CHUNK, LEAST_CHUNK, PULL_CHUNK = 2**14, 2**8, 2**10
SLOPE_STEP = 3e-3
"""For a central difference in single precision, in widths of the bounded map."""
SIZE_ERROR = 0.05
"""Of each size of the population, as a share of it."""


Pairs = list[tuple[int, int]]


@dataclass(frozen=True)
class Room:
    """For one snapshot's features: the `highest` order, and how many there may be, `usually` and at the `utmost`.

    Where not all pairs of coordinates fit, the `linked` ones are kept. By default, all are linked.
    """

    highest: int
    usually: float
    utmost: float = 0
    linked: Pairs | None = None

    def richest(self, d: int) -> tuple[int, int, Pairs]:
        """The two orders, and the pairs."""
        every = list(combinations(range(d), 2))
        ladder: tuple[tuple[Sequence[tuple[int, int]], Pairs, float], ...] = (
            (RICH, every, self.usually),
            (((6, 2), (4, 2)), every, self.utmost * (len(every) <= self.usually)),
            (((6, 2), (4, 2)), every if self.linked is None else self.linked, self.utmost),
            (((3, 2), (2, 2)), every, self.usually),
            (((6, 1), (4, 1)), [], max(self.usually, self.utmost)),
        )
        for rungs, pairs, most in ladder:
            for order, joint in rungs:
                if order <= self.highest and d * order + len(pairs) * math.comb(joint, 2) <= most:
                    return order, joint, pairs
        return 2, 1, []


class Features:
    """Chebyshev polynomials of u = tanh((z - centre) / (WIDTH spread)), and products of pairs of them.

    In their means, a point counts by its own weight u, times the snapshot's `taper` f. An angle has the sines and
    cosines of multiples of 2 atan(g tan(θ/2)) instead, where g spreads a narrow cloud round the circle.
    """

    def __init__(
        self,
        like: Tensor,
        room: Room,
        given: int = 0,
        taper: Taper | None = None,
        counted: bool = False,
        domain: Domain | None = None,
    ) -> None:
        """They suit the snapshot `like` (d, n).

        None is of the first `given` coordinates alone, which no model can change. If the population is `counted`, the
        last is a constant.
        """
        self.taper, self.counted, d = taper, counted, len(like)
        like, none = like[:, :COVARIANCE_POINTS], like.new_zeros(d, 1)
        period, lattice = (_tiled(each, like) for each in ((domain.period, domain.lattice) if domain else (none, none)))
        self.angles, self.rates = period[:, 0].nonzero()[:, 0], 2 * math.pi / period[period > 0][:, None]
        like = like.index_copy(0, self.angles, _unwrapped(like[self.angles] * self.rates) / self.rates)
        centre, spread = location(like).to(like)[..., None]
        self.centre, self.spread, self.gain = centre, spread, 1 / (WIDTH * spread.clamp(min=0.01))
        self.order, self.joint, chosen = room.richest(d)
        orders = [self.order] * d
        for i in lattice[:, 0].nonzero()[:, 0].tolist():
            wide, unit = float(like[i].std()), float(lattice[i])
            if (more := sum(wide > least * unit for least in COUNT_ORDERS)) < len(COUNT_ORDERS):
                self.gain[i], orders[i] = 1 / (COUNT_WIDTH[0] * wide + COUNT_WIDTH[1] * unit), min(2 + more, self.order)
        floor = _tiled(domain.floor, like)[:, 0] if domain and len(like) == len(domain.floor) else none[:, 0] - math.inf
        for i in (floor.isfinite() & (lattice[:, 0] == 0)).nonzero()[:, 0].tolist():
            if (like[i] - floor[i] < FLOOR_DEPTH * (wide := float(like[i].std()))).float().mean() > 0.1:
                self.gain[i], orders[i] = 1 / (FLOOR_WIDTH * wide), min(FLOOR_ORDER, self.order)
        self.discrete = min(orders) < self.order
        pairs = [
            (p * d + i, q * d + j)
            for p in range(self.joint)
            for q in range(self.joint - p - 1)
            for i, j in chosen
            if j >= given and (p + q + 2 <= min(orders[i], orders[j]) or orders[i] == orders[j] == self.order)
        ]
        self.left, self.right = torch.tensor(pairs, dtype=torch.long, device=like.device).view(-1, 2).T
        self.factors = d * (self.joint - 1) * bool(pairs)
        kept = [p * d + i for p in range(self.order) for i in range(given, d) if p < orders[i]]
        self.kept = torch.tensor(kept, device=like.device)
        self.size, self.products = len(self.kept) + len(pairs) + counted, self.left * self.factors + self.right
        self.coordinates = torch.stack([torch.cat([self.kept, side]) for side in (self.left, self.right)]) % d
        """(2, size): of each feature's two factors. They are the same for a polynomial alone."""

    def _singles(self, z: Tensor) -> Tensor:
        u = tanh((z - self.centre) * self.gain)
        twice = 2 * u
        terms = [u, twice * u - 1]
        while len(terms) < self.order:
            terms.append((twice * terms[-1]).sub_(terms[-2]))
        if len(self.angles):
            half = (z.index_select(-2, self.angles) - self.centre[self.angles]) * self.rates / 2
            phase = 2 * (half.sin() * (2 * self.gain[self.angles] / self.rates).clamp(min=1)).atan2(half.cos())
            waves = (((p // 2 + 1) * phase + math.pi / 2 * (p % 2)).sin() for p in range(len(terms)))
            terms = [term.index_copy(-2, self.angles, wave) for term, wave in zip(terms, waves, strict=True)]
        return torch.cat(terms, -2)

    def offsets(self, z: Tensor) -> Tensor:
        """From the centre. An angle's is the sine of its own, which has no seam."""
        found = z - self.centre
        if len(self.angles):
            found = found.index_copy(
                -2, self.angles, (found.index_select(-2, self.angles) * self.rates).sin() / self.rates
            )
        return found

    def __call__(self, z: Tensor) -> Tensor:
        """(..., d, n) -> (..., size, n)."""
        return torch.cat([*self._parts(z), torch.ones_like(z[..., : int(self.counted), :])], -2)

    def summed_slopes(self, z: Tensor, causes: Tensor) -> Tensor:
        """Each one's derivative through its left factor, and through its right one, summed against the `causes`.

        (d, n) and (c, n) -> (2, size, c).
        """
        total = z.new_zeros(())
        for part, own in zip(z.split(PULL_CHUNK, 1), causes.split(PULL_CHUNK, 1), strict=True):
            singles, step = self._singles(part), SLOPE_STEP / self.gain
            rises = (self._singles(part + step) - self._singles(part - step)) / (2 * step).repeat(
                len(singles) // len(z), 1
            )
            (left, right), (by_left, by_right) = (
                [x.index_select(0, side) for side in (self.left, self.right)] for x in (singles, rises)
            )
            total = total + torch.cat([x @ own.T for x in (rises[self.kept], by_left.mul_(right), by_right.mul_(left))])
        first, second = total.tensor_split([len(self.kept) + len(self.left)])
        return torch.stack([first, torch.nn.functional.pad(second, (0, 0, len(self.kept), 0))])

    def _parts(self, z: Tensor) -> list[Tensor]:
        singles = self._singles(z)
        left, right = (singles.index_select(-2, side) for side in (self.left, self.right))
        return [singles.index_select(-2, self.kept), left * right]

    def _totals(self, z: Tensor, weight: Tensor | None) -> list[Tensor]:
        """Of each of the `_parts`. The products are never stored."""
        singles = self._singles(z)
        counted = singles if weight is None else singles * weight
        products = (counted[..., : self.factors, :] @ singles[..., : self.factors, :].mT).flatten(-2)
        return [counted.sum(-1).index_select(-1, self.kept), products.index_select(-1, self.products)]

    def weight(self, cloud: Particles) -> Tensor | None:
        """u f, as (..., 1, n), unless all points count alike."""
        if self.taper:
            return (cloud.weight * self.taper(cloud.x))[..., None, :]
        return None if cloud.log_weight is None else cloud.weight[..., None, :]

    def sums(self, cloud: Particles) -> Tensor:
        """(..., d, n) -> (3, ..., size): Σ u f φ, Σ u f and Σ u."""
        z, weight = cloud.x, self.weight(cloud)
        total, rows = z.new_zeros((), dtype=torch.float64), z.shape[:-2].numel()
        size = min(max(2 * CHUNK // rows, LEAST_CHUNK), CHUNK) if z.is_cpu else CHUNK * 16
        for k, part in enumerate(z.split(size, -1)):
            own = None if weight is None else weight[..., k * size : (k + 1) * size]
            totals = self._totals(part, own)
            if self.counted:
                totals.append((torch.ones_like(part[..., :1, :]) * (1 if own is None else own)).sum(-1))
            total = total + torch.cat(totals, -1).double()
        if weight is None:
            return torch.stack([total, *[torch.full_like(total, cloud.count)] * 2])
        masses = (each.sum(-1, dtype=torch.float64).expand_as(total) for each in (weight, cloud.weight[..., None, :]))
        return torch.stack([total, *masses])

    def crossed_sums(self, cloud: Particles) -> Tensor:
        """Of clouds (B, d, n) with the same weights: Σ u φ, as (2, 2, B, size).

        Entry (i, j, b) has its left factor from cloud i b, and its right one from cloud j b. So the first cloud stands
        in for the others wherever an index is 0.
        """
        singles = self._singles(cloud.x)
        counted = singles if cloud.log_weight is None else singles * cloud.weight
        alone, left, right = (
            counted.sum(-1).index_select(1, self.kept),
            *(x[:, : self.factors] for x in (counted, singles)),
        )
        same, crossed = left @ right.mT, left @ right[0].T
        parts = [(alone[:1], same[:1]), (alone, crossed.mT), (alone, crossed), (alone, same)]
        sums = [torch.cat([a, b.flatten(1).index_select(1, self.products)], 1).expand(len(alone), -1) for a, b in parts]
        return torch.stack(sums).double().unflatten(0, (2, 2))

    def influences(self, cloud: Particles, averages: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's pull (size, n) on the weighted means, given the `sums` of a whole sample over its count.

        The first's mean square is the variance that such a sample has, times its count. The second's is the variance
        that a sample of equal points from the same law would have.
        """
        mean, scale = means(averages)[:, None].to(cloud.x), averages[1:, 0].to(cloud.x).clamp(min=1e-12)
        factor = (self.taper(cloud.x) if self.taper else 1) / scale[0]
        deviations, weight = self(cloud.x) - mean, cloud.weight
        return deviations * (factor * weight), deviations * (factor * (weight * scale[1]).sqrt())


def _tiled(values: Tensor, like: Tensor) -> Tensor:
    """For each row of a cloud. Pairs have each coordinate twice."""
    return values.repeat(len(like) // len(values), 1).to(like)


def _unwrapped(phases: Tensor) -> Tensor:
    """Each row's, within half a turn of their mean direction."""
    middle = phases.sin().mean(1, keepdim=True).atan2(phases.cos().mean(1, keepdim=True))
    return middle + (phases - middle + math.pi) % (2 * math.pi) - math.pi


def means(sums: Tensor) -> Tensor:
    return sums[0] / sums[1].clamp(min=1e-12)


class FeatureLoss:
    """The features of some snapshots, end to end, with the data's means and those means' covariance.

    `given` and each of the `tapers` are as for `Features`, and `linked` as for `Room`. `counts` are of equal points.
    The snapshots may show the `same` particles. `grown` is the mean weight that simulated particles should have in
    each, if the population's sizes are known: their ratio to it is then the last feature. The features are of that
    `kind`, and there are as many as if there were so many `snapshots`.
    """

    on_device = True

    def __init__(
        self,
        data: Sequence[Particles],
        order: int,
        given: int = 0,
        tapers: Sequence[Taper] = (),
        linked: Pairs | None = None,
        same: bool = False,
        grown: Sequence[float] = (),
        kind: Callable[[Tensor, Room, int, Taper | None, bool], Features] = Features,
        snapshots: int = 0,
    ) -> None:
        self.same, self.counts, self.grown = same, [cloud.effective_count for cloud in data], grown
        usually, utmost = (
            MAX_FEATURES / max(snapshots or len(data), 4),
            UTMOST_FEATURES / max(snapshots or len(data), 2),
        )
        rooms = [
            Room(order, min(usually, most := n / POINTS_PER_FEATURE), min(utmost, most), linked) for n in self.counts
        ]
        self.features = [
            kind(cloud.resampled, room, given, taper, bool(grown))
            for cloud, room, taper in zip_longest(data, rooms, tapers)
        ]
        self.sizes, self.unit = [phi.size for phi in self.features], sum(self.counts) / len(data)
        self.target = means(torch.cat([*map(Features.sums, self.features, data)], -1))
        self.snapshot = torch.cat([torch.full((n,), k, device=self.target.device) for k, n in enumerate(self.sizes)])
        actual, equal = zip(*shared(lambda own: _covariances(*own), zip(self.features, data, strict=True)), strict=True)
        self.data_covariance = self.sampling_covariance(torch.block_diag(*equal))
        self.uneven: Tensor | None = None
        """Turns the covariance of so many equal points into that of the weighted ones, wherever those are heavy."""
        if any(cloud.log_weight is not None for cloud in data):
            equal_part, white = self.data_covariance, any_whitener(self.data_covariance)
            self.data_covariance = torch.block_diag(*actual)
            shares, axes = torch.linalg.eigh(white @ self.data_covariance @ white.T)
            self.uneven = equal_part @ white.T @ (axes * shares.clamp(min=0).sqrt()) @ axes.T @ white
        self.counted = torch.cat([torch.arange(n, device=self.target.device) == n - bool(grown) for n in self.sizes])
        self.census = SIZE_ERROR**2 * (self.counted.outer(self.counted).double() + self.counted.diag())
        """The covariance of the sizes, each over the first."""
        self.data_covariance = self.data_covariance + self.census
        self.white = any_whitener(self.data_covariance)
        magnified = self.white.square().sum(0) @ self.data_covariance.diag()
        single = len(self.white) == len(self.target) and magnified < MAGNIFIED and self.white.is_cpu
        self.precision = torch.float32 if single else torch.float64
        """In which the products of simulated features give their covariance well enough."""

    def shifted(self, change: Tensor) -> Self:
        """The loss for a simulation whose means fall short by `change`."""
        loss = copy.copy(self)
        loss.target = self.target - change
        return loss

    def regularised(self, paths: float) -> Self:
        """The loss for a first, rough search on so many simulated paths."""
        loss, count = copy.copy(self), self.target.new_tensor(self.counts)[self.snapshot]
        spread = self.data_covariance * count
        spread = spread + RIDGE * spread.diag()[~self.counted].mean() * torch.eye(len(spread)).to(spread)
        loss.white = any_whitener(spread * (1 / count + 1 / paths))
        return loss

    def sampling_covariance(self, spread: Tensor, joint: bool = False) -> Tensor:
        """Of the means, if one particle's features have covariance `spread`. If `joint`, the particles are shared."""
        scale = spread.new_tensor(self.counts).rsqrt()[self.snapshot]
        return spread * scale.outer(scale) * (joint or self.snapshot == self.snapshot[:, None])

    def weighs(self, clouds: Iterable[Particles]) -> bool:
        return any(phi.taper or cloud.log_weight is not None for phi, cloud in zip(self.features, clouds, strict=True))

    def values(self, clouds: Sequence[Particles]) -> Tensor:
        """(size, n), whose plain mean varies as the weighted mean does."""
        if not self.weighs(clouds):
            return torch.cat([phi(cloud.x) for phi, cloud in zip(self.features, clouds, strict=True)])
        sums = self.sums(clouds)
        return means(sums).float()[:, None] + self.influences(clouds, sums / clouds[0].count)[0]

    def influences(self, clouds: Iterable[Particles], averages: Tensor) -> list[Tensor]:
        """Of simulated particles."""
        found = []
        for k, (phi, cloud, own) in enumerate(zip(self.features, clouds, averages.split(self.sizes, 1), strict=True)):
            found.append(both := phi.influences(cloud, own))
            if self.grown:
                both[0][-1], both[1][-1] = (cloud.weight - own[0, -1]) / self.grown[k], 0
        return [*map(torch.cat, zip(*found, strict=True))]

    def sums(self, clouds: Iterable[Particles]) -> Tensor:
        """Of simulated particles."""
        found = []
        for k, (phi, cloud) in enumerate(zip(self.features, clouds, strict=True)):
            found.append(sums := phi.sums(cloud))
            if self.grown:
                sums[1, ..., -1] = cloud.count * self.grown[k]
        return torch.cat(found, -1)

    def crossed_sums(self, clouds: Iterable[Particles]) -> Tensor:
        return torch.cat([phi.crossed_sums(cloud) for phi, cloud in zip(self.features, clouds, strict=True)], -1)

    def between(self, simulate: Callable[[int], list[Particles]], rng: torch.Generator) -> Tensor:
        """χ² under the data's covariance. The product of two independent halves is unbiased, unlike a square."""
        half = (clouds := simulate(1))[0].count // 2
        halves = (cloud.map(lambda x: x[..., : 2 * half].unflatten(-1, (2, half)).movedim(-2, 0)) for cloud in clouds)
        first, second = (means(self.sums(halves)) - self.target) @ self.white.T
        return first @ second


def _covariances(phi: Features, cloud: Particles) -> tuple[Tensor, Tensor]:
    """Of a snapshot's means; and of one point's features, under the law that it stands for."""
    some = cloud[:COVARIANCE_POINTS]
    if not phi.taper and cloud.log_weight is None:
        spread = Covariance(phi(part.x) for part in some.split(CHUNK)).value
        return spread / cloud.count, spread
    actual, equal, averages = Covariance(), Covariance(), phi.sums(some) / some.count
    for part in some.split(CHUNK):
        for total, values in zip((actual, equal), phi.influences(part, averages), strict=True):
            total.add(values)
    return actual.value / cloud.count, equal.products / (some.count - 1)
