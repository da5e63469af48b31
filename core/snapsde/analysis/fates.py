"""Each cell's fate, by least-squares Monte Carlo (Longstaff and Schwartz, 2001).

Paths set out from some of the cells, and a regression of their ends on their starts serves all the cells.
"""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from snapsde.analysis.destinations import Chooser, Destinations
from snapsde.analysis.ensemble import Ensemble, scatter
from snapsde.analysis.regression import WIDTH, Regression, bernoulli, gaussian
from snapsde.data.particles import Particles
from snapsde.data.snapshots import Array
from snapsde.errors import InputError
from snapsde.results.prediction import LEAVES, LEFT, Z

DRAWS = 32
CELLS, MOST_CELLS = 2048, 8192
"""That paths set out from. Between the two, it is a tenth of those asked about. Each draw has half as many paths."""
PATHS, MOST_PATHS = 16, 4096
"""For each of them. Fewer cells get more."""
MOST_TIMES = 50
MODES = 8
"""A draw's fates differ from the estimate's by a linear function, and by so many of the regression's own."""
RARE = 0.01
"""Added to p(1 - p), since a draw can move a fate that the estimate holds to be certain."""
STOPS, WATCHED = 8, 1024
COMMITTED = 0.9


@dataclass(frozen=True, eq=False)
class Lineages:
    """Paths from some `cells`, which all set out at one time.

    Each has as many paths of the estimate, which lie in a row, and are seen as `clouds` (1, d, n) at later `times`.
    The `drawn` ends (1 + R, d, m) are of the cells at the places `tried`, on the same noise for each draw.
    """

    cells: Tensor
    times: list[float]
    clouds: list[Particles]
    tried: Tensor
    drawn: Particles

    def by_cell(self, values: Tensor) -> Tensor:
        """(paths, ...) -> (cells, paths of each, ...)."""
        return values.unflatten(0, (len(self.cells), -1))


