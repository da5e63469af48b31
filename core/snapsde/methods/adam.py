"""Adam on fresh batches of simulated particles: Yang et al., section 3, with any loss."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.methods import simplicity
from snapsde.methods.ensemble import Ensemble, forecast
from snapsde.methods.geometry import Geometry
from snapsde.methods.losses import make_loss
from snapsde.methods.signs import with_positive_signs
from snapsde.methods.task import Estimate, GoodnessOfFit, Task
from snapsde.model.initial import Generative, InitialLaw, resample
from snapsde.model.stepping import Grid, generator

REPORTS = 200
STAGES = 20
"""Each begins by checking the time step and whitening the network again."""
GUIDED_STAGES = 3
"""These use the sliced loss, whatever the method's: bounded features cannot see where a distant cloud should go."""
CORRECTED_STAGES = (5, 10, 15)
"""These also measure the error that the time step leaves in the features, and take it out of the loss."""
REFINED_FROM = 11
COOLING_STAGES = 2
"""A network that reaches the noise level stops after these, over which the learning rate falls to zero."""
WARM_UP = 0.1
OUTLIER = 3.0
"""A gradient is cut to this many times the typical one, as when a path nearly explodes."""
PATHS_PER_POINT = 100
"""Training on this many paths leaves about as much chance in the weights as one data point does."""
CREEP = 0.01
"""In the frame: a steady move this large over the second half of a run means that it was cut short."""
TEST_PATHS = 2**17


class _Variables:
    """θ as Adam sees it. Adam steps every variable alike, so it is given moves of about equal effect on the fields."""

    def __init__(self, task: Task, first: Tensor) -> None:
        self.task, self.p, self.first = task, len(task.dynamics.names), first
        self.moves = torch.eye(self.p).to(first) if task.method.published else Geometry(task).basis(first).moves
        self.named = first.new_zeros(self.moves.shape[1]).requires_grad_()
        self.anchor, self.change = first[self.p :], torch.zeros_like(first[self.p :]).requires_grad_()
        self.unwhiten: Callable[[Tensor], Tensor] = lambda change: change

    def theta(self) -> Tensor:
        return torch.cat([self.first[: self.p] + self.moves @ self.named, self.anchor + self.unwhiten(self.change)])

    @torch.no_grad()
    def whiten(self) -> None:
        """Leaves θ as it is."""
        if self.task.dynamics.has_weights and not self.task.method.published:
            theta = self.theta()
            self.anchor, self.unwhiten = theta[self.p :], self.task.dynamics.whitening(theta, self.task.pooled(3072))
            self.change.zero_()


class _Objective:
    """The method's loss, as it changes from stage to stage, and the penalty on circulation."""

    def __init__(self, task: Task, rng: torch.Generator) -> None:
        self.task, self.rng, method = task, rng, task.method
        data = task.seen
        self.exact = make_loss(method.loss, task)
        self.loss = make_loss("sliced", task) if method.loss == "features" else self.exact
        self.probes, self.middle = task.pooled(16 * simplicity.POINTS), data[0].new_tensor(task.times).mean()
        points = sum(cloud.shape[1] for cloud in data) / len(data)
        self.chance = (1 / points + PATHS_PER_POINT / (method.batch * method.steps)) ** 0.5
        self.history = data[0].new_zeros(method.steps, dtype=torch.float64)

    def __call__(self, theta: Tensor, clouds: list[Tensor], step: int) -> Tensor:
        value, task = self.loss(clouds, self.rng), self.task
        self.history[step] = value.detach() * (self.exact.unit / self.loss.unit)
        if not (task.method.simplicity and task.dynamics.drift.circulates) or task.dynamics.frame.dim == 1:
            return value
        z = resample(self.probes, simplicity.POINTS, self.rng)
        curl = simplicity.circulation(task.dynamics, theta, z, self.middle, self.rng)
        weight = task.method.simplicity * self.loss.unit * self.chance
        return value + weight * simplicity.penalty(curl, step / task.method.steps)

    def step_tolerance(self, stage: int) -> float:
        """Named parameters magnify a step's error, so they end on one that errs far less than chance does.

        Features are corrected instead, and a network's own error is the larger.
        """
        late = stage >= REFINED_FROM and not (isinstance(self.exact, FeatureLoss) or self.task.dynamics.has_weights)
        return self.chance / 10 if late else math.inf

    def correct(self, theta: Tensor, initial: InitialLaw, grid: Grid, step: int) -> None:
        if isinstance(exact := self.exact, FeatureLoss):
            starts, seed = initial.draw(TEST_PATHS, self.rng), self.task.stream(6, step)
            white = exact.white / _misfit(self.history[:step], exact) ** 0.5
            correction = Ensemble(self.task, exact, starts, TEST_PATHS, seed).correction(theta, grid, white)
            self.loss = exact.shifted(correction.change)

    def at_noise_level(self, recent: slice) -> bool:
        """Whether χ² is already below what the true equation would give, so that more training would fit chance."""
        if not isinstance(self.loss, FeatureLoss) or len(values := self.history[recent]) < 10:
            return False
        return bool(values.mean() + 2 * values.std() / len(values) ** 0.5 < len(self.loss.white))


