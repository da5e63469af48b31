"""Runs a fit's optimisers: the one place for its budget of steps, its progress and its checkpoints."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from snapsde.optimize.optimizer import Iterate, Optimizer, State, Stateful, nested, part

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

    A checkpoint holds each run, ended or not, by its place in the fit, which is the same every time.
    """

    def __init__(self, budget: int = 0, checkpoint: Checkpoint | None = None) -> None:
        self.budget, self.checkpoint, self.steps, self.spent, self.runs = budget, checkpoint, 0, 0, 0
        self.report: Report | None = None
        self.losses: list[tuple[int, float]] = []

    @cached_property
    def saved(self) -> State:
        return dict(self.checkpoint.load() or {}) if self.checkpoint else {}

    def begin(self, budget: int) -> None:
        """Another attempt."""
        self.budget, self.steps, self.spent, self.losses = budget, 0, self.spent + self.steps, []

    @property
    def exhausted(self) -> bool:
        return self.steps >= self.budget

    def run[Minimised, Yielded: Iterate](
        self,
        optimizer: Optimizer[Minimised, Yielded],
        objective: Minimised,
        theta: Tensor,
        most: float = math.inf,
        stop: Callable[[Yielded], bool] = lambda now: False,
        memory: Stateful | None = None,
    ) -> Yielded:
        """Until it converges, `stop` says so, or it has taken `most` steps or the whole budget.

        The objective's `memory` is saved with the optimiser's state.
        """
        first, end, self.runs = self.steps, min(self.budget, self.steps + most), self.runs + 1
        name = f"{theta.device.type}-{self.runs}"  # Each kind of device has its own random numbers.

        def keep(ended: bool) -> None:
            own = {"steps": torch.tensor(self.steps), "losses": torch.tensor(self.losses, dtype=torch.float64)}
            own |= {"ended": torch.tensor(ended)} | nested(
                optimizer=now.state(), memory=memory.state() if memory else {}
            )
            self.saved = {key: x for key, x in self.saved.items() if not key.startswith(f"{name}/")}
            self.saved |= nested(**{name: own})

        if saved := part(self.saved, name):
            self.steps, self.losses = int(saved["steps"]), [(int(k), loss) for k, loss in saved["losses"].tolist()]
            if memory:
                memory.restore({key: x.to(theta.device) for key, x in part(saved, "memory").items()})
        path = optimizer.steps(objective, theta, part(saved, "optimizer"))
        now = next(path)
        while not saved.get("ended") and self.steps < end and not stop(now) and (moved := next(path, None)):
            now, self.steps = moved, self.steps + 1
            if (loss := now.loss) is not None:
                self.losses += [(self.steps, loss)] * math.isfinite(loss)
                if self.report:
                    self.report(self.spent + self.steps, self.spent + self.budget, loss, now.theta)
            if self.checkpoint and self.checkpoint.due():
                keep(ended=False)
                self.checkpoint.save({key: x.clone() for key, x in self.saved.items()})
        if self.checkpoint and self.steps > first:
            keep(ended=True)
        return now

    def once(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A long computation, whose result the checkpoint keeps. It comes back on the CPU."""
        if name not in self.saved:
            self.saved[name] = compute().cpu()
            if self.checkpoint and self.checkpoint.due():
                self.checkpoint.save(self.saved)
        return self.saved[name]
