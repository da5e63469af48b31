"""A Ray head on this machine that takes jobs and outlives the command that starts it."""

import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from snapsde_cluster.settings import OBJECT_STORE_BYTES, PRIVATE, SHORT_FOLDER, private_home

START_SECONDS = 120
STOP_SECONDS = 15
READY = "Ray runtime started"


class ClusterError(RuntimeError):
    """The message says what to do."""


@dataclass(frozen=True)
class Head:
    """`born` tells its process from a later one with the same id. Jobs run in `root`; `home` holds Ray's own files."""

    pid: int
    born: float
    port: int
    root: str
    home: str

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def shell_line(self) -> str:
        """Points `ray job` at this head. It names the token's file, so the token reaches no terminal or log."""
        names = {**PRIVATE, "RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN_PATH": f"{self.home}/token"}
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in names.items())
        return f'export {exports} PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"'


def _record() -> Path:
    """One for each machine, because a home folder may be shared."""
    return Path.home() / ".snapsde" / f"cluster-{socket.gethostname()}.json"


def _lock() -> FileLock:
    _record().parent.mkdir(mode=0o700, exist_ok=True)
    return FileLock(_record().with_suffix(".lock"))


def _recorded() -> Head | None:
    return Head(**json.loads(_record().read_text())) if _record().exists() else None


def running() -> Head:
    if (head := _recorded()) and head.process:
        return head
    raise ClusterError("No cluster is up. Start one with: snapsde cluster up")


def up() -> Head:
    """Starts a head whose jobs run in the current folder, unless it is already up."""
    with _lock():
        if (head := _recorded()) and head.process:
            if head.root != str(Path.cwd()):
                raise ClusterError(f"A cluster is already up for {head.root}. End it with: snapsde cluster down")
            return head
        _end(head)
        head = _launch()
        try:
            _record().write_text(json.dumps(asdict(head)))
            log, deadline = Path(head.home) / "head.log", time.monotonic() + START_SECONDS
            while READY not in log.read_text():
                if not head.process or time.monotonic() > deadline:
                    raise ClusterError(f"Ray did not start. Its last words:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
        except BaseException:
            _end(head)
            raise
        return head


def _launch() -> Head:
    home, scripts = Path(tempfile.mkdtemp(prefix="sde", dir=SHORT_FOLDER)), sysconfig.get_path("scripts")
    (home / "token").write_text(secrets.token_hex(32))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_ADDRESS", "RAY_AUTH"))}
    settings = {
        **private_home(home),
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "PATH": scripts + os.pathsep + os.environ.get("PATH", os.defpath),  # A job's `python` is ours.
        "PYTHONUNBUFFERED": "1",
        "SNAPSDE_USER_HOME": str(Path.home()),
        "SNAPSDE_CLUSTER_ROOT": str(Path.cwd()),
    }
    with ExitStack() as held:  # Ray's usual ports may be another cluster's.
        store, jobs, agent = (
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
        )
    options = [
        *("--head", "--block", "--disable-usage-stats", f"--object-store-memory={OBJECT_STORE_BYTES}"),
        *(f"--port={store}", "--dashboard-host=127.0.0.1", f"--dashboard-port={jobs}"),
        *(f"--dashboard-agent-listen-port={agent}", "--min-worker-port=0", "--max-worker-port=0"),
    ]
    with (home / "head.log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", "ray.scripts.scripts", "start", *options],
            env=inherited | settings,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return Head(process.pid, process.create_time(), jobs, str(Path.cwd()), str(home))


def down() -> bool:
    """Ends the head that `up` started, with its jobs, and no other process. Returns whether it was up."""
    with _lock():
        head = _recorded()
        was_up = bool(head and head.process)
        _end(head)
        return was_up


def _end(head: Head | None) -> None:
    if head is None:
        return
    if process := head.process:
        own = [process, *process.children(recursive=True)]
        process.terminate()
        psutil.wait_procs([process], STOP_SECONDS)
        for left in own:
            with suppress(psutil.NoSuchProcess):
                left.kill()
        psutil.wait_procs(own, 2)
    shutil.rmtree(head.home, ignore_errors=True)
    _record().unlink(missing_ok=True)
