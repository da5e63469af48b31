"""A trial's convergence curves: thinned as they are reported, and carried through its checkpoints."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
import torch

from snapsde.optimize.adam import REPORTS
from snapsde.optimize.monitor import Checkpoint
from snapsde.optimize.optimizer import State

MOST_VALUES = 10_000
"""In the curves that one trial reports as it runs. Its curves.csv has every point."""


@dataclass(frozen=True)
class Point:
    """The curves at one step, of at most `steps`."""

    step: int
    steps: int
    timestamp: float
    values: dict[str, float]


@dataclass(eq=False)
class Curves:
    """It is the fit's checkpoint, and adds its own rows to what the `keeper` holds. Only a `long` run is thinned."""

    report: Callable[[Point], None]
    keeper: Checkpoint | None
    long: bool
    rows: list[tuple[int, int, float, dict[str, float]]] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        """With those before any interruption."""
        return time.perf_counter() - self.began

    def add(self, step: int, steps: int, values: dict[str, float], seconds: float | None = None) -> None:
        """A fit that resumes may go over steps again, and those are left out."""
        if self.rows and step <= self.rows[-1][0]:
            return
        self.rows.append((step, steps, seconds := self.seconds if seconds is None else seconds, values))
        if len(self.rows) % (1 + self.long * len(values) * REPORTS // MOST_VALUES) == 0 or step == steps:
            self.report(Point(step, steps, time.time() - self.seconds + seconds, values))

    def table(self) -> bytes:
        rows = [{"step": step, "seconds": seconds, **values} for step, _, seconds, values in self.rows]
        return pd.DataFrame(rows or {"step": [], "seconds": [], "drift_rel_ise": []}).to_csv(index=False).encode()

    def due(self) -> bool:
        return bool(self.keeper and self.keeper.due())

    def save(self, state: State) -> None:
        if self.keeper:
            text = bytearray(json.dumps([self.seconds, self.rows]).encode())
            self.keeper.save({**state, "curves": torch.frombuffer(text, dtype=torch.uint8)})

    def load(self) -> State | None:
        """It reports the saved rows again, in case their first report was lost."""
        if state := self.keeper.load() if self.keeper else None:
            spent, rows = json.loads(state["curves"].numpy().tobytes())
            self.began = time.perf_counter() - spent
            for step, steps, seconds, values in rows:
                self.add(step, steps, values, seconds)
        return state
