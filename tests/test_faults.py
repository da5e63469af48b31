"""Whatever dies, every trial ends up finished once. Real processes, real Ray, a real MLflow server and an S3 server."""

import os
import shutil
import signal
import subprocess
import sys

import boto3
import psutil
import pytest

from conftest import ROOT, command, user_environment
from rig import STRETCH
from snapsde_sweeps import rerun, study
from sweeping import (
    STEPS,
    assert_finished_once,
    assert_none_left,
    free_port,
    listening,
    own_study,
    running,
    runs,
    table,
    until,
    waiting,
)

QUIET = ("sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh")
IN_THE_SECOND = f"(gate / 'steps').stat().st_size > {STEPS + STRETCH}"


@pytest.fixture
def own(tmp_path, with_store):
    with_store(tmp_path / "runs")
    (tmp_path / "shut").touch()
    yield own_study(tmp_path)
    (tmp_path / "shut").unlink(missing_ok=True)


@pytest.mark.slow
def test_a_trial_outlives_its_worker_an_interrupt_and_its_driver_with_the_same_numbers(own, tmp_path, monkeypatch):
    here = {"cwd": tmp_path, "GATE": str(tmp_path)}
    with running("sweep", own, **here) as sweep:
        waiting(tmp_path)[0].kill()
        waiting(tmp_path)
        twin, status = command("sweep", own, **here), command("status", **here)
        assert (twin.returncode, "already running" in twin.stderr) == (2, True)
        assert "1 running" in status.stdout
        assert " left." in status.stdout
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(60) == 130
    assert_none_left(tmp_path)
    assert list(table(tmp_path).status) == ["pending"]
    assert [run.info.status for kind in runs(tmp_path)[1:] for run in kind] == ["KILLED"] * 2

    with running("sweep", own, **here) as sweep:
        waiting(tmp_path)
        sweep.kill()
    assert_none_left(tmp_path)
    assert "0 running, 0 failed, 1 pending of 1. Not running" in command("status", "own", **here).stdout

    done = command("sweep", own, **here)  # The last stretch ends before the gate.
    assert done.returncode == 0, done.stdout + done.stderr
    assert 3 * STRETCH < STEPS == len((tmp_path / "steps").read_text()) - 3  # Only the step at the gate is redone.
    assert_finished_once(tmp_path)
    assert_none_left(tmp_path)

    (tmp_path / "shut").unlink()
    monkeypatch.setenv("GATE", str(tmp_path / "study"))
    unbroken = rerun.run(study.load(str(own)).trials[0], None, print)
    assert unbroken.scores == {name: table(tmp_path)[name][0] for name in unbroken.scores}


def test_bad_trials_are_recorded_with_their_causes_and_stop_no_other(own, tmp_path):
    """With HOARD=1, the first has no limit of its own: Ray may use only 4 GiB more than is in use, and kills it."""
    memory, limit = psutil.virtual_memory(), {}
    if roomy := "HOARD" in os.environ:
        limit["RAY_memory_usage_threshold"] = str(1 - (memory.available - 4 * 2**30) / memory.total)
    causes = {
        "Hoarding": "ran out of memory" + (" with a node to itself" if roomy else ", at a peak of 1."),
        "Stuck": "TimeoutError: It was ended after",
        "Dying": "worker died",
        "Raising": "ArithmeticError: <b>no</b> good",
        "Diverging": "diverged",
        "Greedy": "MemoryError: It ran out of memory, at a peak",
        "Sorted": None,
    }
    limits = {"Hoarding": {} if roomy else {"memory_limit": 1}, "Stuck": {"timeout_seconds": 1}}
    arms = {name: {"loss": f"mine:{name}", **limits.get(name, {})} for name in causes}
    own.write_text(own.read_text().replace('loss: "mine:Gated", ', ""))
    done = command("sweep", own, f"arms={arms}", f"grid.arm={[*arms]}", cwd=tmp_path, GATE=str(tmp_path), **limit)
    assert done.returncode == 1, done.stdout + done.stderr
    assert list(table(tmp_path).status) == ["failed"] * 6 + ["finished"]
    assert all(cause in error for cause, error in zip(causes.values(), table(tmp_path).error[:6], strict=False))
    _, trials, parents = runs(tmp_path)
    assert sorted(run.info.status for run in (*trials, *parents)) == ["FAILED"] * 7 + ["FINISHED"]
    page = (tmp_path / "runs/own/report.html").read_text()
    assert "raise ArithmeticError(&#34;&lt;b&gt;no" in page
    assert "<b>no" not in page
    assert_none_left(tmp_path)


def saved(s3):
    return [entry for entry in s3.list_objects_v2(Bucket="lab")["Contents"] if entry["Size"]]


