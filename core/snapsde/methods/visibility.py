"""How much of a network's drift the snapshots fix, and how much only the preference for a simple field does.

A change δf of the drift moves a feature's mean at the rate E[∇φ · δf]. So the data see a broad change only if that
rate, between two snapshots, exceeds chance.
"""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from snapsde.losses.covariance import whitener
from snapsde.losses.features import FeatureLoss
from snapsde.methods.task import Task
from snapsde.methods.uncertainty import spread_of

POINTS = 8192
MOST_WAYS = 700
NUDGE = 1e-2
NOTICED = 0.5
"""The data see a change if they would notice one this large, as a share of the drift itself."""


def unseen_share(task: Task, theta: Tensor) -> float | None:
    """Of the polynomial changes of the drift, up to the fifth degree where there are few enough of those."""
    dynamics, d = task.dynamics, task.dynamics.frame.dim
    if dynamics.drift.names or not dynamics.drift.circulates or task.same or d * (d + 1) > 4 * MOST_WAYS:
        return None
    degree = next((k for k in (5, 4, 3, 2) if d * math.comb(d + k, k) <= MOST_WAYS), 1)
    monomials = [list(m) for k in range(degree + 1) for m in combinations_with_replacement(range(d), k)]
    pooled, loss = task.pooled(POINTS), FeatureLoss(task.clouds[1:], 6, sample_weights=task.sample_weights[1:])

    def shapes(z: Tensor) -> Tensor:
        u = (z / 2).tanh()
        return torch.stack([u[m].prod(0) for m in monomials]).double()

    values = shapes(pooled)
    unmix = whitener(values @ values.T / pooled.shape[1])

    def rate(k: int, z: Tensor) -> Tensor:
        """Of snapshot k + 1's features, (size, ways)."""
        phi, along, steps = loss.features[k], (unmix @ shapes(z)).T.float(), NUDGE * torch.eye(d).to(z)[..., None]
        here = phi(z)
        return torch.cat([(phi(z + step) - here) @ along for step in steps], 1).double() / (NUDGE * z.shape[1])

    halves = [[half[:, : POINTS // 2] for half in cloud.tensor_split(2, 1)] for cloud in task.clouds]
    gaps = [b - a for a, b in zip(task.times, task.times[1:], strict=False)]
    changes = torch.stack(
        [
            torch.cat([gap / 2 * (rate(k, halves[k][h]) + rate(k, halves[k + 1][h])) for k, gap in enumerate(gaps)])
            for h in (0, 1)
        ]
    )
    drift = dynamics.bind(theta[None], pooled.dtype)[0](pooled[None], pooled.new_tensor(0.5))
    size = max(float(drift.square().sum(1).mean().sqrt().nan_to_num(0, 0, 0)), 0.1)
    seen = spread_of(loss.white @ changes / 2**0.5, NOTICED * size * 2**0.5).known.shape[1]
    return 1 - seen / changes.shape[2]
