"""A private Ray on this machine: loopback only, behind a token, silent, and gone when its work is done."""

import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SETTINGS = {
    # By default Ray listens on the machine's outside address, where anyone who reaches it can run code.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # MLflow is the record and the driver handles interrupts, so Tune prints nothing, keeps no logs and has no handler.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
    "TUNE_WARN_THRESHOLD_S": "60",
}
OBJECT_STORE_BYTES = 2**28
"""Only configs and results pass through it."""

_TOKEN = secrets.token_hex(32)
"""One for the life of the process, because Ray keeps the first that it reads."""


@dataclass(frozen=True)
class Cluster:
    """`scratch` is a folder that lasts as long as the cluster. `workers` is how many trials can run at once."""

    scratch: Path
    workers: int


@contextmanager
def private_ray() -> Iterator[Cluster]:
    """Starts a Ray of our own, whatever others are running, and ends only that one. Ray must not be imported before."""
    if getattr(sys.modules.get("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False):
        raise RuntimeError("Ray is already imported, and set to listen on the network. Run the sweep first.")
    # Ray's socket paths have a length limit that a user's TMPDIR can exceed.
    with tempfile.TemporaryDirectory(prefix="sde", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file in its HOME, Ray probes the metadata addresses of cloud providers.
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        with _environment({**SETTINGS, "HOME": folder, "RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": _TOKEN}):
            import ray

            terminate = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                )
                signal.signal(signal.SIGTERM, terminate)  # Ray puts in a handler of its own.
                resources = ray.cluster_resources()
                workers = int(min(resources["CPU"], resources.get("GPU", resources["CPU"])))
                # With more trials waiting they start out of order; with fewer, short ones all run on one worker.
                with _environment({"TUNE_MAX_PENDING_TRIALS_PG": str(workers)}):
                    yield Cluster(Path(folder) / "tune", workers)
            finally:
                ray.shutdown()


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
