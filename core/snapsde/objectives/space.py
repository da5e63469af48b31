"""Distances between parameter values, measured by how much the model's fields change where the data lie.

Optimisers that step in this metric behave the same in any units and under any way of writing a formula.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from snapsde.data.series import Series
from snapsde.linalg import closure, complement
from snapsde.model.dynamics import Dynamics
from snapsde.model.sparsity import Sparsity
from snapsde.model.term import NOISES, Term
from snapsde.objectives.bounds import Bounds
from snapsde.objectives.symmetry import Symmetries, symmetries

PROBE_POINTS = 512
POPULATION = 48
"""Of its own snapshot's points go with each probe, for a term whose particles interact."""
HIDDEN_REACH = 1.7
"""In the frame: probes have hidden coordinates anywhere within this of the centre."""
REDUNDANT = 1e-13
"""A combination of parameters whose squared effect is this small, relative to theirs alone, has none."""


@dataclass(frozen=True, eq=False)
class Basis:
    """Directions (p, q) of the named parameters that each change the fields by 1, and which parameters are redundant.

    The `null` directions change nothing that can be seen. A threshold or an exponent stays within its linear range
    over the `lengths` (q,) along them, which are at most 1.
    """

    directions: Tensor
    redundant: Tensor
    null: Tensor
    lengths: Tensor

    @property
    def shortened(self) -> Tensor:
        return self.directions * self.lengths


