"""Writing a study to MLflow. Any write can be repeated, after any failure, and leaves no duplicate."""

import hashlib
import re
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from snapsde import InputError
from snapsde_dashboards import flavour, results
from snapsde_dashboards.records import SILENT_SECONDS, Plan, Pulse, Record
from snapsde_dashboards.tracking import database, saved_view, store
from snapsde_dashboards.tracking.reader import ARTIFACTS, FORMAT, FORMAT_TAG, PLAN, TRIALS, named_store, pulse
from snapsde_dashboards.tracking.update import RunUpdate

BATCH = 800
"""MLflow takes 1,000 metrics, parameters and tags in one call."""
LONGEST = 5000
"""Characters in a parameter or a tag."""
CLAIM_SECONDS = 1
"""Of two drivers that claim a study on a server at once, one sees by then that the other's claim stood."""
_TRANSIENT = ("error", "traceback")


@dataclass(eq=False)
class _Written:
    """What a trial's run already has. `last` is each metric's latest step, and its timestamp."""

    run: str
    status: str
    described: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    last: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run) -> Self:
        metrics = () if run.info.status == "FINISHED" else run.data.to_proto().metrics
        last = {metric.key: (metric.step, metric.timestamp) for metric in metrics}
        return cls(run.info.run_id, run.info.status, bool(run.data.params), run.data.tags, last)


class Tracker:
    """A trial has one run for each version of the code, under that version's parent. `records` has all of those."""

    def __init__(self, out: Path, name: str, code: str) -> None:
        self.mlflow, self.code = store.client(out, create=True), code
        self.local = bool(database.file(out))
        with FileLock(out / ".store.lock"):
            if not self.mlflow.get_experiment_by_name(name):
                artifacts = None if named_store().startswith("http") else (out / ARTIFACTS / name).as_uri()
                try:
                    self.mlflow.create_experiment(name, artifacts, {FORMAT_TAG: str(FORMAT)})
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":
                        raise
        self.store, self.reader = store.Store(self.mlflow, name), database.opened(out, name)
        self.written: dict[tuple[str, str], _Written] = {}
        self.records: dict[tuple[str, str], Record] = {}
        self.doubtful: set[tuple[str, str]] = set()
        self._claim()
        if self.store.version != str(FORMAT):
            self.mlflow.set_experiment_tag(self.store.experiment, FORMAT_TAG, str(FORMAT))
        self.reconcile()

    def _claim(self) -> None:
        """Becomes the study's only driver."""
        mine, name = Pulse.now(None), self.store.name

        def refuse_rivals(parents: list[Record]) -> None:
            for other in filter(None, map(pulse, parents)):
                if (other.host, other.pid) != (mine.host, mine.pid):
                    raise InputError(
                        f"The study {name} is already running, as process {other.pid} on {other.host}. If that has "
                        f"just been killed, try again in {SILENT_SECONDS} s."
                    )

        refuse_rivals(parents := self.reader.parents())
        self.parents = {parent.code: parent for parent in parents}
        tags = {"study": name, "code": self.code, "began": str(time.time_ns()), "pulse": str(mine)}
        if new := self.code not in self.parents:
            title = f"{name} (code {self.code[:6]})"
            self.parents[self.code] = store.record(
                self.mlflow.create_run(self.store.experiment, tags=tags, run_name=title)
            )
        self.parent, self.notes = self.parents[self.code].run, dict(self.parents[self.code].tags)
        self.note(tags)
        self.mlflow.update_run(self.parent, "RUNNING")
        if not self.local:
            time.sleep(CLAIM_SECONDS)
            try:
                refuse_rivals([parent for parent in self.store.parents() if parent.run <= self.parent or not new])
            except InputError:
                if new:
                    self.mlflow.delete_run(self.parent)
                raise
        for parent in parents:
            if parent.status == "running" and parent.run != self.parent:
                self.mlflow.set_terminated(parent.run, "KILLED")

    def reconcile(self) -> None:
        """Reads the runs. It ends those of a driver that was killed, and drops any that a lost reply made twice."""
        self.written.clear()
        for record in sorted(self.reader.records(), key=lambda record: record.status != "finished"):
            if (which := (record.tags[TRIALS], record.code)) in self.written:
                self.mlflow.delete_run(record.run)
            elif record.status == "finished":
                self.written[which], self.records[which] = _Written(record.run, "FINISHED"), record
            else:
                if record.status == "running":
                    self.mlflow.set_terminated(record.run, "KILLED")
                run = self.mlflow.get_run(record.run)
                self.written[which], self.records[which] = _Written.of(run), store.record(run)

    def write(self, update: RunUpdate) -> None:
        if (which := (update.key, update.code)) in self.doubtful:
            self.written.pop(which, None)
            for run in self.store.runs(f"tags.trial_key = '{update.key}' and tags.code = '{update.code}'"):
                self.written.setdefault(which, _Written.of(run))
        self.doubtful.add(which)
        if which not in self.written:
            tags = {**_clipped(update.tags), "trial_key": update.key, "code": update.code}
            tags |= {"mlflow.parentRunId": parent.run} if (parent := self.parents.get(update.code)) else {}
            run = self.mlflow.create_run(self.store.experiment, int(1000 * update.began), tags, update.name)
            self.written[which] = _Written(run.info.run_id, "RUNNING", tags=tags)
        if (written := self.written[which]).status != "FINISHED":
            self._update(written, update)
        self.records[which] = update.record(written.run)
        self.doubtful.remove(which)

    def _update(self, written: _Written, update: RunUpdate) -> None:
        run, tags, metrics = written.run, _clipped(update.tags), _new_metrics(update, written.last)
        params = [] if written.described else [Param(*item) for item in _clipped(update.config).items()]
        changed = [RunTag(name, value) for name, value in tags.items() if written.tags.get(name) != value]
        while params or changed or metrics:
            self.mlflow.log_batch(run, metrics[:BATCH], params, changed)
            params, changed, metrics = [], [], metrics[BATCH:]
        for name in _TRANSIENT:
            if name in written.tags and name not in tags:
                self.mlflow.delete_tag(run, name)
        self.upload(run, {**update.files, **flavour.beside(update.files)})
        if update.ended:
            self.mlflow.set_terminated(run, update.status, int(1000 * update.ended))
        elif written.status != update.status:
            self.mlflow.update_run(run, update.status)
        written.status, written.described, written.tags = update.status, True, tags
        if update.status == "FINISHED":  # It is never written again.
            written.tags, written.last = {}, {}

    def upload(self, run: str, files: Mapping[str, bytes]) -> None:
        if not files:
            return
        if isinstance(self.reader, database.Database):  # MLflow would only copy them there, after reading the run.
            return _put(Path(self.reader.artifact(run, "")), files)
        with tempfile.TemporaryDirectory() as folder:
            _put(Path(folder), files)
            self.mlflow.log_artifacts(run, folder)

    def note(self, tags: Mapping[str, str]) -> None:
        """On the parent."""
        self.mlflow.log_batch(self.parent, tags=[RunTag(name, value) for name, value in tags.items()])
        self.notes |= tags

    def announce(self, plan: Plan) -> None:
        text = plan.to_json()
        if self.notes.get("plan") != (digest := hashlib.sha256(text).hexdigest()[:16]):
            self.upload(self.parent, {PLAN: text})
            self.mlflow.set_experiment_tag(self.store.experiment, saved_view.TAG, saved_view.of(plan))
            self.note({"plan": digest, "budget": plan.budget})

    def end(self, status: str) -> None:
        self.mlflow.set_terminated(self.parent, status)