@pytest.mark.slow
def test_trials_go_on_while_the_tracking_server_is_down_and_checkpoint_to_s3(own, tmp_path):
    port, s3_port = free_port(), free_port()
    uri, endpoint = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{s3_port}"
    silent = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    silent |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    serve = (
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///runs/mlflow.db",
    )
    serve += ("--uvicorn-opts=--no-access-log",)
    here = {"cwd": tmp_path, "GATE": str(tmp_path), "MLFLOW_TRACKING_URI": uri, **keys}
    storage = f"storage_path=s3://lab/saved?endpoint_override={endpoint}&region=us-east-1"

    with running("-H", "127.0.0.1", "-p", s3_port, module="moto.server", cwd=tmp_path, before=QUIET):
        with running(*serve, module="mlflow", cwd=tmp_path, **silent) as server:
            until(lambda: listening(port) and listening(s3_port))
            s3 = boto3.client(
                "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b"
            )
            s3.create_bucket(Bucket="lab")
            with running("sweep", own, "grid.seed=[0,1]", "workers=1", storage, **here) as sweep:
                worker = waiting(tmp_path)[0]
                assert len(saved(s3)) == 1
                twin = command("sweep", own, "out=elsewhere", **here)
                assert (twin.returncode, "already running" in twin.stderr) == (2, True)
                for process in [*server.children(recursive=True), server, worker]:
                    process.kill()
                (tmp_path / "shut").unlink()
                until(lambda: set(table(tmp_path).status) == {"finished"})
                assert len(list(tmp_path.glob("runs/own/.outbox/*.zip"))) == 2
                with running(*serve, module="mlflow", cwd=tmp_path, **silent):
                    assert sweep.wait(120) == 0
                    assert "MLflow is not taking records" in sweep.stdout.read()
                    assert_finished_once(tmp_path, uri)
                    assert command("report", "own", "--out", "other", **here).returncode == 0
        assert not saved(s3)
    assert len((tmp_path / "steps").read_text()) == 2 * STEPS + 1
    assert "2 finished" in (tmp_path / "other/own/report.html").read_text()
    assert_none_left(tmp_path)


FILLING = """
set -eu
mount -t tmpfs -o size=16m tmpfs runs
"$@" 'grid.seed=[0,1]' workers=1 >first.log 2>&1 &
until [ -e filled ]; do [ ! -e fill ] || { cat /dev/zero >runs/filler || touch filled; }; sleep 0.1; done
status=0; wait $! || status=$?
echo $status >first.status
mount -o remount,ro runs
"$@" >second.log 2>&1 || echo $? >second.status
mount -o remount,rw runs
rm runs/filler
"$@" 'grid.seed=[0,1]' >third.log
cp -r runs kept
"""


@pytest.mark.slow
def test_a_full_disk_and_an_unwritable_one_give_clear_errors_and_lose_no_finished_trial(own, tmp_path):
    private = ("unshare", "--map-root-user", "--mount")
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("there are no mount namespaces, in which to make a small disk")
    (module := own.with_name("mine.py")).write_text(module.read_text().replace("self.calls > STRETCH", IN_THE_SECOND))
    with running("sweep", own, cwd=tmp_path, before=(*private, "sh", "-c", FILLING, "sh"), GATE=str(tmp_path)) as shell:
        waiting(tmp_path)
        (tmp_path / "fill").touch()
        until((tmp_path / "filled").exists)
        (tmp_path / "shut").unlink()
        assert shell.wait(200) == 0, shell.stdout.read()
    said = {path.name: path.read_text() for path in tmp_path.glob("*.[ls]*[gs]")}
    assert (said["first.status"], said["second.status"]) == ("1\n", "2\n")
    assert "Error: No space left on device" in said["first.log"]
    assert "Error: Cannot write to" in said["second.log"]
    assert "Traceback" not in said["first.log"] + said["second.log"]
    assert "1 of 2 trials to run" in said["third.log"]
    shutil.rmtree(tmp_path / "runs")
    (tmp_path / "kept").rename(tmp_path / "runs")
    assert_finished_once(tmp_path)
    assert_none_left(tmp_path)


@pytest.mark.slow
def test_a_short_run_of_the_benchmark_of_faults_loses_and_changes_nothing(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("there are no mount namespaces, in which to make a small disk")
    script = [sys.executable, ROOT / "benchmarks/faults.py", "--trials=16", "--workers=1", "--others=1"]
    done = subprocess.run(script, env=user_environment(GATE=str(tmp_path)), capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout.count("After ")) == (0, 5), done.stdout + done.stderr
    assert_none_left(tmp_path)


@pytest.mark.slow
def test_a_request_that_no_node_can_meet_is_refused(own, tmp_path):
    done = command("sweep", own, "resources.memory=1e5", cwd=tmp_path, GATE=str(tmp_path))
    assert done.returncode == 2
    assert "1e+05 GiB of memory, and no node has that" in done.stderr
    assert "RUNNING" not in [run.info.status for run in runs(tmp_path)[2]]
    assert_none_left(tmp_path)
