"""Ray nodes on this machine that outlive the command that starts them: a head that takes jobs, and those that join."""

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
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import quote

import psutil
from filelock import FileLock

from snapsde_cluster.settings import NETWORKED, OBJECT_STORE_BYTES, PRIVATE, SHORT_FOLDER, private_home

START_SECONDS = 120
STOP_SECONDS = 15
READY = "Ray runtime started"
LOOPBACK = "127.0.0.1"
SHORTEST_TOKEN = 32


class ClusterError(RuntimeError):
    """The message says what to do."""


@dataclass(frozen=True)
class Offer:
    """What a node offers trials. By default Ray finds each. `memory` is in GiB."""

    cpus: int | None = None
    gpus: int | None = None
    memory: float | None = None

    @property
    def options(self) -> list[str]:
        amounts = {"num-cpus": self.cpus, "num-gpus": self.gpus, "memory": self.memory and int(self.memory * 2**30)}
        return [f"--{name}={amount}" for name, amount in amounts.items() if amount is not None]


@dataclass(frozen=True)
class Node:
    """`born` tells its process from a later one with the same id. `home` holds Ray's own files, and the token.

    `head` is the address at which nodes join. Only a head has a port for `jobs`, which run in `root`.
    """

    pid: int
    born: float
    head: str
    jobs: int | None
    root: str
    home: str
    settings: str

    @property
    def address(self) -> str:
        return f"http://{LOOPBACK}:{self.jobs}"

    @property
    def token(self) -> Path:
        return Path(self.home, "token")

    @property
    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def shell_line(self) -> str:
        """Points `ray job` at this head. It names the token's file, so the token reaches no terminal or log."""
        names = {**PRIVATE, "RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN_PATH": str(self.token)}
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in names.items())
        return f'export {exports} PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"'


def _records() -> Path:
    """One folder for each machine, because a home folder may be shared, and for each name in $SNAPSDE_CLUSTER."""
    name = quote(f"{socket.gethostname()}-{os.environ.get('SNAPSDE_CLUSTER', '')}", safe="")
    (Path.home() / ".snapsde").mkdir(mode=0o700, exist_ok=True)
    (folder := Path.home() / ".snapsde" / f"nodes-{name}").mkdir(exist_ok=True)
    return folder


def _recorded() -> list[Node]:
    return [Node(**json.loads(path.read_text())) for path in _records().glob("*.json")]


def standing() -> Node | None:
    return next((node for node in _recorded() if node.jobs and node.process), None)


def running() -> Node:
    if head := standing():
        return head
    raise ClusterError("No cluster is up. Start one with: snapsde cluster up")


def up(offer: Offer, address: str | None = None, port: int | None = None, token_file: Path | None = None) -> Node:
    """Starts a head whose jobs run in the current folder, unless it is already up. Jobs come in on loopback only."""
    settings = repr((offer, address, port, token_file and str(token_file)))
    with FileLock(_records() / ".lock"):
        if head := standing():
            if (head.root, head.settings) != (str(Path.cwd()), settings):
                raise ClusterError(
                    f"A cluster is already up, for {head.root} or with other options. End it with: snapsde cluster down"
                )
            return head
        _end([node for node in _recorded() if not node.process])
        token, address = _token(token_file) if token_file else secrets.token_hex(32), _own(address)
        with ExitStack() as held:  # Ray's usual ports may be another cluster's.
            try:
                store, jobs, agent = (
                    held.enter_context(socket.create_server((host, wanted or 0))).getsockname()[1]
                    for host, wanted in ((address, port), (LOOPBACK, 0), (LOOPBACK, 0))
                )
            except OSError as error:
                raise ClusterError(f"Cannot listen on {address}:{port}: {error.strerror}.") from error
        options = ["--head", f"--port={store}", f"--dashboard-host={LOOPBACK}", f"--dashboard-port={jobs}"]
        options += [f"--dashboard-agent-listen-port={agent}", *offer.options]
        return _start(_ray_start(options, address), address, f"{address}:{store}", jobs, token, settings)


def join(offer: Offer, head: str | None = None, address: str | None = None, token_file: Path | None = None) -> Node:
    """Adds a node to the cluster at `head`, which by default is the one on this machine."""
    if head is None:
        head, token_file = (own := running()).head, own.token
    host, _, port = head.rpartition(":")
    if not (host and port.isdigit() and token_file):
        raise ClusterError("To join another machine's cluster, give its HOST:PORT and --token-file.")
    token = _token(token_file)
    try:
        with socket.create_connection((host, int(port)), timeout=10) as link:
            head, facing = f"{link.getpeername()[0]}:{port}", link.getsockname()[0]
    except (OSError, OverflowError) as error:
        raise ClusterError(f"Cannot reach a cluster at {head}: {error}.") from error
    if (address := _own(address or facing)) == LOOPBACK:
        command = ["-m", "snapsde_cluster.neighbour", head, json.dumps(asdict(offer))]
    else:
        command = _ray_start([f"--address={head}", "--dashboard-agent-listen-port=0", *offer.options], address)
    return _start(command, address, head, None, token, "")


