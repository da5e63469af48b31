"""What a fit returns: the fitted equation, and the questions that can be asked of it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from snapsde.analysis import annotation, destinations, fates, influence, perturbation
from snapsde.analysis.destinations import Chooser
from snapsde.analysis.ensemble import Ensemble, linearised
from snapsde.analysis.fate_map import FateMap
from snapsde.analysis.states import LIKELY, States
from snapsde.data.readers import Cells, Source, prepared
from snapsde.data.snapshots import Array, numbers
from snapsde.errors import InputError, number, whole
from snapsde.results import storage
from snapsde.results.equation import Condition
from snapsde.results.fit import Fitted

Regions = Mapping[str, str] | FateMap | None
Values = Mapping[str, float] | None


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Fitted):
    """docs/questions.md describes each answer. Errors and probabilities are NaN where the fit has no error bars."""

    def jacobian(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array:
        """At points (n, d) -> (n, d, d). Row i, column j is the derivative of drift i by coordinate j."""
        frame, drift = self.dynamics.frame, Ensemble.of(self, 0, condition).drift(t)
        parts = frame.inward(self._points(x)).double().split(4096, 1)
        slopes = torch.cat([linearised(drift, z[None])[1][0] for z in parts])
        return (slopes * frame.unit("drift") / frame.scale.T).numpy()

    def states(self, t: float | None = None, condition: Condition = None) -> States:
        """One search, for its `fixed_points()`, `limit_cycles()` and `barriers()`."""
        return States.of(self, t, condition)

    def fixed_points(self, t: float | None = None, condition: Condition = None, least: float = LIKELY) -> pd.DataFrame:
        """Each one's position, whether it is `stable`, and the `probability` that it exists, from the `least` up."""
        return self.states(t, condition).fixed_points(least)

    def limit_cycles(self, t: float | None = None, condition: Condition = None) -> pd.DataFrame:
        """Closed orbits that attract: each one's middle, its `period`, and the `probability` that it exists."""
        return self.states(t, condition).limit_cycles()

    def barriers(self, t: float | None = None, condition: Condition = None) -> pd.DataFrame:
        """The `height` of a potential's barrier from each `source` attractor to a `target`."""
        return self.states(t, condition).barriers()

    def fate_map(
        self,
        x: ArrayLike | Source = None,
        t0: ArrayLike | None = None,
        t1: float | None = None,
        regions: Regions = None,
        types: str | Sequence[object] | None = None,
        condition: Condition = None,
        seed: int = 0,
        descendants: bool = True,
    ) -> FateMap:
        """The fates at t1 of cells x at t0, with their intervals, times to commitment, ancestors and drivers.

        x is points (n, d), or a table or an AnnData like the fit's, with its own times. By default it is the cells that
        the fit has kept, and t1 is the last snapshot's. A fate is an attractor, one of the `regions`, or one of the
        `types` that the cells then have: a column of the table, or a label for each cell. As `regions`, another fate
        map lends its own fates.
        """
        ensemble = Ensemble.of(self, fates.DRAWS, condition, whole("seed", seed, 0))
        until = max(self.findings.times[k] for k in ensemble.fit.snapshots) if t1 is None else number("t1", t1)
        cells = self._cells(ensemble.fit, x, t0, types)
        assert cells.times is not None
        choose, kept = self._chooser(ensemble, until, regions, cells), (cells.times <= until) | (t0 is not None)
        if not kept.any():
            raise InputError(f"Fates are sought at t = {until:g}, which is before every cell's own time.")
        z = self.dynamics.frame.inward(self._points(cells.points[kept])).double()
        found = fates.Fates.of(ensemble, z, cells.times[kept], until, choose, descendants)
        return FateMap(found, cells.index[kept], None if cells.identifiers is None else cells.identifiers[kept])

    def fates(
        self,
        x: ArrayLike | Source = None,
        t0: ArrayLike | None = None,
        t1: float | None = None,
        regions: Regions = None,
        types: str | Sequence[object] | None = None,
        condition: Condition = None,
        seed: int = 0,
        descendants: bool = True,
    ) -> pd.DataFrame:
        """The `fate_map`'s probabilities, (n, fates)."""
        return self.fate_map(x, t0, t1, regions, types, condition, seed, descendants).probabilities

    def _cells(self, fit: Fitted, x: Any, t0: ArrayLike | None, types: Any) -> Cells:
        column = types if isinstance(types, str) else None
        if isinstance(x, str | Path | pd.DataFrame) or hasattr(x, "obsm"):
            cells = prepared(x, self.preparation, column)
        elif column:
            raise InputError(f"A fit does not keep the column {column!r}. Give the cells too: --data (in Python, x=).")
        elif x is None:
            own = [k for k in fit.snapshots if t0 is None or self.findings.times[k] in numbers(t0, "t0")]
            if not own:
                raise InputError(f"There was no snapshot at t = {t0!r}. Give the cells, or one of the data's times.")
            clouds = {self.findings.times[k]: fit.places(k) for k in own[:: 1 + len(own) // fates.MOST_TIMES]}
            when = np.repeat([*clouds], [*map(len, clouds.values())])
            cells, t0 = Cells(np.concatenate([*clouds.values()]), when, pd.RangeIndex(len(when))), None
        else:
            cells = Cells(points := self._points(x), None, pd.RangeIndex(len(points)))
        if not np.isfinite(cells.points).all():
            raise InputError("The cells' coordinates must be finite numbers.")
        labels = cells.labels if column or types is None else pd.Series(np.asarray(types, object), name="types")
        times = cells.times if t0 is None else numbers(t0, "t0").astype(float)
        if times is None or not np.isfinite(times).all():
            raise InputError(f"Give the cells' time: t0, or a column {self.preparation.time!r}.")
        for name, each in (("times", times if times.size > 1 else None), ("types", labels)):
            if each is not None and len(each) != len(cells.points):
                raise InputError(f"There are {len(each):,} {name} for {len(cells.points):,} cells.")
        return replace(cells, times=np.resize(times, len(cells.points)), labels=labels)

    def _chooser(self, ensemble: Ensemble, t: float, regions: Regions, cells: Cells | None) -> Chooser:
        if cells and cells.labels is not None and cells.times is not None:
            if regions is not None:
                raise InputError("Give regions or types, not both.")
            found = destinations.types(self, cells.points, cells.labels, abs(cells.times - t))
        elif isinstance(regions, FateMap):
            found = regions.fates.destinations
        elif regions is not None:
            found = destinations.regions(self, regions, t)
        else:
            return destinations.attractors(States.of(ensemble.fit, None if self.dynamics.breaks else t))
        return lambda ends: found

    def influence(
        self, columns: Sequence[str] | None = None, t: float | None = None, condition: Condition = None
    ) -> pd.DataFrame:
        """The `effect` of each `source` on each `target`'s rate of change, averaged over the data, with its `stderr`.

        After PCA they are genes, unless `columns` names components. With no `condition`, all the data count.
        """
        design = self.dynamics.frame.conditions
        every = design.names and not (condition or self.dynamics.chosen)
        conditions = [*map(design.covariates, design.followed)] if every else [condition]
        return influence.influence([Ensemble.of(self, influence.DRAWS, own) for own in conditions], columns, t)

    def perturb(self, clamp: Values = None, params: Values = None) -> Self:
        """The system with some coordinates or genes held at values in the table's units, or some parameters changed."""
        return perturbation.perturbed(self, clamp or {}, params or {})

    def shift(
        self,
        times: ArrayLike,
        clamp: Values = None,
        params: Values = None,
        fates: bool | Regions = False,
        condition: Condition = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """What `perturb` does to each column's mean at those times, with 95% bands; and to the share of some `fates`.

        Those are the attractors if it is True, or some regions, or a fate map's.
        """
        (when, each), tables = self._asked(times, condition), []
        for own in each:
            ensemble = Ensemble.of(own, perturbation.DRAWS, None, whole("seed", seed, 0))
            choose = self._chooser(ensemble, when[-1], None if fates is True else fates, None) if fates else None
            tables.append(own._with_conditions(perturbation.shift(ensemble, clamp or {}, params or {}, when, choose)))
        return pd.concat(tables, ignore_index=True)

    def annotate(
        self,
        adata: Any,
        key: str = "snapsde",
        condition: Condition = None,
        fates: bool | FateMap = True,
        overwrite: bool = False,
    ) -> None:
        """Writes each cell's velocity, growth and fates, with their errors, where scanpy and CellRank read them.

        The `fates` are a fate map of these cells, or by default the attractors, if there are any. No entry is replaced
        that snapsde did not write, unless `overwrite` is set, and no file is written.
        """
        if not hasattr(adata, "obsm"):
            raise InputError(f"annotate takes an AnnData, not {type(adata).__name__}.")
        fit, cells = self.under(condition), prepared(adata, self.preparation)
        own, shared = annotation.of_motion(fit, adata, cells, key), annotation.Entries()
        if fates is True and cells.times is not None:
            try:
                fates = fit.fate_map(adata, t1=max(*self.findings.times, float(cells.times.max())))
            except InputError as error:
                warnings.warn(f"No fates were written. {error}", RuntimeWarning, stacklevel=2)
        if isinstance(fates, FateMap):
            if not fates.index.equals(adata.obs_names):
                raise InputError("The fate map must be of all these cells, at a time no earlier than theirs.")
            own, shared = own | annotation.of_fates(fates, key), annotation.of_cellrank(fates)
        annotation.write(adata, own, shared, key, overwrite)


def load(folder: str | Path, drift: torch.nn.Module | None = None, diffusion: torch.nn.Module | None = None) -> Fit:
    """Opens a saved fit. If it was made with your own module, pass one of the same architecture: no code is stored."""
    return perturbation.restored(Fit(**vars(storage.read(Path(folder).expanduser(), drift, diffusion))))