@dataclass(frozen=True, eq=False)
class ParameterSpace:
    """Named parameters stay within `bounds`, and those `pinned` do not move."""

    dynamics: Dynamics
    series: Series
    bounds: Bounds | None = None
    pinned: tuple[int, ...] = ()

    @cached_property
    def sparsity(self) -> Sparsity:
        return Sparsity.of(self.dynamics)

    @cached_property
    def probes(self) -> tuple[Tensor, Tensor, Tensor]:
        """Points (points, d, 1), their times, and their snapshots' numbers."""
        series, count = self.series, len(self.series.times)
        chosen = range(0, count, 1 + count // (PROBE_POINTS + 1))
        parts = {k: series.clouds[k].resampled[:, : PROBE_POINTS // count + 1].double() for k in chosen}
        k = torch.cat([torch.full(part.shape[1:], k, device=part.device) for k, part in parts.items()])
        z = self._with_hidden(torch.cat([*parts.values()], 1))
        return z.T[..., None], z.new_tensor(series.times)[k, None], k

    def _with_hidden(self, z: Tensor) -> Tensor:
        if not (hidden := self.dynamics.frame.hidden):
            return z
        places = torch.quasirandom.SobolEngine(hidden, scramble=True, seed=0).draw(z.shape[1]).T
        return torch.cat([z, HIDDEN_REACH * (2 * places.to(z) - 1)])

    @cached_property
    def _runs(self) -> list[tuple[Dynamics, slice]]:
        """The probes of each condition."""
        found, first = [], 0
        for condition, run in groupby(self.series.conditions[k] for k in self.probes[2].tolist()):
            found.append((self.dynamics.under(condition), slice(first, first := first + len([*run]))))
        return found

    @cached_property
    def _populations(self) -> Tensor:
        turn = torch.arange(POPULATION, device=self.dynamics.frame.device)
        return torch.stack([self._with_hidden(x[:, turn % x.shape[1]].double()) for x in self.series.points])

    def points(self, term: Term) -> Tensor:
        """The probes. One is enough for a constant matrix, which has many entries."""
        return self.probes[0][: 1 if term.constant and term.matrix and not self._runs[1:] else None]

    def field(self, term: Term, own: Tensor, z: Tensor | None = None) -> Tensor:
        """The term's entries at each probe, (points, entries). Its `own` parameters are (size,), or a row for each."""
        z, (_, t, k), parts = self.points(term) if z is None else z, self.probes, []
        own, t = own.expand(len(z), -1), t[: len(z)]
        for model, rows in self._runs:
            points = torch.cat([z[rows], self._populations[k[: len(z)][rows]]], 2) if term.interacts else z[rows]
            parts.append(model.field(term, own[rows], torch.float64)(points, t[rows])[..., 0].flatten(1))
        return torch.cat(parts) if parts[1:] else parts[0]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Values (points, ...) of each term that has names, end to end. Their norm is a root mean square."""
        return torch.cat([self.probes[0].new_zeros(0), *(part.flatten() / len(part) ** 0.5 for part in parts)])

    def fields(self, theta: Tensor) -> Tensor:
        return self.joined([self.field(term, theta[slots]) for term, slots in self.dynamics.named.items()])

    def _slopes(self, theta: Tensor) -> Iterator[tuple[Tensor, list[tuple[Tensor, Tensor]], int]]:
        """For each term with names: its slots, some passes, and how many entries it has at a point.

        A pass has the slopes (points, slots) of one entry for each parameter, and the number of that entry. Each point
        has its own copy of the parameters, so a pass serves all points; and all rows, if they share no parameter.
        """
        for term, slots in self.dynamics.named.items():
            d = len(self.dynamics.frame.unit(term.role))
            homes = sorted((k, i) for i, row in enumerate(term.sparsity[-d:]) for k in row.uses)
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

    def curvatures(self, theta: Tensor) -> Tensor:
        """For each named parameter, one over the change within which the fields stay linear in it."""
        named = {i for term, slots in self.dynamics.named.items() if not term.scaled for i in slots.tolist()}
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

    def symmetries(self, theta: Tensor, starts: bool = True) -> Symmetries:
        """Unless their `starts` count, also those that only the hidden coordinates' starting values break."""
        dynamics = self.dynamics
        named = [term for term in dynamics.named if starts or term not in dynamics.opening]
        fixed = [
            term
            for term in dynamics.terms
            if not term.size and term.role != "observation" and (starts or term not in dynamics.opening)
        ]
        sizes = [self.field(term, theta[slots]).numel() for term, slots in dynamics.named.items()]
        blocks = dict(zip(dynamics.named, self.jacobian(theta).split(sizes), strict=True))

        def fields(term: Term, shift: Tensor) -> Tensor:
            return self.field(term, theta[dynamics.terms[term]], self.points(term) + shift)

        none = [theta.new_zeros(fields(term, theta.new_zeros(())).numel(), len(dynamics.names)) for term in fixed]
        return symmetries(
            dynamics, named + fixed, self.probes[0], fields, torch.cat([*map(blocks.__getitem__, named), *none])
        )

    def basis(self, theta: Tensor, within_curvature: bool = False) -> Basis:
        """Each direction keeps to a group of parameters that act on the same entries, so it reaches few coordinates.

        Only `within_curvature` are their lengths sought.
        """
        metric = self.metric(theta)
        effect, eye = metric.diag().sqrt().clamp(min=1e-150), torch.eye(len(metric)).to(metric)
        curvatures = self.curvatures(theta) if within_curvature else torch.zeros_like(effect)
        held = self.dynamics.report_jacobian(theta)[list(self.pinned)] if self.pinned else eye[:0]
        groups = closure(metric.abs() + held.abs().T @ held.abs() + eye != 0)
        found, unseen, lengths = [eye[:, :0]], [eye[:, :0]], [effect[:0]]
        for own in groups[~groups.tril(-1).any(1)]:
            size = effect[own, None]
            squares, axes = torch.linalg.eigh(metric[own][:, own] / size / size.T)
            keep = squares > REDUNDANT
            directions = axes[:, keep] / squares[keep].sqrt() / size
            if held[:, own].any():
                directions = directions @ complement(held[:, own] @ directions)
            strains = effect.new_zeros(directions.shape[1])
            if curvatures[own].any():
                _, strains, turn = torch.linalg.svd(curvatures[own, None] * directions, full_matrices=False)
                directions = directions @ turn.T
            lengths.append((1 + strains**2).rsqrt())
            found.append(eye[:, own] @ directions)
            unseen.append(eye[:, own] @ axes[:, ~keep])
        null, directions = torch.cat(unseen, 1), torch.cat(found, 1)
        redundant, reach = null.norm(dim=1) > 0.01, torch.cat(lengths)
        if self.dynamics.frame.hidden and len(metric) and (ways := self.symmetries(theta).ways).any():
            directions = directions * reach @ complement(ways.T @ metric @ (directions * reach))
            squares, axes = torch.linalg.eigh(directions.T @ metric @ directions)
            directions = directions @ axes / (reach := squares.clamp(min=1e-30).sqrt())
            null, redundant = torch.cat([null, ways * effect[:, None]], 1), redundant | ways.any(1)
        return Basis(directions, redundant, null / effect[:, None], reach)

    def clipped(self, theta: Tensor) -> Tensor:
        return self.bounds.clipped(theta) if self.bounds else theta

    def is_even(self, theta: Tensor, group: list[int]) -> bool:
        """Whether flipping these parameters together changes neither a field nor, for a noise, its covariance."""

        def law(values: Tensor) -> Iterator[Tensor]:
            for term, slots in self.dynamics.named.items():
                field = self.field(term, values[slots]).unflatten(1, (len(self.dynamics.frame.unit(term.role)), -1))
                yield field if term.role not in NOISES else field @ field.mT if term.matrix else field**2

        flipped = theta.clone()
        flipped[group] *= -1
        return all(torch.allclose(a, b, rtol=1e-12, atol=0) for a, b in zip(law(flipped), law(theta), strict=True))

    def with_positive_signs(self, theta: Tensor) -> Tensor:
        """θ, with each parameter whose sign cannot matter made positive."""
        theta = theta.clone()
        for names in (names for term in self.dynamics.named for names in term.sign_groups()):
            group = [*map(self.dynamics.names.index, names)]
            if theta[group[0]] < 0 and self.is_even(theta, group):
                theta[group] *= -1
                if self.bounds and self.bounds.outside(theta)[group].any():
                    theta[group] *= -1
        return theta
