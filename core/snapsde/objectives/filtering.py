"""The transition density of particles whose state is not seen: it has a measurement error, or hidden coordinates.

A state is a deviation from the sighting, as a column, with any hidden coordinates after that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from snapsde.data.domain import Domain
from snapsde.data.frame import Frame
from snapsde.model.dynamics import Dynamics
from snapsde.objectives.kalman import Steps
from snapsde.objectives.transition_density import Gaussians, TransitionDensity, Transitions
from snapsde.simulation.gaussian import averaged, bounced, linearised, root

NARROWEST = 1e-10
"""A variance in the frame. It gives a slope to a coordinate that is known exactly."""
RUN = 32
"""A sample keeps so many successive transitions together, which is longer than most filters remember."""
UNLIKELY = 1e-7
MOST_SWEEPS = 12
SETTLED = 0.02
"""The root mean square move of the whitened forecasts, in the last sweep."""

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
        share = torch.linalg.eigvalsh((lower := root(error).nan_to_num()).mT @ precision @ lower)[..., -1:, None]
        gain = error / share.clamp(min=1)  # No more than all of the population's variance can be error.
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


@dataclass(frozen=True, eq=False)
class Sightings(Unseen):
    """Tracks end to end. A transition is its track's `first`, or `follows` the one before, or begins a sample's run.

    `near` and `spread` are the mean and covariance of the state at its start, when they were last `prepared`.
    """

    first: Tensor
    follows: Tensor
    near: Tensor
    spread: Tensor

    @classmethod
    def of(cls, tracks: Transitions, first: Tensor, frame: Frame) -> Self:
        """In each condition, the tracks' first points are one population."""
        near, spread = tracks.z.new_zeros(len(first), frame.dim, 1 + frame.dim).tensor_split([1], 2)
        return cls.among(tracks, first + 2 * tracks.condition, frame.domain, first, ~first, near, spread)

    def thinned(self, most: int) -> Self:
        if len(self) <= most:
            return self
        rows = torch.arange(len(self))
        begins = (rows - rows.where(~self.follows, 0).cummax(0).values) % RUN == 0
        return replace(self, follows=~begins)[(begins.cumsum(0) - 1) % math.ceil(len(self) / most) == 0]

    def _edges(self, size: int) -> Tensor:
        begins = pad((~self.follows).nonzero()[:, 0], (0, 1), value=len(self))
        return begins[torch.searchsorted(begins, super()._edges(size))]


@dataclass(frozen=True, eq=False)
class TrackFilter(Filter):
    """The Kalman filter of `Sightings`. All steps are made linear at once, where the last sweep left their states."""

    def _filtered(self, theta: Tensor, transitions: Transitions) -> tuple[Steps, State]:
        assert isinstance(transitions, Sightings)
        near, first = (transitions.near, transitions.spread), transitions.first.nonzero()[:, 0]
        given = [part.expand(len(theta), -1, -1, -1) for part in near]
        if len(first):
            fresh = self._first(theta, transitions[first])
            given = [part.index_copy(1, first, own) for part, own in zip(given, fresh, strict=True)]
        steps, follows = self._steps(theta, transitions, near), transitions.follows[:, None, None]
        begun = steps.after(*(part.where(~follows, 0) for part in given))
        mean, covariance = replace(begun, slope=steps.slope * follows).states()
        return steps, (mean.where(follows, given[0]), covariance.where(follows, given[1]))

    def prepared(self, theta: Tensor, transitions: Transitions) -> Transitions:
        """Sweeps until the states settle. Each depends on earlier sightings alone, so its innovation is unbiased."""
        return Transitions.joined([self._swept(theta, part) for part in transitions.chunks(self._width)])

    def _swept(self, theta: Tensor, tracks: Transitions) -> Sightings:
        assert isinstance(tracks, Sightings)
        last = None
        for _ in range(MOST_SWEEPS):
            steps, (mean, covariance) = self._filtered(theta[None], tracks)
            if not (mean.isfinite().all() and covariance.isfinite().all()):
                break
            tracks, (now, white) = (
                replace(tracks, near=mean[0], spread=covariance[0]),
                steps.after(mean, covariance).forecast(),
            )
            if last is not None and (white @ (now - last)).square().mean() < SETTLED**2:
                break
            last = now
        return tracks

    def response(self, theta: Tensor, transitions: Transitions) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        assert isinstance(transitions, Sightings)
        steps, states = self._filtered(theta[None], transitions)
        follows = transitions.follows[:, None, None]
        return self._midpoints(transitions, steps, states), lambda shifts: steps.response(
            states, follows, shifts[None]
        )[0]


