"""Times every feature with its defaults: as a command, from Python and as a study. See docs/speed.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snapsde.data.readers import to_table
from snapsde.problems import problem

ROOT = Path(__file__).parents[1]
PACKAGES = ("core", "sweeps", "cluster", "dashboards", "cli")
SIZES = {"small": 0.1, "usual": 1, "large": 10}
INTERFACES = ("command", "python", "study")
MEASURING = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print("\\n", os.waitstatus_to_exitcode(status), time.perf_counter() - began, usage.ru_maxrss)
"""
"""A small process between, since a child's peak memory begins at its parent's."""
IN_PYTHON = """
import json, sys, time
import snapsde
from snapsde.options import FITTING, MODEL, READING, chosen
verb, path, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
began = time.perf_counter()
data, drifts = snapsde.read(path, **chosen(options, READING)), options.get("drift")
model = drifts if verb == "compare" else snapsde.SDE(**chosen(options, MODEL))
getattr(snapsde, verb)(data, model, **chosen(options, FITTING))
print(time.perf_counter() - began)
"""


@dataclass(frozen=True)
class Case:
    """Its usual size is `n` points in a snapshot. With no `options`, it has the problem's own model.

    The questions are commands that are `asked` of the fit. A measurement `error` of that size is added to the points.
    """

    problem: str
    n: int
    options: dict[str, object] | None = None
    dim: int | None = None
    verb: str = "fit"
    asked: tuple[str, ...] = ()
    error: float = 0

    def prepared(self, folder: Path, n: int, seed: int) -> dict[str, object]:
        truth = problem(self.problem, self.dim)
        data = truth.observe(n, seed, bool((self.options or {}).get("same_particles")))
        rows, columns = to_table(data), [*data.columns]
        if self.error:
            rows[columns] += np.random.default_rng(seed).normal(0, self.error, (len(rows), data.dim))
        rows.to_csv(folder / "data.csv", index=False)
        own = {name: value for name, value in truth.model.options.items() if value}
        design = {"condition": ",".join(data.conditions.names), "id": "id" * data.labelled}
        return (own if self.options is None else self.options) | {name: x for name, x in design.items() if x}


SAME = {"same_particles": True}
QUESTIONS = (
    "predict --times 1,2 --out later.csv",
    "predict --times 2 --clamp x1=0 --out held.csv",
    "fates --out fates.csv",
)
CASES = {
    "cubic, 2D": Case(
        "double-well", 3000, {"drift": "cubic"}, 2, asked=(QUESTIONS[0], "design --times 0.7,2 --n 1000")
    ),
    "cubic, 20D, same particles": Case(
        "coupled-wells", 10**5, {"drift": "cubic", "diffusion": "bidiagonal"} | SAME, 20
    ),
    "linear, 12D": Case("sparse-network", 3000, {"drift": "linear"}, 12),
    "poly:3, measurement noise": Case("van-der-pol", 3000, {"drift": "poly:3", "measurement_noise": "e"}, error=0.1),
    "poly:3, 5D": Case("turned-wells", 3000, {"drift": "poly:3"}),
    "jumps": Case("levy-well", 10_000, {"drift": "cubic", "noise": "levy:1.5"}, 2),
    "no options, 2D": Case("tristable", 3000, {}, asked=QUESTIONS),
    "no options, 5D": Case("turned-wells", 3000, {}),
    "no options, 10D": Case("wells", 3000, {}, 10),
    "pairings, 20 frames": Case("circulating-ou", 2000, {"drift": "linear", "diffusion": "full"} | SAME),
    "a network": Case("oscillator", 3000, {"drift": "neural"}),
    "a window": Case("windowed-relaxation", 1000),
    "conditions": Case("doses", 1000),
    "hidden coordinates": Case("repressilator", 1000),
    "counts": Case("birth-death", 1000),
    "walls": Case("box", 1000),
    "a pair potential": Case("repulsion", 1000),
    "blurred tracks": Case("blurred-tracks", 100),
    "sparse": Case("sparse-van-der-pol", 3000),
    "bootstrap": Case("bistable", 1000, {"drift": "a*x - b*x^3", "bootstrap": 10}),
    "validate": Case("bistable", 1000, {}, verb="validate"),
    "compare": Case("bistable", 1000, {"drift": ["linear", "cubic", "gp"]}, verb="compare"),
}


def typed(options: dict[str, object]) -> list[str]:
    each = ((name, one) for name, value in options.items() for one in (value if isinstance(value, list) else [value]))
    return [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in each]


