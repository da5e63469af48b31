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

import snapsde
from snapsde.errors import InputError, unknown, whole
from snapsde.methods.presets import BUDGETS, SETTINGS
from snapsde.model.window import windows
from snapsde.problems import OPTIONS, problem
from snapsde.problems.problem import missed_share
from snapsde.problems.scores import OCCASIONAL, SCORES
from snapsde.request import DEVICES, MIN_POINTS
from snapsde_cluster.session import user_path
from snapsde_sweeps.trial import Trial

MAX_TRIALS = 10_000
PARTICLES = ("fresh", "same", "labelled")

_STUDY: dict[str, Any] = {
    "name": None,
    "trial": {},
    "arms": {},
    "grid": {},
    "budget": "standard",
    "budgets": {},
    "out": "runs",
    "figures": ["errors"],
    "scores": ["drift_rel_ise", "drift_rel_mse_data", "diffusion_mse"],
}
_TRIAL = {
    "problem": "double-well",
    "dim": None,
    "n": 10_000,
    "particles": "fresh",
    "missing": 0,
    **dict.fromkeys(OPTIONS),
    "drift": "parametric",
    "diffusion": "parametric",
    "measurement_noise": "parametric",
    "window": "parametric",
    "arm": None,
    "seed": 0,
    "device": "auto",
    "method": "moments",
}


@dataclass(frozen=True)
class Study:
    """`axes` are the grid's fields, and `scores` are those that its tables show."""

    name: str
    budget: str
    out: Path
    figures: tuple[str, ...]
    scores: tuple[str, ...]
    axes: tuple[str, ...]
    trials: tuple[Trial, ...]

    @property
    def folder(self) -> Path:
        return self.out / self.name

    def label(self, trial: Trial) -> str:
        """Short, because the MLflow UI has little room for a run's name."""
        values = {axis: trial.config[axis] for axis in self.axes}
        words = (value[:30] if isinstance(value, str) else f"{axis}={value}" for axis, value in values.items())
        return re.sub(r"(?<==[1-9])000+\b", lambda zeros: f"e{len(zeros[0])}", " ".join(words)) or self.name


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in Path(str(files(__package__) / "studies")).glob("*.yaml")}