@dataclass(frozen=True, eq=False)
class Recalled(Unseen):
    """With the last few moves that led to z, the latest first, averaged over the pairings.

    Each has its `chances` (n, lags) of being seen if the later ones were, its `moves` (n, lags, d) and its `gaps`.
    `doubt` is the covariance of the latest.
    """

    chances: Tensor
    moves: Tensor
    gaps: Tensor
    doubt: Tensor

    @classmethod
    def of(cls, own: Transitions, snapshots: Tensor, domain: Domain, sums: Tensor) -> Self:
        """`sums` (n, lags, 2 + d + d²) are over each lag's links, by their chances: 1, gap, move and its square."""
        d, seen = own.z.shape[1], sums[..., 0].clamp(UNLIKELY, 1)
        gaps, moves, squares = (sums[..., 1:] / seen[..., None]).split([1, d, d * d], 2)
        chances, gaps = seen / pad(seen[:, :-1], (1, 0), value=1), gaps[..., 0].where(seen > UNLIKELY, own.gap[:, None])
        doubt = squares[:, 0].unflatten(1, (d, d)) - moves[:, 0, :, None] * moves[:, :1]
        return cls.among(own, snapshots, domain, chances.clamp(max=1), moves, gaps, doubt)


@dataclass(frozen=True, eq=False)
class PairingFilter(Filter):
    """For `Recalled` particles with no labels. A mixture over a particle's pasts is taken for one Gaussian.

    That is probabilistic data association (Bar-Shalom and Tse, 1975), over a few gaps.
    """

    def _filtered(self, theta: Tensor, transitions: Transitions) -> tuple[Steps, State]:
        return self._recalled(theta, transitions)[:2]

    def _recalled(self, theta: Tensor, transitions: Transitions) -> tuple[Steps, State, Tensor]:
        """Also the state's slope by a shift of every step."""
        assert isinstance(transitions, Recalled)
        own, lags = transitions, transitions.chances.shape[1]
        places = own.z[:, None] - pad(own.moves.cumsum(1), (0, 0, 1, 0))
        times, eye = own.t[:, None] - pad(own.gaps.cumsum(1), (1, 0)), torch.eye(own.z.shape[1]).to(theta)

        def sighting(lag: int) -> Recalled:
            score = own.score + own.precision @ (own.z - places[:, lag])[..., None]
            return replace(own, z=places[:, lag], t=times[:, lag], score=score)

        (mean, covariance), pull = self._first(theta, sighting(lags)), 0 * eye
        for lag in reversed(range(lags)):
            move = replace(sighting(lag + 1), gap=own.gaps[:, lag], end=places[:, lag])
            steps, chance = self._steps(theta, move, (mean, covariance)), own.chances[:, lag, None, None]
            ahead, alone = steps.after(mean, covariance), self._first(theta, sighting(lag))
            kept, (mean, covariance) = ahead.kept(), ahead.updated()[1:3]
            doubt = (turn := kept @ steps.slope) @ own.doubt @ turn.mT * (not lag)
            apart = mean - alone[0]
            mean = alone[0] + chance * apart
            covariance = alone[1].lerp(covariance + doubt + (1 - chance) * apart @ apart.mT, chance)
            pull = chance * (turn @ pull + kept)
        return self._steps(theta, own, (mean, covariance)), (mean, covariance), pull

    def response(self, theta: Tensor, transitions: Transitions) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        steps, states, pull = self._recalled(theta[None], transitions)
        white = steps.after(*states).forecast()[1]
        return self._midpoints(
            transitions, steps, states
        ), lambda shifts: (white + white @ steps.slope @ pull)[0] @ shifts
