"""When a run of Adam should end, and whether it had settled when its steps ran out."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.optimize.adam import Adam, Run, Stochastic
from snapsde.optimize.optimizer import Optimizer, State, nested, part

CREEP = 0.01
"""In the frame: a steady move this large over the second half of a run means that it was cut short."""
SWING = 0.2
"""In the frame: far more than chance moves a variable that has settled."""


class Validated(Stochastic):
    @abstractmethod
    def validate(self, before: Tensor, after: Tensor) -> tuple[float, float]:
        """How much held-out data gain from one θ to the next, and the loss to report."""


@dataclass(eq=False)
class Best:
    """θ is the best of the stages' means, which have little of their steps' noise. `latest` is `behind` it."""

    run: Run
    theta: Tensor
    latest: Tensor
    total: Tensor
    behind: float = 0
    since: int = 0
    loss: float | None = None

    def state(self) -> State:
        own = {"theta": self.theta, "latest": self.latest, "total": self.total}
        return (
            own
            | {"record": torch.tensor([self.behind, self.since], dtype=torch.float64)}
            | nested(run=self.run.state())
        )


@dataclass(frozen=True)
class EarlyStopping(Optimizer[Validated, Best]):
    """Adam, until held-out data have not gained for `patience` stages. Each such stage lowers the rate by `decay`."""

    adam: Adam
    patience: int
    decay: float = 1

    def steps(self, objective: Validated, theta: Tensor, saved: State) -> Iterator[Best]:
        path = self.adam.steps(objective, theta, part(saved, "run"))
        now = Best(run := next(path), theta, theta, torch.zeros_like(theta))
        if saved:
            now.theta, now.latest, now.total = (saved[name].to(theta) for name in ("theta", "latest", "total"))
            now.behind, now.since = float(saved["record"][0]), int(saved["record"][1])
        yield now
        while now.since < self.patience and next(path, None):
            now.total, now.loss, count = now.total + run.theta, None, (run.step - 1) % self.adam.stage + 1
            if count == self.adam.stage or run.step == run.end:
                gain, now.loss = objective.validate(now.latest, mean := now.total / count)
                now.latest, now.total, now.behind = mean, torch.zeros_like(mean), now.behind - gain
                if now.behind < 0:
                    now.theta, now.behind, now.since = mean, 0, 0
                else:
                    now.since, run.decay = now.since + 1, run.decay * self.decay
            yield now


def creeping(trail: Tensor) -> bool:
    """Whether a variable moved one way in every late stage, along a direction too flat to show in the loss."""
    moves = trail[len(trail) // 2 :].diff(dim=0)
    return bool((((moves > 0).all(0) | (moves < 0).all(0)) & (moves.sum(0).abs() > CREEP)).any())


def swinging(trail: Tensor) -> bool:
    """Whether a variable still ranged widely in the second half of a run, as against a critic that it outruns."""
    late = trail[len(trail) // 2 :]
    return bool((late.amax(0) - late.amin(0) > SWING).any())


def levelled(losses: Tensor, slack: float) -> bool:
    """Whether the last fifth of the run gained at most `slack` times chance and 1% of what the whole run gained."""
    fifth = len(losses) // 5
    if fifth < 20:
        return False
    before, last = losses[-2 * fifth : -fifth], losses[-fifth:]
    chance = 2 * torch.sqrt((before.var() + last.var()) / fifth)
    return bool(before.mean() - last.mean() <= slack * (chance + 0.01 * (losses[:5].mean() - last.mean())))
