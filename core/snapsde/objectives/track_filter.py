"""The filter for labelled particles, which recalls all of a track."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from snapsde.data.frame import Frame
from snapsde.objectives.filtering import Filter, State, Unseen
from snapsde.objectives.kalman import Steps
from snapsde.objectives.transition_density import Transitions

RUN = 32
"""A sample keeps so many successive transitions together, which is longer than most filters remember."""
MOST_SWEEPS = 12
SETTLED = 0.02
"""The root mean square move of the whitened forecasts, in the last sweep."""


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
            tracks = replace(tracks, near=mean[0], spread=covariance[0])
            now, white = steps.after(mean, covariance).forecast()
            if last is not None and (white @ (now - last)).square().mean() < SETTLED**2:
                break
            last = now
        return tracks

    def response(self, theta: Tensor, transitions: Transitions) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        assert isinstance(transitions, Sightings)
        steps, states = self._filtered(theta[None], transitions)
        middle, follows = self._midpoints(transitions, steps, states), transitions.follows[:, None, None]
        return middle, lambda shifts: steps.response(states, follows, shifts[None])[0]
