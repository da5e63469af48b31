"""A study: YAML and overrides, checked and expanded into trials."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from snapsde.errors import InputError, number, unknown, whole
from snapsde.estimators.presets import BUDGETS
from snapsde.problems.experiments import EXPERIMENTS
from snapsde.problems.scores import OCCASIONAL, SCORES
from snapsde_cluster.session import input_path, output_path
from snapsde_sweeps.fields import FIELDS, Maker
from snapsde_sweeps.inputs import Kit
from snapsde_sweeps.search import Explorer, Search
from snapsde_sweeps.trial import HELD_OUT, Trial

MAX_TRIALS = 10_000
STOPS = ("asha",)

_RESOURCES = {"cpus": 1, "gpus": None, "memory": None}
_STUDY: dict[str, Any] = {
    **{key: {} for key in ("trial", "arms", "grid", "search", "budgets")},
    **dict.fromkeys(("name", "stop", "figures", "scores", "workers", "storage_path")),
    "budget": "standard",
    "out": "runs",
    "modules": [],
    "resources": _RESOURCES,
    "reuse": False,
    "checkpoint_seconds": 60,
    "patience_seconds": 600,
}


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
    edges of what they can propose.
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

    @property
    def folder(self) -> Path:
        return self.out / self.name

    def label(self, trial: Trial) -> str:
        """Short, because the MLflow UI has little room for a run's name."""
        values = {axis: trial.config.get(axis) for axis in self.axes}
        words = (value[:30] if isinstance(value, str) else f"{axis}={value}" for axis, value in values.items())
        return re.sub(r"(?<==[1-9])000+\b", lambda zeros: f"e{len(zeros[0])}", " ".join(words)) or self.name


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in Path(str(files(__package__) / "studies")).glob("*.yaml")}


def load(source: str, overrides: Sequence[str] = ()) -> Study:
    """A built-in study's name or a YAML file, then its entry under `budgets`, then `key=value` overrides."""
    config = _config(source, overrides)
    search, kit = Search.of(config["search"]) if config["search"] else None, Kit()
    grid = {axis: _listed(values) for axis, values in config["grid"].items() if not (search and axis in search.space)}
    if not 0 < (size := math.prod(map(len, grid.values())) * (search.trials if search else 1)) <= MAX_TRIALS:
        raise InputError(f"The study has {size:,} trials, and must have from 1 to {MAX_TRIALS:,}.")
    if config["stop"] not in (None, *STOPS):
        raise unknown("rule for stopping", config["stop"], STOPS)
    running, threads = _running(config), whole("resources.cpus", config["resources"]["cpus"], 1)
    modules = tuple(kit.module(str(input_path(str(path)))) for path in _listed(config["modules"]))
    make = Maker(config["arms"], config["budget"], kit, modules, threads, config["stop"], bool(search))
    points = [config["trial"] | dict(zip(grid, point, strict=True)) for point in product(*grid.values())]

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
    return Study(name, config["budget"], out, figures, scores, axes, tuple(unique), *searches, kit, running)


def _trials(make: Maker, points: Sequence[Mapping[str, Any]]) -> list[Trial]:
    """Those that differ only in their seed are checked once."""
    made: dict[str, Trial] = {}
    trials = []
    for point in points:
        if (rest := repr({**point, "seed": None})) not in made:
            made[rest] = make(point)
        trials.append(replace(made[rest], seed=whole("seed", point["seed"], 0)) if "seed" in point else made[rest])
    return trials


def _config(source: str, overrides: Sequence[str]) -> dict[str, Any]:
    path = built_in().get(source) or input_path(source)
    if not path.is_file():
        raise InputError(f"There is no file {source}.") if path.suffix else unknown("study", source, built_in())
    for override in overrides:
        if "=" not in override:
            raise InputError(f"An override is key=value, as in budget=quick, not {override!r}.")
    try:
        written = _beside(_plain(OmegaConf.load(path)), path.parent)
        asked = _plain(OmegaConf.from_dotlist(list(overrides)))
    except (OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the study {source}: {error}") from error
    if not written:
        raise InputError(f"The study {source} is empty.")
    both = _merge(_merge({**_STUDY, "name": path.stem}, written), asked)
    for budget in (both["budget"], *both["budgets"]):
        if budget not in BUDGETS:
            raise unknown("budget", budget, BUDGETS)
    config = _merge(_merge(both, both["budgets"].get(both["budget"], {})), asked)
    if not re.fullmatch(r"\w[\w.-]*", str(config["name"])):
        raise InputError(
            f"A study's name is also its folder's: use letters, digits, '-' and '_', not {config['name']!r}."
        )
    for key in ("out", "storage_path"):
        if not isinstance(config[key], str) and config[key] is not _STUDY[key]:
            raise InputError(f"{key} must be a folder's path, not {config[key]!r}.")
    return config


def _running(config: Mapping[str, Any]) -> Running:
    for key in config["resources"].keys() - _RESOURCES.keys():
        raise unknown("resource", key, _RESOURCES)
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
    usual = [HELD_OUT] * any(trial.holdout for trial in trials)
    usual += (
        ["drift_rel_ise", "drift_rel_mse_data", "diffusion_mse"]
        if drifts
        else ["interval_coverage"] * truthful + ["p_value"]
    )
    figures, scores = (
        tuple(map(str, _listed(names))) for names in (config["figures"] or [], config["scores"] or usual)
    )
    for score in set(scores) - {*SCORES, *OCCASIONAL}:
        raise unknown("score", score, (*SCORES, *OCCASIONAL))
    if figures and not truthful:
        raise InputError(
            f"The figure {figures[0]} compares with the truth, which a data file lacks. Leave figures out."
        )
    return figures, scores


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(config: Any) -> Any:
    """Interpolations are left as text: configs are logged, and `${oc.env:...}` would copy secrets into them."""
    return OmegaConf.to_container(config, resolve=False)


def _beside(written: Any, folder: Path, is_path: bool = False) -> Any:
    """The files that a study's own file names are looked for beside it."""
    if isinstance(written, dict):
        return {key: _beside(value, folder, key in ("data", "modules")) for key, value in written.items()}
    if is_path and isinstance(written, list):
        return [_beside(value, folder, True) for value in written]
    return str(input_path(written, folder)) if is_path and isinstance(written, str) else written


def _merge(base: Mapping[str, Any], layer: object) -> dict[str, Any]:
    """`layer` over `base`. Fixing a field under `trial` takes it off an earlier grid."""
    if not isinstance(layer, dict):
        raise InputError(f"A study is a mapping with keys such as trial and grid, not {layer!r}.")
    merged = dict(base)
    for key, value in layer.items():
        if key not in _STUDY:
            raise unknown("key", key, [*_STUDY, *(f"trial.{field}" for field in FIELDS)])
        if isinstance(_STUDY[key], dict) and not isinstance(value, dict):
            raise InputError(f"{key} must be a mapping, not {value!r}.")
        merged[key] = {**base[key], **value} if isinstance(_STUDY[key], dict) else value
    if isinstance(old := base["search"].get("space"), dict) and isinstance(merged["search"]["space"], dict):
        merged["search"] = merged["search"] | {"space": old | merged["search"]["space"]}
    fixed = layer.get("trial", {}).keys() - layer.get("grid", {}).keys()
    return {**merged, "grid": {axis: values for axis, values in merged["grid"].items() if axis not in fixed}}
