"""Runs a fit's optimisers: the one place for its budget of steps, its progress and its checkpoints."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from snapsde.optimize.optimizer import Minimised, Optimizer, State, Yielded, nested, part

Report = Callable[[int, int, float, Tensor], None]
"""The step, the most steps, the loss and θ."""


class Checkpoint(Protocol):
    """Where a long run keeps its state, so that it can go on after an interruption with the same numbers."""

    def load(self) -> State | None:
        """What was last saved by a fit with the same arguments."""

    def due(self) -> bool:
        """It is asked after every step."""

    def save(self, state: State) -> None:
        """In place of the last."""


class Monitor:
    """`steps` and `losses` are those of the present attempt. In a `report`, the steps of all attempts add up.

    A checkpoint holds each resumable run by its place in the fit, which is the same every time.
    """

    def __init__(self, budget: int = 0, checkpoint: Checkpoint | None = None) -> None:
        self.budget, self.checkpoint, self.steps, self.spent, self.runs = budget, checkpoint, 0, 0, 0
        self.report: Report | None = None
        self.losses: list[tuple[int, float]] = []
        self.saved: State = {}

    def begin(self, budget: int) -> None:
        """Another attempt."""
        self.budget, self.steps, self.spent, self.losses = budget, 0, self.spent + self.steps, []

    @property
    def exhausted(self) -> bool:
        return self.steps >= self.budget

    def run(
        self,
        optimizer: Optimizer[Minimised, Yielded],
        objective: Minimised,
        theta: Tensor,
        most: float = math.inf,
        stop: Callable[[Yielded], bool] = lambda now: False,
    ) -> Yielded:
        """Until it converges, `stop` says so, or it has taken `most` steps or the whole budget."""
        checkpoint, end = self.checkpoint if optimizer.resumable else None, min(self.budget, self.steps + most)
        if checkpoint:
            self.saved, self.runs = self.saved if self.runs else dict(checkpoint.load() or {}), self.runs + 1
        name = f"{theta.device.type}-{self.runs}"  # Each kind of device has its own random numbers.
        if saved := part(self.saved, name) if checkpoint else {}:
            self.steps, self.losses = int(saved["steps"]), [(int(k), loss) for k, loss in saved["losses"].tolist()]
        path = optimizer.steps(objective, theta, part(saved, "optimizer"))
        now = next(path)
        while self.steps < end and not stop(now) and (moved := next(path, None)):
            now, self.steps = moved, self.steps + 1
            if (loss := now.loss) is not None:
                self.losses += [(self.steps, loss)] * math.isfinite(loss)
                if self.report:
                    self.report(self.spent + self.steps, self.spent + self.budget, loss, now.theta)
            if checkpoint and checkpoint.due():
                own = {"steps": torch.tensor(self.steps), "losses": torch.tensor(self.losses, dtype=torch.float64)}
                others = {key: value for key, value in self.saved.items() if not key.startswith(f"{name}/")}
                state = nested(**{name: own | nested(optimizer=now.state())})
                self.saved = others | {key: value.clone() for key, value in state.items()}
                checkpoint.save(self.saved)
        return now
