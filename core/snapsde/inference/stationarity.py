"""What a population that does not change cannot tell: the speed of its dynamics.

Chance differences between its snapshots still give a best fit with a curved loss, and so a confident wrong speed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from snapsde.data.series import Series
from snapsde.data.snapshots import MAX_SNAPSHOTS
from snapsde.inference.goodness import GoodnessOfFit, tested
from snapsde.linalg import Covariance, whitener
from snapsde.losses.features import COVARIANCE_POINTS, Features, Room, means
from snapsde.objectives import replicates
from snapsde.objectives.space import ParameterSpace

CHANGING = 1e-3
"""The p-value below which a coordinate's distribution counts as changing."""
BEYOND_BATCHES = 0.01
"""Likewise, against the scatter of replicates."""
ORDER = 4
EXACT = 1e-4
"""A model can change speed if its parameters leave at most this share of that change unmatched."""
AFFECTED = 0.05
"""The elasticity, by the speed, above which a parameter depends on it."""


def stationary(series: Series) -> Tensor:
    """For each coordinate, whether a χ² test finds its distribution the same in all snapshots."""
    if len(series.times) > MAX_SNAPSHOTS:  # Of a long film, some frames will do.
        kept = slice(None, None, 1 + len(series.times) // MAX_SNAPSHOTS)
        series = Series(series.times[kept], series.clouds[kept])
    if series.tapers:  # Only what every window shows can be compared.
        shown = [torch.stack([taper(cloud.x) > 0 for taper in series.tapers]).all(0) for cloud in series.clouds]
        clouds = tuple(cloud[marks] for cloud, marks in zip(series.clouds, shown, strict=True))
        series = replace(series, clouds=clouds, groups=tuple(map(Tensor.__getitem__, series.groups, shown)))
    like, found = series.clouds[0].x, []
    if min(cloud.count for cloud in series.clouds) <= ORDER:
        return like.new_zeros(len(like), dtype=torch.bool)
    counts = like.new_tensor([cloud.effective_count for cloud in series.clouds], dtype=torch.float64)
    origins = counts.new_tensor(series.design.origins)
    related = counts * (origins == origins[:, None])  # Populations with starts of their own may each rest elsewhere.
    about_mean = counts.sqrt()[:, None] * (torch.eye(len(counts)).to(counts) - related / related.sum(1, keepdim=True))
    for i, z in enumerate(series.pooled(COVARIANCE_POINTS // 10).split(1)):
        phi, own = Features(z, Room(ORDER, ORDER)), [cloud.moved(cloud.x[i : i + 1]) for cloud in series.clouds]
        white = whitener(Covariance([phi(z)]).value)
        gaps = about_mean @ torch.stack([means(phi.sums(cloud)) for cloud in own])
        p_value = GoodnessOfFit(float((gaps @ white.T).square().sum()), len(white) * len(series.gaps)).p_value
        found.append(p_value is None or p_value > CHANGING)
        if series.groups and not found[-1]:  # One feature at a time, since batches may differ in one and not the next.
            each = [replicates.of_snapshot(series, phi, *pair) for pair in zip(own, series.groups, strict=True)]
            scatter = about_mean @ torch.stack(each, 1)
            tests = [tested(float(gap @ gap), len(gap) - 1, scatter[..., j]) for j, gap in enumerate(gaps.T)]
            found[-1] = all(test.p_value is None or test.p_value > BEYOND_BATCHES for test in tests)
    return torch.tensor(found, device=like.device)


def speeds(space: ParameterSpace, resting: Tensor, theta: Tensor) -> Tensor:
    """How the named parameters move (ways, p) as `resting` coordinates speed up, f -> c f and G -> c^(1/α) G.

    There is a row for each way that the model can do so. It is zero for a parameter that barely moves.
    """
    dynamics, ways = space.dynamics, [theta.new_zeros(0, len(space.dynamics.names))]
    at_rest = resting.all() if dynamics.networks else resting.any()  # A network couples them to those that move.
    if not (at_rest and dynamics.names and dynamics.drift.size and dynamics.diffusion.size):
        return ways[0]
    directions, values = replace(space, pinned=()).basis(theta).directions, dynamics.report(theta)
    slopes, to_reported = space.jacobian(theta) @ directions, dynamics.report_jacobian(theta) @ directions
    fields = [
        dynamics.frame.power(term.role) * space.field(term, theta[slots]).unflatten(1, (rows, -1))
        for term, slots in dynamics.named.items()
        for rows in [len(dynamics.frame.unit(term.role))]
    ]
    resting = torch.cat([resting, resting.all().expand(dynamics.frame.hidden)])
    for faster in (*resting.diag()[resting], resting):
        change = space.joined(
            [field * (faster[:, None] if field.shape[1] == len(faster) else faster.all()) for field in fields]
        )
        along = slopes.T @ change  # The directions are orthonormal in their effect on the fields.
        way = to_reported @ along
        moved = way.abs() > AFFECTED * values.abs()
        if (slopes @ along - change).norm() <= EXACT * change.norm() and moved.any():
            ways.append((way * moved)[None])
    return torch.cat(ways)
