"""Sweeps through real Ray and real MLflow, run as a user would run them."""

import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient

import snapsde
from conftest import command, user_environment
from network import assert_loopback_only, traced
from snapsde_sweeps import study, trial

TWO_TRIALS = ("appendix-c", "budget=quick", "grid.n=[1e3]", "trial.drift=cubic")


def runs(folder):
    client = MlflowClient(f"sqlite:///{folder}/runs/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("appendix-c").experiment_id])
    return client, found


def table(folder):
    return pd.read_csv(folder / "runs" / "appendix-c" / "trials.csv", dtype={"key": str})


@contextmanager
def running(*arguments, cwd, before=()):
    process = psutil.Popen(
        [*before, sys.executable, "-u", "-m", "snapsde_cli", *map(str, arguments)],
        cwd=cwd,
        env=user_environment(),
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for own in [*process.children(recursive=True), process]:
                own.terminate()
        process.communicate(timeout=60)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a sweep")
    done = command("sweep", *TWO_TRIALS, cwd=folder, before=traced(folder / "network.log"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "left]" in done.stdout
    assert "quick budget: means over seeds" in done.stdout
    return folder


def test_a_sweep_listens_and_connects_on_loopback_only(swept):
    assert_loopback_only(swept / "network.log")


def test_each_trial_is_a_run_with_its_config_curves_scores_and_model(swept):
    client, found = runs(swept)
    rows = table(swept).set_index("key")
    assert sorted(rows.method) == ["moments", "sliced"]
    assert sorted(run.data.tags["trial_key"] for run in found) == sorted(rows.index)
    for run in found:
        row, identity = rows.loc[run.data.tags["trial_key"]], run.info.run_id
        assert (run.info.status, row.status) == ("FINISHED", "finished")
        assert (run.data.params["n"], run.data.params["method"]) == ("1000", row.method)
        assert run.data.metrics["drift_rel_ise"] == pytest.approx(row.drift_rel_ise)
        loss, value, error = (
            client.get_metric_history(identity, name) for name in ("loss", "param/a1_x1", "error/a1_x1")
        )
        assert len({point.step for point in loss}) == len(loss) > 2
        assert [abs(point.value - 1) for point in value] == pytest.approx([point.value for point in error])
        model = snapsde.load(client.download_artifacts(identity, "model"))
        assert model.params["a1_x1"] == pytest.approx(value[-1].value)
    assert (swept / "runs/appendix-c/figure-14.png").read_bytes().startswith(b"\x89PNG")
    assert (swept / "runs/appendix-c/figure-14.pdf").read_bytes().startswith(b"%PDF")


def test_ray_gives_the_same_numbers_as_a_plain_call(swept):
    first = study.load(TWO_TRIALS[0], TWO_TRIALS[1:]).trials[0]
    expected = table(swept).set_index("key").drift_rel_ise[first.key]
    assert trial.run(first).scores["drift_rel_ise"] == pytest.approx(expected, rel=0.01)


def test_running_again_runs_nothing(swept):
    before = table(swept)
    done = command("sweep", *TWO_TRIALS, cwd=swept)
    assert done.returncode == 0
    assert "0 of 2 trials to run" in done.stdout
    pd.testing.assert_frame_equal(table(swept), before)
    assert len(runs(swept)[1]) == 2


def test_the_ui_serves_the_runs_on_loopback_with_the_assistant_off(swept, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def get(path, **headers):
        try:
            request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", headers=headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code

    with running("ui", "--port", port, "--no-browser", cwd=swept, before=traced(tmp_path / "network.log")) as server:
        assert f"{port}/#/experiments/1/runs" in server.stdout.readline()
        assert "<title>MLflow" in get("")
        assert '"format": 1' in get(f"get-artifact?path=model/result.json&run_uuid={runs(swept)[1][0].info.run_id}")
        assert get("ajax-api/3.0/mlflow/assistant/config") == 404
        assert get("api/2.0/mlflow/experiments/get?experiment_id=1", Host="other.invalid") == 403
    assert_loopback_only(tmp_path / "network.log")


def test_a_failed_trial_stops_no_other(tmp_path):
    grid = "grid.drift=['x1/0; x2', cubic]"
    done = command("sweep", "appendix-c", "budget=quick", "trial.n=1e3", "trial.method=moments", grid, cwd=tmp_path)
    assert done.returncode == 1
    assert list(table(tmp_path).status) == ["failed", "finished"]
    assert "not finite" in table(tmp_path).error[0]
    assert sorted(run.info.status for run in runs(tmp_path)[1]) == ["FAILED", "FINISHED"]


def test_a_killed_worker_fails_its_trial_and_the_next_run_completes_it(tmp_path):
    one = (*TWO_TRIALS, "trial.method=sliced", "grid.seed=[0,1]", "trial.steps=600")
    with running("sweep", *one, cwd=tmp_path) as sweep:
        deadline = time.monotonic() + 120
        while not (busy := [child for child in sweep.children(recursive=True) if is_training(child)]):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        busy[0].kill()
        assert sweep.wait(200) == 1
    assert sorted(table(tmp_path).status) == ["failed", "finished"]
    done = command("sweep", *one, cwd=tmp_path)
    assert done.returncode == 0
    assert "1 of 2 trials to run" in done.stdout
    assert [run.info.status for run in runs(tmp_path)[1]] == ["FINISHED"] * 2


def is_training(process):
    with suppress(psutil.Error):
        return "Func.train" in " ".join(process.cmdline())


def test_an_interrupt_keeps_finished_trials_and_leaves_no_process(tmp_path):
    with running("sweep", *TWO_TRIALS, "trial.steps=1e6", cwd=tmp_path) as sweep:
        assert any("[1/2" in line for line in sweep.stdout)
        started = sweep.children(recursive=True)
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(60) == 130
    alive = psutil.wait_procs(started, timeout=20)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert list(table(tmp_path).status) == ["finished", "pending"]
    assert "RUNNING" not in [run.info.status for run in runs(tmp_path)[1]]
