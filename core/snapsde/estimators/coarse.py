"""A first fit to the means of tight snapshots, whose features cannot see a model that is far off.

Such clouds nearly follow an ordinary differential equation, which few paths and long steps can fit from many starts.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.losses.means import MeanLoss
from snapsde.model.term import NOISES
from snapsde.objectives.ensemble import Ensemble
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.gauss_newton import GaussNewton
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import Experiment

TIGHT = 0.25
"""A usual snapshot's spread, in the frame."""
PATHS, SCREEN_PATHS, TOGETHER = 128, 16, 128
TOLERANCE = 0.03
"""Of the time step, in the frame."""
HORIZONS = (0.0, 0.4, 1.0)
"""The shares of the snapshots that are taken in, one after the other. An oscillation's phase then cannot slip."""
STEPS, STARTS = 20, 6
NEAR = 0.5
"""The mean squared error of the means, in spreads, from which the features can go on."""


def spread(experiment: Experiment, loss: FeatureLoss) -> float:
    """Of a usual snapshot. Pairs and windows count as wide, since their means alone would mislead."""
    if experiment.pairs or any(phi.taper for phi in loss.features):
        return 1.0
    return float(torch.cat([phi.spread for phi in loss.features]).median().clamp(min=0.01))


def near_the_means(
    experiment: Experiment,
    space: ParameterSpace,
    width: float,
    first: Tensor,
    guesses: Callable[[], Tensor],
    seed: Seed,
) -> Tensor:
    """From the `first` θ or, if that does not come near, from the best of some `guesses`. The noise is held small."""
    dynamics, loss = space.dynamics, MeanLoss(experiment.targets(space.series), space.series.domain)
    moving = {name for term in dynamics.named if term.role not in NOISES for name in term.names}
    quiet = [i for i, name in enumerate(dynamics.names) if name not in moving and i not in space.pinned]
    level = [i for i, name in enumerate(dynamics.names) if name in dynamics.nuisances and not name.endswith("_start")]
    held, when = (
        replace(space, pinned=(*{*space.pinned, *quiet, *level},)),
        first.new_tensor(experiment.times)[loss.snapshot],
    )

    def prepared(theta: Tensor) -> Tensor:
        theta = theta.clone()
        theta[quiet], theta[level] = first[quiet] * width, first[level] * width
        return space.clipped(theta)

    def fitted(theta: Tensor) -> tuple[float, Tensor]:
        for horizon in HORIZONS:
            stepped = experiment.resolved(theta, TOLERANCE / width, PATHS)
            model = LowFidelity(stepped.on(stepped.grid.halved()), loss, held, theta, PATHS, seed)
            white = (when <= when.quantile(horizon) + 1e-9)[:, None] * loss.white / width
            objective = model.least_squares(loss.target, white, theta)
            end = Monitor(STEPS).run(GaussNewton(lambda chi2: 0.05 + 0.01 * chi2), objective, theta)
            theta = end.theta
        return end.loss / len(when) if math.isfinite(end.loss) else math.inf, theta

    if (best := fitted(prepared(first)))[0] > NEAR and len(others := guesses()):
        others = torch.stack([prepared(experiment.start.after(guess)) for guess in others])
        fine = experiment.on(experiment.grid.halved().halved())
        ahead = Ensemble.of(fine, loss, SCREEN_PATHS, seed.of(Stream.SCREENING)).means(others, TOGETHER)
        others = others[(ahead - loss.target).norm(dim=1).nan_to_num(math.inf).argsort()[:STARTS]]
        if dynamics.frame.periodic:  # A whole turn more in each gap would fit as well, so the slowest go first.
            others = others[torch.stack([space.fields(guess).norm() for guess in others]).argsort()]
        for guess in others:
            if (best := min(best, fitted(guess), key=lambda found: found[0]))[0] <= NEAR:
                break
    return best[1]
