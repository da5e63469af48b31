"""What every objective that Adam trains an equation on shares: its preconditioner, and the penalties on a network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.model.dynamics import Dynamics
from snapsde.objectives import penalties
from snapsde.optimize.adam import Stochastic
from snapsde.rng import Seed, Stream

WHITENING_POINTS = 3072
PATHS_PER_POINT = 100
"""Training on this many paths leaves about as much chance in the weights as one data point does."""


@dataclass(frozen=True, eq=False)
class Setting:
    """So many `steps` on a `batch` of the `series`. The last three weigh the penalties: curl, speed and slope."""

    series: Series
    seed: Seed
    steps: int
    batch: int
    whiten: bool
    simplicity: float
    effort: float
    smoothness: float


class Training(Stochastic):
    """Its variables are along the named parameters' `directions`, a network's whitened weights, and a `law`'s.

    `points` is the size of a snapshot.
    """

    def __init__(self, dynamics: Dynamics, setting: Setting, directions: Tensor, points: float, law: int = 0) -> None:
        self.dynamics, self.setting, self.directions, series = dynamics, setting, directions, setting.series
        self.sizes = [directions.shape[1], dynamics.size - len(dynamics.names), law]
        self.variables, self.rng = sum(self.sizes), setting.seed.of(Stream.BATCHES).on(directions.device)
        self.unwhiten: Callable[[Tensor], Tensor] = lambda change: change
        self.chance = (1 / points + PATHS_PER_POINT / (setting.batch * setting.steps)) ** 0.5
        self.probes = Particles(series.pooled(16 * penalties.POINTS))
        self.clock = self.probes.x.new_tensor(series.times)

    def precondition(self, variables: Tensor) -> Tensor:
        named, network, law = variables.split(self.sizes)
        return torch.cat([self.directions @ named, self.unwhiten(network), law])

    def prepare(self, stage: int, theta: Tensor) -> None:
        if self.dynamics.networks and self.setting.whiten:
            self.unwhiten = self.dynamics.whitening(theta, self.setting.series.pooled(WHITENING_POINTS))

    def penalised(self, value: Tensor, unit: float, theta: Tensor, progress: Tensor) -> Tensor:
        """`unit` is about the value for a cloud that is off by its own size."""
        dynamics, setting, rng = self.dynamics, self.setting, self.rng
        if (setting.effort or setting.smoothness) and not dynamics.drift.names:
            z = torch.stack([cloud.draw(penalties.PATHS, rng) for cloud in setting.series.clouds[:-1]])
            effort, roughness = penalties.action(dynamics, theta, z, self.clock, rng)
            value = value + unit * (setting.effort * effort + setting.smoothness * roughness)
        if setting.simplicity and dynamics.drift.circulates and dynamics.frame.dim > 1:
            curl = penalties.circulation(
                dynamics, theta, self.probes.draw(penalties.POINTS, rng), self.clock.mean(), rng
            )
            value = value + setting.simplicity * unit * self.chance * penalties.curl_penalty(curl, progress)
        return value
