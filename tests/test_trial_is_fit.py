"""A trial gives the numbers of `fit` and `validate`, and any estimator gets the same test. None of this needs Ray."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import wasserstein_distance
from typer.main import get_command
from typer.testing import CliRunner

import snapsde
import snapsde_sweeps
from conftest import ornstein_uhlenbeck, shared_data
from snapsde import InputError, Snapshots
from snapsde.data.readers import to_table
from snapsde_cli.main import app
from snapsde_dashboards import page
from snapsde_dashboards.records import Record
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.fields import FIELDS
from snapsde_sweeps.study import load
from snapsde_sweeps.trial import Bench, Trial
from snapsde_sweeps.work import run
from test_checkpoints import Interrupting

SHIFT = """
def fit(data, seed, steps=1):
    speed = (data.clouds[-1].mean(0) - data.clouds[0].mean(0)) / (data.times[-1] - data.times[0])
    for step in range(steps):
        yield speed * (step + 1) / steps


def push(speed, x, t0, t1, seed):
    return x + speed * (t1 - t0)
"""


@pytest.fixture
def cells(tmp_path, monkeypatch, few_paths):
    table, rng = to_table(ornstein_uhlenbeck(120, 0)), np.random.default_rng(0)
    table = table.assign(
        y=np.exp(table.x + rng.normal(0, 0.1, 360)), w=rng.uniform(1, 2, 360), batch=np.arange(360) % 3
    )
    table.assign(cell=np.arange(360) % 120)[10:].to_csv(tmp_path / "cells.csv", index=False)
    (tmp_path / "shift.py").write_text(SHIFT)
    monkeypatch.chdir(tmp_path)


def trials(**fields):
    return load({"trial": {"data": "cells.csv", "columns": "x", **fields}}).trials


def test_a_study_takes_every_option_of_the_command():
    options = {
        name.lstrip("-").replace("-", "_") for own in get_command(app).commands["fit"].params for name in own.opts[:1]
    }
    assert options - {*FIELDS} == {"module", "hold_out", "cluster", "out"}  # Not of one fit.


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "x,y", "log1p": True, "pca": 1, "weight": "w", "replicate": "batch", "drift": "linear"},
        {"columns": "x", "drift": "a - k*x", "init": "k=1", "bounds": "k=0:1.2", "bootstrap": 5, "seed": 3},
        {"columns": "x", "drift": "linear", "id": "cell"},
        {"columns": "x", "drift": "linear", "method": "sinkhorn", "steps": 4, "snapshot_weights": "1,1,2"},
    ],
    ids=["reading", "fitting", "auto", "a preset"],
)
def test_a_trial_gives_the_commands_numbers(cells, options, monkeypatch):
    monkeypatch.setattr(
        "snapsde.Fit.save", lambda self, folder, figures=True, save=snapsde.Fit.save: save(self, folder, False)
    )
    typed = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()]
    assert CliRunner().invoke(app, ["fit", "cells.csv", *typed]).exit_code in (0, 3)
    (trial,) = trials(**options)
    outcome, alone = run(trial), json.loads(Path("cells-fit/result.json").read_text())
    assert json.loads(outcome.files["model/result.json"]) | (apart := {"seconds": 0, "why": ""}) == alone | apart
    assert outcome.scores["held_out_energy"] > 0
    assert Trial.from_json(trial.to_json()) == trial


def test_a_trial_of_two_fits_goes_on_from_either(cells, tmp_path):
    (trial,), keeper = trials(drift="a - k*x"), Interrupting(str(tmp_path), "fit", 0, pytest.fail)
    keeper.every, whole, outcome = 2, run(trial), None
    while not outcome:
        with suppress(KeyboardInterrupt):
            outcome = run(trial, Bench(keeper=keeper))
    assert (outcome.scores, keeper.calls > 6) == (whole.scores, True)
    assert run(trials(drift="a - k*x", refit=False)[0]).scores["param/k"] != whole.scores["param/k"]


def test_a_time_left_out_is_scored_as_by_validate_and_so_are_the_baselines(cells):
    (row,) = snapsde.validate(snapsde.read("cells.csv", columns="x"), snapsde.SDE("linear")).held_out
    found = {
        name: run(*trials(drift="linear", leave_out="each", estimator=name)).scores["w1"]
        for name in ("snapsde", "previous", "straight", "entropic")
    }
    assert (found["snapsde"], found["previous"]) == (row.w1, pytest.approx(row.w1_previous, rel=1e-12))
    assert [found["straight"], found["entropic"]] == pytest.approx([row.w1_transport] * 2, abs=0.02)


def test_an_outside_estimator_gets_the_same_split_and_its_own_curve(cells):
    (trial,) = trials(estimator="shift.py", leave_out=0.4, estimator_options={"steps": 9})
    points, (a, b, c) = [], snapsde.read("cells.csv", columns="x").clouds
    outcome = run(trial, Bench(report=points.append))
    assert outcome.scores["w1"] == pytest.approx(wasserstein_distance(a[:, 0] + 0.4 * (c.mean() - a.mean()), b[:, 0]))
    assert [point.step for point in points] == [1, 2, 3, 4, 6, 8]
    assert (np.diff([point.values["forecast_energy"] for point in points]) < 0).all()
    assert Trial.from_json(trial.to_json()) == trial
    assert trials(estimator="shift.py", drift="linear")[0].key == trials(estimator="shift.py")[0].key


def test_moscot_moves_cells_as_the_entropic_baseline_does(cells):
    pytest.importorskip("moscot", reason="it is the extra moscot")
    ours, theirs = (run(*trials(leave_out=0.4, estimator=name)).scores["w1"] for name in ("entropic", "moscot"))
    assert theirs == pytest.approx(ours, abs=0.03)


@pytest.mark.parametrize(
    ("fields", "text", "cause"),
    [
        ({"estimator": "strait"}, SHIFT, "Did you mean 'straight'"),
        ({"estimator": "shift.py"}, "def fit(data, seed): ...", "must define the function push"),
        ({"estimator": "shift.py"}, "import not_installed", "cannot be imported"),
        ({"estimator": "shift.py"}, SHIFT.replace("return x +", "return x[1:] +"), "a point for each"),
        ({"estimator": "shift.py", "holdout": 0}, SHIFT, "holdout cannot be 0"),
        ({"estimator": "shift.py", "window": "x > 0"}, SHIFT, "noisy, partial"),
        ({"leave_out": 1}, "", "Unknown inner time"),
        ({"log1p": "yes"}, "", "true or false"),
        ({"bounds": "k"}, "", "name=low:high"),
        ({"timeout_seconds": "1 h"}, "", "must be a number"),
    ],
)
def test_mistakes_name_their_cause(cells, tmp_path, fields, text, cause):
    (tmp_path / "shift.py").write_text(text)
    with pytest.raises(InputError, match=cause):
        run(*trials(**fields))


def test_a_limit_is_no_part_of_a_key(cells):
    assert trials(timeout_seconds=5, memory_limit=1)[0].key == trials()[0].key


def test_the_benchmark_sets_its_means_beside_the_published_ones():
    folder = shared_data("interact_attract.csv").parent
    study = load("benchmark", [f"data={folder}", "grid.data=[interact_attract.csv]", "grid.estimator=[previous]"])
    records = {own.key: Record("finished", "", {**run(own).scores, "converged": 1}) for own in study.trials}
    plan = Agenda(study, {}).plan()
    ((table, previous, published),) = next(iter(page.summaries(plan, records).values())).to_numpy()
    assert (table, published) == ("interact_attract.csv", "CytoBridge 0.096, DeepRUOT 0.116")
    assert float(previous) == pytest.approx(np.mean([own.scores["w1"] for own in records.values()]), abs=1e-3)
    records.popitem()
    assert next(iter(page.summaries(plan, records).values())).previous[0] == "", "not the mean of only some times"
    with pytest.raises(InputError, match="Give data=FOLDER"):
        load("benchmark")


def test_a_search_that_resumes_has_its_rungs(cells):
    study = load({"trial": {"data": "cells.csv", "columns": "x"}, "grid": {"order": [3, 4, 5]}, "stop": "asha"})
    first, second, third = study.trials
    records = {
        first.key: Record("finished", tags={"rung.1": "0.1"}),
        second.key: Record("pending", tags={"rung.1": "0.4"}),
    }
    assert Agenda(study, {}).rungs.promotes(third, 1, 0.3)
    assert [Agenda(study, records).rungs.promotes(third, 1, score) for score in (0.19, 0.21)] == [True, False]
    assert Agenda(study, records).rungs.promotes(third, 3, 9)


class Pickling(ThreadPoolExecutor):
    def submit(self, fn, /, *args, **kwargs):
        fn, args, kwargs = pickle.loads(pickle.dumps((fn, args, kwargs)))
        return super().submit(lambda: pickle.loads(pickle.dumps(fn(*args, **kwargs))))


def test_an_executor_changes_no_number(few_paths):
    data, sde = ornstein_uhlenbeck(200, 0), snapsde.SDE("a - k*sqrt(x)")

    def results(**options):
        compared = snapsde.compare(data, [sde, "linear"], **options)
        refitted = snapsde.fit(data, sde, bootstrap=5, **options)
        return snapsde.validate(data, sde, **options), compared.record(), dict(refitted.stderr)

    with Pickling(1) as executor:
        assert results(executor=executor) == results()


def test_a_grid_typed_by_mistake_and_a_status_need_no_slow_import(with_store, tmp_path):
    script = "import sys; sys.modules.update(torch=None, mlflow=None, pandas=None); import snapsde_cli.__main__"
    axes = [f"grid.{axis}={[*range(size)]}" for axis, size in {"seed": 1000, "n": 50, "steps": 50}.items()]
    refused, status = (
        subprocess.run([sys.executable, "-c", script, *own], capture_output=True, text=True)
        for own in (["sweep", "appendix-c", *axes], ["status", "--out", with_store(tmp_path)])
    )
    assert (refused.returncode, "10,000,000 trials" in refused.stderr, status.returncode) == (2, True, 0)


def test_python_refuses_what_a_study_cannot_hold():
    for data in (pd.DataFrame({"x": [1]}), Snapshots([0], [[1.0]])):
        with pytest.raises(InputError, match="from a file"):
            snapsde_sweeps.run({"trial": {"data": data}})
