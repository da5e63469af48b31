"""A study, checked and expanded into trials."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from snapsde.errors import InputError, number, unknown, whole
from snapsde.estimators.presets import BUDGETS
from snapsde.problems.experiments import EXPERIMENTS
from snapsde.problems.scores import OCCASIONAL, SCORES
from snapsde_cluster.session import input_path, output_path
from snapsde_sweeps.config import MAX_TRIALS, RESOURCES, check_size, listed, read
from snapsde_sweeps.fields import Maker
from snapsde_sweeps.inputs import Kit
from snapsde_sweeps.search import Explorer, Search
from snapsde_sweeps.trial import HELD_OUT, OWN, W1, Trial

STOPS = ("asha",)


@dataclass(frozen=True)
class Running:
    """How to run the trials. `gpus` and `memory` (GiB) are each trial's."""

    gpus: float | None
    memory: float | None
    workers: int | None
    storage_path: str | None
    checkpoint_seconds: float
    patience_seconds: float
    reuse: bool
    stop: str | None


@dataclass(frozen=True)
class Study:
    """`axes` are the fields that vary, and `scores` are those that its tables show.

    The `explorers` have more trials to propose, as they learn the scores of earlier ones. The `examples` lie at the
    edges of what they can propose. `published` has other methods' `w1`, by table and by method.
    """

    name: str
    budget: str
    out: Path
    figures: tuple[str, ...]
    scores: tuple[str, ...]
    axes: tuple[str, ...]
    trials: tuple[Trial, ...]
    explorers: tuple[Explorer, ...]
    examples: tuple[Trial, ...]
    kit: Kit
    running: Running
    published: dict[str, dict[str, float]]

    @property
    def folder(self) -> Path:
        return self.out / self.name

    def label(self, trial: Trial) -> str:
        """Short, because the MLflow UI has little room for a run's name."""
        values = {axis: trial.config.get(axis) for axis in self.axes}
        words = (value[:30] if isinstance(value, str) else f"{axis}={value}" for axis, value in values.items())
        return re.sub(r"(?<==[1-9])(?<!seed=.)000+\b", lambda zeros: f"e{len(zeros[0])}", " ".join(words)) or self.name


