"""Whole jobs in copies of this process. Unlike threads, those do not wait for Python's lock."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, ClassVar, cast

import torch

from snapsde._accel.threads import begin_worker

MEMORY = {"fit": 4 * 2**30, "figure": 2**29}
"""Bytes that must be free for each copy. It is about what the largest job of that kind takes."""


@dataclass(frozen=True)
class Forks(Executor):
    """It only maps. Each of so many `workers` has one thread, because OpenMP's do not survive a fork."""

    workers: int
    allowed: ClassVar[bool] = False
    """Only snapsde's own commands allow it: another program's threads may hold locks that a copy would need."""

    @classmethod
    def available(cls, job: str) -> "Forks | None":
        """In place of PyTorch's threads. Only Linux forks safely, and then not beside CUDA."""
        if not cls.allowed or sys.platform != "linux" or torch.cuda.is_available():
            return None
        import psutil

        workers = min(torch.get_num_threads(), psutil.virtual_memory().available // MEMORY[job])
        return cls(workers) if workers > 1 else None

    def map[Result](self, fn: Callable[..., Result], *iterables: Iterable[Any], **unused: Any) -> Iterator[Result]:
        """Each worker takes the next job as it ends one. Only the results are pickled."""
        import cloudpickle

        jobs, context = [partial(fn, *own) for own in zip(*iterables, strict=True)], multiprocessing.get_context("fork")
        taken, done, workers = context.Value("i", 0), dict[int, tuple[Any, Exception | None]](), dict[Any, Any]()
        try:
            for _ in jobs[: self.workers]:
                ours, theirs = context.Pipe(duplex=False)
                worker = context.Process(target=_work, args=(jobs, taken, theirs, [*workers, ours]))
                worker.start()
                workers[ours] = worker
                theirs.close()
            listening: list[Any] = [*workers]
            for k in range(len(jobs)):
                while k not in done:
                    for pipe in cast(list[Connection], wait(listening)):
                        try:
                            done |= cloudpickle.loads(pipe.recv_bytes())
                        except EOFError:
                            listening.remove(pipe)
                            workers[pipe].join()
                            if workers[pipe].exitcode:
                                raise OSError("A worker process was lost, perhaps for lack of memory.") from None
                result, error = done.pop(k)
                if error:
                    raise error
                yield result
        finally:
            for pipe, worker in workers.items():
                worker.kill()
                worker.join()
                pipe.close()


def _work(jobs: Sequence[Callable[[], object]], taken: Any, pipe: Connection, parents: list[Connection]) -> None:
    """With the `parents` ends closed, it ends after the job at hand if its parent is killed."""
    import cloudpickle
    from threadpoolctl import threadpool_limits

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for end in (signal.SIGTERM, signal.SIGPIPE):
        signal.signal(end, signal.SIG_DFL)
    for each in parents:
        each.close()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # A progress bar's thread may hold their stand-ins' lock.
    begin_worker(len(parents))
    threadpool_limits(1)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For any that is loaded later.
    while True:
        with taken.get_lock():
            k, taken.value = taken.value, taken.value + 1
        if k >= len(jobs):
            os._exit(0)
        try:
            outcome: tuple[object, Exception | None] = jobs[k](), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            outcome = None, error
        pipe.send_bytes(cloudpickle.dumps({k: outcome}))
