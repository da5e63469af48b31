"""How much of a network's drift the snapshots fix, and how much only the preference for a simple field does.

A change δf of the drift moves a feature's mean at the rate E[∇φ · δf]. So the data see a smooth change only if that
rate, between two snapshots, exceeds chance.
"""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from snapsde.data.series import Series
from snapsde.inference.uncertainty import along_directions
from snapsde.linalg import whitener
from snapsde.losses.features import FeatureLoss
from snapsde.model.dynamics import Dynamics

POINTS = 8192
MOST_WAYS = 700
MOST_DIMENSIONS = 52
"""In more, the linear changes alone are four times those."""
DIFFERENCE = 1e-2
NOTICED = 0.5
"""The data see a change if they would notice one this large, as a share of the drift itself."""


def unseen_share(dynamics: Dynamics, series: Series, theta: Tensor) -> float:
    """Of the polynomial changes of the drift, up to the fifth degree where there are few enough of those."""
    d = dynamics.frame.dim
    degree = next((k for k in (5, 4, 3, 2) if d * math.comb(d + k, k) <= MOST_WAYS), 1)
    monomials = [list(m) for k in range(degree + 1) for m in combinations_with_replacement(range(d), k)]
    pooled, loss = series.pooled(POINTS), FeatureLoss(series.clouds[1:], 6)

    def shapes(z: Tensor) -> Tensor:
        u = (z / 2).tanh()
        return torch.stack([u[m].prod(0) for m in monomials]).double()

    values = shapes(pooled)
    unmix = whitener(values @ values.T / pooled.shape[1])

    def rate(k: int, z: Tensor) -> Tensor:
        """Of snapshot k + 1's features, (size, ways)."""
        phi, along, steps = loss.features[k], (unmix @ shapes(z)).T.float(), DIFFERENCE * torch.eye(d).to(z)[..., None]
        here = phi(z)
        return torch.cat([(phi(z + step) - here) @ along for step in steps], 1).double() / (DIFFERENCE * z.shape[1])

    halves = [[half[: POINTS // 2].resampled for half in cloud.halves()] for cloud in series.clouds]
    gaps = [b - a for a, b in zip(series.times, series.times[1:], strict=False)]
    changes = torch.stack(
        [
            torch.cat([gap / 2 * (rate(k, halves[k][h]) + rate(k, halves[k + 1][h])) for k, gap in enumerate(gaps)])
            for h in (0, 1)
        ]
    )
    drift = dynamics.bind(theta[None], pooled.dtype)[0](pooled[None], pooled.new_tensor(0.5))
    size = max(float(drift.square().sum(1).mean().sqrt().nan_to_num(0, 0, 0)), 0.1)
    seen = along_directions(loss.white @ changes / 2**0.5, NOTICED * size * 2**0.5).known.shape[1]
    return 1 - seen / changes.shape[2]
