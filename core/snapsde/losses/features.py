"""The distance between clouds' means of bounded features, weighted by the inverse of its sampling covariance."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from snapsde.losses.covariance import Covariance, weighted_covariance, whitener
from snapsde.losses.loss import Loss
from snapsde.model.frame import location
from snapsde.model.kernels import tanh

WIDTH = 1.3
"""Of the bounded map, in spreads. Wider, and the whitened features have heavy tails, which spoil the error bars and
the test; at this width, order 6 keeps 99% of the double well's Fisher information."""
RICH = (*((k, k) for k in range(12, 4, -1)), (6, 4), (4, 4), (6, 3), (4, 3), (6, 2), (4, 2))
"""Sets of features, richest first: (the highest order in one coordinate, the highest total order of a pair)."""
POINTS_PER_FEATURE = 8
"""With fewer, the features' covariance cannot be estimated."""
MAX_FEATURES = 1500
"""Over four snapshots or more. The weight matrix is this size squared."""
UTMOST_FEATURES = 2400
"""Over all snapshots, where that is what it takes to show the shape of each coordinate."""
BLUNT = 0.03
"""Added to the features' variances, as a share of their mean. It mutes the tails, which mislead far from the answer."""
COVARIANCE_POINTS = 200_000
CHUNK = 2**14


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

    If they are `weighted`, a cloud has one more row, which is each point's weight in the means.
    """

    def __init__(self, like: Tensor, room: Room, given: int = 0, weighted: bool = False) -> None:
        """They suit the snapshot `like` (d, n).

        None is of the first `given` coordinates alone, which no model can change.
        """
        self.weighted, like = weighted, like[:-1] if weighted else like
        d = len(like)
        centre, spread = location(like[:, :COVARIANCE_POINTS]).to(like)[..., None]
        self.centre, self.gain = centre, 1 / (WIDTH * spread.clamp(min=0.01))
        self.order, self.joint, chosen = room.richest(d)
        pairs = [
            (p * d + i, q * d + j)
            for p in range(self.joint)
            for q in range(self.joint - p - 1)
            for i, j in chosen
            if j >= given
        ]
        self.left, self.right = torch.tensor(pairs, dtype=torch.long, device=like.device).view(-1, 2).T
        self.factors = d * (self.joint - 1) * bool(pairs)
        self.kept = torch.arange(d * self.order, device=like.device).view(-1, d)[:, given:].flatten()
        self.size, self.products = len(self.kept) + len(pairs), self.left * self.factors + self.right
        self.coordinates = torch.stack([torch.cat([self.kept, side]) for side in (self.left, self.right)]) % d
        """(2, size): of each feature's two factors. They are the same for a polynomial alone."""

    def _singles(self, z: Tensor) -> Tensor:
        u = tanh((z[..., : len(self.centre), :] - self.centre) * self.gain)
        twice = 2 * u
        terms = [u, twice * u - 1]
        while len(terms) < self.order:
            terms.append((twice * terms[-1]).sub_(terms[-2]))
        return torch.cat(terms, -2)

    def __call__(self, z: Tensor) -> Tensor:
        """(..., d, n) -> (..., size, n). With weights, values whose plain mean varies as the weighted mean does."""
        singles = self._singles(z)
        values = torch.cat([singles[..., self.kept, :], singles[..., self.left, :] * singles[..., self.right, :]], -2)
        if not self.weighted:
            return values
        weight = z[..., -1:, :] / z[..., -1:, :].mean(-1, keepdim=True).clamp(min=1e-12)
        mean = (weight * values).mean(-1, keepdim=True)
        return mean + weight * (values - mean)

    def sums(self, z: Tensor) -> Tensor:
        """(..., d, n) -> (2, ..., size): the sum over points, and their weight. The products are never stored."""
        total = z.new_zeros((), dtype=torch.float64)
        for part in z.split(CHUNK if z.device.type == "cpu" else CHUNK * 16, -1):
            singles = self._singles(part)
            counted = singles * part[..., -1:, :] if self.weighted else singles
            products = (counted[..., : self.factors, :] @ singles[..., : self.factors, :].mT).flatten(-2)
            both = [counted.sum(-1).index_select(-1, self.kept), products.index_select(-1, self.products)]
            total = total + torch.cat(both, -1).double()
        if self.weighted:
            return torch.stack([total, z[..., -1:, :].sum(-1, dtype=torch.float64).expand_as(total)])
        return torch.stack([total, torch.full_like(total, z.shape[-1])])

    def crossed_sums(self, z: Tensor) -> Tensor:
        """(B, d, n) -> (2, 2, B, size), unweighted. Entry (i, j, b) has its left factor from cloud i b, and its right
        one from cloud j b. So the first cloud stands in for the others wherever an index is 0.
        """
        singles = self._singles(z)
        alone, factors = singles.sum(-1).index_select(1, self.kept), singles[:, : self.factors]
        same, crossed = factors @ factors.mT, factors @ factors[0].T
        parts = [(alone[:1], same[:1]), (alone, crossed.mT), (alone, crossed), (alone, same)]
        sums = [torch.cat([a, b.flatten(1).index_select(1, self.products)], 1).expand(len(z), -1) for a, b in parts]
        return torch.stack(sums).double().unflatten(0, (2, 2))


