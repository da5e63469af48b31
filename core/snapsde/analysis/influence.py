"""Inferred regulation: the drift's Jacobian over the data, in the coordinates or in the genes behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from snapsde.analysis.ensemble import Ensemble, linearised, scatter
from snapsde.data.snapshots import Array
from snapsde.errors import InputError
from snapsde.results.fit import Fitted

DRAWS = 48
POINTS, DRAW_POINTS = 2000, 128
USUAL_GENES, MOST_GENES = 100, 1000


@dataclass(frozen=True, eq=False)
class Variables:
    """Coordinates or genes. A move in the frame changes them by `outward` (k, d), and they move it by `inward` (d, k).

    `spreads` are their standard deviations in the fit's coordinates, which have `captured` a share of each's variance.
    """

    names: list[str]
    outward: Tensor
    inward: Tensor
    spreads: Tensor
    captured: Array
    caveats: list[str]

    @classmethod
    def of(cls, fit: Fitted, names: Sequence[str] | None = None, most: int | None = None) -> Self:
        """By default the table's own columns and any hidden coordinates; of more than `most`, the best captured."""
        how, frame = fit.preparation, fit.dynamics.frame
        captured = dict(
            zip(how.columns, [np.nan] * len(how.columns) if how.captured is None else how.captured, strict=True)
        )
        if names is None:
            genes = [*captured] if how.axes is not None else frame.columns[: frame.measured]
            if how.axes is not None and most and len(genes) > most:
                genes = [genes[i] for i in sorted(np.argsort(-np.square(how.axes).sum(0))[:most])]
            names = [*genes, *frame.columns[frame.measured :]]
        rows = torch.tensor(how.readout(names, frame.columns)[0])
        projected = [name not in frame.columns for name in names]
        scales = dict(zip(how.columns, how.spread, strict=True)) if how.spread is not None else {}
        squares = rows.new_tensor([scales[name] ** 2 if own else 1 for name, own in zip(names, projected, strict=True)])
        outward, seen = rows * frame.scale.T, torch.cat(fit.seen, 1).double()
        covariance = torch.block_diag(seen.cov().view(len(seen), -1), torch.eye(frame.hidden))
        caveat = (
            f"Genes are seen through {frame.measured} principal components, which hold {how.explained or 0:.0%} of the "
            "variance. Genes that vary together share one effect, and what acts outside the components is unseen."
        )
        return cls(
            [*names],
            outward,
            rows.T / squares / frame.scale,
            ((outward @ covariance) * outward).sum(1).sqrt(),
            np.array([captured[name] if own else 1.0 for name, own in zip(names, projected, strict=True)]),
            [caveat] * any(projected),
        )


def influence(each: Sequence[Ensemble], names: Sequence[str] | None, t: float | None) -> pd.DataFrame:
    """Over the data of these ensembles, which differ only in their conditions. By default, each at its own time."""
    if names is not None and not 1 <= len(names := [names] if isinstance(names, str) else names) <= MOST_GENES:
        raise InputError(f"Name from 1 to {MOST_GENES:,} columns, not {len(names):,}.")
    variables, frame = Variables.of(each[0].fit, names, USUAL_GENES), each[0].fit.dynamics.frame

    def mean(ensembles: Sequence[Ensemble], count: int) -> Tensor:
        found = [
            linearised(own.drift(then if t is None else t), z[None])[1].nanmean(1)
            for own in ensembles
            for then, z in own.points(count // len(ensembles))
        ]
        return variables.outward @ torch.stack(found).mean(0) @ variables.inward / frame.span

    effects, errors, k = (
        mean([own.alone for own in each], POINTS)[0],
        scatter(mean(each, DRAW_POINTS)),
        len(variables.names),
    )
    found = pd.DataFrame(
        {
            "source": np.repeat(variables.names, k),
            "target": np.tile(variables.names, k),
            "effect": effects.T.flatten().numpy(),
            "stderr": errors.T.flatten().numpy(),
            "captured": np.minimum.outer(variables.captured, variables.captured).flatten(),
        }
    )
    found.attrs["caveats"] = variables.caveats
    return found
