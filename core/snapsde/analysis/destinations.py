"""What counts as a fate: the basin of an attractor, a region, or a cell type that was annotated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from snapsde.analysis.regression import Regression, bernoulli
from snapsde.analysis.states import States
from snapsde.data.snapshots import Array
from snapsde.errors import InputError, unknown
from snapsde.model import naming, syntax, window
from snapsde.results.fit import Fitted
from snapsde.rng import generator

MOST_FATES, MOST_NAMED_FATES, MOST_NAMED_COLUMNS = 50, 8, 4
FLOWED, LABELLED = 1536, 5000
"""The most points whose basin is found by following the drift, and the most cells that a type is learned from."""
CERTAIN = 30.0
"""A basin has no chance in it, so each point that was followed counts as so many observations."""
OTHER = "other"
ADVICE = "Name regions with --region, or cell types with --types (in Python, regions= or types=)."


class NoAttractor(InputError):
    """Fates were asked for with no regions, and the fit has nowhere for cells to end."""


@dataclass(frozen=True, eq=False)
class Destinations:
    """`of` gives each point's share (n, K) in each, from points (d, n) in the frame."""

    names: list[str]
    of: Callable[[Tensor], Tensor]
    notes: tuple[str, ...] = ()
    """What the names stand for."""

    def __call__(self, z: Tensor) -> Tensor:
        """(..., d, n) -> (..., n, K). A path that has escaped is in none."""
        flat = z.movedim(-2, 0).flatten(1)
        shares = torch.cat([self.of(part.nan_to_num(0, 0, 0).clamp(-1e3, 1e3)) for part in flat.split(2**15, 1)])
        return (shares * flat.isfinite().all(0)[:, None]).float().view(*z.shape[:-2], z.shape[-1], -1)


Chooser = Callable[[Tensor], Destinations]
"""From the ends (d, n) of some paths."""


def _limit(count: int, what: str) -> None:
    if not 1 <= count <= MOST_FATES:
        raise InputError(f"There are {count:,} {what}, and there must be from 1 to {MOST_FATES}.")


def regions(fit: Fitted, texts: Mapping[str, str], t: float) -> Destinations:
    """Each in a window's syntax, of the coordinates or of the genes behind them."""
    if not isinstance(texts, Mapping) or not all(isinstance(text, str) for text in texts.values()):
        raise InputError('Give the regions by name, as {"A": "x > y"}.')
    _limit(len(texts), "regions")
    frame, known, each = fit.dynamics.frame, [*dict.fromkeys([*fit.columns, *fit.preparation.columns])], []
    for text in texts.values():
        if len(trees := window.conditions(naming.quoted(text, known))) != 1:
            raise InputError(f"A region is one condition, with no ';', not {text[:80]!r}.")
        by_name = {naming.identifier(name): name for name in known}
        used = [
            name
            for name in syntax.names(naming.resolved(trees[0], known))
            if name in by_name or name not in ("t", "pi")
        ]
        for name in (name for name in used if name not in by_name):
            raise unknown("column or gene", name, known)
        names = [by_name[name] for name in used] or known[:1]
        rows, offsets = fit.preparation.readout(names, fit.columns)
        each.append((window.Region(trees[0], names, t), torch.tensor(rows), torch.tensor(offsets)))

    def inside(z: Tensor) -> Tensor:
        x = frame.centre + frame.scale * frame.domain.wrapped(z.double())
        x = x.round().where(fit.dynamics.counted[:, None], x)
        return torch.stack([region.holds(rows @ x + offsets[:, None]) for region, rows, offsets in each], 1)

    return Destinations([*map(str, texts)], inside)


def _classifier(fit: Fitted, z: Tensor, labels: Tensor, count: int, certainty: float) -> Callable[[Tensor], Tensor]:
    """Each label's probability, from the coordinates that z has."""
    domain, d = fit.dynamics.frame.domain, len(z)
    if len(labels.unique()) == 1:
        return lambda z: one_hot(labels[:1], count).float().expand(z.shape[1], -1)
    learned = Regression.of(domain.wrapped(z).T, one_hot(labels, count), bernoulli, certainty)
    return lambda z: torch.nn.functional.logsigmoid(learned(domain.wrapped(z[:d]).T)).softmax(1)


def types(fit: Fitted, points: Array, labels: pd.Series, lags: Array) -> Destinations:
    """A place belongs to each type as far as the cells there do. Of those with a label, the least `lags` count."""
    known = (labels.notna() & (labels.astype(str).str.strip() != "")).to_numpy()
    if not known.any():
        raise InputError(f"No cell has a type in {labels.name!r}.")
    known = known & (lags == lags[known].min())
    codes, names = pd.factorize(labels[known].astype(str).str.strip(), sort=True)
    _limit(len(names), f"cell types in {labels.name!r}")
    some = np.random.default_rng(0).permutation(len(codes))[:LABELLED]
    z = fit.dynamics.frame.inward(points[known][some])
    return Destinations([*names], _classifier(fit, z, torch.tensor(codes[some]), len(names), 1))


def attractors(states: States) -> Chooser:
    """Those that lie in the data or that some paths are bound for, and `OTHER` for any other path."""
    if not states.attractors.keys() - states.merged.keys():
        raise NoAttractor(f"This fit has no attractor: no likely stable state, and no limit cycle. {ADVICE}")
    return partial(_basins, states)


def _basins(states: States, ends: Tensor) -> Destinations:
    ensemble, names = states.ensemble, [*states.attractors]
    ends = ends[:, ends.isfinite().all(0)]
    ends = ends[:, torch.randperm(ends.shape[1], generator=generator(0, ends.device))[:FLOWED]]
    likely = [-1 if (own := states.merged.get(name, name)) is None else names.index(own) for name in names]
    if not ends.numel() or ((labels := torch.tensor([*likely, -1])[states.basins(ends)]) < 0).all():
        raise NoAttractor(f"These cells are bound for none of the fit's attractors. {ADVICE}")
    near = [
        k
        for k, (name, z) in enumerate(states.attractors.items())
        if ensemble.support.outside(z) < 0.5 and name not in states.merged
    ]
    kept = sorted({*labels[labels >= 0].tolist(), *near})
    if len(kept) > MOST_FATES:
        raise NoAttractor(f"This fit has {len(kept)} attractors, and the limit for fates is {MOST_FATES}. {ADVICE}")
    places = torch.full((len(names) + 1,), len(kept)).index_put((torch.tensor(kept),), torch.arange(len(kept)))
    notes = tuple(_described(ensemble.fit, names[k], states.attractors[names[k]]) for k in kept[:MOST_NAMED_FATES])
    names = [names[k] for k in kept] + [OTHER] * bool((labels < 0).any())
    chances = _classifier(ensemble.fit, ends, places[labels], len(names), CERTAIN)
    return Destinations(names, lambda z: one_hot(chances(z).argmax(1), len(names)), notes)


def _described(fit: Fitted, name: str, z: Tensor) -> str:
    """An attractor (d, m), by the coordinates in which it lies farthest from the data's centre."""
    x, shown = fit.unprepared(fit.dynamics.frame.outward(z)).mean(0), z.mean(1).abs().argsort(descending=True)
    place = ", ".join(f"{fit.columns[i]} = {x[i]:.3g}" for i in sorted(shown[:MOST_NAMED_COLUMNS].tolist()))
    return f"The fate '{name}' is to settle {'in a cycle around' if z.shape[1] > 1 else 'near'} {place}"
