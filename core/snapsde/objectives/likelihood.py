"""The likelihood of snapshots whose pairing is known, or is not. Its variables x are θ and then the turnover."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from snapsde.data.series import Series
from snapsde.losses.assignment import best
from snapsde.losses.markov_chain import draws
from snapsde.losses.pairings import Beliefs, Links, bethe, likeliest
from snapsde.objectives import neighbours
from snapsde.objectives.filtering import Recalled, Sightings
from snapsde.objectives.transition_density import CHUNK, Gaussians, TransitionDensity, Transitions

BLOCK = 2048
"""Small snapshots are worked on together, up to about this many points."""
LEAST_LOST = 1e-3
"""The share of particles that go unpaired even with no turnover. So some pairing is always possible."""
HIDDEN = 2e-3
"""The share of true links that may lie beyond the neighbours that were looked at."""
NOISE = 1e-3
"""The error in the log likelihood, for each transition, that unsettled messages and links out of reach can leave."""
SWEEPS = 12
"""Of the Markov chain, between the pairings that are kept. That is about as long as it remembers."""
BURN_IN = 12
MOST_LINKS = 3 * 10**7
LAGS = 2
"""The moves that a filter recalls of a particle with no label. An error as large as a move leaves 5% to older ones."""


class UnpairableError(Exception):
    """Too many links are plausible."""


@dataclass(frozen=True, eq=False)
class Tracks:
    """Links between points, which are numbered through all the clouds, and the share of points that are seen again."""

    starts: Tensor
    ends: Tensor
    chances: Tensor
    linked: float


class Known:
    """Transitions that do not depend on the equation."""

    noise = 0.0
    """How far off a value may be."""

    def __init__(self, transitions: Transitions, previous: Tensor | None = None) -> None:
        """`previous` numbers the transition that led to each one's start, or is -1."""
        self.transitions = transitions
        self.previous = torch.full((len(transitions),), -1) if previous is None else previous

    def link(self, density: TransitionDensity, theta: Tensor) -> None:
        """Prepares for values near θ."""
        self.transitions = density.prepared(theta, self.transitions)

    def earlier(self, density: TransitionDensity, x: Tensor) -> Tensor:
        """For each transition, the whitened residual of the one that led to its start, or zero."""
        residuals = density.at(x, self.transitions).whitened(self.transitions.end)
        return torch.nn.functional.pad(residuals, (0, 0, 0, 1))[self.previous]

    def __call__(self, density: TransitionDensity, x: Tensor) -> tuple[float, Tensor]:
        """The log likelihood and its gradient."""
        return density.value_and_slope(x, self.transitions)


def labelled(series: Series, filtered: int = 0) -> Known:
    """From each sighting of a particle to its next, however many snapshots later.

    They are in order of time or, for a filter of so many coordinates, of track.
    """
    ids, z = torch.cat(series.ids), torch.cat(series.points, 1).T.double()
    t = z.new_tensor(series.times).repeat_interleave(torch.tensor([len(each) for each in series.ids]))
    order = ids.argsort(stable=True)
    again = ids[order].diff() == 0
    start, end = order[:-1][again], order[1:][again]
    if not filtered:
        start, end = start[place := start.argsort()], end[place]
    previous = torch.full_like(ids, -1).index_copy(0, end, torch.arange(len(end)))[start]
    transitions = Transitions.certain(z[start], t[start], t[end] - t[start], z[end])
    return Known(Sightings.of(transitions, previous < 0, filtered) if filtered else transitions, previous)


def lost(turnover: Tensor) -> Tensor:
    """The share of the smaller snapshot that has no partner. As an angle, it has no boundary to handle."""
    return LEAST_LOST + (1 - 2 * LEAST_LOST) * turnover.sin() ** 2


def turnover_for(share: Tensor) -> Tensor:
    """The inverse of `lost`."""
    return ((share - LEAST_LOST) / (1 - 2 * LEAST_LOST)).clamp(0, 1).sqrt().asin()


