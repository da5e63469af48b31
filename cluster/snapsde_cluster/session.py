"""The Ray that one sweep uses: the cluster of the job that it runs in, or else a private one that ends with it."""

import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from snapsde_cluster.settings import OBJECT_STORE_BYTES, SHORT_FOLDER, environment, private_home

QUIET_TUNE = {  # MLflow is the record and the driver handles interrupts.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
    "TUNE_WARN_THRESHOLD_S": "60",
}

_TOKEN = secrets.token_hex(32)
"""One for the life of the process, because Ray keeps the first that it reads."""


@dataclass(frozen=True)
class Session:
    """`scratch` is a folder that lasts as long as the session. `workers` is how many trials can run at once."""

    scratch: Path
    workers: int


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def user_path(text: str) -> Path:
    """A path as its user means it. A job on our cluster has a private HOME, and Ray may delete its folder."""
    with environment({"HOME": os.environ.get("SNAPSDE_USER_HOME", str(Path.home()))}):
        return (Path(os.environ.get("SNAPSDE_CLUSTER_ROOT", ".")) / Path(text).expanduser()).resolve()


@contextmanager
def connect() -> Iterator[Session]:
    """Outside a job, it joins no other Ray and ends only its own. Ray must not be imported before."""
    joining = in_job()
    if not joining and getattr(sys.modules.get("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False):
        raise RuntimeError("Ray is already imported, and set to listen on the network. Run the sweep first.")
    with (
        tempfile.TemporaryDirectory(prefix="sde", dir=SHORT_FOLDER, ignore_cleanup_errors=True) as folder,
        environment(QUIET_TUNE | ({} if joining else {**private_home(Path(folder)), "RAY_AUTH_TOKEN": _TOKEN})),
    ):
        import ray

        terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(
                address=os.environ["RAY_ADDRESS"] if joining else "local",
                include_dashboard=None if joining else False,
                object_store_memory=None if joining else OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
            signal.signal(signal.SIGTERM, terminate)  # Ray puts in a handler of its own.
            resources = ray.cluster_resources()
            workers = int(min(resources["CPU"], resources.get("GPU", resources["CPU"])))
            # With more trials waiting they start out of order; with fewer, short ones all run on one worker.
            with environment({"TUNE_MAX_PENDING_TRIALS_PG": str(workers)}):
                yield Session(Path(folder) / "tune", workers)
        finally:
            ray.shutdown()
