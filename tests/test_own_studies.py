"""Studies of a user's own data, module and search, without Ray."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import energy_distance

import snapsde
from conftest import equation, ornstein_uhlenbeck
from snapsde import InputError, Snapshots
from snapsde.data.readers import to_table
from snapsde.problems import problem
from snapsde_dashboards.records import Record
from snapsde_sweeps import holdout
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.resources import GIB, Share
from snapsde_sweeps.study import load
from snapsde_sweeps.trial import HELD_OUT, Trial
from snapsde_sweeps.work import run
from sweeping import own_study

RATES = ["trial.method=sliced", "trial.n=100", "search.space.learning_rate={low: 1e-5, high: 1, log: true}"]


@pytest.fixture
def cells(tmp_path):
    to_table(ornstein_uhlenbeck(600, 0)).rename(columns={"time": "day"}).to_csv(tmp_path / "cells.csv", index=False)
    (path := tmp_path / "cells.yaml").write_text("trial: {data: cells.csv, time: day, drift: k*(m - x), diffusion: s}")
    return path


@pytest.fixture
def blank(tmp_path):
    (tmp_path / "blank.yaml").write_text("name: blank")
    return str(tmp_path / "blank.yaml")


def test_a_data_file_is_fitted_and_its_held_out_score_prefers_the_right_model(cells):
    right, wrong = (run(trial).scores for trial in load(str(cells), ["grid.drift=['k*(m - x)', k*x^3/9]"]).trials)
    assert abs(right["param/k"] - 1.5) < 3 * right["stderr/k"] < 1
    assert right[HELD_OUT] < wrong[HELD_OUT] / 2


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        (["trial.dim=4", "trial.drift=neural", "trial.steps=3"], "transport"),
        (["trial.problem=circulating-ou", "trial.particles=same", "trial.snapshots=5"], "pairings"),
        (["trial.dim=1", "trial.particles=labelled", "trial.n=2000"], "moments"),
    ],
)
def test_auto_in_a_study_is_auto_in_fit(blank, overrides, chosen):
    """In the last case it tries pairings first."""
    (trial,) = load(blank, ["trial.method=auto", "trial.n=40", *overrides]).trials
    result, same = json.loads(run(trial).files["model/result.json"]), trial.particles != "fresh"
    data = trial.truth.observe(trial.n, 0, same)
    data = Snapshots(data.times, data.clouds, labelled=trial.particles == "labelled")
    alone = snapsde.fit(data, trial.sde, same_particles=same, **dict(trial.auto))
    assert (trial.config["method"], result["method"], alone.findings.method.name) == ("auto", chosen, chosen)
    assert {name: each["value"] for name, each in result["parameters"].items()} == alone.params
    assert Trial.from_json(trial.to_json()) == trial


def test_a_key_follows_the_datas_content_and_not_its_file(cells):
    before, path = load(str(cells)).trials[0], cells.with_suffix(".csv")
    assert Trial.from_json(before.to_json()) == before
    path.with_name("copy.txt").write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b",", b";").replace(b"\n", b"\r\n")
    )
    assert load(str(cells), [f"trial.data={path.with_name('copy.txt')}"]).trials[0].key == before.key
    stamp = path.stat()
    path.write_text(path.read_text().replace("\n0.0,3", "\n0.0,4", 1))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert load(str(cells)).trials[0].key != before.key
    with pytest.raises(InputError, match="no longer holds"):
        run(before)


def test_a_key_follows_a_users_module(tmp_path):
    own = own_study(tmp_path)
    before = load(str(own)).trials[0]
    own.with_name("mine.py").write_text(own.with_name("mine.py").read_text().replace("normal(2,", "normal(3,"))
    assert load(str(own)).trials[0].key != before.key
    assert sys.modules["mine"].Relaxing(1).start(999, np.random.default_rng(0)).mean() > 2.9
    with pytest.raises(InputError, match="Did you mean 'Sorted'"):
        load(str(own), ["trial.loss=mine:Sortd"])
    own.with_name("mine.py").rename(own.with_name("json.py"))
    with pytest.raises(InputError, match="no other module's"):
        load(str(own), [f"modules=[{own.with_name('json.py')}]"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["trial.method=slised"], "Did you mean 'sliced'"),
        (["trial.drift=cubc"], "Did you mean 'cubic'"),
        (["trial.diffusion=diagnal"], "Did you mean 'diagonal'"),
        (["trial.problem=os:system"], "Unknown Problem in os"),
        (["resources.gpu=1"], "Did you mean 'gpus'"),
        (["resources.gpus=1.5"], "whole number"),
        (["stop=asah"], "Did you mean 'asha'"),
        (["search.method=optna"], "Did you mean 'optuna'"),
        (["search.space.lerning_rate=[1]"], "Did you mean 'learning_rate'"),
        (["search.space.activation=[silu, tahn]"], "Did you mean 'tanh'"),
        (["search.space.width={low: 0, high: 9}"], "width must be"),
        (["search.space.seed=[1, 2]"], "Put it on the grid"),
        ([*RATES, "trial.holdout=0"], "holdout cannot be 0"),
        ([*RATES, "search.trials=1e4", "grid.seed=[0,1]"], "20,000 trials"),
        (["trial.time=day"], "Name one with data"),
        (["trial.data=missing.csv"], "Cannot read"),
        (["workers=.inf"], "whole number"),
    ],
)
def test_mistakes_are_refused_as_the_study_is_read(blank, overrides, cause):
    with pytest.raises(InputError, match=cause):
        load(blank, overrides)


def test_a_random_search_covers_its_range_and_grows_without_changing(blank):
    few, many = (load(blank, [*RATES, "search.space.width={low: 4, high: 9}", f"search.trials={n}"]) for n in (5, 200))
    assert many.trials[:5] == few.trials
    assert {trial.method.width for trial in many.trials} == set(range(4, 10))
    assert np.median([np.log10(trial.method.learning_rate) for trial in many.trials]) == pytest.approx(-2.5, abs=0.5)
    assert len(load(blank, ["search.space.order=[3, 4]"]).trials) == 2


def test_optuna_closes_in_on_the_best_score_and_a_later_sweep_takes_it_up(blank):
    def search(count, records):
        study = load(blank, [*RATES, "search.method=optuna", f"search.trials={count}"])
        agenda, misses = Agenda(study, records, list(records.values())), []
        while trial := agenda.take():
            misses.append(abs(np.log10(trial.method.learning_rate) + 4))
            records[trial.key] = Record("finished", "", {HELD_OUT: misses[-1]}, agenda.tags(trial))
            agenda.ended(trial, records[trial.key].scores)
        assert agenda.spent
        assert [trial.key for trial in agenda.trials] == list(records)
        return misses

    records = {}
    assert len(search(20, records)) == 20
    assert search(20, records) == []
    assert np.median(search(50, records)) < 0.7  # At random it would be 1.5.
    assert json.loads(next(iter(records.values())).tags["search"])["point"].keys() == {"learning_rate"}


@given(st.integers(0, 99), st.floats(0.1, 0.5), st.booleans())
def test_a_split_parts_the_points_and_keeps_each_particle_on_one_side(seed, share, labelled):
    data = Snapshots([0, 1, 2], list(np.arange(120.0).reshape(3, 40)), labelled=labelled)
    kept, held = holdout.split(data, share, labelled, seed)
    for whole, a, b in zip(data.clouds, kept.clouds, held.clouds, strict=True):
        np.testing.assert_array_equal(np.sort(np.r_[a, b], 0), whole)
        assert abs(len(b) - 40 * share) <= 1
    assert not (kept.ragged or held.ragged)


def test_the_energy_distance_is_scipys():
    x, y = np.random.default_rng(0).normal([[0], [1]], 1, (2, 50))
    assert holdout.energy(x[:, None], y[:40, None]) == pytest.approx(energy_distance(x, y[:40]) ** 2)


def test_with_labels_the_held_out_score_sees_the_speed_of_a_population_at_rest():
    data = problem("stationary-ou").observe(400, 0, same_particles=True)
    held = Snapshots(data.times[:3], [cloud[:, :1] for cloud in data.clouds[:3]], ["x"], labelled=True)
    right, fast = (holdout.carried(equation(f"-{k}*x", f"sqrt(2*{k})"), held) for k in (1, 5))
    assert right < fast / 3


def test_memory_and_gpus_are_reserved_by_size():
    study, nodes = load("appendix-c", ["trial.method=moments"]), [{"CPU": 16, "GPU": 2, "memory": 7 * GIB}]
    small, large = (Share.of(replace(study.trials[0], n=n), study.running, nodes) for n in (10**3, 10**7))
    assert (small.gpus, small.slots(nodes)) == (0.25, 7)
    assert (large.gib, large.slots(nodes)) == (2, 3)  # Such a fit's measured peak is 1.3 GB.
    assert Share.of(replace(study.trials[0], device="cpu"), study.running, nodes).gpus == 0
    with pytest.raises(InputError, match="no node has that"):
        Share.of(replace(study.trials[0], device="cuda"), study.running, [{"CPU": 2, "memory": 9 * GIB}]).check(
            [{"CPU": 2, "memory": 9 * GIB}]
        )


def test_a_table_of_labelled_particles_takes_pairings(tmp_path, blank):
    to_table(Snapshots([0, 1], [np.arange(30.0) ** 2] * 2, labelled=True)).to_csv(tmp_path / "a.csv", index=False)
    trial = load(blank, [f"trial.data={tmp_path / 'a.csv'}", "trial.id=id", "trial.method=pairings"]).trials[0]
    assert (trial.particles, trial.method.pairs, trial.n) == ("labelled", True, 30)
