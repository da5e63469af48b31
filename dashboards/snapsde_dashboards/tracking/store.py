"""Opening an MLflow store, and reading a study from it. docs/tracking.md describes what it holds."""

import json
import logging
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from snapsde.errors import InputError, unknown
from snapsde_dashboards.records import Plan, Pulse, Record

FORMAT = "1"
PLAN = "plan.json"
FAILURES = (MlflowException, SQLAlchemyError, OSError)
_STATUSES = {"FINISHED": "finished", "FAILED": "failed", "RUNNING": "running"}


class StoreError(OSError):
    """The store cannot be reached, read or written."""


def store_uri(out: Path) -> str:
    return (
        os.environ.get("MLFLOW_TRACKING_URI")
        or URL.create("sqlite", database=str(out / "mlflow.db")).render_as_string()
    )


def cause(error: Exception) -> str:
    """In one line, with no password."""
    text = re.sub(r"://[^/\s]*@", "://", str(error).strip().partition("\n")[0])
    return re.sub(r"API request to (\S+?)/api/.*", r"there is no answer from \1", text)[:300]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MlflowException, SQLAlchemyError) as error:
        raise StoreError(f"Cannot use the MLflow store: {cause(error)}") from error


def client(out: Path, create: bool = False) -> MlflowClient:
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    if not os.environ.get("MLFLOW_TRACKING_URI") and not (out / "mlflow.db").exists():
        if not create:
            raise InputError(f"There are no runs in {out}. Run a sweep first, or name its folder with --out.")
        # The schema takes seconds to make, and half of one would never open again.
        with FileLock(out / ".store.lock"), tempfile.TemporaryDirectory(prefix=".", dir=out) as draft:
            if not (out / "mlflow.db").exists():
                MlflowClient(store_uri(Path(draft)))
                (Path(draft) / "mlflow.db").replace(out / "mlflow.db")
    return MlflowClient(store_uri(out))


def studies(mlflow: MlflowClient) -> list[Experiment]:
    """The newest first."""
    return list(mlflow.search_experiments(filter_string="tags.snapsde_format != ''"))


def record(run: Run) -> Record:
    """An SQL store keeps an infinite score as the largest number."""
    tags, status = run.data.tags, _STATUSES.get(run.info.status, "pending")
    scores = {name: x * math.inf if abs(x) == sys.float_info.max else x for name, x in run.data.metrics.items()}
    return Record(status, tags.get("code", ""), scores, tags, run.info.run_id)


def current(records: Iterable[Record], code: str, reuse: bool) -> dict[str, Record]:
    """By key, the records of this `code`. With `reuse`, the newest result of other code stands in for a missing one."""
    usable = [each for each in records if each.code == code or (reuse and each.status == "finished")]
    usable.sort(key=lambda each: (each.status == "finished", each.code == code))
    return {each.tags["trial_key"]: each for each in usable}


def pulse(parent: Run) -> Pulse | None:
    """Of the driver that is running its study now."""
    if parent.info.status == "RUNNING" and "pulse" in parent.data.tags:
        return found if (found := Pulse.parse(parent.data.tags["pulse"])).alive else None
    return None


class Store:
    """One study's experiment."""

    def __init__(self, mlflow: MlflowClient, name: str) -> None:
        if (experiment := mlflow.get_experiment_by_name(name)) is None:
            raise unknown("study in the store", name, (study.name for study in studies(mlflow)))
        if experiment.lifecycle_stage != "active":
            raise InputError(f"The MLflow experiment {name} was deleted. Restore it, or give the study another name=.")
        if experiment.tags.get("snapsde_format", FORMAT) != FORMAT:
            raise InputError(f"The MLflow experiment {name} was written by a later snapsde. Upgrade it.")
        self.mlflow, self.name, self.experiment = mlflow, name, experiment.experiment_id
        self.downloads = tempfile.TemporaryDirectory(prefix="snapsde")

    def runs(self, where: str = "tags.trial_key != ''") -> Iterator[Run]:
        """The oldest first."""
        token = None
        while True:
            page = self.mlflow.search_runs([self.experiment], where, order_by=["start_time ASC"], page_token=token)
            yield from page
            if not (token := page.token):
                return

    def parents(self) -> list[Run]:
        """There is one for each version of the code. The last is the one that ran most lately."""
        return sorted(self.runs("tags.study != ''"), key=lambda run: int(run.data.tags.get("began", 0)))

    def artifact(self, run: str, name: str) -> str:
        """The path of a run's file or folder, which is fetched once."""
        if not (path := Path(self.downloads.name, run, name)).exists():
            with tempfile.TemporaryDirectory(dir=self.downloads.name) as draft:
                path.parent.mkdir(exist_ok=True)
                Path(self.mlflow.download_artifacts(run, name, draft)).replace(path)
        return str(path)

    def state(self) -> "State":
        parents = [parent for parent in self.parents() if "plan" in parent.data.tags]
        if not parents:
            raise InputError(f"No sweep of {self.name} has got as far as listing its trials.")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(self.mlflow.download_artifacts(parents[-1].info.run_id, PLAN, folder))
            plan = Plan(**json.loads(path.read_bytes()))
        records, alive = current(map(record, self.runs()), plan.code, plan.reuse), pulse(parents[-1])
        records = {key: each for key, each in records.items() if alive or each.status != "running"}
        return State(parents[-1], alive, plan, records)


@dataclass(frozen=True)
class State:
    """A study as its latest sweep left it, or has it now."""

    parent: Run
    pulse: Pulse | None
    plan: Plan
    records: dict[str, Record]
