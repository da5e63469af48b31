"""A trial's convergence curves: thinned as they are reported, and carried through its checkpoints."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
import torch

from snapsde.optimize.adam import REPORTS
from snapsde.optimize.monitor import Checkpoint
from snapsde.optimize.optimizer import State

FORECAST = "forecast_energy"
MOST_VALUES = 10_000
"""In the curves that one trial reports as it runs. Its curves.csv has every point."""
SPACING = 1.5
"""A costly value is taken once each time that the steps have grown by this factor."""


@dataclass(frozen=True)
class Point:
    """The curves at one step, of at most `steps`, which is 0 if that is not known."""

    step: int
    steps: int
    timestamp: float
    values: dict[str, float]


@dataclass(eq=False)
class Curves:
    """It is the fit's checkpoint, and adds its own rows to what the `keeper` holds. Only a `long` run is thinned.

    If the trial has a second fit, it keeps what came of the `earlier` one too.
    """

    report: Callable[[Point], None]
    keeper: Checkpoint | None
    long: bool
    rows: list[tuple[int, int, float, dict[str, float]]] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)
    earlier: dict[str, float] = field(default_factory=dict)
    state: State | None = None

    @property
    def step(self) -> int:
        return self.rows[-1][0] if self.rows else 0

    @property
    def seconds(self) -> float:
        """With those before any interruption."""
        return time.perf_counter() - self.began

    def add(self, step: int, steps: int, values: dict[str, float], occasional: Callable[[], dict[str, float]]) -> None:
        """A fit that resumes may go over steps again, and those are left out. The `occasional` values are not timed."""
        if step <= self.step:
            return
        seconds, due = self.seconds, not self.rows or int(math.log(step, SPACING)) > int(math.log(self.step, SPACING))
        values = values | occasional() if due else values
        self.began = time.perf_counter() - seconds
        if values:
            self._record(step, steps, seconds, values)

    def _record(self, step: int, steps: int, seconds: float, values: dict[str, float]) -> None:
        self.rows.append((step, steps, seconds, values))
        kept = len(self.rows) % (1 + self.long * len(values) * REPORTS // MOST_VALUES) == 0
        if kept or step == steps or FORECAST in values:
            self.report(Point(step, steps, time.time() - self.seconds + seconds, values))

    def table(self) -> bytes:
        rows = [{"step": step, "seconds": seconds, **values} for step, _, seconds, values in self.rows]
        return pd.DataFrame(rows or {"step": [], "seconds": [], "drift_rel_ise": []}).to_csv(index=False).encode()

    def due(self) -> bool:
        return bool(self.keeper and self.keeper.due())

    def save(self, state: State) -> None:
        if self.keeper:
            text = bytearray(json.dumps([self.seconds, self.rows, self.earlier]).encode())
            self.keeper.save({**state, "curves": torch.frombuffer(text, dtype=torch.uint8)})

    def load(self) -> State | None:
        return self.state

    def resume(self) -> None:
        """It reports the saved rows again, in case their first report was lost."""
        if state := self.keeper.load() if self.keeper else None:
            spent, rows, self.earlier = json.loads(state.pop("curves").numpy().tobytes())
            self.began, self.state = time.perf_counter() - spent, state
            for row in rows:
                self._record(*row)

    def next_fit(self, earlier: dict[str, float]) -> None:
        self.earlier, self.state = earlier, None
