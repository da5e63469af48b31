"""Opening an MLflow store, and reading a study from it by MLflow's own client."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from snapsde.errors import unknown
from snapsde_dashboards.records import Record
from snapsde_dashboards.tracking import database
from snapsde_dashboards.tracking.reader import (
    DATABASE,
    FORMAT_TAG,
    PLAN,
    TRIALS,
    Reader,
    StoreError,
    named_store,
    recorded,
)


def store_uri(out: Path) -> str:
    """An SQLite store must be there, and has its links mended first."""
    return sqlite_uri(database.relinked(path)) if (path := database.file(out)) else named_store()


def sqlite_uri(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()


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
    if create and (path := database.file(out)) and not path.exists():
        # The schema takes seconds to make, and half of one would never open again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".store.lock"), tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as draft:
            if not path.exists():
                MlflowClient(sqlite_uri(Path(draft, DATABASE)))
                Path(draft, DATABASE).replace(path)
    return MlflowClient(store_uri(out))


def studies(mlflow: MlflowClient) -> list[Experiment]:
    """The newest first."""
    with explained():
        return list(mlflow.search_experiments(filter_string=f"tags.{FORMAT_TAG} != ''"))


def record(run: Run) -> Record:
    return recorded(run.info.run_id, run.info.status, run.data.metrics, run.data.tags)


class Store(Reader):
    def __init__(self, mlflow: MlflowClient, name: str) -> None:
        with explained():
            if (experiment := mlflow.get_experiment_by_name(name)) is None:
                raise unknown("study in the store", name, (study.name for study in studies(mlflow)))
        super().__init__(name, experiment.lifecycle_stage == "active", experiment.tags.get(FORMAT_TAG))
        self.mlflow, self.experiment = mlflow, experiment.experiment_id
        self.downloads = tempfile.TemporaryDirectory(prefix="snapsde")

    def runs(self, where: str = "tags.trial_key != ''") -> Iterator[Run]:
        """The oldest first."""
        token = None
        while True:
            page = self.mlflow.search_runs([self.experiment], where, order_by=["start_time ASC"], page_token=token)
            yield from page
            if not (token := page.token):
                return

    def records(self, kind: str = TRIALS, brief: bool = False) -> list[Record]:
        with explained():
            return [*map(record, self.runs(f"tags.{kind} != ''"))]

    def artifact(self, run: str, name: str) -> str:
        """Each is fetched once, but for the plan, which changes."""
        if not (path := Path(self.downloads.name, run, name)).exists() or name == PLAN:
            with explained(), tempfile.TemporaryDirectory(dir=self.downloads.name) as draft:
                path.parent.mkdir(exist_ok=True)
                Path(self.mlflow.download_artifacts(run, name, draft)).replace(path)
        return str(path)

    def artifacts(self, run: str) -> set[str]:
        with explained():
            return {entry.path for entry in self.mlflow.list_artifacts(run)}
