"""What a population that does not change cannot tell: the speed of its dynamics.

Chance differences between its snapshots still give a best fit with a curved loss, and so a confident wrong speed.
"""

from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.losses.features import COVARIANCE_POINTS, Covariance, Features, whitener
from snapsde.methods.geometry import Geometry
from snapsde.methods.task import GoodnessOfFit, Task

CHANGING = 1e-3
"""The p-value below which a coordinate's distribution counts as changing."""
ORDER = 4
EXACT = 1e-4
"""A model can change speed if its parameters leave at most this share of that change unmatched."""
AFFECTED = 0.05
"""The elasticity, by the speed, above which a parameter depends on it."""


def still(task: Task) -> Tensor:
    """For each coordinate, whether a χ² test finds its distribution the same in all snapshots."""
    clouds, found = task.clouds, []
    for fade in task.fades:  # Only what every window shows can be compared.
        clouds = tuple(cloud[:, fade(cloud) > 0] for cloud in clouds)
    counts = clouds[0].new_tensor([cloud.shape[1] for cloud in clouds], dtype=torch.float64)
    pooled = replace(task, clouds=clouds).pooled(COVARIANCE_POINTS // 10)
    if counts.min() <= ORDER:
        return pooled.new_zeros(len(pooled), dtype=torch.bool)
    for i, z in enumerate(pooled.split(1)):
        phi = Features(z, ORDER, ORDER)
        white = whitener(Covariance([phi(z)]).value)
        sums = torch.stack([phi.sums(cloud[i : i + 1])[0] for cloud in clouds])
        gaps = (sums / counts[:, None] - sums.sum(0) / counts.sum()) @ white.T
        p_value = GoodnessOfFit(float(counts @ gaps.square().sum(1)), len(white) * (len(counts) - 1)).p_value
        found.append(p_value is None or p_value > CHANGING)
    return torch.tensor(found, device=pooled.device)


def needs_speed(task: Task, theta: Tensor) -> set[str]:
    """The named parameters that move as still coordinates speed up (f -> c f, G -> c^(1/α) G), if the model can."""
    dynamics = task.dynamics
    if task.method.pairs or not (dynamics.names and dynamics.drift.size and dynamics.diffusion.size):
        return set()
    resting = still(task)
    if not (resting.all() if dynamics.has_weights else resting.any()):  # A network couples them to those that move.
        return set()
    geometry, values = Geometry(task), dynamics.report(theta)
    moves = geometry.basis(theta).moves
    slopes, to_reported = geometry.jacobian(theta) @ moves, dynamics.report_jacobian(theta) @ moves
    flagged = torch.zeros_like(values, dtype=torch.bool)
    for faster in (resting, *resting.diag()[resting]):
        powers = (1, 1 / dynamics.frame.alpha, 0)  # Of the speed, in each term.
        fields = (geometry.field(term, theta[slots]).unflatten(1, (len(faster), -1)) for term, slots in dynamics.terms)
        change = geometry.joined(
            [field * faster[:, None] * power for field, power in zip(fields, powers, strict=False)]
        )
        along = slopes.T @ change  # The moves are orthonormal in their effect on the fields.
        if (slopes @ along - change).norm() <= EXACT * change.norm():
            flagged |= (to_reported @ along).abs() > AFFECTED * values.abs()
    return set(compress(dynamics.names, flagged))
