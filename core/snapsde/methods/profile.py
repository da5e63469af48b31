"""Whether a weakly held estimate lies in a long valley, where the curvature at one place says nothing of the rest."""

from dataclasses import replace
from itertools import compress, islice

import torch
from torch import Tensor

from snapsde.methods.error_bars import Minimum, Z
from snapsde.methods.geometry import Geometry
from snapsde.methods.low_fidelity import LowFidelity
from snapsde.methods.task import Estimate, Task

WEAK = 0.1
"""A standard error that changes the fields by this share is worth a walk."""
WALKS = ((0.75, 12), (1.33, 5))
"""The factor of each stride, and the most strides."""
STEEP = 12.0
"""A rise of χ² that ends a walk."""
FAR = 5.0
"""In standard errors."""
GAIN = 1.0
STEPS = 10
MOST_NAMES = 40


def profiled_likelihood(task: Task, minimum: Minimum, found: Estimate) -> tuple[Estimate, Tensor | None]:
    """Moves far along the weakest direction, refitting the rest.

    Error bars widen to what χ² allows along the way. If it never rises, whatever has changed gets no number. With
    the estimate comes any place that fits better.
    """
    dynamics, sketch, white, size = task.dynamics, minimum.sketch, minimum.white, task.dynamics.size
    if not (found.spread and found.test and found.errors is not None and 0 < size <= MOST_NAMES) or task.pinned:
        return found, None
    slopes, to_reported = sketch.geometry.jacobian(minimum.theta), dynamics.report_jacobian(minimum.theta)
    errors = torch.cat([found.spread.known, found.spread.vague], 1)
    if not errors.shape[1] or found.test.misfit > 2 or found.test.between or not found.converged:
        return found, None
    _, strengths, axes = torch.linalg.svd(slopes @ errors, full_matrices=False)
    if strengths[0] < WEAK * sketch.geometry.fields(minimum.theta).norm():
        return found, None
    values, effects = (
        dynamics.report(minimum.theta),
        torch.linalg.solve_ex(to_reported, slopes, left=False).result.norm(dim=0),
    )
    weakest = int(((to_reported @ errors @ axes[0]).abs() * effects).argmax())
    along = errors @ (to_reported[weakest] @ errors) / (to_reported[weakest] @ errors).square().sum()
    held = sketch.seen_by(Geometry(replace(task, pinned=(weakest,))))
    target, least = sketch(minimum.theta) - minimum.residual, float((white @ minimum.residual).square().sum())
    best: tuple[float, Tensor | None] = least - GAIN, None
    wider, lost = found.errors, torch.zeros_like(values, dtype=torch.bool)
    for factor, strides in WALKS:
        theta, rise, moved = minimum.theta, 0.0, torch.zeros_like(values)
        stride = torch.nn.functional.pad(along * (factor - 1) * values[weakest], (0, len(theta) - size))
        for _ in range(strides):
            if task.bounds and task.bounds.outside(theta + stride).any():
                break
            before, (theta, chi2) = theta, _refitted(held, theta + stride, target, white)
            stride = (theta - before) * factor
            best = min(best, (chi2, theta), key=lambda place: place[0])
            if not (rise := chi2 - least) < STEEP:
                break
            moved = (dynamics.report(theta).abs() - values.abs()).abs()
            wider = wider.maximum(moved / max(rise, Z**2) ** 0.5)
        if rise < Z**2 and (moved > FAR * found.errors).any():
            lost |= (moved > Z * found.errors) | ((moved > found.errors) & (found.errors > values.abs() / 4))
            lost[weakest] = True
    return replace(found, errors=wider, undetermined=found.undetermined | {*compress(dynamics.names, lost)}), best[1]


def _refitted(sketch: LowFidelity, theta: Tensor, target: Tensor, white: Tensor) -> tuple[Tensor, float]:
    path = islice(sketch.descent(theta, target, white, lambda chi2: 0.1), STEPS)
    return [(theta, float((white @ (sketch(theta) - target)).square().sum())), *path][-1]