def means(sums: Tensor) -> Tensor:
    return sums[0] / sums[1].clamp(min=1e-12)


class FeatureLoss(Loss):
    """The features of some snapshots, end to end, with the data's means and those means' covariance.

    `given` and `weighted` are as for `Features`, `sample_weights` as for a task, and `linked` as for `Room`.
    `counts` are of independent points.
    """

    def __init__(
        self,
        data: Sequence[Tensor],
        order: int,
        given: int = 0,
        weighted: bool = False,
        sample_weights: Sequence[Tensor] = (),
        linked: Pairs | None = None,
    ) -> None:
        super().__init__(data)
        self.counts = [1 / float(heft.mean()) for heft in sample_weights] or [cloud.shape[1] for cloud in data]
        limits = MAX_FEATURES / max(len(data), 4), UTMOST_FEATURES / max(len(data), 2)
        self.features = [
            Features(
                cloud,
                Room(order, min(limits[0], most := n / POINTS_PER_FEATURE), min(limits[1], most), linked),
                given,
                weighted,
            )
            for cloud, n in zip(data, self.counts, strict=True)
        ]
        self.target = means(self.sums(data))
        self.snapshot = torch.cat(
            [torch.full((phi.size,), k, device=data[0].device) for k, phi in enumerate(self.features)]
        )
        spreads = [
            Covariance(map(phi, cloud[:, :COVARIANCE_POINTS].split(CHUNK, 1))).value
            for phi, cloud in zip(self.features, data, strict=True)
        ]
        self.data_covariance = self.sampling_covariance(torch.block_diag(*spreads))
        self.uneven: Tensor | None = None
        """Turns the covariance of so many equal points into that of the weighted ones, wherever those are heavy."""
        if sample_weights:
            each = zip(self.features, data, sample_weights, strict=True)
            actual = torch.block_diag(*(weighted_covariance(phi(z[:, : 8 * CHUNK]), heft) for phi, z, heft in each))
            white = whitener(self.data_covariance)
            shares, axes = torch.linalg.eigh(white @ actual @ white.T)
            self.uneven = self.data_covariance @ white.T @ (axes * shares.clamp(min=0).sqrt()) @ axes.T @ white
            self.data_covariance = actual
        self.white = whitener(self.data_covariance)
        self.unit = sum(self.counts) / len(data)

    def shifted(self, change: Tensor) -> Self:
        """The loss for a simulation whose means fall short by `change`."""
        loss = copy.copy(self)
        loss.target = self.target - change
        return loss

    def blunted(self, paths: float) -> Self:
        """The loss for a first, rough search on so many simulated paths."""
        loss, count = copy.copy(self), self.target.new_tensor(self.counts)[self.snapshot]
        spread = self.data_covariance * count
        spread = spread + BLUNT * spread.diag().mean() * torch.eye(len(spread)).to(spread)
        loss.white = whitener(spread * (1 / count + 1 / paths))
        return loss

    def sampling_covariance(self, spread: Tensor, visible: Tensor | float = 1, joint: bool = False) -> Tensor:
        """The covariance of the snapshots' means, if one particle's features have covariance `spread`.

        Each snapshot shows the share `visible` of some particles. If `joint`, they all have the same ones.
        """
        scale = (visible / spread.new_tensor(self.counts)).sqrt()[self.snapshot]
        return spread * scale.outer(scale) * (joint or self.snapshot == self.snapshot[:, None])

    def values(self, clouds: Iterable[Tensor]) -> Tensor:
        return torch.cat([phi(cloud) for phi, cloud in zip(self.features, clouds, strict=True)], -2)

    def sums(self, clouds: Iterable[Tensor]) -> Tensor:
        return torch.cat([phi.sums(cloud) for phi, cloud in zip(self.features, clouds, strict=True)], -1)

    def crossed_sums(self, clouds: Iterable[Tensor]) -> Tensor:
        return torch.cat([phi.crossed_sums(cloud) for phi, cloud in zip(self.features, clouds, strict=True)], -1)

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        """χ² under the data's covariance. The product of two independent halves is unbiased, unlike a square."""
        half = clouds[0].shape[1] // 2
        sums = self.sums(cloud[:, : 2 * half].unflatten(1, (2, half)).transpose(0, 1) for cloud in clouds)
        first, second = (means(sums) - self.target) @ self.white.T
        return first @ second
