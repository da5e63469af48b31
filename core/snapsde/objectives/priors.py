"""What is assumed of a model with Gaussian processes, before the data."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from snapsde.model.process import Groups
from snapsde.model.term import START_NOISE
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.evidence import Hyperprior

VAGUE = 3.0
"""In the frame: how far one step may take a named parameter's field, if the data say nothing. A law's weights get 1."""
NOISE_LEVEL, NOISE_UNITS, NOISE_SPREAD, ALIKE = 0.8, 0.5, 0.4, 0.02
"""Deviations of the coordinates' log noise in the frame: of its common level; of the power of each coordinate's scale
that it follows; a first guess at what is each one's own; and the least of that."""
DEVIATION, DISCREPANCY, DISPERSION = 0.003, 1e-6, 0.01
"""First guesses at variances: a deviation's, as a share of the weights'; each feature's own misfit; and the excess of
the data's scatter, as a share of sampling's."""
OPEN, LOOSE = 5.0, 2.0
"""How far the logarithms of the first two may stray; and of the third, and the noise's spread."""
DEVIATING = {"drift": (OPEN, LOOSE), "growth": (0.7, OPEN)}
"""Likewise, for all of a deviation, and for its shift alone. A growth rate that was free in each gap could explain any
snapshot, and the evidence would then always find growth."""
ERRORS = 3
"""Of the variances after the weights', so many are errors, and the rest are of deviations."""
FLAT = 25.0
"""The variance of a Gaussian whose far tail stands for a slope."""
DIFFERENCE = 1e-4
PROBES = 256


class Unknowns:
    """Steps along some directions of the named parameters, and the processes' shared `weights`, as slots in θ.

    Their variances are followed by those of the model's discrepancy, the data's dispersion beyond sampling, the
    noise's spread, and each process's two kinds of deviation. A search may do without `deviations` and `dispersion`.
    """

    def __init__(self, space: ParameterSpace, deviations: bool = True, dispersion: bool = True) -> None:
        self.space, processes = space, space.dynamics.priors
        self.slots = {term: slots.view(-1, term.shared) for term, slots in processes.items()}
        self.weights = torch.cat([slots[0] for slots in self.slots.values()])
        ends = pairwise(accumulate((term.shared for term in processes), initial=0))
        self.columns = {term: slice(*own) for term, own in zip(processes, ends, strict=True)}
        self.deviating = [term for term in space.dynamics.processes if term.breaks and deviations]
        others: list[tuple[float, Groups]] = [
            (DISCREPANCY, (("discrepancy", OPEN),)),
            (DISPERSION, (("dispersion", LOOSE if dispersion else 1e-6),)),
            (NOISE_SPREAD**2, (("noise", LOOSE),)),
        ]
        for term in self.deviating:
            both, shift = zip(((term.role, "deviation"), (term.role, "shift")), DEVIATING[term.role], strict=True)
            others += [(DEVIATION, (both, shift)), (DEVIATION, (both,))]
        guesses = [guess for term in processes for guess in term.variances.tolist()] + [guess for guess, _ in others]
        groups = [weight.groups for term in processes for weight in term.prior] + [own for _, own in others]
        self.hyperprior = Hyperprior.of(space.dynamics.frame.scale.new_tensor(guesses), groups)
        self.others = len(others)

    def directions(self, theta: Tensor) -> Tensor:
        """(len(θ), q). θ ends with the weights of any initial distribution."""
        named, size = self.space.basis(theta, within_curvature=True).shortened, self.space.dynamics.size
        law = torch.eye(len(theta) - size).to(theta) / VAGUE
        return torch.block_diag(torch.nn.functional.pad(named, (0, 0, 0, size - len(named))), law)

    def variances(self, eta: Tensor, directions: Tensor) -> Tensor:
        return torch.cat([eta.new_full(directions.shape[1:], VAGUE**2), self.hyperprior.variances(eta)])

    def discrepancy(self, variances: Tensor) -> Tensor:
        return variances[-self.others]

    def of_deviations(self, variances: Tensor) -> list[Tensor]:
        shares = variances[-self.others :][ERRORS:].view(-1, 2, 1, 1)
        return [(own * term.deviations).sum(0) for term, own in zip(self.deviating, shares, strict=True)]

    def reach(self, variances: Tensor) -> Tensor:
        """Each column's variance within one epoch."""
        total = variances[: -self.others].clone()
        for term, more in zip(self.deviating, self.of_deviations(variances), strict=True):
            total[-len(self.weights) :][self.columns[term]] += more[-1]
        return total

    def determined(self, seen: Tensor) -> float:
        """How many numbers in θ the data determine, from how many each variance accounts for."""
        return float(seen.sum() - seen[-self.others :][:ERRORS].sum())

    def cleared(self, theta: Tensor) -> Tensor:
        """With every process at its prior's mean."""
        return theta.index_fill(0, torch.cat([slots.flatten() for slots in self.slots.values()]), 0)

    def penalty(self, theta: Tensor, variances: Tensor) -> Tensor:
        total = (theta[self.weights].square() / variances[: -self.others][-len(self.weights) :]).sum()
        for term, own in zip(self.deviating, self.of_deviations(variances), strict=True):
            total += (theta[self.slots[term][1:]].square() / own).sum()
        return total


