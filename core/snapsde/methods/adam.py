"""Adam on fresh batches of simulated particles: Yang et al., section 3, with any loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.losses.sliced import SlicedLoss
from snapsde.methods.ensemble import Ensemble, forecast
from snapsde.methods.geometry import Geometry
from snapsde.methods.starting import with_positive_signs
from snapsde.methods.task import Estimate, GoodnessOfFit, Task
from snapsde.model.initial import Empirical, Generative, InitialLaw
from snapsde.model.stepping import generator

Loss = Callable[[Sequence[Tensor], torch.Generator], Tensor]

REPORTS = 200
STEP_CHECKS = 20
WARM_UP = 0.1
TEST_PATHS = 2**17
import os

X = lambda k, d: float(os.environ.get(k, d))


def estimate(task: Task, first: Tensor, t0: float) -> Estimate:
    """Trains from the parameters `first`. A learned initial law sits at `t0`, in the frame."""
    method, dynamics, device = task.method, task.dynamics, first.device
    rng, p = generator(task.stream(4), device), len(dynamics.names)
    data = task.clouds[method.start == "first" :]
    loss: Loss = FeatureLoss(data, method.order) if method.loss == "features" else SlicedLoss(data, method.projections)

    # Adam steps every variable alike, so named parameters are given to it as moves of equal effect.
    moves = torch.eye(p).to(first) if method.published else Geometry(task).basis(first).moves
    named, weights = first.new_zeros(moves.shape[1]).requires_grad_(), first[p:].clone().requires_grad_()
    variables = [named, weights]
    initial: InitialLaw = Empirical(task.times[0], task.clouds[0])
    if method.start == "learned":
        initial = Generative.untrained(
            t0, dynamics.frame.dim, method.architecture, generator(task.stream(5), torch.device("cpu")), device
        )
        variables.append(initial.weights.requires_grad_())

    def current() -> Tensor:
        return torch.cat([first[:p] + moves @ named, anchor + white(weights)])

    anchor, white = 0, lambda w: w

    optimiser = torch.optim.Adam(
        [{"params": [v]} for v in variables], betas=(0.9, 0.999 if method.published else X("B2", 0.99)), fused=True
    )
    losses, typical, reported = first.new_empty(method.steps), first.new_full((), math.inf), 0
    for step in range(method.steps):
        if step % math.ceil(method.steps / STEP_CHECKS) == 0 and X("R", 0):
            anchor = current()[p:].detach()
            weights.data.zero_()
            white = dynamics.drift.whitening(anchor, torch.cat([c[:, :1024] for c in task.clouds], 1), X("R", 0))
        theta = current()
        if step % math.ceil(method.steps / STEP_CHECKS) == 0:
            grid = task.grid(theta.detach(), initial)
        clouds = [cloud[0] for cloud in task.stepper.march(theta[None], initial.draw(method.batch, rng), grid, rng)]
        value = loss(clouds, rng)
        optimiser.zero_grad()
        pen = 0
        if method.simplicity:
            z = torch.cat([c[:, :128] for c in clouds], 1).detach()[None]
            f = dynamics.bind(theta[None], z.dtype)[0]
            e = torch.randn(z.shape, generator=rng) * X("H", 0.3)
            f0, fa, fb = f(torch.cat([z, z + e, z - e], 2), z.new_zeros(())).chunk(3, 2)
            pen = (
                X("K", 1) * f0.square().sum(1).mean()
                + X("C", 0) * ((fa + fb - 2 * f0) / X("H", 0.3) ** 2).square().sum(1).mean()
                + X("WD", 0) * weights.square().sum()
                + X("G", 0) * ((fa - fb) / 2 / X("H", 0.3)).square().sum(1).mean()
            )
        (value + method.simplicity * pen).backward()
        typical = _clip(variables, typical, 3.0 if not method.published else math.inf)
        for g, m in zip(optimiser.param_groups, (X("LN", 1), 1, X("LG", 1))):
            g["lr"] = (
                m * method.learning_rate * (_one_cycle(step / method.steps) if method.schedule == "one-cycle" else 1)
            )
        optimiser.step()
        losses[step] = value.detach()
        if (step + 1) % math.ceil(method.steps / REPORTS) == 0 or step + 1 == method.steps:
            task.report(step + 1, float(losses[reported : step + 1].nanmean()), current().detach())
            reported = step + 1

    theta = with_positive_signs(task, current().detach())
    test = None
    if isinstance(initial, Generative):
        initial = replace(initial, weights=initial.weights.detach())
    elif isinstance(loss, FeatureLoss):
        with torch.no_grad():
            ahead = forecast(
                Ensemble(task, loss, initial.points, TEST_PATHS, task.stream(3)), theta, grid, misfit=1.001
            )
        test = GoodnessOfFit(ahead.chi2(loss), len(ahead.white))
    return Estimate(theta, initial, _levelled(losses), method.steps, grid.longest, test)


def _one_cycle(progress: float) -> float:
    return min(0.02 + progress / WARM_UP, (1 - progress) / (1 - WARM_UP), 1)


def _clip(variables: Sequence[Tensor], typical: Tensor, most: float) -> Tensor:
    """Shrinks a gradient that is over `most` times the typical one, as when a path nearly explodes. Returns the new typical norm."""
    gradients = [variable.grad.nan_to_num_(0, 0, 0) for variable in variables if variable.grad is not None]
    norm = torch.cat(gradients).norm() + 1e-300
    kept = norm.minimum(most * typical)
    for gradient in gradients:
        gradient *= kept / norm
    return torch.where(typical.isinf(), kept, 0.9 * typical + 0.1 * kept)


def _levelled(losses: Tensor) -> bool:
    """Whether the last fifth of the run gained no more than chance, or 1% of what the whole run gained."""
    fifth = len(losses) // 5
    if fifth < 20:
        return False
    before, last = losses[-2 * fifth : -fifth], losses[-fifth:]
    chance = 2 * ((before.var() + last.var()) / fifth).sqrt()
    return bool(before.mean() - last.mean() <= chance + 0.01 * (losses[:5].mean() - last.mean()))
