"""A store that is an SQLite file, read from MLflow's own tables. Its client takes 2 s to import, and 3 ms a run."""

import atexit
import math
import os
import shutil
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from snapsde.errors import InputError, unknown
from snapsde_dashboards.records import Record
from snapsde_dashboards.tracking.reader import (
    ARTIFACTS,
    DATABASE,
    FORMAT_TAG,
    TRIALS,
    Reader,
    StoreError,
    named_store,
    pulse,
    recorded,
)

WAIT_SECONDS = 20
"""For a writer."""
_LINKS = (("runs", "artifact_uri"), ("logged_models", "artifact_location"), ("experiments", "artifact_location"))
_BRIEF = (TRIALS, "code", "error", "progress")


def file(out: Path) -> Path | None:
    """The store's, unless MLFLOW_TRACKING_URI names another kind."""
    if not (uri := named_store()).startswith("sqlite"):
        return None if uri else out / DATABASE
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute()


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    if not path.is_file():
        raise InputError(f"There are no runs in {path.parent}. Run a sweep first, or name its folder with --out.")
    try:
        with closing(sqlite3.connect(path, timeout=WAIT_SECONDS)) as connection, connection:
            yield connection
    except sqlite3.Error as error:
        raise StoreError(f"Cannot use the MLflow store: {error}") from error


def studies(path: Path) -> list[str]:
    """The newest first."""
    query = """SELECT name FROM experiments JOIN experiment_tags USING (experiment_id)
        WHERE key = ? AND lifecycle_stage = 'active' ORDER BY creation_time DESC"""
    with _connected(path) as connection:
        return [name for (name,) in connection.execute(query, [FORMAT_TAG])]


class Database(Reader):
    """Its artifacts were recorded at a `location`. They are in `folder`, if that is on a disk."""

    def __init__(self, path: Path, name: str) -> None:
        query = """SELECT experiment_id, artifact_location, lifecycle_stage = 'active',
            (SELECT value FROM experiment_tags WHERE experiment_id = experiments.experiment_id AND key = ?)
            FROM experiments WHERE name = ?"""
        with _connected(path) as connection:
            if not (found := connection.execute(query, [FORMAT_TAG, name]).fetchone()):
                raise unknown("study in the store", name, studies(path))
        super().__init__(name, *found[2:])
        self.path, (self.experiment, self.location), parts = path, found[:2], urlsplit(found[1])
        self.folder = Path(url2pathname(parts.path)) if parts.scheme == "file" else None
        if self.folder and self.folder.parts[-2:] == (ARTIFACTS, name) and (path.parent / ARTIFACTS / name).is_dir():
            self.folder = path.parent / ARTIFACTS / name

    def records(self, kind: str = TRIALS, brief: bool = False) -> list[Record]:
        own = "experiment_id = :experiment AND lifecycle_stage = 'active'"
        runs = f"(SELECT run_uuid, status, start_time FROM runs JOIN tags USING (run_uuid) WHERE {own} AND key = :kind)"
        given, some = {"experiment": self.experiment, "kind": kind}, f"WHERE key IN {_BRIEF}" * brief
        tags, scores = defaultdict[str, dict[str, str]](dict), defaultdict[str, dict[str, float]](dict)
        texts: dict[str, str] = {}  # Most of a run's tags are every run's.
        with _connected(self.path) as connection:
            connection.execute("BEGIN")
            found = connection.execute(f"SELECT run_uuid, status FROM {runs} ORDER BY start_time", given).fetchall()
            query = f"SELECT run_uuid, key, value FROM {runs} JOIN tags USING (run_uuid) {some}"
            for run, name, text in connection.execute(query, given):
                tags[run][texts.setdefault(name, name)] = texts.setdefault(text, text)
            query = f"SELECT run_uuid, key, value, is_nan FROM {runs} JOIN latest_metrics USING (run_uuid)"
            for run, name, value, missing in () if brief else connection.execute(query, given):
                scores[run][texts.setdefault(name, name)] = math.nan if missing else value
        return [recorded(run, status, scores[run], tags[run]) for run, status in found]

    def artifact(self, run: str, name: str) -> str:
        assert self.folder
        return str(self.folder / run / "artifacts" / name)

    def artifacts(self, run: str) -> set[str]:
        return {path.name for path in Path(self.artifact(run, "")).glob("*")}


def relinked(path: Path, copy: bool = True) -> Path:
    """MLflow records where artifacts are in full, so a store that was moved or copied is told where they are now.

    A study that is running keeps its links, since its driver may know the same folder by another path. If the file
    cannot be written, a `copy` is mended and returned instead.
    """
    moved = {
        study: place
        for study in (Database(path, name) for name in studies(path))
        if study.folder
        and url2pathname(urlsplit(place := study.folder.as_uri()).path) != url2pathname(urlsplit(study.location).path)
        and not any(map(pulse, study.parents()))
    }
    if moved and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        if not copy:
            return path
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="snapsde"))
        path = Path(shutil.copyfile(path, Path(folder, DATABASE)))
    for study, place in moved.items():
        with _connected(path) as connection:
            for table, column in _LINKS:
                connection.execute(
                    f"""UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)
                    WHERE experiment_id = :experiment AND substr({column}, 1, length(:old)) = :old""",
                    {"new": place, "old": study.location, "experiment": study.experiment},
                )
    return path


def opened(out: Path, name: str) -> Reader:
    """The quickest way to read a study."""
    if (path := file(out)) and (study := Database(relinked(path, copy=False), name)).folder:
        return study
    from snapsde_dashboards.tracking import store

    return store.Store(store.client(out), name)


def names(out: Path) -> list[str]:
    """Of a store's studies, the newest first."""
    if path := file(out):
        return studies(path)
    from snapsde_dashboards.tracking import store

    return [study.name for study in store.studies(store.client(out))]
