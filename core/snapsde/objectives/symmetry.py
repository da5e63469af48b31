"""Changes of the parameters that only rescale or shift hidden coordinates, so that no snapshot can show them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Term

DIFFERENCE = 1e-5
EXACT = 1e-5
"""The share of a change of the fields that the parameters may leave unmatched."""
AFFECTED = 1e-3
KINDS = ("scale", "zero")

Fields = Callable[[Term, Tensor], Tensor]
"""A term's entries (points, entries), with the probes moved by a vector (d, 1)."""


@dataclass(frozen=True, eq=False)
class Symmetries:
    """Their `ways` (p, r) in the named part of θ, and what they change, as the kind and the coordinate."""

    ways: Tensor
    changed: list[tuple[str, str]]

    def __str__(self) -> str:
        kinds = {kind: ", ".join(name for own, name in self.changed if own == kind) for kind, _ in self.changed}
        return " or ".join(f"the {kind} of the hidden {names}" for kind, names in kinds.items())


def symmetries(dynamics: Dynamics, terms: list[Term], z: Tensor, fields: Fields, jacobian: Tensor) -> Symmetries:
    """Of these `terms`, at probes z (points, d, 1). The `jacobian` is of their `fields`, end to end."""
    frame, changes = dynamics.frame, []
    steps, x = DIFFERENCE * torch.eye(frame.dim).to(z)[..., None], z + frame.centre / frame.scale
    for h in range(frame.measured, frame.dim):
        scaled, shifted = [], []
        for term in terms:
            up, down = fields(term, steps[h]), fields(term, -steps[h])
            rows = (
                torch.arange(frame.dim, device=z.device)[frame.rows(term.role)]
                if term.role != "growth"
                else z.new_zeros(1)
            )
            own = (rows == h).repeat_interleave(up.shape[1] // len(rows))
            slope, size = (up - down) / (2 * DIFFERENCE), len(up) ** 0.5
            scaled.append((own * (up + down) / 2 - x[: len(up), h] * slope).flatten() / size)
            shifted.append((own * float(term.role == "start") - slope).flatten() / size)
        changes += [torch.cat(scaled), torch.cat(shifted)]
    wanted = torch.nn.functional.normalize(torch.stack(changes, 1).nan_to_num(0, 0, 0), dim=0)
    effects = jacobian.norm(dim=0).clamp(min=1e-150)
    ways = torch.linalg.pinv(jacobian / effects, rtol=1e-9) @ wanted
    _, unmatched, mixes = torch.linalg.svd(jacobian / effects @ ways - wanted, full_matrices=False)
    mixes = mixes[unmatched < EXACT].T
    ways = ways @ mixes
    moving = ways.norm(dim=0) > AFFECTED
    names = [(kind, name) for name in frame.columns[frame.measured :] for kind in KINDS]
    changed = [
        name for name, share in zip(names, mixes[:, moving].norm(dim=1).tolist(), strict=True) if share > AFFECTED
    ]
    return Symmetries((ways * (ways.abs() > AFFECTED * ways.norm(dim=0)))[:, moving] / effects[:, None], changed)
