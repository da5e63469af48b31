"""Starting values, which come from the data's scales or from the user."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from snapsde.data.couplings import SHARES, straight_lines
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array, numbers
from snapsde.errors import InputError, unknown
from snapsde.model.magnitudes import START_MEASUREMENT_NOISE, Balance
from snapsde.model.process import GrowthProcess
from snapsde.model.term import START_NOISE, Term, as_matrix
from snapsde.objectives.bounds import Bounds
from snapsde.objectives.space import ParameterSpace
from snapsde.rng import Seed, Stream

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
LINE_ERROR = 2.0
"""In the frame: how far the velocity of a usual straight line is taken to lie from the field."""
ROBUST_ROUNDS = 4
QUIETER = (0.05, 0.5)
"""The range of the noise that goes with straight lines, as a share of the usual start."""


def starts(space: ParameterSpace, init: Mapping[str, float], seed: Seed) -> list[Tensor]:
    """Parameter vectors to search from, the most promising first."""
    dynamics, natural = space.dynamics, Balance(space.dynamics, 1)
    theta = dynamics.start(seed.of(Stream.START).on(torch.device("cpu")))
    for turn, (names, value, chosen) in enumerate(natural.values()):  # Equal values can be a saddle, by symmetry.
        theta[[*map(dynamics.names.index, names)]] = value * (1 if chosen else 1 + 0.2 * math.cos(2.4 * turn))
    theta = space.clipped(_with_values(space, theta, init))
    written = {
        term: slots for term, slots in dynamics.terms.items() if not term.scaled and term not in dynamics.networks
    }
    if not all(space.field(term, theta[slots]).isfinite().all() for term, slots in written.items()):
        raise InputError("The equation is not finite at the data. Check its formulas and any starting values.")
    movable = {i for term, slots in written.items() if term.role != "observation" for i in slots.tolist()}
    if not (free := [i for i, name in enumerate(dynamics.names) if i in movable and name not in init]):
        return [theta]
    # Thresholds and exponents keep their natural size. A gentle field would push them to where they have no effect.
    curvatures = space.curvatures(theta)
    linear = [i for i in free if not curvatures[i]]
    for slots in written.values():  # A term that has nothing else must move them.
        linear += [] if {*linear} & {*slots.tolist()} else [i for i in slots.tolist() if i in free]
    gentle = space.clipped(_nearest_to_gentle(space, theta, linear))
    return [gentle, theta] if space.fields(theta).norm() < PLAUSIBLE else [gentle]


def guesses(space: ParameterSpace, first: Tensor, init: Mapping[str, float], seed: Seed) -> Tensor:
    """Many more (B, size), after `first` itself: faster and slower, and scattered. Values that the user gave stay."""
    dynamics, rng = space.dynamics, np.random.default_rng(int(seed.of(Stream.GUESSES)))
    found, bounds = np.tile(first.cpu().numpy(), (GUESSES, 1)), space.bounds or Bounds.of(dynamics, {})
    limits = torch.stack([bounds.low, bounds.high], 1).tolist()
    free = np.array([name not in init and i not in space.pinned for i, name in enumerate(dynamics.names)], bool)
    for turn, theta in enumerate(found[1:]):
        speed, new = math.exp(rng.uniform(*np.log(SPEEDS))), theta.copy()
        for term, slots, level in zip(dynamics.terms, dynamics.slots, (speed, speed**0.5), strict=False):
            own, shifts, signed = (
                slots.cpu().numpy(),
                rng.normal(size=len(slots)),
                term is dynamics.drift and term.scaled,
            )
            new[own] = level * (shifts / 2 if signed else theta[own] * np.exp(SCATTER * shifts) / 2)
        for names, value, chosen in Balance(dynamics, speed, rng).values():
            sign = rng.choice([-1, 1]) if turn % 4 == 0 else 1  # People write formulas for positive parameters.
            scatter = 1 if chosen else sign * rng.lognormal(0, SCATTER)
            for i in map(dynamics.names.index, names):
                new[i], (low, high) = value * scatter, limits[i]
                if not low <= new[i] <= high:
                    beyond = low + abs(new[i]) if new[i] < low else high - abs(new[i])
                    new[i] = rng.uniform(low, high) if math.isfinite(high - low) else beyond
        theta[free] = new[free]
    return torch.stack([*map(space.clipped, first.new_tensor(found))])


def at_rest(space: ParameterSpace, first: Tensor, given: bool) -> Tensor:
    """For Gaussian processes: no drift, and the growth that the data suggest."""
    if not isinstance(growth := space.dynamics.growth, GrowthProcess):
        return first
    return first.index_copy(0, space.dynamics.terms[growth][: growth.shared], growth.begun(space.series))


def along_transport(space: ParameterSpace, first: Tensor, given: bool) -> Tensor:
    """Likewise, with the drift nearest the straight lines of optimal transport, and the noise that they leave.

    A line that goes against its neighbours stands for growth or for chance, so the regression is a robust one. Values
    that the user has `given` stay.
    """
    dynamics, rest = space.dynamics, at_rest(space, first, given)
    (drift, slots), (z, velocities) = next(iter(dynamics.processes.items())), straight_lines(space.series)
    z, velocities, errors = z.to(rest), velocities.to(rest), rest.new_full(z.shape[1:], LINE_ERROR)

    series = space.series
    models = [dynamics.under(series.conditions[k]) for _, k in series.gaps] if series.design.names else [dynamics]
    each = [*zip(models, z.chunk(len(models), 1), strict=True)]
    inputs = torch.cat([drift.inputs(own, model.covariates) for model, own in each], 1)

    def missed(theta: Tensor) -> Tensor:
        fields = [model.bind(theta[None], z.dtype)[0](own[None], z.new_tensor(0.5))[0] for model, own in each]
        return velocities - torch.cat(fields, 1)

    for _ in range(ROBUST_ROUNDS):
        theta = rest.index_copy(0, slots[: drift.shared], drift.nearest(inputs, missed(rest), errors))
        squares = missed(theta).square().mean(0).view(-1, SHARES).mean(1)
        errors = LINE_ERROR * (1 + squares / (4 * squares.median() + 1e-6)).sqrt().repeat_interleave(SHARES)
    if dynamics.diffusion.scaled and not (given or space.bounds):
        level = (squares.median() * float(np.mean([series.times[b] - series.times[a] for a, b in series.gaps]))).sqrt()
        theta[dynamics.slots[1]] *= (level / START_NOISE).clamp(*QUIETER)
    return theta


def _with_values(space: ParameterSpace, theta: Tensor, init: Mapping[str, float]) -> Tensor:
    names, wanted = space.dynamics.names, space.dynamics.report(theta)
    for name, value in init.items():
        if name not in names:
            raise unknown("parameter", name, names)
        wanted[i := names.index(name)] = float(numbers(value, f"The start of {name}"))
        if space.bounds and not space.bounds.low[i] <= wanted[i] <= space.bounds.high[i]:
            raise InputError(f"The start of {name}, {value:g}, lies outside its bounds.")
    return space.dynamics.reporting(theta, wanted) if init else theta


def _nearest_to_gentle(space: ParameterSpace, theta: Tensor, free: list[int]) -> Tensor:
    """Measurement noise starts as a share of the narrowest snapshot's spread."""
    from scipy.optimize import least_squares  # Slow to import, and only formulas need it.

    def wanted(term: Term, own: Tensor) -> Tensor:
        z = space.points(term)[:, (frame := space.dynamics.frame).rows(term.role)]
        if term.role == "measurement noise":
            spreads = [x.std(1, keepdim=True) for x in space.series.points[:MAX_SNAPSHOTS] if x.shape[1] > 1]
            narrowest = torch.stack(spreads).amin(0) if spreads else torch.ones_like(z[0])
            return START_MEASUREMENT_NOISE * narrowest.clamp(0.01, 1).double().expand_as(z)
        if term.role == "diffusion":
            return as_matrix(torch.full_like(z, START_NOISE)) if term.matrix else torch.full_like(z, START_NOISE)
        if term.role == "start":
            return (frame.centre / frame.scale)[frame.measured :].expand_as(z)
        return -PULL * z if term.role == "drift" and term is not space.dynamics.pair else space.field(term, own)

    goal = space.joined([wanted(term, theta[slots]) for term, slots in space.dynamics.named.items()])
    units = theta[free].where(theta[free] != 0, 1)

    def at(multiples: Array) -> Tensor:
        return theta.index_copy(0, torch.tensor(free, device=theta.device), units * theta.new_tensor(multiples))

    found = least_squares(
        lambda multiples: (space.fields(at(multiples)) - goal).nan_to_num(1e100, 1e100, -1e100).cpu().numpy(),
        np.ones(len(free)),
        lambda multiples: (space.jacobian(at(multiples))[:, free] * units).cpu().numpy(),
        method="lm" if len(goal) >= len(free) else "trf",
        x_scale="jac",
        ftol=1e-3,
        max_nfev=200,
    )
    return at(found.x)
