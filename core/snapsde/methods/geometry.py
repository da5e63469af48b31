"""Distances between parameter values, measured by how much the drift and diffusion change where the data lie.

Optimisers that step in this metric behave the same in any units and under any way of writing a formula.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.methods.task import Task
from snapsde.model.term import Term

PROBE_POINTS = 512
REDUNDANT = 1e-13
"""A combination of parameters whose squared effect is this small, relative to theirs alone, has none."""


@dataclass(frozen=True, eq=False)
class Basis:
    """Moves (p, q) of the named parameters that each change the fields by 1, and which parameters are redundant."""

    moves: Tensor
    redundant: Tensor


class Geometry:
    def __init__(self, task: Task) -> None:
        self.dynamics = task.dynamics
        parts = [cloud[:, : PROBE_POINTS // len(task.clouds) + 1].double() for cloud in task.clouds]
        self.z = torch.cat(parts, 1).T[..., None]
        self.t = torch.cat([part.new_full(part.shape[1:], t) for part, t in zip(parts, task.times, strict=True)])[
            :, None
        ]

    def points(self, term: Term) -> Tensor:
        """The probe points, (points, d, 1). One is enough for a constant matrix, which has many entries."""
        return self.z[:1] if term.constant and term.matrix else self.z

    def field(self, term: Term, theta: Tensor) -> Tensor:
        """The term's entries at each probe point, (points, entries). `theta` is (size,), or a row for each point."""
        z = self.points(term)
        return term.bind(theta.expand(len(self.z), -1)[: len(z)], torch.float64)(z, self.t[: len(z)]).flatten(1)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Values (points, ...) of each term, end to end, leaving out a term with no names.

        They are scaled so that the norm is a root mean square over points.
        """
        named = [part for part, (term, _) in zip(parts, self.dynamics.terms, strict=True) if term.names]
        return torch.cat([self.z.new_zeros(0), *(part.flatten() / len(part) ** 0.5 for part in named)])

    def fields(self, theta: Tensor) -> Tensor:
        return self.joined(
            [self.field(term, theta[slots]) if term.names else theta[:0] for term, slots in self.dynamics.terms]
        )

    @torch.enable_grad()
    def jacobian(self, theta: Tensor) -> Tensor:
        """Of `fields`, by the named parameters. Each point has its own copy of them, so one pass serves all points."""
        p = len(self.dynamics.names)
        blocks = [theta.new_zeros(0, p)]
        for term, slots in self.dynamics.terms:
            if term.names:
                copies = theta[:p].detach().repeat(len(self.points(term)), 1).requires_grad_()
                entries = self.field(term, copies[:, slots]).unbind(1)
                rows = [torch.autograd.grad(entry.sum(), copies, retain_graph=True)[0] for entry in entries]
                blocks.append(torch.stack(rows, 1).flatten(0, 1) / len(copies) ** 0.5)
        return torch.cat(blocks).nan_to_num(0, 0, 0)

    def basis(self, theta: Tensor) -> Basis:
        jacobian = self.jacobian(theta)
        effect = jacobian.norm(dim=0).clamp(min=1e-150)
        unit = jacobian / effect
        squares, axes = torch.linalg.eigh(unit.T @ unit)
        keep = squares > REDUNDANT
        return Basis(axes[:, keep] / squares[keep].sqrt() / effect[:, None], axes[:, ~keep].norm(dim=1) > 0.01)
