"""Starting values, which come from the data's scales or from the user."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from snapsde.errors import InputError, unknown
from snapsde.methods.geometry import Geometry
from snapsde.methods.task import Task
from snapsde.model.dynamics import Dynamics, as_matrix
from snapsde.model.formula import Formulas
from snapsde.model.stepping import generator
from snapsde.model.term import START_NOISE
from snapsde.snapshots import Array, numbers

PULL = 0.5
"""Formulas start as near as they can to the drift -PULL z. A drift of zero would hide m in k*(m - x)."""
START_BLUR = 0.3
"""Measurement noise starts at this share of the narrowest snapshot's spread."""
PLAUSIBLE = 30
"""The largest field, in the frame, with which a formula's plain start is worth a try."""


def starts(task: Task, init: Mapping[str, float]) -> list[Tensor]:
    """Parameter vectors to search from, the most promising first."""
    dynamics, geometry = task.dynamics, Geometry(task)
    theta = dynamics.start(generator(task.stream(0), torch.device("cpu")))
    in_formulas = {name for term, _ in dynamics.terms if isinstance(term, Formulas) for name in term.names}
    free = [i for i, name in enumerate(dynamics.names) if name in in_formulas and name not in init]
    theta[free] *= torch.linspace(1.1, 0.6, len(free)).to(theta)  # Equal values can be a saddle, by symmetry.
    theta = _with_values(dynamics, theta, init)
    for term, slots in dynamics.terms:
        fixed = isinstance(term, Formulas) and not {*slots.tolist()} & {*free}
        if fixed and not geometry.field(term, theta[slots]).isfinite().all():
            raise InputError("The equation is not finite at the data. Check its formulas and any starting values.")
    if not free:
        return [theta]
    gentle = _nearest_to_gentle(task, geometry, theta, free)
    return [gentle, theta] if geometry.fields(theta).norm() < PLAUSIBLE else [gentle]


def _with_values(dynamics: Dynamics, theta: Tensor, init: Mapping[str, float]) -> Tensor:
    """Newton's method for the θ whose named parameters have these values, in the data's units."""
    if not init:
        return theta
    p, wanted = len(dynamics.names), dynamics.report(theta)
    for name, value in init.items():
        if name not in dynamics.names:
            raise unknown("parameter", name, dynamics.names)
        wanted[dynamics.names.index(name)] = float(numbers(value, f"The start of {name}"))
    for _ in range(8):
        theta[:p] += torch.linalg.solve_ex(
            dynamics.report_jacobian(theta), wanted - dynamics.report(theta)
        ).result.nan_to_num(0, 0, 0)
    return theta


def _nearest_to_gentle(task: Task, geometry: Geometry, theta: Tensor, free: list[int]) -> Tensor:
    from scipy.optimize import least_squares  # Slow to import, and only formulas need it.

    drift, diffusion = geometry.dynamics.drift, geometry.dynamics.diffusion
    noise = torch.full_like(geometry.points(diffusion), START_NOISE)
    goals = [-PULL * geometry.points(drift), as_matrix(noise) if diffusion.matrix else noise]
    if task.dynamics.blur:
        narrowest = torch.stack([cloud.std(1, keepdim=True) for cloud in task.clouds]).amin(0)
        goals.append(START_BLUR * narrowest.clamp(0.01, 1).double().expand_as(geometry.z))
    goal = geometry.joined(goals)

    def at(values: Array) -> Tensor:
        return theta.index_copy(0, torch.tensor(free, device=theta.device), theta.new_tensor(values))

    def residual(values: Array) -> Array:
        return (geometry.fields(at(values)) - goal).cpu().numpy()

    for shrink in (1, 1e-3, 1e-6, 1e-12):  # In large units, exp(k*x) overflows at k = 1.
        first = shrink * theta[free].cpu().numpy()
        if np.abs(residual(first)).max() < 1e100:
            found = least_squares(
                residual,
                first,
                lambda values: geometry.jacobian(at(values))[:, free].cpu().numpy(),
                method="lm",
                x_scale="jac",
                ftol=1e-3,
                max_nfev=200,
            )
            return at(found.x)
    raise InputError("The formulas are not finite at the data. Check them, or give starting values with init.")