def estimate(task: Task, first: Tensor, t0: float) -> Estimate:
    """Trains from the parameters `first`. A learned initial law sits at `t0`, in the frame."""
    method, dynamics, rng = task.method, task.dynamics, generator(task.stream(4), first.device)
    objective, variables = _Objective(task, rng), _Variables(task, first)
    leaves = [variables.named, variables.change]
    initial: InitialLaw = task.starts
    if method.start == "learned":
        initial = Generative.untrained(t0, dynamics.frame.dim, method.architecture, task.stream(5), first.device)
        leaves.append(initial.weights.requires_grad_())
    optimiser = torch.optim.Adam(leaves, betas=(method.momentum, method.memory), fused=True)

    per_stage, typical = math.ceil(method.steps / STAGES), first.new_full((), math.inf)
    step, end, reported, trail = 0, method.steps, 0, []
    while step < end:
        stage, within = divmod(step, per_stage)
        if not within:
            variables.whiten()
            trail.append(variables.named.detach().clone())
            with torch.no_grad():
                grid = task.grid(variables.theta(), initial, objective.step_tolerance(stage))
                if dynamics.has_weights and objective.at_noise_level(slice(step - per_stage, step)):
                    end = min(end, step + COOLING_STAGES * per_stage)
                if stage == GUIDED_STAGES and objective.loss is not objective.exact:
                    objective.loss, typical = objective.exact, typical + math.inf
                    optimiser.state.clear()
                if stage in CORRECTED_STAGES:
                    objective.correct(variables.theta(), initial, grid, step)
        theta = variables.theta()
        simulate = partial(_simulate, task, theta, initial, grid, rng)
        objective.loss.adapt(simulate, rng)
        optimiser.zero_grad()
        objective(theta, simulate(1), step).backward()
        typical = _clip(leaves, typical, math.inf if method.published else OUTLIER)
        rate = _one_cycle(step / method.steps) if method.schedule == "one-cycle" else 1
        cooling = (end - step) / (COOLING_STAGES * per_stage) if end < method.steps else 1
        optimiser.param_groups[0]["lr"] = method.learning_rate * rate * cooling
        optimiser.step()
        step += 1
        if step % math.ceil(method.steps / REPORTS) == 0 or step == end:
            task.report(step, float(objective.history[reported:step].nanmean()), variables.theta().detach())
            reported = step

    theta = with_positive_signs(Geometry(task), variables.theta().detach())
    losses, test = objective.history[:end], None
    if isinstance(initial, Generative):
        initial = replace(initial, weights=initial.weights.detach())
    elif isinstance(exact := objective.exact, FeatureLoss):
        ensemble = Ensemble(task, exact, initial.points, TEST_PATHS, task.stream(3))
        ahead = forecast(ensemble, theta, grid, _misfit(losses, exact))
        test = GoodnessOfFit(ahead.chi2(exact), len(ahead.white))
    settled = _levelled(losses) and (dynamics.has_weights or not _creeping(torch.stack(trail)))
    return Estimate(theta, initial, end < method.steps or settled, end, grid.longest, test)


def _simulate(
    task: Task, theta: Tensor, initial: InitialLaw, grid: Grid, rng: torch.Generator, batches: int
) -> list[Tensor]:
    return [cloud[0] for cloud in task.march(theta[None], initial.draw(batches * task.method.batch, rng), grid, rng)]


def _misfit(losses: Tensor, loss: FeatureLoss) -> float:
    """The recent χ² per feature, and at least 1."""
    return max(1.0, float(losses[-1 - len(losses) // 10 :].nanmedian()) / len(loss.white))


def _one_cycle(progress: float) -> float:
    return min(0.02 + progress / WARM_UP, (1 - progress) / (1 - WARM_UP), 1)


def _clip(leaves: list[Tensor], typical: Tensor, most: float) -> Tensor:
    """Shrinks a gradient that is over `most` times the typical one. Returns the new typical norm."""
    gradients = [leaf.grad.nan_to_num_(0, 0, 0) for leaf in leaves if leaf.grad is not None]
    norm = torch.cat(gradients).norm() + 1e-300
    kept = norm.minimum(most * typical)
    for gradient in gradients:
        gradient *= kept / norm
    return torch.where(typical.isinf(), kept, 0.9 * typical + 0.1 * kept)


def _creeping(trail: Tensor) -> bool:
    """Whether a variable moved one way in every late stage, along a valley too flat to show in the loss."""
    moves = trail[len(trail) // 2 :].diff(dim=0)
    return bool((((moves > 0).all(0) | (moves < 0).all(0)) & (moves.sum(0).abs() > CREEP)).any())


def _levelled(losses: Tensor) -> bool:
    """Whether the last fifth of the run gained no more than chance, or 1% of what the whole run gained."""
    fifth = len(losses) // 5
    if fifth < 20:
        return False
    before, last = losses[-2 * fifth : -fifth], losses[-fifth:]
    chance = 2 * ((before.var() + last.var()) / fifth).sqrt()
    return bool(before.mean() - last.mean() <= chance + 0.01 * (losses[:5].mean() - last.mean()))
