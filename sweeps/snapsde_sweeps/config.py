"""A study as it is written: its file, its budget and its overrides, merged. This needs no PyTorch, so it is quick."""

import math
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from snapsde.errors import InputError, unknown, whole
from snapsde_cluster.session import input_path

MAX_TRIALS = 10_000
SEARCH_TRIALS = 20

RESOURCES = {"cpus": 1, "gpus": None, "memory": None}
_STUDY: dict[str, Any] = {
    **{key: {} for key in ("trial", "arms", "tables", "grid", "search", "budgets")},
    **dict.fromkeys(("name", "data", "stop", "figures", "scores", "workers", "storage_path")),
    "budget": "standard",
    "out": "runs",
    "include": [],
    "modules": [],
    "estimators": [],
    "resources": RESOURCES,
    "reuse": False,
    "checkpoint_seconds": 60,
    "patience_seconds": 600,
}
_FILES = ("data", "module", "modules")
_MAYBE_FILES = ("estimator", "estimators")


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in Path(str(files(__package__) / "studies")).glob("*.yaml")}


def read(source: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A built-in study, a YAML file or its content; then its entry under `budgets`; then `key=value` overrides."""
    path = (built_in().get(source) or input_path(source)) if isinstance(source, str) else input_path("study")
    if isinstance(source, str) and not path.is_file():
        raise InputError(f"There is no file {source}.") if path.suffix else unknown("study", source, built_in())
    for override in overrides:
        if "=" not in override:
            raise InputError(f"An override is key=value, as in budget=quick, not {override!r}.")
    try:
        written = _beside(_plain(OmegaConf.load(path)) if isinstance(source, str) else dict(source), path.parent)
        asked = _plain(OmegaConf.from_dotlist(list(overrides)))
    except (OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the study {source}: {error}") from error
    if not written:
        raise InputError(f"The study {source} is empty.")
    both = _merge(_merge({**_STUDY, "name": path.stem}, written), asked)
    config = _merge(_merge(both, both["budgets"].get(str(both["budget"]), {})), asked)
    if not re.fullmatch(r"\w[\w.-]*", str(config["name"])):
        raise InputError(
            f"A study's name is also its folder's: use letters, digits, '-' and '_', not {config['name']!r}."
        )
    for key in ("out", "storage_path"):
        if not isinstance(config[key], str) and config[key] is not _STUDY[key]:
            raise InputError(f"{key} must be a folder's path, not {config[key]!r}.")
    search = config["search"]
    searched = search["space"] if isinstance(search.get("space"), dict) else {}
    config["grid"] = {axis: listed(values) for axis, values in config["grid"].items() if axis not in searched}
    each = whole("search.trials", search.get("trials", SEARCH_TRIALS), 1) if search else 1
    check_size(math.prod(map(len, config["grid"].values())) * each)
    return config


def check_size(trials: int) -> None:
    if not 0 < trials <= MAX_TRIALS:
        raise InputError(f"The study has {trials:,} trials, and must have from 1 to {MAX_TRIALS:,}.")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(config: Any) -> Any:
    """Interpolations are left as text: configs are logged, and `${oc.env:...}` would copy secrets into them."""
    return OmegaConf.to_container(config, resolve=False)


def _beside(written: Any, folder: Path, key: str = "") -> Any:
    """The files that a study's own file names are looked for beside it."""
    if isinstance(written, dict):
        return {key: _beside(value, folder, key) for key, value in written.items()}
    if isinstance(written, list):
        return [_beside(value, folder, key) for value in written]
    is_path = isinstance(written, str) and (key in _FILES or (key in _MAYBE_FILES and written.endswith(".py")))
    return str(input_path(written, folder)) if is_path else written


def _merge(base: Mapping[str, Any], layer: object) -> dict[str, Any]:
    """`layer` over `base`. Fixing a field under `trial` takes it off an earlier grid.

    Giving a field at all drops any earlier point of `include` that has it.
    """
    if not isinstance(layer, dict):
        raise InputError(f"A study is a mapping with keys such as trial and grid, not {layer!r}.")
    merged = dict(base)
    for key, value in layer.items():
        if key not in _STUDY:
            from snapsde_sweeps.fields import FIELDS

            raise unknown("key", key, [*_STUDY, *(f"trial.{field}" for field in FIELDS)])
        if isinstance(_STUDY[key], dict) and not isinstance(value, dict):
            raise InputError(f"{key} must be a mapping, not {value!r}.")
        merged[key] = {**base[key], **value} if isinstance(_STUDY[key], dict) else value
    if isinstance(old := base["search"].get("space"), dict) and isinstance(merged["search"]["space"], dict):
        merged["search"] = merged["search"] | {"space": old | merged["search"]["space"]}
    if not isinstance(merged["include"], list) or not all(isinstance(own, dict) for own in merged["include"]):
        raise InputError(f"include must be a list of mappings, as in [{{drift: gp}}], not {merged['include']!r}.")
    given = set() if "include" in layer else {*layer.get("trial", {}), *layer.get("grid", {})}
    merged["include"] = [own for own in merged["include"] if not own.keys() & given]
    fixed = layer.get("trial", {}).keys() - layer.get("grid", {}).keys()
    return {**merged, "grid": {axis: values for axis, values in merged["grid"].items() if axis not in fixed}}
