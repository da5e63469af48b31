"""An executor whose workers are a Ray cluster's, for the fits of `validate`, `compare` and a bootstrap."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from snapsde._accel.kernels import keep_freed_memory
from snapsde_cluster.nodes import ClusterError
from snapsde_cluster.session import connect
from snapsde_sweeps import identity
from snapsde_sweeps.inputs import Kit, Module

GPU_SHARE = 0.25


@contextmanager
def cluster(kit: Kit, modules: Sequence[Module], cuda: bool) -> Iterator[Executor]:
    """Each fit has one core and, with `cuda`, a share of a GPU. The user's `modules` go with it."""
    with connect(gpus=None if cuda else 0, standing=True) as session:
        import ray

        if cuda and not any(node.get("GPU") for node in session.possible):
            raise ClusterError("No node of the cluster has a GPU. Leave out --device cuda.")
        task: Any = ray.remote(num_cpus=1, num_gpus=GPU_SHARE * cuda, max_calls=0)(_called)
        yield _Tasks(partial(task.remote, identity.CODE, kit, modules, cuda))


class _Tasks(Executor):
    """Ray does a task again if its worker is lost."""

    def __init__(self, start: Callable[..., Any]) -> None:
        self.start = start

    def submit[Result](self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        from ray.exceptions import RayTaskError

        def ended(done: Future[Result]) -> None:
            if not own.set_running_or_notify_cancel():
                return
            if isinstance(error := done.exception(), RayTaskError):
                own.set_exception(error.cause)
            elif error:
                own.set_exception(ClusterError(f"A worker was lost, perhaps for lack of memory: {error}"))
            else:
                own.set_result(done.result())

        own = Future[Result]()
        self.start(partial(fn, *args, **kwargs)).future().add_done_callback(ended)
        return own


def _called[Result](code: str, kit: Kit, modules: Sequence[Module], cuda: bool, call: Callable[[], Result]) -> Result:
    identity.check(code)
    keep_freed_memory()
    kit.install(modules)
    if not cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with identity.threads(1):
        return call()