class Block:
    """Some gaps in a row. A particle is seen again with one chance, and newcomers appear as the population lies."""

    def __init__(
        self, times: tuple[float, ...], clouds: list[Tensor], before: list[int], gaps: list[tuple[int, int]], summed: bool
    ) -> None:
        """So many points come `before` each cloud. By that count, its starts and its ends have their `numbers`."""
        self.sum: Callable[..., Beliefs] = bethe if summed else best
        sides = [*zip(*gaps, strict=True)]
        self.sizes = torch.tensor([[len(clouds[k]) for k in side] for side in sides])
        self.numbers = [torch.cat([torch.arange(before[k], before[k + 1]) for k in side]) for side in sides]
        self.gap_of, self.gap_before = map(torch.repeat_interleave, self.sizes)
        self.snapshots = torch.tensor(sides[0])[self.gap_of]
        z, self.ends = (torch.cat([clouds[k] for k in side]) for side in sides)
        t, later = (z.new_tensor([times[k] for k in side])[self.gap_of] for side in sides)
        ahead = torch.cat([neighbours.aligned(clouds[a], clouds[b]) for a, b in gaps])
        self.transitions = Transitions.certain(z, t, later - t, ahead)
        self.messages: Tensor | None = None
        self.drawn: Tensor | None = None
        self.log_density = torch.cat([neighbours.log_density(clouds, k) for k in sides[1]])

    def each_gap(self) -> Iterator[tuple[slice, slice]]:
        starts, ends = (pairwise(accumulate(sizes, initial=0)) for sizes in self.sizes.tolist())
        return ((slice(*a), slice(*b)) for a, b in zip(starts, ends, strict=True))

    def link(self, ahead: Gaussians) -> float:
        """Keeps the plausible links, and returns how many true ones may be missing."""
        if not (ahead.mean.isfinite().all() and ahead.white.isfinite().all()):
            raise UnpairableError
        found = [(a, b, *neighbours.plausible(ahead[a], self.ends[b])) for a, b in self.each_gap()]
        rows = torch.cat([rows + a.start for a, _, rows, _, _ in found])
        columns = torch.cat([columns + b.start for _, b, _, columns, _ in found])
        self.links, self.messages, self.drawn = Links(rows, columns, (self.gap_of, self.gap_before)), None, None
        return sum(hidden for *_, hidden in found)

    def deviations(self, ahead: Gaussians, links: Links) -> Tensor:
        """Each link's, whitened: (links, d)."""
        parts = zip(
            *(ends.split(CHUNK // self.ends.shape[1] ** 2) for ends in (links.rows, links.columns)), strict=True
        )
        return torch.cat([ahead[rows].whitened(self.ends[columns]) for rows, columns in parts])

    def rates(self, turnover: Tensor) -> tuple[Tensor, Tensor]:
        """For each gap, the log likelihood with no links, and what a link multiplies it by apart from densities."""
        before, after = self.sizes.double()
        kept = before.minimum(after) * (1 - lost(turnover))
        unlinked = before * (1 - kept / before).log() + after * (after - kept).log() + kept - after
        return unlinked, (kept / (before - kept) / (after - kept)).log()

    def _weigh(self, ahead: Gaussians, turnover: Tensor) -> None:
        links, linked = self.links, self.rates(turnover)[1]
        heights = (ahead.log_height + linked[self.gap_of])[links.rows] - self.log_density[links.columns]
        self.log_odds = heights - self.deviations(ahead, links).square().sum(1) / 2

    def expect(self, ahead: Gaussians, turnover: Tensor) -> float:
        """The log likelihood. It sets each link's chance, and the transitions that those imply."""
        self._weigh(ahead, turnover)
        if not self.log_odds.isfinite().all():
            return math.nan
        beliefs = self.sum(self.links, self.log_odds, self.messages)
        self.messages = beliefs.messages
        self._believe(ahead, beliefs.chances)
        return beliefs.log_sum + float(self.rates(turnover)[0].sum() + self.log_density.sum())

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
        shares, steps = (chances / weight[links.rows])[:, None], self.ends[links.columns] - ahead.mean[links.rows]
        shift = links.by_row(shares * steps)
        squares = torch.stack([links.by_row(shares * step[:, None] * steps) for step in steps.T], 1)
        scatter = squares - shift[..., None] * shift[:, None]
        self.transitions = replace(self.transitions, weight=weight, end=ahead.mean + shift, scatter=scatter)

    @torch.enable_grad()
    def slope(self, turnover: Tensor) -> Tensor:
        unlinked, linked = self.rates(at := turnover.detach().requires_grad_())
        return torch.autograd.grad(unlinked.sum() + linked[self.gap_of] @ self.transitions.weight, at)[0]

    def memory(self, turnover: Tensor, beliefs: Beliefs) -> float:
        """The log likelihood, over that of as many independent points from the same forecast."""
        before, kept = self.sizes[0], self.sizes.amin(0) * (1 - lost(turnover))
        gone = (1 - kept / before).log()
        odds = (self.log_odds + gone[self.gap_of][self.links.rows]).clamp(max=650).exp()
        # Each gap gains 1 from its equal counts alone.
        return beliefs.log_sum + float((before * gone + kept - 1).sum() - self.links.by_column(odds).log1p().sum())


class Unknown(Known):
    """Each value is `summed` over the pairings, or the best's. `transitions` are the last one's, or a first guess."""

    def __init__(
        self, series: Series, summed: bool, known_drift: Callable[[Transitions], Tensor] | None = None
    ) -> None:
        clouds = [cloud.T.double() for cloud in series.points]
        before = list(accumulate(map(len, clouds), initial=0))
        groups = [list(gaps) for _, gaps in groupby(pairwise(range(len(clouds))), lambda gap: before[gap[1] - 1] // BLOCK)]
        self.blocks = [Block(series.times, clouds, before, gaps, summed) for gaps in groups]
        guesses = []
        for block in self.blocks:
            transitions = (
                replace(block.transitions, end=known_drift(block.transitions)) if known_drift else block.transitions
            )
            guesses += [neighbours.guess(transitions[a], block.ends[b]) for a, b in block.each_gap()]
        super().__init__(Transitions.joined(guesses))
        self.noise = NOISE * len(self.transitions) * summed

    def _arrived(self, values: Callable[[Block, Links], Tensor]) -> Tensor:
        """For each transition, the links to its start: the sum of their chances times their `values`, (links, p)."""
        parts = [(block, *block.believed) for block in self.blocks]
        sums = torch.cat([links.by_column(chances[:, None] * values(block, links)) for block, links, chances in parts])
        starts, ends = map(torch.cat, zip(*(block.numbers for block in self.blocks), strict=True))
        return sums.new_zeros(int(ends.max()) + 1, sums.shape[1]).index_copy(0, ends, sums)[starts]

    def by_block(self, values: Tensor) -> dict[Block, Tensor]:
        return dict(zip(self.blocks, values.split([len(block.transitions) for block in self.blocks]), strict=True))

    def earlier(self, density: TransitionDensity, x: Tensor) -> Tensor:
        return self._arrived(lambda block, links: block.deviations(density.at(x, block.transitions), links))

    def recall(self) -> None:
        """Gives the transitions, from now on, the pasts that the last sum over the pairings implied."""

        def latest(block: Block, links: Links) -> Tensor:
            move, gap = block.ends[links.columns] - block.transitions.z[links.rows], block.transitions.gap[links.rows]
            return torch.column_stack([torch.ones_like(gap), gap, move, (move[..., None] * move[:, None]).flatten(1)])

        def older(later: Tensor, lag: int) -> Tensor:
            parts = self.by_block(later)
            return self._arrived(lambda block, links: parts[block][links.rows])

        sums = torch.stack([*accumulate(range(1, LAGS), older, initial=self._arrived(latest))], 1)
        snapshots = torch.cat([block.snapshots for block in self.blocks])
        self.transitions = Recalled.of(self.transitions, snapshots, sums)
        for block, rows in self.by_block(torch.arange(len(sums))).items():
            block.transitions = self.transitions[rows]

    def link(self, density: TransitionDensity, theta: Tensor) -> None:
        hidden = links = starts = 0.0
        if isinstance(self.transitions, Recalled):
            self.recall()
        for block in self.blocks:
            hidden += block.link(density.at(theta, block.transitions))
            links, starts = links + len(block.links.rows), starts + len(block.transitions)
            if hidden > 2 * HIDDEN * len(self.transitions) or links > MOST_LINKS:
                raise UnpairableError
        self.crowded = hidden > HIDDEN * starts

    def expect(self, density: TransitionDensity, x: Tensor) -> float:
        value = sum(block.expect(density.at(x, block.transitions), x[-1]) for block in self.blocks)
        self.transitions = Transitions.joined([block.transitions for block in self.blocks])
        return value

    def draw(self, density: TransitionDensity, x: Tensor, count: int, rng: np.random.Generator) -> None:
        if isinstance(self.transitions, Recalled):
            self.recall()
        for block in self.blocks:
            block.draw(density.at(x, block.transitions), x[-1], count, rng)
        self.transitions = Transitions.joined([block.transitions for block in self.blocks])

    def __call__(self, density: TransitionDensity, x: Tensor) -> tuple[float, Tensor]:
        """The gradient is that of the expected likelihood of the transitions, by Fisher's identity."""
        value, (_, slope) = self.expect(density, x), super().__call__(density, x)
        slope[-1] = sum(block.slope(x[-1]) for block in self.blocks)
        return value, slope

    def tracks(self) -> Tracks:
        parts = []
        for block in self.blocks:
            links, chances, (starts, ends) = block.links, block.chances, block.numbers
            taken = likeliest(links, chances)
            parts.append((starts[links.rows[taken]], ends[links.columns[taken]], chances[taken]))
        starts, ends, chances = (torch.cat(part) for part in zip(*parts, strict=True))
        return Tracks(starts, ends, chances, float(self.transitions.weight.mean()))
