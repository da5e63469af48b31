"""Which columns of a linear model the data need: a spike-and-slab prior, and tempered Gibbs sampling.

The sampler is Zanella and Roberts's (2019). It leaves even a sure term out now and then, which lets another take its
place, so it finds its way among terms that imitate each other.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snapsde.data.snapshots import Array

SWEEPS, MOST_FLIPS = 60, 4000
"""Flips for each optional column, and in all."""
BURN_IN = 3.0
"""A model that is so much likelier than any before, in logarithms, shows that the sampler had not yet arrived."""
EXPLORING = 5.0
"""So many of the columns that are left out are proposed as often as one that is in."""

Marks = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Selection:
    """y = `design` w + standard normal errors. Each w is standard normal, or zero if it is `optional` and left out.

    Every number of terms is as likely as another beforehand, which makes up for trying many (Scott and Berger, 2010).
    """

    gram: Array
    pull: Array
    optional: Marks

    @classmethod
    def of(cls, design: Array, y: Array, optional: Marks) -> "Selection":
        return cls(design.T @ design + np.eye(len(optional)), design.T @ y, optional)

    def weights(self, kept: Marks) -> Array:
        found = np.zeros(len(kept))
        found[kept] = np.linalg.solve(self.gram[kept][:, kept], self.pull[kept])
        return found

    def odds(self, kept: Marks) -> Array:
        """The logarithm of each column's, given whether the others are `kept`."""
        rows = self.gram[kept]
        covariance = np.linalg.inv(rows[:, kept])
        mean, variance = covariance @ self.pull[kept], covariance.diagonal()
        new = (self.gram.diagonal() - ((covariance @ rows) * rows).sum(0)).clip(1)
        found = (self.pull - mean @ rows) ** 2 / new - np.log(new)
        found[kept] = mean**2 / variance + np.log(variance)
        others = (kept & self.optional).sum() - kept * self.optional
        return np.array(found / 2 + np.log((others + 1) / (self.optional.sum() - others).clip(1)))

    def evidence(self, kept: Marks) -> float:
        """Its logarithm, with the prior's, less a constant."""
        count, total = int((kept & self.optional).sum()), int(self.optional.sum())
        volume = np.linalg.slogdet(self.gram[kept][:, kept])[1]
        return float(self.pull @ self.weights(kept) - volume) / 2 - math.log(math.comb(total, count))

    def greedy(self, kept: Marks) -> Marks:
        """Flips the column that gains the most, until none does."""
        kept = kept.copy()
        for _ in range(4 * len(kept)):
            if not (gains := np.where(kept, -1, 1) * self.odds(kept) * self.optional).max() > 1e-6:
                break
            kept[gains.argmax()] ^= True
        return kept

    def sampled(self, starts: list[Marks], rng: np.random.Generator) -> tuple[Marks, Array]:
        """The likeliest columns that were found from some `starts`, and each one's probability."""
        kept = max(map(self.greedy, starts), key=self.evidence)
        best, height, top, chances, masses = kept.copy(), 0.0, 0.0, [], []
        for turn in range(count := min(SWEEPS * int(self.optional.sum()), MOST_FLIPS)):
            odds = self.odds(kept)
            chances.append(np.exp(-np.logaddexp(0, -odds)))
            gains = np.where(kept, -odds, odds)
            urge = np.log(chances[-1] + EXPLORING / self.optional.sum()) + np.logaddexp(0, gains)
            urge[~self.optional] = -np.inf
            masses.append(-np.logaddexp.reduce(urge))
            kept[flip := (urge + rng.gumbel(size=len(urge))).argmax()] ^= True
            if (height := height + gains[flip]) > top:
                if height > top + BURN_IN and turn < count - 1:
                    chances, masses = [], []
                best, top = kept.copy(), height
        shares = np.exp(np.subtract(masses, max(masses)))
        return self.greedy(best), np.where(self.optional, shares @ np.array(chances) / shares.sum(), 1)