def load(source: str, overrides: Sequence[str] = ()) -> Study:
    """A built-in study's name or a YAML file, then its entry under `budgets`, then `key=value` overrides."""
    path = built_in().get(source) or user_path(source)
    if not path.is_file():
        raise InputError(f"There is no file {source}.") if path.suffix else unknown("study", source, built_in())
    for override in overrides:
        if "=" not in override:
            raise InputError(f"An override is key=value, as in budget=quick, not {override!r}.")
    try:
        written = _plain(OmegaConf.load(path))
        asked = _plain(OmegaConf.from_dotlist(list(overrides)))
    except (OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the study {source}: {error}") from error

    both = _merge(_merge({**_STUDY, "name": path.stem}, written), asked)
    for budget in (both["budget"], *both["budgets"]):
        if budget not in BUDGETS:
            raise unknown("budget", budget, BUDGETS)
    config = _merge(_merge(both, both["budgets"].get(both["budget"], {})), asked)
    if not re.fullmatch(r"\w[\w.-]*", str(config["name"])):
        raise InputError(
            f"A study's name is also its folder's: use letters, digits, '-' and '_', not {config['name']!r}."
        )
    if not isinstance(config["out"], str):
        raise InputError(f"out must be a folder's path, not {config['out']!r}.")

    grid = {axis: _listed(values) for axis, values in config["grid"].items()}
    if not 0 < (size := math.prod(map(len, grid.values()))) <= MAX_TRIALS:
        raise InputError(f"The grid has {size:,} trials, and must have from 1 to {MAX_TRIALS:,}.")
    trials = [
        _trial({**config["trial"], **dict(zip(grid, point, strict=True))}, config["arms"], config["budget"])
        for point in product(*grid.values())
    ]
    figures, scores = (tuple(map(str, _listed(config[key]))) for key in ("figures", "scores"))
    for score in set(scores) - {*SCORES, *OCCASIONAL}:
        raise unknown("score", score, (*SCORES, *OCCASIONAL))
    name, out = str(config["name"]), user_path(config["out"])
    return Study(name, config["budget"], out, figures, scores, tuple(grid), tuple(dict.fromkeys(trials)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(config: Any) -> Any:
    """Interpolations are left as text: configs are logged, and `${oc.env:...}` would copy secrets into them."""
    return OmegaConf.to_container(config, resolve=False)


def _merge(base: Mapping[str, Any], layer: object) -> dict[str, Any]:
    """`layer` over `base`. Fixing a field under `trial` takes it off an earlier grid."""
    if not isinstance(layer, dict):
        raise InputError(f"A study is a mapping with keys such as trial and grid, not {layer!r}.")
    merged = dict(base)
    for key, value in layer.items():
        if key not in _STUDY:
            raise unknown("key", key, [*_STUDY, *(f"trial.{field}" for field in (*_TRIAL, *SETTINGS))])
        if isinstance(_STUDY[key], dict) and not isinstance(value, dict):
            raise InputError(f"{key} must be a mapping, not {value!r}.")
        merged[key] = {**base[key], **value} if isinstance(_STUDY[key], dict) else value
    fixed = layer.get("trial", {}).keys() - layer.get("grid", {}).keys()
    return {**merged, "grid": {axis: values for axis, values in merged["grid"].items() if axis not in fixed}}


def _trial(given: Mapping[str, Any], arms: Mapping[str, Any], budget: str) -> Trial:
    if (arm := given.get("arm")) not in (None, *arms):
        raise unknown("arm", arm, map(str, arms))
    if not isinstance(defaults := {} if arm is None else arms[arm], dict):
        raise InputError(f"The arm {arm} must be a mapping of a trial's fields, not {defaults!r}.")
    fields = {**_TRIAL, **defaults, **given}
    for field in fields:
        if field not in (*_TRIAL, *SETTINGS):
            raise unknown("field of a trial", field, (*_TRIAL, *SETTINGS))
    if fields["device"] not in DEVICES:
        raise unknown("device", fields["device"], DEVICES)
    truth = problem(str(fields["problem"]), fields["dim"], fields)
    specs = {
        part: getattr(truth.model, part) if fields[part] == "parametric" else fields[part]
        for part in ("drift", "diffusion", "measurement_noise", "window")
    }
    drift, diffusion = str(specs["drift"]), str(specs["diffusion"])
    diffusion = truth.known_diffusion() if diffusion == "known" else diffusion
    sde = snapsde.SDE(drift, diffusion, truth.model.noise, specs["measurement_noise"], specs["window"])
    if fields["particles"] not in PARTICLES:
        raise unknown("kind of particles", fields["particles"], PARTICLES)
    n, seed = whole("n", fields["n"], MIN_POINTS, truth.most_points), whole("seed", fields["seed"], 0)
    method = snapsde.preset(fields["method"], sde.parametric, budget, n, truth.dim)
    # These refuse unsuitable formulas.
    windows(sde.window, truth.columns, truth.times)
    unknowns = sde.unknowns(truth.columns, method.architecture)
    afresh = fields["particles"] == "same" and method.start == "first"  # The paper's methods keep their learned start.
    method = method.suited(sde, afresh, fields["particles"] == "labelled", unseen_start=not unknowns)
    method = replace(method, **{name: fields[name] for name in SETTINGS if name in fields})
    method.check(sde, truth.columns, len(truth.times))
    data, observed = (fields["problem"], truth.dim, n), (fields["particles"], sde.measurement_noise, sde.window)
    missing, options = missed_share(fields["missing"]), [getattr(truth, name, None) for name in OPTIONS]
    return Trial(*data, drift, diffusion, seed, budget, fields["device"], method, *observed, arm, missing, *options)
