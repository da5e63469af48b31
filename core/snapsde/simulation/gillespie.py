"""Counts that change one event at a time: Gillespie's direct method (1977), with leaps where events are very many."""

from collections.abc import Callable

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.reactions import Reactions
from snapsde.model.term import Field
from snapsde.simulation import schemes

MOST_EVENTS = 48
"""In one step of one path. One that would have more takes so many Poisson leaps instead (Gillespie, 2001)."""
LARGEST = 1e12

Rates = Callable[[Tensor, Tensor], Tensor]
"""Points (d, n) in the data's units, and a time in the frame -> each event's rate (events, n), in the frame's time."""


def rounded(dynamics: Dynamics, z: Tensor, rng: torch.Generator) -> Tensor:
    """With each count on a whole number next to it, by chances that keep its mean."""
    frame, chance = dynamics.frame, torch.rand(z.shape, generator=rng, device=z.device)
    x = (frame.centre + frame.scale * z).clamp(min=0)
    x = x.round().where((x - x.round()).abs() < 1e-3, (x + chance).floor())
    return ((x - frame.centre) / frame.scale).to(z).where(dynamics.counted[:, None], z)


def scheme(dynamics: Dynamics, theta: Tensor, rng: torch.Generator) -> schemes.Scheme:
    """For one θ. Any other coordinates diffuse between two half steps of the counts."""
    frame, counted, (rates, changes) = dynamics.frame, dynamics.counted[:, None], _events(dynamics, theta)
    free = dynamics.clamp.free if dynamics.clamp else counted | True
    changes = changes * free

    def jumped(z: Tensor, t: Tensor, h: Tensor) -> Tensor:
        x = frame.centre + frame.scale * z[0]
        x = _direct(rates, changes, x.round().where(counted & free, x), t + h / 2, float(h), rng)
        return ((x - frame.centre) / frame.scale).to(z)[None]

    def step(f: Field, g: Field, z: Tensor, t: Tensor, h: Tensor, noise: Tensor) -> Tensor:
        if counted.all():
            return jumped(z, t, h)
        drift, kick = (_without(field, counted) for field in (f, g))
        return jumped(schemes.floored(frame.domain, drift, kick, jumped(z, t, h / 2), t, h, noise), t + h / 2, h / 2)

    return schemes.held(dynamics, step)


def _without(field: Field, rows: Tensor) -> Field:
    return lambda z, t, population=None: field(z, t).where(~rows, 0)


def _events(dynamics: Dynamics, theta: Tensor) -> tuple[Rates, Tensor]:
    """With their changes (d, events). Unless they are reactions, births less deaths are f, and the two together G²."""
    frame, term = dynamics.frame, dynamics.diffusion
    if isinstance(term, Reactions) and dynamics.counted.all():
        own = term.evaluated(theta[:, dynamics.terms[term]], dynamics.covariates)

        def propensities(x: Tensor, t: Tensor) -> Tensor:
            return frame.span * own(x[None], frame.origin + frame.span * t.view(1, 1, 1))[0].expand(-1, x.shape[1])

        return propensities, term.changes
    (f, g), rows = dynamics.bind(theta, torch.float64), dynamics.counted.nonzero()[:, 0]

    def rates(x: Tensor, t: Tensor) -> Tensor:
        z = ((x - frame.centre) / frame.scale)[None]
        net, both = ((field(z, t)[0] * frame.scale).expand_as(x)[rows] for field in (f, g))
        deaths = ((both.square() - net) / 2).maximum(-net).clamp(min=0) * (x[rows] > 0)
        return torch.cat([(net + deaths).clamp(min=0), deaths])

    steps = torch.eye(frame.dim).to(frame.scale)[:, rows]
    return rates, torch.cat([steps, -steps], 1)


def _direct(rates: Rates, changes: Tensor, x: Tensor, t: Tensor, h: float, rng: torch.Generator) -> Tensor:
    """Over a time h. Each path has its own clock, and leaves when that has run out. A negative rate runs backwards."""
    found, paths, left = x.clone(), torch.arange(x.shape[1], device=x.device), x.new_full(x.shape[1:], h)
    (needed, of), whole = (-changes.T).clamp(min=0).max(1), changes.any(1, keepdim=True)
    needed = needed.where(needed > 0, -torch.inf)[:, None]
    while len(paths):
        each = rates(x, t).nan_to_num(0).clamp(-LARGEST, LARGEST)
        each = each.minimum(torch.where(x[of] >= needed, torch.inf, 0))  # No event takes what is not there.
        ladder, (clock, choice) = each.abs().cumsum(0), torch.rand(2, len(paths), generator=rng, device=x.device)
        wait, event = -(1 - clock).log() / ladder[-1].clamp(min=1e-300), (ladder[:-1] <= choice * ladder[-1]).sum(0)
        move = changes[:, event] * (each.gather(0, event[None]).sign() * (wait < left))
        if len(fast := (ladder[-1] * h > MOST_EVENTS).nonzero()[:, 0]):
            wait[fast], own = left[fast].clamp(max=h / MOST_EVENTS), each[:, fast]
            move[:, fast] = changes @ (torch.poisson(own.abs() * wait[fast], rng) * own.sign())
        x, left = (x + move).clamp(0, LARGEST).where(whole, x), left - wait
        found[:, paths], going = x, ((left > 1e-9 * h) & (ladder[-1] > 0)).nonzero()[:, 0]
        x, left, paths = x[:, going], left[going], paths[going]
    return found
