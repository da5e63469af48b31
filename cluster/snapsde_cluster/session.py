"""The Ray that one sweep uses: the cluster of the job that it runs in, or else a private one that ends with it."""

import gc
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from snapsde_cluster import nodes
from snapsde_cluster.settings import NETWORKED, OBJECT_STORE_BYTES, SHORT_FOLDER, environment, private_home

QUIET_TUNE = {  # MLflow is the record and the driver handles interrupts.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
    "TUNE_WARN_THRESHOLD_S": "60",
}

_TOKEN = secrets.token_hex(32)
"""One for the life of the process, because Ray keeps the first that it reads."""


AUTOSCALING_QUEUE = 64
"""Trials that wait for a place, so that an autoscaler sees the demand."""


@dataclass(frozen=True)
class Session:
    """`scratch` is a folder that lasts as long as it does. Each of the `nodes` is its resources, by name.

    `kinds` are those of the nodes that an autoscaler can add.
    """

    scratch: Path
    nodes: list[dict[str, float]]
    kinds: list[dict[str, float]]

    @property
    def possible(self) -> list[dict[str, float]]:
        return self.nodes + self.kinds

    def queueing(self, slots: int) -> AbstractContextManager[None]:
        """With more trials waiting they start out of order; with fewer, short ones all run on one worker."""
        return environment({"TUNE_MAX_PENDING_TRIALS_PG": str(max(slots, AUTOSCALING_QUEUE * bool(self.kinds)))})


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def input_path(text: str, folder: Path = Path()) -> Path:
    """A path as its user means it, although a job on our cluster has a private HOME."""
    if text == "~" or text.startswith("~/"):
        return Path(os.environ.get("SNAPSDE_USER_HOME", Path.home()), text[2:]).resolve()
    return (folder / text).resolve()


def output_path(text: str) -> Path:
    """Ray deletes a job's own `--working-dir`, so a relative path is under the folder where the cluster started."""
    return input_path(text, Path(os.environ.get("SNAPSDE_CLUSTER_ROOT", ".")))


def fleeting(path: Path) -> bool:
    """Whether Ray will delete it when this job ends."""
    return in_job() and "working_dir_files" in path.parts


@contextmanager
def connect(cpus: int | None = None, gpus: int | None = None, standing: bool = False) -> Iterator[Session]:
    """Outside a job, it starts a Ray of its own, with `cpus` and `gpus`, and ends only that. Ray is not imported yet.

    With `standing`, it first looks for the cluster that `snapsde cluster up` started.
    """
    head = nodes.standing() if standing and not in_job() else None
    joining, own = in_job() or bool(head), {"RAY_AUTH_TOKEN": head.token.read_text() if head else _TOKEN}
    if head:
        own |= {"RAY_ADDRESS": head.head} | ({} if head.head.startswith(nodes.LOOPBACK) else NETWORKED)
    if not in_job() and getattr(sys.modules.get("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False):
        raise RuntimeError("Ray is already imported, and set to listen on the network. Run the sweep first.")
    with (
        tempfile.TemporaryDirectory(prefix="sde", dir=SHORT_FOLDER, ignore_cleanup_errors=True) as folder,
        environment(QUIET_TUNE | ({} if in_job() else private_home(Path(folder)) | own)),
    ):
        import ray

        terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(
                address=os.environ["RAY_ADDRESS"] if joining else "local",
                num_cpus=None if joining else cpus,
                num_gpus=None if joining else gpus,
                include_dashboard=None if joining else False,
                object_store_memory=None if joining else OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
            signal.signal(signal.SIGTERM, terminate)  # Ray puts in a handler of its own.
            alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            yield Session(Path(folder) / "tune", alive, _kinds())
        finally:
            # If another thread frees one of Ray's handles while Ray shuts down, Ray ends the whole process.
            gc.collect()
            gc.disable()
            try:
                ray.shutdown()
            finally:
                gc.enable()


def _kinds() -> list[dict[str, float]]:
    """An autoscaler may not know a kind's memory until it has started one."""
    from ray._private.state import state

    groups = config.node_group_configs if (config := state.get_cluster_config()) else []
    return [{"memory": 2.0**60, **group.resources} for group in groups if group.max_count]
