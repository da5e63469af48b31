"""Profile intervals and posterior draws for named parameters, where a Gaussian about the estimate would be wrong."""

from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.inference.error_bars import Minimum, Z
from snapsde.inference.estimate import Estimate
from snapsde.inference.surrogate import ABOVE_ZERO, MOST_NAMES, Surrogate
from snapsde.inference.traces import WEAK, Trace, traced
from snapsde.objectives.space import ParameterSpace
from snapsde.rng import Seed, Stream, even_normals

DRAWS = 256
GAUSSIAN = 0.15
"""In standard errors: the most that the surrogate may depart from a Gaussian, at the ends of its intervals."""
ROUNDS, PRECISION = 30, 0.01
"""Of the search for an interval's end, and how near Z its root of χ² must come."""
BY_CHANCE = 3.0
"""Along a vague direction, much of χ²'s curvature is chance. Its error is taken to be so many times wider."""
FAR = 4.0
"""In standard errors. If χ² has hardly risen so far out, they are widened to the intervals."""
FLAT = 1.0
"""If the root of χ² rises by less on the way to infinity, the estimate itself means nothing."""
MISSED = 0.05
"""The χ² between a draw and its target above which it has not arrived."""
WRONG = 2.0
"""Above this misfit, the rise of a simulated χ² comes from the model's own error."""


@dataclass(frozen=True, eq=False)
class Ends:
    """Of each profile, downwards and then upwards: the `values` (2p, p), the `roots`, and whether it is `infinite`.

    They passed through the points in `visited` (n, 2p, p).
    """

    values: Tensor
    roots: Tensor
    infinite: Tensor
    visited: Tensor


def profiled(found: Estimate, space: ParameterSpace, seed: Seed, minimum: Minimum | None = None) -> Estimate:
    """With a `minimum` of simulated moments, the weakest directions are traced by simulation."""
    dynamics, uncertainty, p = space.dynamics, found.uncertainty, len(space.dynamics.names)
    if not (uncertainty and found.test and found.errors is not None and found.converged and p) or space.pinned:
        return found
    errors, theta = torch.cat([uncertainty.known, BY_CHANCE * uncertainty.vague], 1), found.theta
    if not (errors.any() and errors.isfinite().all()):
        return found
    anchor, step = uncertainty.centre or (theta, theta.new_zeros(p))
    surrogate, values = Surrogate.of(space, anchor, errors, theta, step), dynamics.report(theta)
    traces: list[Trace] = []
    untraceable, stderr = p > MOST_NAMES or found.test.misfit > WRONG, found.errors
    if minimum and untraceable and surrogate.sizes[0] > WEAK * surrogate.centre.norm():
        reason = f"there are over {MOST_NAMES} parameters" if p > MOST_NAMES else "the model does not fit"
        found = found.without(f"the profile likelihood by simulation, because {reason}")
    elif minimum and not untraceable:
        flipped = replace(minimum, theta=torch.cat([theta, minimum.theta[p:]]))
        surrogate, traces = traced(minimum if flipped.theta.equal(minimum.theta) else flipped, surrogate, values)
    if not surrogate.bends and _gaussian(surrogate, values):
        principal = replace(uncertainty, known=surrogate.errors)
        return found if uncertainty.vague.any() else replace(found, uncertainty=principal)
    if p > MOST_NAMES:
        formulas = any(not term.scaled for term in dynamics.named)
        return (
            found.without(f"the profile likelihood, because there are over {MOST_NAMES} parameters")
            if formulas
            else found
        )
    ends = _ends(surrogate, values)
    intervals, lost, beyond = _intervals(surrogate, values, ends, traces)
    pool = torch.cat([ends.visited.flatten(0, 1), beyond, *(node.values[None] for t in traces for node in t.nodes)])
    targets = even_normals(DRAWS, len(surrogate.sizes), seed.of(Stream.POSTERIOR)).to(theta)
    draws = surrogate.theta(_draws(surrogate, values, pool, targets))
    reach = (intervals - values[:, None]).abs().nan_to_num(0, 0, 0).amax(1) * any(
        node.root < Z and node.w[trace.axis].abs() > FAR for trace in traces for node in trace.nodes
    )
    undetermined = found.undetermined | {*compress(dynamics.names, lost)}
    return replace(found, intervals=intervals, draws=draws, errors=stderr.maximum(reach / Z), undetermined=undetermined)


