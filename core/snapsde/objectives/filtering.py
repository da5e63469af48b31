"""The transition density of particles whose state is not seen: it has a measurement error, or hidden coordinates.

A state is a deviation from the sighting, as a column, with any hidden coordinates after that.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from snapsde.data.domain import Domain
from snapsde.model.dynamics import Dynamics
from snapsde.objectives.kalman import Steps
from snapsde.objectives.transition_density import Gaussians, TransitionDensity, Transitions
from snapsde.simulation.gaussian import averaged, bounced, linearised, root

NARROWEST = 1e-10
"""A variance in the frame. It gives a slope to a coordinate that is known exactly."""

State = tuple[Tensor, Tensor]
"""Means (B, n, d, 1) and covariances (B, n, d, d)."""


@dataclass(frozen=True, eq=False)
class Unseen(Transitions):
    """The population that z comes from is Gaussian, with this `precision` and this `score` at z."""

    precision: Tensor
    score: Tensor

    @classmethod
    def among(cls, own: Transitions, groups: Tensor, domain: Domain, *more: Tensor) -> Self:
        """Each of the `groups` is a population. A small one has no precision (Stein's factor), nor has an angle."""
        d, counts = own.z.shape[1], groups.bincount()
        z = own.z * (domain.period[:d, 0] == 0)
        centred = z - (z.new_zeros(len(counts), d).index_add(0, groups, z) / counts[:, None])[groups]
        scatter = z.new_zeros(len(counts), d, d).index_add(0, groups, centred[..., None] * centred[:, None])
        precision = (torch.linalg.pinv(scatter, hermitian=True) * (counts - d - 2).clamp(min=0)[:, None, None])[groups]
        plain = [getattr(own, field.name) for field in fields(Transitions)]
        return cls(*plain, *(precision, -precision @ centred[..., None], *more))


@dataclass(frozen=True, eq=False)
class Filter(TransitionDensity, ABC):
    """Each end is forecast from the state at its start, given what was seen before."""

    @abstractmethod
    def _filtered(self, theta: Tensor, transitions: Transitions) -> tuple[Steps, State]:
        """The transitions as steps, and the state at the start of each."""

    @property
    def exact(self) -> bool:
        return super().exact and all(each.constant for each in self.dynamics.observations)

    @property
    def rough(self) -> Self:
        return self

    def _corners(self, transitions: Transitions) -> tuple[Transitions, None]:
        return transitions, None

    def _carried(self, theta: Tensor, transitions: Transitions) -> Gaussians:
        steps, states = self._filtered(theta, transitions)
        mean, white = steps.after(*states).forecast()
        return Gaussians(transitions.end + mean[..., 0], white, self.domain)

    def beyond_gaussian(self, theta: Tensor, transitions: Transitions, rows: Tensor, ends: Tensor) -> float:
        """An error blurs the edge at a wall."""
        return 0.0

    def _padded(self, z: Tensor) -> Tensor:
        """Points (n, m) -> columns (n, d, 1)."""
        return pad(z, (0, self.dynamics.frame.dim - z.shape[1]))[..., None]

    def _steps(self, theta: Tensor, transitions: Transitions, near: State) -> Steps:
        """The equation, made linear for states `near` these by regression on their probes."""
        (corners, kind), model, m = super()._corners(transitions), self.model(transitions), transitions.z.shape[1]
        z, end, eye = self._padded(transitions.z), self._padded(transitions.end), torch.eye(model.frame.dim).to(theta)
        t, gap, start, spread = transitions.t, transitions.gap, z + near[0], near[1] + NARROWEST * eye
        if kind is not None:  # Any state tells all.
            t, gap = corners.t[:: m + 1], corners.gap[:: m + 1]
            start, spread = z.new_zeros(len(t), len(eye), 1), gap[:, None, None] * eye
        start, spread = (part.expand(len(theta), -1, -1, -1) for part in (start, spread))
        free = linearised(model, theta, start[..., 0].mT, spread, t, gap, self.grid.steps, self.propagator.wall)
        mean, covariance, slope = bounced(self.domain, start[..., 0].mT, spread, free) if self.domain.walled else free
        error, mean = _error(model, theta, mean[:, :m], covariance[..., :m, :m], t + gap), mean.mT[..., None]
        if self.domain.periodic:  # Every θ takes the same image.
            end = mean[0].detach() + self.domain.nearest(end - mean[0].detach())
        parts = slope, mean - slope @ start, covariance - slope @ spread @ slope.mT, error
        slope, offset, scatter, error = parts if kind is None else (part.index_select(1, kind) for part in parts)
        return Steps(slope, offset + slope @ z - end, scatter, error)

    def _first(self, theta: Tensor, transitions: Unseen) -> State:
        """Given one sighting alone, by Tweedie's formula: the error draws a particle away from its population."""
        model, z, precision = self.model(transitions), transitions.z.T.expand(len(theta), -1, -1), transitions.precision
        error = _error(model, theta, z, z.new_zeros(len(theta), *precision.shape), transitions.t)
        share = torch.linalg.eigvalsh(((lower := root(error)).mT @ precision @ lower).nan_to_num(0, 0, 0))
        gain = error / share[..., -1:, None].clamp(min=1)  # No more than all of the population's variance is error.
        mean, covariance = gain @ transitions.score, error - gain @ precision @ error
        if not (hidden := model.frame.hidden):
            return mean, covariance
        lower, centre = root(covariance + NARROWEST * torch.eye(z.shape[1]).to(z)), z + mean[..., 0].mT
        level, spread = model.hidden_start(theta, centre)
        slopes = [model.hidden_start(theta, centre + column.mT)[0] - level for column in lower.unbind(-1)]
        tied = torch.cat([lower, torch.stack(slopes, -1).transpose(1, 2)], -2)
        own = pad(spread.mT.square(), (model.frame.dim - hidden, 0)).diag_embed()
        return torch.cat([mean, level.mT[..., None]], -2), tied @ tied.mT + own

    def positions(self, theta: Tensor, transitions: Transitions, rng: torch.Generator) -> Tensor:
        """A draw (n, m) of where each start truly lies, from its sighting alone. They are one population."""
        mean, covariance = self._first(theta[None], Unseen.among(transitions, 0 * transitions.condition, self.domain))
        noise = torch.randn(mean.shape, generator=rng).to(mean)
        return transitions.z + (mean + root(covariance).nan_to_num() @ noise)[0, :, : transitions.z.shape[1], 0]

    def simulated(self, theta: Tensor, transitions: Transitions, rng: torch.Generator) -> Iterator[Tensor]:
        steps, (mean, covariance) = self._filtered(theta[None], transitions)
        lowers, m = (root(covariance), root(steps.error)), transitions.z.shape[1]
        while True:
            noises = (lower @ torch.randn(*lower.shape[:-1], 1, generator=rng).to(lower) for lower in lowers)
            spread, error = (torch.cat([noise, -noise])[..., 0] for noise in noises)
            starts = (self._padded(transitions.z) + mean)[..., 0] + spread
            yield self._paths(theta, transitions, starts, rng)[..., :m] + error

    def _midpoints(self, transitions: Transitions, steps: Steps, states: State) -> Tensor:
        start = self._padded(transitions.z) + states[0]
        move = self._padded(transitions.end) + steps.after(*states).offset - start
        return (start + self.domain.nearest(move) / 2)[0, ..., 0]


def _error(model: Dynamics, theta: Tensor, mean: Tensor, covariance: Tensor, t: Tensor) -> Tensor:
    """The covariance of the measurement's error, for positions of that mean (B, m, n) and covariance."""
    fields = (model.bound(each, theta, theta.dtype) for each in model.observations)
    return sum((averaged(field, mean, covariance, t) for field in fields), torch.zeros_like(covariance))
