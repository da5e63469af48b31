"""Starting values, which come from the data's scales or from the user."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from snapsde.errors import InputError, unknown
from snapsde.methods.bounds import Bounds
from snapsde.methods.geometry import Geometry
from snapsde.methods.magnitudes import START_BLUR, Balance
from snapsde.methods.task import Task
from snapsde.model.dynamics import as_matrix
from snapsde.model.formula import Formulas
from snapsde.model.stepping import generator
from snapsde.model.term import START_NOISE
from snapsde.snapshots import Array, numbers

PULL = 0.5
"""Formulas start as near as they can to the drift -PULL z. A drift of zero would hide m in k*(m - x)."""
PLAUSIBLE = 30
"""The largest field, in the frame, with which a formula's plain start is worth a try."""
GUESSES = 384
MOST_GUESSED = 40
"""Among more parameters, no guess lands near the answer."""
SPEEDS = (0.3, 30)
"""The range of the guesses' drifts, in the frame."""
SCATTER = 0.7
"""Of the logarithm of a guess, about its natural size."""


def starts(task: Task, init: Mapping[str, float]) -> list[Tensor]:
    """Parameter vectors to search from, the most promising first."""
    dynamics, geometry = task.dynamics, Geometry(task)
    theta, natural = dynamics.start(generator(task.stream(0), torch.device("cpu"))), Balance(dynamics, 1)
    for turn, (name, value) in enumerate(natural.values().items()):  # Equal values can be a saddle, by symmetry.
        theta[dynamics.names.index(name)] = value * (1 if name in natural.chosen else 1 + 0.2 * math.cos(2.4 * turn))
    free = [i for i, name in enumerate(dynamics.names) if name in natural.names and name not in init]
    theta = _bounded(task, _with_values(task, theta, init))
    if not all(
        geometry.field(term, theta[slots]).isfinite().all()
        for term, slots in dynamics.terms
        if isinstance(term, Formulas)
    ):
        raise InputError("The equation is not finite at the data. Check its formulas and any starting values.")
    # Thresholds and exponents keep their natural size. A gentle field would push them to where they have no effect.
    if not free:
        return [theta]
    bends = geometry.bends(theta)
    linear = [i for i in free if not bends[i]]
    for _, slots in dynamics.terms:  # A term that has nothing else must move them.
        linear += [] if {*linear} & {*slots.tolist()} else [i for i in slots.tolist() if i in free]
    gentle = _bounded(task, _nearest_to_gentle(task, geometry, theta, linear))
    return [gentle, theta] if geometry.fields(theta).norm() < PLAUSIBLE else [gentle]


def guesses(task: Task, first: Tensor, init: Mapping[str, float]) -> Tensor | None:
    """Many more (B, size), after `first` itself: faster and slower, and scattered. Values that the user gave stay."""
    dynamics, rng = task.dynamics, np.random.default_rng(task.stream(14))
    if dynamics.size > MOST_GUESSED:
        return None
    found, bounds = np.tile(first.cpu().numpy(), (GUESSES, 1)), task.bounds or Bounds.of(dynamics, {})
    limits = torch.stack([bounds.low, bounds.high], 1).tolist()
    free = np.array([name not in init and i not in task.pinned for i, name in enumerate(dynamics.names)], bool)
    for turn, theta in enumerate(found[1:]):
        speed, new = math.exp(rng.uniform(*np.log(SPEEDS))), theta.copy()
        for (term, slots), level in zip(dynamics.terms, (speed, speed**0.5), strict=False):
            own, shifts = slots.cpu().numpy(), rng.normal(size=len(slots))
            new[own] = level * (shifts / 2 if term is dynamics.drift else theta[own] * np.exp(SCATTER * shifts) / 2)
        natural = Balance(dynamics, speed, rng)
        for name, value in natural.values().items():
            sign = rng.choice([-1, 1]) if turn % 4 == 0 else 1  # People write formulas for positive parameters.
            i, scatter = dynamics.names.index(name), 1 if name in natural.chosen else sign * rng.lognormal(0, SCATTER)
            new[i] = value * scatter
            low, high = limits[i]
            if not low <= new[i] <= high:
                beyond = low + abs(new[i]) if new[i] < low else high - abs(new[i])
                new[i] = rng.uniform(low, high) if math.isfinite(high - low) else beyond
        theta[free] = new[free]
    return torch.stack([_bounded(task, theta) for theta in first.new_tensor(found)])


def _bounded(task: Task, theta: Tensor) -> Tensor:
    return task.bounds.clipped(theta) if task.bounds else theta


def _with_values(task: Task, theta: Tensor, init: Mapping[str, float]) -> Tensor:
    names, wanted = task.dynamics.names, task.dynamics.report(theta)
    for name, value in init.items():
        if name not in names:
            raise unknown("parameter", name, names)
        wanted[i := names.index(name)] = float(numbers(value, f"The start of {name}"))
        if task.bounds and not task.bounds.low[i] <= wanted[i] <= task.bounds.high[i]:
            raise InputError(f"The start of {name}, {value:g}, lies outside its bounds.")
    return task.dynamics.reporting(theta, wanted) if init else theta


def _nearest_to_gentle(task: Task, geometry: Geometry, theta: Tensor, free: list[int]) -> Tensor:
    """Measurement noise starts as a share of the narrowest snapshot's spread."""
    from scipy.optimize import least_squares  # Slow to import, and only formulas need it.

    drift, diffusion = geometry.dynamics.drift, geometry.dynamics.diffusion
    noise = torch.full_like(geometry.points(diffusion), START_NOISE)
    goals = [-PULL * geometry.points(drift), as_matrix(noise) if diffusion.matrix else noise]
    if task.dynamics.blur:
        narrowest = torch.stack([cloud.std(1, keepdim=True) for cloud in task.clouds]).amin(0)
        goals.append(START_BLUR * narrowest.clamp(0.01, 1).double().expand_as(geometry.z))
    goal, units = geometry.joined(goals), theta[free].where(theta[free] != 0, 1)

    def at(multiples: Array) -> Tensor:
        return theta.index_copy(0, torch.tensor(free, device=theta.device), units * theta.new_tensor(multiples))

    found = least_squares(
        lambda multiples: (geometry.fields(at(multiples)) - goal).nan_to_num(1e100, 1e100, -1e100).cpu().numpy(),
        np.ones(len(free)),
        lambda multiples: (geometry.jacobian(at(multiples))[:, free] * units).cpu().numpy(),
        method="lm" if len(goal) >= len(free) else "trf",
        x_scale="jac",
        ftol=1e-3,
        max_nfev=200,
    )
    return at(found.x)