def _gaussian(surrogate: Surrogate, values: Tensor) -> bool:
    """Whether straight lines from the estimate reach the χ² that its errors promise, within any bounds."""
    errors, bounds = surrogate.to_values @ surrogate.errors, surrogate.bounds
    ways = torch.cat([torch.nn.functional.normalize(errors, dim=1, eps=1e-300), torch.eye(errors.shape[1]).to(errors)])
    ends = values + (w := Z * torch.cat([ways, -ways])) @ errors.T
    here, there = surrogate(torch.cat([values[None], ends])).tensor_split([1])
    inside = ((bounds.low <= ends) & (ends <= bounds.high)).all()
    return bool(inside and ((there - here - surrogate.padded(w)).norm(dim=1) < GAUSSIAN * Z).all() and here.norm() < 1)


def _draws(surrogate: Surrogate, values: Tensor, pool: Tensor, targets: Tensor) -> Tensor:
    """Values whose residuals are the `targets`, each from the nearest in the `pool`.

    A search can stall on the way to infinity. It then begins again from a draw that is not far out, on either side.
    """
    goals, bounds = surrogate.padded(targets), surrogate.bounds

    def nearest(pool: Tensor, rows: Tensor | slice) -> Tensor:
        return pool[torch.cdist(goals[rows], surrogate(pool).nan_to_num(1e9, 1e9, -1e9)).argmin(1)]

    found, costs = surrogate.solver.solve(nearest(pool, slice(None)), goals, bounds.low, bounds.high)
    flips = _flips(found, values)
    tame = torch.cat([values[None], found[(flips > 0).all(1)]])
    for signs in (flips.abs(), flips):
        if (rows := (costs > MISSED) & (flips < 0).any(1)).any():
            again, left = surrogate.solver.solve(
                nearest(tame, rows) * signs[rows], goals[rows], bounds.low, bounds.high
            )
            found[rows] = again.where((left < costs[rows])[:, None], found[rows])
            costs[rows] = left.minimum(costs[rows])
    return found


def _flips(far: Tensor, values: Tensor) -> Tensor:
    """-1 for each parameter that has run off towards zero or infinity, and otherwise 1."""
    return 1 - 2 * ((far / values).abs().log().abs() > 2).to(values)