def load(source: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Study:
    return expanded(read(source, overrides))


def expanded(config: Mapping[str, Any]) -> Study:
    for budget in (config["budget"], *config["budgets"]):
        if budget not in BUDGETS:
            raise unknown("budget", budget, BUDGETS)
    if config["stop"] not in (None, *STOPS):
        raise unknown("rule for stopping", config["stop"], STOPS)
    search, kit = Search.of(config["search"]) if config["search"] else None, Kit()
    running, threads = _running(config), whole("resources.cpus", config["resources"]["cpus"], 1)
    (tables, published), grid, fixed = _tables(config), dict(config["grid"]), dict(config["trial"])
    grid = {"data": [*tables]} | {axis: own for axis, own in grid.items() if axis != "data"} if tables else grid
    if others := listed(config["estimators"]):
        grid["estimator"] = [*grid.get("estimator", [fixed.get("estimator", OWN)]), *others]
    grids = [grid, *(grid | {axis: [value] for axis, value in own.items()} for own in config["include"])]
    size, each = sum(math.prod(map(len, own.values())) for own in grids), search.trials if search else 1
    check_size(size * each)
    paths = (*listed(config["modules"]), *listed(fixed.pop("module", [])))
    modules = tuple(kit.module(str(input_path(str(path)))) for path in paths)
    make = Maker(config["arms"], tables, config["budget"], kit, modules, threads, config["stop"], bool(search))
    points = [fixed | dict(zip(own, point, strict=True)) for own in grids for point in product(*own.values())]
    grid = {axis: [] for own in grids for axis in own}
    if len(points := [own for point in points for own in make.folds(point)]) != size:
        check_size(len(points) * each)
        grid.setdefault("leave_out", [])

    explorers = []
    if search:
        examples = [make(point | corner) for point in points for corner in search.corners()]
        explorers = [Explorer(search, lambda own, point=point: make(point | own)) for point in points]  # type: ignore[misc]
        at_once = explorers if search.method == "random" else []
        trials = [trial for explorer in at_once for trial in iter(explorer.propose, None)]
        explorers = [explorer for explorer in explorers if explorer not in at_once]
    else:
        trials = examples = _trials(make, points)
    figures, scores = _shown(config, examples)
    axes, unique = (*grid, *(search.space if search else ())), {trial.key: trial for trial in trials}.values()
    name, out = str(config["name"]), output_path(config["out"])
    searches = tuple(explorers), tuple(examples if explorers else ())
    return Study(name, config["budget"], out, figures, scores, axes, tuple(unique), *searches, kit, running, published)


def _trials(make: Maker, points: Sequence[Mapping[str, Any]]) -> list[Trial]:
    """Those that differ only in their seed are checked once."""
    made: dict[str, Trial] = {}
    trials = []
    for point in points:
        if (rest := repr({**point, "seed": None})) not in made:
            made[rest] = make(point)
        trials.append(replace(made[rest], seed=whole("seed", point["seed"], 0)) if "seed" in point else made[rest])
    return trials


def _tables(config: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, float]]]:
    """The fields of each that is asked for and is in the folder `data`, by its path; and what has been published."""
    known, folder = config["tables"], config["data"] and input_path(str(config["data"]))
    if not known:
        if folder:
            raise InputError("data= is the folder of a study's tables. To fit one file, give trial.data=.")
        return {}, {}
    asked = [Path(str(name)).name for name in listed(config["grid"].get("data") or config["trial"].get("data") or [])]
    for name in {*asked} - {*known}:
        raise unknown("table", name, known)
    if not (names := asked or [name for name in known if folder and (folder / name).exists()]) or not folder:
        raise InputError(f"Give data=FOLDER, a folder with some of these tables: {', '.join(known)}.")
    tables, published = {}, {}
    for name in names:
        if not isinstance(own := known[name] or {}, dict) or not isinstance(figures := own.get("published", {}), dict):
            raise InputError(f"The table {name} must be a mapping of a trial's fields, and its published a mapping.")
        tables[str(folder / name)] = {field: value for field, value in own.items() if field != "published"}
        published[name] = {
            str(method): fmean(number("A published w1", value, 0) for value in listed(values))
            for method, values in figures.items()
        }
    return tables, {name: own for name, own in published.items() if own}


def _running(config: Mapping[str, Any]) -> Running:
    for key in config["resources"].keys() - RESOURCES.keys():
        raise unknown("resource", key, RESOURCES)
    gpus, memory = (
        None if (value := config["resources"][key]) is None else number(f"resources.{key}", value, 0)
        for key in ("gpus", "memory")
    )
    if gpus and gpus > 1 and gpus % 1:
        raise InputError(f"resources.gpus is a fraction of one GPU, or a whole number of them, not {gpus:g}.")
    if not isinstance(config["reuse"], bool):
        raise InputError(f"reuse must be true or false, not {config['reuse']!r}.")
    workers = None if config["workers"] is None else whole("workers", config["workers"], 1, MAX_TRIALS)
    every, patience = (number(key, config[key], 0) for key in ("checkpoint_seconds", "patience_seconds"))
    return Running(gpus, memory, workers, config["storage_path"], every, patience, config["reuse"], config["stop"])


def _shown(config: Mapping[str, Any], trials: Sequence[Trial]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The figures and the scores."""
    truthful = all(trial.problem for trial in trials)
    drifts = truthful and not any(trial.problem in EXPERIMENTS for trial in trials)
    usual = [W1] * any(trial.leave_out is not None for trial in trials)
    usual += [HELD_OUT] * any(trial.holdout for trial in trials)
    usual += (
        ["drift_rel_ise", "drift_rel_mse_data", "diffusion_mse"]
        if drifts
        else ["interval_coverage"] * truthful + ["p_value"]
    )
    figures, scores = (tuple(map(str, listed(names))) for names in (config["figures"] or [], config["scores"] or usual))
    for score in set(scores) - {*SCORES, *OCCASIONAL}:
        raise unknown("score", score, (*SCORES, *OCCASIONAL))
    for figure in (figure for figure in figures if figure != "benchmark"):
        if not truthful:
            raise InputError(f"The figure {figure} compares with the truth, which a data file lacks. Leave it out.")
        if any(trial.outside for trial in trials):
            raise InputError(f"The figure {figure} needs equations, which an outside estimator lacks. Leave it out.")
    return figures, scores
