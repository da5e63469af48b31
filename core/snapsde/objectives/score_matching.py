"""Score matching: the first half of the probability-flow baseline, in Hathcock et al.'s related work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.model.network import TimedNetwork
from snapsde.objectives.training import WHITENING_POINTS
from snapsde.optimize.stopping import Validated
from snapsde.rng import Seed, Stream
from snapsde.simulation import flow

BATCH = 1024
HELD_OUT = 8192
"""Or a fifth of the points. The objective has no minimum on the points that it trains on."""


class ScoreMatching(Validated):
    """Σ λ E[tr ∇s + |s|²/2] over the snapshots, whose `weights` are λ. It begins at the network's weights `first`."""

    def __init__(self, series: Series, weights: Sequence[float] | None, seed: Seed) -> None:
        like, count = series.clouds[0].x, len(series.times)
        network = TimedNetwork(len(like), flow.SCORE_NETWORK)
        self.first = network.start(seed.of(Stream.SCORE_START).on(torch.device("cpu"))).to(like.device)
        self.unwhiten = network.whitening(self.first, series.pooled(WHITENING_POINTS))
        self.variables, self.rng = len(self.first), seed.of(Stream.SCORE_BATCHES).on(like.device)
        self.times, self.shares = like.new_tensor(series.times), like.new_tensor(weights or [1] * count)
        held = min(HELD_OUT // count + 1, *(cloud.count // 5 for cloud in series.clouds))
        self.held = [cloud[:held].resampled for cloud in series.clouds]
        self.used: list[Particles] = [cloud[held:] for cloud in series.clouds]

    def precondition(self, variables: Tensor) -> Tensor:
        return self.unwhiten(variables)

    def __call__(self, theta: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        n = BATCH // len(self.used) + 1
        value = self._at(theta, [cloud.draw(n, self.rng, replace=True) for cloud in self.used])
        return value, value.detach()

    def validate(self, before: Tensor, after: Tensor) -> tuple[float, float]:
        old, new = (float(self._at(weights, self.held)) for weights in (before, after))
        return old - new, new

    def _at(self, weights: Tensor, clouds: list[Tensor]) -> Tensor:
        z, (d, n) = torch.cat(clouds, 1)[:, None], clouds[0].shape
        steps = flow.DIFFERENCE * torch.eye(d, device=z.device)[..., None]
        probes, t = torch.cat([z + steps, z - steps], 1), self.times.repeat_interleave(n).repeat(1, 2 * d)
        up, down = flow.score(weights, d, z.dtype)(probes.flatten(1)[None], t)[0].view_as(probes).chunk(2, 1)
        each = (up - down).diagonal().sum(1) / (2 * flow.DIFFERENCE) + ((up + down).mean(1) / 2).square().sum(0) / 2
        return each.view(-1, n).mean(1) @ self.shares / self.shares.sum()
