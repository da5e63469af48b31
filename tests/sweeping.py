"""Running sweeps as a user would, and checking what they leave."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pandas as pd
import psutil
from mlflow import MlflowClient
from mlflow.entities import ViewType

from conftest import ROOT, user_environment

STEPS = 90
STUDY = f"""
modules: [mine.py]
trial: {{problem: "mine:Relaxing", n: 200, method: sliced, loss: "mine:Gated", start: first, steps: {STEPS}, batch: 64}}
grid: {{seed: [0]}}
checkpoint_seconds: 0
"""


def own_study(folder):
    """The study `own`, which waits at the folder's gate. Its module is nowhere on Python's path."""
    (folder / "study").mkdir()
    shutil.copy(ROOT / "tests" / "rig.py", folder / "study" / "mine.py")
    (path := folder / "study" / "own.yaml").write_text(STUDY)
    return path


@contextmanager
def running(*arguments, cwd, before=(), module="snapsde_cli", **extra):
    process = psutil.Popen(
        [*before, sys.executable, "-u", "-m", module, *map(str, arguments)],
        cwd=cwd,
        env=user_environment(**extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for own in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    own.terminate()
        process.communicate(timeout=60)


def until(found, seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def waiting(gate, count=1):
    """The next workers to stop at the gate."""
    marks = until(lambda: len(found := list(gate.glob("waiting-*"))) >= count and found)
    for mark in marks:
        mark.unlink()
    return [psutil.Process(int(mark.name.partition("-")[2])) for mark in marks]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def runs(folder, name="own", uri=None):
    """The client, the trials' runs and the parents, deleted ones too."""
    client = MlflowClient(uri or f"sqlite:///{folder}/runs/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name(name).experiment_id], run_view_type=ViewType.ALL)
    return client, *([run for run in found if ("trial_key" in run.data.tags) == kind] for kind in (True, False))


def table(folder, name="own"):
    return pd.read_csv(folder / "runs" / name / "trials.csv", dtype={"key": str})


def assert_none_left(folder):
    """Of the processes that were given this gate."""

    def left():
        return [
            each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("GATE") == str(folder)
        ]

    until(lambda: not left(), 90)  # After a kill, Ray's agent can spend 60 s closing a connection.


def assert_finished_once(folder, uri=None):
    client, trials, parents = runs(folder, uri=uri)
    assert set(table(folder).status) == {"finished"}
    assert sorted(run.data.tags["trial_key"] for run in trials) == sorted(table(folder).key)
    assert [run.info.status for run in (*trials, *parents)] == ["FINISHED"] * (len(trials) + 1)
    for run in trials:
        steps = {
            name: sorted(p.step for p in client.get_metric_history(run.info.run_id, name)) for name in run.data.metrics
        }
        assert steps["loss"] == steps["param/k"] == list(range(1, STEPS + 1))
        assert steps["drift_rel_ise"] == list(range(1, STEPS + 2))
        assert steps["seconds"] == [0]
    assert not [*(folder / "runs/own").glob(".outbox/*"), *(folder / "runs/own").glob(".checkpoints/*")]
