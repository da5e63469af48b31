"""A fit's folder as an MLflow model, whose prediction is the drift."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

import snapsde
from snapsde.errors import unknown

_MLMODEL = f"""\
artifact_path: model
flavors:
  python_function:
    loader_module: {__name__}
"""


def beside(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """What makes a model of a trial's `files`, if they hold a fit."""
    return {"model/MLmodel": _MLMODEL.encode()} if "model/result.json" in files else {}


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
