"""How a fit uses the threads that PyTorch was given. It never uses more."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count

import torch

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


@contextmanager
def whole_jobs() -> Iterator[None]:
    """Within it, no operation is split among the threads, and `shared` gives them whole jobs instead.

    The two do not mix: between operations, PyTorch's threads keep their cores busy while they wait.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    numbers = count()
    pool = ThreadPoolExecutor(threads, initializer=lambda: begin_worker(next(numbers)))
    token = _pool.set(pool if threads > 1 else _pool.get())
    try:
        yield
    finally:
        pool.shutdown(cancel_futures=True)
        _pool.reset(token)
        torch.set_num_threads(threads)


def begin_worker(number: int) -> None:
    """Workers keep to alternate halves of the cores. Linux would put two that often wake each other on the same."""
    torch.set_num_threads(1)
    with suppress(AttributeError, OSError):  # Other systems have no such call, and one core has no halves.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[number % 2 :: 2])


def shared[Job, Result](work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map`. The results keep their order, so that a sum does not depend on the number of threads."""
    pool, jobs = _pool.get(), list(jobs)
    return (
        pool.map(torch.set_grad_enabled(torch.is_grad_enabled())(work), jobs)
        if pool and len(jobs) > 1
        else map(work, jobs)
    )
