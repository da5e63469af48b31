"""Work that the command shares among copies of its process."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from conftest import command, user_environment
from snapsde.data.readers import to_table
from snapsde.problems import problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
OPENING = "import os, time, pytest; from snapsde import InputError; from snapsde._accel.processes import Forks\n"


def started(program):
    return subprocess.Popen([sys.executable, "-c", OPENING + program], env=user_environment(), stdout=subprocess.PIPE)


def test_results_keep_their_order_and_failures_reach_the_caller():
    program = """
def job(k):
    time.sleep(0.1 * (k == 0))
    return lambda pid=os.getpid(): (k, pid)
def refused(k):
    raise InputError("Not this.")
numbers, places = zip(*(each() for each in Forks(2).map(job, range(5))))
assert numbers == (0, 1, 2, 3, 4) and len({*places} - {os.getpid()}) == 2
with pytest.raises(InputError, match="Not this"):
    [*Forks(2).map(refused, range(3))]
with pytest.raises(OSError, match="worker process was lost"):
    [*Forks(2).map(lambda k: os.kill(os.getpid(), 9) if k else time.sleep(60), range(2))]
with pytest.raises(ChildProcessError):
    os.wait()
assert Forks.available("figure") is None
"""
    with started(program) as process:
        assert process.wait(50) == 0


def test_workers_do_not_outlive_a_command_that_is_killed():
    with started("for _ in Forks(2).map(time.sleep, [0.1] * 2000): print(flush=True)") as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children()
        process.kill()

    def running(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(workers) == 2 and not any(map(running, workers))


@pytest.mark.slow
def test_one_core_and_two_give_the_same_fit_report_and_validation(tmp_path):
    to_table(problem("bistable").observe(200, 0)).to_csv(tmp_path / "data.csv", index=False)
    found = []
    for threads in "12":
        for verb, *more in (["fit", "--bootstrap=5"], ["validate"]):
            arguments = verb, "data.csv", "--drift=cubic", *more, f"--out={verb}{threads}"
            done = command(*arguments, cwd=tmp_path, OMP_NUM_THREADS=threads)
            assert done.returncode == 0, done.stderr
        figures = (tmp_path / f"fit{threads}/report.html").read_text().partition("<h2>")[2]
        parameters = json.loads((tmp_path / f"fit{threads}/result.json").read_text())["parameters"]
        found.append([figures, parameters, (tmp_path / f"validate{threads}/validation.json").read_text()])
    assert found[0][0].count("<img") > 5
    assert found[0] == found[1]
