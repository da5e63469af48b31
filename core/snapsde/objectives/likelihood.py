"""The likelihood of snapshots whose pairing is known, or is not. Its variables x are θ and then the turnover."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from snapsde._accel.threads import shared
from snapsde.data.domain import Domain
from snapsde.data.frame import Frame
from snapsde.data.series import Series
from snapsde.losses.pairings import Links, likeliest
from snapsde.objectives import neighbours
from snapsde.objectives.block import Block, UnpairableError, lost
from snapsde.objectives.pairing_filter import Recalled
from snapsde.objectives.track_filter import Sightings
from snapsde.objectives.transition_density import TransitionDensity, Transitions
from snapsde.optimize.optimizer import State, nested, part

BLOCK = 2048
"""Small snapshots are worked on together, up to about this many points."""
HIDDEN = 2e-3
"""The share of true links that may lie beyond the neighbours that were looked at."""
NOISE = 1e-3
"""The error in the log likelihood, for each transition, that unsettled messages and links out of reach can leave."""
MOST_LINKS = 3 * 10**7
MISSED = 0.01
"""A point with less chance than this of having been missed is not awaited."""
RETURN_TOLERANCE = 0.03
"""In the chance that one returns. So small an error moves no estimate."""
LAGS = 3
"""The moves that are recalled of a particle with no label. If its error is as large as one, older ones weigh 2%."""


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

    def state(self) -> State:
        """What evaluating it has changed since it was linked."""
        return {}

    def restore(self, state: State) -> None:
        pass


def labelled(series: Series, filtered: Frame | None = None) -> Known:
    """From each sighting of a particle to its next, however many snapshots later.

    They are in order of time or, if they are to be `filtered` in some frame, of track.
    """
    ids, z = torch.cat(series.ids), torch.cat(series.points, 1).T.double()
    snapshot = torch.repeat_interleave(torch.tensor([len(each) for each in series.ids]))
    t, condition = z.new_tensor(series.times)[snapshot], torch.tensor(series.conditions)[snapshot]
    order = ids.argsort(stable=True)
    again = ids[order].diff() == 0
    start, end = order[:-1][again], order[1:][again]
    if not filtered:
        start, end = start[place := start.argsort()], end[place]
    previous = torch.full_like(ids, -1).index_copy(0, end, torch.arange(len(end)))[start]
    transitions = Transitions.certain(z[start], t[start], t[end] - t[start], z[end], condition[end])
    return Known(Sightings.of(transitions, previous < 0, filtered) if filtered else transitions, previous)


class Unknown(Known):
    """Each value is `summed` over the pairings, or the best's. `transitions` are the last one's, or a first guess."""

    def __init__(
        self, series: Series, summed: bool, known_drift: Callable[[Transitions], Tensor] | None = None
    ) -> None:
        clouds = [cloud.T.double() for cloud in series.points]
        before = list(accumulate(map(len, clouds), initial=0))
        groups = [list(gaps) for _, gaps in groupby(series.gaps, lambda gap: before[gap[0]] // BLOCK)]
        numbers, densities = torch.arange(before[-1]).split([*map(len, clouds)]), neighbours.log_densities(clouds)
        self.blocks = [Block(series, clouds, densities, numbers, gaps, summed) for gaps in groups]
        self.times, self.gaps, self.returning = series.times, series.gaps, 0.0
        guesses, period = [], neighbours.periods(series)
        for block in self.blocks:
            transitions = (
                replace(block.transitions, end=known_drift(block.transitions)) if known_drift else block.transitions
            )
            guesses += [neighbours.guess(transitions[a], block.ends[b], period) for a, b in block.each_gap()]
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

    def recall(self, domain: Domain) -> None:
        """Gives the transitions, from now on, the pasts that the last sum over the pairings implied."""

        def latest(block: Block, links: Links) -> Tensor:
            move, gap = block.ends[links.columns] - block.transitions.z[links.rows], block.transitions.gap[links.rows]
            move = domain.nearest(move.T).T
            return torch.column_stack([torch.ones_like(gap), gap, move, (move[..., None] * move[:, None]).flatten(1)])

        def older(later: Tensor, lag: int) -> Tensor:
            parts = self.by_block(later)
            return self._arrived(lambda block, links: parts[block][links.rows])

        sums = torch.stack([*accumulate(range(1, LAGS), older, initial=self._arrived(latest))], 1)
        snapshots = torch.cat([block.snapshots for block in self.blocks])
        self.transitions = Recalled.of(self.transitions, snapshots, domain, sums)
        for block, rows in self.by_block(torch.arange(len(sums))).items():
            block.transitions = self.transitions[rows]

    def await_missed(self, density: TransitionDensity, x: Tensor) -> None:
        """From now on, a particle that is missed may return one snapshot later, with the likeliest chance."""
        from scipy.optimize import minimize_scalar  # Slow to import.

        self.expect(density, x)
        self.returning = most = 1 - float(lost(x[-1]))
        self.link(density, x)
        ahead = [density.at(x, block.transitions) for block in self.blocks]

        def surprise(chance: float) -> float:
            for block in self.blocks:
                block.expect_back(chance, x[-1])
            return -sum(block.expect(own, x[-1]) for block, own in zip(self.blocks, ahead, strict=True))

        self.returning = minimize_scalar(surprise, bounds=(0, most), options={"xatol": RETURN_TOLERANCE}).x
        self.transitions = Transitions.joined([block.transitions for block in self.blocks])

    def _add_missed(self, turnover: Tensor) -> None:
        """Each point that the last sum may have left unlinked is a row of the next gap too."""
        own, firsts = self.transitions, [*accumulate((block.sizes.shape[1] for block in self.blocks), initial=0)]
        each = [(b.present, b.gap_of + k, b.numbers[0], b.snapshots) for b, k in zip(self.blocks, firsts, strict=False)]
        present, gap_of, numbers, snapshots = map(torch.cat, zip(*each, strict=True))
        begun = {start: k for k, (start, _) in enumerate(self.gaps)}
        onward = torch.tensor([begun.get(end, -1) for _, end in self.gaps])[gap_of]
        missed = present & (own.weight < 1 - MISSED) & (onward >= 0)
        gap_of, order = torch.cat([gap_of[present], onward[missed]]).sort(stable=True)
        rows, present = torch.cat([present.nonzero(), missed.nonzero()])[order, 0], order < present.sum()
        own, ends = own[rows], own.t.new_tensor([self.times[end] for _, end in self.gaps])[gap_of]
        self.transitions = replace(own, gap=ends - own.t, weight=own.weight * present)
        edges = starmap(slice, pairwise(torch.searchsorted(gap_of, torch.tensor(firsts)).tolist()))
        for block, first, mine in zip(self.blocks, firsts, edges, strict=False):
            block.transitions, block.gap_of = self.transitions[mine], gap_of[mine] - first
            block.numbers[0], block.snapshots = numbers[rows[mine]], snapshots[rows[mine]]
            block.missed = (1 - own.weight[mine]) * ~present[mine]
            block.expect_back(self.returning, turnover)

    def link(self, density: TransitionDensity, theta: Tensor) -> None:
        hidden = links = starts = 0.0
        if isinstance(self.transitions, Recalled):
            self.recall(density.domain)
        if self.returning:
            self._add_missed(theta[-1])
        for block, more in zip(self.blocks, shared(lambda block: block.link(density, theta), self.blocks), strict=True):
            hidden, links, starts = hidden + more, links + len(block.links.rows), starts + int(block.present.sum())
            if hidden > 2 * HIDDEN * len(self.transitions) or links > MOST_LINKS:
                raise UnpairableError
        self.crowded, self._linked = hidden > HIDDEN * starts, density

    def expect(self, density: TransitionDensity, x: Tensor) -> float:
        value = sum(shared(lambda block: block.expect_at(density, x), self.blocks))
        self.transitions = Transitions.joined([block.transitions for block in self.blocks])
        return value

    def state(self) -> State:
        return nested(**{str(k): block.last for k, block in enumerate(self.blocks)})

    def restore(self, state: State) -> None:
        for k, block in enumerate(self.blocks):
            if last := part(state, str(k)):
                block.messages = last.get("messages")
                block.expect_at(self._linked, last["x"])
        self.transitions = Transitions.joined([block.transitions for block in self.blocks])

    def draw(self, density: TransitionDensity, x: Tensor, count: int, rng: np.random.Generator) -> None:
        if isinstance(self.transitions, Recalled):
            self.recall(density.domain)
        for block in self.blocks:
            block.correct(density, x)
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
            direct, (starts, ends) = block.present[block.links.rows], block.numbers
            links, chances = block.links[direct], block.chances[direct]
            taken = likeliest(links, chances)
            parts.append((starts[links.rows[taken]], ends[links.columns[taken]], chances[taken]))
        starts, ends, chances = (torch.cat(part) for part in zip(*parts, strict=True))
        kept, before = torch.cat([torch.stack([block.kept, block.sizes[0]]) for block in self.blocks], 1).sum(1)
        return Tracks(starts, ends, chances, float(kept / before))
