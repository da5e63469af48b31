"""Runs what is missing of a study. MLflow is the record; the study's folder is redrawn from it."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

import pandas as pd
from filelock import FileLock, Timeout
from rich.console import Console

from snapsde.devices import find_device
from snapsde.errors import InputError, unknown
from snapsde_cluster.session import connect, fleeting, in_job, output_path
from snapsde_dashboards import results
from snapsde_dashboards.figures import FIGURES, NEED_FITS
from snapsde_dashboards.page import best
from snapsde_dashboards.records import Record
from snapsde_dashboards.status import counts, lines
from snapsde_dashboards.tracking import database, store
from snapsde_dashboards.tracking.reader import current
from snapsde_dashboards.tracking.tracker import Tracker
from snapsde_dashboards.tracking.writer import BackgroundWriter
from snapsde_sweeps import checkpoints
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.identity import CODE
from snapsde_sweeps.ledger import Ledger
from snapsde_sweeps.progress import Display, say
from snapsde_sweeps.resources import Share
from snapsde_sweeps.study import Study
from snapsde_sweeps.trial import Bench, Outcome, Trial
from snapsde_sweeps.work import run as run_trial

HURRY_SECONDS = 2
"""The patience with the store after an interrupt or an error. `ray job stop` allows 3 seconds."""
LOCAL_SECONDS = 30
"""The patience with a file, which outlasts SQLite's wait for a reader."""


def run(study: Study, console: Console, work: Callable[[Trial, Bench], Outcome] = run_trial) -> pd.DataFrame:
    """Returns the table of trials. `work` is what a worker does with a trial."""
    _check_figures(study)
    with _locked(study), store.explained():
        tracker = Tracker(study.out, study.name, CODE)
        with closing(BackgroundWriter(tracker, study.folder / ".outbox", partial(say, console))) as writer:
            agenda, records = _agenda(study, list(tracker.records.values()), console)
            ledger = Ledger(agenda, records, writer, Display(agenda, 1, console))
            patience = LOCAL_SECONDS if tracker.local else max(study.running.patience_seconds, HURRY_SECONDS)
            with _ended_cleanly(ledger):
                ledger.write_table()
                if not agenda.spent:
                    _run_missing(ledger, work)
                ledger.write_table()
                _finish(ledger, patience)
    console.print(results.terminal_table(ledger.plan, records))
    for line in (
        *best(ledger.plan, table := ledger.plan.table(records)),
        *lines(ledger.plan, records, "failed"),
        f"Results are in {study.folder}",
    ):
        say(console, line)
    return table


def dry_run(study: Study, console: Console) -> None:
    """Lists the trials, with how each stands. It starts nothing and writes nothing."""
    _check_figures(study)
    history = []
    with suppress(InputError):
        history = database.opened(study.out, study.name).records()
    agenda, records = _agenda(study, history, console)
    for each in agenda.trials:
        say(console, f"{each.key}  {records.get(each.key, Record('pending')).status:8}  {study.label(each)}")
    if agenda.unproposed:
        say(console, f"Optuna will propose {agenda.unproposed:,} more, from these trials' scores.")


def _check_figures(study: Study) -> None:
    for name in set(study.figures) - FIGURES.keys():
        raise unknown("figure", name, FIGURES)
    for name in set(study.figures) & NEED_FITS if study.running.stop else ():
        raise InputError(f"The figure {name} needs whole fits, and a trial that is stopped early leaves none.")


def _agenda(study: Study, history: list[Record], console: Console) -> tuple[Agenda, dict[str, Record]]:
    records = current(history, CODE, study.running.reuse)
    agenda = Agenda(study, records, history)
    missing, total = len(agenda.waiting) + agenda.unproposed, len(agenda.trials) + agenda.unproposed
    say(console, f"{study.name}, {study.budget} budget: {missing} of {total} trials to run")
    others = current(history, CODE, reuse=True)
    if old := sum(each.key in others and others[each.key].code != CODE for each in agenda.trials):
        fate = (
            "They are reused" if study.running.reuse else "Those are kept, and the trials run again unless reuse=true"
        )
        say(console, f"{old} have results from another version of snapsde's code. {fate}.")
    return agenda, records


