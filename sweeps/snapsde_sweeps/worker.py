"""A trial on a Ray worker. It runs in a thread of its own, so that it never waits for the driver to take a report."""

import faulthandler
import gc
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
from ray import tune

from snapsde._accel.kernels import keep_freed_memory
from snapsde.devices import find_device, gpu_fault
from snapsde_sweeps import identity
from snapsde_sweeps.checkpoints import Keeper
from snapsde_sweeps.curves import Point
from snapsde_sweeps.inputs import Kit
from snapsde_sweeps.resources import GIB
from snapsde_sweeps.trial import Bench, Outcome, Trial

REPORT_SECONDS, WATCH_SECONDS = 2.0, 0.1
GROWTH = 1.1
"""A peak of memory is reported at once if it has grown so much, since the worker may be about to be killed."""
GRACE_SECONDS = 5
"""Past its time, after which a trial that has shut out every other thread is ended with no report."""


@dataclass(frozen=True)
class Job:
    """What all of a sweep's trials share. `folder` is the study's, on the driver. `code` is the driver's version."""

    work: Callable[[Trial, Bench], Outcome]
    kit: Kit
    code: str
    folder: Path
    storage: str | None
    checkpoint_seconds: float

    def keeper(self, trial: Trial, folder: Path, warn: Callable[[str], None]) -> Keeper:
        storage = self.storage or str(folder / ".checkpoints")
        return Keeper(storage, f"{trial.key}-{self.code}", self.checkpoint_seconds, warn)


@dataclass
class News:
    """Since the last report. With `ninths`, the `outcome` is only the one so far, and the trial waits to be judged.

    The worker's memory has had that `peak`, in GiB. A trial that is `over` a limit ends only with its worker.
    """

    points: list[Point] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    outcome: Outcome | None = None
    ninths: int | None = None
    failure: str = ""
    peak: float = 0
    over: str = ""


class _StoppedError(Exception):
    pass


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any], job: Job) -> None:  # type: ignore[override]
        self.job, self.failed = job, False
        self.thread: threading.Thread | None = None
        keep_freed_memory()
        gc.freeze()  # Otherwise each full collection looks through all that was imported.
        if not ray.get_gpu_ids():  # Ray hides GPUs only from those that it has given one.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self.lock, self.ready, self.verdicts = threading.Lock(), threading.Event(), queue.SimpleQueue[bool]()
        self.news, self.waiting, self.doomed, self.process = News(), False, False, psutil.Process()

    def step(self) -> dict[str, Any]:
        if self.doomed:  # A thread cannot be stopped, and by now the driver knows why.
            os._exit(1)
        trial: Trial = self.config["trial"]
        if not self.thread:
            self.began, self.peak = time.monotonic(), self.process.memory_info().rss / GIB
            if seconds := trial.limits.get("timeout_seconds"):
                faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, file=sys.__stderr__ or 2, exit=True)
            self.thread = threading.Thread(target=self._run, args=[trial], daemon=True)
            self.thread.start()
        self._judge(go_on=True)
        over = self._watch(trial)
        with self.lock:
            news, self.news = self.news, News()
            self.ready.clear()
        news.peak, self.waiting, self.failed = self.peak, bool(news.ninths), bool(news.failure)
        if over and not (news.outcome or news.failure):
            frame = sys._current_frames().get(self.thread.ident or 0)
            news.over, self.doomed = f"{''.join(traceback.format_stack(frame))}{over}", True
        return {"news": news, "done": not news.ninths and bool(news.outcome or news.failure)}

    def _watch(self, trial: Trial) -> str:
        """Waits for something to report. Returns the limit that the trial has passed, if any, as an error."""
        until, reported = time.monotonic() + REPORT_SECONDS, self.peak
        while True:
            ready = self.ready.wait(WATCH_SECONDS)
            self.peak = max(self.peak, self.process.memory_info().rss / GIB)
            over = trial.exceeded(time.monotonic() - self.began, self.peak)
            if ready or over or time.monotonic() > until or self.peak > GROWTH * reported:
                return over

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self.failed and torch.cuda.is_initialized():
            os._exit(1)  # After some errors CUDA fails every later call. Tune gives the next trial a new worker.
        self.cleanup()
        self.thread = None
        return True

    def cleanup(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        if self.waiting and self.thread:
            self._judge(go_on=False)
            self.thread.join()

    def _judge(self, go_on: bool) -> None:
        if self.waiting:
            self.waiting = False
            self.verdicts.put(go_on)

    def _add(self, change: Callable[[News], object], urgent: bool = False) -> None:
        with self.lock:
            change(self.news)
            if urgent:
                self.ready.set()

    def _run(self, trial: Trial) -> None:
        job = self.job
        folder = job.folder
        if not folder.is_dir():  # This node does not share the driver's disk.
            folder = Path(self.logdir).parent / "own" / folder.name

        def tell(**ending: Any) -> None:
            if "ninths" not in ending:
                faulthandler.cancel_dump_traceback_later()
            self._add(lambda news: vars(news).update(ending), urgent=True)

        def judge(ninths: int, so_far: Outcome) -> None:
            tell(outcome=so_far, ninths=ninths)
            if not self.verdicts.get():
                raise _StoppedError

        def report(point: Point) -> None:
            self._add(lambda news: news.points.append(point))

        keeper = job.keeper(trial, folder, lambda text: self._add(lambda news: news.warnings.append(text)))
        bench = Bench(folder.parent / ".data", job.kit, report, judge, keeper)
        try:
            identity.check(job.code)
            job.kit.install(trial.modules)
            if ray.get_gpu_ids() and (fault := gpu_fault()):
                raise RuntimeError(
                    f"Ray gave this trial a GPU, and {fault}. In a container, set NVIDIA_VISIBLE_DEVICES. To use the "
                    "CPU, give trial.device=cpu."
                )
            tags = identity.provenance(find_device("cpu" if trial.cpu_only else trial.device))
            tags["node"] = ray.get_runtime_context().get_node_id()[:8]
            self._add(lambda news: news.tags.update(tags))
            with identity.threads(trial.threads):
                outcome = job.work(trial, bench)
        except _StoppedError:
            pass
        except MemoryError:
            tell(
                failure=f"{traceback.format_exc()}MemoryError: It ran out of memory, at a peak of {self.peak:.2f} GiB."
            )
        except BaseException:  # Raised, it would cost the worker, and Tune would try the trial again.
            tell(failure=traceback.format_exc())
        else:
            tell(outcome=outcome)
