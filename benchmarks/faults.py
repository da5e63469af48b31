"""Real trials on three local nodes, while workers, a node, the driver and the tracker are killed, and the disk fills.

Each result must be in the store exactly once, and equal an undisturbed run's. Only this command's own processes are
killed. The small disk needs Linux's mount namespaces.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from snapsde_cluster import nodes
from snapsde_dashboards.tracking import database, store
from snapsde_sweeps import identity, work
from snapsde_sweeps.study import load
from snapsde_sweeps.trial import Bench, Outcome, Trial

STUDY = """
name: faults
arms:
  Gauss-Newton: {{problem: drifting-brownian, n: 300}}
  Adam: {{problem: drifting-brownian, n: 300, method: sliced, start: first, steps: 100, batch: 128}}
  BFGS: {{problem: rough-wells, n: 15, snapshots: 8, particles: same, drift: linear, method: pairings}}
  line search: {{problem: wells, dim: 1, n: 300, growth: none}}
grid: {{arm: [Gauss-Newton, Adam, BFGS, line search], seed: {seeds}}}
checkpoint_seconds: 0.1
"""
ARMS = 4
LAST_FAULT = 0.7
"""As a share of the trials that have ended."""
OUTAGE_SECONDS = 3
BUSY = ".train"
"""In the title of a Ray worker that has a trial."""
NAMESPACE = ("unshare", "--map-root-user", "--mount")
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

Curve = list[tuple[int, float]]


class Rig:
    """The cluster, the tracking server and the sweep. Whatever dies is started again."""

    def __init__(self, root: Path) -> None:
        self.root, self.out, self.offer = root, root / "disk", nodes.Offer(1, 0, 2)
        with socket.create_server((nodes.LOOPBACK, 0)) as free:
            self.port = free.getsockname()[1]
        self.server: psutil.Popen | None = None
        self.job: psutil.Popen | None = None
        self.nodes: list[nodes.Node] = []
        self.sweeps = 0

    def start(self) -> None:
        store.client(self.out, create=True)
        self.serve()
        self.nodes.append(nodes.up(self.offer))
        self.nodes += [nodes.join(self.offer) for _ in range(2)]

    def serve(self) -> None:
        options = [f"--host={nodes.LOOPBACK}", f"--port={self.port}", "--workers=1"]
        options += [f"--backend-store-uri={store.store_uri(self.out)}", f"--artifacts-destination={self.out}/served"]
        settings = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
        self.server = psutil.Popen([sys.executable, "-m", "mlflow", "server", *options], env=settings, **QUIET)

    @property
    def uri(self) -> str:
        return f"http://{nodes.LOOPBACK}:{self.port}"

    def study(self, count: int) -> tuple[Trial, ...]:
        (path := self.root / "faults.yaml").write_text(STUDY.format(seeds=[*range(count // ARMS)]))
        self.job, self.trials = None, load(str(path)).trials
        return self.trials

    def done(self) -> bool:
        """Whether a sweep has ended well. If none is running and the server is up, it submits one."""
        if self.job and (status := self.job.poll()) in (None, 0):
            return status == 0
        with socket.socket() as probe:
            if probe.connect_ex((nodes.LOOPBACK, self.port)):
                return False
        sweep = ["env", f"MLFLOW_TRACKING_URI={self.uri}", "snapsde", "sweep", "faults.yaml", "out=disk"]
        script = f'{self.nodes[0].shell_line()}; exec ray job submit -- "$@" >>sweep.log 2>&1'
        self.job, self.sweeps = psutil.Popen(["sh", "-c", script, "sh", *sweep], **QUIET), self.sweeps + 1
        return False

    def ended(self) -> int:
        with suppress(OSError, ValueError):
            records = database.Database(self.out / "mlflow.db", "faults").records(brief=True)
            return sum(each.status == "finished" for each in records) + len([*self.out.glob("faults/.outbox/*.zip")])
        return 0

    def processes(self, title: str, among: list[nodes.Node]) -> Iterator[psutil.Process]:
        for root in filter(None, (node.process for node in among)):
            for process in root.children(recursive=True):
                with suppress(psutil.Error):
                    if title in " ".join(process.cmdline()) and not process.children():
                        yield process

    def kill_worker(self, rng: random.Random) -> bool:
        busy = [*self.processes(BUSY, self.nodes)]
        return bool(busy) and killed(rng.choice(busy))

    def kill_node(self, rng: random.Random) -> bool:
        if not (busy := [node for node in self.nodes[1:] if any(self.processes(BUSY, [node]))]):
            return False
        self.nodes.remove(node := rng.choice(busy))
        found = killed(node.process)
        self.nodes.append(nodes.join(self.offer))
        return found

    def kill_driver(self, rng: random.Random) -> bool:
        return any(self.processes(BUSY, self.nodes)) and any(
            map(killed, [*self.processes("snapsde sweep", self.nodes[:1])])
        )

    def kill_tracker(self, rng: random.Random) -> bool:
        if found := any(self.processes(BUSY, self.nodes)) and killed(self.server):
            time.sleep(OUTAGE_SECONDS)
            self.serve()
        return found

    def fill_disk(self, rng: random.Random) -> bool:
        if not any(self.processes(BUSY, self.nodes)):
            return False
        with suppress(OSError), (self.out / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(2**16))
        time.sleep(OUTAGE_SECONDS)
        (self.out / "filler").unlink()
        return True

    def close(self) -> None:
        killed(self.job), killed(self.server), nodes.down()


def killed(process: psutil.Process | None) -> bool:
    """With its descendants."""
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)] if process else []:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return bool(process)
    return False


def undisturbed(trial: Trial) -> tuple[Outcome, Curve]:
    losses: Curve = []
    with identity.threads(trial.threads):
        return work.run(trial, Bench(report=lambda at: losses.append((at.step, at.values["loss"])))), losses


def differences(rig: Rig, expected: dict[str, tuple[Outcome, Curve]]) -> Iterator[str]:
    os.environ["MLFLOW_TRACKING_URI"] = rig.uri
    study = store.Store(store.client(rig.out), "faults")
    records = study.records()
    if (counts := Counter(record.tags["trial_key"] for record in records)) != Counter([*expected]):
        yield f"The store has {counts.total()} runs of {len(counts)} trials, and should have {len(expected)}."
    for record in records:
        outcome, losses = expected[key := record.tags["trial_key"]]
        if record.status != "finished":
            yield f"{key} is {record.status}."
            continue
        history = sorted((at.step, at.value) for at in study.mlflow.get_metric_history(record.run, "loss"))
        found = {"curve": history, "model": Path(study.artifact(record.run, "model"), "model.safetensors").read_bytes()}
        true = {"curve": losses, "model": outcome.files["model/model.safetensors"]}
        true |= {name: float(value) for name, value in outcome.scores.items() if "/" not in name}
        found |= {name: record.scores.get(name) for name in true.keys() - found.keys()}
        yield from (f"{key} differs in its {name}." for name in true if repr(found[name]) != repr(true[name]))
    yield from (f"{path} is left over." for path in rig.out.glob("faults/.outbox/*"))


def disturbed(rig: Rig, faults: list[Callable[[random.Random], bool]], count: int, rng: random.Random) -> None:
    """Each fault comes a moment after a random number of trials have ended, so they all come on any machine."""
    rng.shuffle(faults)
    plan = [*zip(sorted(rng.uniform(0, LAST_FAULT * count) // 1 for _ in faults), faults, strict=True)]
    while not (done := rig.done()) or plan:
        if done:  # The trials were too few for the faults.
            rig.study(len(rig.trials) + 2 * ARMS)
        if rig.sweeps > 3 * len(faults):
            raise SystemExit(f"The sweep keeps failing:\n{(rig.root / 'sweep.log').read_text()[-3000:]}")
        time.sleep(rng.uniform(0.1, 0.5))
        if plan and (ended := rig.ended()) >= plan[0][0] and plan[0][1](rng):
            print(f"After {ended} trials: {plan.pop(0)[1].__name__.replace('_', ' ')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--workers", type=int, default=10, help="how many to kill")
    parser.add_argument("--others", type=int, default=2, help="how often to kill a node, the driver and the tracker")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.perf_counter()
    root, count = options.root.resolve(), options.trials // ARMS * ARMS
    os.chdir(root)
    os.environ.update(HOME=str(root))  # So its cluster is known to no other command.
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    (rig := Rig(root)).out.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={32 + count}m", "tmpfs", rig.out], check=True)
    try:
        with ThreadPoolExecutor(1) as aside:
            expected = aside.map(undisturbed, trials := rig.study(count))
            rig.start()
            faults = [rig.kill_worker] * options.workers + [
                rig.kill_node,
                rig.kill_driver,
                rig.kill_tracker,
            ] * options.others
            disturbed(rig, [*faults, rig.fill_disk], count, random.Random(options.seed))
            outcomes = [*expected, *map(undisturbed, more := [own for own in rig.trials if own not in trials])]
            wrong = [*differences(rig, {own.key: x for own, x in zip([*trials, *more], outcomes, strict=True)})]
    finally:
        rig.close()
    if wrong:
        raise SystemExit("\n".join(wrong))
    took = f"{rig.sweeps} sweeps and {time.perf_counter() - began:.0f} s"
    print(f"All {len(rig.trials)} results are in the store once, and equal an undisturbed run's. It took {took}.")


if __name__ == "__main__":
    if "--root" in sys.argv:
        main()
    else:
        with tempfile.TemporaryDirectory() as folder:
            raise SystemExit(subprocess.call([*NAMESPACE, sys.executable, *sys.argv, "--root", folder]))
