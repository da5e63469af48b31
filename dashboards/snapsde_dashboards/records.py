"""What a store holds about a study, as plain data: the plan, how each trial stands, and who is running them."""

import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

import psutil

if TYPE_CHECKING:
    import pandas as pd

DATA = (
    "problem",
    "data_sha256",
    "dim",
    "n",
    "particles",
    "missing",
    "snapshots",
    "gap",
    "speed",
    "holdout",
    "leave_out",
)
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
    """The current grid: each trial's fields, by its key. A search has yet to propose some more, `unproposed`.

    `published` has other methods' scores, by table and by method.
    """

    name: str
    budget: str
    axes: list[str]
    scores: list[str]
    figures: list[str]
    code: str
    reuse: bool
    trials: dict[str, dict[str, Any]]
    unproposed: int = 0
    published: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.name}, {self.budget} budget"

    def to_json(self) -> bytes:
        return json.dumps(vars(self)).encode()

    def table(self, records: Mapping[str, Record]) -> "pd.DataFrame":
        """A row for each trial, with the columns of trials.csv."""
        import pandas as pd  # These take seconds to import, and `status` needs neither.

        from snapsde.problems.scores import OCCASIONAL, SCORES

        own, configs = [records.get(key, Record("pending")) for key in self.trials], self.trials.values()
        scores = [record.scores if record.status == "finished" else {} for record in own]
        named = (name for found, config in zip(scores, configs, strict=True) if config.get("data") for name in found)
        estimates = sorted({name for name in named if name.startswith(("param/", "stderr/"))})
        numbers = pd.DataFrame(scores, columns=["seconds", *SCORES, *OCCASIONAL, *estimates], dtype=float)
        first = {
            "key": [*self.trials],
            "status": [record.status.replace("running", "pending") for record in own],
            **{axis: [config.get(axis) for config in configs] for axis in self.axes},
            "converged": [bool(found["converged"]) if found else None for found in scores],
            "seconds": numbers.pop("seconds"),
            "error": [record.tags.get("error", "") for record in own],
        }
        return pd.DataFrame(first).join(numbers).assign(code=[record.code for record in own])

    def everything(self, records: Mapping[str, Record]) -> "pd.DataFrame":
        """`table`, with every field too."""
        import pandas as pd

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