def _own(address: str | None) -> str:
    """One of this machine's addresses, by number."""
    try:
        with socket.create_server((LOOPBACK if address is None else address, 0)) as probe:
            found = ip_address(probe.getsockname()[0])
    except OSError as error:
        raise ClusterError(f"{address} is not an address of this machine: {error.strerror}.") from error
    if found.is_unspecified:
        raise ClusterError("Give the one address at which the other nodes reach this machine.")
    return LOOPBACK if found.is_loopback else str(found)


def _token(path: Path) -> str:
    if len(token := path.expanduser().read_text().strip()) < SHORTEST_TOKEN:
        raise ClusterError(f"The token in {path} must have at least {SHORTEST_TOKEN} characters.")
    return token


def _ray_start(options: Sequence[str], address: str) -> list[str]:
    common = ["--block", "--disable-usage-stats", "--min-worker-port=0", "--max-worker-port=0"]
    common += [f"--object-store-memory={OBJECT_STORE_BYTES}", *[f"--node-ip-address={address}"] * (address != LOOPBACK)]
    return ["-m", "ray.scripts.scripts", "start", *common, *options]


def _start(command: Sequence[str], address: str, head: str, jobs: int | None, token: str, settings: str) -> Node:
    home, scripts = Path(tempfile.mkdtemp(prefix="sde", dir=SHORT_FOLDER)), sysconfig.get_path("scripts")
    (home / "token").write_text(token)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_ADDRESS", "RAY_AUTH"))}
    own = {
        **private_home(home),
        **({} if address == LOOPBACK else NETWORKED),
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS),
        "PATH": scripts + os.pathsep + os.environ.get("PATH", os.defpath),  # A job's `python` is ours.
        "PYTHONUNBUFFERED": "1",
        "SNAPSDE_USER_HOME": str(Path.home()),
        "SNAPSDE_CLUSTER_ROOT": str(Path.cwd()),
    }
    with (log := home / "node.log").open("w") as file:
        process = psutil.Popen(
            [sys.executable, *command, *[f"--temp-dir={home}/ray"] * (address != LOOPBACK)],
            env=inherited | own,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    node = Node(process.pid, process.create_time(), head, jobs, str(Path.cwd()), str(home), settings)
    try:
        (draft := _records() / f"{home.name}.draft").write_text(json.dumps(asdict(node)))
        draft.replace(draft.with_suffix(".json"))
        deadline = time.monotonic() + START_SECONDS
        while READY not in (said := log.read_text()):
            if "AuthenticationError" in said or "Unauthenticated" in said:
                raise ClusterError(f"The cluster at {head} refuses this token.")
            if not node.process or time.monotonic() > deadline:
                raise ClusterError(f"Ray did not start. Its last words:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)
    except BaseException:
        _end([node])
        raise
    return node


def stay(node: Node) -> None:
    """Waits until the node ends, or ends it at an interrupt: for a scheduler that wants a process to watch."""
    try:
        while node.process:
            time.sleep(0.5)
    finally:
        _end([node])


def down() -> bool:
    """Ends the nodes that `up` and `join` started here, with their jobs, and no other process. Says if any was up."""
    with FileLock(_records() / ".lock"):
        nodes = _recorded()
        was_up = any(node.process for node in nodes)
        _end(nodes)
        return was_up


def _end(nodes: Sequence[Node]) -> None:
    """A node's processes are known by its private home, which finds those too that have lost their parent."""
    homes, roots = {node.home for node in nodes}, [process for node in nodes if (process := node.process)]
    own = [child for root in roots for child in root.children(recursive=True)]
    own += [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("RAY_TMPDIR") in homes
    ]
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            root.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    while any(node.process for node in nodes) and time.monotonic() < deadline:
        time.sleep(0.1)
    for left in {*roots, *own} - {psutil.Process()}:
        with suppress(psutil.NoSuchProcess):
            left.kill()
    psutil.wait_procs(own, 2)
    for node in nodes:
        shutil.rmtree(node.home, ignore_errors=True)
        (_records() / f"{Path(node.home).name}.json").unlink(missing_ok=True)
