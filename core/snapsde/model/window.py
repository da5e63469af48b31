"""The region in which particles can be seen: Yang et al., section 3.3.3."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snapsde.errors import InputError, unknown
from snapsde.model import naming, syntax
from snapsde.model.frame import Frame, location
from snapsde.snapshots import Array, Snapshots

FADE = 0.25
"""The depth, in spreads of the snapshot, over which a point's weight rises from 0 at the edge to 1."""

Weight = Callable[[Tensor], Tensor]
"""Points (..., d, n) in the frame -> (..., n)."""


class Window:
    """One snapshot's window: inequalities between formulas of the columns and `t`, joined by `and` and `or`."""

    def __init__(self, condition: ast.expr, columns: Sequence[str], time: float) -> None:
        self.columns, self.time = [*map(naming.identifier, columns)], time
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

    def holds(self, cloud: Array) -> NDArray[np.bool_]:
        """Whether each of the points (n, d) is inside, or on the edge."""
        return (self._join(self._depths(torch.from_numpy(cloud.T.astype(np.float64)))) >= 0).numpy()

    def fading(self, cloud: Array, frame: Frame) -> Weight:
        """A weight that falls smoothly to zero at the edge, where a mask would have no gradient."""
        depths = self._depths(torch.from_numpy(cloud.T.astype(np.float64)))
        widths = (FADE * location(depths)[1]).clamp(min=1e-300).tolist()

        def weight(z: Tensor) -> Tensor:
            x = frame.centre + frame.scale * z
            share = self._join([depth / width for depth, width in zip(self._depths(x), widths, strict=True)])
            share = share.nan_to_num().clamp(0, 1).to(z.dtype)
            return share * share * (3 - 2 * share)

        return weight


def conditions(text: str) -> list[ast.expr]:
    """One for all snapshots, or one for each, split by ';'. The word `all` is a window that hides nothing."""
    text = re.sub(r"\|\|?", " or ", re.sub(r"&&?", " and ", naming.unquoted(text)))
    return syntax.trees(re.sub(r"(?<![^;])\s*all\s*(?![^;])", "0 < 1", text))


def windows(text: str | None, columns: Sequence[str], times: Sequence[float]) -> list[Window]:
    """The window at each time, or none at all."""
    if text is None:
        return []
    found = conditions(text)
    if len(found) not in (1, len(times)):
        raise InputError(f"There are {len(found)} windows for {len(times)} snapshots. Give one, or one for each.")
    return [Window(found[k % len(found)], columns, t) for k, t in enumerate(times)]


def restrict(data: Snapshots, each: Sequence[Window], least: int) -> Snapshots:
    """The points that lie inside their snapshot's window."""
    if data.labelled:
        raise InputError("A window breaks tracks, so it cannot be used with --id. Use --same-particles.")
    inside = [window.holds(cloud) for window, cloud in zip(each, data.clouds, strict=True)]
    for t, kept, count in zip(data.times, inside, data.counts, strict=True):
        if kept.sum() < min(least, count):
            raise InputError(
                f"At t = {t:g}, {kept.sum()} of the {count:,} points lie inside the window, and {least} are needed. "
                "The window is the region that can be seen."
            )
    return data.rows(inside)
