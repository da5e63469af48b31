"""The Jacobian of the feature means by every weight of a Gaussian process, from one backward pass along the paths.

One simulation has a row for each output: each coordinate at the end, and the log weight. Every row moves in the field
as linearised about the first, so one pass gives each output's derivative by the field at each step. The same rows carry
finite differences for the few other parameters.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snapsde._accel.kernels import pointwise
from snapsde.data.particles import Particles
from snapsde.losses.features import FeatureLoss, Features
from snapsde.model.process import Process
from snapsde.model.term import Covariates, Field, ScaledTerm
from snapsde.objectives.low_fidelity import DIFFERENCE
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.tangent import bounded

FEATURE_STEP = 1e-3
"""For the features' slopes, in their own widths."""
SAMPLED = 64
"""Coordinates × the field's evaluations that count along one path. Those of a path are much alike, so the paths take
turns."""


class Linearised(ScaledTerm):
    """A process near the first row's points. It keeps those `points`, and each of its `values`."""

    def __init__(self, process: Process) -> None:
        self.process, self.role, self.weights, self.breaks = process, process.role, process.size, process.breaks
        self.points: list[Tensor] = []
        self.values: list[Tensor] = []

    def during(self, theta: Tensor, time: float) -> Tensor:
        return self.process.during(theta, time)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        matrix, inputs = self.process.at(theta[:1]), self.process.inputs
        value, slopes = self.process.field(matrix), self.process.slopes(matrix)

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            self.points.append(u := inputs(here := z[:1].detach(), covariates))
            self.values.append(value(u, t).expand(len(z), -1, -1).requires_grad_())
            if z.shape[1] <= 4:
                return self.values[-1] + (slopes(u) * (z - here)[:, None]).sum(2)
            return self.values[-1] + pointwise(slopes(u), z - here)

        return field

    def traced(self, pulls: list[Tensor]) -> tuple[Tensor, Tensor]:
        """With the ends' derivatives (O, rows, n) by each value so far: a sample of both, for `Process.pull`."""
        (_, d, n), like = self.points[0].shape, pulls[0]
        count = min(len(pulls), max(SAMPLED // d, 2))
        stride = math.ceil(len(pulls) / count)
        count = math.ceil(len(pulls) / stride)
        z, by_field = like.new_zeros(d, n, count), like.new_zeros(n, count, like.shape[1], len(like))
        for e, (point, pull) in enumerate(zip(self.points, pulls, strict=True)):
            own = slice(e % stride, None, stride)
            z[:, own, e // stride], by_field[own, e // stride] = point[0, :, own], pull[..., own].permute(2, 1, 0)
        return z, bounded(by_field).mul_(stride)


def jacobians(
    experiment: Experiment,
    loss: FeatureLoss,
    theta: Tensor,
    directions: Tensor,
    starts: Particles,
    groups: int,
    rng: torch.Generator,
) -> Tensor:
    """(groups, K, q + p), from each run of the `starts`: along the `directions` (size, q), then by shared weights."""
    dynamics, named = experiment.dynamics, directions.shape[1]
    if dynamics.pair and dynamics.pair in dynamics.priors:  # Its few weights take finite differences too.
        own = torch.nn.functional.one_hot(dynamics.terms[dynamics.pair], len(theta))
        directions = torch.cat([directions, own.T.to(theta)], 1)
    q = directions.shape[1]
    taps = [*map(Linearised, dynamics.processes)]
    outputs = dynamics.frame.measured * (1 + experiment.pairs) + 1
    rows = theta + torch.nn.functional.pad(DIFFERENCE * directions.T, (0, 0, 1, max(outputs - q - 1, 0)))
    tapped = replace(experiment, dynamics=dynamics.replacing({tap.process: tap for tap in taps}))
    clouds, found, size = _ends(tapped, rows, starts, rng), [], starts.count // groups
    width = q + sum(process.shared for process in dynamics.processes)
    for k, (phi, (way, _)) in enumerate(zip(loss.features, experiment.grid.ways[-len(loss.features) :], strict=True)):
        for tap in taps if way.start is not None else ():  # Nothing before a fresh start can act on it.
            tap.points, tap.values = [], []
        with torch.enable_grad():
            ends = next(clouds)
            chosen = ends[:outputs].diagonal().sum()
        values = [value for tap in taps for value in tap.values]
        pulls = iter(torch.autograd.grad(chosen, values, retain_graph=True, materialize_grads=True) if values else ())
        used = [tap for tap in taps if tap.values]  # At a learned law's own time, no drift has acted.
        traces = [tap.traced([next(pulls)[:outputs] for _ in tap.values]) for tap in used]
        ends, each = ends.detach(), []
        moves = bounded((ends[1 : q + 1] - ends[0]) / DIFFERENCE)
        for some in (slice(g * size, (g + 1) * size) for g in range(groups)):
            slopes = _slopes(phi, ends[0, :, some], loss.grown[k] if loss.grown else 1)
            parts = [moves[..., some].mT.flatten(1) @ slopes.flatten(0, 1)]
            parts += [tap.process.pull(z[:, some], by[some], slopes) for tap, (z, by) in zip(used, traces, strict=True)]
            each.append(torch.cat(parts).T)
        found.append(torch.nn.functional.pad(torch.stack(each), (0, width - each[0].shape[1])).div_(size))
    joined = torch.cat(found, 1) if found[1:] else found[0]
    if q == named:
        return joined
    before = dynamics.drift.shared if isinstance(dynamics.drift, Process) else 0
    first, pair, drift, rest = joined.tensor_split([named, q, q + before], 2)
    return torch.cat([first, drift, pair, rest], 2)


def _ends(experiment: Experiment, rows: Tensor, starts: Particles, rng: torch.Generator) -> Iterator[Tensor]:
    """Each snapshot's coordinates and then its log weights, (B, outputs, n)."""
    for cloud in experiment.simulate(rows, starts, rng):
        weights = cloud.x.new_zeros(()) if cloud.log_weight is None else cloud.log_weight.clamp(min=-80)
        yield torch.cat([cloud.x, weights.expand_as(cloud.x[:, 0])[:, None]], 1)


def _slopes(phi: Features, ends: Tensor, grown: float) -> Tensor:
    """Of each path's pull on the means, by its outputs (outputs, n): (n, outputs, K).

    The means are these paths' own, so that growth which is the same for all moves none of them, even by chance.
    """
    z, weight, steps = ends[:-1], ends[-1].exp(), FEATURE_STEP / phi.gain
    probes = z + torch.nn.functional.pad(steps[:, 0].diag(), (0, 0, 0, 1))[..., None]
    scale = (weight * (phi.taper(probes) if phi.taper else z.new_ones(1, 1))).nan_to_num(0, 0, 0)[:, None]
    scale, pulls = scale / scale[-1].mean().clamp(min=1e-30), phi(probes)
    pulls.sub_((pulls[-1] * scale[-1]).nanmean(1, keepdim=True)).mul_(scale)
    pulls[:-1].sub_(pulls[-1]).div_(steps[..., None])
    if phi.counted:
        pulls[:, -1], pulls[-1, -1] = 0, weight / grown
    return pulls.permute(2, 0, 1).contiguous().nan_to_num_(0, 0, 0)
