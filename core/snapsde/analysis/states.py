"""A fit's fixed points, limit cycles and barriers, each with its errors and the probability that it exists."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import mode
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from snapsde.analysis.dynamical import PINNED, System
from snapsde.analysis.ensemble import Ensemble, linearised, scatter
from snapsde.errors import InputError
from snapsde.results.equation import Condition
from snapsde.results.fit import Fitted, apart
from snapsde.rng import generator

DRAWS = 64
STARTS, WIDER = 192, (3.0, 10.0)
"""Searches begin at so many of the data's points. For a formula, they also begin so many times farther out."""
SETTLING, DRAW_SETTLING, DRAW_STEPS = 200, 40, 10
LIKELY = 0.5
SAME, ARRIVED = 1e-2, 0.2
"""In the frame: roots this near are one, and a trajectory this near an attractor has reached it."""
FLAT = 1e-4
"""A rate under this share of the largest is zero."""
NEAR = 1.0
"""With no formula, a draw's root that lies farther from the estimate's, in the frame, is another state."""
MOST_POINTS, MOST_CYCLES = 100, 4
NODES = 24
HEADINGS = ("stable", "probability", "kind", "rate", "rate_stderr", "frequency", "rates", "outside")
CYCLE_HEADINGS = ("period", "period_stderr", "probability", "outside", "orbit")


