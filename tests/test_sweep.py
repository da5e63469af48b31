"""Sweeps through real Ray and real MLflow, run as a user would run them."""

import base64
import platform
import shutil
import urllib.error
import urllib.request
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest

import snapsde
import snapsde_sweeps
from conftest import ROOT, command, ornstein_uhlenbeck
from network import assert_loopback_only, traced
from snapsde.data.readers import to_table
from snapsde_sweeps import identity, rerun
from sweeping import free_port, running, runs, table

NAME = "appendix-c"
TWO_TRIALS = (NAME, "budget=quick", "grid.n=[1e3]", "trial.drift=cubic")
SEARCH = """
trial: {data: cells.csv, drift: k*(m - x), diffusion: s, method: sliced, start: first, steps: 90, batch: 64}
search: {method: optuna, trials: 8, space: {learning_rate: {low: 1e-4, high: 0.3, log: true}}}
stop: asha
workers: 1
"""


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
    client, found, _ = runs(swept, NAME)
    rows = table(swept, NAME).set_index("key")
    assert sorted(rows.method) == ["moments", "sliced"]
    assert sorted(run.data.tags["trial_key"] for run in found) == sorted(rows.index)
    for run in found:
        row, own = rows.loc[run.data.tags["trial_key"]], run.info.run_id
        assert (run.info.status, row.status) == ("FINISHED", "finished")
        assert (run.data.params["n"], run.data.params["method"]) == ("1000", row.method)
        assert run.data.metrics["drift_rel_ise"] == pytest.approx(row.drift_rel_ise)
        loss, value, error = (client.get_metric_history(own, name) for name in ("loss", "param/a1_x1", "error/a1_x1"))
        assert len({point.step for point in loss}) == len(loss) > 2
        assert [abs(point.value - 1) for point in value] == pytest.approx([point.value for point in error])
        model = snapsde.load(client.download_artifacts(own, "model"))
        assert model.params["a1_x1"] == pytest.approx(value[-1].value)
    assert (swept / "runs/appendix-c/figure-14.png").read_bytes().startswith(b"\x89PNG")
    assert (swept / "runs/appendix-c/figure-14.pdf").read_bytes().startswith(b"%PDF")


def test_the_parent_run_has_the_figures_and_each_run_says_where_it_came_from(swept):
    client, found, (parent,) = runs(swept, NAME)
    assert {"figure-14.png", "report.html", "trials.csv"} < {
        file.path for file in client.list_artifacts(parent.info.run_id)
    }
    for tags in (run.data.tags for run in found):
        assert (tags["mlflow.parentRunId"], tags["code"]) == (parent.info.run_id, identity.CODE)
        assert (tags["host"], tags["version.torch"]) == (platform.node(), version("torch"))
        assert tags["device"] in ("cpu", "cuda")


def test_a_trial_reruns_by_its_key_in_this_process_with_the_same_result(swept):
    for key in table(swept, NAME).key:
        said = []
        rerun.run(*rerun.in_store(key[:6], swept / "runs"), said.append)
        assert said[-1] == "Every score is the same as the recorded one."


def test_running_again_starts_no_ray(swept, tmp_path):
    before = table(swept, NAME)
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    done = command("sweep", *TWO_TRIALS, cwd=swept, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "0 of 2 trials to run" in done.stdout
    pd.testing.assert_frame_equal(table(swept, NAME), before)
    assert len(runs(swept, NAME)[1]) == 2


def test_a_grown_grid_needs_only_its_new_trials_and_changed_code_needs_them_all(swept, tmp_path):
    def listed(**extra):
        return command("sweep", *TWO_TRIALS, "grid.seed=[0,1]", "--dry-run", cwd=swept, **extra).stdout

    assert (said := listed()).count("  finished  ") == said.count("  pending  ") == 2
    shutil.copytree(ROOT / "core" / "snapsde", tmp_path / "snapsde")
    (changed := tmp_path / "snapsde/losses/sliced.py").write_text(changed.read_text().replace("2**17", "2**16"))
    assert (said := listed(PYTHONPATH=str(tmp_path))).count("  pending  ") == 4
    assert "2 have results from another version" in said


def test_the_ui_serves_the_runs_of_a_copied_folder_on_loopback_behind_a_password(swept, tmp_path):
    port, login = free_port(), {}
    shutil.copytree(swept / "runs", tmp_path / "runs")
    (result,) = tmp_path.glob(f"runs/.artifacts/*/{(run := runs(swept, NAME)[1][0].info.run_id)}/*/model/result.json")
    result.write_text("the copy")

    def get(path, **headers):
        try:
            request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", headers=login | headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code

    with running("ui", "--port", port, "--no-browser", cwd=tmp_path, before=traced(tmp_path / "network.log")) as server:
        said = server.stdout.readline()
        assert f"{port}/snapsde#/experiments/1/runs" in said
        secret, artifact = (
            said.partition("://")[2].partition("@")[0],
            f"get-artifact?path=model/result.json&run_uuid={run}",
        )
        for wrong in ({}, {"Authorization": f"Basic {base64.b64encode(secret[:-1].encode()).decode()}"}):
            paths = "", "snapsde", "graphql", artifact, f"api/2.0/mlflow/runs/get?run_id={run}"
            assert {get(path, **wrong) for path in paths} == {401}
        login["Authorization"] = f"Basic {base64.b64encode(secret.encode()).decode()}"
        assert "<title>MLflow" in get("")
        assert get(artifact) == "the copy"
        assert get("ajax-api/3.0/mlflow/assistant/config") == 404
        assert get("api/2.0/mlflow/experiments/get?experiment_id=1", Host="other.invalid") == 403
    assert_loopback_only(tmp_path / "network.log")


@pytest.mark.slow
def test_a_search_from_python_stops_poor_trials_early_and_goes_on_in_a_second_call(
    tmp_path, with_store, monkeypatch, capsys
):
    with_store(tmp_path / "runs")
    to_table(ornstein_uhlenbeck(300, 0)).to_csv(tmp_path / "cells.csv", index=False)
    (tmp_path / "own.yaml").write_text(SEARCH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_worker_niceness", "0")
    first, rows = (snapsde_sweeps.run("own.yaml", search={"trials": count}) for count in np.array([4, 8]))
    pd.testing.assert_frame_equal(first, rows[:4], check_like=True)
    said, scores = capsys.readouterr().out, [float(run.data.tags["rung.1"]) for run in runs(tmp_path)[1]][::-1]
    assert list(rows.stopped_at == 10) == [k > 0 and x > np.quantile(scores[:k], 1 / 3) for k, x in enumerate(scores)]
    assert (said.count("[4/4, "), [*rows.key]) == (2, [*table(tmp_path).key])
    stopped, whole = rows[rows.stopped_at.notna()], rows[rows.stopped_at.isna()]
    assert (list(rows.status), len(runs(tmp_path)[1])) == (["finished"] * 8, 8)
    assert {10, 30} >= set(stopped.stopped_at) != set()
    assert whole.held_out_energy.min() < stopped.held_out_energy.min()
    assert f"with learning_rate={whole.learning_rate[whole.held_out_energy.idxmin()]:g}." in said
    again = rerun.run(*rerun.in_store(stopped.key.iloc[0], tmp_path / "runs"), print)
    assert again.scores["held_out_energy"] == stopped.held_out_energy.iloc[0]