def _ends(surrogate: Surrogate, values: Tensor) -> Ends:
    """Each parameter is held further and further out, with the rest refitted, until χ² has risen by Z².

    A stride changes it by a few times at most, so that it passes no region that the data exclude.
    """
    p, solver, bounds = len(values), surrogate.solver, surrogate.bounds
    own, sides = torch.eye(p, dtype=torch.bool, device=values.device).repeat(2, 1), values.new_ones(2 * p)
    sides[:p], least = -1, surrogate(values[None]).square().sum()
    small = 3 / solver.jacobian(surrogate.values[None])[0].norm(dim=0).clamp(min=1e-100).repeat(2)
    error = (surrogate.to_values @ surrogate.errors).norm(dim=1).repeat(2)
    x, roots, start = values.repeat(2 * p, 1), 0 * sides, values.repeat(2)
    limit, outer, high = torch.cat([bounds.low, bounds.high]), sides * torch.inf, roots + torch.inf
    infinite, stride, visited, before = sides == 0, Z * error, [x.clone()], x.clone()
    active = (error > 0) & (start != limit)
    for turn in range(ROUNDS):
        if not active.any():
            break
        inner = x[own]
        longest = torch.where(sides * inner < 0, 0.6, 1.5) * inner.abs() + small
        share = ((Z - roots) / (high - roots)).clamp(0.1, 0.9) if turn % 4 < 3 else 0 * roots + 0.5
        trial = (inner + sides * stride.minimum(longest)).where(outer.isinf(), inner + share * (outer - inner))
        trial = trial.minimum(limit).where(sides > 0, trial.maximum(limit))[:, None]
        ends = (trial.where(own, end)[active] for end in (bounds.low, bounds.high))
        new, root = x.clone(), roots.clone()
        new[active], costs = solver.solve(x[active], surrogate.padded(x[active, :0]), *ends)
        root[active] = (costs - least).clamp(min=0).sqrt()
        passed = active & (root > Z + PRECISION)
        outer, high, kept = (
            trial[:, 0].where(passed, outer),
            root.clamp(max=3 * Z).where(passed, high),
            active & ~passed,
        )
        moved, rise = (new[own] - inner).abs(), root - roots
        stride = (moved * (Z - root) / rise.clamp(min=1e-9)).where(kept, stride)
        before[kept], x[kept], roots[kept] = x[kept], new[kept], root[kept]
        visited.append(x.clone())
        # On the way to infinity, each tenfold stride moves the fields less than the last.
        still = (surrogate(x) - surrogate(before)).norm(dim=1) < 2 * PRECISION
        infinite |= kept & still & (sides * x[own] > 10 * (start.abs() + small)) & outer.isinf()
        narrow = (outer - x[own]).abs() < 1e-3 * (x[own] - start).abs().minimum(x[own].abs() + small)
        active &= ~(infinite | narrow | (x[own] == limit) | (roots > Z - PRECISION))
    return Ends(x, roots, infinite | (active & outer.isinf()), torch.stack(visited))


def _intervals(surrogate: Surrogate, values: Tensor, ends: Ends, traces: list[Trace]) -> tuple[Tensor, Tensor, Tensor]:
    """(p, 2); which estimates mean nothing; and some values (n, p) on the far side of infinity.

    A ratio passes through infinity as its denominator passes zero (Fieller, 1954). If that is as good as the estimate,
    even its sign is open.
    """
    p, bounds = len(values), surrogate.bounds
    limits = torch.stack([bounds.low, bounds.high])
    found, infinite = ends.values.view(2, p, p).diagonal(dim1=1, dim2=2), ends.infinite.view(2, p)
    flips = _flips(ends.values, values).where(ends.infinite[:, None], 1)
    mirrored, through = (ends.values * flips).clamp(*limits), ends.infinite.clone()
    if through.any():  # The rest make up for the change of sign.
        own, start = torch.eye(p).to(through).repeat(2, 1)[through], mirrored[through]
        nothing, held = surrogate.padded(start[:, :0]), (start.where(own, limit) for limit in limits)
        mirrored[ends.infinite], costs = surrogate.solver.solve(start, nothing, *held)
        opposite = (start * ends.values[through])[own] < 0
        through[ends.infinite] = opposite & (costs < surrogate(ends.values[through]).square().sum(1) + FLAT)
    flat = ends.infinite & (ends.roots < FLAT)
    infinite, lost = infinite | (flat & through).view(2, p).any(0), flat.view(2, p).any(0)
    for trace in (trace for trace in traces if trace.open and trace.nodes[-1].root < Z):
        before, last = (node.values for node in trace.nodes[-2:])
        growing = (last.abs() > 1.5 * values.abs()) & (last.abs() > 1.1 * before.abs())
        growing &= (last - values).abs() > _conditional_errors(surrogate, trace) * Z
        infinite = infinite | torch.stack([growing & (last < 0), growing & (last > 0)])
        lost = lost | (growing & (trace.nodes[-1].root < FLAT))
    found = limits.where(infinite, found)
    lost = lost | (found.isinf().any(0) & (found[0] < 0) & (found[1] > 0))
    return found.where(found != ABOVE_ZERO * surrogate.values, 0).T, lost, mirrored[through]


def _conditional_errors(surrogate: Surrogate, trace: Trace) -> Tensor:
    """Each parameter's, apart from the axis that was traced."""
    errors = surrogate.to_values @ surrogate.errors
    return errors.index_fill(1, errors.new_tensor(trace.axis, dtype=torch.long), 0).norm(dim=1)
