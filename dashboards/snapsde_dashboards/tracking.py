"""Trials as MLflow runs. There is one writer, which batches. docs/sweeps.md describes what a run holds."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from snapsde import InputError
from snapsde_dashboards.results import Record

FORMAT = "1"
BATCH = 1000
"""MLflow's limit on the metrics in one call."""


def store_uri(out: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{out / 'mlflow.db'}"


class Tracker:
    """One study's experiment. `records` has each trial's finished run or, failing that, its latest failure."""

    def __init__(self, out: Path, study: str) -> None:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        uri = store_uri(out)
        with FileLock(out / ".store.lock"):  # Two first users would both create the schema.
            self.client = MlflowClient(uri)
            experiment = self.client.get_experiment_by_name(study)
            if experiment is None:
                artifacts = None if uri.startswith("http") else (out / ".artifacts" / study).as_uri()
                experiment = self.client.get_experiment(
                    self.client.create_experiment(study, artifacts, {"snapsde_format": FORMAT})
                )
        if experiment.lifecycle_stage != "active":
            raise InputError(f"The MLflow experiment {study} was deleted. Restore it, or give the study another name=.")
        if experiment.tags.get("snapsde_format", FORMAT) != FORMAT:
            raise InputError(f"The MLflow experiment {study} was written by a later snapsde. Upgrade it.")
        self.experiment = experiment.experiment_id
        self.records: dict[str, Record] = {}
        self.running: dict[str, str] = {}
        self._unfinished: dict[str, list[str]] = {}
        for run in self._runs():
            self._recall(run)

    def _runs(self) -> Iterator[Run]:
        token = None
        while True:
            page = self.client.search_runs([self.experiment], order_by=["attributes.start_time ASC"], page_token=token)
            yield from (run for run in page if "trial_key" in run.data.tags)
            if not (token := page.token):
                return

    def _recall(self, run: Run) -> None:
        key, status = run.data.tags["trial_key"], run.info.status
        if status == "FINISHED":
            self.records[key] = Record("finished", run.data.metrics, run=run.info.run_id)
            return
        if status == "RUNNING":  # Its driver was killed.
            self.client.set_terminated(run.info.run_id, "KILLED")
        if status == "FAILED":
            self.records.setdefault(key, Record("failed", {}, run.data.tags.get("error", "")))
        self._unfinished.setdefault(key, []).append(run.info.run_id)

    def start(self, key: str, name: str, config: Mapping[str, object], tags: Mapping[str, str]) -> None:
        """Earlier attempts at the trial move to MLflow's deleted runs, so that it has one active run."""
        for attempt in self._unfinished.pop(key, []):
            self.client.delete_run(attempt)
        self.records.pop(key, None)
        self.running[key] = self.client.create_run(
            self.experiment, tags={**tags, "trial_key": key}, run_name=name
        ).info.run_id
        self.client.log_batch(self.running[key], params=[Param(field, str(value)) for field, value in config.items()])

    def log(self, key: str, points: Iterable[tuple[int, float, Mapping[str, float]]]) -> None:
        """Each point is a step, a Unix time and values by name."""
        metrics = [
            Metric(_metric_name(name), float(value), int(1000 * when), step)
            for step, when, values in points
            for name, value in values.items()
        ]
        for first in range(0, len(metrics), BATCH):
            self.client.log_batch(self.running[key], metrics=metrics[first : first + BATCH])

    def finish(self, key: str, scores: Mapping[str, float], files: Mapping[str, bytes]) -> None:
        self.log(key, [(0, time.time(), scores)])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                (Path(folder) / name).parent.mkdir(exist_ok=True)
                (Path(folder) / name).write_bytes(content)
            self.client.log_artifacts(self.running[key], folder)
        self.client.set_terminated(self.running[key], "FINISHED")
        self.records[key] = Record("finished", scores, run=self.running.pop(key))

    def artifact(self, key: str, name: str) -> str:
        """The path of a finished trial's file or folder."""
        return self.client.download_artifacts(self.records[key].run, name)

    def fail(self, key: str, cause: str) -> None:
        headlines = re.findall(r"^[\w.]+(?:Error|Exception): .*", cause, re.MULTILINE)
        error = (headlines[-1] if headlines else " ".join(cause.split()))[:500]
        self.client.set_tag(self.running[key], "error", error)
        self.client.log_text(self.running[key], cause, "error.txt")
        self.client.set_terminated(self.running.pop(key), "FAILED")
        self.records[key] = Record("failed", {}, error)

    def abandon_running(self) -> None:
        while self.running:
            self.client.set_terminated(self.running.popitem()[1], "KILLED")


def _metric_name(name: str) -> str:
    """MLflow allows few characters in a name: `f_x1[x1^2*x2]` becomes `f_x1-x1.2 x2`."""
    return name.translate(str.maketrans("[^*", "-. ", "]"))
