"""What Adam minimises: the method's loss, as it changes from stage to stage, and the penalties on a network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.losses.loss import State
from snapsde.methods import replicates, simplicity
from snapsde.methods.checkpoint import nested, part
from snapsde.methods.ensemble import Ensemble, forecast
from snapsde.methods.goodness import GoodnessOfFit, located, tested
from snapsde.methods.losses import make_loss
from snapsde.methods.task import Task
from snapsde.model.initial import resample
from snapsde.model.stepping import Grid

PATHS_PER_POINT = 100
"""Training on this many paths leaves about as much chance in the weights as one data point does."""
TEST_PATHS = 2**17


class Objective:
    """`loss` is the one in use. For the features it begins as the sliced one, since they cannot see a distant cloud.

    In a window it begins as blunted features, since the sliced loss's mask has no gradient at the edge and misleads.
    """

    def __init__(self, task: Task, rng: torch.Generator) -> None:
        self.task, self.rng, method = task, rng, task.method
        data = task.seen
        self.loss = self.exact = make_loss(method.loss, task)
        if isinstance(self.exact, FeatureLoss):
            self.loss = self.exact.blunted(math.inf) if task.fades else make_loss("sliced", task)
        self.shift: Tensor | None = None
        self.probes, self.clock = task.pooled(16 * simplicity.POINTS), data[0].new_tensor(task.times)
        points = (
            self.exact.unit
            if task.sample_weights and method.loss == "features"
            else sum(x.shape[1] for x in data) / len(data)
        )
        self.chance = (1 / points + PATHS_PER_POINT / (method.batch * method.steps)) ** 0.5

    def __call__(self, theta: Tensor, clouds: Sequence[Tensor], progress: Tensor) -> tuple[Tensor, Tensor]:
        """The value to minimise, and the loss alone in the units of the method's own."""
        value, task = self.loss(clouds, self.rng), self.task
        plain = value.detach() * (self.exact.unit / self.loss.unit)
        if (task.method.effort or task.method.smoothness) and not task.dynamics.drift.names:
            value = value + self.loss.unit * self._restraint(theta)
        if not (task.method.simplicity and task.dynamics.drift.circulates) or task.dynamics.frame.dim == 1:
            return value, plain
        z = resample(self.probes, simplicity.POINTS, self.rng)
        curl = simplicity.circulation(task.dynamics, theta, z, self.clock.mean(), self.rng)
        weight = task.method.simplicity * self.loss.unit * self.chance
        return value + weight * simplicity.penalty(curl, progress), plain

    def _restraint(self, theta: Tensor) -> Tensor:
        """From a few points of each snapshot but the last."""
        task, count = self.task, simplicity.PATHS
        z = torch.cat([resample(cloud, count, self.rng) for cloud in task.clouds[:-1]], 1)
        t, gaps = (each[:, None].expand(-1, count).reshape(1, -1) for each in (self.clock[:-1], self.clock.diff()))
        effort, roughness = simplicity.restraint(task.dynamics, theta, z, t, gaps, self.rng)
        return (task.method.effort * effort + task.method.smoothness * roughness) / count

    def step_tolerance(self, late: bool) -> float:
        """Named parameters magnify a step's error, so they end on one that errs far less than chance does.

        Features are corrected instead, and a network's own error is the larger.
        """
        fine = late and not (isinstance(self.exact, FeatureLoss) or self.task.dynamics.has_weights)
        return self.chance / 10 if fine else math.inf

    def correct(self, theta: Tensor, grid: Grid, losses: Tensor) -> None:
        """Measures the error that the time step leaves in the features, and takes it out of the loss."""
        if isinstance(exact := self.exact, FeatureLoss):
            starts, seed = self.task.draw(TEST_PATHS, self.rng), self.task.stream(6, len(losses))
            white = exact.white / _misfit(losses, exact) ** 0.5
            correction = Ensemble(self.task, exact, starts, TEST_PATHS, seed).correction(theta, grid, white)
            self.loss, self.shift = exact.shifted(correction.change), correction.change

    def state(self) -> State:
        shift = {} if self.shift is None else {"shift": self.shift}
        return {"exact": torch.tensor(self.loss is self.exact), **shift, **nested(loss=self.exact.state())}

    def restore(self, state: State) -> None:
        self.exact.restore(part(state, "loss"))
        if "shift" in state and isinstance(self.exact, FeatureLoss):
            self.shift = state["shift"].to(self.probes.device)
            self.loss = self.exact.shifted(self.shift)
        elif state["exact"]:
            self.loss = self.exact

    def at_noise_level(self, losses: Tensor) -> bool:
        """Whether χ² is already below what the true equation would give, so that more training would fit chance."""
        if not isinstance(self.loss, FeatureLoss) or len(losses) < 10:
            return False
        return bool(losses.mean() + 2 * losses.std() / len(losses) ** 0.5 < len(self.loss.white))

    def test(self, theta: Tensor, grid: Grid, losses: Tensor) -> GoodnessOfFit | None:
        if not isinstance(exact := self.exact, FeatureLoss):
            return None
        ensemble = Ensemble(self.task, exact, self.task.origins(TEST_PATHS), TEST_PATHS, self.task.stream(3))
        ahead = forecast(ensemble, theta, grid, _misfit(losses, exact))
        white, deviations = ahead.white, replicates.of_residual(self.task, exact, theta, grid)
        test = tested(ahead.chi2(exact), len(white), None if deviations is None else deviations @ white.T)
        shape = len(self.task.times), self.task.dynamics.frame.dim
        return located(test, exact, white, ahead.means - exact.target, deviations, shape)


def _misfit(losses: Tensor, loss: FeatureLoss) -> float:
    """The recent χ² per feature, and at least 1."""
    return max(1.0, float(losses[-1 - len(losses) // 10 :].nanmedian()) / len(loss.white))
