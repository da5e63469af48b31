"""What a population that does not change cannot tell: the speed of its dynamics.

Chance differences between its snapshots still give a best fit with a curved loss, and so a confident wrong speed.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.losses.covariance import Covariance, whitener
from snapsde.losses.features import COVARIANCE_POINTS, Features, Room, means
from snapsde.methods import replicates
from snapsde.methods.geometry import Geometry
from snapsde.methods.goodness import GoodnessOfFit, tested
from snapsde.methods.task import Task

CHANGING = 1e-3
"""The p-value below which a coordinate's distribution counts as changing."""
BEYOND_BATCHES = 0.01
"""Likewise, against the scatter of replicates."""
ORDER = 4
EXACT = 1e-4
"""A model can change speed if its parameters leave at most this share of that change unmatched."""
AFFECTED = 0.05
"""The elasticity, by the speed, above which a parameter depends on it."""


def still(task: Task) -> Tensor:
    """For each coordinate, whether a χ² test finds its distribution the same in all snapshots."""
    shown = [torch.ones_like(cloud[0], dtype=torch.bool) for cloud in task.clouds]
    for fade in task.fades:  # Only what every window shows can be compared.
        shown = [marks & (fade(cloud) > 0) for marks, cloud in zip(shown, task.clouds, strict=True)]

    def kept(values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(each[..., marks] if task.fades else each for each, marks in zip(values, shown, strict=False))

    clouds, found = kept(task.clouds), []
    sizes = clouds[0].new_tensor([cloud.shape[1] for cloud in clouds], dtype=torch.float64)
    pooled = replace(task, clouds=clouds).pooled(COVARIANCE_POINTS // 10)
    if sizes.min() <= ORDER:
        return pooled.new_zeros(len(pooled), dtype=torch.bool)
    counts = sizes / sizes.new_tensor([heft.sum() for heft in task.sample_weights] or 1)
    about_mean = counts.sqrt()[:, None] * (torch.eye(len(counts)).to(counts) - counts / counts.sum())
    for i, z in enumerate(pooled.split(1)):
        phi, own = Features(z, Room(ORDER, ORDER)), [cloud[i : i + 1] for cloud in clouds]
        white = whitener(Covariance([phi(z)]).value)
        gaps = about_mean @ torch.stack([means(phi.sums(cloud)) for cloud in own])
        p_value = GoodnessOfFit(float((gaps @ white.T).square().sum()), len(white) * (len(counts) - 1)).p_value
        found.append(p_value is None or p_value > CHANGING)
        if task.groups and not found[-1]:  # One feature at a time, since batches may differ in one and not the next.
            each = [replicates.of_snapshot(task, phi, *pair) for pair in zip(own, kept(task.groups), strict=True)]
            scatter = about_mean @ torch.stack(each, 1)
            tests = [tested(float(gap @ gap), len(gap) - 1, scatter[..., j]) for j, gap in enumerate(gaps.T)]
            found[-1] = all(test.p_value is None or test.p_value > BEYOND_BATCHES for test in tests)
    return torch.tensor(found, device=pooled.device)


def speeds(task: Task, theta: Tensor) -> Tensor:
    """How the named parameters move (ways, p) as still coordinates speed up, f -> c f and G -> c^(1/α) G.

    There is a row for each way that the model can do so. It is zero for a parameter that barely moves.
    """
    dynamics, ways = task.dynamics, [theta.new_zeros(0, len(task.dynamics.names))]
    if task.method.pairs or not (dynamics.names and dynamics.drift.size and dynamics.diffusion.size):
        return ways[0]
    resting = still(task)
    if not (resting.all() if dynamics.has_weights else resting.any()):  # A network couples them to those that move.
        return ways[0]
    geometry, values = Geometry(replace(task, pinned=())), dynamics.report(theta)
    moves = geometry.basis(theta).moves
    slopes, to_reported = geometry.jacobian(theta) @ moves, dynamics.report_jacobian(theta) @ moves
    for faster in (*resting.diag()[resting], resting):
        powers = (1, 1 / dynamics.frame.alpha, 0)  # Of the speed, in each term.
        fields = (geometry.field(term, theta[slots]).unflatten(1, (len(faster), -1)) for term, slots in dynamics.terms)
        change = geometry.joined(
            [field * faster[:, None] * power for field, power in zip(fields, powers, strict=False)]
        )
        along = slopes.T @ change  # The moves are orthonormal in their effect on the fields.
        way = to_reported @ along
        if (slopes @ along - change).norm() <= EXACT * change.norm() and (
            moved := way.abs() > AFFECTED * values.abs()
        ).any():
            ways.append((way * moved)[None])
    return torch.cat(ways)
