"""Runs what is missing of a study. MLflow is the record; the study's folder is redrawn from it."""

import time
from collections.abc import Sequence

import pandas as pd
from filelock import FileLock, Timeout
from rich.console import Console

import snapsde
from snapsde.errors import InputError, unknown
from snapsde_cluster.session import connect
from snapsde_dashboards import results
from snapsde_dashboards.figures import FIGURES
from snapsde_dashboards.tracking import Tracker
from snapsde_dashboards.view import View
from snapsde_sweeps.progress import Display
from snapsde_sweeps.study import Study
from snapsde_sweeps.trial import Outcome, Point, Trial

REST = 15
"""No trial can start during drawing, so the next drawing waits this many times as long as the last took."""


def run(study: Study, console: Console) -> bool:
    """Returns whether every trial is finished."""
    for name in set(study.figures) - FIGURES.keys():
        raise unknown("figure", name, FIGURES)
    try:
        study.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(study.folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"The study {study.name} is already running in {study.out}.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {study.folder}: {error.strerror}.") from error
    with lock:
        sweep = _Sweep(study, console)
        try:
            sweep.run_missing()
        finally:
            sweep.tracker.abandon_running()
            table = sweep.publish()
    console.print(results.terminal_table(table, study.axes, study.scores, sweep.title))
    for row in table[table.status == "failed"].itertuples():
        console.print(f"Trial {row.key} failed: {row.error}", markup=False, highlight=False, emoji=False)
    console.print(f"Results are in {study.folder}", markup=False, highlight=False, emoji=False, soft_wrap=True)
    return bool((table.status == "finished").all())


class _Sweep:
    """Listens to the trials. It is the only writer of the store and the folder."""

    def __init__(self, study: Study, console: Console) -> None:
        self.study, self.console, self.tracker = study, console, Tracker(study.out, study.name)
        self.title = f"{study.name}, {study.budget} budget"
        self.stale, self.redraw_at = True, 0.0

    def run_missing(self) -> None:
        study, table = self.study, self.publish(draw=False)
        missing = [trial for trial, status in zip(study.trials, table.status, strict=True) if status != "finished"]
        self.console.print(f"{self.title}: {len(missing)} of {len(study.trials)} trials to run", highlight=False)
        if not missing:
            return
        with connect() as session:
            from snapsde_sweeps.executor import execute  # Ray reads its settings when it is first imported.

            self.display = Display(missing, session.workers, self.console)
            with self.display.bar:
                execute(
                    sorted(missing, key=lambda trial: (trial.cost, trial.n)), study.out / ".data", session.scratch, self
                )

    def publish(self, draw: bool = True) -> pd.DataFrame:
        study = self.study
        rows = [
            results.row(
                trial.key, {axis: trial.config[axis] for axis in study.axes}, self.tracker.records.get(trial.key)
            )
            for trial in study.trials
        ]
        table = pd.DataFrame(rows)
        results.write_table(study.folder, table)
        self.stale = not draw
        if draw:
            began, configs = time.monotonic(), pd.DataFrame([trial.config for trial in study.trials])
            everything = configs.join(table.drop(columns=list(study.axes)))
            view = View(everything, study.axes, study.scores, self.title, self.tracker.artifact)
            results.write_report(study.folder, view, study.figures)
            self.redraw_at = time.monotonic() + REST * (time.monotonic() - began)
        return table

    def started(self, trial: Trial) -> None:
        self.tracker.start(trial.key, self.study.label(trial), trial.config, {"snapsde_version": snapsde.__version__})
        self.display.advance(trial, 0.0)

    def advanced(self, trial: Trial, points: Sequence[Point]) -> None:
        self.tracker.log(trial.key, [(point.step, point.timestamp, point.values) for point in points])
        if points:
            self.display.advance(trial, points[-1].step / points[-1].steps)
        if self.stale and time.monotonic() > self.redraw_at:
            self.publish()

    def finished(self, trial: Trial, outcome: Outcome) -> None:
        self.tracker.finish(
            trial.key, {**outcome.scores, "converged": outcome.converged, "seconds": outcome.seconds}, outcome.files
        )
        self.publish(draw=False)
        score = f"drift_rel_ise {outcome.scores['drift_rel_ise']:.2e} in {outcome.seconds:.0f} s"
        self.display.end(trial, f"{self.study.label(trial)}: {score}" + ", not converged" * (not outcome.converged))

    def failed(self, trial: Trial, cause: str) -> None:
        if trial.key not in self.tracker.running:  # Its worker died before it began.
            self.started(trial)
        self.tracker.fail(trial.key, cause)
        self.publish(draw=False)
        self.display.end(trial, f"{self.study.label(trial)}: FAILED, {self.tracker.records[trial.key].error}")