@dataclass(frozen=True)
class Version:
    """Where its packages are, and the threads that it is given."""

    folders: list[Path]
    threads: int

    @classmethod
    def present(cls, threads: int) -> "Version":
        return cls([ROOT / name for name in PACKAGES], threads)

    def timed(self, folder: Path, *arguments: str) -> tuple[float, float, str]:
        """A Python process's seconds, which are NaN if it fails; its peak in GB; and what it printed."""
        path = os.pathsep.join(map(str, self.folders))
        settings = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(self.threads)}
        measuring = [sys.executable, "-S", "-c", MEASURING, *arguments]
        done = subprocess.run(measuring, cwd=folder, env=settings, capture_output=True, text=True, check=True)
        said, _, last = done.stdout.rstrip().rpartition("\n")
        status, seconds, peak = map(float, last.split())
        return seconds if status in (0, 3) else float("nan"), peak / (1e9 if sys.platform == "darwin" else 1e6), said

    def command(self, folder: Path, *arguments: str) -> tuple[float, float, str]:
        return self.timed(folder, "-m", "snapsde_cli", *arguments)


def row(case: Case, n: int, own: Version, others: dict[str, Version], interfaces: list[str], seed: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        options, folder = case.prepared(Path(name), n, seed), Path(name)
        arguments = case.verb, "data.csv", *typed(options)
        seconds, peak, _ = own.command(folder, *arguments, "--out=ours")
        if seconds != seconds:
            return ["failed"]
        cells = [f"{seconds:.1f}", f"{peak:.1f}"]
        if "python" in interfaces:
            said = own.timed(folder, "-c", IN_PYTHON, case.verb, "data.csv", json.dumps(options))[2]
            cells.append(f"{float(said.split()[-1]):.1f}")
        if "study" in interfaces:
            split = {"holdout": 0} if case.verb == "fit" else {"leave_out": "each"} if case.verb == "validate" else {}
            grid = {"drift": options.pop("drift")} if case.verb == "compare" else {}
            study = {"trial": {"data": "data.csv"} | options | split, "grid": grid}
            (folder / "study.yaml").write_text(json.dumps(study))
            cells.append(f"{own.command(folder, 'sweep', 'study.yaml')[0]:.1f}")
        for other in others.values():
            theirs = other.command(folder, *arguments)[0]
            cells.append(f"{theirs:.1f} ({theirs / seconds:.1f}×)" if theirs == theirs else "")
        asked = ((*question.split(),) for question in case.asked)
        answers = [f"`{verb}` {own.command(folder, verb, 'ours', *rest)[0]:.1f}" for verb, *rest in asked]
        return [*cells, ", ".join(answers)]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", default=[""], help="the beginnings of their names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=[*INTERFACES])
    parser.add_argument("--beside", metavar="COMMIT", help="also time this commit's command")
    parser.add_argument("--one-thread", action="store_true", help="also time the command on one thread")
    parser.add_argument("--seed", type=int, default=700, help="of the data")


def table(options: argparse.Namespace) -> Iterator[list[str]]:
    own, others = Version.present(os.cpu_count() or 1), {}
    with tempfile.TemporaryDirectory() as earlier:
        if options.beside:
            archive = subprocess.run(["git", "archive", options.beside], cwd=ROOT, capture_output=True, check=True)
            subprocess.run(["tar", "x"], cwd=earlier, input=archive.stdout, check=True)
            pip = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-qqq",
                "--no-deps",
                "--no-build-isolation",
                "--target=site",
                ".",
            ]
            subprocess.run(pip, cwd=earlier, check=True)
            others[options.beside] = Version([Path(earlier, "site")], own.threads)
        others |= {"One thread": Version(own.folders, 1)} if options.one_thread else {}
        heads = ["Feature", "N", "Command, s", "Peak GB"]
        heads += [*(name.title() for name in INTERFACES[1:] if name in options.interfaces), *others, "Then"]
        yield heads
        start, peak, _ = own.command(Path(earlier), "--help")
        yield ["`--help`", "", f"{start:.1f}", f"{peak:.1f}", *[""] * (len(heads) - 4)]
        for name, case in CASES.items():
            for size in options.sizes if name.startswith((*options.cases,)) else ():
                cells = row(case, n := round(case.n * SIZES[size]), own, others, options.interfaces, options.seed)
                yield [name, f"{n:,}", *cells]
