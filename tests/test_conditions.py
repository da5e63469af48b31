"""One model across doses and genotypes."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import snapsde
from conftest import assert_recovers, estimator
from snapsde import SDE, InputError, Snapshots
from snapsde.data.readers import to_table
from snapsde.losses.features import means
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.objectives.shooting import Fidelity, Shooting
from snapsde.problems import problem
from snapsde.rng import Seed
from snapsde_cli.main import app
from snapsde_sweeps import study, trial, work

DOSES, GENOTYPES = problem("doses"), problem("genotypes")


def design(*snapshots, names=("dose",), shared=None):
    """Each is (time, value, ...). Returns what each snapshot follows, in those terms."""
    conditions = [dict(zip(names, own[1:], strict=True)) for own in snapshots]
    data = Snapshots(
        [own[0] for own in snapshots], [[0.0]] * len(snapshots), conditions=conditions, shared_start=shared
    )
    found = [(t, *data.conditions.levels[c]) for t, c in zip(data.times, data.conditions.members, strict=True)]
    return {found[b]: found[a] for a, b in data.conditions.gaps}


def test_a_start_is_shared_only_if_it_is_untreated_or_of_no_use_alone():
    assert design((2, 3), (0, 0), (1, 3), (1, 0)) == {(1, 0): (0, 0), (1, 3): (0, 0), (2, 3): (1, 3)}
    assert design((0, "DMSO"), (1, "DMSO"), (1, "a"), (2, "a"))[1, "a"] == (0, "DMSO")
    strains = (0, "wt"), (1, "wt"), (0.5, "mutant"), (2, "mutant")
    assert design(*strains) == {(1, "wt"): (0, "wt"), (2, "mutant"): (0.5, "mutant")}
    assert design(*strains, shared=True)[0.5, "mutant"] == (0, "wt")
    assert design(*strains[:3])[0.5, "mutant"] == (0, "wt")
    assert (1, 3) not in design((0, 0), (1, 0), (1, 3), (2, 3), shared=False)
    crossed = design((0, "a", 0), (0, "b", 0), (1, "a", 2), (1, "b", 2), names=("strain", "dose"))
    assert crossed == {(1, "a", 2): (0, "a", 0), (1, "b", 2): (0, "b", 0)}


def test_the_order_of_the_rows_and_a_start_copied_to_every_dose_change_nothing():
    table = to_table(data := DOSES.observe(200, 0))
    copies = pd.concat([table[table.time == 0].assign(dose=dose) for dose in (0.3, 1, 3, 10)] + [table[table.time > 0]])
    again = snapsde.read(copies.sample(frac=1, random_state=0), condition="Dose").with_one_start()
    assert (again.times, again.counts, again.conditions.parents) == (data.times, data.counts, data.conditions.parents)
    for a, b in zip(again.clouds, data.clouds, strict=True):
        np.testing.assert_array_equal(np.sort(a, 0), np.sort(b, 0))


def test_conditions_are_read_as_people_type_them(tmp_path):
    rows = ["0\twild\u00a0type\tDMSO", "1\twild  type \t0,5", "0\tΔgal4\t0", "1\tΔgal4\t2,50", "1\tΔgal4\t2,5"]
    (path := tmp_path / "x.tsv").write_text("time\tstrain\tdose\tx\n" + "\t0,25\n".join([*rows, ""]), "utf-8")
    found = snapsde.read(path, condition=["strain", "dose"])
    assert found.conditions.levels == (("wild type", 0), ("wild type", 0.5), ("Δgal4", 0), ("Δgal4", 2.5))
    path.write_text(path.read_text("utf-8").replace("DMSO", "#DIV/0!"), "utf-8")
    with pytest.raises(InputError, match="line 2, has '#DIV/0!', which is no number"):
        snapsde.read(path, condition="dose")


@pytest.mark.parametrize("truth", [DOSES, GENOTYPES], ids=["shared", "apart"])
def test_the_residuals_covariance_is_that_of_repeated_experiments(truth):
    """Of each snapshot's first feature, against 300 data sets whose starts are carried exactly."""
    data, rng = truth.observe(300, 0), np.random.default_rng(0)
    fitter = estimator(data, truth.model)
    frame, series = fitter.space.dynamics.frame, fitter.space.series
    theta = torch.tensor([truth.truth[name] for name in fitter.space.dynamics.names], dtype=torch.float64)
    experiment = fitter.experiment().resolved(theta)
    loss = feature_loss(experiment, series, 2)
    omega = Ensemble.of(experiment, loss, 2**15, Seed(0)).covariances(theta)[0][::2, ::2].numpy()

    def residual(other):
        for phi, k in zip(loss.features, experiment.matched(series), strict=True):
            _, rate, level = truth.course(data.conditions.covariates(data.conditions.members[k]))
            decay, first = (
                np.exp(-rate * data.times[k]),
                other.clouds[data.conditions.starts[data.conditions.origins[k]]],
            )
            spread = truth.truth["s"] * np.sqrt((1 - decay**2) / (2 * rate))
            carried = rng.normal(level + (np.resize(first, (303, 1)).repeat(16, 0) - level) * decay, spread)
            yield np.subtract(*(phi(frame.inward(x).float())[0].mean().item() for x in (carried, other.clouds[k])))

    seen = np.cov([[*residual(truth.observe(300, seed))] for seed in range(1, 301)], rowvar=False)
    scale = np.sqrt(np.outer(seen.diagonal(), seen.diagonal()))
    np.testing.assert_allclose(omega / scale, seen / scale, atol=0.24)
    assert np.mean(np.triu(omega / scale, 1)) == pytest.approx(np.mean(np.triu(seen / scale, 1)), abs=0.02)


