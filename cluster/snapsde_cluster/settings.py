"""What keeps a Ray on one machine private and silent."""

import os
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

PRIVATE = {
    # By default Ray listens on the machine's outside address, where anyone who reaches it can run code.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
NETWORKED = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
"""Only for a node whose address its user has named."""
OBJECT_STORE_BYTES = 2**28
"""Configs, results and users' tables pass through it. What does not fit goes to disk."""
SHORT_FOLDER = "/tmp"
"""Ray's socket paths have a length limit that a user's TMPDIR can exceed."""
CREDENTIALS = (".mlflow", ".databrickscfg", ".netrc")
"""For a tracking server. A private HOME links to the user's own."""


def private_home(folder: Path) -> dict[str, str]:
    """The environment of a Ray that keeps all its files in `folder`."""
    # Without this file in its HOME, Ray probes the metadata addresses of cloud providers.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    for own in (Path.home() / name for name in CREDENTIALS if (Path.home() / name).exists()):
        (folder / own.name).symlink_to(own)
    aws = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}  # For checkpoints on S3.
    aws = {name: os.environ.get(name, str(Path.home() / ".aws" / file)) for name, file in aws.items()}
    return {**PRIVATE, **aws, "PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder), "RAY_TMPDIR": str(folder)}


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
