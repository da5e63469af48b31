"""Cells' fates as tables in the data's units, with what follows from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from snapsde.analysis.ensemble import scatter
from snapsde.analysis.fates import COMMITTED, Fates
from snapsde.analysis.influence import Variables
from snapsde.results.fit import apart
from snapsde.results.folders import FATES
from snapsde.results.prediction import Z
from snapsde.results.tables import Table

NAMED = 4
COMMITMENT = "time_to_commitment"


@dataclass(frozen=True, eq=False, repr=False)
class FateMap(Table):
    """Each table has a row for each cell, under the `index` that the cells had, and most a column for each fate."""

    title, file = "snapsde fates", FATES
    fates: Fates
    index: pd.Index
    identifiers: pd.DataFrame | None = None
    """Columns of the cells' own table, such as their barcodes."""

    @property
    def names(self) -> list[str]:
        return self.fates.destinations.names

    def _table(self, values: Tensor) -> pd.DataFrame:
        return pd.DataFrame(values.double().numpy(), self.index, self.names)

    @property
    def probabilities(self) -> pd.DataFrame:
        return self._table(self.fates.probabilities)

    @property
    def low(self) -> pd.DataFrame:
        """The lower ends of their 95% intervals, which are NaN if the fit has no error bars."""
        return self._table(self.fates.interval[0])

    @property
    def high(self) -> pd.DataFrame:
        return self._table(self.fates.interval[1])

    @property
    def stderr(self) -> pd.DataFrame:
        return (self.high - self.low) / (2 * Z)

    @property
    def commitment(self) -> pd.Series:
        """The mean time from now until one fate is 90% likely: 0 for a cell that has committed."""
        return pd.Series(self.fates.commitment.double().numpy(), self.index, name="commitment")

    @property
    def ancestors(self) -> pd.DataFrame:
        """Each cell's share in the ancestry of each fate. Over the cells of one time, they sum to 1."""
        mass = self._table(self.fates.growth[:, None] * self.fates.probabilities)
        return (mass / mass.groupby(self.fates.when).transform("sum")).fillna(0)

    @cached_property
    def shares(self) -> pd.DataFrame:
        """For the cells of each `time`: the `share` of what they become that has each `fate`, and its `stderr`."""
        rows = [
            (t, *own)
            for t in np.unique(self.fates.when).tolist()
            for own in zip(self.names, *(each.tolist() for each in self.fates.shares(t)), strict=True)
        ]
        return pd.DataFrame(rows, columns=["time", "fate", "share", "stderr"])

    @cached_property
    def drivers(self) -> pd.DataFrame:
        """The `effect` on each `fate`'s probability of one standard deviation more of a `gene`, the largest first."""
        variables, slopes = Variables.of(self.fates.ensemble.fit), self.fates.slopes()
        effects = (variables.inward * variables.spreads).T @ slopes
        found = {
            "fate": np.repeat(self.names, len(variables.names)),
            "gene": np.tile(variables.names, len(self.names)),
            "effect": effects[0].T.flatten().numpy(),
            "stderr": scatter(effects).T.flatten().numpy(),
            "captured": np.tile(variables.captured, len(self.names)),
        }
        return pd.DataFrame(found).sort_values(["fate", "effect"], ascending=[True, False], ignore_index=True)

    @property
    def table(self) -> pd.DataFrame:
        """All that is known of each cell: what `snapsde fates` writes."""
        fit, taken = self.fates.ensemble.fit, ("time", "cell", COMMITMENT)
        names = [apart(name, "fate", [*taken, *map(str.casefold, fit.columns)]) for name in self.names]
        parts = {"": self.probabilities, " low": self.low, " high": self.high, " ancestry": self.ancestors}
        points = fit.unprepared(fit.dynamics.frame.outward(self.fates.z))
        found = pd.DataFrame(points, self.index, [apart(name, "coordinate", taken) for name in fit.columns])
        found.insert(0, "time", self.fates.when)
        each = [part.set_axis([name + suffix for name in names], axis=1) for suffix, part in parts.items()]
        table = pd.concat([found, *each, self.commitment.rename(COMMITMENT)], axis=1).rename_axis("cell")
        for name, own in reversed([*self.identifiers.items()] if self.identifiers is not None else []):
            table.insert(0, apart(str(name), "data", ["cell", *map(str.casefold, table.columns)]), own.array)
        return table

    @property
    def verdicts(self) -> list[str]:
        return [*self.fates.ensemble.fit.findings.verdicts, *self.fates.warnings]

    @property
    def rows(self) -> list[list[str]]:
        found, sure = [["cells at t", "committed", *self.names]], self.fates.probabilities.amax(1) > COMMITTED
        findings = self.fates.ensemble.fit.findings
        for t, own in self.shares.groupby("time"):
            if t == self.fates.until and (findings.clamp or findings.changed) and len(found) > 1:
                continue  # The change has had no time to act on these.
            shares = [f"{a:.3f}" + f" ± {b:.3f}" * (b > 0) for a, b in zip(own.share, own.stderr, strict=True)]
            found.append([f"{t:g}", f"{sure[torch.tensor(self.fates.when == t)].double().mean():.0%}", *shares])
        return found

    @property
    def facts(self) -> list[str]:
        fates, fit = self.fates, self.fates.ensemble.fit
        what = "descendants" if fit.dynamics.growth and fates.descendants else "futures"
        found = [
            f"Fate proportions: among those cells' {what} at t = {fates.until:g}, with standard errors. A cell has "
            f"committed if one fate is over {COMMITTED:.0%} likely.",
            *["The change acts on each cell from its own time on, so it has less time to act on later cells."]
            * bool(fit.findings.clamp or fit.findings.changed),
            *fates.destinations.notes,
        ]
        for name, own in self.drivers.groupby("fate", sort=False) if len(self.names) > 1 else ():
            clear = own[own.effect.abs() > Z * own.stderr.fillna(0)]
            top = clear.loc[clear.effect.abs().nlargest(NAMED).index]
            listed = [
                f"{g} ({a:+.2g}" + f" ± {b:.2g}" * math.isfinite(b) + ")"
                for g, a, b in top[["gene", "effect", "stderr"]].to_numpy()
            ]
            found.append(f"Drivers of {name}: {', '.join(listed) or 'none is clear'}")
        return found + Variables.of(fit).caveats

    def record(self) -> dict[str, Any]:
        tables = {"shares": self.shares, "drivers": self.drivers}
        plain = {name: own.astype(object).where(own.notna(), None).to_dict("records") for name, own in tables.items()}
        return {"until": self.fates.until, "fates": self.names, **plain}
