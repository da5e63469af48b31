"""How far a sweep has come: a live bar on a terminal, and a line for each trial everywhere."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.trial import Trial

LOG_WIDTH = 160


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else LOG_WIDTH)


def say(console: Console, text: str) -> None:
    console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Display:
    """The time left is the trials' nominal cost, at the pace of those so far, shared among `slots` of them at once."""

    def __init__(self, agenda: Agenda, slots: int, console: Console) -> None:
        self.agenda, self.slots, self.console = agenda, slots, console
        self.running: dict[str, tuple[float, float]] = {}
        """When each began, and the share of it that is done."""
        self.ended, self.seconds, self.cost = 0, 0.0, 0.0
        columns = BarColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.task = self.bar.add_task("")

    def advance(self, trial: Trial, share: float) -> None:
        self.running[trial.key] = self.running.get(trial.key, (time.monotonic(),))[0], share
        if not self.bar.disable:
            self.bar.update(self.task, completed=self.ended, total=self._total(), description=self._status())

    def end(self, trial: Trial, message: str) -> None:
        self.seconds += time.monotonic() - self.running.pop(trial.key, (time.monotonic(),))[0]
        self.ended, self.cost = self.ended + 1, self.cost + trial.cost
        say(self.console, f"[{self._status()}] {message}")

    def left(self) -> float:
        agenda, now = self.agenda, time.monotonic()
        taken = [(trial.cost, *self.running.get(key, (now, 0))) for key, trial in agenda.taken.items()]
        seconds, cost = sum(now - began for _, began, _ in taken), sum(cost * share for cost, _, share in taken)
        # A minute's work at the nominal pace is counted in, so that the first trials' start-up does not set the rate.
        pace = (60 + self.seconds + seconds) / (60 + self.cost + cost)
        rest = [cost * (1 - share) for cost, _, share in taken]
        longest = max(0, *rest, agenda.waiting[-1].cost if agenda.waiting else 0)
        unproposed = agenda.unproposed * (self.cost / self.ended if self.ended else longest)
        return pace * max((sum(rest) + agenda.waiting_cost + unproposed) / max(self.slots, len(self.running)), longest)

    def _total(self) -> int:
        return self.ended + len(self.agenda.taken) + len(self.agenda.waiting) + self.agenda.unproposed

    def _status(self) -> str:
        return f"{self.ended}/{self._total()}, about {timedelta(seconds=round(self.left()))} left"
