"""Distances between parameter values, measured by how much the drift and diffusion change where the data lie.

Optimisers that step in this metric behave the same in any units and under any way of writing a formula.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.methods.gauss_newton import complement
from snapsde.methods.task import Task
from snapsde.model.formula import Formulas
from snapsde.model.term import Term

PROBE_POINTS = 512
REDUNDANT = 1e-13
"""A combination of parameters whose squared effect is this small, relative to theirs alone, has none."""


@dataclass(frozen=True, eq=False)
class Basis:
    """Moves (p, q) of the named parameters that each change the fields by 1, and which parameters are redundant.

    The `idle` moves change nothing.
    """

    moves: Tensor
    redundant: Tensor
    idle: Tensor


class Geometry:
    def __init__(self, task: Task) -> None:
        self.dynamics, self.bounds, self.pinned = task.dynamics, task.bounds, list(task.pinned)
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

    def bends(self, theta: Tensor) -> Tensor:
        """For each named parameter, one over the change within which the fields stay linear in it."""
        named = {i for term, slots in self.dynamics.terms if isinstance(term, Formulas) for i in slots.tolist()}
        if not named:
            return theta.new_zeros(len(self.dynamics.names))
        effects, here = self.jacobian(theta).norm(dim=0), self.fields(theta)
        found, rounding = torch.zeros_like(effects), 1e-13 * (10 + effects @ theta[: len(effects)].abs())
        for i in named:
            step = torch.zeros_like(theta)
            step[i] = min(1e-3 / effects[i].clamp(min=1e-150), 0.01 * theta[i].abs())
            up, down = self.fields(theta + step) - here, self.fields(theta - step) - here
            if (up + down).norm() > rounding:
                found[i] = 2 * (up + down).norm() / ((up.norm() + down.norm()) * step[i])
        return found.nan_to_num(0, 0, 0)

    def gentle_basis(self, theta: Tensor) -> Basis:
        """`basis`, with the moves shortened that would take a threshold or an exponent beyond its linear range."""
        basis = self.basis(theta)
        if not (bends := self.bends(theta)).any():
            return basis
        _, strains, axes = torch.linalg.svd(bends[:, None] * basis.moves, full_matrices=False)
        return replace(basis, moves=basis.moves @ axes.T / (1 + strains**2).sqrt())

    def basis(self, theta: Tensor) -> Basis:
        jacobian = self.jacobian(theta)
        effect = jacobian.norm(dim=0).clamp(min=1e-150)
        unit = jacobian / effect
        squares, axes = torch.linalg.eigh(unit.T @ unit)
        keep = squares > REDUNDANT
        moves, idle = axes[:, keep] / squares[keep].sqrt() / effect[:, None], axes[:, ~keep]
        if self.pinned:
            moves = moves @ complement(self.dynamics.report_jacobian(theta)[self.pinned] @ moves)
        return Basis(moves, idle.norm(dim=1) > 0.01, idle / effect[:, None])
