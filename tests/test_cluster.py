"""Jobs on a real cluster of three nodes, with logical GPUs. The head runs no trial."""

import shlex
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import snapsde
from conftest import ROOT, command, ornstein_uhlenbeck, user_environment
from network import assert_loopback_only, traced
from snapsde.data.readers import to_table
from sweeping import STEPS, assert_finished_once, assert_none_left, own_study, running, runs, until, waiting

APART = ("unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none "$GATE/runs" && exec "$@"', "sh")
"""A node started so cannot see the driver's folder."""


def can(*prefix):
    return bool(shutil.which(prefix[0])) and not subprocess.run([*prefix, "true"], capture_output=True).returncode


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, with_store):
    home = tmp_path_factory.mktemp("home")
    with_store(home / "runs")
    here, apart = {"cwd": ROOT, "HOME": str(home), "GATE": str(home)}, APART * can(*APART[:3])
    with ExitStack() as stack:
        head = stack.enter_context(
            running("cluster", "up", "--cpus=0", "--block", before=traced(home / "0.log"), **here)
        )
        said = head.stdout.readline()
        assert "A cluster is up" in said, said + head.stdout.read()
        join = ("cluster", "join", "--cpus=2", "--gpus=2", "--memory=4", "--block")
        nodes = [
            stack.enter_context(running(*join, before=(*traced(home / f"{i}.log"), *apart), **here)) for i in (1, 2)
        ]
        assert all("A node has joined" in node.stdout.readline() for node in nodes)

        def job(*arguments):
            script = f'eval "$({shlex.quote(sys.executable)} -m snapsde_cli cluster env)" && ray job "$@"'
            done = subprocess.run(
                ["sh", "-c", script, "sh", *map(str, arguments)],
                cwd=ROOT,
                env=user_environment(HOME=str(home)),
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        yield SimpleNamespace(home=home, here=here, nodes=nodes, job=job, address=said.split()[5].rstrip(","))


def test_the_cluster_wants_its_token(cluster):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{cluster.address}/api/jobs/")


@pytest.mark.slow
def test_trials_see_their_own_gpu_and_outlive_a_lost_node_and_a_stopped_job(cluster):
    home, own = cluster.home, own_study(cluster.home)
    sweep = (
        "--",
        "snapsde",
        "sweep",
        own,
        "grid.seed=[0,1,2]",
        "resources.gpus=1",
        "out=~/runs",
        "storage_path=~/saved",
    )
    (home / "shut").touch()
    cluster.job("submit", "--no-wait", "--submission-id=first", *sweep)
    workers = waiting(home, 3)
    until(lambda: sum("node" in run.data.tags for run in runs(home)[1]) == 3)
    places = {(run.data.tags["node"], run.data.tags["gpus"]) for run in runs(home)[1]}
    assert (len(places), len(dict(places)), {gpus for _, gpus in places}) == (3, 2, {"0", "1"})

    busier = max(cluster.nodes, key=lambda node: len({*node.children(recursive=True)} & {*workers}))
    for process in busier.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    waiting(home)
    cluster.job("stop", "first")
    assert [run.info.status for kind in runs(home)[1:] for run in kind] == ["KILLED"] * 4
    (home / "shut").unlink()
    assert "[3/3" in cluster.job("submit", *sweep)
    assert_finished_once(home)
    assert len((home / "steps").read_text()) == 3 * STEPS + 4  # Only a step at the gate is redone.


def test_the_dimension_job_streams_progress_and_leaves_its_results_in_the_users_home(cluster):
    overrides = ("budget=quick", "grid.dim=[2]", "grid.method=[moments]", "workers=1", "out=~/runs")
    overrides += ("trial.device=cpu",)
    assert "[2/2" in cluster.job("submit", "--", "python", "sweeps/dim_scaling.py", *overrides)
    trials = pd.read_csv(cluster.home / "runs/dim-scaling/trials.csv")
    assert list(trials.status) == ["finished"] * 2
    assert trials.drift_rel_l2_mean.max() < 0.2


@pytest.mark.slow
def test_a_trial_that_cannot_see_its_gpu_fails_with_that_reason(cluster):
    sweep = "snapsde sweep calibration budget=quick 'grid.arm=[bistable]' 'out=~/runs' || true"
    assert "Ray gave this trial a GPU, and PyTorch finds no GPU" in " ".join(
        cluster.job("submit", "--", "sh", "-c", sweep).split()
    )


def test_validate_shares_its_fits_among_the_cluster_that_is_up(cluster, tmp_path):
    to_table(data := ornstein_uhlenbeck(200, 0, (0, 0.3, 0.6, 1))).to_csv(tmp_path / "cells.csv", index=False)
    arguments = "validate", tmp_path / "cells.csv", "--drift=linear", "--cluster", "--out", tmp_path / "out"
    done = command(*arguments, before=traced(tmp_path / "network.log"), **cluster.here)
    assert str(snapsde.validate(data, snapsde.SDE("linear"))) in done.stdout, done.stdout + done.stderr
    assert_loopback_only(tmp_path / "network.log")


def test_a_private_home_keeps_the_users_credentials_and_packages(tmp_path):
    home, private = tmp_path / "home", tmp_path / "private"
    (home / ".mlflow").mkdir(parents=True), private.mkdir()
    (home / ".mlflow" / "credentials").write_text(
        "[mlflow]\nmlflow_tracking_username = ada\nmlflow_tracking_password = x"
    )
    inner = "import site, snapsde_dashboards.tracking, mlflow.utils.credentials as c; "
    inner += "print(site.getuserbase(), c.read_mlflow_creds().username)"
    outer = (
        "import os, pathlib, subprocess, sys; from snapsde_cluster.settings import private_home; "
        "subprocess.run([sys.executable, '-c', sys.argv[2]], env=os.environ | private_home(pathlib.Path(sys.argv[1])))"
    )
    done = subprocess.run(
        [sys.executable, "-c", outer, private, inner],
        env=user_environment(HOME=str(home)),
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [str(home / ".local"), "ada"], done.stderr


def test_down_leaves_nothing_and_all_was_on_loopback(cluster):
    assert "The cluster is down" in command("cluster", "down", **cluster.here).stdout
    assert_none_left(cluster.home)
    done = command("cluster", "env", **cluster.here)
    assert (done.returncode, done.stdout) == (1, "")
    assert "snapsde cluster up" in done.stderr
    for i in range(3):
        assert_loopback_only(cluster.home / f"{i}.log")
