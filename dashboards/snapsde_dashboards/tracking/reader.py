"""Reading a study from a store, wherever that is. docs/tracking.md describes what it holds."""

import json
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from snapsde.errors import InputError
from snapsde_dashboards.records import Plan, Pulse, Record

FORMAT_TAG, FORMAT = "snapsde_format", 2
"""Format 2 adds to `plan.json` and `trial.json`, so an earlier one is read with the defaults of what it lacks."""
PLAN = "plan.json"
DATABASE, ARTIFACTS = "mlflow.db", ".artifacts"
TRIALS, PARENTS = "trial_key", "study"
"""The tags by which runs are known as those."""
_STATUSES = {"FINISHED": "finished", "FAILED": "failed", "RUNNING": "running"}


class StoreError(OSError):
    """The store cannot be reached, read or written."""


def named_store() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def recorded(run: str, status: str, metrics: Mapping[str, float], tags: Mapping[str, str]) -> Record:
    """An SQL store keeps an infinite score as the largest number."""
    scores = {name: x * math.inf if abs(x) == sys.float_info.max else x for name, x in metrics.items()}
    return Record(_STATUSES.get(status, "pending"), tags.get("code", ""), scores, tags, run)


def current(records: Iterable[Record], code: str, reuse: bool) -> dict[str, Record]:
    """By key, the records of this `code`. With `reuse`, the newest result of other code stands in for a missing one."""
    usable = [each for each in records if each.code == code or (reuse and each.status == "finished")]
    usable.sort(key=lambda each: (each.status == "finished", each.code == code))
    return {each.tags[TRIALS]: each for each in usable}


def pulse(parent: Record) -> Pulse | None:
    """Of the driver that is running its study now."""
    if parent.status == "running" and "pulse" in parent.tags:
        return found if (found := Pulse.parse(parent.tags["pulse"])).alive else None
    return None


@dataclass(frozen=True)
class State:
    """A study as its latest sweep left it, or has it now."""

    parent: Record
    pulse: Pulse | None
    plan: Plan
    records: dict[str, Record]


class Reader(ABC):
    """One study's experiment, which is `active` unless it was deleted."""

    def __init__(self, name: str, active: bool, version: str | None) -> None:
        if not active:
            raise InputError(f"The MLflow experiment {name} was deleted. Restore it, or give the study another name=.")
        if version not in (None, *map(str, range(1, FORMAT + 1))):
            raise InputError(f"The MLflow experiment {name} was written by a later snapsde. Upgrade it.")
        self.name, self.version = name, version

    @abstractmethod
    def records(self, kind: str = TRIALS, brief: bool = False) -> list[Record]:
        """The oldest first. `brief` ones may lack their scores, and the tags that only describe them."""

    @abstractmethod
    def artifact(self, run: str, name: str) -> str:
        """The path of a run's file or folder."""

    @abstractmethod
    def artifacts(self, run: str) -> set[str]:
        """Their names."""

    def parents(self) -> list[Record]:
        """There is one for each version of the code. The last is the one that ran most lately."""
        return sorted(self.records(PARENTS), key=lambda parent: int(parent.tags.get("began", 0)))

    def state(self, brief: bool = False) -> State:
        if not (parents := [parent for parent in self.parents() if "plan" in parent.tags]):
            raise InputError(f"No sweep of {self.name} has got as far as listing its trials.")
        plan = Plan(**json.loads(Path(self.artifact(parents[-1].run, PLAN)).read_bytes()))
        records, alive = current(self.records(brief=brief), plan.code, plan.reuse), pulse(parents[-1])
        records = {key: each for key, each in records.items() if alive or each.status != "running"}
        return State(parents[-1], alive, plan, records)
