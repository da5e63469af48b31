import json

import pytest
from typer.testing import CliRunner

import snapsde
from conftest import command, shared_data
from snapsde_cli.main import app


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "x.csv"
    assert CliRunner().invoke(app, ["example", "double-well", "n=3e3", "dim=1", "--out", str(path)]).exit_code == 0
    return path


def test_a_newcomers_first_fit(example, tmp_path):
    done = command("fit", example, "--drift", "a*x1 - b*x1^3", "--diffusion", "s", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    fit = snapsde.load(tmp_path / "x-fit")
    assert fit.summary() in done.stdout
    assert fit.params == pytest.approx({"a": 1, "b": 1, "s": 1}, abs=0.25)
    assert "data:image/png" in (tmp_path / "x-fit" / "report.html").read_text()


@pytest.mark.parametrize("options", [["--drift", "a*b*x1"], ["--drift", "cubic", "--steps", "1"]])
def test_no_answer_is_status_3_with_a_result(example, tmp_path, options):
    assert CliRunner().invoke(app, ["fit", str(example), *options, "--out", str(tmp_path)]).exit_code == 3
    assert json.loads((tmp_path / "result.json").read_text())["warnings"]


def test_a_fit_is_saved_though_no_one_reads_its_summary(example, tmp_path):
    command(
        "fit",
        example,
        "--drift",
        "linear",
        cwd=tmp_path,
        before=["sh", "-c", '"$@" | true', "sh"],
        PYTHONUNBUFFERED="1",
    )
    assert snapsde.load(tmp_path / "x-fit").converged


def test_the_default_folder_never_replaces_a_fit(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for drift in ("linear", "cubic"):
        CliRunner().invoke(app, ["fit", str(example), "--drift", drift])
    assert [snapsde.load(folder).sde.drift for folder in ("x-fit", "x-fit-2")] == ["linear", "cubic"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit", "missing.csv"], "Cannot read missing.csv"),
        (["fit", "x.csv", "--init", "a"], "name=number"),
        (["example", "double-well", "--out", "x.csv"], "File exists"),
        (["sweep", "appendix-c", "grid.methd=[sliced]"], "Did you mean 'method'"),
    ],
)
def test_bad_input_is_status_2_and_changes_nothing(example, arguments, cause):
    before = {path: path.read_bytes() for path in example.parent.iterdir()}
    done = command(*arguments, cwd=example.parent)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert {path: path.read_bytes() for path in example.parent.iterdir()} == before


@pytest.mark.slow
def test_a_misfit_of_real_cells_is_a_finding(tmp_path):
    done = command("fit", shared_data("hematopoiesis.csv"), "--time", "samples", "--drift", "poly:2", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("The model does not fit these data")
