"""The tutorials' commands, run as they are written, give what the tutorials say."""

import json
import re
import shlex
import shutil

import anndata
import numpy as np
import pytest
from typer.testing import CliRunner

import snapsde
from conftest import ROOT, command, shared_data
from snapsde_cli.main import app


def follow(page, hurry=()):
    """`hurry` is added to `validate`. Returns what the Python blocks define."""
    names = {}
    for kind, block in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if kind == "python":
            exec(block, names)
        for line in block.splitlines() if kind == "sh" else ():
            _, *arguments = shlex.split(line)
            done = CliRunner().invoke(app, [*arguments, *(hurry if arguments[0] == "validate" else ())])
            assert done.exit_code == 0, (line, done.output, done.exception)
    return names


def test_from_a_table_to_a_report(tmp_path, monkeypatch):
    shutil.copy(ROOT / "docs" / "reporter.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    later = follow("tutorial-table.md")["later"]
    assert "The model does not fit these data" in (tmp_path / "constant" / "report.html").read_text()
    fit, held = snapsde.load("root"), json.loads((tmp_path / "root" / "validation.json").read_text())
    assert fit.p_value > 0.05
    for name, true in {"k": 0.05, "m": 200, "s": 1.7}.items():
        assert abs(fit.params[name] - true) < 1.96 * fit.stderr[name]
    assert held["mean_w1"] < min(held["mean_w1_previous"], held["mean_w1_transport"])
    assert (len(later), later.draw.nunique()) == (10_000, 100)


@pytest.mark.slow
def test_from_an_h5ad_file_to_fates_drivers_and_a_knock_out(tmp_path, monkeypatch):
    shutil.copy(shared_data("semrau.h5ad"), tmp_path)
    monkeypatch.chdir(tmp_path)
    names, endoderm = follow("tutorial-cells.md", hurry=["--pca", "1", "--steps", "15"]), "Extraembryonic_Endoderm"
    assert [*names["fates"].drivers.query(f"fate == '{endoderm}'").gene[:3]] == ["Sparc", "Lamb1", "Col4a2"]
    shift = names["shift"].set_index("name")
    assert shift.high[endoderm] < 0 < shift["shift"]["Neuroectoderm"]
    assert [shift.before[endoderm], shift.after[endoderm]] == pytest.approx([0.43, 0.11], abs=0.06)
    cells = anndata.read_h5ad("semrau-fates.h5ad")
    hours, drift = np.asarray(cells.obs["time"], float), cells.obsm["velocity_snapsde"]
    assert drift[hours < 24, 0].mean() < 0 < drift[hours > 48, 1].mean()
    assert len(json.loads((tmp_path / "semrau" / "validation.json").read_text())["held_out"]) == 7


def test_help_loads_no_large_library_and_every_option_is_in_the_manual(tmp_path):
    done = command("fit", "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert not re.search(r"\| +(torch|numpy|pandas|ray|mlflow)$", done.stderr, re.MULTILINE)
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("data.md", "fitting.md"))
    options = {*re.findall(r"^  (--[\w-]+)", done.stdout, re.MULTILINE)} - {"--help"}
    assert len(options) > 25
    assert {option for option in options if option not in manual} == set()
