"""How far a sweep has come: a live bar on a terminal, and a line for each trial everywhere."""

import time
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snapsde_sweeps.trial import Trial


class Display:
    def __init__(self, trials: Sequence[Trial], workers: int, console: Console) -> None:
        self.shares, self.console, self.workers = dict.fromkeys(trials, 0.0), console, min(workers, len(trials))
        self.began: dict[Trial, float] = {}
        self.spent: dict[Trial, float] = {}
        self.ended = 0
        self.bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task(self._status(), total=sum(trial.cost for trial in trials))

    def advance(self, trial: Trial, share: float) -> None:
        self.shares[trial] = share
        self.spent[trial] = time.monotonic() - self.began.setdefault(trial, time.monotonic())
        self.bar.update(
            self.task,
            completed=sum(other.cost * done for other, done in self.shares.items()),
            description=self._status(),
        )

    def end(self, trial: Trial, message: str) -> None:
        self.ended += 1
        self.advance(trial, 1.0)
        self.console.print(f"[{self._status()}] {message}", markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _status(self) -> str:
        # A minute's work at the nominal pace is counted in, so that the first trials' start-up does not set the rate.
        pace = (60 + sum(self.spent.values())) / (60 + sum(trial.cost * self.shares[trial] for trial in self.spent))
        left = [trial.cost * (1 - share) * pace for trial, share in self.shares.items()]
        return f"{self.ended}/{len(left)}, about {timedelta(seconds=round(max(sum(left) / self.workers, *left)))} left"
