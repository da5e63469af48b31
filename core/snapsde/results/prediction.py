"""How sure a prediction is: the band of the population's mean, and the share that has left the data."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from snapsde.data.snapshots import Array

KNOWN, ASKED = 4000, 2000
"""The most points of the data, and of a prediction, that are compared."""
LONELY, NEAR = 0.998, 0.3
"""A point has left the data if it is further from them than this quantile of their own are from each other, and than
this much in the frame."""
LEFT = 0.05
"""A share that is worth a warning."""
LEAVES = "{:.0%} of the prediction at t = {:g} lies outside the data, where the equation was never measured."
Z = 1.96


@dataclass(frozen=True, eq=False)
class Support:
    """Where the data lie: within `reach` of some of their `points` (n, d), in the frame."""

    points: Tensor
    reach: float

    @classmethod
    def of(cls, seen: tuple[Tensor, ...]) -> Self:
        every = torch.cat(seen, 1).T
        points = every[:: 1 + len(every) // KNOWN].float()
        nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(1)
        return cls(points, max(float(nearest.quantile(LONELY)), NEAR))

    def left(self, z: Tensor) -> Tensor:
        """Whether each of some points (d, n) is not there. One that has escaped is not."""
        some = z[: self.points.shape[1]].T.float().nan_to_num(1e9, 1e9, -1e9)
        return torch.cdist(some, self.points).amin(1) > self.reach

    def outside(self, z: Tensor) -> float:
        """The share of those, from a sample of them."""
        return float(self.left(z[:, :: 1 + z.shape[1] // ASKED]).float().mean())


def band(pairs: Array, means: Array, points: float) -> Array:
    """The mean of each coordinate, and the ends of its 95% band, as (3, d).

    `pairs` (2, n, d) are two paths of the estimate from each start. `means` (1 + R, d) are of the estimate and of each
    draw, on the same few paths. The start was measured on so many `points`. Their error is part of the draws' own,
    since the fit makes up for it, so it counts only where it is the larger.
    """
    mean, ends = np.nanmean(pairs, (0, 1)), np.nanquantile(means[1:] - means[0], [0.025, 0.975], 0, method="hazen")
    lasting = np.nanmean((pairs[0] - mean) * (pairs[1] - mean), 0).clip(0)
    chance = (np.nanvar(pairs, (0, 1)) + lasting) / (2 * pairs.shape[1])
    sides = np.array([[-1], [1]])
    reach = np.hypot(np.maximum(sides * ends, Z * np.sqrt(lasting / points)), Z * np.sqrt(chance))
    return np.vstack([mean, mean + sides * reach])
