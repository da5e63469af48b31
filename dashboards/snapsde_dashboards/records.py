"""What a store holds about a study, as plain data: the plan, how each trial stands, and who is running them."""

import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import pandas as pd
import psutil

from snapsde.problems.scores import OCCASIONAL, SCORES

NUMBERS = ("seconds", *SCORES, *OCCASIONAL)
DATA = ("problem", "data_sha256", "dim", "n", "particles", "missing", "snapshots", "gap", "speed", "holdout")
"""The fields that, with the seed, decide a trial's data."""
SILENT_SECONDS = 60
"""A driver on another machine that has given no sign of life for this long has ended."""


@dataclass(frozen=True)
class Record:
    """A trial's `status` is finished, failed, running or pending. `code` is the version of the kernel that ran it."""

    status: str
    code: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    run: str = ""


@dataclass(frozen=True)
class Plan:
    """The current grid: each trial's fields, by its key. A search has yet to propose some more, `unproposed`."""

    name: str
    budget: str
    axes: list[str]
    scores: list[str]
    figures: list[str]
    code: str
    reuse: bool
    trials: dict[str, dict[str, Any]]
    unproposed: int = 0

    @property
    def title(self) -> str:
        return f"{self.name}, {self.budget} budget"

    def to_json(self) -> bytes:
        return json.dumps(vars(self)).encode()

    def table(self, records: Mapping[str, Record]) -> pd.DataFrame:
        """A row for each trial, with the columns of trials.csv."""
        rows = [self._row(key, records.get(key, Record("pending"))) for key in self.trials]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=list(self._row("", Record("pending"))))

    def _row(self, key: str, record: Record) -> dict[str, object]:
        scores, config = record.scores if record.status == "finished" else {}, self.trials.get(key, {})
        row = {"key": key, "status": record.status.replace("running", "pending")}
        row |= {axis: config.get(axis) for axis in self.axes}  # type: ignore[misc]
        ending = {"converged": bool(scores["converged"]) if scores else None, "seconds": None}
        estimates = sorted(name for name in scores if config.get("data") and name.startswith(("param/", "stderr/")))
        numbers = {name: scores.get(name, float("nan")) for name in (*NUMBERS, *estimates)}
        return {**row, **ending, "error": record.tags.get("error", ""), **numbers, "code": record.code}

    def everything(self, records: Mapping[str, Record]) -> pd.DataFrame:
        """`table`, with every field too."""
        table = self.table(records)
        return table.join(pd.DataFrame(list(self.trials.values())).drop(columns=list(table), errors="ignore"))


@dataclass(frozen=True)
class Pulse:
    """A driver's sign of life, and its estimate of the seconds `left`. `born` tells it from a later process."""

    time: float
    host: str
    pid: int
    born: float
    left: float | None

    @classmethod
    def now(cls, left: float | None) -> Self:
        process = psutil.Process()
        return cls(time.time(), socket.gethostname(), process.pid, process.create_time(), left)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @property
    def alive(self) -> bool:
        if self.host != socket.gethostname():
            return time.time() - self.time < SILENT_SECONDS
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False
