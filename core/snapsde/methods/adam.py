"""Adam on fresh batches of simulated particles: Yang et al., section 3, with any loss."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from snapsde.losses.loss import State, adam_state, restore_adam
from snapsde.methods.checkpoint import nested, part
from snapsde.methods.convergence import creeping, levelled, swinging
from snapsde.methods.geometry import Geometry
from snapsde.methods.objective import Objective
from snapsde.methods.replay import repeated
from snapsde.methods.signs import with_positive_signs
from snapsde.methods.task import Estimate, Task
from snapsde.model.stepping import Grid, generator
from snapsde.model.threads import whole_jobs

REPORTS = 200
STAGES = 20
"""Each begins by checking the time step and whitening the network again."""
GUIDED_STAGES = 3
"""In these, a loss that sees farther stands in for the features."""
CORRECTED_STAGES = (5, 10, 15)
REFINED_FROM = 11
COOLING_STAGES = 2
"""A network that reaches the noise level stops after these, over which the learning rate falls to zero."""
WARM_UP = 0.1
OUTLIER = 3.0
"""A gradient is cut to this many times the typical one, as when a path nearly explodes."""
FUSE_ABOVE = 10**6
"""Time steps in a whole run. More than these repay compiling."""
FUSED_STEPS = 10
"""In one kernel, if G is constant. A step for any other G is long enough alone."""
SMALL = 2**16
"""The batch × the width. On no more, splitting an operation among threads costs more than it saves."""
NETWORK_SLACK = 2.5
"""A network always gains a little more as its learning rate falls."""


class Variables:
    """θ as Adam sees it. Adam steps every variable alike, so it is given moves of about equal effect on the fields."""

    def __init__(self, task: Task, first: Tensor, moves: Tensor | None = None) -> None:
        self.task, p, size = task, len(task.dynamics.names), task.dynamics.size
        if moves is None:
            moves = (
                torch.eye(p).to(first)
                if task.method.published and not task.pinned
                else Geometry(task).basis(first).moves
            )
        self.moves = moves
        self.anchor, self.whitened_at, self.network = first.clone(), first, slice(p, size)
        self.sizes = [self.moves.shape[1], size - p, len(first) - size]
        self.free = first.new_zeros(sum(self.sizes)).requires_grad_()
        self.unwhiten: Callable[[Tensor], Tensor] = lambda change: change

    def theta(self) -> Tensor:
        named, network, law = self.free.split(self.sizes)
        return self.anchor + torch.cat([self.moves @ named, self.unwhiten(network), law])

    def named(self) -> Tensor:
        return self.free[: self.sizes[0]].detach().clone()

    def whiten(self, theta: Tensor | None = None) -> None:
        """Makes the network's part of `theta` its anchor. By default, it leaves θ as it is."""
        if self.task.dynamics.has_weights and self.task.method.whiten:
            self.whitened_at = theta = self.theta() if theta is None else theta
            self.anchor[self.network] = theta[self.network]
            self.unwhiten = self.task.dynamics.whitening(theta, self.task.pooled(3072))
            self.free.split(self.sizes)[1].zero_()


class Trainer:
    """All that a step reads and changes. It stays on the device, and changes in place."""

    def __init__(self, task: Task, first: Tensor) -> None:
        self.task, self.rng, method = task, generator(task.stream(4), first.device), task.method
        self.objective, self.variables = Objective(task, self.rng), Variables(task, first)
        self.rate, self.progress = (first.new_zeros((), dtype=torch.float32) for _ in range(2))
        self.typical = first.new_full((), math.inf)
        self.optimiser = torch.optim.Adam(
            [self.variables.free], self.rate, (method.momentum, method.memory), fused=True, capturable=first.is_cuda
        )

    @torch.enable_grad()
    def step(self, grid: Grid) -> Tensor:
        """One step of the optimiser. Returns the loss before it."""
        task, free, theta = self.task, self.variables.free, self.variables.theta()
        fuse = not task.dynamics.has_weights and task.method.steps * grid.steps > FUSE_ABOVE
        fused = fuse * (FUSED_STEPS if task.dynamics.diffusion.constant else 1)

        def simulate(batches: int) -> list[Tensor]:
            starts = task.draw(batches * task.method.batch, self.rng)
            return [cloud.squeeze(0) for cloud in task.march(theta[None], starts, grid, self.rng, fused)]

        self.objective.loss.adapt(simulate, self.rng)
        value, loss = self.objective(theta, simulate(1), self.progress)
        free.grad = self._clipped(torch.autograd.grad(value, free)[0].nan_to_num(0, 0, 0))
        self.optimiser.step()
        return loss

    def _clipped(self, gradient: Tensor) -> Tensor:
        if self.task.method.published:
            return gradient
        norm = gradient.norm() + 1e-300
        kept = norm.minimum(OUTLIER * self.typical)
        self.typical.copy_(torch.where(self.typical.isinf(), kept, 0.9 * self.typical + 0.1 * kept))
        return gradient * (kept / norm)

    def end_guidance(self) -> None:
        if self.objective.loss is not self.objective.exact:
            self.objective.loss = self.objective.exact
            self.typical.fill_(math.inf)
            self.optimiser.state.clear()

    def state(self) -> State:
        own = {"rng": self.rng.get_state(), "typical": self.typical, "whitened_at": self.variables.whitened_at}
        return own | nested(adam=adam_state(self.optimiser), objective=self.objective.state())

    def restore(self, state: State) -> None:
        self.rng.set_state(state["rng"])
        self.typical.copy_(state["typical"])
        self.variables.whiten(state["whitened_at"].to(self.typical.device))
        restore_adam(self.optimiser, part(state, "adam"))
        self.objective.restore(part(state, "objective"))


