"""The Jacobian of the feature means by every weight of a Gaussian process, from one backward pass along the paths.

One simulation has a row for each output: each coordinate at the end, and the log weight. Every row moves in the field
as linearised about the first, so one pass gives each output's derivative by the field at each step. The same rows carry
finite differences for the few other parameters.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.losses.features import FeatureLoss, Features, means
from snapsde.model.process import Process
from snapsde.model.term import Covariates, Field, ScaledTerm
from snapsde.objectives.low_fidelity import DIFFERENCE
from snapsde.simulation.experiment import Experiment

FEATURE_STEP = 1e-3
"""For the features' slopes, in their own widths."""
ENTRIES = {"cpu": 2**22, "cuda": 2**27}
"""Of the derivatives by the field that are held at once, beyond those of the fewest paths."""
FEWEST_PATHS = 48
STEEPEST = 1e3
"""Of a path's end, by anything. In a trial field, paths can part so fast that their derivatives overflow."""


class Linearised(ScaledTerm):
    """A process near the first row's points. It keeps those `points`, and each of its `values`."""

    def __init__(self, process: Process) -> None:
        self.process, self.role, self.weights, self.breaks = process, process.role, process.size, process.breaks
        self.points: list[Tensor] = []
        self.values: list[Tensor] = []

    def during(self, theta: Tensor, time: float) -> Tensor:
        return self.process.during(theta, time)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        matrix = self.process.at(theta[:1])
        value, slopes = self.process.field(matrix), self.process.slopes(matrix)

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            self.points.append(here := z[:1].detach())
            self.values.append(value(here, t).expand(len(z), -1, -1).requires_grad_())
            if z.shape[1] <= 4:
                return self.values[-1] + (slopes(here) * (z - here)[:, None]).sum(2)
            return self.values[-1] + torch.einsum("ijn,bjn->bin", slopes(here), z - here)

        return field

    def traced(self, pulls: list[Tensor]) -> tuple[Tensor, Tensor]:
        """With the ends' derivatives (O, rows, n) by each value so far: the arguments of `Process.pull`."""
        return torch.stack(self.points, 3)[0], torch.stack(pulls).nan_to_num(0, 0, 0).clamp(
            -STEEPEST, STEEPEST
        ).permute(3, 0, 2, 1).contiguous()


def jacobians(
    experiment: Experiment,
    loss: FeatureLoss,
    averages: Tensor,
    theta: Tensor,
    directions: Tensor,
    starts: Particles,
    groups: int,
    rng: torch.Generator,
) -> Tensor:
    """(groups, K, q + p), from each run of the `starts`: along the `directions` (size, q), then by the shared weights.

    `averages` are the features' sums for each path, from a larger simulation.
    """
    dynamics, q = experiment.dynamics, directions.shape[1]
    taps = [*map(Linearised, dynamics.processes)]
    outputs = dynamics.frame.dim * (1 + experiment.pairs) + 1
    rows = theta + torch.nn.functional.pad(DIFFERENCE * directions.T, (0, 0, 1, max(outputs - q - 1, 0)))
    tapped = replace(experiment, dynamics=dynamics.replacing({tap.process: tap for tap in taps}))
    clouds, found = _ends(tapped, rows, starts, rng), []
    width = q + sum(process.shared for process in dynamics.processes)
    for k, (phi, own) in enumerate(zip(loss.features, averages.split(loss.sizes, 1), strict=True)):
        with torch.enable_grad():
            ends = next(clouds)
            chosen = ends[:outputs].diagonal().sum()
        values = [value for tap in taps for value in tap.values]
        pulls = iter(torch.autograd.grad(chosen, values, retain_graph=True, materialize_grads=True) if values else ())
        used = [tap for tap in taps if tap.values]  # At a learned law's own time, no drift has acted.
        traces = [tap.traced([next(pulls)[:outputs] for _ in tap.values]) for tap in used]
        first, moves = (
            ends[0].detach(),
            ((ends[1 : q + 1] - ends[0]) / DIFFERENCE).detach().nan_to_num(0, 0, 0).clamp(-STEEPEST, STEEPEST),
        )
        most = ENTRIES[theta.device.type] // (phi.size * max(len(values), outputs) * outputs) + FEWEST_PATHS
        each = []
        for paths in torch.arange(starts.count).view(groups, -1):
            totals = [theta.new_zeros((), dtype=first.dtype)] * (1 + len(used))
            for some in (slice(int(part[0]), int(part[-1]) + 1) for part in paths.tensor_split(len(paths) // most + 1)):
                slopes = _slopes(phi, first[:, some], own, loss.grown[k] if loss.grown else 1)
                parts = [slopes.flatten(0, 1).T @ moves[..., some].permute(2, 1, 0).flatten(0, 1)]
                parts += [
                    tap.process.pull(z[:, some], by[some], slopes) for tap, (z, by) in zip(used, traces, strict=True)
                ]
                totals = [*map(torch.add, totals, parts)]
            each.append(torch.cat([totals[0], *map(Process.by_weight, dynamics.processes, totals[1:])], 1))
        found.append(
            torch.nn.functional.pad(torch.stack(each), (0, width - each[0].shape[1])) * (groups / starts.count)
        )
    return torch.cat(found, 1)


def _ends(experiment: Experiment, rows: Tensor, starts: Particles, rng: torch.Generator) -> Iterator[Tensor]:
    """Each snapshot's coordinates and then its log weights, (B, outputs, n)."""
    for cloud in experiment.simulate(rows, starts, rng):
        weights = cloud.x.new_zeros(()) if cloud.log_weight is None else cloud.log_weight.clamp(min=-80)
        yield torch.cat([cloud.x, weights.expand_as(cloud.x[:, 0])[:, None]], 1)


def _slopes(phi: Features, ends: Tensor, averages: Tensor, grown: float) -> Tensor:
    """Of each path's pull on the means, by its outputs (outputs, n): (n, outputs, K)."""
    z, weight, steps = ends[:-1], ends[-1].exp(), FEATURE_STEP / phi.gain
    probes = z + torch.nn.functional.pad(steps[:, 0].diag(), (0, 0, 0, 1))[..., None]
    scale = weight / averages[1, 0].clamp(min=1e-12).to(z) * (phi.taper(probes)[:, None] if phi.taper else 1)
    pulls = (phi(probes) - means(averages).to(z)[:, None]).mul_(scale)
    pulls[:-1].sub_(pulls[-1]).div_(steps[..., None])
    if phi.counted:
        pulls[:, -1], pulls[-1, -1] = 0, weight / grown
    return pulls.permute(2, 0, 1).contiguous().nan_to_num_(0, 0, 0)