def test_legs_from_one_start_share_its_error():
    """With no drift and little noise, each leg's means err as the start's own do."""
    clouds = np.random.default_rng(0).normal(size=(3, 500))
    data = Snapshots([0, 1, 1], clouds, conditions=[{"dose": dose} for dose in (0, 1, 2)])
    fitter = estimator(data, SDE("gp", "0.01", growth="none"))
    shooting = Shooting.of(fitter.experiment(), fitter.space.series, 3, Seed(0), Fidelity(500, 1000, 8, 1))
    shots = shooting.shoot(torch.zeros(fitter.space.dynamics.size, dtype=torch.float64))
    omega, (a, b) = shooting.covariance(shots), (block.start for block in shooting.blocks)
    assert float(omega[a, b] / (omega[a, a] * omega[b, b]).sqrt()) == pytest.approx(0.5, abs=0.05)
    assert abs(float(means(shots[0].averages)[0])) < 0.1


@pytest.mark.slow
def test_a_dose_response_is_recovered_and_reaches_a_new_dose_from_the_command(tmp_path):
    to_table(DOSES.observe(1000, 1)).to_csv(path := tmp_path / "doses.csv", index=False)
    model = ["--condition=dose", f"--drift={DOSES.model.drift}", "--diffusion=s", f"--out={tmp_path}/fit"]
    assert CliRunner().invoke(app, ["fit", str(path), *model]).exit_code == 0
    assert_recovers(fit := snapsde.load(tmp_path / "fit"), **DOSES.truth)
    assert "Means over time" in (tmp_path / "fit/report.html").read_text()
    asked = ["predict", f"{tmp_path}/fit", "--times=2", "--n=3000", f"--out={tmp_path}/new.csv"]
    assert "dose = 2 was not measured" in CliRunner().invoke(app, [*asked, "--condition=dose=2"]).output
    new = pd.read_csv(tmp_path / "new.csv")
    assert ([*new], new.x.mean()) == (
        ["time", "dose", "x", "draw"],
        pytest.approx(8 / 3 * (1 - np.exp(-1.4)), abs=0.04),
    )
    assert sorted({*fit.predict([1], 10).dose}) == [0.3, 1, 3, 10]
    with pytest.raises(InputError, match="depends on dose"):
        fit.drift([1.0])


def test_a_parameter_varies_with_a_difference_and_each_strain_keeps_its_start(tmp_path):
    snapsde.fit(GENOTYPES.observe(1000, 1), GENOTYPES.model).save(tmp_path, figures=False)
    fit, name = snapsde.load(tmp_path), "k[mutant] - k[control]"
    assert_recovers(fit, **{key: value for key, value in GENOTYPES.truth.items() if key != name})
    difference = json.loads((tmp_path / "result.json").read_text())["differences"][name]
    assert abs(difference["value"] + 0.4) < 3 * difference["stderr"] < 0.1
    starts = [fit.sample(0, 2000, condition={"strain": strain}).mean() for strain in ("control", "mutant")]
    assert starts == pytest.approx([0, 4], abs=0.05)
    with pytest.raises(InputError, match="Did you mean 'mutant'"):
        fit.sample(0, 10, condition={"strain": "mutent"})


