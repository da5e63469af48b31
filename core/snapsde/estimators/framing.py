"""The frame for a fit, with what the data and the model together say of its coordinates."""

from dataclasses import replace

import numpy as np
import torch

from snapsde.data.frame import Frame
from snapsde.data.snapshots import Snapshots
from snapsde.errors import InputError, unknown
from snapsde.model.dynamics import Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.magnitudes import hidden_sizes
from snapsde.model.network import Architecture
from snapsde.model.reactions import Reactions
from snapsde.model.sde import SDE
from snapsde.model.term import as_matrix
from snapsde.rng import generator

FEW_MOLECULES = 20.0
"""Whole numbers are counts if some snapshot that must be matched has a lower mean. Above it, a diffusion is as good."""
ROUNDING = 1e-3
"""As a share of a range: how far a written number may lie beyond it."""
PROBES = 16
NEAR, NEARER = 1e-4, 1e-8
"""To zero, in the frame."""


def framed(data: Snapshots, sde: SDE, frame: Frame) -> Frame:
    """From one that has only the data's units."""
    frame = replace(frame, counts=_counts(data, sde))
    if sde.hidden:
        frame = sde.framed(frame, hidden_sizes(sde.build(frame, Architecture(), data.times)))
    frame = sde.framed(frame)
    _check_domain(data, frame, exact=sde.measurement_noise is None or sde.poisson)
    floors = [*frame.counts]
    if not (sde.jumps or sde.named_diffusion):
        positive = [c for i, c in enumerate(data.columns) if all(cloud[:, i].min() >= 0 for cloud in data.clouds)]
        floors += _vanishing(
            sde.build(frame, Architecture(), data.times), [*positive, *frame.columns[frame.measured :]]
        )
    return replace(frame, floors=tuple(column for column in frame.columns if column in floors))


def _counts(data: Snapshots, sde: SDE) -> tuple[str, ...]:
    def whole(i: int) -> bool:
        return all((x >= 0).all() and (x == x.round()).all() for x in (cloud[:, i] for cloud in data.clouds))

    if sde.counts == "auto" and not sde.poisson:
        if sde.measurement_noise or sde.observation or sde.jumps or sde.periodic or sde.walls:
            return ()
        later = [data.clouds[k] for _, k in data.conditions.gaps]
        return tuple(
            c for i, c in enumerate(data.columns) if whole(i) and min(x[:, i].mean() for x in later) < FEW_MOLECULES
        )
    for name in (given := data.columns if sde.poisson else sde.counts):
        if name not in data.columns:
            raise unknown("column of counts", name, data.columns)
        if not whole(data.columns.index(name)):
            cause = " Leave out --log1p, --arcsinh and --pca." * bool(str(data.preparation))
            raise InputError(f"Counts are whole numbers of at least 0, and {name} has other values.{cause}")
    if given and (sde.jumps or sde.periodic):
        raise InputError("Counts can neither take stable jumps, which may be negative, nor wrap round.")
    return tuple(given)


def _check_domain(data: Snapshots, frame: Frame, exact: bool) -> None:
    """Noise that is added in measuring may take a point outside."""
    for name, low, high in (*frame.walls, *frame.periodic):
        if name not in data.columns or not exact:
            continue
        values = np.concatenate([cloud[:, data.columns.index(name)] for cloud in data.clouds])
        least, most = float(values.min()), float(values.max())
        slack, seen = ROUNDING * (most - least), f"{name} runs from {least:.6g} to {most:.6g}"
        if (name, low, high) in frame.periodic:
            if most - least - slack > (high or 0) - (low or 0):
                raise InputError(f"{seen}, which is more than once round {low:g}:{high:g}. Is it in other units?")
        elif (low is not None and least < low - slack) or (high is not None and most > high + slack):
            raise InputError(f"{seen}, beyond its walls. Move those, or give --measurement-noise.")


@torch.no_grad()
def _vanishing(dynamics: Dynamics, positive: list[str]) -> list[str]:
    """The coordinates whose noise is zero below zero. If they are `positive`, it may only fall as a root does."""
    frame, term = dynamics.frame, dynamics.diffusion
    if isinstance(term, Reactions):
        return positive
    if not isinstance(term, Formulas) or term.constant:
        return []
    rng, found = generator(0, torch.device("cpu")), []
    own = (1.1 + 0.3 * torch.rand(1, term.size, generator=rng)).to(frame.scale)
    field, points = dynamics.field(term, own, torch.float64), torch.rand(frame.dim, PROBES, generator=rng).to(own) - 0.5
    for i, column in enumerate(frame.columns):
        zero, each = float(-frame.centre[i] / frame.scale[i]), []
        for offset in (-NEAR, NEARER, NEAR):
            z = points.index_fill(0, torch.tensor(i, device=frame.device), zero + offset)
            each.append(as_matrix(field(z[None], z.new_tensor(0.5)))[0, i].square().sum())
        below, nearer, near = each
        root = (NEARER / NEAR) ** 1.8 * near < nearer < near / 10
        found += [column] if near > 0 and (below < 1e-12 * near or (root and column in positive)) else []
    return found
