"""Takes records to MLflow from a thread of its own, so that no trial waits on the store, and none is lost with it."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from snapsde_dashboards.parcel import Parcel
from snapsde_dashboards.store import StoreError, cause
from snapsde_dashboards.tracking import Tracker

RETRY_SECONDS = 1


class Courier:
    """A trial's ending waits in the folder `outbox` until the store has it. It begins with those left there before.

    `say` is told when the store stops answering, and when it is back.
    """

    def __init__(self, tracker: Tracker, outbox: Path, say: Callable[[str], None]) -> None:
        self.tracker, self.outbox, self.say = tracker, outbox, say
        outbox.mkdir(exist_ok=True)
        for path in sorted(outbox.glob("*.zip")):
            self._deliver(path)
        self.errands: dict[str, Callable[[], None]] = {}
        self.change = threading.Condition()
        self.trouble, self.troubled, self.closed = "", False, False
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def send(self, parcel: Parcel) -> None:
        ending = parcel.status in ("FINISHED", "FAILED")
        deliver = partial(self._deliver, parcel.save(self.outbox)) if ending else partial(self.tracker.write, parcel)
        self.errand(parcel.key, deliver)

    def errand(self, subject: str, write: Callable[[], None]) -> None:
        """It replaces any that is waiting on the same subject, and is tried until it succeeds."""
        with self.change:
            self.errands[subject] = write
            self.change.notify_all()

    def _deliver(self, path: Path) -> None:
        self.tracker.write(Parcel.load(path))
        path.unlink()

    def _work(self) -> None:
        while True:
            with self.change:
                self.change.wait_for(lambda: self.errands or self.closed)
                if self.closed:
                    return
                subject, write = next(iter(self.errands.items()))
            try:
                write()
                trouble = ""
            except Exception as error:
                trouble, self.troubled = cause(error), True
            with self.change:
                if (latest := self.errands.pop(subject)) is not write or trouble:
                    self.errands[subject] = latest  # To the back, so that one bad record holds up no other.
                was, self.trouble = self.trouble, trouble
                self.change.notify_all()
            if trouble and not was:
                self.say(f"MLflow is not taking records ({trouble}). Trials go on, and their records will follow.")
            elif was and not trouble:
                self.say("MLflow is taking records again.")
            time.sleep(RETRY_SECONDS * bool(trouble))

    def flush(self, patience: float) -> None:
        """Waits until all is delivered, or until `patience` seconds go by with nothing delivered."""
        with self.change:
            while waiting := len(self.errands):
                if not self.change.wait_for(lambda count=waiting: len(self.errands) < count, patience):  # type: ignore[misc]
                    raise StoreError(
                        f"MLflow has not taken every record: {self.trouble or 'it does not answer'}. Finished trials "
                        f"are safe in {self.outbox}. Run the command again to deliver them."
                    )

    def close(self) -> None:
        with self.change:
            self.closed = True
            self.change.notify_all()
