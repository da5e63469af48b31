"""The region in which particles can be seen: Yang et al., section 3.3.3."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from snapsde.data.frame import Frame, location
from snapsde.data.particles import Particles
from snapsde.data.series import Taper
from snapsde.data.snapshots import Array, Snapshots
from snapsde.errors import InputError, unknown
from snapsde.model import naming, syntax
from snapsde.model.observation import Observation
from snapsde.model.term import Row

TAPER = 0.25
"""The depth, in spreads of the snapshot, over which a point's weight rises from 0 at the edge to 1."""


class Region:
    """One snapshot's window: inequalities between formulas of the columns and `t`, joined by `and` and `or`."""

    def __init__(self, condition: ast.expr, columns: Sequence[str], time: float) -> None:
        self.columns, self.time = [*map(naming.identifier, columns)], time
        if syntax.averages(condition):
            raise InputError("A window cannot hold mean(...).")
        self.gaps: list[syntax.Compiled] = []
        self._join = self._build(naming.resolved(condition, columns))
        for name in syntax.names(condition):
            if name not in (*self.columns, "t", "pi"):
                raise unknown("column in the window", name, columns)

    def _build(self, node: ast.expr) -> Callable[[Sequence[Tensor]], Tensor]:
        """From the depth inside each inequality to the depth inside them all."""
        match node:
            case ast.BoolOp(word, conditions):
                parts, pick = [*map(self._build, conditions)], torch.minimum if type(word) is ast.And else torch.maximum
                return lambda depths: reduce(pick, [part(depths) for part in parts])
            case ast.Compare(left, signs, rest) if {*map(type, signs)} <= {ast.Lt, ast.LtE, ast.Gt, ast.GtE}:
                own = slice(len(self.gaps), len(self.gaps) + len(signs))
                for sign, (a, b) in zip(signs, pairwise([left, *rest]), strict=True):
                    low, high = (a, b) if isinstance(sign, ast.Lt | ast.LtE) else (b, a)
                    self.gaps.append(syntax.build(ast.BinOp(high, ast.Sub(), low)))
                return lambda depths: reduce(torch.minimum, depths[own])
        raise InputError(
            f"A window is inequalities joined by 'and' or 'or', as in '-1 < x < 1 and y > 0', not "
            f"{ast.unparse(node)[:80]!r}."
        )

    def _depths(self, x: Tensor) -> list[Tensor]:
        one = x.new_ones(())
        values = {"1": one, "pi": math.pi * one, "t": self.time * one} | dict(
            zip(self.columns, x.unbind(-2), strict=True)
        )
        return [gap(values).expand_as(x[..., 0, :]) for gap in self.gaps]

    def holds(self, x: Tensor) -> Tensor:
        """Whether each of the points (..., d, n) is inside, or on the edge."""
        return self._join(self._depths(x)) >= 0

    def taper(self, cloud: Array, frame: Frame) -> Taper:
        """For a snapshot (n, d): a weight that falls smoothly to zero at the edge, where a mask has no gradient."""
        depths = self._depths(torch.from_numpy(cloud.T.astype(np.float64)))
        widths = (TAPER * location(depths)[1]).clamp(min=1e-300).tolist()

        def weight(z: Tensor) -> Tensor:
            x = frame.centre + frame.scale * z
            share = self._join([depth / width for depth, width in zip(self._depths(x), widths, strict=True)])
            share = share.nan_to_num().clamp(0, 1).to(z.dtype)
            return share * share * (3 - 2 * share)

        return weight


class Window(Observation):
    """Only particles inside the region of the nearest snapshot are seen."""

    capturable = True

    def __init__(self, text: str, frame: Frame, times: Sequence[float]) -> None:
        super().__init__(frame)
        self.regions, self.sparsity = regions(text, frame.columns, times), [Row(())] * frame.dim

    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        return cloud.weighted(min(self.regions, key=lambda region: abs(region.time - t)).holds(cloud.x).float())

    def text(self, values: Sequence[str]) -> list[str]:
        return []


def conditions(text: str) -> list[ast.expr]:
    """One for all snapshots, or one for each, split by ';'. The word `all` is a window that hides nothing."""
    text = re.sub(r"\|\|?", " or ", re.sub(r"&&?", " and ", naming.unquoted(text)))
    return syntax.trees(re.sub(r"(?<![^;])\s*all\s*(?![^;])", "0 < 1", text))


def regions(text: str | None, columns: Sequence[str], times: Sequence[float]) -> list[Region]:
    """The window at each time, or none at all."""
    if text is None:
        return []
    found = conditions(text)
    if len(found) not in (1, len(times)):
        raise InputError(f"There are {len(found)} windows for {len(times)} snapshots. Give one, or one for each.")
    return [Region(found[k % len(found)], columns, t) for k, t in enumerate(times)]


def restrict(data: Snapshots, each: Sequence[Region], least: int) -> Snapshots:
    """The points that lie inside their snapshot's window."""
    if data.labelled:
        raise InputError("A window breaks tracks, so it cannot be used with --id. Use --same-particles.")
    inside = [own.holds(torch.tensor(x.T.astype(float))).numpy() for own, x in zip(each, data.clouds, strict=True)]
    for t, kept, count in zip(data.times, inside, data.counts, strict=True):
        if kept.sum() < min(least, count):
            raise InputError(
                f"At t = {t:g}, {kept.sum()} of the {count:,} points lie inside the window, and {least} are needed. "
                "The window is the region that can be seen."
            )
    return data.rows(inside)
