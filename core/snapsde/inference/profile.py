"""The profile likelihood of a weakly held parameter, where the curvature at one place says nothing of the rest."""

from dataclasses import replace
from itertools import compress

import torch

from snapsde.inference.error_bars import Minimum, Z
from snapsde.inference.estimate import Estimate
from snapsde.optimize.gauss_newton import GaussNewton
from snapsde.optimize.monitor import Monitor

WEAK = 0.1
"""A standard error that changes the fields by this share is worth a profile."""
WALKS = ((0.75, 12), (1.33, 5))
"""The factor of each stride, and the most strides."""
STEEP = 12.0
"""A rise of χ² that ends a walk."""
FAR = 5.0
"""In standard errors."""
STEPS = 10
MOST_NAMES = 40
"""Each stride is a fit of all the rest."""


def profiled(minimum: Minimum, found: Estimate) -> Estimate:
    """Moves the weakest parameter far down and up, refitting the rest.

    Error bars widen to what χ² allows along the way. If it never rises, whatever has changed gets no number.
    """
    model, space, white, test = minimum.model, minimum.model.space, minimum.forecast.white, found.test
    dynamics, size = space.dynamics, space.dynamics.size
    if not (found.uncertainty and test and found.errors is not None and found.converged) or space.pinned:
        return found
    errors, metric = torch.cat([found.uncertainty.known, found.uncertainty.vague], 1), space.metric(minimum.theta)
    squares, axes = torch.linalg.eigh(errors.T @ metric @ errors)
    if not len(squares) or squares[-1] < (WEAK * space.fields(minimum.theta).norm()) ** 2:
        return found
    obstacles = {
        f"there are over {MOST_NAMES} parameters": size > MOST_NAMES,
        "the model does not fit": test.misfit > 2,
        "there are replicates": test.between,
    }
    for reason in compress(obstacles, obstacles.values()):
        return found.without(f"the profile likelihood of the weakest parameter, because {reason}")
    values, to_reported = dynamics.report(minimum.theta), dynamics.report_jacobian(minimum.theta)
    inverse = torch.linalg.inv_ex(to_reported).inverse
    weakest = int(((to_reported @ errors @ axes[:, -1]).square() * (inverse.T @ metric @ inverse).diagonal()).argmax())
    along = errors @ (to_reported[weakest] @ errors) / (to_reported[weakest] @ errors).square().sum()
    least = float((white @ minimum.residual).square().sum())
    rest = model.within(replace(space, pinned=(weakest,))).least_squares(minimum.target, white, minimum.theta)
    wider, lost = found.errors, torch.zeros_like(values, dtype=torch.bool)
    for factor, strides in WALKS:
        theta, rise, moved = minimum.theta, 0.0, torch.zeros_like(values)
        stride = torch.nn.functional.pad(along * (factor - 1) * values[weakest], (0, len(theta) - size))
        for _ in range(strides):
            if space.bounds and space.bounds.outside(theta + stride).any():
                break
            end = Monitor(STEPS).run(GaussNewton(lambda chi2: 0.1), rest, theta + stride)
            theta, stride = end.theta, (end.theta - theta) * factor
            if not (rise := end.loss - least) < STEEP:
                break
            moved = (dynamics.report(theta).abs() - values.abs()).abs()
            wider = wider.maximum(moved / max(rise, Z**2) ** 0.5)
        if rise < Z**2 and (moved > FAR * found.errors).any():
            lost |= (moved > Z * found.errors) | ((moved > found.errors) & (found.errors > values.abs() / 4))
            lost[weakest] = True
    return replace(found, errors=wider, undetermined=found.undetermined | {*compress(dynamics.names, lost)})
