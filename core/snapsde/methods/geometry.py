"""Distances between parameter values, measured by how much the drift and diffusion change where the data lie.

Optimisers that step in this metric behave the same in any units and under any way of writing a formula.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.methods.gauss_newton import complement
from snapsde.methods.task import Task
from snapsde.model.formula import Formulas
from snapsde.model.sparsity import closure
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

    def _slopes(self, theta: Tensor) -> Iterator[tuple[Tensor, list[tuple[Tensor, Tensor]], int]]:
        """For each term with names: its slots, some passes, and how many entries it has at a point.

        A pass has the slopes (points, slots) of one entry for each parameter, and the number of that entry. Each point
        has its own copy of the parameters, so a pass serves all points; and all rows, if they share no parameter.
        """
        d = self.dynamics.frame.dim
        for term, slots in self.dynamics.terms:
            if not term.names:
                continue
            homes = sorted((k, i) for i, row in enumerate(term.sparsity) for k in row.uses)
            apart, first = len(homes) == term.size, slots.new_tensor([i for _, i in homes])
            with torch.enable_grad():
                copies = theta[slots].detach().repeat(len(self.points(term)), 1).requires_grad_()
                entries = self.field(term, copies).sum(0)
                totals = (entries.view(d, -1).sum(0) if apart else entries).unbind()
            passes = []
            for j, total in enumerate(totals):
                slopes = torch.autograd.grad(total, copies, retain_graph=True)[0].nan_to_num(0, 0, 0)
                passes.append((slopes / len(copies) ** 0.5, first * len(totals) + j if apart else slots * 0 + j))
            yield slots, passes, len(entries)

    def jacobian(self, theta: Tensor) -> Tensor:
        """Of `fields`, by the named parameters."""
        blocks = [theta.new_zeros(0, p := len(self.dynamics.names))]
        for slots, passes, count in self._slopes(theta):
            block = theta.new_zeros(len(passes[0][0]), count, p)
            for slopes, entries in passes:
                block[:, entries, slots] = slopes
            blocks.append(block.flatten(0, 1))
        return torch.cat(blocks)

    def metric(self, theta: Tensor) -> Tensor:
        """JᵀJ for that `jacobian`, which in many dimensions is large and nearly empty."""
        total = theta.new_zeros(p := len(self.dynamics.names), p)
        for slots, passes, _ in self._slopes(theta):
            total[slots[:, None], slots] += sum(slopes.T @ slopes * (at == at[:, None]) for slopes, at in passes)
        return total

    def effects(self, theta: Tensor) -> Tensor:
        """How fast each named parameter changes the fields."""
        return self.metric(theta).diag().sqrt()

    def bends(self, theta: Tensor) -> Tensor:
        """For each named parameter, one over the change within which the fields stay linear in it."""
        named = {i for term, slots in self.dynamics.terms if isinstance(term, Formulas) for i in slots.tolist()}
        if not named:
            return theta.new_zeros(len(self.dynamics.names))
        effects, here = self.effects(theta), self.fields(theta)
        found, rounding = torch.zeros_like(effects), 1e-13 * (10 + effects @ theta[: len(effects)].abs())
        for i in named:
            step = torch.zeros_like(theta)
            step[i] = min(1e-3 / effects[i].clamp(min=1e-150), 0.01 * theta[i].abs())
            up, down = self.fields(theta + step) - here, self.fields(theta - step) - here
            if (up + down).norm() > rounding:
                found[i] = 2 * (up + down).norm() / ((up.norm() + down.norm()) * step[i])
        return found.nan_to_num(0, 0, 0)

    def basis(self, theta: Tensor, gentle: bool = False) -> Basis:
        """Each move keeps to one group of parameters that act on the same entries, so that it reaches few coordinates.

        `gentle` shortens those that would take a threshold or an exponent beyond its linear range.
        """
        metric = self.metric(theta)
        effect, eye = metric.diag().sqrt().clamp(min=1e-150), torch.eye(len(metric)).to(metric)
        bends = self.bends(theta) if gentle else torch.zeros_like(effect)
        held = self.dynamics.report_jacobian(theta)[self.pinned] if self.pinned else eye[:0]
        groups = closure(metric.abs() + held.abs().T @ held.abs() + eye != 0)
        found, unseen = [eye[:, :0]], [eye[:, :0]]
        for own in groups[~groups.tril(-1).any(1)]:
            size = effect[own, None]
            squares, axes = torch.linalg.eigh(metric[own][:, own] / size / size.T)
            keep = squares > REDUNDANT
            moves = axes[:, keep] / squares[keep].sqrt() / size
            if held[:, own].any():
                moves = moves @ complement(held[:, own] @ moves)
            if bends[own].any():
                _, strains, turn = torch.linalg.svd(bends[own, None] * moves, full_matrices=False)
                moves = moves @ turn.T / (1 + strains**2).sqrt()
            found.append(eye[:, own] @ moves)
            unseen.append(eye[:, own] @ axes[:, ~keep])
        idle = torch.cat(unseen, 1)
        return Basis(torch.cat(found, 1), idle.norm(dim=1) > 0.01, idle / effect[:, None])
