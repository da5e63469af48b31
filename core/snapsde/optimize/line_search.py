"""Steps towards what an objective itself proposes, for one whose weights and prior change from step to step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from snapsde.optimize.optimizer import Optimizer, Point, State

SHARES = (1, 0.5, 0.2, 0.05)
CORRECTIONS = 2
SUFFICIENT = 0.3
"""The share of its promise that a step must keep (Armijo's rule)."""
SLACK = 0.1
"""The merit may rise by this much for each unknown: where noise was fitted, unlearning it raises the misfit."""


@dataclass(frozen=True, eq=False)
class Proposal:
    """The `merit` is a χ², which a linear model `expects` to fall to this at the `goal`.

    The data determine so many `unknowns`. It is `provisional` if the objective itself is still changing fast.
    """

    goal: Tensor
    merit: Callable[[Tensor], float]
    corrected: Callable[[Tensor, Tensor], Tensor]
    expects: float
    unknowns: float
    provisional: bool


class Proposing(Protocol):
    def propose(self, theta: Tensor) -> Proposal: ...


@dataclass(frozen=True, eq=False)
class Searched(Point):
    """`gain` is the last step's, for each unknown, and it was `slow` if that was negligible."""

    settled: bool = False
    gain: float = math.inf
    slow: bool = False


@dataclass(frozen=True)
class LineSearch(Optimizer[Proposing, Searched]):
    """It has settled once a step promises only `negligible` for each unknown, or two in a row gain only that."""

    negligible: float

    def steps(self, objective: Proposing, theta: Tensor, saved: State) -> Iterator[Searched]:
        yield (first := Searched.restored(saved, theta.device) if saved else Searched(theta, math.nan))
        theta, slow = first.theta, first.slow
        while True:
            proposal = objective.propose(theta)
            before, slack = proposal.merit(theta), SLACK * proposal.unknowns
            best, promise = Point(theta, before + slack), before - proposal.expects
            for share in SHARES:
                trial = theta.lerp(proposal.goal, share)
                enough, found = before + slack - SUFFICIENT * share * promise, Point(trial, proposal.merit(trial))
                for _ in range(CORRECTIONS):
                    if found.loss < enough:
                        break
                    if not (tried := proposal.merit(mended := proposal.corrected(trial, found.theta))) < found.loss:
                        break
                    found = Point(mended, tried)
                if found.loss < best.loss:
                    best = found
                elif best.theta is not theta:
                    break
                if found.loss < enough:
                    break
            after, little = before if best.theta is theta else best.loss, self.negligible * (1 + proposal.unknowns)
            settled = promise < little or (slow and before - after < little)
            theta, slow = best.theta, before - after < little
            yield Searched(
                theta, after, settled and not proposal.provisional, (before - after) / (1 + proposal.unknowns), slow
            )
