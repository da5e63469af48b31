"""The manual builds, and its examples work. test_tutorials.py follows the tutorials on real and committed data."""

import ast
import re
import shlex
import subprocess
import sys
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

import snapsde
from conftest import ROOT
from snapsde_cli.main import app

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
CLASSES = {"fit": "Fit", "fates": "FateMap", "comparison": "Comparison", "design": "Design"}
"""What the manual's variables hold."""


def blocks(page, *kinds):
    return re.findall(rf"^```({'|'.join(kinds)})\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def calls(block, program="snapsde"):
    """The arguments of each call of a program in a shell block, even one that another command makes."""
    for line in block.replace("\\\n", " ").splitlines():
        for call in re.findall(rf"(?:^|-- |&& ){program} (.*?)(?=$| && )", line):
            yield shlex.split(call.removesuffix("'") if call.count("'") % 2 else call, comments=True)


def test_the_site_builds_with_its_reference_and_loads_nothing_from_outside(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    python, commands = ((tmp_path / name).read_text() for name in ("python.html", "commands.html"))
    for name in (*snapsde.__all__, "Fit.fate_map", "Fit.drift", "Fit.params"):
        assert f'id="snapsde.{name}"' in python
    assert all(text in commands for text in ("--growth-prior", "snapsde fates", "snapsde cluster up"))
    for page in tmp_path.glob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//', page.read_text()), page


def test_every_command_line_parses():
    root, count = typer.main.get_command(app), 0
    targets = {*re.findall(r"[\w-]+", re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1])}
    for page in PAGES:
        for _, block in blocks(page, "sh"):
            assert {arguments[0] for arguments in calls(block, "make")} <= targets, page
            for arguments in calls(block):
                command, count = root, count + 1
                while hasattr(command, "commands"):
                    command = command.commands[arguments.pop(0)]
                command.make_context(f"{page}: {command.name}", arguments)
    assert count > 60


def has(kind, name):
    return hasattr(kind, name) or name in getattr(kind, "__dataclass_fields__", ())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "yaml") or "`fit." in PAGES[page]])
def test_python_examples_use_names_and_keywords_that_exist(page):
    for _, block in blocks(page, "yaml"):
        assert isinstance(yaml.safe_load(block), dict)
    assert [name for name in re.findall(r"`fit\.(\w+)", PAGES[page]) if not has(snapsde.Fit, name)] == []
    source = "\n".join(block for _, block in blocks(page, "python"))
    compile(source, page, "exec")
    owners = {name: getattr(snapsde, kind) for name, kind in CLASSES.items()}
    owners |= {name: import_module(name) for name in ("snapsde", "snapsde_sweeps")}

    def owner(node):
        return owners.get(getattr(node.value, "id", None)) if isinstance(node, ast.Attribute) else None

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("snapsde"):
            assert all(hasattr(import_module(node.module), each.name) for each in node.names)
        elif owner(node):
            assert has(owner(node), node.attr), ast.unparse(node)
        elif isinstance(node, ast.Call) and owner(node.func):
            signature(getattr(owner(node.func), node.func.attr)).bind_partial(**{k.arg: None for k in node.keywords})


def test_python_examples_define_every_name_that_they_use(tmp_path):
    for page in PAGES:
        (tmp_path / page).with_suffix(".py").write_text("\n".join(block for _, block in blocks(page, "python")))
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "pages",
    ["quickstart fates questions", "predicting planning", "conditions", "boundaries"],
)
def test_examples_on_simulated_data_run(pages, tmp_path, monkeypatch):
    """On few cells, with no figures. Commands on the reader's own files are passed over, and none is run twice."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snapsde.results.report.entry_points", lambda group: ())
    ran, names = [], {}
    for page in pages.split():
        for kind, block in blocks(f"{page}.md", "sh", "python"):
            if kind == "python":
                exec(block, names)
            for arguments in calls(block) if kind == "sh" else ():
                arguments = [re.sub(r"^n=\d+$", "n=200", argument) for argument in arguments]
                if arguments not in ran and (arguments[0] == "example" or Path(arguments[1]).exists()):
                    done = CliRunner().invoke(app, [*arguments, *["--budget", "quick"] * (arguments[0] == "fit")])
                    assert done.exit_code == 0, (arguments, done.output, done.exception)
                    ran.append(arguments)
    assert [arguments[0] for arguments in ran[:2]] == ["example", "fit"]
