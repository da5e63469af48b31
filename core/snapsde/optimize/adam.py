"""Adam on fresh batches, in stages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde._accel.graphs import repeated
from snapsde.optimize.optimizer import Optimizer, State, nested, part

REPORTS = 200
WARM_UP = 0.1
OUTLIER = 3.0
"""A gradient is cut to this many times the typical one, as when a path nearly explodes."""
COOLING_STAGES = 2
"""A run that has reached the noise level stops after these, over which the learning rate falls to zero."""


class Stochastic(ABC):
    """An objective on random batches, which it draws from `rng`.

    Adam steps every variable alike. So it is given `variables`, which `precondition` maps linearly to a change of θ.
    """

    rng: torch.Generator
    variables: int
    on_device = False
    """Whether a GPU can take a step without waiting for the CPU. All that a step changes must then change in place."""

    @abstractmethod
    def __call__(self, theta: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        """The value to minimise, and the loss to report. `progress` runs from 0 to 1."""

    def precondition(self, variables: Tensor) -> Tensor:
        return variables

    def prepare(self, stage: int, theta: Tensor) -> None:  # noqa: B027
        """For a stage that begins at θ. It is done again on resuming, so it must depend on nothing else."""

    def review(self, stage: int, run: "Run") -> None:  # noqa: B027
        """After that, once. It may tell the run to `forget` or to `cool`."""

    @property
    def work(self) -> Hashable:
        """It changes whenever a step's operations do."""
        return None

    def state(self) -> State:
        """What steps and reviews have changed."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Its tensors are on the CPU."""


@dataclass(frozen=True)
class Adam(Optimizer[Stochastic, "Run"]):
    """`count` steps, in stages of `stage`. The `rate` is constant, or rises and falls in `one_cycle`."""

    count: int
    stage: int
    rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    one_cycle: bool = False
    clip: bool = True

    def steps(self, objective: Stochastic, theta: Tensor, saved: State) -> Iterator["Run"]:
        run, every = Run(self, objective, theta), math.ceil(self.count / REPORTS)
        if saved:
            run.restore(saved)
        yield run
        work: object = run
        while run.step < run.end:
            if not run.step % self.stage:
                run.begin_stage()
            if work != (work := objective.work):
                steps = repeated(run.advance, objective.rng, objective.on_device)
            progress = run.step / self.count
            cycle = min(0.02 + progress / WARM_UP, (1 - progress) / (1 - WARM_UP), 1) if self.one_cycle else 1
            cooling = (run.end - run.step) / (COOLING_STAGES * self.stage) if run.end < self.count else 1
            run.rate.fill_(self.rate * cycle * cooling * run.decay)
            run.progress.fill_(progress)
            run.losses[run.step] = next(steps)
            run.step, since = run.step + 1, run.step - run.step % every
            due = run.step % every == 0 or run.step == run.end
            run.loss = float(run.losses[since : run.step].nanmean()) if due else None
            yield run


class Run:
    """All that a step reads and changes. It stays on the device, and changes in place.

    θ is an `anchor`, which moves up at each stage, plus what the `free` variables add. `trail` has their running sum.
    """

    def __init__(self, adam: Adam, objective: Stochastic, theta: Tensor) -> None:
        self.adam, self.objective, self.anchor, self.step, self.end, self.decay = (
            adam,
            objective,
            theta.clone(),
            0,
            adam.count,
            1.0,
        )
        self.free, self.trail = theta.new_zeros(objective.variables).requires_grad_(), list[Tensor]()
        self.rate, self.progress = (theta.new_zeros((), dtype=torch.float32) for _ in range(2))
        self.typical, self.losses = theta.new_full((), math.inf), theta.new_zeros(adam.count)
        self.optimiser = torch.optim.Adam([self.free], self.rate, adam.betas, fused=True, capturable=theta.is_cuda)
        self.loss: float | None = None

    @property
    def theta(self) -> Tensor:
        return self.anchor + self.objective.precondition(self.free) if self.trail else self.anchor.clone()

    def begin_stage(self) -> None:
        self.anchor.copy_(self.theta)
        self.trail.append(self.free.detach() + (self.trail[-1] if self.trail else 0))
        self.free.detach().zero_()
        self.objective.prepare(stage := self.step // self.adam.stage, self.anchor.clone())
        self.objective.review(stage, self)

    @torch.enable_grad()
    def advance(self) -> Tensor:
        """One step. Returns the loss before it."""
        value, loss = self.objective(self.theta, self.progress)
        gradient = torch.autograd.grad(value, self.free)[0].nan_to_num(0, 0, 0)
        if self.adam.clip:
            norm = gradient.norm() + 1e-300
            kept = norm.minimum(OUTLIER * self.typical)
            self.typical.copy_(torch.where(self.typical.isinf(), kept, 0.9 * self.typical + 0.1 * kept))
            gradient = gradient * (kept / norm)
        self.free.grad = gradient
        self.optimiser.step()
        return loss

    def forget(self) -> None:
        """The gradients so far, which were of another loss."""
        self.typical.fill_(math.inf)
        self.optimiser.state.clear()

    def cool(self) -> None:
        self.end = min(self.end, self.step + COOLING_STAGES * self.adam.stage)

    def state(self) -> State:
        own = {"rng": self.objective.rng.get_state(), "typical": self.typical, "anchor": self.anchor}
        own |= {"place": torch.tensor([self.step, self.end, self.decay], dtype=torch.float64)}
        own |= {"trail": torch.stack(self.trail), "losses": self.losses[: self.step]}
        return own | nested(adam=adam_state(self.optimiser), objective=self.objective.state())

    def restore(self, state: State) -> None:
        step, end, self.decay = state["place"].tolist()
        self.step, self.end, self.trail = int(step), int(end), list(state["trail"].to(self.anchor.device))
        for name, own in (("typical", self.typical), ("anchor", self.anchor), ("losses", self.losses[: self.step])):
            own.copy_(state[name])
        restore_adam(self.optimiser, part(state, "adam"))
        self.objective.restore(part(state, "objective"))
        self.objective.prepare((self.step - 1) // self.adam.stage, self.anchor.clone())
        self.objective.rng.set_state(state["rng"])


def adam_state(optimiser: torch.optim.Adam) -> State:
    """Of an optimiser of one tensor, with that tensor."""
    (weights,) = optimiser.param_groups[0]["params"]
    return {"weights": weights.detach(), **optimiser.state.get(weights, {})}


def restore_adam(optimiser: torch.optim.Adam, state: State) -> None:
    (weights,) = optimiser.param_groups[0]["params"]
    weights.detach().copy_(state["weights"])
    optimiser.state[weights] = {name: value.to(weights.device) for name, value in state.items() if name != "weights"}