def _put(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        results.write(folder / name, content)


def _clipped(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value)[-LONGEST:] for name, value in values.items() if value is not None}


def _new_metrics(update: RunUpdate, last: dict[str, tuple[int, int]]) -> list[Metric]:
    """Those after the `last`, which it moves on. A score ends its curve, if it has one, and is otherwise at step 0."""
    found = []

    def add(name: str, value: float, when: int, step: int) -> None:
        found.append(Metric(name, float(value), when, step))
        last[name] = step, when

    names = {name: _metric_name(name) for name in {*update.scores}.union(*(values for *_, values in update.points))}
    for step, when, values in update.points:
        for name, value in values.items():
            if step > last.get(names[name], (-1, 0))[0]:
                add(names[name], value, 2 * int(500 * when), step)
    ended = 2 * int(500 * (update.ended or 0)) + 1  # Odd, so that a score that has arrived is not taken for a point.
    for name, value in update.scores.items():
        if (latest := last.get(names[name], (-1, 0)))[1] != ended:
            add(names[name], value, ended, latest[0] + 1)
    return found


def _metric_name(name: str) -> str:
    """MLflow allows few characters in a name: `f_x1[x1^2*x2]` becomes `f_x1-x1.2 x2`. Odder ones gain a hash."""
    plain = name.translate(str.maketrans("[^*", "-. ", "]"))
    if re.fullmatch(r"(\w+/)?\w[\w .-]{0,200}", plain):
        return plain
    kind, _, rest = plain.partition("/")
    return f"{kind}/{re.sub(r'[^A-Za-z0-9]', '_', rest)[:200]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