def estimate(task: Task, first: Tensor) -> Estimate:
    """Trains from the equation's parameters `first`."""
    method = task.method
    mostly_sorts = method.loss == "sliced" and method.projections > method.width and not task.dynamics.has_weights
    with whole_jobs() if mostly_sorts or method.batch * method.width <= SMALL else nullcontext():
        return _train(task, first)


def _train(task: Task, first: Tensor) -> Estimate:
    method, dynamics, trainer = task.method, task.dynamics, Trainer(task, task.with_law(first))
    objective, variables, losses = trainer.objective, trainer.variables, first.new_zeros(method.steps)
    per_stage = math.ceil(method.steps / STAGES)
    step, end, reported, trail, recipe = 0, method.steps, 0, [], None
    checkpoint, device = task.checkpoint, first.device.type  # Each kind of device has its own random numbers.
    if saved := part((checkpoint and checkpoint.load()) or {}, device):
        trainer.restore(saved)
        (step, end, reported), trail = saved["place"].tolist(), list(saved["trail"].to(first.device))
        losses[:step], grid = saved["losses"], Grid(tuple(saved["times"].tolist()), tuple(saved["counts"].tolist()))
    while step < end:
        stage, within = divmod(step, per_stage)
        if not within:
            variables.whiten()
            trail.append(variables.named())
            grid = task.grid(variables.theta(), objective.step_tolerance(stage >= REFINED_FROM))
            recent = losses[step - per_stage : step]
            if dynamics.has_weights and stage > GUIDED_STAGES and objective.at_noise_level(recent):
                end = min(end, step + COOLING_STAGES * per_stage)
            if stage == GUIDED_STAGES:
                trainer.end_guidance()
            if stage in CORRECTED_STAGES:
                objective.correct(variables.theta(), grid, losses[:step])
        if recipe != (recipe := (grid, objective.loss, variables.unwhiten)):
            steps = repeated(partial(trainer.step, grid), trainer.rng, objective.loss.on_device and task.on_device)
        rate = _one_cycle(step / method.steps) if method.schedule == "one-cycle" else 1
        cooling = (end - step) / (COOLING_STAGES * per_stage) if end < method.steps else 1
        trainer.rate.fill_(method.learning_rate * rate * cooling)
        trainer.progress.fill_(step / method.steps)
        losses[step] = next(steps)
        step += 1
        if step % math.ceil(method.steps / REPORTS) == 0 or step == end:
            task.report(step, float(losses[reported:step].nanmean()), variables.theta())
            reported = step
        if checkpoint and checkpoint.due():
            course = {
                "place": torch.tensor([step, end, reported]),
                "trail": torch.stack(trail),
                "losses": losses[:step],
            }
            course |= {"times": torch.tensor(grid.times, dtype=torch.float64), "counts": torch.tensor(grid.counts)}
            checkpoint.save(nested(**{device: course | trainer.state()}))

    theta, losses = with_positive_signs(Geometry(task), variables.theta()), losses[:end]
    moving = creeping(torch.stack(trail)) or (method.schedule == "constant" and swinging(torch.stack(trail)))
    settled = end < method.steps or (
        levelled(losses, NETWORK_SLACK) if dynamics.has_weights else levelled(losses, 1) and not moving
    )
    every = math.ceil(method.steps / REPORTS)
    means = [float(some.nanmean()) for some in losses.split(every)]
    curve = tuple((min(end, every * (k + 1)), mean) for k, mean in enumerate(means) if math.isfinite(mean))
    return Estimate(*task.apart(theta), settled, end, grid.longest, objective.test(theta, grid, losses), losses=curve)


def _one_cycle(progress: float) -> float:
    return min(0.02 + progress / WARM_UP, (1 - progress) / (1 - WARM_UP), 1)
