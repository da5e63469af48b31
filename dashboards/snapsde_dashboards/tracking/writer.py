"""Takes records to MLflow from a thread of its own, so that no trial waits on the store, and none is lost with it."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from snapsde_dashboards.tracking.reader import StoreError
from snapsde_dashboards.tracking.store import cause
from snapsde_dashboards.tracking.tracker import Tracker
from snapsde_dashboards.tracking.update import RunUpdate

RETRY_SECONDS = 1
BACKLOG = 50


class BackgroundWriter:
    """A trial's ending waits in the folder `outbox` until the store has it. It begins with those left there before.

    `say` is told when the store stops answering, and when it is back.
    """

    def __init__(self, tracker: Tracker, outbox: Path, say: Callable[[str], None]) -> None:
        self.tracker, self.outbox, self.say = tracker, outbox, say
        outbox.mkdir(exist_ok=True)
        for path in sorted(outbox.glob("*.zip")):
            self._deliver(path)
        self.pending: dict[str, Callable[[], None]] = {}
        self.change = threading.Condition()
        self.trouble, self.troubled, self.closed = "", False, False
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def send(self, update: RunUpdate) -> None:
        ending = update.status in ("FINISHED", "FAILED")
        deliver = partial(self._deliver, update.save(self.outbox)) if ending else partial(self.tracker.write, update)
        self.submit(update.key, deliver)

    def submit(self, subject: str, write: Callable[[], None]) -> None:
        """It replaces any that is waiting on the same subject, and is tried until it succeeds."""
        with self.change:
            self.pending[subject] = write
            self.change.notify_all()

    def _deliver(self, path: Path) -> None:
        self.tracker.write(RunUpdate.load(path))
        path.unlink()

    def _work(self) -> None:
        while True:
            with self.change:
                self.change.wait_for(lambda: self.pending or self.closed)
                if self.closed:
                    return
                subject, write = next(iter(self.pending.items()))
            try:
                write()
                trouble = ""
            except Exception as error:
                trouble, self.troubled = cause(error), True
            with self.change:
                if (latest := self.pending.pop(subject)) is not write or trouble:
                    self.pending[subject] = latest  # To the back, so that one bad record holds up no other.
                was, self.trouble = self.trouble, trouble
                self.change.notify_all()
            if trouble and not was:
                self.say(f"MLflow is not taking records ({trouble}). Trials go on, and their records will follow.")
            elif was and not trouble:
                self.say("MLflow is taking records again.")
            time.sleep(RETRY_SECONDS * bool(trouble))

    def keep_up(self) -> None:
        """Waits a moment if a store on this machine is far behind, since it needs the caller's core to catch up."""
        with self.change:
            self.change.wait_for(lambda: len(self.pending) < BACKLOG or self.trouble or not self.tracker.local, 1)

    def flush(self, patience: float) -> None:
        """Waits until all is delivered, or until `patience` seconds go by with nothing delivered."""
        with self.change:
            while waiting := len(self.pending):
                if not self.change.wait_for(lambda count=waiting: len(self.pending) < count, patience):  # type: ignore[misc]
                    raise StoreError(
                        f"MLflow has not taken every record: {self.trouble or 'it does not answer'}. Finished trials "
                        f"are safe in {self.outbox}. Run the command again to deliver them."
                    )

    def close(self) -> None:
        with self.change:
            self.closed = True
            self.change.notify_all()