@dataclass(frozen=True, eq=False)
class Fates:
    """Of the cells z (d, n) in the frame, each from its own time in `when` (n,) to `until`. Results are (n, K).

    With `descendants`, a path counts by its growth, so that a fate is a share of the cell's expected descendants.
    """

    ensemble: Ensemble
    z: Tensor
    when: Array
    until: float
    descendants: bool
    lineages: list[Lineages]
    destinations: Destinations

    @classmethod
    def of(
        cls,
        ensemble: Ensemble,
        z: Tensor,
        when: Array,
        until: float,
        choose: Chooser,
        descendants: bool,
        effort: float = 1,
    ) -> Self:
        """`effort` multiplies the number of paths."""
        if len(times := np.unique(when)) > MOST_TIMES:
            raise InputError(f"The cells have {len(times):,} times and the limit is {MOST_TIMES}. Choose some.")
        if times[-1] > until:
            raise InputError(f"Fates are sought at t = {until:g}, which is before the cells' own t = {times[-1]:g}.")
        usual = round(effort * min(max(CELLS, len(when) // 10), MOST_CELLS))
        chosen = np.random.default_rng(ensemble.seed).permutation(np.flatnonzero(when < until))[:usual]
        each = min(PATHS * usual // max(len(chosen), 1), MOST_PATHS) // 4 * 4
        steps, lineages = ensemble.steps(z, float(times[0]), until), []
        for t in np.unique(when[chosen]).tolist():
            cells = torch.tensor(chosen[when[chosen] == t])
            stops = [own for own in np.linspace(times[0], until, STOPS + 1).tolist() if own > t + 1e-9 * (until - t)]
            clouds = ensemble.alone.follow(steps, z[:, cells.repeat_interleave(each)], [t, *stops])
            tried = torch.arange(max(round(usual // 2 * len(cells) / len(chosen)), 2)) % len(cells)
            (drawn,) = ensemble.follow(steps, z[:, cells[tried]], [t, until])
            lineages.append(Lineages(cells, stops, clouds, tried, drawn))
        ends = torch.cat([*(own.clouds[-1].x[0] for own in lineages), z[:, torch.tensor(when == until)].float()], 1)
        found = cls(ensemble, z, when, until, descendants, lineages, choose(ends))
        for message in found.warnings:
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return found

    @cached_property
    def warnings(self) -> list[str]:
        ends = torch.cat(
            [*(own.clouds[-1].x[0] for own in self.lineages), self.z[:, torch.tensor(self.when == self.until)].float()],
            1,
        )
        reached, domain = self.destinations(ends).amax(0) > 0, self.ensemble.fit.dynamics.frame.domain
        found = [
            f"No path from these cells is in {name!r} at t = {self.until:g}, so its probability is 0."
            for name, own in zip(self.destinations.names, reached, strict=True)
            if not own
        ]
        left = self.ensemble.support.outside(domain.wrapped(ends))
        return found + [f"From these cells, {LEAVES.format(left, self.until)}"] * (left > LEFT)

    def _inputs(self, z: Tensor, when: Array) -> Tensor:
        """What a fate is regressed on, (n, d + 1). It changes fastest just before the end."""
        left = torch.tensor((self.until - when) / max(self.until - float(self.when.min()), 1e-300)).sqrt()
        return torch.cat([self.ensemble.fit.dynamics.frame.domain.wrapped(z).T, left[:, None]], 1).float()

    @cached_property
    def _cells(self) -> Tensor:
        """The places of those with paths."""
        return torch.cat([own.cells for own in self.lineages])

    def _regressed(self, values: Tensor) -> Tensor:
        """From the `_cells` to all, (n,)."""
        x, spread = self._inputs(self.z, self.when), values.std(0, correction=0).clamp(min=1e-9)
        found = Regression.of(x[self._cells], ((values - values.mean()) / spread)[:, None], gaussian, PATHS)
        return (found(x)[:, 0] * spread + values.mean()).clamp(values.min(), values.max())

    def _weights(self, cloud: Particles) -> Tensor:
        return cloud.weight if self.descendants else torch.ones_like(cloud.weight)

    @cached_property
    def _counted(self) -> tuple[Tensor, Tensor, Tensor]:
        """For the `_cells`: the share of their paths in each fate, its variance, and the paths' total weight.

        Each half is weighed against the other's mean, since its own would bias the ratio.
        """
        found = []
        for own in self.lineages:
            ends = own.clouds[-1]
            weights, shares = own.by_cell(self._weights(ends)[0]), own.by_cell(self.destinations(ends.x[0]))
            halves = weights.unflatten(1, (2, -1))
            weights = (
                (halves / halves.mean(2, keepdim=True).flip(1)).clamp(max=4 * weights.shape[1]).flatten(1)[..., None]
            )
            mean = (weights * shares).sum(1) / (total := weights.sum(1))
            pairs = (weights * (shares - mean[:, None])).unflatten(1, (-1, 2)).sum(2)
            found.append((mean, pairs.var(1) * pairs.shape[1] / total**2, total[:, 0]))
        mean, variance, total = map(torch.cat, zip(*found, strict=True))
        return mean, variance, total

    @cached_property
    def _regression(self) -> Regression:
        mean, _, total = self._counted
        return Regression.of(self._inputs(self.z, self.when)[self._cells], mean, bernoulli, total)

    @cached_property
    def _estimate(self) -> tuple[Tensor, Tensor]:
        """The probabilities, and the variance that simulating leaves in arcsin √p, which is about the same for any p.

        A cell's own paths count as far as they scatter about the regression by more than chance.
        """
        found, ended = torch.zeros(len(self.when), len(self.destinations.names)), torch.tensor(self.when == self.until)
        variance = torch.zeros_like(found)
        if self.lineages:
            (mean, noise, total), cells = self._counted, self._cells
            found = self._regression(self._inputs(self.z, self.when)).sigmoid()
            scale = _slope(found[cells]).square().mean(0)
            noise = noise.mean(0) / scale + 1 / total.mean() ** 2
            excess = ((mean - found[cells]).square().mean(0) / scale - noise).clamp(min=0)
            found[cells] = found[cells].lerp(mean, trust := excess / (excess + noise))
            variance += excess + noise * min(1, 4 * MODES / len(cells))
            variance[cells] -= trust * excess
            found *= mean.any(0)
            if (mean.sum(1) - 1).abs().max() < 1e-4:
                found /= found.sum(1, keepdim=True)
        if ended.any():
            found[ended], variance[ended] = self.destinations(self.z[:, ended]), 0
        return found, variance

    @property
    def probabilities(self) -> Tensor:
        return self._estimate[0]

    @cached_property
    def _changes(self) -> tuple[Tensor, Tensor]:
        """Each draw's change in arcsin √p is the product of some modes (n, M) and its own weights on them (R, M, K)."""
        p, rows = self.probabilities, len(self.ensemble.thetas) - 1
        if not self.lineages:
            return torch.zeros(len(p), 1), torch.zeros(rows, 1, p.shape[1])
        cells, misfits = torch.cat([own.cells[own.tried] for own in self.lineages]), []
        for own in self.lineages:
            weights = self._weights(own.drawn) / own.by_cell(self._weights(own.clouds[-1])[0]).mean(1)[own.tried]
            weights = weights / weights.mean(1, keepdim=True)
            misfits.append(weights[..., None] * (self.destinations(own.drawn.x) - p[own.cells[own.tried]]))
        changes, slopes = (misfit := torch.cat(misfits, 1))[1:] - misfit[0], _slope(p[cells])
        features, weight = self._regression.features(self._inputs(self.z, self.when)).double(), slopes.mean(1).double()
        features -= weight @ features[cells] / weight.sum()
        units, inputs = features.tensor_split([WIDTH], 1)
        axes = torch.linalg.svd(units[cells] * weight[:, None].sqrt(), full_matrices=False).Vh[:MODES]
        modes = torch.nn.functional.pad(torch.cat([inputs, units @ axes.T], 1), (1, 0), value=1)
        modes *= torch.tensor(self.when < self.until)[:, None]
        gram = torch.einsum("nk,na,nb->kab", slopes.double().square(), modes[cells], modes[cells])
        pulls = torch.einsum("nk,na,rnk->kar", slopes.double(), modes[cells], changes.double())
        return modes.float(), (torch.linalg.pinv(gram, rtol=1e-5, hermitian=True) @ pulls).permute(2, 1, 0).float()

    def drawn(self, cells: Tensor) -> Tensor:
        """Those cells' probabilities for the estimate and each draw, (1 + R, n, K)."""
        (modes, weights), p = self._changes, self.probabilities[cells]
        return torch.cat([p[None], _moved(p, modes[cells] @ weights)])

    @cached_property
    def interval(self) -> tuple[Tensor, Tensor]:
        """At 95%. It is NaN if the fit has no errors."""
        (modes, weights), (p, variance) = self._changes, self._estimate
        covariance = torch.einsum("rak,rbk->kab", weights, weights) / len(weights)
        reach = Z * (((modes @ covariance) * modes).sum(2).T.clamp(min=0) + variance).sqrt()
        return _moved(p, -reach).minimum(p), _moved(p, reach).maximum(p)

    @cached_property
    def growth(self) -> Tensor:
        """Each cell's expected descendants, as a share of those of all the cells at its time, (n,)."""
        found = torch.ones(len(self.when))
        if self.ensemble.fit.dynamics.growth and self.descendants and self.lineages:
            means = torch.cat([own.by_cell(own.clouds[-1].weight[0]).mean(1) for own in self.lineages])
            found = self._regressed(means.log()).exp().where(torch.tensor(self.when < self.until), 1)
        group = torch.tensor(np.unique(self.when, return_inverse=True)[1])
        return found / group.bincount(found)[group]

    def shares(self, t: float) -> tuple[Tensor, Tensor]:
        """Of each fate in what the cells of that time become, with its standard error."""
        cells = torch.tensor(np.flatnonzero(self.when == t))
        some = cells[:: 1 + len(cells) // MOST_CELLS]
        each = self.growth[some] @ self.drawn(some) / self.growth[some].sum()
        return self.growth[cells] @ self.probabilities[cells], scatter(each)

    @cached_property
    def commitment(self) -> Tensor:
        """The mean time until one fate is more than `COMMITTED` likely, or else until the end, (n,)."""
        if not self.lineages:
            return torch.zeros(len(self.when))
        paths = [
            torch.arange(0, own.clouds[0].count, 1 + own.clouds[0].count * len(self.lineages) // WATCHED)
            for own in self.lineages
        ]
        inputs, ends, weights = [], [], []
        for own, some in zip(self.lineages, paths, strict=True):
            for t, cloud in zip(own.times[:-1], own.clouds, strict=False):
                inputs.append(
                    self._inputs(cloud.x[0, :, some], np.full(len(some), t)).nan_to_num(0, 0, 0).clamp(-30, 30)
                )
                ends.append(self.destinations(own.clouds[-1].x[0, :, some]))
                gain = (self._weights(own.clouds[-1]) / self._weights(cloud))[0, some]
                weights.append(gain / gain.mean())
        later = Regression.of(torch.cat(inputs), torch.cat(ends), bernoulli, torch.cat(weights)) if inputs else None
        found = []
        for own in self.lineages:
            first = self.probabilities[own.cells].repeat_interleave(own.clouds[0].count // len(own.cells), 0)
            sure = [_sureness(first)]
            for t, cloud in zip(own.times[:-1], own.clouds, strict=False):
                assert later
                sure.append(_sureness(later(self._inputs(cloud.x[0], np.full(cloud.count, t))).sigmoid().nan_to_num()))
            waited, undecided = 0 * sure[0], sure[0] < COMMITTED
            gaps = np.diff([self.when[own.cells[0]], *own.times]).tolist()
            for gap, (a, b) in zip(gaps, pairwise([*sure, 0 * sure[0] + 1]), strict=True):
                waited += gap * undecided * ((COMMITTED - a) / (b - a)).where(b >= COMMITTED, 1).nan_to_num()
                undecided &= b < COMMITTED
            found.append(own.by_cell(waited).mean(1))
        remaining = torch.tensor(self.until - self.when).float()
        return self._regressed(torch.cat(found)).minimum(remaining) * (_sureness(self.probabilities) < COMMITTED)

    def slopes(self) -> Tensor:
        """Of each fate by each coordinate, among cells of the same time: (1 + R, d, K), in the frame."""
        cells = torch.tensor(np.flatnonzero(self.when < self.until))
        cells = cells[:: 1 + len(cells) // MOST_CELLS]
        x = self.z[:, cells].T.clone()
        for t in np.unique(when := self.when[cells.numpy()]):
            x[when == t] -= x[when == t].mean(0)
        return torch.linalg.pinv(x, rtol=1e-3) @ self.drawn(cells).double()


def _sureness(p: Tensor) -> Tensor:
    """The probability of the likeliest fate, or of being in none."""
    return p.amax(1).maximum(1 - p.sum(1))


def _slope(p: Tensor) -> Tensor:
    """Of p, by arcsin √p."""
    return 2 * (p * (1 - p) + RARE).sqrt()


def _moved(p: Tensor, change: Tensor) -> Tensor:
    """By that change in arcsin √p."""
    return (p.clamp(0, 1).sqrt().asin() + change).clamp(0, math.pi / 2).sin().square()
