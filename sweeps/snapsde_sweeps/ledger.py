"""Keeps a sweep's record as its trials report: in MLflow, through the writer, and in the study's folder."""

import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from snapsde_dashboards import publishing, results
from snapsde_dashboards.images import COLOURS
from snapsde_dashboards.records import Plan, Pulse, Record
from snapsde_dashboards.tracking.reader import current
from snapsde_dashboards.tracking.update import RunUpdate
from snapsde_dashboards.tracking.writer import BackgroundWriter
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.halving import TAG
from snapsde_sweeps.identity import CODE
from snapsde_sweeps.progress import Display, say
from snapsde_sweeps.trial import HELD_OUT, Trial

if TYPE_CHECKING:
    from snapsde_sweeps.worker import News

REST = 15
"""Rewriting the table, and redrawing, each wait this many times as long as they last took."""
MOST_REDRAWN = 2000
"""A study of more trials is drawn only at its end, since each drawing leaves the driver larger."""
PULSE_SECONDS = 5
RETRIES = 3
"""Of a trial whose worker or node dies. Each goes on from its checkpoint."""
TRIAL = "trial.json"


class Ledger:
    """`records` has each trial's standing as the driver knows it, which may be ahead of the store."""

    def __init__(self, agenda: Agenda, records: dict[str, Record], writer: BackgroundWriter, display: Display) -> None:
        self.agenda, self.records, self.writer, self.display = agenda, records, writer, display
        self.study, self.tracker, self.plan = agenda.study, writer.tracker, agenda.plan()
        self.updates: dict[str, RunUpdate] = {}
        self.latest: dict[str, News] = {}
        self.warned, self.deaths = set[str](), Counter[str]()
        self.discard: Callable[[Trial], object] = lambda trial: None
        """Deletes a trial's checkpoint."""
        self.painter = threading.Thread()
        self.stale, self.undrawn, self.due = True, False, dict.fromkeys(("table", "figures", "pulse"), 0.0)
        writer.submit("plan", partial(self.tracker.announce, self.plan))

    def started(self, trial: Trial) -> None:
        """Or started again, in which case it reports all of its points again."""
        name, tags = self.study.label(trial), self.agenda.tags(trial)
        tags["mlflow.runColor"] = COLOURS[len(self.records) % len(COLOURS)]  # MLflow's own are often alike.
        self._send(RunUpdate(trial.key, CODE, name, trial.config, tags, time.time()))
        self.display.advance(trial, 0.0)

    def lost(self, trial: Trial, error: str) -> None:
        """Its worker has died, of which Ray says this."""
        from snapsde_sweeps.worker import News

        key, agenda = trial.key, self.agenda
        if not (update := self.updates.get(key)):  # It had not begun.
            return agenda.retry(trial)
        last, starved = self.latest.pop(key, News()), "OutOfMemoryError" in error
        over, peak = last.over or trial.exceeded(time.time() - update.began, 0), f"a peak of {last.peak:.2f} GiB"
        self.deaths[key] += not starved
        if over:
            cause = over
        elif starved and (key in agenda.alone or self.display.slots == 1):
            cause = f"{error}\nMemoryError: It ran out of memory with a node to itself, at {peak}."
        elif self.deaths[key] > RETRIES:
            cause = f"{error}\nWorkerError: Its worker died {RETRIES + 1} times, perhaps for lack of memory, at {peak}."
        else:
            agenda.alone |= {key} if starved else set()
            how = "its node ran out of memory. It goes on alone" if starved else "its worker was lost. It goes on"
            say(self.display.console, f"{self.study.label(trial)}: {how}, from its checkpoint.")
            self.display.running.pop(key, None)
            self._send(replace(self.updates[key], status="KILLED", ended=time.time()))
            del self.updates[key]
            return agenda.retry(trial)
        self.heard(trial, News(failure=cause, peak=last.peak), True)

    def heard(self, trial: Trial, news: "News", ended: bool) -> None:
        self.latest[trial.key] = news
        update, name = self.updates[trial.key], self.study.label(trial)
        if news.warnings and trial.key not in self.warned:
            self.warned.add(trial.key)
            say(self.display.console, f"{name}: {news.warnings[0]}")
        points = [(point.step, point.timestamp, point.values) for point in news.points]
        tags = {sys.intern(name): sys.intern(value) for name, value in news.tags.items()}  # Most are every trial's.
        for point in news.points[-1:]:
            tags["progress"] = f"step {point.step:,}" + f" of at most {point.steps:,}" * bool(point.steps)
            self.display.advance(trial, point.step / point.steps if point.steps else 0.5)
        if news.ninths and news.outcome:
            tags[f"{TAG}{news.ninths}"] = repr(news.outcome.scores[HELD_OUT])
        if ended:
            tags["peak_gib"] = f"{news.peak:.2f}"
        update = replace(update, points=[*update.points, *points], tags={**update.tags, **tags})
        if not ended:
            return self._send(update) if tags else None
        update = replace(update, ended=time.time(), files={TRIAL: trial.to_json()})
        if outcome := news.outcome:
            scores = {**outcome.scores, "converged": outcome.converged, "seconds": outcome.seconds}
            update = replace(update, status="FINISHED", scores=scores, files={**update.files, **outcome.files})
            shown = "".join([f"{score} {scores[score]:.2e} " for score in self.study.scores if score in scores][:1])
            how = ", stopped early" if "stopped_at" in scores else ", not converged" * (not outcome.converged)
            message = f"{shown}in {outcome.seconds:.0f} s{how}"
        else:
            cause = {"error": _headline(news.failure), "traceback": news.failure}
            update, message = (
                replace(update, status="FAILED", tags={**update.tags, **cause}),
                f"FAILED, {cause['error']}",
            )
        self._send(update)
        del self.updates[trial.key], self.latest[trial.key]
        if outcome:  # Only now is its result safe.
            self.discard(trial)
        self.stale = self.undrawn = True
        self.agenda.ended(trial, update.scores)
        self.display.end(trial, f"{name}: {message}")

    def _send(self, update: RunUpdate) -> None:
        self.writer.send(update)
        self.updates[update.key], self.records[update.key] = update, update.record()

    def abandon(self) -> None:
        """Ends the runs of the trials under way. Their checkpoints stay."""
        for update in list(self.updates.values()):
            self._send(replace(update, status="KILLED", ended=time.time()))
        self.updates.clear()

    def tick(self) -> None:
        self.writer.keep_up()
        now = time.monotonic()
        if self.stale and now > self.due["table"]:
            self.write_table()
            self.due["table"] = now + REST * (time.monotonic() - now)
        if now > self.due["pulse"]:
            self.writer.submit("pulse", partial(self.tracker.note, {"pulse": str(Pulse.now(self.display.left()))}))
            self.due["pulse"] = now + PULSE_SECONDS
        due = self.undrawn and now > self.due["figures"] and len(self.plan.trials) <= MOST_REDRAWN
        if due and not (self.painter.is_alive() or self.writer.trouble):
            self.painter = threading.Thread(target=self._paint, args=[self.plan])
            self.painter.start()

    def write_table(self) -> None:
        if self.study.explorers and self.plan != (plan := self.agenda.plan()):
            self.plan = plan
            self.writer.submit("plan", partial(self.tracker.announce, plan))
        results.write(self.study.folder / publishing.TABLE, results.csv(self.plan.table(self.records)))
        self.stale = False

    def _paint(self, plan: Plan) -> None:
        """Beside the trials. Whatever goes wrong here does so again in the last drawing, which says why."""
        time.sleep(0.5)  # For the store to take the trial that has just ended.
        began, self.undrawn = time.monotonic(), any(self.writer.outbox.glob("*.zip"))
        with suppress(Exception):
            self.draw(plan)
        self.due["figures"] = began + REST * (time.monotonic() - began)

    def draw(self, plan: Plan) -> None:
        """From what the store has, unless that is what was last drawn."""
        folder, tracker = self.study.folder, self.tracker
        records = current(list(tracker.records.values()), CODE, plan.reuse)
        digest, stamp = publishing.digest(plan, records), folder / ".drawn"
        wanted = [stamp.name, publishing.REPORT, *(f"{name}.png" for name in publishing.names(plan))]
        if (
            all((folder / name).exists() for name in wanted)
            and tracker.notes.get("drawn") == digest == stamp.read_text()
        ):
            return
        files = publishing.files(plan, records, tracker.reader.artifact)
        for name, content in {**files, stamp.name: digest.encode()}.items():
            results.write(folder / name, content)

        def upload() -> None:
            tracker.upload(tracker.parent, files | {publishing.TABLE: results.csv(plan.table(records))})
            tracker.note({"drawn": digest})

        self.writer.submit("figures", upload)


def _headline(cause: str) -> str:
    """The last line of a traceback that names an exception."""
    lines = re.findall(r"^[\w.]+(?:Error|Exception|Exit)\b.*", cause, re.MULTILINE) or cause.strip().splitlines()
    return lines[-1][:500]