@contextmanager
def _locked(study: Study) -> Iterator[None]:
    if fleeting(study.out):
        raise InputError("Ray deletes this job's working folder, and the results would go too. Give an absolute out=.")
    try:
        study.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(study.folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"The study {study.name} is already running in {study.out}.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {study.folder}: {error.strerror}.") from error
    with lock:
        for path in (study.out, study.folder, study.out / "mlflow.db"):
            if path.exists() and not os.access(path, os.W_OK):
                raise InputError(f"Cannot write to {path}.")
        yield


def _run_missing(ledger: Ledger, work: Callable[[Trial, Bench], Outcome]) -> None:
    study, agenda, asked = ledger.study, ledger.agenda, ledger.study.running
    if storage := asked.storage_path:
        checkpoints.check(storage := storage if "://" in storage else str(output_path(storage)))
    # Ray counts any card, though this PyTorch may have no use for it.
    wanted = not in_job() and any(trial.device != "cpu" for trial in (*agenda.waiting, *study.examples))
    gpus = None if wanted and find_device("auto").type == "cuda" else 0
    with connect(asked.workers and asked.workers * agenda.waiting[0].threads, gpus) as session:
        # Ray reads its settings when it is first imported.
        from snapsde_sweeps.executor import execute
        from snapsde_sweeps.worker import Job

        def share(trial: Trial) -> Share:
            alone = trial.key in agenda.alone  # An autoscaler's nodes may be of unknown size.
            return Share.of(trial, asked, (session.nodes if alone else session.possible), alone)

        shares = {share(each) for each in (*agenda.waiting, *study.examples)}
        for each in shares:
            each.check(session.possible)
        ledger.display.slots = min(max(1, *(each.slots(session.nodes) for each in shares)), asked.workers or 2**20)
        job = Job(work, study.kit, CODE, study.folder, storage, asked.checkpoint_seconds)
        with (
            ThreadPoolExecutor(1) as aside,
            ledger.display.bar,
            session.queueing(ledger.display.slots),
            _ended_cleanly(ledger),
        ):
            ledger.discard = lambda ended: aside.submit(job.keeper(ended, study.folder, print).discard)
            execute(agenda, job, share, ledger.display.slots, session.scratch, ledger)


def _finish(ledger: Ledger, patience: float) -> None:
    writer, tracker = ledger.writer, ledger.tracker
    writer.flush(patience)
    if ledger.painter.is_alive():
        ledger.painter.join()
    if writer.troubled:
        writer.submit("runs", tracker.reconcile)
        writer.flush(patience)
    ledger.draw(ledger.plan)
    writer.submit("end", partial(tracker.end, "FINISHED" if _complete(ledger) else "FAILED"))
    writer.flush(patience)


def _complete(ledger: Ledger) -> bool:
    return all(ledger.records.get(key, Record("pending")).status == "finished" for key in ledger.plan.trials)


@contextmanager
def _ended_cleanly(ledger: Ledger) -> Iterator[None]:
    """After an interrupt or an error, no run is left running. That comes before Ray's slow shutdown."""
    try:
        yield
    except BaseException as error:
        if not ledger.writer.closed:
            ledger.abandon()
            status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            ledger.writer.submit("end", partial(ledger.tracker.end, status))
            with suppress(OSError):
                ledger.write_table()
            with suppress(OSError):
                ledger.writer.flush(HURRY_SECONDS)
            ledger.writer.close()
            if ledger.agenda.taken:
                say(
                    ledger.display.console,
                    f"Stopped with {counts(ledger.plan, ledger.records)}. Run it again to go on.",
                )
        raise