@dataclass(frozen=True, eq=False)
class NoisePrior:
    """The coordinates have about the same noise, in their own units or in the frame's, or anywhere between.

    Snapshots can barely tell a noise from a drift that spreads them, so what is clear in one coordinate helps the rest.
    It has a row for each whose noise is `learned`. A last row adds `tilt` times their mean to the negative log density.
    """

    space: ParameterSpace
    learned: Tensor
    slopes: Tensor
    """Of the rows, along some directions."""
    tilt: float = 0.0

    @classmethod
    def at(cls, space: ParameterSpace, theta: Tensor, directions: Tensor) -> Self:
        near = theta + torch.nn.functional.pad(DIFFERENCE * directions.T, (0, 0, 1, 0))
        levels = _levels(space, near)
        prior = cls(space, (levels[1:] != levels[0]).any(0).nonzero()[:, 0], theta)
        rows = prior.residual(near)
        return replace(prior, slopes=(rows[1:] - rows[0]).T / DIFFERENCE)

    @property
    def _units(self) -> Tensor:
        scale = self.space.dynamics.frame.scale[self.learned, 0].log()
        return scale - scale.mean()

    @property
    def covariance(self) -> Tensor:
        related = NOISE_LEVEL**2 + NOISE_UNITS**2 * self._units.outer(self._units)
        return torch.block_diag(related, related.new_full((1, 1), FLAT)) + ALIKE**2 * self.spread

    @property
    def spread(self) -> Tensor:
        """What a variance of each coordinate's own adds to that."""
        return torch.nn.functional.pad(torch.ones_like(self._units), (0, 1)).diag()

    def residual(self, theta: Tensor) -> Tensor:
        """For each row of θ."""
        own = _levels(self.space, theta)[:, self.learned] - math.log(START_NOISE) + NOISE_UNITS * self._units
        return torch.column_stack([own, own.sum(1) / max(len(self.learned), 1) + self.tilt * FLAT])


def _levels(space: ParameterSpace, theta: Tensor) -> Tensor:
    """Each coordinate's log noise where the data lie, (B, d)."""
    dynamics, found = space.dynamics, []
    z = space.series.pooled(1 if dynamics.diffusion.constant else PROBES).double()
    z = torch.nn.functional.pad(z, (0, 0, 0, dynamics.frame.hidden)).expand(len(theta), -1, -1)
    for model in map(dynamics.under, dynamics.frame.conditions.followed):
        g = model.bound(dynamics.diffusion, theta, z.dtype)(z, z.new_tensor(0.5))
        found.append((g.square().sum(2) if g.ndim == 4 else g.square()).mean(2).clamp(min=1e-30).log() / 2)
    return torch.stack(found).mean(0)
