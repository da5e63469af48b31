"""A fit's folder as an MLflow model, whose prediction is the drift."""

import json
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution, version
from typing import Any

import pandas as pd
import yaml

import snapsde
from snapsde.errors import unknown

NEEDED = ("torch", "numpy", "scipy", "pandas", "safetensors", "sympy", "mlflow")
"""To load a fit and serve it. They are pinned as they are here."""


def beside(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """What makes a model of a trial's `files`, if they hold a fit."""
    return _description() if "model/result.json" in files else {}


@cache
def _description() -> dict[str, bytes]:
    """The loader and the environment, in the files that MLflow's own models have."""
    python, needs = (
        platform.python_version(),
        [_snapsde(), *(f"{name}=={version(name).split('+')[0]}" for name in NEEDED)],
    )
    environments = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    flavour = {"loader_module": __name__, "env": environments, "python_version": python}
    documents = {
        "MLmodel": {
            "artifact_path": "model",
            "flavors": {"python_function": flavour},
            "mlflow_version": version("mlflow"),
        },
        "python_env.yaml": {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]},
        "conda.yaml": {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": needs}]},
    }
    texts = {name: yaml.safe_dump(own) for name, own in documents.items()} | {
        "requirements.txt": "\n".join([*needs, ""])
    }
    return {f"model/{name}": text.encode() for name, text in texts.items()}


def _snapsde() -> str:
    """From wherever pip took it (PEP 610), with no password."""
    if not (origin := json.loads(distribution("snapsde").read_text("direct_url.json") or "{}")):
        return f"snapsde=={snapsde.__version__}"
    url, control = re.sub(r"(?<=://)[^/]*:[^/]*@", "", origin["url"]), origin.get("vcs_info")
    return "snapsde @ " + (f"{control['vcs']}+{url}@{control['commit_id']}" if control else url)


@dataclass(frozen=True)
class Model:
    fit: snapsde.Fit

    def get_raw_model(self) -> snapsde.Fit:
        return self.fit

    def predict(self, points: Any, params: Mapping[str, Any] | None = None) -> Any:
        """The drift at points (n, d). A DataFrame is read by its columns' names, and may have a column `time`.

        It must have one for each of the fit's conditions.
        """
        if not isinstance(points, pd.DataFrame):
            return self.fit.drift(points)
        columns, rows = list(self.fit.columns), points.reset_index(drop=True)
        factors = [*self.fit.findings.conditions.names]
        for name in (name for name in columns + factors if name not in points):
            raise unknown("column", name, map(str, points))
        drift = pd.DataFrame(float("nan"), rows.index, columns)
        keys = factors + ["time"] * ("time" in rows and "time" not in columns)
        for values, some in rows.groupby(keys) if keys else [((), rows)]:
            own: dict[str, Any] = dict(zip(keys, values, strict=True))
            drift.loc[some.index] = self.fit.drift(some[columns], own.pop("time", None), own)
        return drift.set_axis(points.index)


def _load_pyfunc(path: str) -> Model:
    """MLflow calls it by this name."""
    return Model(snapsde.load(path))