@dataclass(frozen=True, eq=False)
class States:
    """Of the drift at time `t`. Each part is found when it is first asked for."""

    ensemble: Ensemble
    t: float | None = None

    @classmethod
    def of(cls, fit: Fitted, t: float | None = None, condition: Condition = None) -> Self:
        return cls(Ensemble.of(fit, DRAWS, condition), t)

    def _system(self, ensemble: Ensemble, dtype: torch.dtype = torch.float64) -> System:
        return System(ensemble.fit.dynamics, ensemble.drift(self.t, dtype))

    @cached_property
    def _exact(self) -> System:
        return self._system(self.ensemble.alone)

    @cached_property
    def _quick(self) -> System:
        return self._system(self.ensemble.alone, torch.float32)

    @cached_property
    def _starts(self) -> tuple[Tensor, Tensor]:
        """Some points (d, n), and where the drift takes them."""
        z = torch.cat([own for _, own in self.ensemble.points(STARTS)], 1)
        if not self.ensemble.fit.dynamics.networks:
            normal = torch.randn(len(z), STARTS // 4, generator=generator(0, z.device)).to(z)
            z = torch.cat([z, *(size * normal for size in WIDER)], 1)
        return z, next(islice(self._quick.trajectories(z[None]), SETTLING, None))[0][0].double()

    @cached_property
    def _roots(self) -> tuple[Tensor, Tensor]:
        """(d, K) and their eigenvalues (K, d): the attractors first, and then by their unstable directions."""
        (z, ends), system = self._starts, self._exact
        ends = _distinct(system, ends, ARRIVED / 4)
        between = ((ends[:, :12, None] + ends[:, None, :12]) / 2).flatten(1)
        found, rates = (each[0] for each in system.roots(torch.cat([ends, between, z], 1)[None]))
        flat = _signs(rates).eq(0).logical_and(rates.imag.abs() < FLAT).any(1)
        found[:, flat & (flat.cumsum(0) > 1)] = torch.nan  # One stands for a whole line of them.
        kept = _firsts(system, found, SAME)
        if len(kept) > MOST_POINTS:
            warnings.warn(f"Only {MOST_POINTS} of the fixed points are listed.", RuntimeWarning, stacklevel=2)
        unstable = _signs(rates).ge(0).sum(1).tolist()
        kept = sorted(kept[:MOST_POINTS], key=lambda k: (unstable[k], found[:, k].round(decimals=1).tolist()))
        return found[:, kept], rates[kept]

    @cached_property
    def _matched(self) -> tuple[Tensor, Tensor, Tensor]:
        """What each row makes of each root: a root (1 + R, d, K), its eigenvalues, and which of the K that is, or -1.

        From an attractor, a draw's own drift leads to it.
        """
        (z, rates), ensemble = self._roots, self.ensemble
        if len(ensemble.thetas) == 1 or not len(rates):
            return z[None], rates[None], torch.arange(len(rates))[None]
        starts, stable = z.repeat(len(ensemble.thetas), 1, 1), _signs(rates).lt(0).all(1)
        if stable.any():
            paths = self._system(ensemble, torch.float32).trajectories(starts[..., stable])
            starts[..., stable] = next(islice(paths, DRAW_SETTLING, None))[0].double()
        found, theirs = self._system(ensemble).roots(starts, DRAW_STEPS)
        alike = (_signs(theirs).gt(0).sum(2)[..., None] == _signs(rates).gt(0).sum(1)) & theirs[..., :1].isfinite()
        distance, nearest = self._exact.distances(found, z).where(alike, torch.inf).min(2)
        near = distance < (NEAR if ensemble.fit.dynamics.networks else torch.inf)
        return z + ensemble.fit.dynamics.frame.domain.nearest(found - z), theirs, nearest.where(near, -1)

    @cached_property
    def _drawn(self) -> tuple[Tensor, Tensor]:
        """Each root in each row, and its eigenvalues. They are NaN where a draw has no such state."""
        z, rates, which = self._matched
        same = which == torch.arange(which.shape[1])
        return z.where(same[:, None], torch.nan), rates.where(same[..., None], torch.nan)

    @cached_property
    def _doubtful(self) -> list[bool]:
        return self._probability(self._drawn[0][:, 0]).lt(LIKELY).tolist()

    @cached_property
    def merged(self) -> dict[str, str | None]:
        """The stable states that most draws lack, each with the likely one that most of those lead to instead."""
        names, found = self._names, dict[str, str | None]()
        for k in (k for k, name in enumerate(names) if self._doubtful[k] and name in self._sinks):
            others = [names[j] for j in self._matched[2][:, k].tolist() if j >= 0 and not self._doubtful[j]]
            found[names[k]] = mode(others) if others else None
        return found

    @cached_property
    def _kinds(self) -> list[str]:
        found = []
        for signs, rates in zip(_signs(self._roots[1]), self._roots[1], strict=True):
            if signs.eq(0).any() and not signs.gt(0).any():
                found.append("centre" if rates.imag[signs == 0].abs().min() > FLAT else "neutral")
            else:
                found.append("attractor" if signs.lt(0).all() else "saddle" if signs.lt(0).any() else "repeller")
        return found

    @cached_property
    def _names(self) -> list[str]:
        """Of each kind, those that are likely to exist come first."""
        order = sorted(range(len(kinds := self._kinds)), key=self._doubtful.__getitem__)
        numbers = {k: [kinds[j] for j in order[: place + 1]].count(kinds[k]) for place, k in enumerate(order)}
        return [f"{kind} {numbers[k]}" for k, kind in enumerate(kinds)]

    @cached_property
    def _sinks(self) -> dict[str, Tensor]:
        each = zip(self._names, self._kinds, self._roots[0].T, strict=True)
        return {name: z[:, None] for name, kind, z in each if kind == "attractor"}

    @cached_property
    def _cycles(self) -> dict[str, Tensor]:
        """Each as one turn of points, (d, m)."""
        system, ends, found = self._quick, self._starts[1], list[Tensor]()
        ends = ends[:, _nearest(system, ends, [*self._sinks.values()]) < 0]
        if not (ends := ends[:, ends.abs().amax(0) < 10 * WIDER[-1]]).numel():
            return {}
        orbits, tried = system.orbits(ends[None, :, :: 1 + ends.shape[1] // 32]), list[Tensor]()
        for k in orbits.period[0].isfinite().nonzero()[:, 0].tolist():
            orbit = orbits.track[orbits.first[0, k] :, 0, :, k].T
            if len(tried) < MOST_CYCLES and _nearest(system, orbit[:, :1], tried) < 0:
                tried.append(orbit)
                found += [orbit] * bool(system.periods(orbit).isfinite())
        return {f"cycle {k}": orbit for k, orbit in enumerate(found, 1)}

    @property
    def attractors(self) -> dict[str, Tensor]:
        """Points (d, m) of each stable state and limit cycle."""
        return self._sinks | self._cycles

    def basins(self, z: Tensor) -> Tensor:
        """For points (d, n), the place among the `attractors` of the one that the drift takes each to, or -1."""
        found, attractors = torch.full((z.shape[1],), -1), [*self.attractors.values()]
        for ends, _ in islice(self._quick.trajectories(z[None]), 7, 4 * SETTLING, 8):
            found = found.where(found >= 0, _nearest(self._quick, ends[0], attractors))
            if ((found >= 0) | (ends[0].abs().amax(0) > 10 * WIDER[-1])).all():
                break
        return found

    def _probability(self, values: Tensor) -> Tensor:
        return values[1:].isfinite().double().mean(0)

    def fixed_points(self, least: float = LIKELY) -> pd.DataFrame:
        (z, rates), frame = self._drawn, self.ensemble.fit.dynamics.frame
        free = ~torch.isclose(rates.real, rates.real.new_tensor(-PINNED), rtol=1e-4)
        rates = rates / frame.span
        leading = rates.real.where(free, -torch.inf).amax(2)
        own = [
            each[kept][each[kept].real.argsort(descending=True)] for each, kept in zip(rates[0], free[0], strict=True)
        ]
        columns = [apart(name, "coordinate", HEADINGS) for name in frame.columns]
        found = {
            **dict(zip(columns, frame.outward(self._roots[0]).T, strict=True)),
            "stable": np.array([kind == "attractor" for kind in self._kinds], bool),
            "probability": self._probability(z[:, 0]).numpy(),
            "kind": self._kinds,
            "rate": leading[0].numpy(),
            "rate_stderr": scatter(leading).numpy(),
            "frequency": [float(each[:1].imag.abs().sum()) / (2 * np.pi) for each in own],
            "outside": self.ensemble.support.left(self._roots[0]).numpy(),
            **{
                f"{name}_stderr": error for name, error in zip(columns, (scatter(z) * frame.scale).numpy(), strict=True)
            },
            "rates": [each.numpy() for each in own],
        }
        return pd.DataFrame(found, self._names).loc[lambda table: ~(table.probability < least)]

    def limit_cycles(self) -> pd.DataFrame:
        ensemble, frame, rows = self.ensemble, self.ensemble.fit.dynamics.frame, []
        for orbit in self._cycles.values():
            periods = self._system(ensemble, torch.float32).periods(orbit) * frame.span
            numbers = map(float, (periods[0], scatter(periods), self._probability(periods)))
            points, outside = frame.outward(orbit), ensemble.support.outside(frame.domain.wrapped(orbit))
            rows.append((*(points.min(0) + points.max(0)) / 2, *numbers, outside, points))
        columns = [apart(name, "coordinate", CYCLE_HEADINGS) for name in frame.columns]
        return pd.DataFrame(rows, [*self._cycles], [*columns, *CYCLE_HEADINGS])

    def barriers(self) -> pd.DataFrame:
        """Over each saddle with one unstable direction, as the work against the drift from an attractor."""
        ensemble, (z, rates), rows = self.ensemble, self._roots, []
        frame, names = ensemble.fit.dynamics.frame, [*self._sinks]
        if ensemble.fit.potential(frame.centre.T.numpy(), self.t) is None:
            raise InputError("This drift is no gradient, so it has no barriers. Fit --drift gp-potential to get one.")
        nodes, weights = (torch.tensor(each) / 2 for each in np.polynomial.legendre.leggauss(NODES))
        for k in _signs(rates).gt(0).sum(1).eq(1).nonzero()[:, 0].tolist():
            values, vectors = torch.linalg.eig(linearised(self._exact.residual, z[None, :, k : k + 1])[1][0, 0])
            way = vectors[:, values.real.argmax(), None].real * z.new_tensor([-1, 1]) * SAME
            sides = [side if side < len(names) else -1 for side in self.basins(z[:, k : k + 1] + way).tolist()]
            for side, other, out in zip(sides, sides[::-1], way.T, strict=True):
                if side >= 0:
                    top, line = self._drawn[0][:, :, k, None], self._drawn[0][:, :, side, None] - z[:, k, None]
                    if frame.domain.periodic:  # The way round that the drift takes.
                        turned = frame.domain.nearest(line)
                        line = turned + frame.domain.period * out[:, None].sign() * (turned * out[:, None] < 0)
                    line = line + z[:, k, None] - top
                    forces = ensemble.drift(self.t)((top + line * (nodes + 0.5)).nan_to_num())
                    heights = ((forces * line * frame.scale * frame.unit("drift")) @ weights).sum(1)
                    own = map(float, (heights[0], scatter(heights), self._probability(heights)))
                    rows.append((names[side], names[other] if other >= 0 else None, self._names[k], *own))
        numbers = ["height", "stderr", "probability"]
        return pd.DataFrame(rows, columns=["source", "target", "saddle", *numbers]).astype(
            dict.fromkeys(numbers, float)
        )


def _signs(rates: Tensor) -> Tensor:
    """Of the eigenvalues' real parts."""
    largest = rates.abs().where((rates + PINNED).abs() > 0.01, 0).amax(-1, keepdim=True)
    return rates.real.sign() * (rates.real.abs() > FLAT * largest.clamp(min=1))


def _firsts(system: System, z: Tensor, within: float) -> list[int]:
    """The places of the points (d, n) that are finite, and not so near an earlier one."""
    return (z.isfinite().all(0) & ~(system.distances(z, z) < within).tril(-1).any(1)).nonzero()[:, 0].tolist()


def _distinct(system: System, z: Tensor, within: float) -> Tensor:
    return z[:, _firsts(system, z, within)]


def _nearest(system: System, z: Tensor, sets: list[Tensor]) -> Tensor:
    """For each of the points (d, n), the set of points that it has reached, or -1."""
    each = [system.distances(z, own).amin(1) for own in sets]
    return torch.stack([torch.full_like(z[0], ARRIVED), *each]).nan_to_num(torch.inf).argmin(0) - 1
