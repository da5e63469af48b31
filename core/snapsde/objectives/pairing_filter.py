"""The filter for particles with no labels, which recalls the last few moves that they may have made."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from snapsde.data.domain import Domain
from snapsde.objectives.filtering import Filter, State, Unseen
from snapsde.objectives.kalman import Steps
from snapsde.objectives.transition_density import Transitions

UNLIKELY = 1e-7
"""A move with less chance than this has no gap to tell."""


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

    That is probabilistic data association, over a few gaps.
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
        middle, white = self._midpoints(transitions, steps, states), steps.after(*states).forecast()[1]
        return middle, lambda shifts: (white + white @ steps.slope @ pull)[0] @ shifts
