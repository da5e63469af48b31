"""Studies and trials, without Ray."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from conftest import shared_data
from snapsde import InputError, Snapshots
from snapsde_dashboards import publishing
from snapsde_dashboards.figures import OVERVIEW
from snapsde_dashboards.records import Record
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.cache import cached
from snapsde_sweeps.config import built_in
from snapsde_sweeps.study import load
from snapsde_sweeps.trial import Bench
from snapsde_sweeps.work import run


def test_appendix_c_has_five_fits_of_fifteen_data_sets():
    trials = load("appendix-c").trials
    assert len({trial.key for trial in trials}) == 75
    assert Counter((trial.n, trial.seed) for trial in trials) == {(10**k, s): 5 for k in range(3, 8) for s in range(3)}


def test_overrides_beat_the_budget():
    assert {(trial.n, trial.seed) for trial in load("appendix-c", ["budget=quick"]).trials} == {
        (10**k, 0) for k in (3, 4, 5)
    }
    trials = load("appendix-c", ["budget=quick", "grid.seed=[4]", "trial.steps=1e2", "trial.n=500"]).trials
    assert [(trial.seed, trial.method.steps, trial.n) for trial in trials] == [(4, 100, 500)] * 5


def test_a_point_that_is_included_gives_way_to_an_override_of_its_fields():
    def kinds(*overrides):
        return {(trial.drift, trial.method.name) for trial in load("appendix-c", ["budget=quick", *overrides]).trials}

    assert kinds() - kinds("grid.drift=[cubic,neural]") == {("gp", "moments")}
    assert kinds("trial.method=sliced") == {("cubic", "sliced"), ("neural", "sliced")}


def test_an_arm_is_a_named_set_of_defaults():
    trials = load("levy-1d", ["trial.seed=0", "trial.drift=cubic"]).trials
    assert [(trial.arm, trial.method.name, trial.method.bound, trial.window) for trial in trials[1:]] == [
        ("plain", "sliced", None, None),
        ("mask", "sliced", None, "-3 < x1 < 3"),
        ("bounded", "sliced", 2, None),
    ]
    assert {trial.method.name for trial in load("levy-1d", ["trial.method=mmd"]).trials} == {"mmd"}


def test_a_key_depends_on_the_config_and_not_on_its_spelling():
    def key(*overrides):
        return load("appendix-c", ["trial.drift=cubic", "trial.method=sliced", *overrides]).trials[0].key

    assert key("grid.n=[1e3]") == key("trial.n=1000", "out=elsewhere") != key("trial.n=1000", "trial.batch=64")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("grid.n=[1500.5]", "whole number"),
        ("grid.n=[1e12]", "whole number from"),
        ("grid.n=[]", "0 trials"),
        ("budget=fast", "Unknown budget"),
        ("gird.n=[1e3]", "Did you mean 'grid'"),
        ("trial.optimiser=gauss-newton", "Gauss-Newton"),
        ("trial.drift=${oc.env:HOME}", r"\$\{oc.env:HOME\}"),
        ("name=../up", "folder's"),
        ("trial.arm=mask", "Unknown arm"),
        ("trial.window=y<1", "Unknown column in the window"),
        ("scores=[drift_ise]", "Did you mean 'drift_rel_ise'"),
        ("quick", "key=value"),
    ],
)
def test_bad_studies_name_their_cause(override, cause):
    with pytest.raises(InputError, match=cause):
        load("appendix-c", [override])


def test_the_cache_makes_data_once_and_drops_the_least_recently_used(tmp_path):
    made = []

    def get(name):
        return cached(tmp_path, name, lambda: made.append(name) or Snapshots([0], [np.arange(1000.0)]), limit=20_000)

    for name in "abacab":
        np.testing.assert_array_equal(get(name).clouds[0][:, 0], np.arange(1000))
    assert made == list("abcb")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_000


def test_a_trial_runs_without_the_platform_and_without_compiling():
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "omegaconf", "matplotlib", "ot", "optuna", "threadpoolctl"]))
sys.modules["torch._inductor.compile_fx"] = None
from snapsde import preset
from snapsde_sweeps.trial import Trial
from snapsde_sweeps.work import run
trial = Trial("double-well", 2, 10_000, "cubic", "diagonal", 0, "standard", "cpu", preset("moments", True))
print(run(trial).scores["drift_rel_ise"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not done.stderr
    assert float(done.stdout) < 0.03


LONG = ("oscillators", "multiplicative-noise", "benchmark", "levy-1d", "noisy-2d", "sparse", "truncated-2d")


@pytest.mark.parametrize("count", [1, pytest.param(-1, marks=pytest.mark.slow, id="all")])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in sorted(built_in())]
)
def test_every_study_runs_its_quick_grid_and_draws_its_figures(name, count, tmp_path, few_paths):
    """With few steps and points. The last trial is left pending, as in mid-sweep."""
    data = [f"data={shared_data('gene_growth.csv').parent}"] if name == "benchmark" else []
    study, records = load(name, ["budget=quick", "trial.steps=3", *data, *["trial.leave_out=2"] * bool(data)]), {}
    for trial in study.trials[:-1][: None if count < 0 else count]:
        outcome = run(replace(trial, n=min(trial.n, 300)), Bench(tmp_path / "data"))
        scores = {**outcome.scores, "converged": outcome.converged, "seconds": outcome.seconds}
        records[trial.key] = Record("finished", "", scores, run=trial.key)
        assert np.isfinite([value for key, value in scores.items() if not key.startswith("param/")]).all()
        (tmp_path / trial.key / "model").mkdir(parents=True)
        for path, content in outcome.files.items():
            (tmp_path / trial.key / path).write_bytes(content)
    plan, figures = Agenda(study, {}).plan(), [*study.figures, *OVERVIEW]
    drawn = publishing.draw(plan, records, lambda key, path: tmp_path / key / path, figures, ["png"])
    assert [content[:4] for content in drawn.values()] == [b"\x89PNG"] * len(figures)
    assert data or len(load(name, ["budget=paper"]).trials) == len(load(name).trials) > len(study.trials)
