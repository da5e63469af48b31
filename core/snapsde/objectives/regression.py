"""Ensemble regression: a loss between the data and fresh batches of simulated particles. Yang et al., section 3."""

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.losses.features import FeatureLoss
from snapsde.losses.loss import Loss
from snapsde.model.tabulated import tabulated
from snapsde.objectives.ensemble import Ensemble
from snapsde.objectives.training import Setting, Training
from snapsde.optimize.adam import Run
from snapsde.optimize.optimizer import State
from snapsde.rng import Stream
from snapsde.simulation.experiment import STEP_TOLERANCE, Experiment
from snapsde.simulation.paths import Paths

STAGES = 20
"""Each begins by checking the time step and whitening the network again."""
REFINED_FROM = 11
GUIDED_STAGES = 3
CORRECTED_STAGES = (5, 10, 15)
TEST_PATHS = 2**17
FUSE_ABOVE = 10**6
"""Time steps in a whole run. More than these repay compiling."""
FUSED_STEPS = 10
"""In one kernel, if G is constant. A step for any other G is long enough alone."""


class Regression(Training):
    """`loss` is the one in use, and `stepped` is the experiment with the time step in use."""

    def __init__(self, experiment: Experiment, loss: Loss | FeatureLoss, setting: Setting, directions: Tensor) -> None:
        dynamics, counts = experiment.dynamics, [cloud.effective_count for cloud in experiment.targets(setting.series)]
        law = len(experiment.start.after(directions.new_zeros(0)))
        super().__init__(dynamics, setting, directions, sum(counts) / len(counts), law)
        self.experiment, self.stepped, self.loss, self.unit = experiment, experiment, loss, loss.unit
        self.on_device = loss.on_device and experiment.propagator.capturable(dynamics)

    def __call__(self, theta: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        def simulate(batches: int) -> list[Particles]:
            drawn = self.stepped.start.draw(batches * self.setting.batch, self.rng)
            return [cloud.single() for cloud in self.stepped.simulate(theta[None], drawn, self.rng)]

        value = self.loss.between(simulate, self.rng)
        return self.penalised(value, self.loss.unit, theta, progress), value.detach() * (self.unit / self.loss.unit)

    def prepare(self, stage: int, theta: Tensor) -> None:
        super().prepare(stage, theta)
        dynamics, stepped = self.dynamics, self.experiment
        if isinstance(stepped.propagator, Paths):  # The others take the drift's own derivatives.
            stepped = replace(stepped, dynamics=tabulated(dynamics, theta, self.probes.x))
        stepped = stepped.resolved(theta, min(self.tolerance(stage), STEP_TOLERANCE))
        fuse = not dynamics.networks and self.setting.steps * stepped.grid.steps > FUSE_ABOVE
        self.stepped = stepped.fusing(fuse * (FUSED_STEPS if dynamics.diffusion.constant else 1))

    def tolerance(self, stage: int) -> float:
        """Named parameters magnify a step's error, so they end on one that errs far less than chance does."""
        return self.chance / 10 if stage >= REFINED_FROM and not self.dynamics.networks else STEP_TOLERANCE

    @property
    def work(self) -> Hashable:
        return self.stepped.grid, self.loss, self.unwhiten

    def state(self) -> State:
        return self.loss.state() if isinstance(self.loss, Loss) else {}

    def restore(self, state: State) -> None:
        if isinstance(self.loss, Loss):
            self.loss.restore(state)


class FeatureRegression(Regression):
    """Features cannot see where a distant cloud should go, so it begins with a `guide` that can.

    The error that the time step leaves in them is measured, and taken out of the loss.
    """

    def __init__(
        self, experiment: Experiment, loss: FeatureLoss, guide: Loss | FeatureLoss, setting: Setting, directions: Tensor
    ) -> None:
        super().__init__(experiment, loss, setting, directions)
        self.features, self.guide, self.corrected = loss, guide, loss

    def tolerance(self, stage: int) -> float:
        return STEP_TOLERANCE

    def prepare(self, stage: int, theta: Tensor) -> None:
        super().prepare(stage, theta)
        self.loss = self.guide if stage < GUIDED_STAGES else self.corrected

    def review(self, stage: int, run: Run) -> None:
        losses, features = run.losses[: run.step], self.features
        if stage == GUIDED_STAGES:
            run.forget()
        recent = losses[-run.adam.stage :]
        late = self.dynamics.networks and stage > GUIDED_STAGES and len(recent) >= 10
        if late and recent.mean() + 2 * recent.std() / len(recent) ** 0.5 < len(features.white):
            run.cool()  # χ² is below what the true equation would give, so more training would fit chance.
        if stage in CORRECTED_STAGES:
            starts, seed = (
                self.stepped.start.draw(TEST_PATHS, self.rng),
                self.setting.seed.of(Stream.STEP_ERROR, run.step),
            )
            unfused = replace(self.stepped, propagator=self.experiment.propagator)
            ensemble = Ensemble(unfused, features, starts, TEST_PATHS, seed)
            change = ensemble.correction(run.theta, features.white / self.misfit(losses) ** 0.5).change
            self.loss = self.corrected = features.shifted(change)

    def misfit(self, losses: Tensor) -> float:
        """The recent χ² per feature, and at least 1."""
        return max(1.0, float(losses[-1 - len(losses) // 10 :].nanmedian()) / len(self.features.white))

    def state(self) -> State:
        return {"target": self.corrected.target}

    def restore(self, state: State) -> None:
        self.corrected = self.features.shifted(0 * self.features.target)
        self.corrected.target = state["target"].to(self.features.target)
