"""Ensemble regression by Adam, with any loss."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from snapsde._accel.threads import whole_jobs
from snapsde.errors import own_class
from snapsde.estimators.checking import checked, feature_test
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.method import LOSSES
from snapsde.estimators.mixtures import mixtures
from snapsde.estimators.refinement import last_layer_refined
from snapsde.inference.estimate import Estimate
from snapsde.losses.loss import Loss
from snapsde.objectives import regression
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.objectives.regression import STAGES, FeatureRegression, Regression
from snapsde.objectives.score_matching import ScoreMatching
from snapsde.optimize.adam import Adam, Run
from snapsde.optimize.monitor import Monitor
from snapsde.optimize.stopping import EarlyStopping, creeping, levelled, swinging
from snapsde.rng import Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.flow import ProbabilityFlow
from snapsde.simulation.fokker_planck import FokkerPlanck
from snapsde.simulation.initial import Generative

SMALL = 2**16
"""The batch × the width. On no more, splitting an operation among threads costs more than it saves."""
NETWORK_SLACK = 2.5
"""A network always gains a little more as its learning rate falls."""
SCORE = EarlyStopping(Adam(count=1500, stage=25, rate=0.01, clip=False), patience=6)
COLLAPSE = "From each previous snapshot, exact transport makes the diffusion too small, or zero if points are few."
BLIND = "The population is at rest, so any circulation in this drift is chance: independent snapshots cannot show it."
COARSE = "The Fokker-Planck grid does not suit this equation. Change its cells, or use the transition refined."


class EnsembleRegression(Estimator):
    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        if self.pilot and not (pilot := self.pilot()).refusal:
            named = len(self.space.dynamics.names)
            held = replace(self, pilot=None).pinning(range(named))
            found = held.minimise([torch.cat([pilot.theta[:named], first[0][named:]])])
            return replace(found, errors=pilot.errors)
        method, space, experiment = self.method, self.space, self._experiment()
        theta, (adam, setting) = (
            experiment.start.after(first[0]),
            self.training(method.steps, math.ceil(method.steps / STAGES)),
        )
        plain = method.published and not space.pinned
        directions = torch.eye(len(space.dynamics.names)).to(theta) if plain else space.basis(theta).directions
        objective: Regression
        if method.loss == "features":
            features = feature_loss(experiment, space.series, method.order)
            # In a window, the sliced loss's mask has no gradient at the edge, and misleads.
            guide = features.regularised(math.inf) if space.series.tapers else self._loss("sliced", experiment)
            objective = FeatureRegression(experiment, features, guide, setting, directions)
        else:
            objective = Regression(experiment, self._loss(method.loss, experiment), setting, directions)
        mostly_sorts = method.loss == "sliced" and method.projections > method.width and not space.dynamics.networks
        with whole_jobs() if mostly_sorts or method.batch * method.width <= SMALL else nullcontext():
            run = self.monitor.run(adam, objective, theta)
            theta = space.with_positive_signs(run.theta)
            found = Estimate.at(
                experiment, theta, self._settled(run, directions.shape[1]), objective.stepped.grid.longest
            )
            if isinstance(objective, FeatureRegression):
                stepped, seed = experiment.on(objective.stepped.grid), self.seed.of(Stream.FORECAST)
                ensemble = Ensemble.of(stepped, objective.features, regression.TEST_PATHS, seed)
                found = replace(
                    found, test=feature_test(ensemble, self, theta, objective.misfit(run.losses[: run.end]))
                )
        return self._with_caveats(last_layer_refined(self, found))

    def explained(self, found: Estimate) -> Estimate:
        found = super().explained(found)
        return found if found.test or found.refusal else checked(self, found)

    def _experiment(self) -> Experiment:
        method, series, frame = self.method, self.space.series, self.space.dynamics.frame
        if method.transition == "flow":
            score = ScoreMatching(series, method.weights, self.seed)
            weights = Monitor(SCORE.adam.count).run(SCORE, score, score.first).theta
            return replace(self.experiment(), propagator=ProbabilityFlow(self.propagator.wall, score=weights))
        if method.start != "learned":
            return self.experiment()
        if method.loss == "features":
            return self.experiment(next(mixtures(series, self.t0)))
        seed = int(self.seed.of(Stream.INITIAL_LAW))
        return self.experiment(Generative.untrained(self.t0, frame.dim, method.architecture, seed, frame.device))

    def _loss(self, name: str, experiment: Experiment) -> Loss:
        settings = vars(self.method) | {"times": self.space.series.times, "seed": int(self.seed.of(Stream.LOSS))}
        kind: type[Loss] = LOSSES.get(name) or own_class(name, Loss)
        return kind.of(experiment.targets(self.space.series), self.method.bound, settings)

    def _settled(self, run: Run, named: int) -> bool:
        if self.space.dynamics.networks:
            return run.end < run.adam.count or levelled(run.losses, NETWORK_SLACK)
        trail = torch.stack(run.trail)[:, :named]
        return levelled(run.losses, 1) and not (creeping(trail) or (not run.adam.one_cycle and swinging(trail)))

    def _with_caveats(self, found: Estimate) -> Estimate:
        """Where carrying each snapshot to the next is known to mislead."""
        method, experiment, dynamics = self.method, found.experiment, self.space.dynamics
        if method.loss == "wasserstein" and method.start == "previous" and dynamics.diffusion.size:
            found = found.warned(COLLAPSE)
        if method.transition == "flow" and not self.space.series.same and dynamics.frame.dim > 1 and self.resting.all():
            found = found.warned(BLIND)
        mesh = experiment.propagator
        if isinstance(mesh, FokkerPlanck) and not mesh.suits(
            dynamics, found.theta, experiment.pool(0).x, experiment.grid
        ):
            return replace(found, converged=False).warned(COARSE)
        return found