@pytest.mark.slow
def test_a_gaussian_process_takes_the_dose_as_an_input():
    fit, x = snapsde.fit(DOSES.observe(600, 2), SDE(growth="none")), np.linspace(0.5, 2, 7)
    error = fit.drift(x, condition={"dose": 2})[:, 0] - 0.7 * (8 / 3 - x)
    assert (abs(error) < 3.5 * fit.drift_stderr(x, condition={"dose": 2})[:, 0]).all()
    assert abs(error).max() < 0.15


@pytest.mark.slow
def test_a_dose_that_is_left_out_is_predicted_better_than_by_its_neighbours():
    data = DOSES.observe(300, 0)
    data = data.rows([np.full(n, t < 3.5) for t, n in zip(data.times, data.counts, strict=True)])
    found = snapsde.validate(data, SDE("k*(4*dose/(K + dose) - x)", "0.4"), hold_out="condition")
    assert [(row.condition["dose"], row.time) for row in found.held_out[:3]] == [(0.3, 1), (0.3, 3), (1, 0.5)]
    assert found.mean_w1 < 0.08 < found.mean("w1_transport")
    assert "dose = 10, t = 3" in str(found)


def test_a_study_fits_conditions_from_a_file_and_scores_a_problems_intervals(tmp_path):
    to_table(GENOTYPES.observe(300, 0)).to_csv(tmp_path / "x.csv", index=False)
    arms = f"own: {{data: {tmp_path}/x.csv, condition: strain, drift: k*(m - x), vary: k}}"
    arms += ", made: {problem: genotypes, n: 300}"
    (tmp_path / "s.yaml").write_text(f"{{name: s, arms: {{{arms}}}, grid: {{arm: [own, made]}}}}")
    trials = study.load(str(tmp_path / "s.yaml")).trials
    assert [trial.Trial.from_json(each.to_json()) for each in trials] == [*trials]
    own, made = (work.run(each).scores for each in trials)
    assert (own["param/k[mutant]"], own["held_out_energy"]) == (pytest.approx(0.6, abs=0.1), pytest.approx(0, abs=0.05))
    assert made["parameters_rel_max"] < 0.15
    assert {"covered/k[mutant] - k[control]", "interval_coverage"} <= made.keys()


@pytest.mark.parametrize(
    ("reading", "model", "options", "message"),
    [
        ({"columns": ["x"]}, {"drift": "k*(dose - x)"}, {}, "give --condition dose"),
        ({"columns": ["x"]}, {"drift": "k*(Dose - x)"}, {}, "give --condition dose"),
        ({"columns": ["x"]}, {"drift": "k*time - x"}, {}, "time is t"),
        ({"columns": ["x"]}, {"drift": "-k*x", "vary": "k"}, {}, "Name their column"),
        ({"condition": "dose"}, {"drift": "-k*x", "vary": "q"}, {}, "parameter to vary"),
        ({"condition": "dose"}, {"drift": "cubic", "vary": "a0_x"}, {}, "built-in term"),
        ({"condition": "dose"}, {"drift": "neural"}, {}, "network cannot"),
        ({"condition": "dose"}, {"drift": "-k*x"}, {"method": "sliced"}, "Use moments"),
        ({"condition": "dose"}, {"drift": "-k*x"}, {"t0": -1}, "Leave out --t0"),
        ({"condition": "dose", "shared_start": False}, {"drift": "-k*x"}, {}, "no start to share"),
        ({"condition": "dose,plate"}, {"drift": "plate - x"}, {}, "has labels"),
        ({"condition": "x", "columns": ["dose"]}, {}, {}, "constant within a population"),
    ],
)
def test_what_cannot_work_is_refused(reading, model, options, message):
    table = to_table(DOSES.observe(60, 0)).assign(plate="A")
    with pytest.raises(InputError, match=message):
        snapsde.fit(snapsde.read(table, **reading), SDE(**model), **options)
