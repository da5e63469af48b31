"""The job command, on a real cluster."""

import shlex
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from conftest import ROOT, command, user_environment
from network import assert_loopback_only, traced

SESSION = """
set -eu
snapsde() {{ {python} -m snapsde_cli "$@"; }}
trap 'snapsde cluster down' EXIT
snapsde cluster up
snapsde cluster up
eval "$(snapsde cluster env)"
{python} -c '
import os, urllib.request as web
try:
    web.build_opener(web.ProxyHandler({{}})).open(os.environ["RAY_ADDRESS"] + "/api/jobs/")
except OSError as error:
    print("Without the token:", error)
'
ray job submit -- python sweeps/dim_scaling.py budget=quick grid.dim=[2] grid.method=[moments] 'out=~/my-runs'
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    script = SESSION.format(python=shlex.quote(sys.executable))
    done = subprocess.run(
        [*traced(home / "network.log"), "sh", "-c", script],
        cwd=ROOT,
        env=user_environment(HOME=str(home)),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (home / "output").write_text(done.stdout)
    return home


def test_the_job_streams_progress_and_leaves_its_results_in_the_users_home(home):
    assert "[2/2" in (home / "output").read_text()
    trials = pd.read_csv(home / "my-runs/dim-scaling/trials.csv")
    assert list(trials.status) == ["finished"] * 2
    assert trials.drift_rel_l2_mean.max() < 0.2


def test_the_cluster_is_on_loopback_and_wants_its_token(home):
    assert "Without the token: HTTP Error 401" in (home / "output").read_text()
    assert_loopback_only(home / "network.log")


def test_down_leaves_nothing(home):
    assert "The cluster is down" in (home / "output").read_text()
    environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
    assert not [found for found in environments if found.get("SNAPSDE_USER_HOME") == str(home)]
    done = command("cluster", "env", cwd=home, HOME=str(home))
    assert (done.returncode, done.stdout) == (1, "")
    assert "snapsde cluster up" in done.stderr
