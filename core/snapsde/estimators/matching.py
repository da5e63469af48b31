"""Gauss-Newton on the whitened residual of the features, for one experiment.

The optimiser only ever runs the low-fidelity model: few paths on a coarse grid. A large, step-controlled forecast at
one point says how far off that is, and the offset barely changes nearby. So the cost is a few forecasts, whatever the
number of parameters and iterations.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.inference.error_bars import WRONG, Minimum, needs_more_paths
from snapsde.inference.estimate import Estimate
from snapsde.inference.goodness import GoodnessOfFit
from snapsde.inference.uncertainty import calibrated
from snapsde.losses.features import FeatureLoss
from snapsde.objectives import affine_slopes
from snapsde.objectives.ensemble import TOGETHER, Ensemble
from snapsde.objectives.low_fidelity import MOST_SMOOTHED, LowFidelity
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.gauss_newton import GaussNewton
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import STEP_TOLERANCE, Experiment

SEARCH_PATHS = 2**13
SLOW_SHARE = 1 / 8
"""Of each number of paths here, the least that a slow model gets."""
SEARCH_STEPS, BRISK_STEPS = 40, 8
"""A search that needs more than the second may be creeping on a rough Jacobian."""
GOOD = 0.7
"""Of a search, whose regularised weights give the true model less than this."""
SCREEN_PATHS = 2**10
RESTARTS = 5
KEPT = 0.25
"""Restarts leave this share of the steps for refining."""
JACOBIAN_PATHS = (2**14, 2**16)
JACOBIAN_WORK = 2**22
"""Paths × coordinates × parameters in one Jacobian, as far as `JACOBIAN_PATHS` allows."""
FINE = 1 / 60
"""In the frame. Unless its steps are as short, a Jacobian needs a finer grid than a search."""
FEWEST_PATHS = 2**18
FORECAST_WORK, AMPLE = 2**26, 32
"""Paths × features, beyond which so many paths for each point will do. They add about 3% to a standard error."""
GROWTH = 8
"""Each forecast has this many times the paths of the last, so that the largest starts close to the answer."""
MOST_ROUNDS = 12
UNRESOLVED = "The shortest time step tried still changes the answer: the equation may be stiff or explosive."


@dataclass(frozen=True, eq=False)
class Matching:
    """The last forecast has so many `paths` for each point of the first snapshot.

    Where each snapshot shows the whole state, the `gaps` are an experiment that sets out afresh from each. A
    search of those alone ends there if its misfit is low `enough`.
    """

    experiment: Experiment
    loss: FeatureLoss
    space: ParameterSpace
    monitor: Monitor
    seed: Seed
    paths: int
    gaps: Experiment | None = None
    enough: float = GOOD

    def search(self, theta: Tensor) -> tuple[float, Tensor]:
        """A rough minimum near θ, after its χ² per feature.

        One gap is far more linear in θ than all are together, so it tries those first (multiple shooting).
        """
        if self.gaps:
            misfit, theta = found = replace(self, experiment=self.gaps)._search(theta)
            if misfit < self.enough:
                return found
        return self._search(theta)

    def _search(self, theta: Tensor) -> tuple[float, Tensor]:
        """It is repeated if the step must shrink."""
        loss, steps = self.loss, 0
        while True:
            paths = _afforded(stepped := self.experiment.resolved(theta), SEARCH_PATHS)
            if paths < SEARCH_PATHS / 2:  # Fewer paths hide a longer step's error.
                stepped = self.experiment.resolved(theta, STEP_TOLERANCE * (SEARCH_PATHS / paths) ** 0.5)
            if stepped.grid.steps <= steps:
                break
            white = loss.regularised(min(paths, self.space.series.clouds[0].effective_count)).white
            model, steps = LowFidelity(stepped, loss, self.space, theta, paths, self.seed), stepped.grid.steps
            objective = model.least_squares(loss.target, white, theta)
            optimizer, until = GaussNewton(lambda chi2: 0.05 + 0.005 * chi2), self.monitor.steps + BRISK_STEPS
            theta = self.monitor.run(optimizer, objective, theta, BRISK_STEPS, memory=model).theta
            if self.monitor.steps == until:
                if not self.experiment.start.learned:
                    model.smooth_if_rough(theta, white)
                theta = self.monitor.run(optimizer, objective, theta, SEARCH_STEPS - BRISK_STEPS, memory=model).theta
        return float((white @ (model(theta) - loss.target)).square().mean()), theta

    def restarts(self, guesses: Tensor) -> Iterator[tuple[float, Tensor]]:
        """Searches from the most promising of some guesses (B, size), as far as the steps allow."""
        guesses, loss = torch.stack([*map(self.experiment.start.after, guesses)]), self.loss
        fine = self.experiment.on(self.experiment.resolved(guesses[0]).grid.halved().halved())
        ahead = Ensemble.of(fine, loss, _afforded(fine, SCREEN_PATHS), self.seed.of(Stream.SCREENING)).means(
            guesses, TOGETHER
        )
        misfits = ((ahead - loss.target) @ loss.regularised(SCREEN_PATHS).white.T).norm(dim=1).nan_to_num(math.inf)
        for guess in guesses[misfits.argsort()[:RESTARTS]]:
            if self.monitor.steps < (1 - KEPT) * self.monitor.budget:
                yield self.search(guess)

    def linearised(self, theta: Tensor, misfit: float) -> tuple[Tensor, Tensor, Tensor]:
        """Near a rough minimum: directions of θ, the Jacobian along them, and the residual, in units of its scatter."""
        stepped = self.experiment.resolved(theta)
        paths = max(_afforded(stepped, FEWEST_PATHS // 4), self.paths * self.space.series.clouds[0].count)
        ensemble = Ensemble.of(stepped, self.loss, paths, self.seed.of(Stream.FORECAST))
        ahead = ensemble.forecast(theta, misfit if misfit > WRONG else None)
        finer = stepped.on(stepped.grid.halved()) if stepped.grid.longest > FINE else stepped
        model = LowFidelity(finer, self.loss, self.space, theta, JACOBIAN_PATHS[0] // 2, self.seed)
        model.smooth_if_rough(theta, ahead.white)
        slopes = model.slopes(theta)
        jacobian, residual = calibrated(ahead.white @ slopes.halves), ahead.white @ (ahead.means - self.loss.target)
        reach = torch.linalg.qr(jacobian).Q
        left = (residual @ residual - (residual @ reach).square().sum()) / max(len(residual) - reach.shape[1], 1)
        return slopes.basis.directions, jacobian / left.clamp(min=1).sqrt(), residual / left.clamp(min=1).sqrt()

    def refine(self, theta: Tensor, misfit: float, precision: Tensor | None = None) -> Minimum:
        """From a rough minimum θ, whose χ² per feature is `misfit`. A prior's `precision` rules out error bars."""
        loss, p, first = self.loss, len(theta), self.space.series.clouds[0]
        ample = max(AMPLE * max(cloud.count for cloud in self.space.series.clouds), FORECAST_WORK // len(loss.target))
        fewest = min(_afforded(self.experiment.resolved(theta), FEWEST_PATHS), ample)
        paths = [most := max(fewest, self.paths * first.count)]
        while paths[0] > FEWEST_PATHS * 2:
            paths.insert(0, paths[0] // GROWTH)
        few, slow, slight = SEARCH_PATHS, round(SLOW_SHARE * JACOBIAN_PATHS[0]), 0.3 * p
        if precision is None:  # Error bars come from the low-fidelity Jacobian, and they make smaller gains matter.
            few = min(max(JACOBIAN_WORK // ((p + 1) * len(first.x)), JACOBIAN_PATHS[0]), JACOBIAN_PATHS[1])
            slight = 0.01 * p
        optimizer, model, wrong = GaussNewton(lambda chi2: slight * max(1, chi2 / len(loss.target))), None, False
        for turn in range(MOST_ROUNDS):
            wrong, stepped, count = (
                wrong or misfit > WRONG,
                self.experiment.resolved(theta),
                paths[min(turn, len(paths) - 1)],
            )
            finer = stepped.on(stepped.grid.halved()) if stepped.grid.longest > FINE else stepped
            if model is None or finer.grid.steps > model.experiment.grid.steps:
                model = LowFidelity(finer, loss, self.space, theta, finer.afforded(few, slow), self.seed)
            ensemble = Ensemble.of(stepped, loss, count, self.seed.of(Stream.FORECAST))
            ahead = ensemble.forecast(theta, max(misfit, WRONG) if wrong else None)
            white = ahead.white
            scarce = self.experiment.start.learned or finer.afforded(few, slow) < JACOBIAN_PATHS[0]
            if precision is None and scarce and not (turn or wrong) and needs_more_paths(model, theta, white):
                model = LowFidelity(
                    finer, loss, self.space, theta, finer.afforded(few := 4 * few, slow := 4 * slow), self.seed
                )
            if precision is None and not self.experiment.start.learned:
                model.smooth_if_rough(theta, white)
            target = loss.target + model(theta) - ahead.means
            objective = model.least_squares(target, white, theta, precision)
            theta = self.monitor.run(optimizer, objective, theta, memory=model).theta
            chi2 = float((white @ (model(theta) - target)).square().sum())
            misfit = chi2 / max(len(white) - p, 1)
            # The offset holds, to a small share of a standard error, over a move of three in each direction.
            # A diffusion follows counts less well.
            reach = 1 if self.space.dynamics.counted.any() and not wrong else 9
            near = ahead.chi2(loss) - chi2 < reach * p * max(1, misfit)
            settled = near and count == most and (wrong or misfit <= WRONG)
            if settled or self.monitor.exhausted:
                break
        assert model
        resolved = ahead.correction.resolved
        found = Estimate.at(
            self.experiment, theta, settled and resolved and not self.monitor.exhausted, ahead.correction.grid.longest
        )
        found = replace(found, test=GoodnessOfFit(chi2, len(white)), warnings=() if resolved else (UNRESOLVED,))
        if (
            p > MOST_SMOOTHED
            and not affine_slopes.suits(self.experiment)
            and precision is None
            and not self.experiment.start.learned
        ):
            found = found.without(
                f"whether the Jacobian needs smoothing, because there are over {MOST_SMOOTHED} parameters"
            )
        return Minimum(found, theta, model, target, ensemble, ahead, wrong)


def _afforded(experiment: Experiment, paths: int) -> int:
    return experiment.afforded(paths, round(SLOW_SHARE * paths))
