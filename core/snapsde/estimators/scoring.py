"""Finished fits on other data, or on each other's features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from snapsde.data.snapshots import Snapshots
from snapsde.estimators.assembly import series_of
from snapsde.estimators.matching import JACOBIAN_PATHS
from snapsde.estimators.method import Method
from snapsde.estimators.moments import Moments
from snapsde.inference.error_bars import WRONG
from snapsde.model.dynamics import Dynamics
from snapsde.model.sde import SDE
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.gauss_newton import DenseJacobian
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.initial import Start

PATHS, PER_POINT = 2**16, 16
REFIT = 0.2
"""In the frame: how far a model may move to suit weights that are not its own."""


class Fitted(Protocol):
    @property
    def sde(self) -> SDE: ...
    @property
    def dynamics(self) -> Dynamics: ...
    @property
    def theta(self) -> Tensor: ...
    @property
    def initial(self) -> Start: ...


def resumed(
    fit: Fitted, method: Method, data: Snapshots, seed: int, same: bool
) -> tuple[ParameterSpace, Experiment, Tensor]:
    """A fit's model in its own frame, as `moments` would run it on these data; and its θ, with any learned law's."""
    frame = replace(fit.dynamics.frame, conditions=data.conditions)
    dynamics = fit.sde.build(frame, method.architecture, data.times, fit.dynamics.basis)
    space = ParameterSpace(dynamics, series_of(data, fit.sde, frame, seed, same or method.pairs, method.pairs))
    moments = Moments(method, space, Monitor(), Seed(seed), fit.initial.time, {})
    experiment = moments.experiment(fit.initial if method.start == "learned" else None)
    return space, experiment.resolved(theta := experiment.start.after(fit.theta)), theta


@torch.no_grad()
def common_misfits(
    data: Snapshots, fits: Sequence[Fitted], method: Method, seed: int, same: bool
) -> tuple[list[float], int]:
    """Each one's χ², and how many features there are.

    The features suit the model with the most floors, and the best model weighs them. All are simulated on the same
    steps and the same noise, so that chance does not decide between two that are alike.
    """
    each, stream = [resumed(fit, method, data, seed, same) for fit in fits], Seed(seed).of(Stream.FORECAST)
    space, experiment, _ = max(each, key=lambda own: len(own[0].dynamics.frame.floors))
    loss, paths = feature_loss(experiment, space.series, method.order), max(PATHS, PER_POINT * data.counts[0])
    if loss.grown and not all(own.dynamics.growth for own in fits):  # A model with no growth predicts no sizes.
        loss = feature_loss(experiment, replace(space.series, sizes=()), method.order)
    grid = max((own.grid for _, own, _ in each), key=lambda grid: grid.steps).halved()
    ensembles = [Ensemble.of(own.on(grid), loss, paths, stream) for _, own, _ in each]
    means = torch.cat([own.means(theta[None]) for own, (_, _, theta) in zip(ensembles, each, strict=True)])
    rough, best = (
        ((means - loss.target) @ loss.regularised(paths).white.T).square().mean(1).nan_to_num(torch.inf).min(0)
    )
    ahead = ensembles[best].forecast(each[best][2], float(rough) if rough > WRONG else None)
    found = []
    for fit, (space, _, theta), own, mean in zip(fits, each, ensembles, means, strict=True):
        residual = ahead.white @ (mean - means[best] + ahead.means - loss.target)
        if not space.dynamics.networks and not fit.sde.sparse and len(theta):
            slopes = LowFidelity(own.experiment, loss, space, theta, JACOBIAN_PATHS[0], Seed(seed)).slopes(theta)
            jacobian = DenseJacobian(slopes.basis.directions, ahead.white @ slopes.halves.mean(0))
            residual = residual + jacobian @ jacobian.step(residual.nan_to_num(), REFIT)
        found.append(float((residual @ residual).nan_to_num(torch.inf)))
    return found, len(ahead.white)
