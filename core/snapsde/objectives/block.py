"""The sum over the pairings of some gaps, in which particles may be lost, missed or new."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from snapsde.data.series import Series
from snapsde.losses.assignment import best
from snapsde.losses.markov_chain import draws
from snapsde.losses.pairings import Beliefs, Links, bethe
from snapsde.objectives import neighbours
from snapsde.objectives.transition_density import CHUNK, Gaussians, TransitionDensity, Transitions

LEAST_LOST = 1e-3
"""The share of particles that go unpaired even with no turnover. So some pairing is always possible."""
SWEEPS = 12
"""Of the Markov chain, between the pairings that are kept. That is about as long as it remembers."""
BURN_IN = 12
DENSE = 4
"""With so many links for each point, they are summed by sparse products. With fewer, those could lose precision."""


class UnpairableError(Exception):
    """Too many links are plausible."""


def lost(turnover: Tensor) -> Tensor:
    """The share of the smaller snapshot that has no partner. As an angle, it has no boundary to handle."""
    return LEAST_LOST + (1 - 2 * LEAST_LOST) * turnover.sin() ** 2


def turnover_for(share: Tensor) -> Tensor:
    """The inverse of `lost`."""
    return ((share - LEAST_LOST) / (1 - 2 * LEAST_LOST)).clamp(0, 1).sqrt().asin()


class Block:
    """Some gaps. A particle is seen again with one chance, and newcomers appear as the population lies.

    Each gap's rows are the points at its start, and then any from the snapshot before that, with their chance of
    having been `missed`. Those have fixed `odds` of returning.
    """

    def __init__(
        self,
        series: Series,
        clouds: list[Tensor],
        densities: list[Tensor],
        numbers: Sequence[Tensor],
        gaps: list[tuple[int, int]],
        summed: bool,
    ) -> None:
        """Each cloud has its points' log `densities` and their `numbers` among all points."""
        self.sum: Callable[..., Beliefs] = bethe if summed else best
        sides = [*zip(*gaps, strict=True)]
        self.sizes = torch.tensor([[len(clouds[k]) for k in side] for side in sides])
        self.numbers = [torch.cat([numbers[k] for k in side]) for side in sides]
        self.gap_of, self.gap_before = map(torch.repeat_interleave, self.sizes)
        self.snapshots = torch.tensor(sides[0])[self.gap_of]
        z, self.ends = (torch.cat([clouds[k] for k in side]) for side in sides)
        t, later = (z.new_tensor([series.times[k] for k in side])[self.gap_of] for side in sides)
        ahead = torch.cat([neighbours.aligned(clouds[a], clouds[b], neighbours.periods(series)) for a, b in gaps])
        condition = torch.tensor([series.conditions[k] for k in sides[1]])[self.gap_of]
        self.transitions = Transitions.certain(z, t, later - t, ahead, condition)
        self.messages: Tensor | None = None
        self.drawn: Tensor | None = None
        self.last: dict[str, Tensor] = {}
        """From which the latest sum can be done again."""
        self.log_density = torch.cat([densities[k] for k in sides[1]])
        self.missed = torch.zeros_like(t)
        self.expect_back(0, t.new_zeros(()))

    @property
    def present(self) -> Tensor:
        return self.missed == 0

    def expect_back(self, chance: float, turnover: Tensor) -> None:
        """With that `chance` a missed particle returns, and other newcomers are so much the rarer."""
        back, newcomers = chance * self.missed, self.sizes[1] - self.sizes.amin(0) * (1 - lost(turnover))
        awaited = self.gap_of.bincount(self.missed)
        share = (awaited > 0) * chance * min(1, float(awaited.sum() / (newcomers @ (awaited > 0).double() + 1e-9)))
        self.rarer = (1 - share.double()).log()
        self.odds = back.logit() - (newcomers.log() + self.rarer)[self.gap_of]
        self.unreturned = float((1 - back).log().sum() + (self.sizes[1] * self.rarer + newcomers * share).sum())

    def each_gap(self) -> Iterator[tuple[slice, slice]]:
        starts, ends = (
            pairwise(accumulate(own.bincount().tolist(), initial=0)) for own in (self.gap_of, self.gap_before)
        )
        return ((slice(*a), slice(*b)) for a, b in zip(starts, ends, strict=True))

    def link(self, density: TransitionDensity, theta: Tensor) -> float:
        """Keeps the plausible links, and returns how many true ones may be missing."""
        ahead = density.at(theta, self.transitions)
        if not (ahead.mean.isfinite().all() and ahead.white.isfinite().all()):
            raise UnpairableError
        found = [(a, b, *neighbours.plausible(ahead[a], self.ends[b])) for a, b in self.each_gap()]
        rows = torch.cat([rows + a.start for a, _, rows, _, _ in found])
        columns = torch.cat([columns + b.start for _, b, _, columns, _ in found])
        self.links, self.messages, self.drawn = Links(rows, columns, (self.gap_of, self.gap_before)), None, None
        self.last = {}
        self.correct(density, theta)
        return float(torch.cat([hidden for *_, hidden in found])[self.present].sum())

    def correct(self, density: TransitionDensity, theta: Tensor) -> None:
        """The links' odds, for values near θ. A Gaussian's would draw particles away from a wall."""
        self.correction = density.beyond_gaussian(
            theta, self.transitions, self.links.rows, self.ends[self.links.columns]
        )

    def deviations(self, ahead: Gaussians, links: Links) -> Tensor:
        """Each link's, whitened: (links, d)."""
        parts = zip(
            *(ends.split(CHUNK // self.ends.shape[1] ** 2) for ends in (links.rows, links.columns)), strict=True
        )
        return torch.cat([ahead[rows].whitened(self.ends[columns]) for rows, columns in parts])

    @cached_property
    def _powers(self) -> Tensor:
        """Of each end y: 1, y and y yᵀ. Any quadratic of a link's step is a product with these."""
        y = self.ends
        return torch.column_stack([torch.ones(len(y)), y, (y[..., None] * y[:, None]).flatten(1)])

    def _squares(self, ahead: Gaussians) -> Tensor:
        """Of each link's deviation."""
        if ahead.domain.period.any() or len(self.links.rows) < DENSE * len(self.ends):
            return self.deviations(ahead, self.links).square().sum(1)
        pull = ((precision := ahead.white.mT @ ahead.white) @ ahead.mean[..., None])[..., 0]
        own = torch.column_stack([(pull * ahead.mean).sum(1), -2 * pull, precision.flatten(1)])
        return self.links.products(own, self._powers)

    def rates(self, turnover: Tensor) -> tuple[Tensor, Tensor]:
        """For each gap, the log likelihood with no links, and what a link multiplies it by apart from densities."""
        before, after = self.sizes.double()
        kept = before.minimum(after) * (1 - lost(turnover))
        unlinked = before * (1 - kept / before).log() + after * (after - kept).log() + kept - after
        return unlinked, (kept / (before - kept) / (after - kept)).log()

    def _weigh(self, ahead: Gaussians, turnover: Tensor) -> None:
        links, linked = self.links, self.rates(turnover)[1]
        rates = (linked - self.rarer)[self.gap_of].where(self.present, self.odds)
        heights = (ahead.log_height + rates)[links.rows] - self.log_density[links.columns]
        self.log_odds = heights + self.correction - self._squares(ahead) / 2

    def expect(self, ahead: Gaussians, turnover: Tensor) -> float:
        """The log likelihood. It sets each link's chance, and the transitions that those imply."""
        self._weigh(ahead, turnover)
        if not self.log_odds.isfinite().all():
            return math.nan
        beliefs = self.sum(self.links, self.log_odds, self.messages)
        self.messages = beliefs.messages
        self._believe(ahead, beliefs.chances)
        return beliefs.log_sum + float(self.rates(turnover)[0].sum() + self.log_density.sum()) + self.unreturned

    def expect_at(self, density: TransitionDensity, x: Tensor) -> float:
        warm = {} if self.messages is None else {"messages": self.messages}
        if not math.isnan(value := self.expect(density.at(x, self.transitions), x[-1])):
            self.last = {"x": x.clone(), **warm}
        return value

    def draw(self, ahead: Gaussians, turnover: Tensor, count: int, rng: np.random.Generator) -> None:
        """As `expect`, by so many pairings from a chain, which goes on from its last or else begins at the best."""
        self._weigh(ahead, turnover)
        links, none = self.links, len(self.log_odds)
        first = best(links, self.log_odds).chances.nonzero()[:, 0] if self.drawn is None else self.drawn[-1].long()
        self.drawn = draws(links, self.log_odds, first[first < none], BURN_IN + count, SWEEPS, rng)[BURN_IN:]
        self._believe(ahead, self.drawn.flatten().bincount(minlength=none + 1)[:none].double() / count)

    def _believe(self, ahead: Gaussians, chances: Tensor) -> None:
        self.chances, real = chances, chances > 1e-7
        links, chances = self.believed = self.links[real], chances[real]
        weight = links.by_row(chances)
        shares, d = chances / weight[links.rows], self.ends.shape[1]
        if ahead.domain.period.any() or len(links.rows) < DENSE * len(self.ends):
            steps = ahead.domain.nearest((self.ends[links.columns] - ahead.mean[links.rows]).T).T
            shift = links.by_row(shares[:, None] * steps)
            squares = torch.stack([links.by_row((shares * step)[:, None] * steps) for step in steps.T], 1)
            scatter = squares - shift[..., None] * shift[:, None]
        else:
            linked, mean, squares = torch.from_numpy(links.matrix(shares) @ self._powers.numpy()).split(
                [1, d, d * d], 1
            )
            shift, scatter = mean - linked * ahead.mean, squares.view(-1, d, d) - mean[..., None] * mean[:, None]
        self.transitions = replace(self.transitions, weight=weight, end=ahead.mean + shift, scatter=scatter)

    @property
    def kept(self) -> Tensor:
        """In each gap, how many of the points at its start are taken to be seen at its end."""
        return self.gap_of.bincount(self.transitions.weight * self.present)

    @torch.enable_grad()
    def slope(self, turnover: Tensor) -> Tensor:
        unlinked, linked = self.rates(at := turnover.detach().requires_grad_())
        return torch.autograd.grad(unlinked.sum() + linked @ self.kept, at)[0]

    def memory(self, turnover: Tensor, beliefs: Beliefs) -> float:
        """The log likelihood, over that of as many independent points from the same forecast."""
        before, kept = self.sizes[0], self.sizes.amin(0) * (1 - lost(turnover))
        gone = (1 - kept / before).log()
        odds = (self.log_odds + gone[self.gap_of][self.links.rows]).clamp(max=650).exp()
        # Each gap gains 1 from its equal counts alone.
        return beliefs.log_sum + float((before * gone + kept - 1).sum() - self.links.by_column(odds).log1p().sum())
